//! The policy against a simulated host. No kernel is involved: a guest is a list of 1 MiB
//! chunks with the time of their last use, and the tracker and the LRU are perfect.

use std::ops::Range;
use std::time::Duration;

use super::*;
use crate::memory::pools::Level;
use crate::memory::reading::{Footprint, Reading};
use crate::units::Amount;

const MINUTE: u64 = 60;

fn mib(count: usize) -> Bytes {
    Bytes::mib(count as u64)
}

struct Guest {
    /// When each chunk was last used; `None` if it is in swap.
    chunks: Vec<Option<u64>>,
    hot: Range<usize>,
    /// Every huge page has some of the hot set in it.
    huge: bool,
    /// Its tracker draws out any window that ends before this time.
    returning_until: u64,
    limits: Limits,
    seen: Observation,
    window_began: u64,
    last: Option<Decision>,
}

impl Guest {
    fn new(size: usize, hot: usize) -> Self {
        Self {
            chunks: vec![Some(0); size],
            hot: 0..hot,
            huge: false,
            returning_until: 0,
            limits: Limits::default(),
            seen: Observation { pools: vec![Pool::Host], ..Observation::default() },
            window_began: 0,
            last: None,
        }
    }

    fn resident(&self) -> usize {
        self.chunks.iter().flatten().count()
    }

    fn reason(&self) -> Reason {
        self.last.clone().unwrap().reason
    }

    fn work(&mut self, now: u64) {
        let size = self.chunks.len();
        for index in self.hot.clone() {
            if self.chunks[index % size].replace(now).is_none() {
                self.seen.strain.refaults += mib(1).pages().0;
            }
        }
        let (open, window) = (now - self.window_began, self.limits.cold_after.as_secs());
        let ages = [window / 8, window / 4, window / 2, window];
        let at_an_end = open % window == 0;
        if self.seen.phase == Phase::Measuring && (ages.contains(&open) || at_an_end) {
            let idle_for = |age: u64| {
                let idle = self.chunks.iter().flatten().filter(|used| now - **used >= age);
                (Duration::from_secs(age), mib(idle.count()))
            };
            let idle: Vec<_> = ages.into_iter().filter(|age| *age <= open).map(idle_for).collect();
            let resident = mib(self.resident());
            let footprint = Footprint { size: mib(size), resident, ..Footprint::default() };
            let mut reading = Reading::from_idle(footprint, &idle, resident.scale(0.02));
            if self.huge {
                (reading.mixed_huge, reading.stranded) = (resident, idle[idle.len() - 1].1);
            }
            reading.still_returning = at_an_end && now < self.returning_until;
            if at_an_end && !reading.still_returning {
                self.seen.phase = Phase::Measured;
            }
            self.seen.reading = Some(reading);
        }
    }

    fn act(&mut self, action: Action, now: u64) {
        match action {
            Action::Hold => {}
            Action::Collapse => self.seen.has_split = false,
            Action::SplitHuge => {
                (self.huge, self.seen.has_split) = (false, true);
                self.act(Action::Measure, now);
            }
            Action::Measure => {
                (self.seen.phase, self.seen.reading, self.window_began) =
                    (Phase::Measuring, None, now);
            }
            Action::Reclaim(order) => {
                // Like the kernel's LRU, it takes the oldest whatever their age.
                let mut resident: Vec<_> = self.chunks.iter_mut().filter(|c| c.is_some()).collect();
                resident.sort();
                let taken = resident.into_iter().take((order.bytes.0 >> 20) as usize);
                let taken = mib(taken.map(|chunk| *chunk = None).count());
                self.seen.evicted += taken;
                self.seen.reading = self.seen.reading.as_ref().map(|r| r.after_evicting(taken));
            }
        }
    }
}

struct SimulatedHost {
    ram: usize,
    swap: usize,
    limits: HostLimits,
    guests: Vec<Guest>,
    policy: Policy,
    now: u64,
}

impl SimulatedHost {
    fn new(ram: usize, guests: impl IntoIterator<Item = Guest>) -> Self {
        let (limits, policy) = (HostLimits::default(), Policy::default());
        Self { ram, swap: 1 << 20, limits, guests: guests.into_iter().collect(), policy, now: 0 }
    }

    fn free(&self) -> Bytes {
        mib(self.ram) - mib(self.guests.iter().map(Guest::resident).sum())
    }

    fn swapped(&self) -> usize {
        self.guests.iter().map(|guest| guest.chunks.len() - guest.resident()).sum()
    }

