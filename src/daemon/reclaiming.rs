//! The daemon's memory side: gathers the workers' reports, asks the policy, and passes on its
//! decisions. Nothing here waits for a target.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::discriminant;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Settings;
use super::worker::{Report, Worker};
use crate::linux::meminfo::MemInfo;
use crate::linux::root::Root;
use crate::memory::policy::{Action, Decision, Host, Limits, Policy, Reason};
use crate::memory::pools::{Level, Pool};
use crate::memory::track::Plan;
use crate::target::{Target, TargetId};

/// How long exit waits for workers to heal what they split.
const FAREWELL: Duration = Duration::from_secs(10);

/// A target in the daemon's care.
pub struct Ward {
    pub target: Target,
    pub limits: Limits,
    pub report: Report,
    pub decision: Option<Decision>,
    worker: Worker,
    /// The last decision that was worth a log line.
    logged: Option<Decision>,
}

pub struct Reclaiming {
    started: Instant,
    policy: Policy,
    /// By the key that the policy knows them by.
    wards: BTreeMap<u64, Ward>,
    next_key: u64,
    leaving: Vec<JoinHandle<()>>,
}

impl Reclaiming {
    pub fn new() -> Self {
        Self {
            started: Instant::now(),
            policy: Policy::default(),
            wards: BTreeMap::new(),
            next_key: 0,
            leaving: Vec::new(),
        }
    }

    pub fn set_targets(&mut self, targets: &[Target], settings: &Settings) {
        let mut arrivals: HashMap<TargetId, &Target> =
            targets.iter().map(|t| (t.id(), t)).collect();
        self.leaving.retain(|thread| !thread.is_finished());
        for (key, ward) in std::mem::take(&mut self.wards) {
            match arrivals.remove(&ward.target.id()) {
                Some(_) => drop(self.wards.insert(key, ward)),
                None => self.leaving.push(ward.worker.dismiss()),
            }
        }
        for target in arrivals.into_values().cloned() {
            let limits = settings.limits;
            let plan = Plan {
                window: limits.cold_after,
                evicts: !settings.dry_run,
                continuous: true,
                tracker: settings.tracker,
            };
            match Worker::start(target.clone(), plan) {
                Ok(worker) => {
                    let report = worker.report();
                    let ward =
                        Ward { target, limits, report, decision: None, worker, logged: None };
                    self.wards.insert(self.next_key, ward);
                    self.next_key += 1;
                }
                Err(error) => tracing::warn!("cannot start a thread for {target}: {error}"),
            }
        }
    }

    /// Returns whether anything is under way, so that the next round should come soon.
    pub fn round(&mut self, settings: &Settings) -> Result<bool> {
        self.wards.values_mut().for_each(Ward::collect_report);
        let host = self.observe_host()?;
        let targets: Vec<_> =
            self.wards.iter().map(|(key, ward)| (*key, ward.limits, &ward.report.seen)).collect();
        let decisions = self.policy.decide(self.started.elapsed(), &host, &settings.host, &targets);

        let mut under_way = false;
        for (ward, decision) in self.wards.values_mut().zip(decisions) {
            if decision.action != Action::Hold {
                ward.worker.send(decision.action);
            }
            under_way |=
                matches!(decision.reason, Reason::Idle(_) | Reason::Short(_) | Reason::Queued);
            ward.log(&decision, settings.dry_run);
            ward.decision = Some(decision);
        }
        Ok(under_way)
    }

    fn observe_host(&self) -> Result<Host> {
        let memory = MemInfo::read(&Root::host())?;
        let in_use: BTreeSet<&Pool> =
            self.wards.values().flat_map(|w| &w.report.seen.pools).collect();
        let others = in_use.into_iter().filter(|pool| **pool != Pool::Host);
        let others = others.filter_map(|pool| Some((pool.clone(), pool.level().ok()?)));
        let whole = Level { capacity: memory.total, free: memory.available };
        Ok(Host {
            pools: others.chain([(Pool::Host, whole)]).collect(),
            swap: Level { capacity: memory.swap_total, free: memory.swap_free },
        })
    }
}

impl Ward {
    fn collect_report(&mut self) {
        let report = self.worker.report();
        if report.obstacle != self.report.obstacle && !self.target.has_exited() {
            match (&report.obstacle, &self.report.obstacle) {
                // Only the figures in it have changed.
                (Some(new), Some(old)) if new.split(':').next() == old.split(':').next() => {}
                (Some(obstacle), _) => tracing::warn!("leaving {} alone: {obstacle}", self.target),
                (None, _) => tracing::info!("{}: watching again", self.target),
            }
        }
        self.report = report;
    }

    /// Logs a change of course, not every round.
    fn log(&mut self, decision: &Decision, dry_run: bool) {
        let routine = match (decision.action, &decision.reason) {
            (_, Reason::Measuring | Reason::Queued) => true,
            (Action::Hold | Action::Measure, Reason::Idle(_) | Reason::Short(_)) => true,
            (Action::Collapse, _) => true,
            _ => false,
        };
        let course = |decision: &Decision| {
            (decision.action == Action::SplitHuge, discriminant(&decision.reason))
        };
        if routine || self.logged.as_ref().map(course) == Some(course(decision)) {
            return;
        }
        self.logged = Some(decision.clone());
        let (target, reason) = (&self.target, &decision.reason);
        let would = if dry_run { "would " } else { "" };
        let Some(reading) = &self.report.seen.reading else {
            return tracing::info!("{target}: hold: {reason}");
        };
        match decision.action {
            Action::Reclaim(order) => {
                let cold = reading.takeable(order.older_than);
                tracing::info!("{target}: {would}reclaim up to {cold}: {reason}");
            }
            Action::SplitHuge => tracing::info!("{target}: {would}split huge pages: {reason}"),
            _ => {
                let (resident, swapped) = (reading.footprint.resident, reading.footprint.swapped);
                let sizes = if dry_run {
                    String::new()
                } else {
                    format!(" at {resident}, with {swapped} in swap")
                };
                tracing::info!("{target}: hold{sizes}: {reason}");
            }
        }
    }
}

impl Drop for Reclaiming {
    fn drop(&mut self) {
        let wards = std::mem::take(&mut self.wards).into_values();
        self.leaving.extend(wards.map(|ward| ward.worker.dismiss()));
        let began = Instant::now();
        while !self.leaving.iter().all(JoinHandle::is_finished) && began.elapsed() < FAREWELL {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
