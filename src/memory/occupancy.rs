//! What a target holds and the swap that it goes to, before and after a single reclaim.

use anyhow::Result;

use super::backend::Backend;
use super::counters::Counters;
use super::reading::Footprint;
use super::survey::footprint;
use super::swap::Swap;
use crate::linux::cgroup::Version;
use crate::linux::memcg::Memcg;
use crate::linux::root::Root;
use crate::targets::Target;
use crate::units::Bytes;

pub struct Occupancy {
    counters: Counters,
    /// Of a cgroup of its own: the charge, and the part of it that waits in the swap cache.
    charged: Option<(Bytes, Bytes)>,
    pub footprint: Footprint,
    swap: Swap,
    zswap_is_charged: bool,
}

impl Occupancy {
    pub fn now(target: &Target, backend: &Backend) -> Result<Self> {
        let (counters, footprint) = (backend.counters(target)?, footprint(target)?);
        let version = backend.own_memcg.as_ref().map(|memcg| memcg.cgroup().version());
        let charged = |it: &Memcg| anyhow::Ok((it.charge()?, it.fresh_stat()?.swap_cache()));
        Ok(Self {
            counters,
            charged: backend.own_memcg.as_ref().map(charged).transpose()?,
            footprint,
            swap: Swap::read(&Root::host())?,
            zswap_is_charged: version == Some(Version::V2),
        })
    }

    /// In memory or in swap.
    pub fn filled(&self) -> Bytes {
        self.footprint.resident + self.footprint.swapped
    }

    /// What the host has got back by our doing, and what waits in the swap cache. We have `dropped`
    /// so much without swapping it.
    pub fn gain_since(&self, before: &Self, dropped: Bytes) -> (Bytes, Bytes) {
        // What someone else's balloon has taken, or the guest has reported free, is none of our work.
        let dropped = dropped.max(before.counters.snapshot - self.counters.snapshot);
        let discarded = before.filled() - self.filled() - dropped;
        let evicted = before.counters.held - self.counters.held - discarded - dropped;
        // Others may have swapped meanwhile, so where it went goes by the host's shares.
        let swapped = (self.swap.memory.swap_used() - before.swap.memory.swap_used()).max(evicted);
        let ours = |bytes: Bytes| evicted.scale(bytes.share_of(swapped).min(1.0));
        let zram = self.swap.in_zram().since(before.swap.in_zram());
        let zswap = self.swap.in_zswap().since(before.swap.in_zswap());
        let copies =
            ours(zram.occupied + if self.zswap_is_charged { Bytes::ZERO } else { zswap.occupied });
        match before.charged.zip(self.charged) {
            Some(((before, cached_before), (after, cached))) => {
                (before - after - discarded - copies, cached - cached_before)
            }
            // Only what goes to a disk waits in the swap cache.
            None => {
                let compressed = ours(zram.stored + zswap.stored);
                (
                    dropped + compressed - copies,
                    (evicted - compressed).min(self.swap.memory.swap_cached),
                )
            }
        }
    }
}
