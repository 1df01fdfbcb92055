//! What the themes share.

pub mod background;
pub mod cgroup;
pub mod daemon;
pub mod guest;
pub mod lab;
pub mod linux_guest;
pub mod memcached;
pub mod overfull;
pub mod packing;
pub mod process;
pub mod program;
pub mod sysroot;
pub mod vm;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Ends the test early unless this machine has what it needs. Under CI that is a failure.
///
/// `scripts/test` counts a test as skipped if it prints a line that starts with `skipped: `.
macro_rules! require {
    ($condition:expr, $reason:expr) => {
        if !$condition {
            assert!(std::env::var_os("CI").is_none(), "cannot run: {}", $reason);
            eprintln!("skipped: {}", $reason);
            return;
        }
    };
}
pub(crate) use require;

/// For a test in which no process can stand in for a VM. A kernel without KVM is the one lack
/// that installing cannot mend, so it skips the test under CI too.
macro_rules! require_kvm {
    () => {
        if !$crate::support::guest::kernel_has_kvm() {
            eprintln!("skipped: this needs a real VM, and the kernel offers no KVM on x86-64");
            return;
        }
        $crate::support::require!(
            $crate::support::guest::can_start_guests(),
            "cannot open /dev/kvm"
        );
    };
}
pub(crate) use require_kvm;

/// Third-party snapshots and tool output, which are not part of this repository.
pub fn reference_data(path: &str) -> Option<PathBuf> {
    let root = std::env::var_os("OVERBOOK_TEST_DATA");
    let found = root.map(|root| Path::new(&root).join(path)).filter(|path| path.exists());
    if found.is_none() {
        eprintln!("skipped: OVERBOOK_TEST_DATA does not name a directory that holds {path}");
    }
    found
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// For `wait_until`, on a machine that may be very busy.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Polls until `done`. The limit only guards against a hang: it is no speed target.
#[track_caller]
pub fn wait_until(what: &str, limit: Duration, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < limit, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
