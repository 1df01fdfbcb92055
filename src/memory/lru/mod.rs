//! Eviction that leaves the choice of pages to the kernel's LRU.
//!
//! The LRU has no clock. It takes a page whose accessed bit has stayed clear since its last
//! visit, which can be milliseconds ago: when every bit is set it laps the inactive list, and it
//! clears the bits of active pages only just before it judges them. So it is primed: every page is
//! made inactive and its bit cleared, and then left alone for as long as a page must be idle.

mod prime;

use std::time::{Duration, Instant};

use anyhow::Result;

use self::prime::{Lap, deactivate};
use super::track::Eviction;
use crate::linux::cgroup::Version;
use crate::linux::memcg::Memcg;
use crate::target::Target;
use crate::units::Bytes;

/// A write that makes the kernel reclaim is interrupted after this long.
pub const LONGEST_WRITE: Duration = Duration::from_millis(50);
/// Of a guest. Even in a new one, 1 to 3% of the pages have no accessed bit.
const STRAYS: f64 = 1.0 / 32.0;

pub struct Lru {
    target: Target,
    memcg: Memcg,
    /// One that has begun and not ended.
    lap: Option<Lap>,
    primed: Option<Instant>,
    /// v1 can only be asked for time, not bytes. This is how fast it has been, in bytes a second.
    v1_speed: f64,
    /// On a busy host a short slice can run out before the kernel has begun.
    v1_extra: Duration,
}

impl Lru {
    pub fn new(target: &Target, memcg: Memcg) -> Self {
        Self {
            target: target.clone(),
            memcg,
            lap: None,
            primed: None,
            v1_speed: 2e9,
            v1_extra: Duration::ZERO,
        }
    }

    pub fn is_primed(&self) -> bool {
        self.primed.is_some()
    }

    /// A large guest takes several calls. `in_earnest` is false where nothing may be asked for, as
    /// at a floor: priming then ends with the first page that it costs.
    pub fn prime(&mut self, in_earnest: bool) -> Result<()> {
        let mut lap = match self.lap.take() {
            Some(lap) => lap,
            None => {
                tracing::debug!("{}: priming the LRU", self.target);
                let spaces = self.target.memory()?;
                for space in &spaces {
                    match deactivate(space) {
                        Err(_) if space.process.is_gone() => {}
                        deactivated => deactivated?,
                    }
                }
                Lap::of(spaces, &self.memcg, if in_earnest { STRAYS } else { 0.0 })?
            }
        };
        let memcg = self.memcg.clone();
        if self.target.vm().is_none() || lap.go_on(&memcg, |bytes| self.step(bytes))? {
            self.primed = Some(Instant::now());
        } else {
            self.lap = Some(lap);
        }
        Ok(())
    }

    pub fn evict(&mut self, bytes: Bytes, older_than: Duration) -> Result<Eviction> {
        if !self.is_primed() {
            self.prime(true)?;
        }
        let Some(primed) = self.primed else { return Ok(Eviction::NotFor(LONGEST_WRITE)) };
        let waited = primed.elapsed();
        if waited < older_than {
            return Ok(Eviction::NotFor(older_than - waited));
        }
        self.step(bytes).map(|()| Eviction::Tried)
    }

    /// Lets the LRU take about `bytes`, whatever their age.
    fn step(&mut self, bytes: Bytes) -> Result<()> {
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
