//! Eviction that leaves the choice of pages to the kernel's LRU.
//!
//! The LRU has no clock. It takes a page whose accessed bit has stayed clear since its last
//! visit, and when every bit is set it laps the list in milliseconds and takes hot pages too. So
//! it is primed: made to go round once, then left alone for as long as a page must be idle.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::track::Eviction;
use crate::linux::cgroup::Version;
use crate::linux::memcg::Memcg;
use crate::linux::root::Root;
use crate::linux::swap;
use crate::units::Bytes;

/// A write that makes the kernel reclaim is interrupted after this long.
pub const LONGEST_WRITE: Duration = Duration::from_millis(50);

pub struct Lru {
    memcg: Memcg,
    primed: Option<Instant>,
    /// v1 can only be asked for time, not bytes. This is how fast it has been, in bytes a second.
    v1_speed: f64,
    /// On a busy host a short slice can run out before the kernel has begun.
    v1_extra: Duration,
}

impl Lru {
    pub fn new(memcg: Memcg) -> Self {
        Self { memcg, primed: None, v1_speed: 2e9, v1_extra: Duration::ZERO }
    }

    pub fn is_primed(&self) -> bool {
        self.primed.is_some()
    }

    /// For a caller that has cleared the accessed bits itself.
    pub fn mark_primed(&mut self) {
        self.primed = Some(Instant::now());
    }

    /// Reclaims until the first mapped page goes. By then the LRU has passed every page that was
    /// ahead of it, and cleared their accessed bits.
    pub fn prime(&mut self) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(2);
        const STEP: Bytes = Bytes::kib(256);
        wait_for_swap_disk();
        let (began, mut before) = (Instant::now(), self.memcg.fresh_stat()?);
        while began.elapsed() < PATIENCE && before.anon >= STEP {
            self.step(STEP)?;
            let after = self.memcg.fresh_stat()?;
            // Growth would hide what the step took.
            if after.anon < before.anon || after.anon > before.anon + STEP {
                break;
            }
            before = after;
        }
        self.mark_primed();
        Ok(())
    }

    pub fn evict(&mut self, bytes: Bytes, older_than: Duration) -> Result<Eviction> {
        if !self.is_primed() {
            self.prime()?;
        }
        let waited = self.primed.map_or(Duration::ZERO, |primed| primed.elapsed());
        if waited < older_than {
            return Ok(Eviction::NotFor(older_than - waited));
        }
        self.step(bytes).map(|()| Eviction::Tried)
    }

    /// Lets the LRU take about `bytes`, whatever their age.
    pub fn step(&mut self, bytes: Bytes) -> Result<()> {
        if self.memcg.cgroup().version() == Version::V2 {
            return Ok(self.memcg.reclaim(bytes, LONGEST_WRITE)?);
        }
        let slice = Duration::from_secs_f64(bytes.0 as f64 / self.v1_speed) + self.v1_extra;
        let slice = slice.min(LONGEST_WRITE);
        let before = self.memcg.charge()?;
        self.memcg.reclaim(bytes, slice)?;
        let freed = before - self.memcg.charge()?;
        if freed == Bytes::ZERO {
            // Spinning would only take CPU from the writeback that is being waited for.
            std::thread::sleep(Duration::from_millis(2));
        }
        let longer = self.v1_extra + Duration::from_micros(500);
        self.v1_extra = if freed == Bytes::ZERO { longer } else { Duration::ZERO };
        // Quick to shorten the slice and slow to lengthen it, since too much cannot be taken back.
        let speed = freed.0 as f64 / slice.as_secs_f64().max(1e-4);
        self.v1_speed = speed.max(self.v1_speed * 0.8).clamp(1e8, 8e9);
        Ok(())
    }
}

/// A pass of the kernel's reclaim heeds no signal, and goes on unmapping until its first write has
/// ended. Behind a backlog of other writes that is hundreds of MiB, and in priming hot pages too.
fn wait_for_swap_disk() {
    const LONGEST_WAIT: Duration = Duration::from_secs(3);
    let (root, began) = (Root::host(), Instant::now());
    let areas = swap::areas(&root);
    let is_writing = || areas.iter().any(|area| area.writes_in_flight(&root) > Some(0));
    while is_writing() && began.elapsed() < LONGEST_WAIT {
        std::thread::sleep(Duration::from_millis(2));
    }
}
