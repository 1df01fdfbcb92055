//! The commands that the policy gives for one target, and the reports that answer them.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::pools::Pool;
use super::reading::{Footprint, Reading};
use crate::units::{Bytes, Pages};
use crate::vmm::Balloon;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum TrackerKind {
    /// Have the kernel sort pages into generations by last use; needs Linux 6.12 for guests
    Mglru,
    /// Read each page's flag in the kernel's idle page bitmap; needs no swap, and disturbs nothing
    Idle,
    /// Page out a small random sample, and count what comes back
    Sample,
    /// Page memory out to learn each page's age; needs no cgroup
    Probe,
    /// Read the accessed bits of a plain process; blind to guests
    Referenced,
}

impl TrackerKind {
    /// Whether it can say nothing without paging a sample out.
    pub fn needs_sample(self) -> bool {
        matches!(self, Self::Sample | Self::Probe)
    }

    /// Whether it learns only how much is cold, so that the kernel's LRU picks the pages.
    pub fn needs_lru(self) -> bool {
        matches!(self, Self::Sample | Self::Referenced)
    }

    /// Whether every page's accessed bits must be cleared a window before any is taken.
    pub fn needs_priming(self) -> bool {
        self.needs_lru() || self == Self::Idle
    }

    /// Whether it names the pages itself, so that it needs no cgroup and leaves merged ones.
    pub fn goes_by_address(self) -> bool {
        matches!(self, Self::Idle | Self::Probe)
    }
}

impl fmt::Display for TrackerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a tracker is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The tracker that the user asked for; otherwise the best that works.
    pub tracker: Option<TrackerKind>,
    /// Without this, evicting and splitting are only pretended.
    pub evicts: bool,
    /// Window follows window.
    pub is_continuous: bool,
}

