//! Demand in, a set of CPUs for each load out. No I/O and no clock.
//!
//! Loads that may use the same CPUs form a *pool*, one for each NUMA node, and share its cores.
//! Their demand is added before it is smoothed, since a hundred guests never peak together.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

pub use super::demand::Demand;
use super::demand::{Forecast, HEADROOM};
use super::topology::{Fill, Topology};
use crate::linux::cpus::CpuSet;

/// Even an idle pool needs a core that others have not filled.
const LEAST_ROOM: f64 = 0.01;

/// Threads that are placed together.
#[derive(Clone, Copy, Debug)]
pub struct Load<'a> {
    /// What the admin lets them use.
    pub allowed: &'a CpuSet,
    /// The nodes that hold their memory, each with its weight. Empty if any will do.
    pub nodes: &'a [(u32, f64)],
    pub demand: Demand,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub cpus: CpuSet,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Watching,
    /// `busy` is the recent peak, in threads, of all that share the cores.
    Packed {
        busy: f64,
    },
    Full {
        busy: f64,
    },
    NodesOverloaded {
        busy: f64,
    },
    NoUsableCpu,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Watching => write!(f, "watching its load"),
            Self::Packed { busy } => write!(f, "enough for {busy:.1} busy threads"),
            Self::Full { busy } => write!(f, "{busy:.1} busy threads need every core"),
            Self::NodesOverloaded { busy } => {
                write!(f, "{busy:.1} busy threads are more than its NUMA nodes can run")
            }
            Self::NoUsableCpu => write!(f, "its CPUs are all isolated or offline"),
        }
    }
}

/// The part of one big core that a pool may use.
#[derive(Clone)]
struct CoreShare {
    cpus: CpuSet,
    /// For each small core: its index in `Policy::capacity`, and the threads that fit.
    small_cores: Vec<(usize, f64)>,
}

#[derive(Clone)]
struct Pool {
    node: Option<u32>,
    cpus: CpuSet,
    cores: Vec<CoreShare>,
    forecast: Forecast,
    /// This round's demand; `None` if no load belongs here any more.
    demand: Option<Demand>,
    room: Option<f64>,
    given: CpuSet,
}

#[derive(Clone)]
pub struct Policy {
    topology: Topology,
    fill: Fill,
    /// The busy threads that each small core takes, in packing order.
    capacity: Vec<f64>,
    /// By what the admin allowed: the pool for any node, then one for each node within it.
    pools: HashMap<CpuSet, Vec<Pool>>,
}

