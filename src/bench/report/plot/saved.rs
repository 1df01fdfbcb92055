//! The memory that each arm saved of a replaying guest, against the time that the guest waited.

use overbook_trace::Role;

use super::{RIGHT, legend, position, titled, tooltip};
use crate::bench::figures::{SAVED, WAITED, of_role};
use crate::bench::record::{Results, Run};
use crate::bench::report::number;
use crate::document::canvas::{Axis, Canvas, colour};

const LEFT: f64 = 52.0;
const TOP: f64 = 68.0;
const HEIGHT: f64 = 100.0;
/// From one panel's top to the next one's.
const PANEL: f64 = HEIGHT + 48.0;

fn point(run: &Run, role: Role) -> Option<(f64, f64)> {
    let [waited, saved] = [WAITED, SAVED].map(|name| run.values.get(&of_role(role, name)).copied());
    waited.zip(saved).filter(|_| run.failure.is_none())
}

/// A panel for each role, since their waits differ tenfold. A dot is a run.
pub fn plot(results: &Results, case: &str) -> Option<String> {
    let panel = |role| {
        let runs = results.runs.iter().filter(|run| run.case == case);
        let points: Vec<_> = runs.filter_map(|run| Some((run, point(run, role)?))).collect();
        (!points.is_empty()).then_some((role, points))
    };
    let panels: Vec<_> = Role::ALL.into_iter().filter_map(panel).collect();
    let (_, of_first) = panels.first()?;
    let last_row = TOP + PANEL * panels.len() as f64 - 10.0;
    let title = titled(case, "memory saved (%), against time waited");
    let mut canvas = Canvas::new(&title, last_row + 16.0);
    canvas.caption("Up and left is better. Dots are runs, each over the second half of its trace.");

    for (at, (role, points)) in panels.iter().enumerate() {
        let top = TOP + PANEL * at as f64;
        let x = Axis::around(points.iter().map(|it| it.1.0).chain([0.0]), LEFT, RIGHT);
        let y = Axis::around([0.0, 100.0].into_iter(), top + HEIGHT, top);
        canvas.text(LEFT, top - 8.0, "start", &format!("the {role} guest"));
        canvas.x_axis(&x, top, top + HEIGHT, "%");
        canvas.y_axis(&y, LEFT, RIGHT);
        for (run, (waited, saved)) in points {
            let detail = format!(": saved {}%, waited {}%", number(*saved), number(*waited));
            canvas.add(format!(
                "<circle class=\"run\" cx=\"{:.1}\" cy=\"{:.1}\" r=\"5\" fill=\"{}\" \
                 opacity=\".85\">{}</circle>",
                x.place(*waited),
                y.place(*saved),
                colour(position(results, &run.arm)),
                tooltip(run, &detail)
            ));
        }
    }
    let arms = results.experiment.arms.iter().map(|arm| arm.name.as_str()).enumerate();
    let shown = arms.filter(|(_, arm)| of_first.iter().any(|it| it.0.arm == *arm));
    legend(&mut canvas, LEFT, last_row, &Vec::from_iter(shown));
    Some(canvas.finish())
}
