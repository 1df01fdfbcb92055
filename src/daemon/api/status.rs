//! What the daemon says of itself. `status --json` prints it, so the field names are a promise.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::linux::process::Pid;
use crate::memory::projection::Gain;
use crate::memory::working_set::WorkingSet;
use crate::targets::Target;
use crate::units::Bytes;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub daemon: DaemonStatus,
    pub host: HostStatus,
    pub targets: Vec<TargetStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DaemonStatus {
    pub version: String,
    pub pid: Pid,
    pub uptime_seconds: f64,
    pub rounds: u64,
    pub dry_run: bool,
    pub config: Option<String>,
    /// Why the last reload was refused.
    pub config_error: Option<String>,
    pub listen: Option<SocketAddr>,
    /// What is left of a pause of the whole host.
    pub paused_seconds: Option<f64>,
    /// The names that are paused, and that no target has now.
    #[serde(default)]
    pub pending_pauses: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStatus {
    pub memory_bytes: Bytes,
    pub free_bytes: Bytes,
    pub keep_free_bytes: Bytes,
    pub swap_bytes: Bytes,
    pub swap_free_bytes: Bytes,
    /// If swap can deadlock the host: why, and on further lines the fix.
    pub swap_warning: Option<String>,
    /// The host, NUMA nodes and cgroups that have less free than they should.
    pub short: Vec<String>,
    /// Those of them that are too small for the memory that is in use.
    #[serde(default)]
    pub overfull: Vec<OverfullStatus>,
    #[serde(flatten)]
    pub projected: Option<HostGain>,
    pub saved_bytes: Bytes,
    /// The largest VM that would fit, by the sum that `fit` uses.
    pub room_bytes: Option<Bytes>,
    /// How many VMs of the present mean size that holds; `None` without any VM.
    pub more_vms_fit: Option<u64>,
    /// The guest RAM that it could carry, for each byte of its own.
    pub safe_overcommit_ratio: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverfullStatus {
    pub pool: String,
    /// Without `overflow` this is an upper bound: all that the bearers have in swap.
    pub shortfall_bytes: Bytes,
    /// Whether overflow has chosen the bearers. Otherwise the kernel has.
    pub overflow: bool,
    pub reason: String,
    pub borne_by: Vec<String>,
}

/// What a dry run would gain.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HostGain {
    #[serde(flatten)]
    pub gain: Gain,
    pub more_vms_would_fit: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetStatus {
    /// As it would be typed. It is safe to print, and no other target's.
    pub target: String,
    #[serde(flatten)]
    pub memory: WorkingSet,
    /// The part of its size that can never go to swap, and is neither hot nor cold.
    #[serde(default)]
    pub unswappable_bytes: Bytes,
    /// Until the daemon next looks at it, takes from it or tries again, if a time is set for that.
    pub next_action_seconds: Option<f64>,
    /// Whether the hot and cold sizes come from a tracker. Until they do, both are zero.
    pub measured: bool,
    /// The first window is still open, so `window_seconds` is less than `cold-after`.
    pub provisional: bool,
    /// In a dry run.
    #[serde(flatten)]
    pub projected: Option<Gain>,
    pub saved_bytes: Bytes,
    pub reclaimed_bytes: Bytes,
    pub refaults: u64,
    pub refaults_per_minute: Option<f64>,
    pub refault_budget_per_minute: Option<u64>,
    /// An estimate of how long it has waited for swap in all.
    #[serde(default)]
    pub waited_seconds: f64,
    /// As a share of what it may save up.
    #[serde(default)]
    pub wait_budget_used: f64,
    /// What is in swap but still in RAM. It is part of `swapped_bytes`, and not of `saved_bytes`.
    #[serde(default)]
    pub standby_bytes: Bytes,
    pub stalled_seconds: f64,
    pub state: State,
    pub decision: Step,
    /// The last time that memory was taken or brought back, or huge pages were split or collapsed.
    pub last_action: Option<Step>,
    /// What to do about a `blocked` state.
    pub fix: Option<String>,
    pub paused_seconds: Option<f64>,
    pub packing: Option<PackingStatus>,
    /// The `overbook hold` that has it paused.
    pub held_by: Option<Pid>,
    /// `cold-after`, or longer if it has kept waking.
    pub idle_age_seconds: Option<f64>,
    /// When a job that keeps time should next run, in seconds since 1970.
    pub expected_wake_time: Option<u64>,
    #[serde(default)]
    pub wakes: u64,
    /// Of all its wakes together.
    #[serde(default)]
    pub wake_totals: WakeStatus,
    pub last_wake: Option<LastWake>,
    /// Brought back for a floor, a `keep-warm` window or a migration.
    #[serde(default)]
    pub warmed_bytes: Bytes,
    /// Handed over by its balloon, and not filled again. It is part of `saved_bytes`.
    #[serde(default)]
    pub dropped_bytes: Bytes,
    #[serde(default)]
    pub pulses: u64,
    /// The last attempt.
    pub last_pulse: Option<LastPulse>,
    /// What overflow keeps out of it.
    #[serde(default)]
    pub overflow_bytes: Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastPulse {
    pub seconds_ago: f64,
    pub dropped_bytes: Bytes,
    /// Why it ended, or did not begin.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct WakeStatus {
    pub seconds: f64,
    pub prefetched_bytes: Bytes,
    pub used_bytes: Bytes,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LastWake {
    pub seconds_ago: f64,
    #[serde(flatten)]
    pub wake: WakeStatus,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub action: String,
    pub reason: String,
    pub seconds_ago: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackingStatus {
    pub cpus: Vec<u32>,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Measuring,
    Reclaiming,
    Holding,
    /// Its memory is being read back from swap.
    Waking,
    /// It bears a shortfall.
    Overflowing,
    BackingOff,
    Blocked,
    /// Asked to pause, with something still under way.
    Pausing,
    Paused,
    Excluded,
    ReclaimOff,
}

impl TargetStatus {
    /// For a view that has no figure for standby, where those pages would seem to be nowhere.
    pub(crate) fn in_ram(&self) -> Bytes {
        self.memory.resident_bytes + self.standby_bytes
    }

    pub fn is(&self, target: &Target) -> bool {
        target
            .pid()
            .map_or_else(|| self.target == target.to_string(), |pid| self.memory.pid == Some(pid))
    }
}

impl State {
    /// Whether the daemon may page out some of the target's memory, now or soon.
    pub fn may_page_out(self) -> bool {
        !matches!(self, Self::Paused | Self::Excluded | Self::ReclaimOff)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
