//! `overbook run`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::options::{StateDir, parse_window, require_root};
use super::targets::AnyTargets;
use crate::cpu::topology::Fill;
use crate::daemon::{self, Settings};
use crate::linux::signals::Stop;
use crate::memory::policy::{HostLimits, Limits};
use crate::memory::track::TrackerKind;
use crate::units::Amount;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    targets: AnyTargets,

    #[command(flatten)]
    state: StateDir,

    /// Memory that has been idle for this long is cold [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = parse_window)]
    cold_after: Option<Duration>,

    /// With less free memory than this size or share, reclaim faster [default: 10%]
    #[arg(long, value_name = "SIZE")]
    keep_free: Option<Amount>,

    /// Use this tracker, not the best that works
    #[arg(long, ignore_case = true)]
    tracker: Option<TrackerKind>,

    /// Pack light load onto few big cores
    #[arg(long)]
    pack: bool,

    /// Busy threads to a small core, when packing [default: 1]
    #[arg(long, value_name = "N", value_parser = super::topology::parse_fill, requires = "pack")]
    fill: Option<Fill>,

    /// Leave memory alone
    #[arg(long)]
    no_reclaim: bool,

    /// Measure, and log what would be done
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    require_root("run")?;
    let (host, limits) = (HostLimits::default(), Limits::default());
    let settings = Settings {
        selection: args.targets.selection(),
        state_dir: args.state.state_dir,
        dry_run: args.dry_run,
        reclaim: !args.no_reclaim,
        tracker: args.tracker,
        host: HostLimits { keep_free: args.keep_free.unwrap_or(host.keep_free), ..host },
        limits: Limits { cold_after: args.cold_after.unwrap_or(limits.cold_after), ..limits },
        pack: args.pack.then(|| args.fill.unwrap_or(Fill::MIN)),
    };
    daemon::run(&settings, &Stop::on_signals()?)?;
    Ok(ExitCode::SUCCESS)
}
