//! The journal's record of narrowing a cgroup's `cpuset.cpus`, and putting it back.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::cpus::CpuSet;
use super::cpuset::{ceiling, configured, cpus_of, is_v1, write};
use super::family::cgroup_threads;
use super::process::Pid;
use super::{affinity, cgroup};

/// A cgroup that was given fewer CPUs. Part of the journal's format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Narrowed {
    pub dir: PathBuf,
    pub original: CpuSet,
    /// Any other value was written by someone else, and is left alone.
    pub masks: BTreeSet<CpuSet>,
}

impl Narrowed {
    pub fn undo(&self) -> io::Result<()> {
        let pins = pinned_threads(&self.dir);
        let dirs =
            if is_v1(&self.dir) { cgroup::subtree(&self.dir) } else { vec![self.dir.clone()] };
        for dir in dirs {
            match self.put_back(&dir) {
                Err(_) if !dir.exists() => {}
                put_back => put_back?,
            }
        }
        // Before 6.2, a write to `cpuset.cpus` wipes the masks of the threads inside.
        for (tid, pin) in pins {
            if affinity::get(tid).ok() == cpus_of(tid) {
                let _ = affinity::set(tid, &pin);
            }
        }
        Ok(())
    }

    fn put_back(&self, dir: &Path) -> io::Result<()> {
        let (current, ceiling) = (configured(dir)?, ceiling(dir)?);
        // v1 strikes a CPU from every cpuset when it goes offline, and refuses it from then on.
        let kept = |cpus: &CpuSet| if is_v1(dir) { cpus & &ceiling } else { cpus.clone() };
        let ours = self.masks.iter().any(|given| current == kept(given));
        if ours { write(dir, &kept(&self.original)) } else { Ok(()) }
    }
}

fn pinned_threads(dir: &Path) -> Vec<(Pid, CpuSet)> {
    let pin = |tid| {
        let mask = affinity::get(tid).ok()?;
        (mask != cpus_of(tid)?).then_some((tid, mask))
    };
    cgroup_threads(dir).into_iter().filter_map(pin).collect()
}
