//! One round after another: find the targets, observe, decide, act. The daemon drives it, and so
//! does `top` when no daemon is running.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::config::{Care, Settings};
use super::describe::Describer;
use super::packing::Packing;
use super::pauses::Pauses;
use super::reclaiming::Reclaiming;
use super::roster::Roster;
use super::status::{DaemonStatus, Status};
use super::ward::Duty;
use crate::linux::process::Pid;
use crate::memory::ages::PageAges;
use crate::memory::track::Plan;
use crate::target::Target;

const BUSY_ROUND: Duration = Duration::from_millis(250);
const CALM_ROUND: Duration = Duration::from_millis(500);

pub struct Engine {
    settings: Settings,
    roster: Roster,
    targets: Vec<(Target, Care)>,
    /// Before `reclaiming`, so that CPUs are given back without waiting for the workers.
    packing: Option<Packing>,
    reclaiming: Reclaiming,
    pauses: Pauses,
    started: Instant,
    rounds: u64,
    has_served: bool,
}

impl Engine {
    /// It neither packs nor remembers pauses until it is given the means.
    pub fn new(settings: Settings) -> Self {
        Self {
            roster: Roster::new(settings.selection.clone()),
            settings,
            targets: Vec::new(),
            packing: None,
            reclaiming: Reclaiming::new(),
            pauses: Pauses::default(),
            started: Instant::now(),
            rounds: 0,
            has_served: false,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Takes effect with the next round.
    pub(super) fn adopt(&mut self, settings: Settings) {
        self.roster.select(settings.selection.clone());
        self.targets.iter_mut().for_each(|(target, care)| *care = settings.care(target));
        self.settings = settings;
        self.assign();
    }

    pub(super) fn set_packing(&mut self, packing: Option<Packing>) {
        self.packing = packing;
    }

    pub(super) fn with_pauses<T>(&mut self, change: impl FnOnce(&mut Pauses) -> T) -> T {
        let outcome = change(&mut self.pauses);
        self.assign();
        outcome
    }

    /// Gives the time until the next round, or `None` once no target can be left.
    pub fn round(&mut self) -> Result<Option<Duration>> {
        self.rounds += 1;
        let mut changed = self.pauses.expire();
        if let Some(targets) = self.roster.refresh()? {
            let cares: Vec<Care> = targets.iter().map(|t| self.settings.care(t)).collect();
            self.targets = targets.into_iter().zip(cares).collect();
            self.has_served |= !self.targets.is_empty();
            changed = true;
        }
        if self.roster.is_hopeless(&self.settings.selection) {
            ensure!(self.has_served, "none of the targets is running");
            return Ok(None);
        }
        if changed {
            self.assign();
        }
        let busy = self.reclaiming.round(&self.settings.host, self.settings.dry_run)?;
        Ok(Some(if busy { BUSY_ROUND } else { CALM_ROUND }))
    }

    /// Tells the memory side and the packer what each target is now due.
    fn assign(&mut self) {
        let left_alone = |target: &Target, care: &Care| {
            care.exclude || self.pauses.left(&target.to_string()).is_some()
        };
        let duty = |target, care: &Care| match () {
            _ if care.exclude => Duty::Excluded,
            _ if left_alone(target, care) || !care.reclaim => Duty::Idle,
            _ => Duty::Tend(Plan {
                window: care.limits.cold_after,
                evicts: !self.settings.dry_run,
                continuous: true,
                tracker: care.tracker,
            }),
        };
        let duties =
            self.targets.iter().map(|(target, care)| (target, duty(target, care), care.limits));
        self.reclaiming.set_targets(duties);
        if let Some(packing) = &self.packing {
            let packed = self.targets.iter().filter(|(t, care)| care.pack && !left_alone(t, care));
            packing.set_targets(packed.map(|(target, _)| target.clone()).collect());
        }
    }

    pub(super) fn page_ages(&self, pid: Pid) -> Vec<PageAges> {
        let ward = self.reclaiming.wards().find(|ward| ward.target.pid() == Some(pid));
        ward.map(|ward| ward.report.page_ages.clone()).unwrap_or_default()
    }

    pub fn status(&self) -> Status {
        let describer = Describer {
            reclaiming: &self.reclaiming,
            packing: self.packing.as_ref(),
            pauses: &self.pauses,
            limits: &self.settings.host,
            dry_run: self.settings.dry_run,
        };
        let (host, targets) = describer.describe();
        let daemon = DaemonStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: Pid::own(),
            uptime_seconds: self.started.elapsed().as_secs_f64(),
            rounds: self.rounds,
            dry_run: self.settings.dry_run,
            config: None,
            config_error: None,
            listen: None,
            paused_seconds: self.pauses.host_left().map(|left| left.as_secs_f64()),
        };
        Status { daemon, host, targets }
    }
}
