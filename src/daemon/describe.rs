//! Works out the status from what the loop already knows. Nothing here can wait on a target.

use std::time::{Duration, Instant};

use super::packing::Packing;
use super::reclaiming::Reclaiming;
use super::status::{HostStatus, PackingStatus, State, Step, TargetStatus};
use super::ward::{Duty, Ward};
use crate::linux::meminfo::MemInfo;
use crate::linux::root::{Root, field};
use crate::linux::swap::zram_occupied;
use crate::memory::obstacle::SWAP_RESERVE;
use crate::memory::policy::{Action, Decision, HostLimits, Reason};
use crate::memory::reading::{Footprint, Reading};
use crate::memory::working_set::WorkingSet;
use crate::target::Target;
use crate::units::{Bytes, show_duration};

pub struct Describer<'a> {
    pub reclaiming: &'a Reclaiming,
    pub packing: Option<&'a Packing>,
    pub pauses: &'a super::pauses::Pauses,
    pub limits: &'a HostLimits,
    pub dry_run: bool,
}

impl Describer<'_> {
    pub fn describe(&self) -> (HostStatus, Vec<TargetStatus>) {
        let root = Root::host();
        let memory = MemInfo::read(&root).unwrap_or_default();
        // Compressed swap is itself in memory. Only the host's ratio is known, not each target's.
        let cost = (zram_occupied(&root) + memory.zswap).share_of(memory.swap_used()).min(1.0);
        let mut targets: Vec<_> = self.reclaiming.wards().map(|w| self.target(w, cost)).collect();
        targets.sort_by(|a, b| a.target.cmp(&b.target));

        let keep_free = self.limits.keep_free.of(memory.total);
        let vms = targets.iter().filter(|status| status.target.starts_with("vm:"));
        let vms = vms.map(|vm| {
            let (resident, swapped) = (vm.memory.resident_bytes, vm.memory.swapped_bytes);
            (resident + swapped - vm.saved_bytes, swapped)
        });
        let swap_room = memory.swap_free - memory.swap_total.scale(SWAP_RESERVE);
        let host = HostStatus {
            memory_bytes: memory.total,
            free_bytes: memory.available,
            keep_free_bytes: keep_free,
            swap_bytes: memory.swap_total,
            swap_free_bytes: memory.swap_free,
            short: self.reclaiming.short_pools(),
            saved_bytes: targets.iter().map(|target| target.saved_bytes).sum(),
            more_vms_fit: more_that_fit(vms.collect(), memory.available - keep_free, swap_room),
        };
        (host, targets)
    }

    fn target(&self, ward: &Ward, compression_cost: f64) -> TargetStatus {
        let (label, seen) = (ward.target.to_string(), &ward.report.seen);
        let (reading, window) = current_reading(ward, self.dry_run);
        let mut memory = WorkingSet::new(&ward.target, ward.report.tracker, &reading, window);
        let measured = !window.is_zero();
        if !measured {
            (memory.hot_bytes, memory.cold_bytes) = (Bytes::ZERO, Bytes::ZERO);
            memory.ages.clear();
        }
        let verdict = self.packing.and_then(|packing| packing.verdict(&ward.id));
        let paused = self.pauses.left(&label);
        let (state, decision, fix) = self.standing(ward, paused, verdict.is_some());
        let refaults = self.reclaiming.refaults_per_minute(ward);
        let taken = ward.last_action.as_ref().filter(|_| !self.dry_run);
        TargetStatus {
            target: label,
            saved_bytes: (memory.swapped_bytes - seen.relief).scale(1.0 - compression_cost),
            memory,
            measured,
            provisional: measured && window < ward.limits.cold_after,
            reclaimed_bytes: ward.evicted_earlier + seen.evicted,
            refaults: seen.strain.refaults,
            refaults_per_minute: refaults.map(|(rate, _)| rate),
            refault_budget_per_minute: refaults.map(|(_, budget)| budget),
            stalled_seconds: seen.strain.stalled.as_secs_f64(),
            state,
            decision,
            last_action: taken.map(|(when, what)| self.step(*when, what)),
            fix,
            paused_seconds: paused.map(|left| left.as_secs_f64()),
            packing: verdict.map(|verdict| PackingStatus {
                cpus: verdict.cpus.iter().map(|cpu| cpu.0).collect(),
                reason: verdict.reason.to_string(),
            }),
        }
    }

    fn standing(
        &self,
        ward: &Ward,
        paused: Option<Duration>,
        packed: bool,
    ) -> (State, Step, Option<String>) {
        let idle = |state, reason: &str| {
            let seconds_ago = ward.since.elapsed().as_secs_f64();
            (state, Step { action: "leave alone".into(), reason: reason.into(), seconds_ago }, None)
        };
        let winding_down = packed || self.reclaiming.is_winding_down(ward);
        match (ward.duty, paused, &ward.report.obstacle, &ward.decision) {
            (_, Some(_), ..) if winding_down => idle(State::Pausing, "it is being paused"),
            (Duty::Excluded, ..) => idle(State::Excluded, "the config excludes it"),
            (_, Some(left), ..) => {
                let left = show_duration(Duration::from_secs(left.as_secs_f64().ceil() as u64));
                idle(State::Paused, &format!("it is paused for another {left}"))
            }
            (Duty::Idle, ..) => idle(State::ReclaimOff, "reclaim is off"),
            (_, _, Some(obstacle), _) => {
                let (cause, fix) = obstacle.split_once('\n').unzip();
                let (state, step, _) = idle(State::Blocked, cause.unwrap_or(obstacle));
                (state, step, fix.map(String::from))
            }
            (.., None) => idle(State::Measuring, "it has only just been taken on"),
            (.., Some(decision)) => {
                let pretended = ward.last_action.as_ref().filter(|_| {
                    let cold = |r: &Reading| r.takeable(ward.limits.cold_after) > r.margin;
                    self.dry_run && ward.report.settled.as_ref().is_some_and(cold)
                });
                match pretended {
                    Some((when, action)) => (State::Holding, self.step(*when, action), None),
                    None => (state_of(&decision.reason), self.step(ward.since, decision), None),
                }
            }
        }
    }

    fn step(&self, when: Instant, decision: &Decision) -> Step {
        let action = match (decision.action, &decision.reason) {
            (Action::Hold, Reason::Measuring | Reason::StillReturning) => {
                Action::Measure.to_string()
            }
            // Between two orders.
            (Action::Hold, Reason::Idle(_) | Reason::Short(_)) => "reclaim".into(),
            (action, _) => action.to_string(),
        };
        let acts = !matches!(decision.action, Action::Hold | Action::Measure);
        Step {
            action: if self.dry_run && acts { format!("would {action}") } else { action },
            reason: decision.reason.to_string(),
            seconds_ago: when.elapsed().as_secs_f64(),
        }
    }
}

