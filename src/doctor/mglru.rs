//! Checks of MGLRU: whether it can be driven, whether its aging sees guests, and at what cost.

use super::Check;
use super::Status::{Ok, Warning};
use crate::linux::root::Root;
use crate::memory::track::mglru::Subject;
use crate::memory::track::mglru::support::{self, Unusable};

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

/// Only a warning, since `sample` does the same job on any kernel with swap.
fn refused(name: &str, unusable: &Unusable) -> Check {
    let text = unusable.to_string();
    let mut lines = text.lines();
    let cause = lines.next().unwrap_or_default();
    Check::new(Warning, name, format!("{cause}, so guests are sampled")).fix(lines)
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
