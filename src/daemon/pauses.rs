//! Which targets are to be left alone, and until when. Kept on disk, so that a daemon that is
//! restarted in the middle of a migration does not undo `warm`.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::units::show_duration;

const VERSION: u32 = 1;

/// Ends are in milliseconds since 1970.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    host: Option<u64>,
    /// By the target as it is typed, so that a VM stays paused when it is restarted.
    targets: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct Pauses {
    path: Option<PathBuf>,
    stored: Stored,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

fn time_to(end: u64) -> Duration {
    Duration::from_millis(end.saturating_sub(now()))
}

impl Pauses {
    pub fn load(state_dir: &Path) -> Self {
        let path = state_dir.join("pauses.json");
        let read = || -> Result<Stored> {
            let stored: Stored = match std::fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Stored::default(),
                text => serde_json::from_slice(&text?)?,
            };
            ensure!(stored.version <= VERSION, "a later overbook wrote it");
            Ok(stored)
        };
        let stored = read().unwrap_or_else(|error| {
            tracing::warn!("cannot read {}: {error}\nPause again if need be.", path.display());
            Stored::default()
        });
        Self { path: Some(path), stored }
    }

    pub fn host_left(&self) -> Option<Duration> {
        self.stored.host.map(time_to)
    }

    pub fn left(&self, target: &str) -> Option<Duration> {
        self.stored.targets.get(target).copied().max(self.stored.host).map(time_to)
    }

    /// No targets means the whole host, and no length resumes.
    pub fn set(&mut self, targets: &[String], length: Duration) -> Result<()> {
        if length.is_zero() {
            return self.resume(targets);
        }
        let end = now() + length.as_millis() as u64;
        self.stored.targets.extend(targets.iter().map(|target| (target.clone(), end)));
        if targets.is_empty() {
            self.stored.host = Some(end);
        }
        tracing::info!("{}: paused for {}", list(targets), show_duration(length));
        self.save();
        Ok(())
    }

    fn resume(&mut self, targets: &[String]) -> Result<()> {
        ensure!(
            targets.is_empty() || self.stored.host.is_none(),
            "the whole host is paused\n`overbook resume --all` ends that."
        );
        let chosen = |target: &String| targets.is_empty() || targets.contains(target);
        let mut ended: Vec<String> =
            self.stored.targets.keys().filter(|it| chosen(it)).cloned().collect();
        self.stored.targets.retain(|target, _| !chosen(target));
        ended.extend(self.stored.host.take().map(|_| list(&[])));
        if !ended.is_empty() {
            tracing::info!("{}: resumed", list(&ended));
        }
        self.save();
        Ok(())
    }

    /// Returns whether any pause has run out.
    pub fn expire(&mut self) -> bool {
        let over = |end: &u64| time_to(*end).is_zero();
        let targets = self.stored.targets.iter().filter(|(_, end)| over(end));
        let mut ended: Vec<String> = targets.map(|(target, _)| target.clone()).collect();
        self.stored.targets.retain(|target, _| !ended.contains(target));
        ended.extend(self.stored.host.take_if(|end| over(end)).map(|_| list(&[])));
        if !ended.is_empty() {
            tracing::info!("{}: the pause is over", list(&ended));
            self.save();
        }
        !ended.is_empty()
    }

    /// A pause holds even if it cannot be saved: leaving a VM alone is always safe.
    fn save(&mut self) {
        let Some(path) = &self.path else { return };
        self.stored.version = VERSION;
        let write = || -> Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            file.write_all(&serde_json::to_vec(&self.stored)?)?;
            file.persist(path)?;
            Ok(())
        };
        if let Err(error) = write() {
            let path = path.display();
            tracing::warn!("cannot write {path}: {error}\nA restart would forget this change.");
        }
    }
}

fn list(targets: &[String]) -> String {
    if targets.is_empty() { "every target".into() } else { targets.join(", ") }
}
