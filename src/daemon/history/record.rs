//! What the history holds. Times are in seconds since 1970.

use std::collections::HashMap;

use serde::Serialize;

use crate::daemon::clock::since_epoch;
use crate::daemon::status::{Status, TargetStatus};
use crate::units::Bytes;

/// In characters. An obstacle may quote a path or another program.
const LONGEST_REASON: usize = 300;

pub fn unix_time() -> i64 {
    since_epoch().as_secs() as i64
}

pub enum Record {
    Event(Event),
    Snapshot(Snapshot),
}

/// `history --json` prints it, so the field names are a promise.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Event {
    pub time: i64,
    /// As the status spells it. The host has none.
    pub target: Option<String>,
    pub action: String,
    pub bytes: Option<Bytes>,
    pub seconds: Option<f64>,
    pub reason: String,
}

pub struct Snapshot {
    pub time: i64,
    pub free: Bytes,
    pub saved: Bytes,
    pub swap_used: Bytes,
    pub targets: Vec<Sample>,
}

pub struct Sample {
    pub target: String,
    pub size: Bytes,
    pub resident: Bytes,
    pub hot: Option<Bytes>,
    pub saved: Bytes,
    pub refaults_per_minute: Option<u32>,
}

impl Record {
    pub fn rows(&self) -> usize {
        match self {
            Self::Event(_) => 1,
            Self::Snapshot(snapshot) => 1 + snapshot.targets.len(),
        }
    }
}

impl Event {
    /// Only the first line of `reason` is kept: the rest is a fix, which `status` shows.
    pub(super) fn new(
        time: i64,
        target: Option<&str>,
        action: impl ToString,
        reason: impl ToString,
    ) -> Self {
        let reason = reason.to_string();
        Self {
            time,
            target: target.map(String::from),
            action: action.to_string(),
            bytes: None,
            seconds: None,
            reason: reason.chars().take_while(|c| *c != '\n').take(LONGEST_REASON).collect(),
        }
    }
}

impl Snapshot {
    pub fn of(time: i64, Status { host, targets, .. }: &Status) -> Self {
        // A first window shows too little as hot, and a paused target too much.
        let is_known =
            |it: &TargetStatus| it.measured && !it.provisional && it.state.may_page_out();
        let sample = |it: &TargetStatus| Sample {
            target: it.target.clone(),
            size: it.memory.size_bytes,
            resident: it.in_ram(),
            hot: is_known(it).then_some(it.memory.hot_bytes),
            saved: it.saved_bytes,
            refaults_per_minute: it.refaults_per_minute.map(|rate| rate.round() as u32),
        };
        Self {
            time,
            free: host.free_bytes,
            saved: host.saved_bytes,
            swap_used: host.swap_bytes - host.swap_free_bytes,
            targets: targets
                .iter()
                .filter(|it| it.memory.size_bytes > Bytes::ZERO)
                .map(sample)
                .collect(),
        }
    }

    /// A target that has gone since `earlier` keeps its figures.
    pub fn with_peaks_of(mut self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        self.free = self.free.min(earlier.free);
        self.swap_used = self.swap_used.max(earlier.swap_used);
        let mut before: HashMap<_, _> =
            earlier.targets.into_iter().map(|it| (it.target.clone(), it)).collect();
        for now in &mut self.targets {
            let Some(then) = before.remove(&now.target) else { continue };
            now.hot = now.hot.max(then.hot);
            now.refaults_per_minute = now.refaults_per_minute.max(then.refaults_per_minute);
        }
        self.targets.extend(before.into_values());
        self
    }
}
