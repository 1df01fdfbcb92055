//! Whether a VMM is migrating its guest, going by its threads.

use std::io;
use std::time::Duration;

use super::Manager;
use crate::linux::process::{Pid, Process};

/// How their names start, within the kernel's 15 characters: QEMU's, then Cloud Hypervisor's.
const THREADS: [&str; 6] =
    ["mig/", "multifd", "live_migration", "migration-worke", "migrate-send-", "migrate-receive"];

/// Longer than Cloud Hypervisor takes over an ordinary request, such as `vm.info`.
const LOOKS: u32 = 5;
const BETWEEN_LOOKS: Duration = Duration::from_millis(10);

pub fn is_under_way(process: &Process, manager: Manager) -> io::Result<bool> {
    let threads = process.threads()?;
    if threads.iter().any(|(_, stat)| THREADS.iter().any(|start| stat.comm.starts_with(start))) {
        return Ok(true);
    }
    // A Cloud Hypervisor that has no thread for it migrates, and takes snapshots, on the one that
    // serves its API. Threads that this one starts may inherit its name, so it is the first.
    let api = threads.iter().find(|(_, stat)| stat.comm == "vmm");
    Ok(manager == Manager::CloudHypervisor && api.is_some_and(|(tid, _)| stays_busy(process, *tid)))
}

fn stays_busy(process: &Process, tid: Pid) -> bool {
    (0..LOOKS).all(|look| {
        if look > 0 {
            std::thread::sleep(BETWEEN_LOOKS);
        }
        process.waits_in_epoll(tid).is_ok_and(|waits| !waits)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use rustix::event::{EventfdFlags, epoll, eventfd};

    use super::*;

    /// Asks about this process while a thread of this name waits for a request, or is held up
    /// in one.
    fn seems_to_migrate(manager: Manager, name: &str, in_a_request: bool) -> bool {
        let (requests, (done, held_up)) =
            (eventfd(0, EventfdFlags::empty()).unwrap(), mpsc::channel::<()>());
        let poller = epoll::create(epoll::CreateFlags::empty()).unwrap();
        epoll::add(&poller, &requests, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .unwrap();
        let (started, has_started) = mpsc::channel();
        let serve = move || {
            started.send(()).unwrap();
            if !in_a_request {
                let mut events = [std::mem::MaybeUninit::uninit()];
                epoll::wait(&poller, &mut events, None).unwrap();
            }
            held_up.recv().unwrap_err();
        };
        let thread = std::thread::Builder::new().name(name.into()).spawn(serve).unwrap();
        has_started.recv().unwrap();
        std::thread::sleep(Duration::from_millis(100));
        let answer = is_under_way(&Process::open(Pid::own()).unwrap(), manager).unwrap();
        rustix::io::write(&requests, &1u64.to_ne_bytes()).unwrap();
        drop(done);
        thread.join().unwrap();
        std::thread::sleep(Duration::from_millis(100));
        answer
    }

    #[test]
    fn cloud_hypervisor_migrates_on_a_thread_for_it_or_on_that_of_its_api() {
        assert!(!seems_to_migrate(Manager::CloudHypervisor, "vmm", false));
        assert!(!seems_to_migrate(Manager::Other, "vmm", true));
        for name in ["vmm", "migration-worker", "migrate-send-memory-0"] {
            assert!(seems_to_migrate(Manager::CloudHypervisor, name, true), "{name}");
        }
    }
}
