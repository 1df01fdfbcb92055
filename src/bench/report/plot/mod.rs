//! Plots of every run. Each is an SVG that stands alone, and takes a page's colours when in one.

mod saved;
mod trade_off;

use super::number;
use crate::bench::analysis::{Finding, findings};
use crate::bench::record::{Better, Results, Run, cell_name};
use crate::document::canvas::{Axis, Canvas, WIDTH, colour, dashes};
use crate::document::defused;
use crate::document::xml::escape;
use crate::units::Bytes;

const RIGHT: f64 = WIDTH - 24.0;
const CHARACTER_WIDTH: f64 = 7.0;

pub struct Plot {
    /// What `bench report --plot` takes.
    pub name: String,
    pub case: String,
    pub over_time: bool,
    pub svg: String,
}

type Trace = fn(&Run) -> Vec<(f64, f64)>;

pub fn all(results: &Results) -> Vec<Plot> {
    let findings = findings(results);
    let memory: Trace =
        |run| run.timeline.iter().map(|at| (at.seconds, Bytes(at.memory_bytes).as_mib())).collect();
    let speed: Trace = |run| run.speed.points.clone();
    let faults: Trace = |run| {
        run.arrivals.iter().map(|at| (at.guests.into(), at.faults_per_guest_second)).collect()
    };
    let units = results.runs.iter().map(|run| run.speed.unit.as_str());
    let speed_title = format!("speed ({})", units.max().unwrap_or_default());

    let mut plots = Vec::new();
    for case in &results.experiment.cases {
        let mut add = |name: &str, over_time, svg| {
            plots.push(Plot { name: cell_name(case, name), case: case.clone(), over_time, svg });
        };
        for finding in findings.iter().filter(|f| f.case == *case && f.figure.headline) {
            add(&finding.figure.name, false, dots(results, finding));
        }
        if let Some(svg) = trade_off::plot(results, case) {
            add("freed-against-refaults", false, svg);
        }
        if let Some(svg) = saved::plot(results, case) {
            add("saved-against-waited", false, svg);
        }
        for (name, title, x_unit, trace) in [
            ("memory-over-time", "memory in use (MiB)", " s", memory),
            ("speed-over-time", &speed_title, " s", speed),
            ("faults-by-guests", "major faults a guest a second, by guests running", "", faults),
        ] {
            if let Some(svg) = lines(results, case, (title, x_unit), trace) {
                add(name, true, svg);
            }
        }
    }
    plots
}

fn titled(case: &str, title: &str) -> String {
    if case.is_empty() { title.into() } else { format!("{case}: {title}") }
}

fn position(results: &Results, arm: &str) -> usize {
    results.experiment.arms.iter().position(|known| known.name == arm).unwrap_or(0)
}

fn tooltip(run: &Run, detail: &str) -> String {
    let failure = run.failure.as_ref().map(|why| format!(", failed: {why}")).unwrap_or_default();
    let text = format!("{}, round {}{detail}{failure}", run.arm, run.round);
    format!("<title>{}</title>", escape(&text))
}

/// One row of dots, each in the colour of its position, and their names.
fn legend(canvas: &mut Canvas, left: f64, middle: f64, entries: &[(usize, &str)]) {
    let spacing = ((RIGHT - left) / entries.len() as f64).min(168.0);
    for (slot, (at, name)) in entries.iter().enumerate() {
        let (left, colour) = (left + spacing * slot as f64, colour(*at));
        canvas.add(format!("<circle cx=\"{left}\" cy=\"{middle}\" r=\"4\" fill=\"{colour}\"/>"));
        canvas.text(left + 10.0, middle + 4.0, "start", &shortened(name));
    }
}

fn shortened(name: &str) -> String {
    let name = defused(name);
    match name.char_indices().nth(18) {
        Some((cut, _)) => format!("{}…", &name[..cut]),
        None => name,
    }
}

