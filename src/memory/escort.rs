//! Where reclaim runs on a host that has no idle CPU.
//!
//! Each page that is unmapped interrupts every other CPU that the target is running on. With no
//! CPU idle, reclaim takes time from some guest anyway. Taking it from the target spares the
//! neighbours, and the interrupts to that CPU.

use crate::linux::cpus::CpuSet;
use crate::linux::process::Pid;
use crate::linux::{affinity, cpu_time};
use crate::target::Target;

const THIS_THREAD: Pid = Pid(0);

/// Lets the thread that made it run anywhere again on drop.
pub struct Escort {
    allowed: CpuSet,
    confined: bool,
}

impl Escort {
    pub fn new() -> Self {
        Self { allowed: affinity::get(THIS_THREAD).unwrap_or_default(), confined: false }
    }

    /// Call it again from time to time: vCPUs move, and load changes.
    pub fn follow(&mut self, target: &Target) {
        match self.place_beside(target) {
            Some(cpus) => self.confined |= affinity::set(THIS_THREAD, &cpus).is_ok(),
            None => self.leave(),
        }
    }

    fn place_beside(&self, target: &Target) -> Option<CpuSet> {
        // This thread is one of the runnable ones.
        cpu_time::runnable_threads().filter(|runnable| *runnable > self.allowed.len())?;
        let (_, busy) = target.process()?.threads().ok()?.into_iter().find(|(tid, stat)| {
            stat.state == 'R' && self.allowed.contains(stat.cpu) && !affinity::is_real_time(*tid)
        })?;
        Some([busy.cpu].into_iter().collect())
    }

    fn leave(&mut self) {
        if std::mem::take(&mut self.confined) {
            let _ = affinity::set(THIS_THREAD, &self.allowed);
        }
    }
}

impl Drop for Escort {
    fn drop(&mut self) {
        self.leave();
    }
}
