//! The wall clock, for what is stored. It may jump.

use std::time::{Duration, SystemTime};

/// Zero on a clock that is set to before 1970.
pub fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
