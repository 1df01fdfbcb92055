//! Checks of MGLRU: whether it can be driven, whether its aging sees guests, and at what cost.

use super::Check;
use super::Status::{Ok, Warning};
use crate::linux::root::Root;
use crate::memory::track::idle;
use crate::memory::track::mglru::support::{self, Unusable};
use crate::memory::track::self_test::Subject;

pub fn checks(root: &Root) -> Vec<Check> {
    if let Err(unusable) = support::check_interface(root) {
        return vec![refused("mglru", &unusable)];
    }
    let interface = Check::new(Ok, "mglru", "on, and its generations can be read");
    match support::check(Subject::Guest) {
        Result::Ok(evidence) => {
            let aging = Check::new(Ok, "aging", format!("sees what guests use ({evidence})"));
            vec![interface, aging, lock(root)]
        }
        Err(unusable) => vec![interface, refused("aging", &unusable)],
    }
}

/// No loss where `idle` works, and only a warning elsewhere, since `sample` works with any swap.
fn refused(name: &str, unusable: &Unusable) -> Check {
    let text = unusable.to_string();
    let mut lines = text.lines();
    let cause = lines.next().unwrap_or_default();
    match idle::support::check_for_guests() {
        Result::Ok(_) => Check::new(Ok, name, format!("{cause}, so guests get the idle tracker")),
        Err(_) => Check::new(Warning, name, format!("{cause}, so guests are sampled")).fix(lines),
    }
}

fn lock(root: &Root) -> Check {
    if support::is_lockless(root) {
        return Check::new(Ok, "aging lock", "lockless, so aging does not stall guests");
    }
    let detail = "aging takes KVM's MMU lock, which stalls a guest's faults, so it is paced";
    let fix = match cfg!(target_arch = "x86_64") {
        true => "Linux 6.15 and later age without the lock.",
        false => "Only x86 ages without the lock, from Linux 6.15.",
    };
    Check::new(Warning, "aging lock", detail).fix([fix])
}
