//! One target under the packer: its threads, and the means by which they are held.

use std::time::Duration;

use anyhow::Result;

use super::cpuset::Cpuset;
use super::pace::{Due, Pace};
use super::slices::{LongSlice, ThreadSlices};
use super::threads::{Group, ThreadSet};
use crate::cpu::policy::Demand;
use crate::linux::cpu_time;
use crate::linux::cpus::CpuSet;
use crate::linux::family::Family;
use crate::linux::journal::Journal;
use crate::linux::process::{Pid, Process};
use crate::targets::{Kind, Target};

/// An unnamed vCPU thread is known only once it has spent time in the guest.
const FIND_VCPUS_EVERY: Duration = Duration::from_secs(5);

/// Puts everything back on drop.
pub struct TargetControl {
    kind: Kind,
    threads: ThreadSet,
    cpuset: Option<Cpuset>,
    slices: ThreadSlices,
    pace: Pace,
    last_reading: Duration,
    next_vcpu_search: Duration,
}

impl TargetControl {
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
            threads: ThreadSet::new(family),
            cpuset: None,
            slices: ThreadSlices::default(),
            pace: Pace::default(),
            last_reading: Duration::ZERO,
            next_vcpu_search: Duration::ZERO,
        }
    }

    /// The demand since it was last given, as a share of `elapsed`. `None` if the target has hardly
    /// run since.
    pub fn observe(
        &mut self,
        now: Duration,
        elapsed: Duration,
        usable: &CpuSet,
        journal: Option<&Journal>,
    ) -> Result<Option<Vec<Group>>> {
        let cpu_time = self.kind.process().and_then(|process| cpu_time::of_process(process.pid()));
        let due = self.pace.due(now, cpu_time);
        // A starved thread uses no CPU time, but its wait is still to be counted.
        if due == Due::Nothing && !self.threads.has_uncounted_waits() {
            return Ok(None);
        }
        // A VM's vCPUs last. Anything else may meet a burst by starting threads.
        if due >= Due::Check || !matches!(self.kind, Kind::Vm(_)) {
            self.find_threads(now)?;
        }
        if due >= Due::Check {
            self.check(journal, due == Due::FullCheck)?;
            if let Kind::Cgroup(cgroup) = &self.kind
                && self.cpuset.is_none()
                && self.threads.has_narrowed_none()
                && !self.threads.has_pinned_threads()
            {
                self.cpuset = Cpuset::of(cgroup, usable);
            }
        }
        let late = std::mem::replace(&mut self.last_reading, now) + elapsed < now;
        let groups = self.threads.measure(elapsed, late);
        let Some(cpuset) = &self.cpuset else { return Ok(Some(groups)) };
        let mut demand = Demand::default();
        groups.iter().for_each(|group| demand += group.demand);
        Ok(Some(vec![Group { allowed: cpuset.allowed().clone(), pinned: false, demand }]))
    }

    pub fn longest_runnable(&self) -> Duration {
        self.threads.longest_runnable()
    }

    fn find_threads(&mut self, now: Duration) -> Result<()> {
        let any_new = self.threads.refresh()?;
        let sorted = |mut tids: Vec<Pid>| {
            tids.sort();
            tids
        };
        match &self.kind {
            Kind::Vm(vm) if any_new || now >= self.next_vcpu_search => {
                self.next_vcpu_search = now + FIND_VCPUS_EVERY;
                let vcpus = sorted(vm.vcpu_threads()?);
                self.threads.select(|tid| vcpus.binary_search(&tid).is_ok())
            }
            Kind::Process(process) if any_new => {
                let own = sorted(process.thread_ids()?);
                self.threads.select(|tid| own.binary_search(&tid).is_ok())
            }
            Kind::Cgroup(_) if any_new => {
                let ourselves = Process::open(Pid::own())?.thread_ids()?;
                self.threads.select(|tid| !ourselves.contains(&tid))
            }
            _ => Ok(()),
        }
    }

    /// A cpuset would move a pinned thread with the rest, so where there is one it is given up, and
    /// the other threads are packed one by one.
    fn check(&mut self, journal: Option<&Journal>, full: bool) -> Result<()> {
        self.threads.check(journal, full)?;
        if let (Some(cpuset), Kind::Cgroup(cgroup)) = (&self.cpuset, &self.kind)
            && (self.threads.has_pinned_threads() || !cpuset.is_current(cgroup))
        {
            self.cpuset = None;
            self.threads.check(journal, true)?;
        }
        Ok(())
    }

    pub fn place(&mut self, journal: &Journal, allowed: &CpuSet, cpus: &CpuSet) -> Result<()> {
        match &self.cpuset {
            None => self.threads.place(journal, allowed, cpus),
            Some(cpuset) if cpuset.given() == cpus => Ok(()),
            Some(_) => {
                self.check(Some(journal), true)?;
                self.cpuset.as_mut().map_or(Ok(()), |cpuset| cpuset.place(journal, cpus))
            }
        }
    }

    /// Gives the long slice to the threads that are packed, and to no others.
    pub fn set_slices(&mut self, journal: &Journal, slice: &mut LongSlice) -> Result<()> {
        let narrow_cpuset = self.cpuset.as_ref().is_some_and(|it| it.given() != it.allowed());
        self.slices.follow(slice, journal, self.threads.packed(narrow_cpuset))
    }

    /// A last look before the drop, so that a thread pinned a moment ago keeps its pin.
    pub fn release(mut self, journal: Option<&Journal>) {
        let _ = self.threads.check(journal, true);
    }
}
