//! Asks the kernel's LRU for a little of one cgroup's memory at a time.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::WRITE_TIMEOUT;
use crate::linux::cgroup::Version;
use crate::linux::memcg::Memcg;
use crate::units::Bytes;

pub struct Reclaimer {
    pub memcg: Memcg,
    /// What waits in the swap cache out of the LRU's reach.
    out_of_reach: Bytes,
    /// v1 can only be asked for time, not bytes. This is how fast it has been, in bytes a second.
    v1_speed: f64,
    /// On a busy host a short slice can run out before the kernel has begun.
    v1_extra: Duration,
}

impl Reclaimer {
    pub fn new(memcg: Memcg) -> Self {
        Self { memcg, out_of_reach: Bytes::ZERO, v1_speed: 2e9, v1_extra: Duration::ZERO }
    }

    /// Forgets the last window.
    pub fn reset(&mut self) {
        self.out_of_reach = Bytes::ZERO;
    }

    /// Lets the LRU take about `bytes`, whatever their age.
    pub fn reclaim(&mut self, bytes: Bytes) -> Result<()> {
        if self.memcg.cgroup().version() == Version::V2 {
            return Ok(self.memcg.reclaim(bytes, WRITE_TIMEOUT)?);
        }
        let slice = Duration::from_secs_f64(bytes.0 as f64 / self.v1_speed) + self.v1_extra;
        let slice = slice.min(WRITE_TIMEOUT);
        let before = self.memcg.charge()?;
        self.memcg.reclaim(bytes, slice)?;
        let freed = before - self.memcg.charge()?;
        let longer = self.v1_extra + Duration::from_micros(500);
        self.v1_extra = if freed == Bytes::ZERO { longer } else { Duration::ZERO };
        // Quick to shorten the slice and slow to lengthen it, since too much cannot be taken back.
        let speed = freed.0 as f64 / slice.as_secs_f64().max(1e-4);
        self.v1_speed = speed.max(self.v1_speed * 0.8).clamp(1e8, 8e9);
        Ok(())
    }

    pub fn being_written(&self) -> Result<Bytes> {
        let stat = self.memcg.fresh_stat()?;
        Ok(stat.writeback.min(stat.swap_cache()))
    }

    /// What has been paged out, and is still charged, as far as the LRU can get at it.
    fn waiting(&self) -> Result<Bytes> {
        Ok(self.memcg.fresh_stat()?.swap_cache() - self.out_of_reach)
    }

    /// Frees up to `bytes` of that. Once written, it waits at the end of the LRU's list. Some of it
    /// misses the end, so this stops when the LRU has run on into more than `most_mapped`.
    fn drop_waiting(&mut self, bytes: Bytes, most_mapped: Bytes) -> Result<()> {
        const PIECE: Bytes = Bytes::kib(512);
        let before = self.memcg.fresh_stat()?;
        for _ in 0..bytes.0 / PIECE.0 {
            self.reclaim(PIECE)?;
            let now = self.memcg.fresh_stat()?;
            let has_run_on = before.anon - now.anon > most_mapped;
            if has_run_on {
                self.out_of_reach = now.swap_cache();
            }
            if has_run_on || before.swap_cache() - now.swap_cache() + PIECE > bytes {
                break;
            }
        }
        Ok(())
    }

    /// Frees what has been written, but for a little that keeps the LRU from going round. With a
    /// `deadline` it waits for the last writes, and goes on to what missed the end of the list. By
    /// then the mapped pages in the way are in use, and so passed over, or else the VMM's own.
    pub fn drop_written(&mut self, deadline: Option<Instant>) -> Result<()> {
        let kept = match self.memcg.cgroup().version() {
            Version::V1 => Bytes::mib(4),
            Version::V2 => Bytes::kib(256),
        };
        let Some(deadline) = deadline else {
            return self.drop_waiting(self.waiting()? - self.being_written()? - kept, Bytes::ZERO);
        };
        self.reset();
        let mut before = Bytes::MAX;
        while Instant::now() < deadline {
            let waiting = self.waiting()? - kept;
            if self.being_written()? > kept {
                std::thread::sleep(Duration::from_millis(2));
            } else if waiting < std::mem::replace(&mut before, waiting) {
                self.drop_waiting(waiting.min(Bytes::mib(64)), Bytes::mib(2))?;
            } else {
                break;
            }
        }
        Ok(())
    }
}
