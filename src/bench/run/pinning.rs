//! Starting guests on chosen CPUs.

use anyhow::{Context, Result};

use crate::bench::experiment::trial::Chase;
use crate::linux::affinity::{self, Confinement, THIS_THREAD};
use crate::linux::cpus::{Cpu, CpuSet};

/// Calls `start` with this thread confined to `cpus`, which what it starts inherits.
pub fn on_cpus<T>(cpus: &CpuSet, start: impl FnOnce() -> Result<T>) -> Result<T> {
    let _confined = Confinement::to(cpus).context("cannot pin a guest")?;
    start()
}

/// Each guest gets the next CPUs. Left to the scheduler, three guests on two cores would differ
/// in speed by more than 10%.
pub fn cpus_for(chase: &Chase, at: usize) -> Result<CpuSet> {
    let allowed: Vec<Cpu> = affinity::get(THIS_THREAD)?.iter().collect();
    Ok(allowed.into_iter().cycle().skip(at * chase.guest.vcpus).take(chase.guest.vcpus).collect())
}
