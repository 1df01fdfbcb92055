//! The real lifecycle and allocator on a simulated host. No kernel is involved: the clock is a
//! variable, and a fake guest answers the commands to its tracker and its evictor.

mod admission;
mod guest;
mod overflow;
mod properties;
mod scenarios;
mod waking;

use std::time::Duration;

use self::guest::Guest;
use super::limits::EASY_RATE;
use super::*;
use crate::memory::pools::{Level, Pool};
use crate::memory::swap::SWAP_RESERVE;
use crate::units::Bytes;

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;

struct SimulatedHost {
    ram: Bytes,
    swap: Bytes,
    has_unsafe_swap: bool,
    /// The guest from which the kernel takes what does not fit. Without one it takes nothing.
    victim: Option<usize>,
    /// With less room than this beside a set, the kernel takes from the other guests too.
    least_room: Bytes,
    limits: HostLimits,
    guests: Vec<Guest>,
    allocator: Allocator,
    now: Duration,
    /// Rounds come no more often than this, to get through long stretches quickly.
    least_round: Duration,
    /// What was written lately beyond the easy and the fast rate, and under the cap in each hour.
    above_rate: [Bytes; 2],
    hourly: Vec<Bytes>,
}

impl SimulatedHost {
    fn new(ram_mib: u64, guests: impl IntoIterator<Item = Guest>) -> Self {
        Self {
            ram: Bytes::mib(ram_mib),
            swap: Bytes::gib(4096),
            has_unsafe_swap: false,
            victim: None,
            least_room: Bytes::ZERO,
            limits: HostLimits::default(),
            guests: guests.into_iter().collect(),
            allocator: Allocator::default(),
            now: Duration::ZERO,
            least_round: Duration::ZERO,
            above_rate: Default::default(),
            hourly: Vec::new(),
        }
    }

    fn free(&self) -> Bytes {
        self.ram - self.guests.iter().map(Guest::held).sum()
    }

    fn swapped(&self) -> Bytes {
        self.guests.iter().map(|guest| guest.filled - guest.held()).sum()
    }

    fn prefetched(&self) -> Bytes {
        self.guests.iter().map(|guest| guest.prefetched).sum()
    }

    fn is_short(&self) -> bool {
        self.free() < self.limits.keep_free.of(self.ram)
    }

    fn run(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.round();
        }
    }

    fn reclaim_as_the_kernel(&mut self, victim: usize) {
        let in_use: Bytes = self.guests.iter().map(|it| it.resident - it.kept_out).sum();
        let has_set = self.guests.iter().any(|it| it.kept_out > Bytes::ZERO);
        let is_cramped = has_set && self.ram - in_use < self.least_room;
        for (at, guest) in self.guests.iter_mut().enumerate() {
            let taken = if at == victim { in_use - self.ram } else { Bytes::ZERO };
            let taken = taken.max(if is_cramped { Bytes::mib(1) } else { Bytes::ZERO });
            guest.taken = taken.min(guest.hot_bytes().scale(0.25));
        }
    }

    /// Checks the host's limits against what the guests were told to write. They check their own.
    fn round(&mut self) {
        self.victim.inspect(|victim| self.reclaim_as_the_kernel(*victim));
        let swap_room = self.swap.scale(1.0 - SWAP_RESERVE) - self.swapped();
        let pools =
            [(Pool::Host, Level { capacity: self.ram, free: self.free(), ..Level::default() })]
                .into();
        let swap_ins = self.guests.iter().map(|it| (it.refaulted + it.prefetched).pages().0).sum();
        let (room, prefetched) =
            (self.free() - self.limits.keep_free.of(self.ram), self.prefetched());
        let needs_room = |it: &Guest| {
            it.lifecycle
                .prefetch_request(self.now)
                .is_some_and(|it| it.bytes > room.scale(0.5) - self.ram.scale(0.01))
        };
        let was_short = self.is_short()
            || self.guests.iter().any(needs_room)
            || self.allocator.overfull(self.now).count() > 0;
        self.allocator.tick(self.now, swap_ins);
        let mut lifecycles: Vec<_> = self.guests.iter_mut().map(|it| &mut it.lifecycle).collect();
        let length = self.allocator.round(
            self.now,
            &Host { pools, swap_room, has_unsafe_swap: self.has_unsafe_swap, swap_ins },
            &self.limits,
            &mut lifecycles,
        );
        let length = length.max(self.least_round / if length <= BUSY_ROUND { 10 } else { 1 });

        let mut written = [Bytes::ZERO; 3];
        for guest in &mut self.guests {
            written[guest.lifecycle.grant.pace as usize] +=
                guest.run(self.now, self.now + length, swap_room);
        }
        assert!(self.prefetched() - prefetched <= room, "a prefetch caused a shortage");
        let [at_ease, after_shortage, short] = written;
        assert!(was_short || short == Bytes::ZERO, "it hurried with memory to spare");
        let rates = [(at_ease, EASY_RATE), (after_shortage + short, SHORT_RATE)];
        for (above, (bytes, rate)) in self.above_rate.iter_mut().zip(rates) {
            assert!(
                *above + bytes <= rate.scale(1.25),
                "{} ahead of {rate} a second",
                *above + bytes
            );
            *above = *above + bytes - rate.scale(length.as_secs_f64());
        }
        let hour = (self.now.as_secs() / HOUR) as usize;
        self.hourly.resize(hour + 1, Bytes::ZERO);
        self.hourly[hour] += at_ease + after_shortage;
        if at_ease + after_shortage > Bytes::ZERO {
            let today: Bytes = self.hourly.iter().rev().take(24).copied().sum();
            assert!(today <= self.limits.daily_swap_writes.of(self.ram), "{today} in a day");
        }
        self.now += length;
    }

    /// In MiB.
    fn residents(&self) -> Vec<u64> {
        self.guests.iter().map(|guest| guest.resident.0 >> 20).collect()
    }

    fn reason(&self, guest: usize) -> Reason {
        self.guests[guest].lifecycle.decision(self.now).reason
    }

    /// Gives the seconds that it took.
    #[track_caller]
    fn run_until(&mut self, limit: u64, done: impl Fn(&Self) -> bool) -> f64 {
        let began = self.now;
        while !done(self) {
            let states: Vec<_> = self.guests.iter().take(4).map(|it| &it.lifecycle.state).collect();
            assert!((self.now - began).as_secs() < limit, "{:?}: {states:?}", self.residents());
            self.round();
        }
        (self.now - began).as_secs_f64()
    }
}
