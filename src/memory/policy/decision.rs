//! What the memory policy is told, and what it answers.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::memory::pools::{Level, Pool};
use crate::memory::reading::Reading;
use crate::memory::steward::Strain;
use crate::units::{Bytes, show_duration};

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub pools: BTreeMap<Pool, Level>,
    pub swap: Level,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// No window is open or has left a reading.
    #[default]
    Unmeasured,
    /// A window is open, and may have given a partial reading.
    Measuring,
    Measured,
}

/// One target, as last seen.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub pools: Vec<Pool>,
    pub phase: Phase,
    /// From the current window, less what has been evicted since.
    pub reading: Option<Reading>,
    pub strain: Strain,
    /// All that has been evicted from it so far.
    pub evicted: Bytes,
    /// Evicted pages that wait in the swap cache. Free memory does not count them, but the
    /// kernel can drop them at no cost.
    pub relief: Bytes,
    pub protected: Bytes,
    pub has_split: bool,
    /// It is carrying out an action, or its tracker cannot evict just yet.
    pub busy: bool,
    /// The kernel gave nothing more, whatever the reading says.
    pub exhausted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Order {
    pub bytes: Bytes,
    pub older_than: Duration,
    /// Bytes a second.
    pub rate: Bytes,
    pub floor: Bytes,
    /// Stop early past this many refaults, or this much stall.
    pub refaults: u64,
    pub stall: Duration,
    /// Go in small steps, and wait after each.
    pub careful: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Hold,
    /// Begin a new window.
    Measure,
    Reclaim(Order),
    SplitHuge,
    /// Collapse the split huge pages that have proved mostly hot.
    Collapse,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    Measuring,
    /// Its window has been drawn out.
    StillReturning,
    Idle(Duration),
    Short(Pool),
    NothingCold,
    /// A little is cold, and a little was taken lately.
    Crumb,
    Exhausted,
    /// This much is cold, but inside huge pages that are in use.
    Stranded(Bytes),
    ProvedHot,
    Refaults,
    Pressure,
    Floor,
    SwapFull,
    DailyWrites,
    /// Others are colder, or have used up this round's rate.
    Queued,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub action: Action,
    pub reason: Reason,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hold => "hold",
            Self::Measure => "measure",
            Self::Reclaim(_) => "reclaim",
            Self::SplitHuge => "split huge pages",
            Self::Collapse => "collapse huge pages",
        })
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Measuring => f.write_str("watching which memory it uses"),
            Self::StillReturning => f.write_str("what looks idle keeps coming back into use"),
            Self::Idle(age) => write!(f, "memory has been idle for {}", show_duration(*age)),
            Self::Short(pool) => write!(f, "{pool} is short of memory"),
            Self::Exhausted => f.write_str("no more would go in this window"),
            Self::NothingCold => f.write_str("nothing more is cold"),
            Self::Crumb => f.write_str("next to nothing more is cold"),
            Self::Stranded(bytes) => {
                write!(f, "{bytes} is cold, but in huge pages that are in use")
            }
            Self::ProvedHot => f.write_str("what is left of its split huge pages is hot"),
            Self::Refaults => f.write_str("it went over its refault budget"),
            Self::Pressure => f.write_str("it went over its pressure budget"),
            Self::Floor => f.write_str("it is down to its floor, or to its cgroup's protection"),
            Self::SwapFull => f.write_str("swap is full, but for the host's reserve"),
            Self::DailyWrites => f.write_str("the day's swap writes are used up"),
            Self::Queued => f.write_str("colder memory goes first"),
        }
    }
}
