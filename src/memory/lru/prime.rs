//! Priming: makes every page inactive, and clears its accessed bits.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::linux::advise::{Advice, advise};
use crate::linux::maps::smaps_totals;
use crate::linux::memcg::{Memcg, MemoryStat};
use crate::linux::root::Root;
use crate::linux::swap;
use crate::target::AddressSpace;
use crate::units::Bytes;

/// A large guest's lap is made in spells this long, so that its worker can be stopped.
const SPELL: Duration = Duration::from_secs(2);
const STEP: Bytes = Bytes::kib(256);
/// Another step for so little would overshoot into pages that have just been cleared.
const NEARLY_DONE: Bytes = Bytes::mib(2);

/// On cgroup v1 only the host counts scanned pages, so laps take their steps in turn.
static TURN: Mutex<()> = Mutex::new(());

/// Moves its pages to the inactive list, and clears the accessed bits in its own page tables. The
/// LRU would clear an active page's only just before it judged the page.
pub fn deactivate(space: &AddressSpace) -> io::Result<()> {
    // A multiple of every huge page size, since advice on part of one would split it.
    const PIECE: u64 = Bytes::mib(512).0;
    for mapping in &space.mappings {
        let mut left = mapping.addresses.clone();
        while !left.is_empty() {
            let piece = left.start..(left.start + 1).next_multiple_of(PIECE).min(left.end);
            left.start = piece.end;
            advise(&space.process, &[piece], Advice::Cold)?;
        }
    }
    Ok(())
}

/// One pass of reclaim over the inactive list. Nothing else clears KVM's accessed bits.
pub struct Lap {
    spaces: Vec<AddressSpace>,
    /// What the last count found not yet passed.
    unpassed: Bytes,
    /// What is left by the host's counter, which is far cheaper to read.
    to_scan: Bytes,
    /// Pages whose bits are already clear go as they are passed. Too many end the lap.
    may_take: Bytes,
}

impl Lap {
    /// One over `spaces`, just deactivated, that takes no more than about `share` of the cgroup.
    pub fn of(spaces: Vec<AddressSpace>, memcg: &Memcg, share: f64) -> io::Result<Self> {
        let MemoryStat { anon, swappable, .. } = memcg.fresh_stat()?;
        let may_take = anon.scale(share).min(anon - memcg.protected());
        Ok(Self { spaces, unpassed: Bytes::MAX, to_scan: swappable, may_take })
    }

    /// Goes on for a spell, with `reclaim`, and tells whether the lap has ended.
    pub fn go_on(
        &mut self,
        memcg: &Memcg,
        mut reclaim: impl FnMut(Bytes) -> Result<()>,
    ) -> Result<bool> {
        wait_for_swap_disk();
        let (root, began) = (Root::host(), Instant::now());
        let mut has_scanned = false;
        while began.elapsed() < SPELL {
            if self.to_scan < NEARLY_DONE && !self.recount()? {
                return Ok(true);
            }
            let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
            let (before, scanned) = (memcg.fresh_stat()?.anon, swap::scanned(&root));
            reclaim(STEP)?;
            let (after, scanned) = (memcg.fresh_stat()?.anon, swap::scanned(&root) - scanned);
            // Growth would hide what the step took.
            if before - after > self.may_take || after > before + STEP {
                return Ok(true);
            }
            self.may_take -= before - after;
            self.to_scan -= scanned;
            has_scanned |= scanned > Bytes::ZERO;
        }
        Ok(!has_scanned)
    }

    /// Tells whether more is to be passed. The host's counter includes others' reclaim, but a page
    /// that has been passed and kept is marked as referenced again.
    fn recount(&mut self) -> io::Result<bool> {
        let mut unpassed = Bytes::ZERO;
        for AddressSpace { process, mappings } in &self.spaces {
            let [resident, referenced] = smaps_totals(process, ["Rss", "Referenced"], mappings)?;
            unpassed += resident - referenced;
        }
        let gained = unpassed < self.unpassed;
        (self.unpassed, self.to_scan) = (unpassed, unpassed);
        Ok(gained && unpassed > NEARLY_DONE)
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
