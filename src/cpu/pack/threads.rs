//! A target's threads: who set each one's mask, and narrowing those that nobody did.
//!
//! The kernel does not say who set a mask. A mask is ours if we gave it, or if it is one of ours
//! on a thread that was born while we held it. Any other narrow mask is someone else's.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};

use super::meter::Meter;
use crate::cpu::policy::Demand;
use crate::linux::affinity::{self, has_exited, stems_from};
use crate::linux::cpus::CpuSet;
use crate::linux::cpuset;
use crate::linux::family::{Family, Narrowed, Threads, ticks_since_boot};
use crate::linux::journal::{Entry, Journal};
use crate::linux::process::{Pid, Stat};
use crate::linux::undo::Change;

#[derive(Clone, Debug, PartialEq)]
enum MaskOwner {
    Nobody,
    Packer(CpuSet),
    /// Pinned by someone else, or real-time, which could starve whatever shared its core.
    Admin,
}

struct Thread {
    started: u64,
    owner: MaskOwner,
    /// Its mask when last read or set.
    mask: CpuSet,
    /// The mask that it would have if nobody had pinned it.
    unpinned: CpuSet,
    /// Only the threads to be packed have one. The others are watched in case they inherit a mask.
    meter: Option<Meter>,
}

/// Threads that may use the same CPUs.
#[derive(Clone, Debug)]
pub struct Group {
    pub allowed: CpuSet,
    /// Pinned threads take up room, but stay where they are.
    pub pinned: bool,
    pub demand: Demand,
}

pub struct ThreadSet {
    family: Family,
    threads: BTreeMap<Pid, Thread>,
    /// Every thread that started before this tick has been seen.
    refreshed: u64,
    record: Option<(Narrowed, Entry)>,
    /// Whether a mask has been set since the last full check.
    unsettled: bool,
    uncounted_waits: bool,
}

impl ThreadSet {
    pub fn new(family: Family) -> Self {
        Self {
            family,
            threads: BTreeMap::new(),
            refreshed: 0,
            record: None,
            unsettled: false,
            uncounted_waits: false,
        }
    }

    /// Takes in the threads that are new, and lets go of those that have left.
    /// Says whether there were new ones.
    pub fn refresh(&mut self) -> Result<bool> {
        let now = ticks_since_boot();
        // Only a thread with our mask can hand it down. A leader adopts its siblings' orphans.
        let leader = |tid| matches!(self.family, Family::Process { pid, .. } if pid == tid);
        let is_ours =
            |tid| self.threads.get(&tid).is_none_or(|t| matches!(t.owner, MaskOwner::Packer(_)));
        let may_have_forked =
            |tid| self.record.is_some() && (self.unsettled || leader(tid) || is_ours(tid));
        let Threads { own, descendants } = self.family.threads(may_have_forked);

        let present: BTreeSet<Pid> = own.iter().chain(&descendants).copied().collect();
        self.threads.retain(|&tid, thread| {
            let alive = || thread.meter.as_ref().is_some_and(Meter::is_alive);
            if !present.contains(&tid) && alive() {
                let _ = thread.give(tid, None);
            }
            present.contains(&tid)
        });
        let mut any_new = false;
        for tid in present {
            if !self.threads.contains_key(&tid)
                && let Some(thread) = unless_exited(tid, self.inspect(tid))?
            {
                self.threads.insert(tid, thread);
                any_new = true;
            }
        }
        // A thread gets its start time a little before it can be listed.
        self.refreshed = now.saturating_sub(1);
        Ok(any_new)
    }

    fn inspect(&self, tid: Pid) -> io::Result<Thread> {
        let Stat { started, kernel_thread, .. } = Stat::of_thread(tid)?;
        let (mask, unpinned) = (affinity::get(tid)?, affinity::unpinned(tid)?);
        let record = self.record.as_ref().filter(|(record, _)| record.covers(tid, started));
        let mut masks = record.into_iter().flat_map(|(record, _)| &record.masks);
        let owner = match masks.find(|given| stems_from(&mask, given, &unpinned)) {
            Some(given) => MaskOwner::Packer(given.clone()),
            None if mask == unpinned && !kernel_thread && !must_stay(tid) => MaskOwner::Nobody,
            None => MaskOwner::Admin,
        };
        Ok(Thread { started, owner, mask, unpinned, meter: None })
    }

