//! A target's last reading, brought up to date for the status.

use std::time::Duration;

use crate::linux::rss::Rss;
use crate::memory::policy::Lifecycle;
use crate::memory::reading::{Footprint, Reading};
use crate::targets::Target;
use crate::units::Bytes;

/// The ages from the last whole window, fitted to where the memory is now, and how long they
/// were watched for: zero if they never were.
pub fn current_reading(target: &Target, lifecycle: &Lifecycle) -> (Reading, Duration) {
    let (settled, latest) = (lifecycle.settled(), lifecycle.true_reading());
    let Some(aged) = settled.or(latest.as_ref()) else {
        return (
            Reading::from_idle(rough_footprint(target, None, Bytes::ZERO), &[], Bytes::ZERO),
            Duration::ZERO,
        );
    };
    let footprint = rough_footprint(
        target,
        Some(latest.as_ref().unwrap_or(aged).footprint),
        lifecycle.overhead(),
    );
    let mut reading =
        aged.clone().after_splitting().after_evicting(aged.footprint.resident - footprint.resident);
    if let Some(youngest) = reading.ages.first_mut() {
        youngest.bytes += footprint.resident - reading.footprint.resident;
    }
    let window = reading.watched().min(lifecycle.idle_age());
    (Reading { footprint, ..reading }, window)
}

/// A tracker walks the page tables once a window, and memory can come back from swap at any time.
/// The process's counters show that at once, and can be read without its `mmap_lock`.
fn rough_footprint(target: &Target, last: Option<Footprint>, overhead: Bytes) -> Footprint {
    let Some(rss) = target.process().and_then(|process| Rss::of(process).ok()) else {
        return last.unwrap_or_default();
    };
    let (resident, swapped) = (rss.anon + rss.shmem, rss.swap);
    let Some(last) = last else {
        return Footprint { size: resident + swapped, resident, swapped, ..Footprint::default() };
    };
    // VmSwap leaves shared memory out, and counts the VMM's own.
    let unmapped = last.resident + last.swapped + overhead - resident;
    let still_out = last.swapped.min(if last.shared { unmapped } else { swapped });
    Footprint { resident: last.resident + (last.swapped - still_out), swapped: still_out, ..last }
}
