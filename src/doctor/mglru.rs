//! Checks of MGLRU: whether it can be driven, whether its aging sees guests, and at what cost.

use super::Check;
use super::Status::{Ok, Warning};
use crate::linux::root::Root;
use crate::memory::address::support as idle;
use crate::memory::lists::mglru::support::{self, Unusable};
use crate::memory::self_test::Subject;

pub fn checks(root: &Root) -> Vec<Check> {
    if let Err(unusable) = support::check_interface(root) {
        return vec![refused("mglru", &explain(root, &unusable))];
    }
    let interface = Check::new(Ok, "mglru", "on, and its generations can be read");
    match support::check(Subject::Guest) {
        Result::Ok(evidence) => {
            let aging = Check::new(Ok, "aging", format!("sees what guests use ({evidence})"));
            vec![interface, aging, lock(root)]
        }
        Err(unusable) => vec![interface, refused("aging", &explain(root, &unusable))],
    }
}

/// Whether MGLRU is off, and the daemon would use it: with idle page tracking it never does.
pub fn should_turn_mglru_on(root: &Root) -> bool {
    support::check_interface(root) == Err(Unusable::Off)
        && idle::check_interface(root) == Err(idle::Unusable::Absent)
        && support::expected_to_see(Subject::Guest, root.kernel_version(), std::env::consts::ARCH)
        && support::lockdown(root).is_none()
}

/// The cause, and a fix that asks for no upgrade of a kernel that is new enough.
pub fn explain(root: &Root, unusable: &Unusable) -> String {
    let text = unusable.to_string();
    let fix = match unusable {
        _ if root.kernel_version() < (6, 12) => return text,
        Unusable::Absent => "Boot one that is built with CONFIG_LRU_GEN.",
        Unusable::BlindToGuests(_) => "Use another tracker.",
        _ => return text,
    };
    format!("{}\n{fix}", text.lines().next().unwrap_or_default())
}

/// No loss where `idle` works, and only a warning elsewhere, since `probe` works with any swap.
fn refused(name: &str, text: &str) -> Check {
    let mut lines = text.lines();
    let cause = lines.next().unwrap_or_default();
    match idle::check_for_guests() {
        Result::Ok(_) => Check::new(Ok, name, format!("{cause}, so guests get the idle tracker")),
        Err(_) => Check::new(
            Warning,
            name,
            format!("{cause}, so guests get probe, which writes more to swap"),
        )
        .fix(lines),
    }
}

fn lock(root: &Root) -> Check {
    if support::is_lockless(root) {
        return Check::new(Ok, "aging lock", "lockless, so aging does not stall guests");
    }
    let detail = "aging takes KVM's MMU lock, which stalls a guest's faults, so it is paced";
    let fix = match cfg!(target_arch = "x86_64") {
        true if root.kernel_version() >= (6, 15) => {
            "Boot a kernel that is built with CONFIG_KVM_MMU_LOCKLESS_AGING."
        }
        true => "Linux 6.15 and later age without the lock.",
        false => "Only x86 ages without the lock, from Linux 6.15.",
    };
    Check::new(Warning, "aging lock", detail).fix([fix])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn mglru_is_turned_on_only_where_the_daemon_would_use_it() {
        use crate::linux::lru_gen::SWITCH;

        let should = |file: &str, text: &str| {
            let dir = tempfile::tempdir().unwrap();
            let root = Root::at(dir.path());
            let usual = [
                ("/proc/sys/kernel/osrelease", "6.12.0"),
                (SWITCH, "0x0000"),
                ("/proc/kpageflags", ""),
            ];
            for (file, text) in usual.into_iter().chain([(file, text)]) {
                std::fs::create_dir_all(root.path(file).parent().unwrap()).unwrap();
                std::fs::write(root.path(file), text).unwrap();
            }
            should_turn_mglru_on(&root)
        };
        assert!(should(SWITCH, "0x0000"));
        assert!(!should(SWITCH, "0x0007"));
        assert!(!should("/proc/sys/kernel/osrelease", "6.8.0"));
        assert!(!should(crate::linux::page_idle::BITMAP, ""));
        assert!(!should("/sys/kernel/security/lockdown", "none [integrity] confidentiality"));
    }

    #[test]
    fn only_an_old_kernel_is_told_to_upgrade() {
        let asks_for_a_version = |release: &str| {
            let dir = tempfile::tempdir().unwrap();
            let root = Root::at(dir.path());
            std::fs::create_dir_all(root.path("/proc/sys/kernel")).unwrap();
            std::fs::write(root.path("/proc/sys/kernel/osrelease"), release).unwrap();
            let text = explain(&root, &Unusable::Absent);
            assert!(text.contains("CONFIG_LRU_GEN"), "{text}");
            text.contains("6.12")
        };
        assert_eq!(["5.15.0", "7.3.0"].map(asks_for_a_version), [true, false]);
    }
}