    /// Makes the threads that are `wanted` ones to pack, and frees any other that inherited a mask.
    pub fn select(&mut self, wanted: impl Fn(Pid) -> bool) -> Result<()> {
        for (&tid, thread) in self.threads.iter_mut().filter(|(_, thread)| thread.meter.is_none()) {
            if wanted(tid) {
                let start = |stat: Stat| Meter::start(tid, stat.state == 'R');
                thread.meter = unless_exited(tid, Stat::of_thread(tid).and_then(start))?;
            } else {
                unless_exited(tid, thread.give(tid, None))?;
            }
        }
        Ok(())
    }

    /// Looks for masks that someone else has changed, and trims the record to what is still so.
    /// Only a `full` check finds a change of cpuset that left the mask as it was.
    pub fn check(&mut self, journal: Option<&Journal>, full: bool) -> Result<()> {
        for (&tid, thread) in &mut self.threads {
            unless_exited(tid, thread.check(tid, full))?;
        }
        let unsettled = std::mem::take(&mut self.unsettled);
        let Some((journal, (record, _))) = journal.zip(self.record.as_ref()) else { return Ok(()) };
        // A thread that was being born during a change may yet turn up with the mask from before.
        let masks =
            if unsettled { record.masks.clone() } else { self.masks_given().cloned().collect() };
        self.update_journal(journal, masks, |_| false)
    }

    pub fn has_pinned_threads(&self) -> bool {
        self.threads.values().any(|thread| thread.owner == MaskOwner::Admin)
    }

    pub fn has_narrowed_none(&self) -> bool {
        self.record.is_none()
    }

    /// Each thread, and whether it is held narrow: by its own mask, or by a `narrow_cpuset`.
    pub fn packed(&self, narrow_cpuset: bool) -> impl Iterator<Item = (Pid, bool)> + Clone {
        self.threads.iter().map(move |(&tid, thread)| {
            let narrow = narrow_cpuset || matches!(thread.owner, MaskOwner::Packer(_));
            (tid, narrow && thread.meter.is_some())
        })
    }

    pub fn has_uncounted_waits(&self) -> bool {
        self.uncounted_waits
    }

    /// The longest that any thread ran or waited between its last two readings.
    pub fn longest_runnable(&self) -> Duration {
        let meters = self.threads.values().filter_map(|thread| thread.meter.as_ref());
        meters.map(|meter| meter.runnable).max().unwrap_or_default()
    }

    pub fn measure(&mut self, elapsed: Duration, late: bool) -> Vec<Group> {
        self.uncounted_waits = false;
        let mut groups: Vec<Group> = Vec::new();
        self.threads.retain(|_, thread| {
            let Some(meter) = &mut thread.meter else { return true };
            let Some(demand) = meter.read(elapsed, late) else { return false };
            self.uncounted_waits |= meter.is_behind();
            let pinned = thread.owner == MaskOwner::Admin;
            let allowed = if pinned { &thread.mask } else { &thread.unpinned };
            match groups
                .iter_mut()
                .find(|group| group.pinned == pinned && group.allowed == *allowed)
            {
                Some(group) => group.demand += demand,
                None => groups.push(Group { allowed: allowed.clone(), pinned, demand }),
            }
            true
        });
        groups
    }

    /// Gives `cpus` to the threads of the group that may use `allowed`.
    pub fn place(&mut self, journal: &Journal, allowed: &CpuSet, cpus: &CpuSet) -> Result<()> {
        let narrow = (cpus != allowed).then_some(cpus);
        let moves = |thread: &Thread| {
            let differs = match &thread.owner {
                MaskOwner::Nobody => narrow.is_some(),
                MaskOwner::Packer(given) => narrow != Some(given),
                MaskOwner::Admin => false,
            };
            differs && thread.meter.is_some() && thread.unpinned == *allowed
        };
        if !self.threads.values().any(moves) {
            return Ok(());
        }
        if narrow.is_some() {
            let mut masks = self.record.as_ref().map(|(r, _)| r.masks.clone()).unwrap_or_default();
            masks.insert(cpus.clone());
            self.update_journal(journal, masks, moves)?;
        }
        self.unsettled = true;
        for (&tid, thread) in self.threads.iter_mut().filter(|(_, thread)| moves(thread)) {
            unless_exited(tid, thread.give(tid, narrow))?;
        }
        Ok(())
    }

