//! Starting guests on chosen CPUs.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::bench::experiment::trial::Chase;

/// Calls `start` with this thread confined to `cpus`, which what it starts inherits.
pub fn on_cpus<T>(
    cpus: impl IntoIterator<Item = usize>,
    start: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (before, mut only) = (sched_getaffinity(None)?, CpuSet::new());
    cpus.into_iter().filter(|cpu| *cpu < CpuSet::MAX_CPU).for_each(|cpu| only.set(cpu));
    sched_setaffinity(None, &only).context("cannot pin a guest")?;
    let started = start();
    sched_setaffinity(None, &before)?;
    started
}

/// Each guest gets the next CPUs. Left to the scheduler, three guests on two cores would differ
/// in speed by more than 10%.
pub fn cpus_for(chase: &Chase, at: usize) -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
    Ok(cpus.cycle().skip(at * chase.guest.vcpus).take(chase.guest.vcpus).collect())
}
