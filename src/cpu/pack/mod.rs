//! Carries out the policy on real threads: observe, decide, act, once a tick.

mod cpuset;
mod meter;
mod tenant;
mod threads;
mod turns;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::tenant::{CHECK_EVERY, Tenant};
use self::threads::Group;
pub use self::turns::DEFAULT_SLICE;
use self::turns::LongSlice;
use super::policy::{self, Load, Placement, Policy};
use super::topology::{Fill, Topology};
use crate::linux::cpus::CpuSet;
use crate::linux::journal::Journal;
use crate::linux::root::Root;
use crate::linux::{cpu_layout, schedstat};
use crate::target::{Kind, Target, TargetId};

/// A surge is acted on after three ticks, which keeps widening within 200 ms.
pub const TICK: Duration = Duration::from_millis(50);
const RETRY_AFTER: Duration = Duration::from_secs(10);
const NAMES_IN_A_LOG_LINE: usize = 3;

/// The NUMA nodes that hold a target's memory, each with its share.
pub type Homes = Vec<(u32, f64)>;

/// How tightly to pack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Style {
    pub fill: Fill,
    /// How long a packed thread may run before its neighbour; zero leaves that to the kernel.
    pub slice: Duration,
}

/// What a target has been given, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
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

struct Seat {
    target: Target,
    /// `None` until they are known.
    homes: Option<Homes>,
    /// `None` before its first tick, and for a while after a failure.
    tenant: Option<Tenant>,
    /// When it was last taken on, or is to be.
    start: Duration,
    groups: Vec<Group>,
    verdict: Verdict,
}

