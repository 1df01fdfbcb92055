//! Idle targets, which are visited only at every third tick: a *sweep*.
//!
//! Even one system call a tick is too much for hundreds of them. A surge that a sweep finds counts
//! for each tick that it has lasted, so it is acted on as soon as if it had been watched.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{MemoryNodes, TICK};
use crate::cpu::policy::{Demand, Load};
use crate::linux::cpus::CpuSet;

/// More would find a surge later than the three samples that it takes anyway.
const TICKS_PER_SWEEP: u32 = 3;
/// A target is idle once no reading has shown this much running for `IDLE_AFTER`.
pub const LEAST_BUSY: f64 = 0.1;
pub const IDLE_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct IdleTargets {
    last_sweep: Duration,
    /// Their demand at the last sweep, added up by where it may run. It stands in for them until
    /// the next.
    loads: BTreeMap<CpuSet, Vec<(MemoryNodes, Demand)>>,
}

impl IdleTargets {
    /// If a sweep is due, starts it and gives the time since the last.
    pub fn start_sweep(&mut self, now: Duration) -> Option<Duration> {
        let since = now.saturating_sub(self.last_sweep);
        (since + TICK / 2 >= TICK * TICKS_PER_SWEEP).then(|| {
            *self = Self { last_sweep: now, loads: BTreeMap::new() };
            since
        })
    }

    pub fn add(&mut self, load: Load<'_>) {
        let alike = match self.loads.get_mut(load.allowed) {
            Some(alike) => alike,
            None => self.loads.entry(load.allowed.clone()).or_default(),
        };
        let same_nodes =
            |nodes: &MemoryNodes| nodes.iter().map(|it| it.0).eq(load.nodes.iter().map(|it| it.0));
        match alike.iter_mut().find(|(nodes, _)| same_nodes(nodes)) {
            Some((_, demand)) => *demand += load.demand,
            None => alike.push((load.nodes.into(), load.demand)),
        }
    }

    pub fn loads(&self) -> impl Iterator<Item = Load<'_>> {
        self.loads.iter().flat_map(|(allowed, alike)| {
            alike.iter().map(move |(nodes, demand)| Load { allowed, nodes, demand: *demand })
        })
    }
}

/// How many samples a surge is worth that a sweep found after it had `lasted` this long.
pub fn samples_in(lasted: Duration) -> u32 {
    (lasted.div_duration_f64(TICK).round() as u32).clamp(1, TICKS_PER_SWEEP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_surge_has_three_samples_within_200_ms_wherever_it_falls_between_sweeps() {
        for millis in 25..=150 {
            let found_after = Duration::from_millis(millis);
            assert!(
                found_after + TICK * (3 - samples_in(found_after)) <= Duration::from_millis(175)
            );
        }
    }

    #[test]
    fn idle_demand_stands_until_the_next_sweep() {
        let (mut idle, allowed) = (IdleTargets::default(), "0-3".parse().unwrap());
        let demand = Demand { running: 0.25, waiting: 0.0 };
        for nodes in [&[(0, 1.0)], &[(1, 1.0)], &[(0, 0.5)]] {
            idle.add(Load { allowed: &allowed, nodes, demand });
        }
        assert_eq!(idle.start_sweep(TICK * 2), None);
        assert_eq!(idle.loads().map(|load| load.demand.running).collect::<Vec<_>>(), [0.5, 0.25]);
        assert_eq!(idle.start_sweep(TICK * 3), Some(TICK * 3));
        assert_eq!(idle.loads().count(), 0);
    }
}
