//! How a vCPU is given a burst of work, and that work done by a plain thread.
//!
//! The VMM picks the stops and the guest visits them. So every access pattern is written once, in
//! Rust, and the guest's own program stays a few dozen instructions.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::content::{self, LINKS_IN_GROUP, PAGE, WRITE_COUNT_AT};
use crate::load::shuffle::SPREAD;

/// The most stops in a burst: a few milliseconds of work, beside which leaving the guest is cheap.
pub const LONGEST_ROUTE: u64 = 8192;

/// What to do at each stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Fill,
    /// Loads one word of the page. Which one depends on the last load, so loads cannot overlap.
    Read,
    /// The same, and adds one to the page's count of writes.
    Write,
    /// Follows all the links of the group.
    Chase,
}

/// The indices of a mailbox's words.
pub mod slot {
    pub const TASK: usize = 0;
    pub const STOPS: usize = 1;
    pub const SEED: usize = 2;
    pub const HOPS_PER_STOP: usize = 3;
    /// Kept up by the guest at each stop, so that it is exact in the middle of a slow burst.
    pub const HOPS: usize = 4;
    /// Once set, every burst ends at its next stop.
    pub const HALT: usize = 5;
    pub const ROUTE: usize = 8;
}

/// Words that one vCPU shares with the VMM. They lie outside guest RAM.
#[derive(Clone, Copy)]
pub struct Mailbox<'a>(&'a [AtomicU64]);

impl<'a> Mailbox<'a> {
    pub const SIZE: u64 = ((slot::ROUTE as u64 + LONGEST_ROUTE) * 8).next_multiple_of(PAGE);

    pub fn of(vcpu: usize, mailboxes: &'a [AtomicU64]) -> Self {
        let words = Self::SIZE as usize / 8;
        Self(&mailboxes[vcpu * words..][..words])
    }

    pub fn get(self, slot: usize) -> u64 {
        self.0[slot].load(Relaxed)
    }

    pub fn set(self, slot: usize, value: u64) {
        self.0[slot].store(value, Relaxed);
    }

    pub fn post(self, task: Task, hops_per_stop: u64, route: impl Iterator<Item = u64>) {
        let mut stops = 0;
        for (word, offset) in self.0[slot::ROUTE..].iter().zip(route) {
            word.store(offset, Relaxed);
            stops += 1;
        }
        self.set(slot::TASK, task as u64);
        self.set(slot::HOPS_PER_STOP, hops_per_stop);
        self.set(slot::STOPS, stops);
    }

    pub fn route(self) -> impl Iterator<Item = u64> {
        self.0[slot::ROUTE..][..self.get(slot::STOPS) as usize]
            .iter()
            .map(|word| word.load(Relaxed))
    }

    /// Does what the guest's program does, without a guest.
    pub fn run_natively(self, task: Task, ram: &[AtomicU64]) {
        let word = |offset: u64| &ram[(offset / 8) as usize];
        let mut carried = self.get(slot::HOPS);
        for stop in self.route().take_while(|_| self.get(slot::HALT) == 0) {
            match task {
                Task::Fill => content::fill(ram, stop, self.get(slot::SEED)),
                Task::Read | Task::Write => {
                    let loaded = word(stop + (carried >> 52)).load(Relaxed);
                    carried = carried.wrapping_add(loaded).wrapping_mul(SPREAD);
                }
                Task::Chase => {
                    // A damaged link leads nowhere, and is left for verification to report.
                    let follow = |at, _| ram.get((at / 8) as usize).map(|link| link.load(Relaxed));
                    black_box((0..LINKS_IN_GROUP).try_fold(stop, follow));
                }
            }
            if task == Task::Write {
                word(stop + WRITE_COUNT_AT).fetch_add(1, Relaxed);
            }
            self.set(slot::HOPS, self.get(slot::HOPS) + self.get(slot::HOPS_PER_STOP));
        }
        black_box(carried);
    }
}