impl Policy {
    pub fn new(topology: Topology, fill: Fill) -> Self {
        let usable = topology.usable();
        let small_cores = topology.big_cores.iter().flat_map(|core| &core.small_cores);
        let capacity = small_cores.map(|small| threads_that_fit(small, &usable, fill)).collect();
        Self { topology, fill, capacity, pools: HashMap::new() }
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// A placement for each load, in order. Call it at a steady pace, some tens of milliseconds
    /// apart; `now` counts from any fixed moment.
    pub fn decide(&mut self, now: Duration, loads: &[Load<'_>]) -> Vec<Placement> {
        self.gather(loads);
        self.share_out(now);
        loads.iter().map(|load| self.place(load)).collect()
    }

    fn gather(&mut self, loads: &[Load<'_>]) {
        self.pools.values_mut().flatten().for_each(|pool| pool.demand = None);
        for load in loads {
            if !self.pools.contains_key(load.allowed) {
                self.pools.insert(load.allowed.clone(), self.pools_within(load.allowed));
            }
            let Some(pools) = self.pools.get_mut(load.allowed) else { continue };
            let homes = homes(pools, load.nodes);
            let total: f64 = homes.iter().map(|(_, weight)| weight).sum();
            for (home, weight) in homes {
                *pools[home].demand.get_or_insert_default() += load.demand.scale(weight / total);
            }
        }
        self.pools.retain(|_, pools| pools.iter().any(|pool| pool.demand.is_some()));
    }

    /// Pools with the least choice go first, and the others make do with the room that is left.
    fn share_out(&mut self, now: Duration) {
        let mut active = Vec::new();
        for (allowed, pools) in &mut self.pools {
            for pool in pools {
                match pool.demand {
                    Some(demand) => {
                        pool.room = pool.forecast.update(now, demand);
                        active.push(((pool.cpus.len(), allowed, pool.node), pool));
                    }
                    None => pool.forecast = Forecast::default(),
                }
            }
        }
        active.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        let mut spare = self.capacity.clone();
        active.into_iter().for_each(|(_, pool)| pool.take_cores(&mut spare));
    }

    fn place(&self, load: &Load<'_>) -> Placement {
        let everything = |reason| Placement { cpus: load.allowed.clone(), reason };
        let pools = &self.pools[load.allowed];
        let homes = homes(pools, load.nodes);
        let homes = || homes.iter().map(|&(home, _)| &pools[home]);
        if pools[0].cores.is_empty() {
            return everything(Reason::NoUsableCpu);
        }
        let Some(room) = homes().map(|pool| pool.room).sum::<Option<f64>>() else {
            return everything(Reason::Watching);
        };
        let busy = room / HEADROOM;
        if homes().all(|pool| pool.given != pool.cpus) {
            let cpus = homes().map(|pool| &pool.given).collect();
            return Placement { cpus, reason: Reason::Packed { busy } };
        }
        let cpus: CpuSet = homes().map(|pool| &pool.cpus).collect();
        // Remote memory is slow, but not as slow as having no CPU.
        if busy > cpus.len() as f64 * HEADROOM && cpus != pools[0].cpus {
            let reason = Reason::NodesOverloaded { busy };
            return Placement { cpus: pools[0].cpus.clone(), reason };
        }
        Placement { cpus, reason: Reason::Full { busy } }
    }

    fn pools_within(&self, allowed: &CpuSet) -> Vec<Pool> {
        let usable = allowed & &self.topology.usable();
        let nodes = self.topology.nodes.iter().filter(|(_, cpus)| cpus.overlaps(&usable));
        let mut pools = vec![self.pool(None, usable.clone())];
        if nodes.clone().count() > 1 {
            pools.extend(nodes.map(|(&node, cpus)| self.pool(Some(node), cpus & &usable)));
        }
        pools
    }

    fn pool(&self, node: Option<u32>, cpus: CpuSet) -> Pool {
        let mut cores = Vec::new();
        let mut first_small = 0;
        for core in &self.topology.big_cores {
            if core.cpus.overlaps(&cpus) {
                let fit = |small| threads_that_fit(small, &cpus, self.fill);
                let small_cores = (first_small..).zip(core.small_cores.iter().map(fit)).collect();
                cores.push(CoreShare { cpus: &core.cpus & &cpus, small_cores });
            }
            first_small += core.small_cores.len();
        }
        let (forecast, given) = Default::default();
        Pool { node, cpus, cores, forecast, demand: None, room: None, given }
    }
}

impl Pool {
    /// Takes whole big cores, in packing order, until their spare room covers the need.
    fn take_cores(&mut self, spare: &mut [f64]) {
        self.given = CpuSet::default();
        let mut need = self.room.unwrap_or(0.0).max(LEAST_ROOM);
        for core in &self.cores {
            self.given |= &core.cpus;
            for &(small, fits) in &core.small_cores {
                let taken = need.min(fits).min(spare[small]);
                spare[small] -= taken;
                need -= taken;
            }
            if need <= 0.0 {
                break;
            }
        }
    }
}

/// The pools that a load's demand goes to, by index, with their weights.
fn homes(pools: &[Pool], nodes: &[(u32, f64)]) -> Vec<(usize, f64)> {
    let home = |&(node, weight): &(u32, f64)| {
        let index = pools.iter().position(|pool| pool.node == Some(node))?;
        (weight > 0.0).then_some((index, weight))
    };
    let homes: Vec<_> = nodes.iter().filter_map(home).collect();
    if homes.is_empty() { vec![(0, 1.0)] } else { homes }
}

fn threads_that_fit(small_core: &CpuSet, usable: &CpuSet, fill: Fill) -> f64 {
    (small_core & usable).len().min(fill.get()) as f64
}
