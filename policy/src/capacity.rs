//! How much more guest RAM a pool can take: what each VM counts for, and what that leaves.
//!
//! Peaks are added up as if they all came at once. That stays true as VMs come and go, which the
//! peak of their sum would not.

mod peaks;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::peaks::{DAY, Observation, PeakMeter, Peaks};
use super::{Goal, Lifecycle, Reason};
use crate::obstacle::Obstacle;
use crate::pool::Level;
use crate::units::Bytes;

/// Long enough to have seen a daily peak.
pub const DEFAULT_TRUST_AFTER: Duration = DAY;
/// Peaks are remembered for a little longer.
pub const LONGEST_TRUST_AFTER: Duration = DAY.saturating_mul(7);

/// Why a VM counts for as much as it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Peak,
    Floor,
    KeepWarm,
    NotWatched,
    /// It is excluded, paused or blocked, or no daemon takes anything from it.
    NotReclaimed,
}

/// Where a VM's RAM is now.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct GuestRam {
    pub size: Bytes,
    pub resident: Bytes,
    pub swapped: Bytes,
    /// What it has yet to touch of shared memory, which the kernel commits page by page.
    #[serde(default)]
    pub uncommitted: Bytes,
}

/// What the admin has set that a lifecycle does not tell.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub trust_after: Duration,
    /// Whether it has any `keep-warm` window, open or not.
    pub has_keep_warm: bool,
    /// What its cgroup protects, or lets it have no swap for.
    pub protected: Bytes,
    /// Part of its RAM that no tracker sees, and that stays beside its peak.
    pub unswappable: Bytes,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Demand {
    pub ram: GuestRam,
    pub peak: Option<Bytes>,
    pub watched: Duration,
    /// The memory that must be there for it.
    pub counted: Bytes,
    pub basis: Basis,
}

impl Demand {
    /// Of a VM that no daemon looks after.
    pub fn in_full(ram: GuestRam) -> Self {
        Self {
            ram,
            peak: None,
            watched: Duration::ZERO,
            counted: ram.size,
            basis: Basis::NotReclaimed,
        }
    }

    pub fn of(
        now: Duration,
        lifecycle: &Lifecycle,
        meter: &PeakMeter,
        ram: GuestRam,
        terms: Terms,
    ) -> Self {
        let (full, (peak, watched)) = (ram.size, meter.peaks.at_size(ram.size));
        let peak = peak.map(|it| (it + terms.unswappable).min(full));
        let unmeasured = meter.unmeasured(terms.trust_after).min(full);
        let floor = lifecycle.settings().limits.floor.of(ram.size).max(terms.protected);
        let (counted, basis) = match peak.filter(|_| watched >= terms.trust_after) {
            _ if !is_reclaimed(now, lifecycle) => (full, Basis::NotReclaimed),
            _ if terms.has_keep_warm => (full, Basis::KeepWarm),
            _ if floor >= full => (full, Basis::Floor),
            None => (full, Basis::NotWatched),
            Some(peak) if unmeasured > peak.max(floor) => (unmeasured, Basis::NotWatched),
            Some(peak) if floor > peak => (floor, Basis::Floor),
            Some(peak) => (peak, Basis::Peak),
        };
        Self { ram, peak, watched, counted, basis }
    }

    /// The part of `counted` that it has been seen to use.
    fn used(&self) -> Bytes {
        self.peak.unwrap_or_default().min(self.counted)
    }
}

fn is_reclaimed(now: Duration, lifecycle: &Lifecycle) -> bool {
    lifecycle.settings().goal == Goal::Manage
        && match lifecycle.decision(now).reason {
            // The room in swap answers for these.
            Reason::Blocked(Obstacle::SwapFull { .. } | Obstacle::ZramFull { .. }) => true,
            Reason::Blocked(_) => false,
            _ => true,
        }
}

/// What a pool has just now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Supply {
    pub level: Level,
    pub keep_free: Bytes,
    /// Above the reserve.
    pub swap_room: Bytes,
    /// What a byte in compressed swap takes of the pool's memory.
    pub swap_cost: f64,
    /// What the kernel would still commit, if it refuses to overcommit.
    pub commit_room: Option<Bytes>,
}

/// What keeps a pool from taking more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Constraint {
    Memory,
    KeepFree,
    Floors,
    KeepWarm,
    NotWatched,
    NotReclaimed,
    Swap,
    CommitLimit,
    /// Room that has been promised to VMs which are about to start.
    Reserved,
}

