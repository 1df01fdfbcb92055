//! The policy on simulated machines and simulated load.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::pack::TICK;
use super::plan;
use super::policy::{Demand, Load, Placement, Policy, Reason};
use super::topology::{Fill, Topology};
use crate::linux::cpu_layout::{Layout, Siblings};
use crate::linux::cpus::{Cpu, CpuSet};

const SECOND: usize = 20;

#[derive(Clone, Debug)]
struct Guest {
    allowed: CpuSet,
    nodes: Vec<(u32, f64)>,
    demand: Demand,
}

fn running(threads: f64) -> Demand {
    Demand { running: threads, waiting: 0.0 }
}

fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

#[derive(Clone)]
struct Host {
    policy: Policy,
    now: Duration,
}

impl Host {
    fn new(topology: &Topology, fill: usize) -> Self {
        Self {
            policy: Policy::new(topology.clone(), Fill::new(fill).unwrap()),
            now: Duration::ZERO,
        }
    }

    fn guest(&self, threads: f64) -> Guest {
        let allowed = self.policy.topology().online.clone();
        Guest { allowed, nodes: Vec::new(), demand: running(threads) }
    }

    fn run(&mut self, ticks: usize, guests: &[Guest]) -> Vec<Placement> {
        let loads = guests.iter().map(|guest| Load {
            allowed: &guest.allowed,
            nodes: &guest.nodes,
            demand: guest.demand,
        });
        let loads: Vec<_> = loads.collect();
        let tick = |_| {
            self.now += TICK;
            self.policy.decide(self.now, &loads)
        };
        (0..ticks).map(tick).reduce(|_, latest| latest).unwrap()
    }

    /// The CPUs of a lone guest after `ticks` of `demand`.
    fn alone(&mut self, ticks: usize, demand: Demand) -> CpuSet {
        let guest = Guest { demand, ..self.guest(0.0) };
        self.run(ticks, &[guest]).remove(0).cpus
    }
}

#[test]
fn power10_load_gets_its_plan_and_an_eighth_more() {
    let power10 = Topology::regular(6, 96, 2, 4);
    for (threads, fill, big_cores) in [(32.0, 1, 18), (128.0, 2, 36), (512.0, 1, 96)] {
        let cpus = Host::new(&power10, fill).alone(5 * SECOND, running(threads));
        assert_eq!(cpus, (0..big_cores * 8).map(Cpu).collect());
    }
}

#[test]
fn nothing_is_narrowed_on_first_sight() {
    let mut host = Host::new(&Topology::regular(1, 4, 1, 2), 1);
    assert_eq!(host.alone(SECOND, running(0.0)), set("0-7"));
}

#[test]
fn mostly_idle_guests_share_one_core() {
    let mut host = Host::new(&Topology::regular(1, 8, 1, 2), 1);
    let guests = vec![host.guest(0.02); 40];
    assert!(host.run(5 * SECOND, &guests).iter().all(|placed| placed.cpus == set("0-1")));
}

#[test]
fn a_surge_is_met_in_one_step_and_outlasted_by_under_ten_seconds() {
    let mut host = Host::new(&Topology::regular(1, 16, 1, 1), 1);
    assert_eq!(host.alone(5 * SECOND, running(0.3)), set("0"));
    host.alone(1, Demand { running: 0.5, waiting: 1.0 });
    assert_eq!(host.alone(2, Demand { running: 1.0, waiting: 7.0 }), set("0-8"));
    assert_eq!(host.alone(7 * SECOND, running(0.3)), set("0-8"));
    assert_eq!(host.alone(3 * SECOND, running(0.3)), set("0"));
}

#[test]
fn short_bursts_that_collide_do_not_wake_a_core() {
    let mut host = Host::new(&Topology::regular(1, 2, 1, 1), 1);
    host.alone(5 * SECOND, running(0.4));
    for _ in 0..100 {
        assert_eq!(host.alone(1, Demand { running: 0.8, waiting: 0.8 }), set("0"));
        assert_eq!(host.alone(1, running(0.0)), set("0"));
    }
}