    /// A round a second.
    fn run(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now += 1;
            self.guests.iter_mut().for_each(|guest| guest.work(self.now));
            let host = Host {
                pools: [(Pool::Host, Level { capacity: mib(self.ram), free: self.free() })].into(),
                swap: Level {
                    capacity: mib(self.swap),
                    free: mib(self.swap) - mib(self.swapped()),
                },
            };
            let targets: Vec<_> =
                (0..).zip(&self.guests).map(|(key, g)| (key, g.limits, &g.seen)).collect();
            let decisions =
                self.policy.decide(Duration::from_secs(self.now), &host, &self.limits, &targets);
            for (guest, decision) in self.guests.iter_mut().zip(decisions) {
                guest.act(decision.action, self.now);
                guest.last = Some(decision);
            }
        }
    }

    fn residents(&self) -> Vec<usize> {
        self.guests.iter().map(Guest::resident).collect()
    }
}

#[test]
fn at_ease_nothing_goes_before_it_is_cold_and_then_it_goes_slowly() {
    let mut host = SimulatedHost::new(16384, [Guest::new(2048, 512)]);
    host.run(2 * MINUTE);
    assert_eq!(host.residents(), [2048]);
    host.run(10);
    assert!((1..=10 * 64).contains(&host.swapped()), "{}", host.swapped());
    host.run(10 * MINUTE);
    assert!((512..530).contains(&host.guests[0].resident()), "{:?}", host.residents());
    assert_eq!(host.guests[0].seen.strain.refaults, 0);
}

#[test]
fn a_window_that_is_drawn_out_is_waited_for_at_ease_but_not_when_short() {
    let returning = || [Guest { returning_until: 9 * MINUTE, ..Guest::new(2048, 512) }];
    let mut host = SimulatedHost::new(16384, returning());
    host.run(9 * MINUTE);
    assert_eq!((host.swapped(), host.guests[0].reason()), (0, Reason::StillReturning));
    host.run(2 * MINUTE);
    assert!(host.guests[0].resident() < 600, "{:?}", host.residents());

    let mut host = SimulatedHost::new(16384, returning());
    host.run(3 * MINUTE);
    host.ram = 2048;
    host.run(2);
    assert!(host.free() >= mib(204), "{}", host.free());
}

#[test]
fn at_ease_one_guest_gives_all_before_the_next_begins() {
    let mut host = SimulatedHost::new(16384, [Guest::new(2048, 512), Guest::new(2000, 512)]);
    host.run(2 * MINUTE + 15);
    let residents = host.residents();
    assert!(residents[0] < 1300 && residents[1] == 2000, "{residents:?}");
}

#[test]
fn a_working_set_that_shrinks_is_followed_down() {
    let mut host = SimulatedHost::new(16384, [Guest::new(1024, 1024)]);
    host.run(30 * MINUTE);
    host.guests[0].hot = 0..100;
    host.run(15 * MINUTE);
    assert!(host.guests[0].resident() < 110, "{:?}", host.residents());
}

#[test]
fn a_working_set_that_grows_stops_reclaim_in_the_same_round() {
    let mut host = SimulatedHost::new(16384, [Guest::new(4096, 256)]);
    host.run(2 * MINUTE + 10);
    assert!(matches!(host.guests[0].last.as_ref().unwrap().action, Action::Reclaim(_)));
    let evicted = host.guests[0].seen.evicted;

    host.guests[0].hot = 0..4096;
    host.run(1);
    assert_eq!(host.guests[0].reason(), Reason::Refaults);
    host.run(30 * MINUTE);
    assert_eq!((host.guests[0].seen.evicted, host.swapped()), (evicted, 0));
}

/// The refaults and the least resident size, when the hot set moves on a chunk at each `step`.
fn drift(step: u64, hours: u64) -> (u64, usize) {
    let mut host = SimulatedHost::new(1 << 20, [Guest::new(2048, 1024)]);
    let mut least = usize::MAX;
    for moved in 0..(hours * 60 * MINUTE / step) as usize {
        host.guests[0].hot = moved..moved + 1024;
        host.run(step);
        least = least.min(host.guests[0].resident());
    }
    (host.guests[0].seen.strain.refaults, if step > 10 { host.guests[0].resident() } else { least })
}

#[test]
fn a_slow_drift_is_followed() {
    let (_, resident) = drift(MINUTE, 2);
    assert!(resident < 1024 + 64, "{resident}");
}

#[test]
fn a_drift_too_fast_for_the_budget_is_mostly_left_alone() {
    let (refaults, least) = drift(1, 3);
    assert!(least < 2048 - 64, "it was tried: {least}");
    // Reclaim that ignored the budget would make it fault on every chunk that it reaches.
    assert!(refaults < mib(3 * 3600).pages().0 / 2, "{refaults}");
}

#[test]
fn a_little_cold_memory_is_taken_seldom_and_a_lot_at_once() {
    let mut host = SimulatedHost::new(16384, [Guest::new(1000, 950)]);
    host.run(3 * MINUTE);
    let resident = host.guests[0].resident();
    assert!(resident < 980, "{resident}");
    host.guests[0].hot = 0..900;
    host.run(20 * MINUTE);
    assert_eq!(host.residents(), [resident]);
    host.guests[0].hot = 0..700;
    host.run(11 * MINUTE);
    assert!(host.guests[0].resident() < 730, "{:?}", host.residents());
}

