//! Carries out the policy on real threads: observe, decide, act, once a tick.

mod control;
mod cpuset;
mod idle;
mod meter;
mod pace;
mod slices;
mod threads;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::control::TargetControl;
use self::idle::{IDLE_AFTER, IdleTargets, LEAST_BUSY};
use self::pace::CHECK_EVERY;
pub use self::slices::DEFAULT_SLICE;
use self::slices::LongSlice;
use self::threads::Group;
use super::policy::{self, Demand, Load, Placement, Policy};
use super::topology::{Fill, Topology};
use crate::linux::cpus::CpuSet;
use crate::linux::journal::Journal;
use crate::linux::root::Root;
use crate::linux::{cpu_layout, schedstat};
use crate::targets::{Kind, Target, TargetId};

/// A surge is acted on after three ticks, which keeps widening within 200 ms.
pub const TICK: Duration = Duration::from_millis(50);
const RETRY_AFTER: Duration = Duration::from_secs(10);
const NAMES_IN_A_LOG_LINE: usize = 3;

/// The NUMA nodes that hold a target's memory, each with its share.
pub type MemoryNodes = Vec<(u32, f64)>;

/// How tightly to pack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Style {
    pub fill: Fill,
    /// How long a packed thread may run before its neighbour; zero leaves that to the kernel.
    pub slice: Duration,
}

/// What a target has been given, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// Those of its packed threads, or else of its pinned ones. Empty while it has no threads.
    pub cpus: CpuSet,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    Policy(policy::Reason),
    Pinned,
    NoThreads,
    Failed(String),
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Policy(reason) => reason.fmt(f),
            Self::Pinned => f.write_str("its threads are pinned or real-time, and stay put"),
            Self::NoThreads => f.write_str("it has no thread to pack"),
            Self::Failed(error) => write!(f, "not packed: {error}"),
        }
    }
}

const WATCHING: Reason = Reason::Policy(policy::Reason::Watching);

struct PackedTarget {
    target: Target,
    /// `None` until they are known.
    memory_nodes: Option<MemoryNodes>,
    /// `None` before its first tick, and for a while after a failure.
    control: Option<TargetControl>,
    /// When it was last taken on, or is to be.
    start: Duration,
    groups: Vec<Group>,
    /// Whether its threads were read in this tick.
    was_read: bool,
    last_busy: Duration,
    /// As of the last sweep.
    idle: bool,
    assignment: Assignment,
}

pub struct Packer {
    policy: Policy,
    fill: Fill,
    slice: Option<LongSlice>,
    /// `None` in a dry run.
    journal: Option<Journal>,
    targets: HashMap<TargetId, PackedTarget>,
    idle: IdleTargets,
    last_tick: Duration,
}

impl Packer {
    /// Without a journal it decides and reports, but changes nothing.
    pub fn new(Style { fill, slice }: Style, journal: Option<Journal>) -> Result<Self> {
        ensure!(
            schedstat::available(),
            "cannot pack: this kernel does not say how long threads wait to run\n\
             Use one built with CONFIG_SCHED_INFO, and boot it without nodelayacct."
        );
        let policy = Policy::new(Topology::read(&Root::host())?, fill);
        let slice = LongSlice::new(slice);
        Ok(Self {
            policy,
            fill,
            slice,
            journal,
            targets: HashMap::new(),
            idle: IdleTargets::default(),
            last_tick: Duration::ZERO,
        })
    }

    /// A target that is no longer listed gets its CPUs back.
    pub fn set_targets(&mut self, targets: &[Target]) {
        let targets: Vec<&Target> =
            targets.iter().filter(|t| !is_inside_another(t, targets)).collect();
        let listed: HashSet<TargetId> = targets.iter().map(|target| target.id()).collect();
        for (_, mut packed) in self.targets.extract_if(|id, _| !listed.contains(id)) {
            packed.release(self.journal.as_ref());
        }
        for target in targets {
            let packed = self.targets.entry(target.id()).or_insert_with(|| PackedTarget {
                target: target.clone(),
                memory_nodes: None,
                control: None,
                start: Duration::ZERO,
                groups: Vec::new(),
                was_read: false,
                last_busy: Duration::ZERO,
                idle: false,
                assignment: Assignment { cpus: CpuSet::default(), reason: WATCHING },
            });
            packed.target.name = target.name.clone();
        }
    }

