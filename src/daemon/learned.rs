//! What the daemon has learned, kept on disk for the next one. Losing it costs only that.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::clock::since_epoch;
use super::managed::ManagedTarget;
use super::pauses::by_process;
use super::stored;
use crate::linux::maps::{Addresses, span};
use crate::linux::root::Root;
use crate::memory::policy::{Allocator, Learned};
use crate::units::Bytes;

const VERSION: u32 = 1;
/// No back-off or idle age is believed to last longer, whatever has happened to the clock.
const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);

/// Times are since 1970.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Stored {
    boot: String,
    /// Each with the time until which it counts against the daily cap.
    swap_writes: Vec<(Duration, Bytes)>,
    /// By name, since a VM keeps its habits when it is restarted.
    targets: BTreeMap<String, Learned>,
    /// By process.
    huge_pages: BTreeMap<String, Vec<Addresses>>,
}

#[derive(Default)]
pub struct LearnedFile {
    path: Option<PathBuf>,
    /// When the engine's clock was at zero.
    epoch: Duration,
    /// As it is on disk.
    stored: Stored,
    has_failed: bool,
}

impl LearnedFile {
    /// Call it as the engine's clock starts.
    pub fn load(state_dir: &Path) -> Self {
        let path = state_dir.join("learned.json");
        let mut stored: Stored = stored::read(&path, VERSION).unwrap_or_else(|error| {
            tracing::warn!(
                "{} is unreadable ({error}), so what it held is learned afresh",
                path.display()
            );
            Stored::default()
        });
        if std::mem::replace(&mut stored.boot, Root::host().boot_id()) != stored.boot {
            stored.huge_pages.clear();
        }
        let epoch = since_epoch();
        Self { path: Some(path), epoch, stored, has_failed: false }
    }

    fn on_engine_clock(&self, now: Duration, time: Duration) -> Duration {
        time.saturating_sub(self.epoch).min(now + LONGEST)
    }

    pub fn allocator(&self) -> Allocator {
        let writes = self.stored.swap_writes.iter();
        Allocator::resume(
            writes
                .map(|(until, bytes)| (self.on_engine_clock(Duration::ZERO, *until), *bytes))
                .collect(),
        )
    }

    pub fn restore(&self, now: Duration, managed: &mut ManagedTarget) {
        /// More than any host has, so the file is damaged.
        const LARGEST: Bytes = Bytes::gib(16 << 10);
        if let Some(learned) = self.stored.targets.get(&managed.target.to_string()) {
            managed.lifecycle.remember(learned.retimed(|time| self.on_engine_clock(now, time)));
        }
        let runs = by_process(&managed.target).and_then(|key| self.stored.huge_pages.get(&key));
        let is_sound = |runs: &&Vec<Addresses>| runs.iter().map(span).sum::<Bytes>() <= LARGEST;
        managed.huge_pages = runs.filter(is_sound).cloned().unwrap_or_default();
    }

    /// Writes only if something has changed.
    pub fn save<'a>(
        &mut self,
        now: Duration,
        allocator: &Allocator,
        targets: impl Iterator<Item = &'a ManagedTarget>,
    ) {
        let (Some(path), epoch) = (&self.path, self.epoch) else { return };
        // In whole MiB, so that a sample is no cause to write.
        let writes =
            allocator.written().map(|(until, bytes)| (epoch + until, Bytes::mib(bytes.0 >> 20)));
        let mut stored = Stored {
            swap_writes: writes.filter(|(_, bytes)| *bytes > Bytes::ZERO).collect(),
            huge_pages: BTreeMap::new(),
            ..self.stored.clone()
        };
        // A VM that is not running may be back.
        stored.targets.retain(|name, it| name.starts_with("vm:") && it.lasts_until() > epoch + now);
        for managed @ ManagedTarget { target, huge_pages, .. } in targets {
            let learned = managed.lifecycle.learned();
            stored.targets.remove(&target.to_string());
            let learned =
                (!learned.is_empty()).then(|| learned.retimed(|time| epoch.saturating_add(time)));
            stored.targets.extend(learned.map(|it| (target.to_string(), it)));
            let process = by_process(target).filter(|_| !huge_pages.is_empty());
            stored.huge_pages.extend(process.map(|key| (key, huge_pages.clone())));
        }
        if stored != self.stored || self.has_failed {
            let failure = stored::write(path, VERSION, &stored).err();
            if let Some(error) = failure.as_ref().filter(|_| !self.has_failed) {
                tracing::warn!("{error:#}\nA restart would forget back-offs and idle ages.");
            }
            (self.stored, self.has_failed) = (stored, failure.is_some());
        }
    }
}
