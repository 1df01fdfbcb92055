//! The changes that `overbook` makes to a host, and how each is put back.

use std::fmt;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::process::Process;
use super::slice::Slice;
use super::{cgroup, cpuset_record, family, root, swap_file};
use crate::vmm::pulse::Pulse;

/// Part of the journal's format: variants and fields may be added, never changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Change {
    /// A cgroup made for guests of our own.
    Cgroup {
        dir: PathBuf,
    },
    /// A controller turned on for a v2 cgroup's children.
    Controller {
        dir: PathBuf,
        controller: String,
    },
    SwapFile {
        path: PathBuf,
    },
    /// A directory of temporary files.
    Directory {
        path: PathBuf,
    },
    Affinity(family::Narrowed),
    Cpuset(cpuset_record::Narrowed),
    Slice(Slice),
    Balloon(Pulse),
}

impl Change {
    /// Whether a reboot leaves something to undo. Pids and cgroups mean nothing after one.
    pub fn survives_reboot(&self) -> bool {
        matches!(self, Self::SwapFile { .. } | Self::Directory { .. })
    }

    /// Also succeeds if the change was never made, or is already undone.
    pub fn undo(&self) -> io::Result<()> {
        let undone = match self {
            Self::Cgroup { dir } => remove_cgroup(dir),
            Self::Controller { dir, controller } => disable_controller(dir, controller),
            Self::SwapFile { path } => swap_file::remove(path),
            Self::Directory { path } => fs::remove_dir_all(path),
            Self::Affinity(narrowed) => narrowed.undo(),
            Self::Cpuset(narrowed) => narrowed.undo(),
            Self::Slice(slice) => slice.undo(),
            Self::Balloon(pulse) => {
                pulse.undo().map_err(|error| io::Error::other(format!("{error:#}")))
            }
        };
        match undone {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            undone => undone,
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cgroup { dir } => write!(f, "cgroup {}", dir.display()),
            Self::Controller { dir, controller } => {
                write!(f, "{controller} controller in {}", dir.display())
            }
            Self::SwapFile { path } => write!(f, "swap file {}", path.display()),
            Self::Directory { path } => write!(f, "directory {}", path.display()),
            Self::Affinity(narrowed) => write!(f, "CPU affinity of {}", narrowed.family),
            Self::Cpuset(narrowed) => write!(f, "cpuset of {}", narrowed.dir.display()),
            Self::Slice(_) => f.write_str("scheduler slice of the packed threads"),
            Self::Balloon(pulse) => {
                write!(f, "balloon of pid {} (its size is {})", pulse.pid, pulse.size)
            }
        }
    }
}

/// Ends whatever still runs in a cgroup of ours, and removes it with its children.
fn remove_cgroup(dir: &Path) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        // Listed again once held, in case a pid was reused in between.
        let held = cgroup::pids_below(dir).into_iter().filter_map(|pid| Process::open(pid).ok());
        let held: Vec<Process> = held.collect();
        let inside = cgroup::pids_below(dir);
        for process in held.iter().filter(|process| inside.contains(&process.pid())) {
            let _ = process.kill();
        }
        match cgroup::subtree(dir).iter().rev().try_for_each(fs::remove_dir) {
            Err(error) if dir.exists() && Instant::now() < deadline => match error.kind() {
                io::ErrorKind::ResourceBusy | io::ErrorKind::NotFound => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                _ => return Err(error),
            },
            removed => return removed,
        }
    }
}

fn disable_controller(dir: &Path, controller: &str) -> io::Result<()> {
    match root::write_once(&dir.join("cgroup.subtree_control"), &format!("-{controller}")) {
        // Someone else has come to rely on it.
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(()),
        written => written,
    }
}
