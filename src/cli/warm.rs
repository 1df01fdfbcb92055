//! `overbook warm`

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::options::{StateDir, require_root};
use super::progress::Spinner;
use super::table::{Align, Table};
use super::targets::{self, NamedTargets};
use crate::daemon::Remote;
use crate::daemon::status::TargetStatus;
use crate::linux::process::Pid;
use crate::linux::signals::Stop;
use crate::memory::policy::HostLimits;
use crate::memory::warm::{Request, warm};
use crate::target::{Name, Selection, Target};
use crate::units::{Amount, Bytes, parse_memory};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    targets: NamedTargets,

    #[command(flatten)]
    state: StateDir,

    /// Stop before free memory falls below this size or share [default: 10%]
    #[arg(long, value_name = "SIZE")]
    keep_free: Option<Amount>,

    /// Bring back no more than this from each target
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    at_most: Option<Bytes>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    name: Name,
    pid: Option<Pid>,
    warmed_bytes: Bytes,
    swapped_bytes: Bytes,
    /// Whether the daemon knew its pages' ages, so that the most recently used came first.
    by_age: bool,
    /// What would have run short.
    stopped_by: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    require_root("warm")?;
    let stop = Stop::on_signals()?;
    let keep_free = args.keep_free.unwrap_or(HostLimits::default().keep_free);
    let found = targets::find(Selection { specs: args.targets.specs, firecracker: true })?;
    warn_of_daemon(&args.state, found.results.iter().map(|(target, ())| target));
    let spinner = Spinner::start("reading from swap".into());
    let served = found.each("warm", |target| {
        let daemon = Remote { state_dir: &args.state.state_dir };
        let first = target.pid().and_then(|pid| daemon.recently_used(pid).ok()).unwrap_or_default();
        let request = Request { keep_free, at_most: args.at_most.unwrap_or(Bytes::MAX), first };
        let done = warm(target, &request, &stop)?;
        Ok(Row {
            name: target.name.clone(),
            pid: target.pid(),
            warmed_bytes: done.warmed,
            swapped_bytes: done.still_swapped,
            by_age: !request.first.is_empty(),
            stopped_by: done.stopped_by.map(|pool| pool.to_string()),
        })
    });
    drop(spinner);
    served.report(args.json, table)
}

fn warn_of_daemon<'a>(state: &StateDir, targets: impl Iterator<Item = &'a Target>) {
    let Ok(status) = (Remote { state_dir: &state.state_dir }).status() else { return };
    for target in targets {
        let tended = status.targets.iter().find(|it| it.is(target) && it.state.may_page_out());
        if let Some(TargetStatus { target, .. }) = tended.filter(|_| !status.daemon.dry_run) {
            tracing::warn!(
                "the daemon will reclaim {target} again once it looks idle\n\
                 Pause it first: overbook pause --for 1h {}",
                shlex::try_quote(target).unwrap_or_default()
            );
        }
    }
}

fn table(rows: &[(Target, Row)]) -> String {
    let columns =
        [("TARGET", Align::Left), ("WARMED", Align::Right), ("STILL IN SWAP", Align::Right)];
    let (mut table, mut notes) = (Table::new(&columns), String::new());
    for (target, row) in rows {
        table.row([
            target.to_string(),
            row.warmed_bytes.to_string(),
            row.swapped_bytes.to_string(),
        ]);
        notes.extend(row.stopped_by.iter().map(|pool| {
            format!("\n{target}: stopped before {pool} ran short; a lower --keep-free goes further")
        }));
    }
    format!("{table}{notes}")
}
