//! The states of a lifecycle. `docs/architecture.md` draws them.

use std::time::Duration;

use serde::Serialize;

use crate::memory::obstacle::Obstacle;
use crate::memory::policy::Reason;
use crate::units::Bytes;

/// Why a single reclaim ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ended {
    Done,
    Refaults,
    Pressure,
    Protected,
    /// The kernel found nothing more to take.
    Exhausted,
    Incompressible,
    Interrupted,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Paused,
    /// It is given a tracker.
    Attaching,
    /// Until it stops growing, as after a boot, even its hot set is idle.
    Settling {
        since: Duration,
        held: Bytes,
    },
    /// It waits for its turn to be sampled.
    Opening,
    Measuring,
    Priming {
        may_evict: Bytes,
    },
    /// Its balloon is pulsed.
    Dropping,
    Evicting(Progress),
    Splitting,
    /// With the reason for the rest that follows.
    Collapsing(Reason),
    Resting {
        since: Duration,
        reason: Reason,
    },
    /// It went over its budget, and even a sample would add to its troubles.
    BackingOff,
    /// Its memory is read back from swap. A window that is open is closed afterwards.
    Waking,
    /// It bears a shortfall: the same pages are paged out whenever they have come back.
    Overflowing,
    Blocked {
        obstacle: Obstacle,
        retry_at: Duration,
    },
    /// A single reclaim goes on into the margin, until the guest's faults show that it is hot.
    Trimming {
        progress: Progress,
        most_refaults: u64,
    },
    /// A single reclaim waits for the hot pages that probing took.
    Ending {
        at: Duration,
        ended: Ended,
    },
    Finished(Ended),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    /// Steps in a row in which the kernel gave nothing.
    pub stalls: u32,
    pub half_spent: bool,
}

impl State {
    pub fn has_window(&self) -> bool {
        use State::*;
        matches!(
            self,
            Measuring | Priming { .. } | Dropping | Evicting(_) | Trimming { .. } | Ending { .. }
        )
    }

    /// Whether it has a tracker that may be used.
    pub fn is_active(&self) -> bool {
        !matches!(self, Self::Paused | Self::Attaching | Self::Blocked { .. } | Self::Finished(_))
    }
}
