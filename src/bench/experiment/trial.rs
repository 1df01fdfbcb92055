//! What one arm does in one case, with every value known. Each round runs it once.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use overbook_trace::Role;
use regex_lite::Regex;

use super::kernel::KernelRule;
use crate::bench::record::cell_name;
use crate::load::guest::GuestSpec;
use crate::qemu::kernel::KernelSpec;
use crate::qemu::launch::Machine;
use crate::units::Bytes;

pub struct Trial {
    pub case: String,
    pub arm: String,
    /// Whether this command is to run it.
    pub chosen: bool,
    pub kernel: Option<KernelRule>,
    pub time_limit: Duration,
    /// A cgroup limit over all the guests, which stands for the host's size.
    pub host_memory: Option<Bytes>,
    /// The arm whose guests' mean memory, in the same round, is each of these guests' limit.
    pub limit_as: Option<String>,
    pub guests: u32,
    pub work: Work,
    pub controller: Controller,
    pub setup: Option<String>,
    pub teardown: Option<String>,
}

impl Trial {
    pub fn name(&self) -> String {
        cell_name(&self.case, &self.arm)
    }

    pub fn has_limit(&self) -> bool {
        self.host_memory.is_some() || self.limit_as.is_some()
    }

    /// The most that the guests can use, where that is known.
    pub fn demand(&self) -> Option<Bytes> {
        let each = match &self.work {
            Work::Chase(chase) => chase.guest.filled(),
            Work::Script(script) => script.memory?,
            Work::Replay(replays) => return Some(replays.guests.iter().map(|it| it.1.ram()).sum()),
        };
        Some(each.scale(self.guests.into()))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Way {
    Microvm,
    Process,
    Qemu,
}

pub enum Work {
    Chase(Chase),
    Script(Script),
    Replay(Replays),
}

/// MicroVMs that replay traces: one for each role, or as many as may arrive.
pub struct Replays {
    /// Unless they arrive, they stand still until all are ready.
    pub guests: Vec<(Role, GuestSpec)>,
    /// Where the recorded traces are. Without it they are generated.
    pub dir: Option<PathBuf>,
    /// By the traces' clock.
    pub duration: Duration,
    pub speed_up: u32,
    pub arrivals: Option<ReplayArrivals>,
}

/// Replaying guests come one by one, to see how many fit. These times are real ones.
#[derive(Clone, Copy)]
pub struct ReplayArrivals {
    pub every: Duration,
    pub window: Duration,
    /// A guest fits while it waits for less than this share of any window of its trace.
    pub most_waited: f64,
    /// And while no second of its trace takes longer than this.
    pub longest_wait: Duration,
}

/// Pointer-chasing guests, which need no kernel.
pub struct Chase {
    pub guest: GuestSpec,
    pub warm_up: Duration,
    /// How long speed is measured: once, or after each arrival.
    pub duration: Duration,
    /// Whether speed is measured against twins. With arrivals it always is.
    pub twins: bool,
    pub arrivals: Option<Arrivals>,
    /// A guest that stays under this share of its best speed has collapsed, and ends the run.
    pub collapse_share: f64,
    /// Whether the guests begin asleep in swap, and their first pass is timed.
    pub wake: bool,
    /// Whether a busy guest runs beside those that wake.
    pub neighbour: bool,
}

/// Guests come one by one, to see how many fit.
#[derive(Clone, Copy)]
pub struct Arrivals {
    pub every: Duration,
    /// The share of its twin's speed that every guest must keep for them to fit.
    pub keep_speed: f64,
    /// The run ends once a guest is below this share.
    pub stop_below: f64,
}

/// Shell commands, as processes on the host or inside QEMU.
pub struct Script {
    pub prepare: String,
    pub run: String,
    pub check: String,
    pub readings: Vec<Reading>,
    pub speed_pattern: Option<Regex>,
    pub speed_unit: String,
    /// Whether the daemon stands still until `run` begins.
    pub prepare_unmanaged: bool,
    /// Whether `run` is timed against twins, instead of being read for figures.
    pub twins: bool,
    pub fleet: Option<Fleet>,
    pub memory: Option<Bytes>,
    pub qemu: Option<Qemu>,
}

/// Guests come one by one, and each repeats `run`.
#[derive(Clone, Copy)]
pub struct Fleet {
    pub arrive_every: Duration,
    /// The major faults a second that the guests may take, on average, for them to fit.
    pub most_faults: u32,
    /// The run lasts this long, whether they fit or not. Otherwise it ends once they do not.
    pub stay: Option<Duration>,
}

/// How to find a figure in a script's output.
pub struct Reading {
    pub figure: String,
    pub pattern: Option<Regex>,
    pub field: Option<String>,
    /// Whether a run that does not print it still counts.
    pub optional: bool,
    pub combine: Combine,
}

/// How several guests' figures become one.
#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Combine {
    #[default]
    Mean,
    Sum,
    Min,
    Max,
}

pub struct Qemu {
    pub memory: Bytes,
    pub vcpus: u32,
    pub machine: Machine,
    pub kernel: KernelSpec,
    /// The guest's root. Without one it sees the host's files.
    pub disk: Option<PathBuf>,
    pub numa_node: Option<u32>,
    pub append: Option<String>,
    pub balloon: bool,
    pub code_cache: Option<Bytes>,
    pub arguments: Vec<String>,
}

/// What manages the guests, besides the kernel.
pub enum Controller {
    None,
    Overbook {
        /// Those after `overbook run TARGET`.
        arguments: Vec<String>,
        /// The text of its config file.
        config: Option<String>,
    },
    Senpai(Senpai),
}

#[derive(Clone, Copy)]
pub struct Senpai {
    pub every: Duration,
    /// The share of a guest's memory that is reclaimed each time, at no pressure.
    pub step: f64,
    /// The pressure at which reclaim stops.
    pub pressure: f64,
}
