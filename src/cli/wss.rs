//! `overbook wss`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::heat_map;
use super::options::{parse_window, require_root};
use super::progress::Spinner;
use super::table::{Align, Table, bar};
use super::targets::{self, AnyTargets};
use crate::linux::signals::Stop;
use crate::memory::heat::Cell;
use crate::memory::reading::AgeRange;
use crate::memory::steward::Steward;
use crate::memory::track::{Plan, TrackerKind};
use crate::memory::working_set::WorkingSet;
use crate::target::Target;
use crate::units::show_duration;

const BAR_WIDTH: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    targets: AnyTargets,

    /// Memory that is used within this time is hot
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_window)]
    window: Duration,

    /// Use this tracker, not the best that works
    #[arg(long, ignore_case = true)]
    tracker: Option<TrackerKind>,

    /// Draw each target's ages; with mglru that is done anyway
    #[arg(long)]
    ages: bool,

    /// Draw a heat map of each target's memory; this takes the probe tracker, which knows places
    #[arg(long)]
    map: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    set: WorkingSet,
    #[serde(skip_serializing_if = "Option::is_none")]
    map: Option<Vec<Cell>>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    require_root("wss")?;
    let stop = Stop::on_signals()?;
    let plan =
        Plan { window: args.window, evicts: false, continuous: false, tracker: args.tracker };
    let found = targets::find_to_page(args.targets.selection())?;
    let spinner = Spinner::start(format!("watching for {}", show_duration(args.window)));
    let served = found.each("measure", |target| {
        let knows_places =
            if target.vm().is_some() { TrackerKind::Probe } else { TrackerKind::Sample };
        let tracker = plan.tracker.or(args.map.then_some(knows_places));
        let mut steward = Steward::new(target, Plan { tracker, ..plan }, &stop)?;
        let reading = steward.measure()?;
        let set = WorkingSet::new(target, Some(steward.tracker()), &reading, args.window);
        Ok(Row { set, map: args.map.then(|| steward.heat_map(heat_map::CELLS)).transpose()? })
    });
    drop(spinner);
    served.report(args.json, |rows| {
        let mut parts = vec![table(rows, args.window)];
        for (target, Row { set, map }) in rows {
            if args.ages || set.tracker == Some(TrackerKind::Mglru) {
                parts.push(histogram(target, set));
            }
            parts.extend(map.iter().map(|cells| heat_map::draw(target, cells)));
        }
        parts.join("\n\n")
    })
}

fn table(rows: &[(Target, Row)], window: Duration) -> String {
    use Align::{Left, Right};
    let mut table = Table::new(&[
        ("TARGET", Left),
        ("RESIDENT", Right),
        ("HOT", Right),
        ("COLD", Right),
        ("MARGIN", Right),
        ("SWAPPED", Right),
        ("TRACKER", Left),
        ("", Left),
    ]);
    for (target, Row { set, .. }) in rows {
        let hot_share = set.hot_bytes.share_of(set.resident_bytes);
        let parts = [(set.hot_bytes, '█'), (set.cold_bytes, '░'), (set.swapped_bytes, '·')];
        let whole = set.resident_bytes + set.swapped_bytes;
        table.row([
            target.to_string(),
            set.resident_bytes.to_string(),
            set.hot_bytes.to_string(),
            set.cold_bytes.to_string(),
            format!("±{}", set.margin_bytes),
            set.swapped_bytes.to_string(),
            set.tracker.map(|tracker| tracker.to_string()).unwrap_or_default(),
            format!("{} {:>3.0}% hot", bar(&parts, whole, BAR_WIDTH), hot_share * 100.0),
        ]);
    }
    format!("{table}\n█ used in the last {}   ░ idle   · in swap", show_duration(window))
}

fn histogram(target: &Target, set: &WorkingSet) -> String {
    let title = format!("{target}, LAST USED");
    let mut table = Table::new(&[(&title, Align::Left), ("SIZE", Align::Right), ("", Align::Left)]);
    for range in &set.ages {
        let drawn = bar(&[(range.bytes, '█')], set.resident_bytes, 2 * BAR_WIDTH);
        table.row([age_label(range), range.bytes.to_string(), drawn]);
    }
    table.to_string()
}

pub fn age_label(range: &AgeRange) -> String {
    let show = |seconds| show_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    match range.to_seconds {
        Some(to) if range.from_seconds == 0.0 => format!("within {}", show(to)),
        Some(to) => format!("{} to {} ago", show(range.from_seconds), show(to)),
        None => format!("over {} ago", show(range.from_seconds)),
    }
}
