//! `overbook reclaim`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;

use super::options::{parse_window, require_root};
use super::progress::Spinner;
use super::table::{Align, Table};
use super::targets::{self, Consent, NamedTargets};
use crate::linux::process::Pid;
use crate::linux::signals::{Interrupted, Stop};
use crate::memory::reclaim::Ended;
use crate::memory::steward::Steward;
use crate::memory::track::{Plan, TrackerKind};
use crate::target::{Name, Target};
use crate::units::{Bytes, show_duration};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    targets: NamedTargets,

    /// Take memory that stays idle for this long; it is watched for that time first
    #[arg(long, value_name = "DURATION", value_parser = parse_window)]
    older_than: Duration,

    /// Split huge pages that are partly in use; the guest can lose a third of its speed
    #[arg(long)]
    split_huge: bool,

    /// Use this tracker, not the best that works
    #[arg(long, ignore_case = true)]
    tracker: Option<TrackerKind>,

    #[command(flatten)]
    consent: Consent,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    name: Name,
    pid: Option<Pid>,
    tracker: TrackerKind,
    resident_bytes: Bytes,
    cold_bytes: Bytes,
    freed_bytes: Bytes,
    reclaimable_bytes: Bytes,
    stranded_bytes: Bytes,
    refaults: u64,
    ended: Ended,
    #[serde(skip)]
    margin: Bytes,
}

pub fn run(args: Args) -> Result<ExitCode> {
    require_root("reclaim")?;
    let stop = Stop::on_signals()?;
    let plan =
        Plan { window: args.older_than, evicts: true, continuous: false, tracker: args.tracker };
    let found = targets::find_to_page(args.consent.select(args.targets.specs))?;
    let waiting = format!("watching for {}, then reclaiming", show_duration(args.older_than));
    let spinner = Spinner::start(waiting);
    let served = found.each("reclaim from", |target| {
        let mut steward = Steward::new(target, plan, &stop)?;
        let done = steward.reclaim_once(args.split_huge)?;
        if done.ended == Ended::SwapFull {
            bail!(
                "swap is full, but for the host's reserve, after {} was freed\n\
                 Add swap: `overbook doctor` prints the commands.",
                done.freed
            );
        }
        Ok(Row {
            name: target.name.clone(),
            pid: target.pid(),
            tracker: steward.tracker(),
            resident_bytes: done.reading.footprint.resident,
            cold_bytes: done.reading.older_than(args.older_than),
            freed_bytes: done.freed,
            reclaimable_bytes: done.reclaimable,
            stranded_bytes: done.reading.stranded,
            refaults: done.refaults,
            ended: done.ended,
            margin: done.reading.margin,
        })
    });
    drop(spinner);
    let status = served.report(args.json, table)?;
    if stop.requested() && status == ExitCode::SUCCESS {
        return Err(Interrupted.into());
    }
    Ok(status)
}

fn table(rows: &[(Target, Row)]) -> String {
    use Align::{Left, Right};
    let mut table = Table::new(&[
        ("TARGET", Left),
        ("RESIDENT", Right),
        ("COLD", Right),
        ("FREED", Right),
        ("REFAULTS", Right),
        ("TRACKER", Left),
    ]);
    let mut notes = String::new();
    for (target, row) in rows {
        let sizes =
            [row.resident_bytes, row.cold_bytes, row.freed_bytes].map(|size| size.to_string());
        let rest = [row.refaults.to_string(), row.tracker.to_string()];
        table.row([target.to_string()].into_iter().chain(sizes).chain(rest));
        notes.extend(remarks(row).map(|remark| format!("\n{target}: {remark}")));
    }
    format!("{table}{notes}")
}

fn remarks(row: &Row) -> impl Iterator<Item = String> {
    let ending = match row.ended {
        Ended::Refaults => Some("stopped early, because it began to use what was taken"),
        Ended::Pressure => Some("stopped early, because it began to wait for memory"),
        Ended::Protected => Some("stopped at what its cgroup protects (memory.low, memory.min)"),
        Ended::Exhausted => Some("the kernel would give no more"),
        Ended::Interrupted => Some("interrupted"),
        Ended::Done | Ended::SwapFull | Ended::TooEarly(_) => None,
    };
    let stranded = (row.stranded_bytes > row.margin).then(|| {
        format!(
            "{} is cold inside huge pages that are in use; --split-huge frees it",
            row.stranded_bytes
        )
    });
    let cached = (row.reclaimable_bytes > Bytes::ZERO).then(|| {
        format!(
            "{} is reclaimable: it waits in the swap cache until the host needs it",
            row.reclaimable_bytes
        )
    });
    [ending.map(String::from), stranded, cached].into_iter().flatten()
}
