//! Checks of each VM: which tracker it would get, or what stands in the way.

use super::Check;
use super::Status::{Ok, Warning};
use crate::memory::obstacle::{self, SWAP_RESERVE};
use crate::memory::policy::Limits;
use crate::memory::track::{self, Plan};
use crate::target::{Finder, Selection, Target};

pub fn checks() -> Vec<Check> {
    let found = Finder::new(Selection::default()).find().unwrap_or_default();
    let passed_over = found.passed_over.iter().map(|vm| refusal(vm, &vm.why_passed_over()));
    let checks: Vec<Check> = found.targets.iter().map(check).chain(passed_over).collect();
    if checks.is_empty() { vec![Check::new(Ok, "vms", "none is running")] } else { checks }
}

fn check(vm: &Target) -> Check {
    if let Err(error) = obstacle::check_pinning(vm) {
        return refusal(vm, &format!("{error:#}"));
    }
    // The host's lack of swap has a line of its own.
    if obstacle::swap_room(None, SWAP_RESERVE).is_err() {
        return Check::new(Warning, &vm.to_string(), "can be reclaimed once there is room in swap");
    }
    let plan = Plan {
        window: Limits::default().cold_after,
        evicts: true,
        continuous: true,
        tracker: None,
    };
    let reclaimable = |tracker: Box<dyn track::Tracker>| {
        Check::new(
            Ok,
            &vm.to_string(),
            format!("can be reclaimed, with the {} tracker", tracker.kind()),
        )
    };
    track::choose(vm, plan).map_or_else(|error| refusal(vm, &format!("{error:#}")), reclaimable)
}

/// `message` is a cause, then lines that say what to do.
fn refusal(vm: &Target, message: &str) -> Check {
    let mut lines = message.lines();
    Check::new(Warning, &vm.to_string(), lines.next().unwrap_or_default()).fix(lines)
}
