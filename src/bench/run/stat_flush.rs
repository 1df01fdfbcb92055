//! Keeps the kernel's statistics fresh for a cgroup that stands for a host.
//!
//! Reclaim refills the inactive list when those statistics say that it is short. A real host's are
//! always current, but on recent kernels a cgroup's can be 2 s old. Small, busy guests empty the
//! list sooner. Reclaim then finds nothing to scan, and a guest is OOM-killed with swap to spare.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use crate::linux::cpu_time;
use crate::linux::memcg::Memcg;

const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// Holds the cost to 1% of a CPU. Many guests cost more to read, but take longer to empty the list.
const INTERVAL_PER_COST: u32 = 100;

pub struct StatFlusher {
    /// The thread ends when this is dropped.
    _running: Sender<()>,
}

impl StatFlusher {
    pub fn start(memcg: Memcg) -> io::Result<Self> {
        let (running, stopped) = mpsc::channel();
        thread::Builder::new().name("stat-flush".into()).spawn(move || {
            let mut interval = MIN_INTERVAL;
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let before = cpu_time::this_thread();
                let _ = memcg.fresh_stat();
                let cost = cpu_time::this_thread().saturating_sub(before);
                interval = MIN_INTERVAL.max(cost * INTERVAL_PER_COST);
            }
        })?;
        Ok(Self { _running: running })
    }
}
