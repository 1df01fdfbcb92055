//! The daemon's memory side: gathers the workers' reports, asks the policy, and passes on its
//! decisions. Nothing here waits for a target.

use std::collections::{BTreeSet, HashMap};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::ward::{Duty, Ward};
use crate::linux::meminfo::MemInfo;
use crate::linux::root::Root;
use crate::memory::policy::{Host, HostLimits, Limits, Policy, Reason};
use crate::memory::pools::{Level, Pool};
use crate::target::{Target, TargetId};

/// How long exit waits for workers to heal what they split.
const FAREWELL: Duration = Duration::from_secs(10);

pub struct Reclaiming {
    started: Instant,
    policy: Policy,
    wards: Vec<Ward>,
    next_key: u64,
    /// Dismissed workers. A target gets no new one until its last has ended.
    leaving: HashMap<TargetId, JoinHandle<()>>,
}

impl Reclaiming {
    pub fn new() -> Self {
        Self {
            started: Instant::now(),
            policy: Policy::default(),
            wards: Vec::new(),
            next_key: 0,
            leaving: HashMap::new(),
        }
    }

    pub fn set_targets<'a>(&mut self, targets: impl Iterator<Item = (&'a Target, Duty, Limits)>) {
        let mut before: HashMap<TargetId, Ward> =
            self.wards.drain(..).map(|ward| (ward.id.clone(), ward)).collect();
        for (target, duty, limits) in targets {
            let known = before.remove(&target.id());
            let mut ward = known.unwrap_or_else(|| Ward::new(target.clone(), duty, limits));
            if ward.duty != duty {
                self.dismiss(&mut ward);
            }
            (ward.duty, ward.limits) = (duty, limits);
            self.wards.push(ward);
        }
        before.values_mut().for_each(|ward| self.dismiss(ward));
    }

    fn dismiss(&mut self, ward: &mut Ward) {
        self.leaving.extend(ward.dismiss().map(|thread| (ward.id.clone(), thread)));
    }

    /// Returns whether anything is under way, so that the next round should come soon.
    pub fn round(&mut self, limits: &HostLimits, dry_run: bool) -> Result<bool> {
        self.leaving.retain(|_, thread| !thread.is_finished());
        for ward in &mut self.wards {
            if let (Duty::Tend(plan), None) = (ward.duty, &ward.worker)
                && !self.leaving.contains_key(&ward.id)
            {
                self.next_key += 1;
                ward.hire(self.next_key, plan);
            }
            ward.collect_report();
        }
        let targets: Vec<_> = self.wards.iter().filter_map(Ward::entry).collect();
        let host = observe_host(targets.iter().flat_map(|(.., seen)| &seen.pools).collect())?;
        let decisions = self.policy.decide(self.started.elapsed(), &host, limits, &targets);

        let mut under_way = false;
        let tended = self.wards.iter_mut().filter(|ward| ward.worker.is_some());
        for (ward, decision) in tended.zip(decisions) {
            under_way |=
                matches!(decision.reason, Reason::Idle(_) | Reason::Short(_) | Reason::Queued);
            ward.carry_out(decision, dry_run);
        }
        Ok(under_way)
    }

    pub fn wards(&self) -> impl Iterator<Item = &Ward> {
        self.wards.iter()
    }

    /// Whether a dismissed worker may still be moving the target's pages.
    pub fn is_winding_down(&self, ward: &Ward) -> bool {
        self.leaving.get(&ward.id).is_some_and(|thread| !thread.is_finished())
    }

    /// With the budget for them.
    pub fn refaults_per_minute(&self, ward: &Ward) -> Option<(f64, u64)> {
        self.policy.refaults_per_minute(ward.worker.as_ref()?.0)
    }

    pub fn short_pools(&self) -> Vec<String> {
        self.policy.short_pools().iter().map(Pool::to_string).collect()
    }
}

fn observe_host(in_use: BTreeSet<&Pool>) -> Result<Host> {
    let memory = MemInfo::read(&Root::host())?;
    let others = in_use.into_iter().filter(|pool| **pool != Pool::Host);
    let others = others.filter_map(|pool| Some((pool.clone(), pool.level().ok()?)));
    let whole = Level { capacity: memory.total, free: memory.available };
    Ok(Host {
        pools: others.chain([(Pool::Host, whole)]).collect(),
        swap: Level { capacity: memory.swap_total, free: memory.swap_free },
    })
}

impl Drop for Reclaiming {
    fn drop(&mut self) {
        self.set_targets(std::iter::empty());
        let began = Instant::now();
        while !self.leaving.values().all(JoinHandle::is_finished) && began.elapsed() < FAREWELL {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