    /// On a machine with several nodes, a target is not narrowed until this has been called for it.
    pub fn set_memory_nodes(&mut self, id: &TargetId, memory_nodes: MemoryNodes) {
        if let Some(packed) = self.targets.get_mut(id) {
            packed.memory_nodes = Some(memory_nodes);
        }
    }

    pub fn assignments(&self) -> HashMap<TargetId, Assignment> {
        self.targets.iter().map(|(id, packed)| (id.clone(), packed.assignment.clone())).collect()
    }

    /// Call it every [`TICK`]; `now` counts from any fixed moment.
    pub fn tick(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        if !self.follow_hotplug() {
            return;
        }
        let journal = self.journal.as_ref();
        let usable = self.policy.topology().usable();
        let sweep = self.idle.start_sweep(now);
        let mut visited: Vec<&mut PackedTarget> =
            self.targets.values_mut().filter(|packed| sweep.is_some() || !packed.idle).collect();
        let mut samples = 1;
        for packed in &mut visited {
            if let Err(error) = packed.observe(now, elapsed, &usable, journal) {
                packed.fail(now, &error, journal);
            }
            if let Some(since_last) = sweep {
                samples = samples.max(packed.sweep(now, elapsed, since_last));
                packed.loads().filter(|_| packed.idle).for_each(|load| self.idle.add(load));
            }
        }

        let mut loads: Vec<Load<'_>> = visited.iter().flat_map(|packed| packed.loads()).collect();
        loads.extend(self.idle.loads().filter(|_| sweep.is_none()));
        let decisions = (0..samples).map(|_| self.policy.decide(now, &loads));
        let placements = decisions.reduce(|_, latest| latest).unwrap_or_default();
        let mut rest = &placements[..];

        let one_node = self.policy.topology().nodes.len() == 1;
        let mut changes: BTreeMap<(CpuSet, String), Vec<String>> = BTreeMap::new();
        for packed in visited {
            let placements;
            (placements, rest) = rest.split_at(packed.groups.len());
            let known =
                now >= packed.start + CHECK_EVERY && (one_node || packed.memory_nodes.is_some());
            if packed.control.is_none() || !known {
                continue;
            }
            match packed.act(placements, journal, self.slice.as_mut()) {
                Ok(assignment) => {
                    if is_worth_logging(&packed.assignment, &assignment) {
                        let said = (assignment.cpus.clone(), assignment.reason.to_string());
                        changes.entry(said).or_default().push(packed.target.to_string());
                    }
                    packed.assignment = assignment;
                }
                Err(error) => packed.fail(now, &error, journal),
            }
        }
        changes.into_iter().for_each(|((cpus, reason), names)| self.log(&cpus, &reason, names));
    }

    /// When CPUs come or go the kernel rewrites masks, so everything is let go and learnt afresh.
    /// Says whether the topology is up to date.
    fn follow_hotplug(&mut self) -> bool {
        let root = Root::host();
        if cpu_layout::online(&root).is_ok_and(|online| online == self.policy.topology().online) {
            return true;
        }
        self.targets.values_mut().for_each(|packed| packed.release(self.journal.as_ref()));
        let Ok(topology) = Topology::read(&root) else { return false };
        tracing::info!("CPUs {} are online now; packing starts afresh", topology.online);
        self.policy = Policy::new(topology, self.fill);
        true
    }

    fn log(&self, cpus: &CpuSet, reason: &str, mut names: Vec<String>) {
        names.sort();
        let more = names.len().saturating_sub(NAMES_IN_A_LOG_LINE);
        names.truncate(NAMES_IN_A_LOG_LINE);
        names.extend((more > 0).then(|| format!("{more} more")));
        let topology = self.policy.topology();
        tracing::info!(
            "{}: {} CPUs {cpus} ({} of {} big cores): {reason}",
            names.join(", "),
            if self.journal.is_some() { "on" } else { "would be on" },
            topology.big_cores_in(cpus),
            topology.big_cores.len(),
        );
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        self.set_targets(&[]);
    }
}