#[test]
fn a_host_that_is_very_short_takes_even_a_little() {
    let mut host = SimulatedHost::new(16384, [Guest::new(1000, 950)]);
    host.run(3 * MINUTE);
    (host.guests[0].hot, host.ram) = (0..900, 1000);
    host.run(5 * MINUTE);
    assert!(host.guests[0].resident() < 930, "{:?}", host.residents());
}

#[test]
fn an_all_hot_guest_loses_nothing_even_when_the_host_is_short() {
    let mut host = SimulatedHost::new(1050, [Guest::new(1024, 1024)]);
    host.run(60 * MINUTE);
    assert_eq!(host.guests[0].seen.evicted, Bytes::ZERO);
}

#[test]
fn swap_is_never_filled_past_its_reserve() {
    let mut host = SimulatedHost::new(4100, [Guest::new(2048, 100), Guest::new(2048, 100)]);
    host.swap = 1000;
    host.run(2 * MINUTE + 30);
    assert!((890..=900).contains(&host.swapped()), "{}", host.swapped());
    assert_eq!(host.guests[0].reason(), Reason::SwapFull);
}

#[test]
fn a_day_at_ease_writes_no_more_than_it_may() {
    let mut host = SimulatedHost::new(16384, [Guest::new(64, 1)]);
    host.limits.daily_swap_writes = Amount::Size(mib(20));
    host.run(2 * MINUTE + 30);
    assert_eq!((host.swapped(), host.guests[0].reason()), (20, Reason::DailyWrites));
    host.run(23 * 60 * MINUTE);
    assert_eq!(host.swapped(), 20);
    host.run(3 * 60 * MINUTE);
    assert_eq!(host.swapped(), 40);
}

#[test]
fn many_guests_give_what_a_short_host_needs_and_no_more() {
    let mut host =
        SimulatedHost::new(20 * 256, (0..20).map(|index| Guest::new(256, 12 * index + 10)));
    host.run(30);
    let wanted = mib(host.ram).scale(0.1);
    assert!((wanted..wanted.scale(1.1)).contains(&host.free()), "{}", host.free());
    assert!(host.guests.iter().all(|guest| guest.seen.strain.refaults == 0));
}

#[test]
fn what_is_cold_anyway_follows_a_shortage_at_the_same_pace() {
    let mut host = SimulatedHost::new(16384, [Guest::new(4096, 256)]);
    host.run(2 * MINUTE);
    host.ram = 4200;
    host.run(6);
    assert!(host.guests[0].resident() < 400, "{:?}", host.residents());
}

#[test]
fn when_short_the_coldest_memory_goes_first() {
    let mut host = SimulatedHost::new(16384, [Guest::new(1024, 1024), Guest::new(1024, 512)]);
    host.run(40);
    host.guests[0].hot = 0..100;
    host.run(25);
    host.ram = 2048;
    host.run(5);
    assert_eq!(host.guests[0].resident(), 1024);
    assert!(host.guests[1].resident() < 1024 - 204);
}

#[test]
fn priority_and_floors_decide_who_gives() {
    let guest = |priority, floor| {
        let limits = Limits { priority, floor: Amount::Size(mib(floor)), ..Limits::default() };
        Guest { limits, ..Guest::new(1000, 100) }
    };
    let mut host = SimulatedHost::new(3000, [guest(2, 0), guest(1, 0), guest(0, 900)]);
    host.run(30);
    let residents = host.residents();
    assert_eq!((residents[0], residents[2]), (1000, 900));
    assert!(residents[1] <= 800, "{residents:?}");
}

#[test]
fn huge_pages_are_split_only_when_short_and_only_as_many_as_needed() {
    let huge = |hot| Guest { huge: true, ..Guest::new(1024, hot) };
    let mut host = SimulatedHost::new(16384, [huge(900), huge(200), huge(100)]);
    host.run(2 * MINUTE + 1);
    assert_eq!((host.swapped(), host.guests[2].reason()), (0, Reason::Stranded(mib(924))));

    host.ram = 3 * 1024;
    host.run(MINUTE);
    assert_eq!(host.guests.iter().map(|guest| guest.huge).collect::<Vec<_>>(), [true, true, false]);
    assert!(host.free() >= mib(307));

    host.run(20 * MINUTE);
    assert!(!host.guests[2].seen.has_split, "what stayed hot was collapsed");
}

#[test]
fn stalls_back_reclaim_off_as_refaults_do() {
    let mut host = SimulatedHost::new(16384, [Guest::new(4096, 256)]);
    host.run(2 * MINUTE + 5);
    host.guests[0].seen.strain.stalled += Duration::from_millis(100);
    let swapped = host.swapped();
    host.run(MINUTE);
    assert_eq!((host.swapped(), host.guests[0].reason()), (swapped, Reason::Pressure));
    host.run(6 * MINUTE);
    assert!(host.swapped() > swapped);
}