/// A pool's memory, and who has a claim to it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Balance {
    /// What is free, and what its VMs hold.
    pub usable_bytes: Bytes,
    pub keep_free_bytes: Bytes,
    pub peak_bytes: Bytes,
    // What VMs count for beyond their peaks.
    pub floor_bytes: Bytes,
    pub keep_warm_bytes: Bytes,
    pub not_watched_bytes: Bytes,
    pub not_reclaimed_bytes: Bytes,
    /// What the rest of them would take in compressed swap.
    pub compressed_bytes: Bytes,
    /// The swap that its VMs have or may have, less the memory that it takes.
    pub swap_bytes: Bytes,
    /// Its VMs, once they have touched all their RAM.
    pub full_bytes: Bytes,
    /// What is left under the kernel's commit limit then, where that is enforced.
    pub commit_room_bytes: Option<Bytes>,
}

impl Balance {
    pub fn of<'a>(supply: Supply, vms: impl Iterator<Item = &'a Demand> + Clone) -> Self {
        let Supply { level, keep_free, swap_room, swap_cost, commit_room } = supply;
        let sum = |part: &dyn Fn(&Demand) -> Bytes| vms.clone().map(part).sum::<Bytes>();
        let beyond_peak =
            |basis| sum(&|it| if it.basis == basis { it.counted - it.used() } else { Bytes::ZERO });
        let (swapped, full) = (sum(&|it| it.ram.swapped), sum(&|it| it.ram.size));
        let held = sum(&|it| it.ram.resident) + swapped.scale(swap_cost);
        Self {
            usable_bytes: level.free + level.swap_cache + held,
            keep_free_bytes: keep_free,
            peak_bytes: sum(&Demand::used),
            floor_bytes: beyond_peak(Basis::Floor),
            keep_warm_bytes: beyond_peak(Basis::KeepWarm),
            not_watched_bytes: beyond_peak(Basis::NotWatched),
            not_reclaimed_bytes: beyond_peak(Basis::NotReclaimed),
            compressed_bytes: (full - sum(&|it| it.counted)).scale(swap_cost),
            swap_bytes: (swap_room + swapped).scale(1.0 - swap_cost),
            full_bytes: full,
            commit_room_bytes: commit_room.map(|room| room - sum(&|it| it.ram.uncommitted)),
        }
    }

    /// With every VM at its peak.
    fn left_in_memory(&self) -> i128 {
        let beyond_peaks = self.beyond_peaks().into_iter().map(|(_, bytes)| bytes).sum();
        let claimed = self.keep_free_bytes + self.peak_bytes + beyond_peaks + self.compressed_bytes;
        signed(self.usable_bytes) - signed(claimed)
    }

    /// With every VM full, so that what is not in memory must be in swap.
    fn left_with_swap(&self) -> i128 {
        signed(self.usable_bytes + self.swap_bytes) - signed(self.keep_free_bytes + self.full_bytes)
    }

    /// Below zero if its VMs are too many already.
    pub fn left(&self) -> i128 {
        let to_commit = self.commit_room_bytes.map_or(i128::MAX, signed);
        self.left_in_memory().min(self.left_with_swap()).min(to_commit)
    }

    /// The size of the largest VM that it could take.
    pub fn room(&self) -> Bytes {
        unsigned(self.left())
    }

    fn beyond_peaks(&self) -> [(Constraint, Bytes); 4] {
        [
            (Constraint::Floors, self.floor_bytes),
            (Constraint::KeepWarm, self.keep_warm_bytes),
            (Constraint::NotWatched, self.not_watched_bytes),
            (Constraint::NotReclaimed, self.not_reclaimed_bytes),
        ]
    }

    /// What binds for a VM of this size, where some of the room is `reserved`. That does, or a
    /// setting, if it alone takes what the VM lacks.
    pub fn constraint(&self, size: Bytes, reserved: Bytes) -> Constraint {
        let lacking = unsigned(signed(size + reserved) - self.left());
        let largest = self.beyond_peaks().into_iter().max_by_key(|(_, bytes)| *bytes);
        match largest.filter(|(_, bytes)| *bytes >= lacking) {
            _ if (size..size + reserved).contains(&self.room()) => Constraint::Reserved,
            _ if self.commit_room_bytes.map(signed) == Some(self.left()) => Constraint::CommitLimit,
            _ if self.left_with_swap() < self.left_in_memory() => Constraint::Swap,
            _ if lacking == Bytes::ZERO => Constraint::Memory,
            Some((constraint, _)) => constraint,
            None if self.keep_free_bytes >= lacking => Constraint::KeepFree,
            None => Constraint::Memory,
        }
    }

    /// The guest RAM that may be promised for each byte of the host's: what has been `promised`,
    /// and what would fit beside it. Nothing is assumed of VMs that have yet to come.
    pub fn safe_ratio(&self, promised: Bytes, host_ram: Bytes) -> f64 {
        unsigned(signed(promised) + self.left()).share_of(host_ram)
    }
}