pub struct Packer {
    policy: Policy,
    fill: Fill,
    slice: Option<LongSlice>,
    /// `None` in a dry run.
    journal: Option<Journal>,
    seats: HashMap<TargetId, Seat>,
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
        Ok(Self { policy, fill, slice, journal, seats: HashMap::new(), last_tick: Duration::ZERO })
    }

    /// A target that is no longer listed gets its CPUs back.
    pub fn set_targets(&mut self, targets: &[Target]) {
        let targets: Vec<&Target> =
            targets.iter().filter(|t| !is_inside_another(t, targets)).collect();
        let listed: HashSet<TargetId> = targets.iter().map(|target| target.id()).collect();
        for (_, mut seat) in self.seats.extract_if(|id, _| !listed.contains(id)) {
            seat.vacate(self.journal.as_ref());
        }
        for target in targets {
            let seat = self.seats.entry(target.id()).or_insert_with(|| Seat {
                target: target.clone(),
                homes: None,
                tenant: None,
                start: Duration::ZERO,
                groups: Vec::new(),
                verdict: Verdict { cpus: CpuSet::default(), reason: WATCHING },
            });
            seat.target.name = target.name.clone();
        }
    }

    /// On a machine with several nodes, a target is not narrowed until this has been called for it.
    pub fn set_homes(&mut self, id: &TargetId, homes: Homes) {
        if let Some(seat) = self.seats.get_mut(id) {
            seat.homes = Some(homes);
        }
    }

    pub fn verdicts(&self) -> HashMap<TargetId, Verdict> {
        self.seats.iter().map(|(id, seat)| (id.clone(), seat.verdict.clone())).collect()
    }

    /// Call it every [`TICK`]; `now` counts from any fixed moment.
    pub fn tick(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        if !self.follow_hotplug() {
            return;
        }
        let journal = self.journal.as_ref();
        let usable = self.policy.topology().usable();
        for seat in self.seats.values_mut() {
            if let Err(error) = seat.observe(now, elapsed, &usable, journal) {
                seat.fail(now, &error, journal);
            }
        }

        let loads: Vec<Load<'_>> = self.seats.values().flat_map(Seat::loads).collect();
        let mut placements = self.policy.decide(now, &loads).into_iter();

        let one_node = self.policy.topology().nodes.len() == 1;
        let mut news: BTreeMap<(CpuSet, String), Vec<String>> = BTreeMap::new();
        for seat in self.seats.values_mut() {
            let placements: Vec<Placement> = placements.by_ref().take(seat.groups.len()).collect();
            let known = now >= seat.start + CHECK_EVERY && (one_node || seat.homes.is_some());
            if seat.tenant.is_none() || !known {
                continue;
            }
            match seat.act(&placements, journal, self.slice.as_mut()) {
                Ok(verdict) => {
                    if is_news(&seat.verdict, &verdict) {
                        let said = (verdict.cpus.clone(), verdict.reason.to_string());
                        news.entry(said).or_default().push(seat.target.to_string());
                    }
                    seat.verdict = verdict;
                }
                Err(error) => seat.fail(now, &error, journal),
            }
        }
        news.into_iter().for_each(|((cpus, reason), names)| self.log(&cpus, &reason, names));
    }

    /// When CPUs come or go the kernel rewrites masks, so everything is let go and learnt afresh.
    /// Says whether the topology is up to date.
    fn follow_hotplug(&mut self) -> bool {
        let root = Root::host();
        if cpu_layout::online(&root).is_ok_and(|online| online == self.policy.topology().online) {
            return true;
        }
        self.seats.values_mut().for_each(|seat| seat.vacate(self.journal.as_ref()));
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

impl Seat {
    fn observe(
        &mut self,
        now: Duration,
        elapsed: Duration,
        usable: &CpuSet,
        journal: Option<&Journal>,
    ) -> Result<()> {
        if self.tenant.is_none() && now >= self.start {
            (self.tenant, self.start) = (Some(Tenant::new(&self.target)), now);
        }
        if let Some(tenant) = &mut self.tenant {
            self.groups = tenant.observe(now, elapsed, usable, journal)?;
        }
        Ok(())
    }

    fn loads(&self) -> impl Iterator<Item = Load<'_>> {
        self.groups.iter().map(|group| Load {
            allowed: &group.allowed,
            nodes: self.homes.as_deref().filter(|_| !group.pinned).unwrap_or_default(),
            demand: group.demand,
        })
    }

    fn act(
        &mut self,
        placements: &[Placement],
        journal: Option<&Journal>,
        slice: Option<&mut LongSlice>,
    ) -> Result<Verdict> {
        let mut cpus = CpuSet::default();
        let mut reason = if self.groups.is_empty() { Reason::NoThreads } else { Reason::Pinned };
        for (group, placement) in self.groups.iter().zip(placements).filter(|it| !it.0.pinned) {
            if let Some((tenant, journal)) = self.tenant.as_mut().zip(journal) {
                tenant.place(journal, &group.allowed, &placement.cpus)?;
            }
            cpus |= &placement.cpus;
            reason = Reason::Policy(placement.reason);
        }
        if let (Some(tenant), Some(journal), Some(slice)) = (&mut self.tenant, journal, slice) {
            tenant.set_turns(journal, slice)?;
        }
        if reason == Reason::Pinned {
            cpus = self.groups.iter().map(|group| &group.allowed).collect();
        }
        Ok(Verdict { cpus, reason })
    }

    /// A target that cannot be followed is never left narrow: nothing would widen it.
    fn fail(&mut self, now: Duration, error: &anyhow::Error, journal: Option<&Journal>) {
        let reason = Reason::Failed(format!("{error:#}").lines().take(1).collect());
        let exiting = self.target.process().is_some_and(|process| process.is_gone());
        if !matches!(self.verdict.reason, Reason::Failed(_))
            && !exiting
            && !self.target.has_exited()
        {
            tracing::warn!("cannot pack {}, so it keeps all its CPUs: {error:#}", self.target);
        }
        self.vacate(journal);
        self.verdict.reason = reason;
        self.start = now + RETRY_AFTER;
    }

    fn vacate(&mut self, journal: Option<&Journal>) {
        if let Some(tenant) = self.tenant.take() {
            tenant.release(journal);
        }
        self.groups.clear();
        self.verdict = Verdict { cpus: CpuSet::default(), reason: WATCHING };
    }
}

fn is_news(before: &Verdict, now: &Verdict) -> bool {
    let says_nothing = now.reason == WATCHING || now.reason == Reason::NoThreads;
    !says_nothing && (before.cpus != now.cpus || before.reason == WATCHING)
}

/// A cgroup is packed with all below it. Two holds on one tree would each record the other's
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
