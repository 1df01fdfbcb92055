//! Demand in, a set of CPUs for each load out. No I/O and no clock.
//!
//! Loads that may use the same CPUs form a *pool*, one for each NUMA node, and share its cores.
//! Their demand is added before it is smoothed, since a hundred guests never peak together.

use std::collections::HashMap;
use std::fmt;
use std::iter::repeat;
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

/// The part of one small core that a pool may use.
#[derive(Clone)]
struct Slot {
    /// Indexes `Topology::big_cores`.
    big_core: u32,
    /// Indexes `Policy::capacity`.
    small_core: u32,
    threads: f64,
}

#[derive(Clone)]
struct Pool {
    node: Option<u32>,
    cpus: CpuSet,
    /// Pools with the fewest CPUs choose first, and of equals the oldest.
    order: (usize, u64),
    slots: Vec<Slot>,
    forecast: Forecast,
    /// This round's demand; `None` if no load belongs here any more.
    demand: Option<Demand>,
    room: Option<f64>,
    /// The last big core in `given`.
    last_big_core: Option<u32>,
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
    sets_seen: u64,
}

impl Policy {
    pub fn new(topology: Topology, fill: Fill) -> Self {
        let usable = topology.usable();
        let small_cores = topology.big_cores.iter().flat_map(|core| &core.small_cores);
        let capacity = small_cores.map(|small| threads_that_fit(small, &usable, fill)).collect();
        Self { topology, fill, capacity, pools: HashMap::new(), sets_seen: 0 }
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// A placement for each load, in order. Call it at a steady pace, some tens of milliseconds
    /// apart; `now` counts from any fixed moment.
    pub fn decide(&mut self, now: Duration, loads: &[Load<'_>]) -> Vec<Placement> {
        let mut chosen = Vec::new();
        self.gather(loads, &mut chosen);
        self.share_out(now);
        loads.iter().map(|load| self.place(load, &mut chosen)).collect()
    }

    fn gather(&mut self, loads: &[Load<'_>], chosen: &mut Vec<(usize, f64)>) {
        self.pools.values_mut().flatten().for_each(|pool| pool.demand = None);
        for load in loads {
            let pools = match self.pools.get_mut(load.allowed) {
                Some(pools) => pools,
                None => {
                    self.sets_seen += 1;
                    let pools = self.pools_within(load.allowed);
                    self.pools.entry(load.allowed.clone()).or_insert(pools)
                }
            };
            choose_pools(pools, load.nodes, chosen);
            let total: f64 = chosen.iter().map(|(_, weight)| weight).sum();
            for &(index, weight) in chosen.iter() {
                *pools[index].demand.get_or_insert_default() += load.demand.scale(weight / total);
            }
        }
        self.pools.retain(|_, pools| pools.iter().any(|pool| pool.demand.is_some()));
    }

    /// Pools with the least choice go first, and the others make do with the room that is left.
    fn share_out(&mut self, now: Duration) {
        let mut active = Vec::new();
        for pool in self.pools.values_mut().flatten() {
            match pool.demand {
                Some(demand) => {
                    pool.room = pool.forecast.update(now, demand);
                    active.push((pool.order, pool.node, pool));
                }
                None => pool.forecast = Forecast::default(),
            }
        }
        active.sort_unstable_by_key(|&(order, node, _)| (order, node));
        let mut spare = self.capacity.clone();
        active.into_iter().for_each(|(.., pool)| pool.take_cores(&self.topology, &mut spare));
    }

    fn place(&self, load: &Load<'_>, chosen: &mut Vec<(usize, f64)>) -> Placement {
        let everything = |reason| Placement { cpus: load.allowed.clone(), reason };
        let pools = &self.pools[load.allowed];
        choose_pools(pools, load.nodes, chosen);
        let chosen = || chosen.iter().map(|&(index, _)| &pools[index]);
        if pools[0].slots.is_empty() {
            return everything(Reason::NoUsableCpu);
        }
        let Some(room) = chosen().map(|pool| pool.room).sum::<Option<f64>>() else {
            return everything(Reason::Watching);
        };
        let busy = room / HEADROOM;
        if chosen().all(|pool| pool.given != pool.cpus) {
            let cpus = chosen().map(|pool| &pool.given).collect();
            return Placement { cpus, reason: Reason::Packed { busy } };
        }
        let cpus: CpuSet = chosen().map(|pool| &pool.cpus).collect();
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
        let big_cores = self.topology.big_cores.iter().zip(0..);
        let small_cores =
            big_cores.flat_map(|(core, big)| core.small_cores.iter().zip(repeat(big)));
        let usable = small_cores.zip(0..).filter(|((small, _), _)| small.overlaps(&cpus));
        let slots = usable.map(|((small, big_core), small_core)| Slot {
            big_core,
            small_core,
            threads: threads_that_fit(small, &cpus, self.fill),
        });
        Pool {
            node,
            order: (cpus.len(), self.sets_seen),
            slots: slots.collect(),
            cpus,
            forecast: Forecast::default(),
            demand: None,
            room: None,
            last_big_core: None,
            given: CpuSet::default(),
        }
    }
}

impl Pool {
    /// Takes whole big cores, in packing order, until their spare room covers the need.
    fn take_cores(&mut self, topology: &Topology, spare: &mut [f64]) {
        let mut need = self.room.unwrap_or(0.0).max(LEAST_ROOM);
        let mut last_big_core = 0;
        for slot in &self.slots {
            let spare = &mut spare[slot.small_core as usize];
            let taken = need.min(slot.threads).min(*spare);
            (*spare, need, last_big_core) = (*spare - taken, need - taken, slot.big_core);
            if need <= 0.0 {
                break;
            }
        }
        if self.last_big_core.replace(last_big_core) != Some(last_big_core) {
            let cores = topology.big_cores.iter().take(last_big_core as usize + 1);
            self.given = &cores.map(|core| &core.cpus).collect::<CpuSet>() & &self.cpus;
        }
    }
}

/// Lists in `chosen` the pools that a load's demand goes to, by index, with their weights.
fn choose_pools(pools: &[Pool], nodes: &[(u32, f64)], chosen: &mut Vec<(usize, f64)>) {
    let index = |&(node, weight): &(u32, f64)| {
        let index = pools.iter().position(|pool| pool.node == Some(node))?;
        (weight > 0.0).then_some((index, weight))
    };
    chosen.clear();
    chosen.extend(nodes.iter().filter_map(index));
    if chosen.is_empty() {
        chosen.push((0, 1.0));
    }
}

fn threads_that_fit(small_core: &CpuSet, usable: &CpuSet, fill: Fill) -> f64 {
    (small_core & usable).len().min(fill.get()) as f64
}
