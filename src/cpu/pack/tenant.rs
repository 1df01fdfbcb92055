//! One target under the packer: its threads, and the means by which they are held.

use std::time::Duration;

use anyhow::Result;

use super::cpuset::Cpuset;
use super::threads::{Group, Roster};
use super::turns::{LongSlice, Turns};
use crate::cpu::policy::Demand;
use crate::linux::cpus::CpuSet;
use crate::linux::family::Family;
use crate::linux::journal::Journal;
use crate::linux::process::{Pid, Process};
use crate::target::{Kind, Target};

/// How often masks and cpusets are read, to notice what others have changed.
pub const CHECK_EVERY: Duration = Duration::from_secs(1);
/// An unnamed vCPU thread is known only once it has spent time in the guest.
const FIND_VCPUS_EVERY: Duration = Duration::from_secs(5);

/// Puts everything back on drop.
pub struct Tenant {
    kind: Kind,
    roster: Roster,
    cpuset: Option<Cpuset>,
    turns: Turns,
    next_check: Duration,
    next_vcpu_search: Duration,
}

impl Tenant {
    pub fn new(target: &Target) -> Self {
        let of =
            |process: &Process| Family::Process { pid: process.pid(), started: process.started() };
        let family = match &target.kind {
            Kind::Vm(vm) => of(&vm.process),
            Kind::Process(process) => of(process),
            Kind::Cgroup(cgroup) => Family::Cgroup { dir: cgroup.dir().into() },
        };
        Self {
            kind: target.kind.clone(),
            roster: Roster::new(family),
            cpuset: None,
            turns: Turns::default(),
            next_check: Duration::ZERO,
            next_vcpu_search: Duration::ZERO,
        }
    }

    /// The demand over the last `elapsed`.
    pub fn observe(
        &mut self,
        now: Duration,
        elapsed: Duration,
        usable: &CpuSet,
        journal: Option<&Journal>,
    ) -> Result<Vec<Group>> {
        let check_due = now >= self.next_check;
        // A VM's vCPUs last. Anything else may meet a burst by starting threads.
        if check_due || !matches!(self.kind, Kind::Vm(_)) {
            self.find_threads(now)?;
        }
        if check_due {
            // Jittered, so that many targets are not all checked in the same tick.
            self.next_check = now + CHECK_EVERY.mul_f64(0.5 + fastrand::f64() / 2.0);
            self.check(journal)?;
            if let Kind::Cgroup(cgroup) = &self.kind
                && self.cpuset.is_none()
                && self.roster.holds_nothing()
                && !self.roster.has_pinned_threads()
            {
                self.cpuset = Cpuset::of(cgroup, usable);
            }
        }
        let groups = self.roster.measure(elapsed);
        let Some(cpuset) = &self.cpuset else { return Ok(groups) };
        let mut demand = Demand::default();
        groups.iter().for_each(|group| demand += group.demand);
        Ok(vec![Group { allowed: cpuset.allowed().clone(), pinned: false, demand }])
    }

    fn find_threads(&mut self, now: Duration) -> Result<()> {
        let any_new = self.roster.survey()?;
        let sorted = |mut tids: Vec<Pid>| {
            tids.sort();
            tids
        };
        match &self.kind {
            Kind::Vm(vm) if any_new || now >= self.next_vcpu_search => {
                self.next_vcpu_search = now + FIND_VCPUS_EVERY;
                let vcpus = sorted(vm.vcpu_threads()?);
                self.roster.enlist(|tid| vcpus.binary_search(&tid).is_ok())
            }
            Kind::Process(process) if any_new => {
                let own = sorted(process.thread_ids()?);
                self.roster.enlist(|tid| own.binary_search(&tid).is_ok())
            }
            Kind::Cgroup(_) if any_new => {
                let ourselves = Process::open(Pid::own())?.thread_ids()?;
                self.roster.enlist(|tid| !ourselves.contains(&tid))
            }
            _ => Ok(()),
        }
    }

    /// A cpuset would move a pinned thread with the rest, so where there is one it is given up, and
    /// the other threads are packed one by one.
    fn check(&mut self, journal: Option<&Journal>) -> Result<()> {
        self.roster.check(journal)?;
        if let (Some(cpuset), Kind::Cgroup(cgroup)) = (&self.cpuset, &self.kind)
            && (self.roster.has_pinned_threads() || !cpuset.is_current(cgroup))
        {
            self.cpuset = None;
            self.roster.check(journal)?;
        }
        Ok(())
    }

    pub fn place(&mut self, journal: &Journal, allowed: &CpuSet, cpus: &CpuSet) -> Result<()> {
        match &self.cpuset {
            None => self.roster.place(journal, allowed, cpus),
            Some(cpuset) if cpuset.given() == cpus => Ok(()),
            Some(_) => {
                self.check(Some(journal))?;
                self.cpuset.as_mut().map_or(Ok(()), |cpuset| cpuset.place(journal, cpus))
            }
        }
    }

    /// Gives the long slice to the threads that are packed, and to no others.
    pub fn set_turns(&mut self, journal: &Journal, slice: &mut LongSlice) -> Result<()> {
        let narrow_cpuset = self.cpuset.as_ref().is_some_and(|it| it.given() != it.allowed());
        self.turns.follow(slice, journal, self.roster.packed(narrow_cpuset))
    }

    /// A last look before the drop, so that a thread pinned a moment ago keeps its pin.
    pub fn release(mut self, journal: Option<&Journal>) {
        let _ = self.roster.check(journal);
    }
}