#[test]
fn work_that_queues_only_when_packed_is_tried_ever_more_rarely() {
    let mut host = Host::new(&Topology::regular(1, 4, 1, 1), 1);
    let mut cpus = set("0-3");
    let mut narrowed_at = Vec::new();
    for tick in 0..1200 * SECOND {
        let waiting = if cpus.len() == 1 { 1.0 } else { 0.0 };
        let next = host.alone(1, Demand { running: 0.6, waiting });
        if next.len() == 1 && cpus.len() > 1 {
            narrowed_at.push(tick / SECOND);
        }
        cpus = next;
    }
    assert!(narrowed_at.iter().filter(|second| **second > 600).count() <= 2, "{narrowed_at:?}");
    assert_eq!(host.alone(10 * SECOND, running(0.1)), set("0"), "lighter work is packed as usual");
}

#[test]
fn a_core_that_a_pinned_thread_fills_is_not_counted_as_room() {
    let mut host = Host::new(&Topology::regular(1, 4, 1, 1), 1);
    let guests = [host.guest(0.2), Guest { allowed: set("0"), ..host.guest(1.0) }];
    assert_eq!(host.run(5 * SECOND, &guests)[0].cpus, set("0-1"));
}

#[test]
fn guests_get_the_lowest_cores_of_the_nodes_that_hold_their_memory() {
    let mut host = Host::new(&Topology::regular(3, 12, 1, 1), 1);
    let on = |nodes: &[(u32, f64)], threads| Guest { nodes: nodes.to_vec(), ..host.guest(threads) };
    let guests = [on(&[(1, 1.0)], 1.5), on(&[(0, 0.5), (2, 0.5)], 0.2), on(&[(9, 1.0)], 0.1)];
    let placed = host.run(5 * SECOND, &guests).into_iter().map(|placed| placed.cpus.to_string());
    assert_eq!(placed.collect::<Vec<_>>(), ["1,4", "0,2", "0"]);
}

#[test]
fn a_guest_leaves_its_node_only_when_threads_queue_there() {
    let mut host = Host::new(&Topology::regular(2, 4, 1, 2), 1);
    let [full, over] = [4.0, 6.0].map(|busy| Guest { nodes: vec![(1, 1.0)], ..host.guest(busy) });
    assert_eq!(host.run(5 * SECOND, &[full])[0].cpus, set("2-3,6-7"));
    assert_eq!(host.run(3, &[over])[0].cpus, set("0-7"));
}

/// Up to 48 CPUs with holes in their numbers, cores of any shape, and nodes that may cut across
/// cores, as bad firmware has them.
fn any_topology() -> impl Strategy<Value = Topology> {
    let cpu = (0..3u32, 0..12u32, 0..2u32, 0..4u32, prop::bool::weighted(0.1), 1..4u64);
    vec(cpu, 1..48).prop_map(|cpus| {
        let mut layout = Layout::default();
        let number = |index: usize| Cpu(index as u32 * 3 + cpus[index].0);
        for (index, &(_, core, small, node, isolated, speed)) in cpus.iter().enumerate() {
            let in_core = || (0..cpus.len()).filter(|other| cpus[*other].1 == core);
            let in_small = in_core().filter(|other| cpus[*other].2 == small);
            let siblings = Siblings {
                core: Some(in_core().map(number).collect()),
                l1_data: Some(in_small.map(number).collect()),
                ..Siblings::default()
            };
            layout.siblings.insert(number(index), siblings);
            layout.speed.insert(number(index), speed);
            layout.nodes.entry(node * 2).or_default().insert(number(index));
            layout.isolated.extend(isolated.then(|| number(index)));
        }
        Topology::new(&layout, false)
    })
}

fn any_demand() -> impl Strategy<Value = Demand> {
    let threads = || prop_oneof![Just(0.0), 0.0..1.0, 0.0..12.0];
    (threads(), threads()).prop_map(|(running, waiting)| Demand { running, waiting })
}

fn any_host() -> impl Strategy<Value = (Host, Vec<Guest>)> {
    let some_cpus = vec((0..150u32).prop_map(Cpu), 1..100).prop_map(CpuSet::from_iter);
    let allowed = prop_oneof![Just(set("0-149")), some_cpus];
    let guest = (allowed, prop::collection::btree_map(0..8u32, 0.1..1.0, 0..3), any_demand())
        .prop_map(|(allowed, nodes, demand)| Guest {
            allowed,
            nodes: nodes.into_iter().collect(),
            demand,
        });
    (any_topology(), 1..4usize, vec(guest, 1..6))
        .prop_map(|(topology, fill, guests)| (Host::new(&topology, fill), guests))
}

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.policy.topology().fmt(f)
    }
}

