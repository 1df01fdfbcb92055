//! `overbook run`: observe, decide, act, and again.

mod lock;
mod packing;
mod reclaiming;
mod roster;
mod worker;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::lock::DaemonLock;
use self::packing::Packing;
use self::reclaiming::Reclaiming;
use self::roster::Roster;
use crate::cpu::topology::Fill;
use crate::linux::journal::Journal;
use crate::linux::signals::Stop;
use crate::memory::policy::{HostLimits, Limits};
use crate::memory::track::TrackerKind;
use crate::target::Selection;

const BUSY_ROUND: Duration = Duration::from_millis(250);
const CALM_ROUND: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct Settings {
    pub selection: Selection,
    pub state_dir: PathBuf,
    pub dry_run: bool,
    pub reclaim: bool,
    pub tracker: Option<TrackerKind>,
    pub host: HostLimits,
    pub limits: Limits,
    /// Packing is off without it.
    pub pack: Option<Fill>,
}

/// Runs until `stop`, or until no target can be left.
pub fn run(settings: &Settings, stop: &Stop) -> Result<()> {
    let _lock = DaemonLock::take(&settings.state_dir)?;
    let journal = (!settings.dry_run).then(|| Journal::open(&settings.state_dir)).transpose()?;
    let packing =
        settings.pack.map(|fill| Packing::start(fill, journal.clone(), stop)).transpose()?;
    let mut reclaiming = settings.reclaim.then(Reclaiming::new);
    let mut roster = Roster::new(settings.selection.clone());
    let mut served = false;
    loop {
        if let Some(targets) = roster.refresh()? {
            served |= !targets.is_empty();
            if roster.is_hopeless(&settings.selection) {
                ensure!(served, "none of the targets is running");
                tracing::info!("every target has exited");
                return Ok(());
            }
            reclaiming.iter_mut().for_each(|memory| memory.set_targets(&targets, settings));
            packing.iter().for_each(|packing| packing.set_targets(targets.clone()));
        }
        let busy = reclaiming.as_mut().map_or(Ok(false), |memory| memory.round(settings))?;
        if stop.sleep(if busy { BUSY_ROUND } else { CALM_ROUND }).is_err() {
            return Ok(());
        }
    }
}