    fn masks_given(&self) -> impl Iterator<Item = &CpuSet> {
        self.threads.values().filter_map(|thread| match &thread.owner {
            MaskOwner::Packer(given) => Some(given),
            _ => None,
        })
    }

    /// Makes the journal cover every thread that is ours or is `about_to_move`, and no thread that
    /// is someone else's.
    fn update_journal(
        &mut self,
        journal: &Journal,
        masks: BTreeSet<CpuSet>,
        about_to_move: impl Fn(&Thread) -> bool,
    ) -> Result<()> {
        let ours =
            |thread: &Thread| matches!(thread.owner, MaskOwner::Packer(_)) || about_to_move(thread);
        let still_true = |record: &Narrowed| {
            self.threads.iter().all(|(&tid, thread)| match record.covers(tid, thread.started) {
                true => thread.owner != MaskOwner::Admin,
                false => !ours(thread),
            })
        };
        if self.record.as_ref().is_some_and(|(r, _)| r.masks == masks && still_true(r)) {
            return Ok(());
        }
        let those = |wanted: &dyn Fn(&Thread) -> bool| {
            let threads = self.threads.iter().filter(|(_, thread)| wanted(thread));
            threads.map(|(&tid, thread)| (tid, thread.started)).collect()
        };
        let record = Narrowed {
            family: self.family.clone(),
            threads: those(&ours),
            since: self.refreshed,
            others: those(&|it| it.owner == MaskOwner::Admin && it.started >= self.refreshed),
            masks,
        };
        let entry =
            (!record.masks.is_empty()).then(|| journal.record(Change::Affinity(record.clone())));
        let replaced =
            std::mem::replace(&mut self.record, entry.transpose()?.map(|entry| (record, entry)));
        if let Some((_, entry)) = replaced {
            entry.forget();
        }
        Ok(())
    }
}

impl Thread {
    /// Brings `owner` up to date with what others have done.
    fn check(&mut self, tid: Pid, full: bool) -> io::Result<()> {
        let mask = affinity::get(tid)?;
        let settled = !full || self.owner == MaskOwner::Nobody;
        if settled && mask == self.mask && !affinity::is_real_time(tid) {
            return Ok(());
        }
        self.unpinned = affinity::unpinned(tid)?;
        self.mask = mask;
        let must_stay = must_stay(tid);
        match &self.owner {
            MaskOwner::Packer(given) if stems_from(&self.mask, given, &self.unpinned) => {
                if must_stay {
                    affinity::unpin(tid)?;
                    (self.owner, self.mask) = (MaskOwner::Admin, self.unpinned.clone());
                }
            }
            _ if self.mask == self.unpinned && !must_stay => self.owner = MaskOwner::Nobody,
            _ => self.owner = MaskOwner::Admin,
        }
        Ok(())
    }

    /// Sets a narrow mask, or with `None` takes ours off, unless someone else has got there first.
    fn give(&mut self, tid: Pid, cpus: Option<&CpuSet>) -> io::Result<()> {
        if cpus.is_none() && !matches!(self.owner, MaskOwner::Packer(_)) {
            return Ok(());
        }
        if affinity::get(tid)? != self.mask {
            self.check(tid, true)?;
        }
        match (&self.owner, cpus) {
            (MaskOwner::Admin, _) | (MaskOwner::Nobody, None) => {}
            // Its cpuset has changed, and the next decision will know.
            (_, Some(cpus)) if !cpus.is_subset(&self.unpinned) => {}
            (_, Some(cpus)) => {
                affinity::set(tid, cpus)?;
                (self.owner, self.mask) = (MaskOwner::Packer(cpus.clone()), cpus.clone());
            }
            (MaskOwner::Packer(_), None) => {
                affinity::unpin(tid)?;
                (self.owner, self.mask) = (MaskOwner::Nobody, self.unpinned.clone());
            }
        }
        Ok(())
    }
}

/// Whether a thread is not to be packed even though its mask is all of its cpuset.
fn must_stay(tid: Pid) -> bool {
    affinity::is_real_time(tid) || cpuset::pins_vcpu(tid)
}

fn unless_exited<T>(tid: Pid, result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if has_exited(tid, &error) => Ok(None),
        result => result.map(Some).with_context(|| format!("thread {tid}")),
    }
}
