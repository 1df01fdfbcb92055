//! Downloads kept between runs, shared by any number of concurrent labs.
//!
//! An entry is a directory that appears whole, by one rename, and never changes. So readers take
//! no lock, and a read-only cache works. Writers take turns.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::arch::Arch;

/// The version of the layout below the cache directory.
const LAYOUT: &str = "lab-v1";

#[derive(Clone, Debug)]
pub struct Cache(PathBuf);

impl Cache {
    /// `$OVERBOOK_CACHE`, or else the user's cache directory.
    pub fn of_user() -> Result<Self> {
        let from = |name, below| {
            let dir = env::var_os(name).filter(|dir| !dir.is_empty())?;
            Some(Path::new(&dir).join(below))
        };
        let dir = from("OVERBOOK_CACHE", "")
            .or_else(|| from("XDG_CACHE_HOME", "overbook"))
            .or_else(|| Some(env::home_dir()?.join(".cache/overbook")))
            .context("there is no directory to keep kernels in\nSet OVERBOOK_CACHE to one.")?;
        Self::at(&dir)
    }

    pub fn at(dir: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(dir)?.join(LAYOUT)))
    }

    pub(super) fn dir(&self, arch: Arch) -> PathBuf {
        self.0.join(arch.to_string())
    }

    /// Waits for other writers.
    pub(super) fn writer(&self, arch: Arch) -> Result<Writer> {
        let dir = self.dir(arch);
        let lock = || {
            fs::create_dir_all(&dir)?;
            let lock = File::create(dir.join("lock"))?;
            lock.lock().map(|()| lock)
        };
        let _lock = lock().map_err(|error| {
            let dir = dir.display();
            anyhow::anyhow!(
                "cannot write to {dir}: {error}\nSet OVERBOOK_CACHE to another directory."
            )
        })?;
        Ok(Writer { dir, _lock })
    }
}

pub(super) struct Writer {
    pub dir: PathBuf,
    _lock: File,
}

impl Writer {
    /// Makes the entry `name` from what `fill` puts in an empty directory.
    pub fn publish(&self, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let entry = self.dir.join(name);
        if entry.exists() {
            return Ok(entry);
        }
        // One fixed name, so that what a killed writer left is cleared by the next.
        let partial = self.dir.join("partial");
        let _ = fs::remove_dir_all(&partial);
        fs::create_dir(&partial)?;
        fill(&partial).inspect_err(|_| drop(fs::remove_dir_all(&partial)))?;
        fs::rename(&partial, &entry)?;
        Ok(entry)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn concurrent_writers_fill_an_entry_once() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path()).unwrap();
        let fills = AtomicU32::new(0);
        let fill = |dir: &Path| {
            fills.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(20));
            Ok(fs::write(dir.join("file"), "whole")?)
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let entry = cache.writer(Arch::Amd64).unwrap().publish("entry", fill).unwrap();
                    assert_eq!(fs::read_to_string(entry.join("file")).unwrap(), "whole");
                });
            }
        });
        assert_eq!(fills.into_inner(), 1);
    }

    #[test]
    fn a_failed_download_leaves_no_entry() {
        let dir = tempfile::tempdir().unwrap();
        let writer = Cache::at(dir.path()).unwrap().writer(Arch::Amd64).unwrap();
        let half = |dir: &Path| {
            fs::write(dir.join("file"), "half")?;
            anyhow::bail!("connection lost")
        };
        assert!(writer.publish("entry", half).is_err());
        assert!(!writer.dir.join("entry").exists() && !writer.dir.join("partial").exists());
    }
}
