//! Packing a cgroup as a whole, so that what starts in it is packed from birth.

use std::path::PathBuf;

use anyhow::Result;

use crate::linux::cgroup::Cgroup;
use crate::linux::cpus::CpuSet;
use crate::linux::cpuset;
use crate::linux::cpuset_record::Narrowed;
use crate::linux::journal::{Entry, Journal};
use crate::linux::process::Pid;
use crate::linux::undo::Change;

/// Puts the cgroup's CPUs back on drop.
pub struct Cpuset {
    dir: PathBuf,
    original: CpuSet,
    allowed: CpuSet,
    narrowed: Option<(CpuSet, Entry)>,
}

impl Cpuset {
    /// `None` unless the target has a cpuset of its own that is safe to change.
    pub fn of(target: &Cgroup, usable: &CpuSet) -> Option<Self> {
        let dir = Self::own_dir(target)?;
        let original = cpuset::configured(&dir).ok()?;
        let allowed = allowed(&original, &cpuset::ceiling(&dir).ok()?);
        let fit = !allowed.is_empty() && allowed.is_subset(usable);
        fit.then_some(Self { dir, original, allowed, narrowed: None })
    }

    fn own_dir(target: &Cgroup) -> Option<PathBuf> {
        let cgroup = target.with("cpuset").filter(|cgroup| !cgroup.is_top())?;
        let members = cgroup.pids().ok()?;
        // On v1 the same path in another tree may hold other processes.
        let same = cgroup == *target || target.pids().is_ok_and(|pids| pids == members);
        let fit = same && !members.contains(&Pid::own()) && cpuset::can_narrow(cgroup.dir());
        fit.then(|| cgroup.dir().to_path_buf())
    }

    /// Whether all that `of` found still holds, and nobody else has written to the cpuset.
    pub fn is_current(&self, target: &Cgroup) -> bool {
        Self::own_dir(target).is_some()
            && self.is_as_left()
            && cpuset::ceiling(&self.dir)
                .is_ok_and(|cpus| allowed(&self.original, &cpus) == self.allowed)
    }

    fn is_as_left(&self) -> bool {
        cpuset::configured(&self.dir).is_ok_and(|cpus| cpus == *self.written())
    }

    fn written(&self) -> &CpuSet {
        self.narrowed.as_ref().map_or(&self.original, |(cpus, _)| cpus)
    }

    pub fn allowed(&self) -> &CpuSet {
        &self.allowed
    }

    pub fn given(&self) -> &CpuSet {
        self.narrowed.as_ref().map_or(&self.allowed, |(cpus, _)| cpus)
    }

    pub fn place(&mut self, journal: &Journal, cpus: &CpuSet) -> Result<()> {
        if *cpus == self.allowed {
            self.narrowed = None;
            return Ok(());
        }
        let record = |masks: &[&CpuSet]| {
            journal.record(Change::Cpuset(Narrowed {
                dir: self.dir.clone(),
                original: self.original.clone(),
                masks: masks.iter().map(|&mask| mask.clone()).collect(),
            }))
        };
        let union: CpuSet = [self.written(), cpus].into_iter().collect();
        let (on_the_way, entry) = (record(&[&union])?, record(&[cpus])?);
        cpuset::change(&self.dir, self.written(), cpus)?;
        on_the_way.forget();
        if let Some((_, earlier)) = self.narrowed.replace((cpus.clone(), entry)) {
            earlier.forget();
        }
        Ok(())
    }
}

fn allowed(original: &CpuSet, ceiling: &CpuSet) -> CpuSet {
    if original.is_empty() { ceiling.clone() } else { original & ceiling }
}
