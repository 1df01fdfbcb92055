//! Where a number of always-busy threads would run, packed and spread.

use super::topology::{BigCore, Fill, Topology};
use crate::linux::cpus::{Cpu, CpuSet};

/// One CPU for each thread, on as few big cores as `fill` allows.
pub fn pack(topology: &Topology, threads: usize, fill: Fill) -> CpuSet {
    let usable = topology.usable();
    let mut room = 0;
    let needed = topology.big_cores.iter().take_while(|core| {
        let short = room < threads;
        room += small_cores(core, &usable).map(|cpus| cpus.len().min(fill.get())).sum::<usize>();
        short
    });
    round_robin(needed.flat_map(|core| small_cores(core, &usable)).collect(), threads)
}

/// The big cores that a scheduler keeps awake if it gives each thread one while it can.
pub fn big_cores_when_spread(topology: &Topology, threads: usize) -> usize {
    threads.min(topology.big_cores_in(&topology.usable()))
}

fn small_cores(core: &BigCore, usable: &CpuSet) -> impl Iterator<Item = Vec<Cpu>> {
    core.small_cores.iter().map(move |small| (small & usable).iter().collect())
}

/// Gives every small core a thread before any gets a second.
fn round_robin(small_cores: Vec<Vec<Cpu>>, threads: usize) -> CpuSet {
    let rounds = small_cores.iter().map(Vec::len).max().unwrap_or(0);
    let round = |round| small_cores.iter().filter_map(move |cpus| cpus.get(round).copied());
    (0..rounds).flat_map(round).take(threads).collect()
}