/// A row for each arm: a dot for each run, on a bar that spans the mean's 95% interval.
fn dots(results: &Results, finding: &Finding) -> String {
    const ROW: f64 = 40.0;
    const TOP: f64 = 48.0;
    let Finding { case, figure, arms } = finding;
    let bottom = TOP + ROW * arms.len() as f64;
    let mut canvas = Canvas::new(&titled(case, &figure.with_unit()), bottom + 28.0);
    let hint = match figure.better {
        Some(Better::Higher) => "Higher is better. ",
        Some(Better::Lower) => "Lower is better. ",
        None => "",
    };
    canvas.caption(&format!("{hint}Dots are runs; bars are means with their 95% intervals."));

    let widest = arms.iter().map(|arm| shortened(&arm.name).chars().count()).max().unwrap_or(0);
    let left = 32.0 + CHARACTER_WIDTH * widest.max(11) as f64;
    let extent = arms.iter().filter_map(|arm| arm.summary).flat_map(|summary| {
        let margin = summary.margin().unwrap_or(0.0);
        [summary.min, summary.max, summary.mean - margin, summary.mean + margin]
    });
    let x = Axis::around(extent, left, RIGHT);
    canvas.x_axis(&x, TOP, bottom, "");

    for (row, arm) in arms.iter().enumerate() {
        let y = TOP + ROW * (row as f64 + 0.5);
        let colour = colour(position(results, &arm.name));
        canvas.text(12.0, y + 4.0, "start", &shortened(&arm.name));
        if let Some(summary) = arm.summary {
            let margin = summary.margin().unwrap_or(0.0);
            let [from, mean, to] = [-margin, 0.0, margin].map(|by| x.place(summary.mean + by));
            canvas.add(format!(
                "<path d=\"M{from:.1} {y}H{to:.1}\" stroke=\"{colour}\" stroke-width=\"20\" \
                 opacity=\".2\"/><path d=\"M{mean:.1} {}v26\" stroke=\"{colour}\" stroke-width=\"2\"/>",
                y - 13.0
            ));
        }
        let (good, failed): (Vec<_>, Vec<_>) =
            results.runs_of(case, &arm.name).partition(|run| run.failure.is_none());
        for run in good {
            let Some(&value) = run.values.get(&figure.name) else { continue };
            // Staggered, so that runs with the same value can all be seen.
            let y = y + [0.0, -5.0, 5.0][run.round as usize % 3];
            canvas.add(format!(
                "<circle class=\"run\" cx=\"{:.1}\" cy=\"{y}\" r=\"3.5\" fill=\"{colour}\" \
                 opacity=\".85\">{}</circle>",
                x.place(value),
                tooltip(run, &format!(": {}", number(value)))
            ));
        }
        if !failed.is_empty() {
            canvas.add(format!(
                "<text class=\"failed\" x=\"12\" y=\"{}\" fill=\"#e5484d\" font-size=\"11\">\
                 {} failed</text>",
                y + 17.0,
                failed.len()
            ));
        }
    }
    canvas.finish()
}

/// A line for each run. One that failed ends in a cross.
fn lines(
    results: &Results,
    case: &str,
    (title, x_unit): (&str, &str),
    trace: Trace,
) -> Option<String> {
    const LEFT: f64 = 52.0;
    const TOP: f64 = 36.0;
    const BOTTOM: f64 = 226.0;
    const LEGEND_ROW: f64 = 18.0;
    let runs = results.runs.iter().filter(|run| run.case == case).map(|run| (run, trace(run)));
    let runs: Vec<_> = runs.filter(|(_, points)| points.len() > 1).collect();
    let points = || runs.iter().flat_map(|(_, points)| points).chain([&(0.0, 0.0)]);
    let x = Axis::around(points().map(|point| point.0), LEFT, RIGHT);
    let y = Axis::around(points().map(|point| point.1), BOTTOM, TOP);

    let arms = results.experiment.arms.iter().enumerate();
    let arms: Vec<_> =
        arms.filter(|(_, arm)| runs.iter().any(|(r, _)| r.arm == arm.name)).collect();
    let legend_rows = arms.len().div_ceil(3) as f64;
    let mut canvas = Canvas::new(&titled(case, title), BOTTOM + 34.0 + LEGEND_ROW * legend_rows);
    canvas.x_axis(&x, TOP, BOTTOM, x_unit);
    canvas.y_axis(&y, LEFT, RIGHT);
    let stroke = |arm: usize| {
        format!("fill=\"none\" stroke=\"{}\" stroke-dasharray=\"{}\"", colour(arm), dashes(arm))
    };
    for (run, points) in &runs {
        let placed =
            points.iter().map(|(t, value)| format!("{:.1},{:.1}", x.place(*t), y.place(*value)));
        let placed: Vec<_> = placed.collect();
        let arm = position(results, &run.arm);
        canvas.add(format!(
            "<polyline class=\"run\" points=\"{}\" {} stroke-width=\"1.5\" opacity=\".75\">{}</polyline>",
            placed.join(" "),
            stroke(arm),
            tooltip(run, "")
        ));
        if let (Some(_), Some(end)) = (&run.failure, placed.last()) {
            canvas.add(format!(
                "<path class=\"failed\" d=\"M{end}m-5 -5l10 10m0 -10l-10 10\" stroke=\"{}\" stroke-width=\"2.5\"/>",
                colour(arm)
            ));
        }
    }
    for (slot, (at, arm)) in arms.iter().enumerate() {
        let left = LEFT + 168.0 * (slot % 3) as f64;
        let middle = BOTTOM + 36.0 + LEGEND_ROW * (slot / 3) as f64;
        canvas
            .add(format!("<path d=\"M{left} {middle}h24\" {} stroke-width=\"2.5\"/>", stroke(*at)));
        canvas.text(left + 30.0, middle + 4.0, "start", &shortened(&arm.name));
    }
    (!runs.is_empty()).then(|| canvas.finish())
}