impl PackedTarget {
    fn observe(
        &mut self,
        now: Duration,
        elapsed: Duration,
        usable: &CpuSet,
        journal: Option<&Journal>,
    ) -> Result<()> {
        if self.control.is_none() && now >= self.start {
            (self.control, self.start) = (Some(TargetControl::new(&self.target)), now);
            self.last_busy = now;
        }
        if let Some(control) = &mut self.control {
            let groups = control.observe(now, elapsed, usable, journal)?;
            self.was_read = groups.is_some();
            match groups {
                Some(groups) => self.groups = groups,
                None => self.groups.iter_mut().for_each(|group| group.demand = Demand::default()),
            }
            if self.groups.iter().any(|group| group.demand.running >= LEAST_BUSY) {
                self.last_busy = now;
            }
        }
        Ok(())
    }

    /// Settles whether it is idle. Says how many samples its demand is worth.
    fn sweep(&mut self, now: Duration, elapsed: Duration, since_last: Duration) -> u32 {
        let Some(control) = &self.control else { return 1 };
        // A cgroup's threads can be too short-lived for a sweep to find.
        let idle = now >= self.last_busy + IDLE_AFTER && self.target.process().is_some();
        match (std::mem::replace(&mut self.idle, idle), idle) {
            (true, false) => return idle::samples_in(control.longest_runnable()),
            (true, true) => {
                let share = elapsed.div_duration_f64(since_last);
                self.groups.iter_mut().for_each(|group| group.demand = group.demand.scale(share));
            }
            (false, _) => {}
        }
        1
    }

    fn loads(&self) -> impl Iterator<Item = Load<'_>> {
        self.groups.iter().map(|group| Load {
            allowed: &group.allowed,
            nodes: self.memory_nodes.as_deref().filter(|_| !group.pinned).unwrap_or_default(),
            demand: group.demand,
        })
    }

    fn act(
        &mut self,
        placements: &[Placement],
        journal: Option<&Journal>,
        slice: Option<&mut LongSlice>,
    ) -> Result<Assignment> {
        if let ([only], Reason::Policy(_)) = (placements, &self.assignment.reason)
            && !self.was_read
            && only.cpus == self.assignment.cpus
        {
            return Ok(Assignment { cpus: only.cpus.clone(), reason: Reason::Policy(only.reason) });
        }
        let mut cpus = CpuSet::default();
        let mut reason = if self.groups.is_empty() { Reason::NoThreads } else { Reason::Pinned };
        for (group, placement) in self.groups.iter().zip(placements).filter(|it| !it.0.pinned) {
            if let Some((control, journal)) = self.control.as_mut().zip(journal) {
                control.place(journal, &group.allowed, &placement.cpus)?;
            }
            cpus |= &placement.cpus;
            reason = Reason::Policy(placement.reason);
        }
        if let (Some(control), Some(journal), Some(slice)) = (&mut self.control, journal, slice) {
            control.set_slices(journal, slice)?;
        }
        if reason == Reason::Pinned {
            cpus = self.groups.iter().map(|group| &group.allowed).collect();
        }
        Ok(Assignment { cpus, reason })
    }

    /// A target that cannot be followed is never left narrow: nothing would widen it.
    fn fail(&mut self, now: Duration, error: &anyhow::Error, journal: Option<&Journal>) {
        let reason = Reason::Failed(format!("{error:#}").lines().take(1).collect());
        if !matches!(self.assignment.reason, Reason::Failed(_)) && !self.target.is_gone() {
            tracing::warn!("cannot pack {}, so it keeps all its CPUs: {error:#}", self.target);
        }
        self.release(journal);
        self.assignment.reason = reason;
        self.start = now + RETRY_AFTER;
    }

    fn release(&mut self, journal: Option<&Journal>) {
        if let Some(control) = self.control.take() {
            control.release(journal);
        }
        self.groups.clear();
        self.idle = false;
        self.assignment = Assignment { cpus: CpuSet::default(), reason: WATCHING };
    }
}

fn is_worth_logging(before: &Assignment, now: &Assignment) -> bool {
    let says_nothing = now.reason == WATCHING || now.reason == Reason::NoThreads;
    !says_nothing && (before.cpus != now.cpus || before.reason == WATCHING)
}

/// A cgroup is packed with all below it. Two targets in one tree would each record the other's
/// narrow set as the one to put back.
fn is_inside_another(target: &Target, all: &[Target]) -> bool {
    let path = |target: &Target| match &target.kind {
        Kind::Cgroup(cgroup) => Some(cgroup.path()),
        _ => None,
    };
    path(target).is_some_and(|own| {
        all.iter().filter_map(path).any(|other| own != other && own.starts_with(other))
    })
}