fn with_demands(guests: &[Guest], demands: &[Demand]) -> Vec<Guest> {
    let changed = |(guest, &demand): (&Guest, _)| Guest { demand, ..guest.clone() };
    guests.iter().zip(demands.iter().cycle()).map(changed).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_set_is_never_empty_nor_outside_what_was_allowed(
        (mut host, guests) in any_host(),
        phases in vec((1..100usize, vec(any_demand(), 1..6)), 1..6),
    ) {
        let usable = host.policy.topology().usable();
        for (ticks, demands) in phases {
            let placements = host.run(ticks, &with_demands(&guests, &demands));
            for (guest, placed) in guests.iter().zip(placements) {
                prop_assert!(!placed.cpus.is_empty());
                prop_assert!(placed.cpus.is_subset(&guest.allowed));
                prop_assert!(placed.cpus == guest.allowed || placed.cpus.is_subset(&usable));
            }
        }
    }

    #[test]
    fn more_demand_never_gets_fewer_cores(
        (mut host, guests) in any_host(),
        extra in vec(any_demand(), 6),
        before in 1..100usize,
        after in 1..100usize,
    ) {
        host.run(before, &guests);
        let mut busier = guests.clone();
        busier.iter_mut().zip(extra).for_each(|(guest, extra)| guest.demand += extra);
        let more = host.clone().run(after, &busier);
        for (less, more) in host.run(after, &guests).iter().zip(&more) {
            prop_assert!(less.cpus.is_subset(&more.cpus), "{less:?} against {more:?}");
        }
    }

    #[test]
    fn steady_demand_stops_moving((mut host, guests) in any_host(), past in vec(any_demand(), 6)) {
        let cpus = |placed: Vec<Placement>| placed.into_iter().map(|p| p.cpus).collect::<Vec<_>>();
        host.run(5 * SECOND, &with_demands(&guests, &past));
        let settled = cpus(host.run(10 * SECOND, &guests));
        for _ in 0..12 * SECOND {
            prop_assert_eq!(&cpus(host.run(1, &guests)), &settled);
        }
    }

    #[test]
    fn a_guest_stays_on_its_nodes_while_they_can_run_it((mut host, guests) in any_host()) {
        let topology = host.policy.topology().clone();
        for (guest, placed) in guests.iter().zip(host.run(5 * SECOND, &guests)) {
            let nodes = guest.nodes.iter().filter_map(|(id, _)| topology.nodes.get(id));
            let home: CpuSet = nodes.collect();
            let home = &(&home & &guest.allowed) & &topology.usable();
            match placed.reason {
                Reason::NodesOverloaded { busy } => prop_assert!(busy > home.len() as f64),
                _ => prop_assert!(home.is_empty() || placed.cpus.is_subset(&home)),
            }
        }
    }

    #[test]
    fn a_plan_shares_no_small_core_while_it_has_a_free_one(
        topology in any_topology(),
        threads in 0..60usize,
        fill in 1..4usize,
    ) {
        let usable = topology.usable();
        let cpus = plan::pack(&topology, threads, Fill::new(fill).unwrap());
        prop_assert_eq!(cpus.len(), threads.min(usable.len()));
        prop_assert!(cpus.is_subset(&usable));
        let cores = topology.big_cores.iter().filter(|core| core.cpus.overlaps(&usable));
        let awake = cores.take(topology.big_cores_in(&cpus));
        prop_assert!(awake.clone().all(|core| core.cpus.overlaps(&cpus)), "a core was skipped");
        let small_cores = awake.flat_map(|core| &core.small_cores).filter(|s| s.overlaps(&usable));
        let loads: Vec<usize> = small_cores.map(|small| (small & &cpus).len()).collect();
        prop_assert!(!loads.contains(&0) || loads.iter().all(|threads| *threads <= 1));
    }
}
