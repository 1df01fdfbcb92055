//! Cold memory freed against the refaults that this cost, so that arms can be compared at equal cost.

use super::{RIGHT, legend, titled, tooltip};
use crate::bench::figures::{COLD_FREED, REFAULTS};
use crate::bench::record::{Results, Run};
use crate::document::canvas::{Axis, Canvas, colour};

const LEFT: f64 = 52.0;
const TOP: f64 = 52.0;
const BOTTOM: f64 = 292.0;

fn point(run: &Run) -> Option<(f64, f64)> {
    let [refaults, freed] = [REFAULTS, COLD_FREED].map(|name| run.values.get(name).copied());
    refaults.zip(freed).filter(|_| run.failure.is_none())
}

/// Arms whose names agree up to the first dash are settings of one method.
fn method(arm: &str) -> &str {
    arm.split('-').next().unwrap_or(arm)
}

/// A dot for each run, and for each method a line through the means of its settings.
pub fn plot(results: &Results, case: &str) -> Option<String> {
    let runs = results.runs.iter().filter(|run| run.case == case);
    let points: Vec<_> = runs.filter_map(|run| Some((run, point(run)?))).collect();
    points.first()?;
    let all = || points.iter().map(|it| it.1).chain([(0.0, 0.0)]);
    let x = Axis::around(all().map(|it| it.0), LEFT, RIGHT);
    let y = Axis::around(all().map(|it| it.1), BOTTOM, TOP);
    let mut canvas =
        Canvas::new(&titled(case, "cold memory freed (%), against refaults"), BOTTOM + 48.0);
    canvas.caption("Up and left is better. Dots are runs; lines join the means of the settings.");
    canvas.x_axis(&x, TOP, BOTTOM, "");
    canvas.y_axis(&y, LEFT, RIGHT);

    let mut methods: Vec<(&str, Vec<(f64, f64)>)> = Vec::new();
    for arm in &results.experiment.arms {
        let own: Vec<_> = points.iter().filter(|it| it.0.arm == arm.name).collect();
        if own.is_empty() {
            continue;
        }
        let known = methods.iter().position(|it| it.0 == method(&arm.name));
        let at = known.unwrap_or(methods.len());
        methods.extend(known.is_none().then(|| (method(&arm.name), Vec::new())));
        let (mut mean, count) = ((0.0, 0.0), own.len() as f64);
        for (run, (refaults, freed)) in own {
            let (x, y) = (x.place(*refaults), y.place(*freed));
            mean = (mean.0 + x / count, mean.1 + y / count);
            canvas.add(format!(
                "<circle class=\"run\" cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\" fill=\"{}\">{}</circle>",
                colour(at),
                tooltip(run, "")
            ));
        }
        methods[at].1.push(mean);
    }
    for (at, (_, means)) in methods.iter_mut().enumerate() {
        means.sort_by(|a, b| a.0.total_cmp(&b.0));
        let line: String = means.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        canvas.add(format!(
            "<polyline points=\"{line}\" fill=\"none\" stroke=\"{}\" stroke-width=\"1.5\"/>",
            colour(at)
        ));
    }
    let names = Vec::from_iter(methods.iter().map(|it| it.0).enumerate());
    legend(&mut canvas, LEFT, BOTTOM + 34.0, &names);
    Some(canvas.finish())
}