/// Each is short, so that the next can heed what the guest has done meanwhile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    /// Choose a tracker and an evictor. Those that are chosen again keep what they know.
    Attach(Plan),
    /// Look for obstacles.
    Check,
    /// Only read the counters.
    Poll,
    /// Begin a window.
    Open(Option<SampleSize>),
    /// Page out the whole of this many of the sample's quiet huge pages.
    SampleWhole(u64),
    Look(Look),
    /// Go on clearing accessed bits. The LRU evicts up to this much on the way.
    Prime(Bytes),
    Evict(Step),
    /// Page out again what has come back of a set of pages, and bring the set up to `step` nearer
    /// to `size`. Page out no more than `most`. Attaching forgets the set.
    KeepOut {
        size: Bytes,
        step: Bytes,
        most: Bytes,
    },
    Pulse(PulseCommand),
    /// End the window, and put back what it disturbed.
    Close,
    /// Split some more of the huge pages that are not known to be mostly hot.
    Split,
    /// Collapse some more of the split huge pages that have stayed in memory.
    Collapse,
    /// Work out the order in which its memory would come back. This and what follows need no tracker.
    BeginPrefetch,
    /// Read this much more from swap. Of a guess, it is learned how much is used.
    Prefetch {
        bytes: Bytes,
        is_guess: bool,
    },
    /// Count how much of that has been used.
    EndPrefetch,
    /// Collapse some more of its huge pages, for which it may read this much more.
    Restore(Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PulseCommand {
    /// Find the balloon, and have the guest send its figures often.
    Begin,
    Read,
    /// Ask the guest to keep only this much.
    Shrink(Bytes),
    /// Give it its size back.
    End,
}

impl Command {
    /// Whether it pages out or splits.
    pub fn takes_memory(self) -> bool {
        use Command::*;
        matches!(
            self,
            Open(Some(_)) | SampleWhole(_) | Prime(_) | Evict(_) | KeepOut { .. } | Split
        )
    }

    pub fn is_prefetch(self) -> bool {
        use Command::*;
        matches!(self, BeginPrefetch | Prefetch { .. } | EndPrefetch | Restore(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleSize {
    pub pages: Pages,
    /// The most that it may split.
    pub huge_pages: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Look {
    /// Since the window began.
    pub age: Duration,
    /// Memory that is idle for this long is cold.
    pub window: Duration,
    /// Walk the page tables for accessed bits, and not only count the sample.
    pub harvest: bool,
    /// Collapse the sample's huge pages that are in use, but for this many.
    pub keep_split: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub bytes: Bytes,
    pub older_than: Duration,
    pub scope: Scope,
}

/// Where an evictor may look for cold pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Only in stretches of memory that have stayed wholly unused.
    Quiet,
    /// Wherever there is a sign of any.
    Likely,
    Everywhere,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub outcome: Outcome,
    pub usage: Usage,
    /// What the command sent on its way to swap.
    pub written: Bytes,
    /// What left the target by it.
    pub evicted: Bytes,
    /// What zram takes in memory to hold what was written.
    pub kept: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Attached(TrackerKind, Layout),
    Checked(Conditions),
    /// With the rest that the tracker has earned by the CPU time that it took.
    Opened(Layout, Duration),
    Looked(Option<Reading>, Duration),
    PrefetchBegun {
        pools: Vec<Pool>,
        is_migrating: bool,
    },
    /// With what was read from swap.
    Read {
        bytes: Bytes,
        is_last: bool,
    },
    /// With how much of the prefetch the target has used.
    PrefetchEnded(Bytes),
    /// Or else why it is out of reach, which is no obstacle to swapping.
    Balloon(Result<Balloon, String>),
    /// What a pulse has dropped, and what the guest still holds in memory and in swap.
    Dropped {
        bytes: Bytes,
        filled: Bytes,
    },
    KeptOut(KeptOut),
    /// There may be more to do.
    Advanced,
    /// The kernel gave nothing this time, but may once its writes have ended.
    Stalled,
    Finished,
}

/// A set of pages that is kept out of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeptOut {
    pub size: Bytes,
    /// The rest has only just come back.
    pub out: Bytes,
    /// Since the last report.
    pub returned: Bytes,
    /// The target has no more pages that could join it.
    pub is_full: bool,
    /// The guest uses them in another order each time.
    pub is_unordered: bool,
}

/// What takes a walk of the page tables to learn.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub footprint: Footprint,
    /// What the counters hold besides guest RAM: the VMM's own memory.
    pub overhead: Bytes,
    pub pools: Vec<Pool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conditions {
    /// What the admin has protected in its cgroup.
    pub protected: Bytes,
    pub swap_room: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The memory that swap could take.
    pub held: Bytes,
    /// The part of that which is not already on its way to swap.
    pub mapped: Bytes,
    /// Evicted pages that wait in the swap cache. Free memory does not count them, but the
    /// kernel can drop them at no cost.
    pub swap_cache: Bytes,
    /// Clean pages of a restored snapshot that have left memory. They take no swap.
    pub dropped: Bytes,
    /// What its processes have in swap or the swap cache.
    pub swapped: Bytes,
    /// What its own faults have taken back from there since the last report.
    pub returned: Bytes,
    /// Since the last report.
    pub faults: FaultStats,
    /// The CPU time of its processes outside the host's kernel, so far. That includes a guest's.
    pub user_time: Duration,
    pub has_split_pages: bool,
    /// khugepaged has just brought back some of the sample, which had to be paged out again.
    pub sample_disturbed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FaultStats {
    /// Pages that came back from swap because the guest needed them.
    pub refaults: u64,
    /// Pages that came back because measuring had put them out.
    pub own_faults: u64,
    /// Time spent waiting for memory; zero where the kernel does not report it.
    pub stalled: Duration,
}

impl std::ops::AddAssign for FaultStats {
    fn add_assign(&mut self, more: Self) {
        self.refaults += more.refaults;
        self.own_faults += more.own_faults;
        self.stalled += more.stalled;
    }
}