fn state_of(reason: &Reason) -> State {
    match reason {
        Reason::Measuring | Reason::StillReturning => State::Measuring,
        Reason::Idle(_) | Reason::Short(_) | Reason::Queued => State::Reclaiming,
        Reason::Refaults | Reason::Pressure => State::BackingOff,
        Reason::SwapFull => State::Blocked,
        _ => State::Holding,
    }
}

/// The ages from the last whole window, fitted to where the memory is now, and how long they
/// were watched for: zero if they never were.
fn current_reading(ward: &Ward, dry_run: bool) -> (Reading, Duration) {
    let (settled, latest) = (ward.report.settled.as_ref(), ward.report.seen.reading.as_ref());
    let Some(aged) = settled.or(latest) else {
        let footprint = rough_footprint(&ward.target, None);
        return (Reading::from_idle(footprint, &[], Bytes::ZERO), Duration::ZERO);
    };
    // A dry run's latest reading pretends that the cold memory has gone.
    let last = latest.filter(|_| !dry_run).unwrap_or(aged).footprint;
    let footprint = rough_footprint(&ward.target, Some(last));

    let mut reading = Reading { stranded: Bytes::ZERO, ..aged.clone() }
        .after_evicting(aged.footprint.resident - footprint.resident);
    if let Some(youngest) = reading.ages.first_mut() {
        youngest.bytes += footprint.resident - reading.footprint.resident;
    }
    let watched = reading.ages.last().map_or(Duration::ZERO, |band| band.at_least);
    let window = if settled.is_some() { ward.limits.cold_after } else { watched };
    (Reading { footprint, ..reading }, window.min(ward.limits.cold_after))
}

/// A tracker walks the page tables once a window, and memory can come back from swap at any time.
/// The process's counters show that at once, and can be read without its `mmap_lock`.
fn rough_footprint(target: &Target, last: Option<Footprint>) -> Footprint {
    let Some(status) = target.process().and_then(|process| process.read("status").ok()) else {
        return last.unwrap_or_default();
    };
    let [private, shared, swapped] =
        ["RssAnon", "RssShmem", "VmSwap"].map(|key| Bytes::kib(field(&status, key).unwrap_or(0)));
    let Some(last) = last else {
        let resident = private + shared;
        return Footprint { size: resident + swapped, resident, swapped, ..Footprint::default() };
    };
    // VmSwap leaves shared memory out.
    let still_out = (swapped + (last.resident + last.swapped - shared - private)).min(last.swapped);
    let still_out = if last.shared { still_out } else { still_out.min(swapped) };
    Footprint { resident: last.resident + (last.swapped - still_out), swapped: still_out, ..last }
}

/// How many more VMs of the mean kind the room would hold, given what each has in RAM and in swap.
fn more_that_fit(vms: Vec<(Bytes, Bytes)>, memory_room: Bytes, swap_room: Bytes) -> Option<u64> {
    let (in_memory, in_swap) = vms
        .iter()
        .fold((Bytes::ZERO, Bytes::ZERO), |(memory, swap), vm| (memory + vm.0, swap + vm.1));
    // Once swap is full, what would have gone there stays in memory.
    let times = memory_room.share_of(in_memory.max(Bytes(1)));
    let times = times.min((memory_room + swap_room).share_of(in_memory + in_swap));
    (in_memory + in_swap > Bytes::ZERO).then_some((times * vms.len() as f64) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_for_more_vms_is_limited_by_memory_and_by_swap() {
        let vms = vec![(Bytes::gib(1), Bytes::gib(2)), (Bytes::gib(1), Bytes::gib(4))];
        assert_eq!(more_that_fit(vms.clone(), Bytes::gib(10), Bytes::gib(100)), Some(10));
        assert_eq!(more_that_fit(vms, Bytes::gib(10), Bytes::gib(6)), Some(4));
        let all_in_swap = vec![(Bytes::ZERO, Bytes::gib(1))];
        assert_eq!(more_that_fit(all_in_swap, Bytes::gib(1), Bytes::gib(2)), Some(3));
        assert_eq!(more_that_fit(Vec::new(), Bytes::gib(10), Bytes::ZERO), None);
    }
}