fn signed(bytes: Bytes) -> i128 {
    bytes.0.into()
}

fn unsigned(bytes: i128) -> Bytes {
    Bytes(bytes.clamp(0, u64::MAX.into()) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A full VM of 40 GiB that peaks at 10.
    fn vm(resident: u64, counted: u64, basis: Basis) -> Demand {
        let [size, resident, peak, counted] = [40, resident, 10, counted].map(Bytes::gib);
        let ram = GuestRam { size, resident, swapped: size - resident, ..GuestRam::default() };
        Demand { ram, peak: Some(peak), watched: DAY, counted, basis }
    }

    /// Of 100 GiB that keep 10 free, with `swap` GiB of swap in all.
    fn balance(vms: &[Demand], swap: u64, swap_cost: f64) -> Balance {
        let swapped: Bytes = vms.iter().map(|it| it.ram.swapped).sum();
        let held = vms.iter().map(|it| it.ram.resident).sum::<Bytes>() + swapped.scale(swap_cost);
        let [capacity, keep_free, swap] = [100, 10, swap].map(Bytes::gib);
        let level = Level { capacity, free: capacity - held, ..Level::default() };
        let swap_room = swap - swapped;
        Balance::of(
            Supply { level, keep_free, swap_room, swap_cost, commit_room: None },
            vms.iter(),
        )
    }

    #[test]
    fn the_room_is_the_same_wherever_the_memory_is_just_now() {
        for (swap, cost, room) in [(500, 0.0, 70), (50, 0.0, 60), (500, 0.5, 40), (50, 0.5, 35)] {
            for resident in [20, 30, 40] {
                let balance = balance(&[vm(resident, 10, Basis::Peak); 2], swap, cost);
                assert_eq!(balance.room(), Bytes::gib(room), "{balance:?}");
            }
        }
    }

    #[test]
    fn it_names_what_takes_the_memory_that_a_vm_lacks() {
        let binds = |basis, swap, size| {
            let vms = [vm(40, 40, basis), vm(40, 10, Basis::Peak)];
            balance(&vms, swap, 0.0).constraint(Bytes::gib(size), Bytes::ZERO)
        };
        assert_eq!(binds(Basis::Floor, 500, 70), Constraint::Floors);
        assert_eq!(binds(Basis::KeepWarm, 500, 41), Constraint::KeepWarm);
        assert_eq!(binds(Basis::NotWatched, 500, 41), Constraint::NotWatched);
        assert_eq!(binds(Basis::NotReclaimed, 500, 41), Constraint::NotReclaimed);
        assert_eq!(binds(Basis::Floor, 500, 40), Constraint::Memory, "it fits");
        assert_eq!(binds(Basis::Floor, 500, 71), Constraint::Memory);
        assert_eq!(binds(Basis::Floor, 29, 40), Constraint::Swap);
        assert_eq!(
            balance(&[], 0, 0.0).constraint(Bytes::gib(95), Bytes::ZERO),
            Constraint::KeepFree
        );
    }

    #[test]
    fn a_reservation_is_named_only_if_it_alone_keeps_a_vm_out() {
        let balance = balance(&[vm(40, 40, Basis::NotWatched)], 500, 0.0);
        let binds = |size| balance.constraint(Bytes::gib(size), Bytes::gib(10));
        let [fits, reserved, more] = [40, 41, 51].map(binds);
        assert_eq!(
            [fits, reserved, more],
            [Constraint::Memory, Constraint::Reserved, Constraint::NotWatched]
        );
    }

    #[test]
    fn under_strict_overcommit_untouched_shared_memory_takes_from_the_commit_limit() {
        let level = Level { free: Bytes::gib(100), ..Level::default() };
        let supply = Supply { level, commit_room: Some(Bytes::gib(30)), ..Supply::default() };
        let [size, uncommitted] = [Bytes::gib(20); 2];
        let vm = Demand::in_full(GuestRam { size, uncommitted, ..GuestRam::default() });
        let balance = Balance::of(supply, [vm].iter());
        assert_eq!(balance.room(), Bytes::gib(10));
        assert_eq!(balance.constraint(Bytes::gib(11), Bytes::ZERO), Constraint::CommitLimit);
    }

    #[test]
    fn the_ratio_falls_below_what_is_promised_once_that_is_too_much() {
        let ratio = |vms: &[Demand]| {
            let promised = vms.iter().map(|it| it.ram.size).sum();
            balance(vms, 500, 0.0).safe_ratio(promised, Bytes::gib(100))
        };
        assert_eq!(ratio(&[]), 0.9);
        assert_eq!(ratio(&[vm(10, 10, Basis::Peak); 4]), 2.1);
        assert_eq!(ratio(&[vm(10, 40, Basis::NotWatched); 4]), 0.9);
    }
}
