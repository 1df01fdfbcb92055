//! Carries out the policy's commands on one target, and decides nothing.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};

use super::ages::PageAges;
use super::ages::region::Probed;
use super::ages::regions::Regions;
use super::backend::Backend;
use super::counters::{Counters, FaultCounter, ReturnCounter, STAT_DELAY};
use super::evict::affinity::reclaim_affinity;
use super::evict::{Eviction, Evictor, OpenPulse, OverflowSet};
use super::heat::Picks;
use super::huge::HugePages;
use super::model::{
    Command, Conditions, Layout, Look, Outcome, Plan, PulseCommand, Report, SampleSize, Step, Usage,
};
use super::obstacle::{self, Obstacle};
use super::pools::Pool;
use super::prefetch::{Prefetch, Recency};
use super::reading::Footprint;
use super::survey::footprint;
use super::swap::Swap;
use super::track::sample::Sample;
use crate::linux::affinity::Confinement;
use crate::linux::journal::Journal;
use crate::linux::maps::Addresses;
use crate::linux::memcg::Memcg;
use crate::linux::meminfo::MemInfo;
use crate::linux::process::Exited;
use crate::linux::root::Root;
use crate::targets::Target;
use crate::units::Bytes;

/// With more than this share of a sample in pages that others map too, it shows nothing.
const MOST_UNSEEN: f64 = 0.9;

/// Dropping it puts back what an open window has disturbed.
pub struct Executor {
    target: Target,
    attached: Option<Attached>,
    window: Option<OpenWindow>,
    /// A pulse needs one.
    pub journal: Option<Journal>,
    pulse: Option<OpenPulse>,
    huge: HugePages,
    returns: Option<ReturnCounter>,
    prefetch: Option<Prefetch>,
    /// How many evictions ago each page left, for a tracker that knows no page's age.
    evictions: Option<Regions>,
    /// Where the latest look found memory in use.
    picks: Picks,
    /// Where this thread runs while it evicts. It is chosen anew after any other command.
    affinity: Option<Option<Confinement>>,
}

struct Attached {
    backend: Backend,
    /// The cgroup that the target was in then, whoever else is in there.
    memcg: Option<Memcg>,
    counter: FaultCounter,
    overflow: Option<OverflowSet>,
}

struct OpenWindow {
    footprint: Footprint,
    sample: Option<Sample>,
    has_evicted: bool,
    has_holes: bool,
}

/// An outcome, what was written, and what was evicted.
type Moved = (Outcome, Bytes, Bytes);

impl Executor {
    pub fn new(target: &Target) -> Self {
        Self {
            target: target.clone(),
            attached: None,
            window: None,
            journal: None,
            pulse: None,
            huge: HugePages::default(),
            returns: None,
            prefetch: None,
            evictions: Regions::new(target),
            picks: Picks::default(),
            affinity: None,
        }
    }

    /// Takes over from an executor that had these on its record of huge pages.
    pub fn resume(target: &Target, huge_pages: &[Addresses]) -> Self {
        let mut executor = Self::new(target);
        target.process().inspect(|process| executor.huge.remember(process, huge_pages));
        executor
    }

    pub fn huge_pages(&self) -> Vec<Addresses> {
        self.target.process().map(|_| self.huge.runs()).unwrap_or_default()
    }

    pub fn run(&mut self, command: Command) -> Result<Report, Obstacle> {
        if !matches!(command, Command::Evict(_)) {
            self.affinity = None;
        }
        let in_zram = || Swap::read(&Root::host()).unwrap_or_default().in_zram();
        let before = matches!(command, Command::Evict(_)).then(in_zram);
        let (outcome, written, evicted) = self.dispatch(command)?;
        // Others may have swapped meanwhile, so this goes by the host's ratio.
        let more = before.map(|before| in_zram().since(before)).unwrap_or_default();
        let kept = written.scale(more.occupied.share_of(more.stored.max(written)));
        Ok(Report { outcome, usage: self.usage()?, written, evicted, kept })
    }

    fn dispatch(&mut self, command: Command) -> Result<Moved> {
        let progress = |done| if done { Outcome::Finished } else { Outcome::Advanced };
        let outcome = match command {
            Command::Attach(plan) => self.attach(plan)?,
            Command::Check => self.check()?,
            Command::Poll if self.attached.is_none() => Outcome::Finished,
            Command::Poll => self.poll()?,
            Command::Open(size) => return self.open(size).inspect_err(|_| self.close()),
            Command::SampleWhole(count) => {
                let written = self.sample().map(|it| it.page_out_whole(count)).transpose()?;
                self.read_counters()?;
                return Ok((Outcome::Finished, written.unwrap_or_default(), Bytes::ZERO));
            }
            Command::Look(look) => self.look(&look)?,
            Command::Prime(most) => {
                return self.measured(|evictor| evictor.prime(most).map(progress));
            }
            Command::Evict(step) => return self.evict(&step),
            Command::KeepOut { size, step, most } => return self.keep_out(size, step, most),
            Command::Pulse(command) => self.pulse(command)?,
            Command::Close => {
                let has_evicted = self.window.as_ref().is_some_and(|it| it.has_evicted);
                self.close();
                if has_evicted {
                    self.note_ages(Probed::No)?;
                    return self.measured(|evictor| evictor.finish().map(|()| Outcome::Finished));
                }
                Outcome::Finished
            }
            Command::Split if !self.attached()?.backend.plan.evicts => Outcome::Finished,
            Command::Split => progress(self.huge.split(&self.target, &self.picks)?),
            Command::Collapse => progress(self.huge.collapse_hot()),
            Command::BeginPrefetch => self.begin_prefetch()?,
            Command::Prefetch { bytes: most, is_guess } => {
                let bytes = self.prefetch()?.read(most, is_guess)?;
                self.attached.iter_mut().for_each(|it| it.counter.ignore_reads(bytes.pages().0));
                Outcome::Read { bytes, is_last: bytes.pages() < most.pages() }
            }
            Command::EndPrefetch => Outcome::PrefetchEnded(self.prefetch()?.end()?),
            Command::Restore(room) => {
                let prefetch = self.prefetch.as_mut().context("no prefetch has begun")?;
                let read = prefetch.restore(&mut self.huge, room)?;
                Outcome::Read { bytes: read.unwrap_or_default(), is_last: read.is_none() }
            }
        };
        self.attached.is_some().then(|| self.read_counters()).transpose()?;
        Ok((outcome, Bytes::ZERO, Bytes::ZERO))
    }

    /// The LRU may take more than the evictor means to, so only the counters tell what has moved.
    fn measured(&mut self, act: impl FnOnce(&mut dyn Evictor) -> Result<Outcome>) -> Result<Moved> {
        let before = self.read_counters()?;
        let outcome = act(self.attached()?.backend.evictor.as_mut())?;
        let after = self.read_counters()?;
        Ok((outcome, before.mapped - after.mapped, before.held - after.held))
    }

    pub fn picks(&self) -> &Picks {
        &self.picks
    }

    pub fn page_ages(&self) -> Vec<PageAges> {
        let tracked = self.attached.as_ref().map(|it| it.backend.tracker.page_ages());
        let by_eviction = || self.evictions.as_ref().map(Regions::ages);
        tracked.filter(|ages| !ages.is_empty()).or_else(by_eviction).unwrap_or_default()
    }

    /// Starts afresh, as after a panic, but for the record of huge pages.
    pub fn detach(&mut self) {
        self.pulse = None;
        self.close();
        self.attached = None;
    }

    pub(super) fn backend(&self) -> Result<&Backend> {
        Ok(&self.attached.as_ref().context("it was never attached")?.backend)
    }

    fn attached(&mut self) -> Result<&mut Attached> {
        self.attached.as_mut().context("it has no tracker yet")
    }

    fn sample(&mut self) -> Option<&mut Sample> {
        self.window.as_mut()?.sample.as_mut()
    }

    fn note_ages(&mut self, probed: Probed) -> Result<()> {
        let knows_ages = self.backend()?.kind.goes_by_address();
        self.evictions.as_mut().filter(|_| !knows_ages).map_or(Ok(()), |it| it.harvest(|_| probed))
    }

    fn prefetch(&mut self) -> Result<&mut Prefetch> {
        self.prefetch.as_mut().context("no prefetch has begun")
    }

    fn begin_prefetch(&mut self) -> Result<Outcome> {
        self.huge.forget_eligibility();
        let (pools, ages) = (Pool::of(&self.target)?, self.page_ages());
        self.prefetch = Some(Prefetch::new(&self.target, &pools, Recency::Ages(&ages))?);
        let is_migrating = self.target.vm().map_or(Ok(false), |vm| vm.is_migrating())?;
        Ok(Outcome::PrefetchBegun { pools, is_migrating })
    }

    /// The faults of our own making since this was last called.
    fn take_own_faults(&mut self) -> u64 {
        let sampled = self.window.as_mut().and_then(|window| window.sample.as_mut());
        let counts =
            [sampled.map(|it| &mut it.faults), self.prefetch.as_mut().map(|it| &mut it.faults)];
        let own =
            counts.into_iter().flatten().chain([&mut self.huge.faults]).map(std::mem::take).sum();
        self.returns.iter_mut().for_each(|returns| returns.caused += own);
        own
    }

    fn attach(&mut self, plan: Plan) -> Result<Outcome> {
        let before = self.attached.as_ref().map(|it| it.backend.kind);
        let (fresh, memcg) = (Backend::choose(&self.target, plan, before)?, self.target.memcg()?);
        let footprint = footprint(&self.target)?;
        let counters = fresh.counters(&self.target)?;
        let peak = self.attached.as_ref().map_or(Bytes::ZERO, |it| it.counter.snapshot_peak);
        let known = self.attached.take().map(|before| before.backend).filter(|it| {
            (it.kind, it.plan, &it.own_memcg) == (fresh.kind, fresh.plan, &fresh.own_memcg)
        });
        let (kind, mut counter) = (fresh.kind, FaultCounter::new(counters, footprint.swapped));
        counter.snapshot_peak = counter.snapshot_peak.max(peak);
        self.returns = Some(ReturnCounter::new(&self.target, footprint.swapped)?);
        self.attached =
            Some(Attached { backend: known.unwrap_or(fresh), memcg, counter, overflow: None });
        Ok(Outcome::Attached(kind, self.layout(footprint, counters)?))
    }

    fn layout(&self, footprint: Footprint, counters: Counters) -> Result<Layout> {
        let overhead = counters.mapped - footprint.resident;
        Ok(Layout { footprint, overhead, pools: Pool::of(&self.target)? })
    }

    fn check_cgroup(&mut self) -> Result<()> {
        let now = self.target.memcg()?;
        ensure!(now == self.attached()?.memcg, Obstacle::Moved);
        Ok(())
    }

    fn check(&mut self) -> Result<Outcome> {
        self.check_cgroup()?;
        let Attached { backend, memcg, counter, .. } =
            self.attached.as_ref().context("no tracker")?;
        let protected = match (&backend.own_memcg, memcg) {
            (Some(own), _) => own.protected(),
            // Of a shared cgroup's protection, the part that its other members do not fill.
            (None, Some(shared)) if !shared.cgroup().is_top() => {
                shared.protected() - (shared.stat()?.anon - counter.last.held)
            }
            (None, _) => Bytes::ZERO,
        };
        Ok(Outcome::Checked(Conditions { protected, swap_room: backend.check(&self.target)? }))
    }

    fn poll(&mut self) -> Result<Outcome> {
        self.check_cgroup()?;
        self.sample().filter(|sample| sample.has_split_pages()).map(Sample::count).transpose()?;
        Ok(Outcome::Finished)
    }

    fn open(&mut self, size: Option<SampleSize>) -> Result<Moved> {
        let before = self.read_counters()?;
        let sample =
            size.map(|size| Sample::draw(&self.target, before.mapped, size)).transpose()?;
        let footprint =
            sample.as_ref().map_or_else(|| footprint(&self.target), |it| Ok(it.footprint))?;
        let window = self.window.insert(OpenWindow {
            footprint,
            sample,
            has_evicted: false,
            has_holes: false,
        });
        let mut written = Bytes::ZERO;
        if let Some(sample) = &mut window.sample {
            obstacle::check_pinning(&self.target)?;
            written = sample.page_out(&mut self.huge)?;
            ensure!(
                sample.unseen().share_of(footprint.resident) < MOST_UNSEEN,
                Obstacle::SharedMemory
            );
        }
        let backend = &mut self.attached()?.backend;
        backend.evictor.reset();
        backend.tracker.open(footprint)?;
        let rest = backend.tracker.take_rest();
        self.read_counters()?;
        Ok((Outcome::Opened(self.layout(footprint, before)?, rest), written, Bytes::ZERO))
    }

    fn look(&mut self, look: &Look) -> Result<Outcome> {
        obstacle::check_state(&self.target)?;
        let window = self.window.as_mut().context("no window is open")?;
        let Attached { backend, .. } = self.attached.as_mut().context("no tracker")?;
        // The sample goes first: it collapses huge pages, and aging then sees them whole.
        let sampled = window.sample.as_mut().map(|it| it.look(look, &mut self.huge)).transpose()?;
        let reading = backend.tracker.look(look, window.footprint, sampled)?;
        self.picks = window.sample.as_ref().map_or_else(|| backend.tracker.picks(), Sample::picks);
        backend.evictor.aim(&self.picks, look.age);
        Ok(Outcome::Looked(reading, backend.tracker.take_rest()))
    }

    fn evict(&mut self, step: &Step) -> Result<Moved> {
        let evicts = self.attached()?.backend.plan.evicts;
        let window = self.window.as_mut().context("no window is open")?;
        if evicts && !std::mem::replace(&mut window.has_evicted, true) {
            if window.footprint.huge > Bytes::ZERO {
                self.huge.keep_all_whole(&self.target)?;
            }
            self.note_ages(Probed::AboutTo)?;
        }
        self.affinity.get_or_insert_with(|| evicts.then(|| reclaim_affinity(&self.target))?);

        let before = self.read_counters()?;
        let eviction = self.attached()?.backend.evictor.evict(step)?;
        let after = self.read_counters()?;
        let (written, evicted) = (before.mapped - after.mapped, before.held - after.held);
        // Page cache may have to go first, and that is progress too.
        let advanced = written.max(evicted) > Bytes::ZERO || after.charge < before.charge;
        Ok(match eviction {
            Eviction::Asked if advanced => (Outcome::Advanced, written, evicted),
            Eviction::Asked => (Outcome::Stalled, written, evicted),
            Eviction::PagedOut { bytes, hot } => {
                let still_out = hot - (bytes - evicted);
                let until = Instant::now() + step.older_than.max(STAT_DELAY);
                self.attached()?.counter.expect(still_out.pages().0, until);
                self.returns
                    .iter_mut()
                    .for_each(|it| it.counter.expect(still_out.pages().0, until));
                (Outcome::Advanced, bytes.max(written), evicted)
            }
            Eviction::Pretended => (Outcome::Advanced, Bytes::ZERO, step.bytes),
            Eviction::Exhausted => (Outcome::Finished, written, evicted),
        })
    }

    fn keep_out(&mut self, size: Bytes, step: Bytes, most: Bytes) -> Result<Moved> {
        let set = match &mut self.attached.as_mut().context("no tracker")?.overflow {
            Some(set) => set,
            none => {
                obstacle::check_pinning(&self.target)?;
                none.insert(OverflowSet::new(&self.target)?)
            }
        };
        let (kept, written) = set.keep(size, step, most, &mut self.huge)?;
        self.read_counters()?;
        Ok((Outcome::KeptOut(kept), written, Bytes::ZERO))
    }

    fn pulse(&mut self, command: PulseCommand) -> Result<Outcome> {
        let balloon = match (command, &mut self.pulse) {
            (PulseCommand::Begin, open) => OpenPulse::begin(&self.target, self.journal.as_ref())
                .map(|(pulse, balloon)| {
                    *open = Some(pulse);
                    balloon
                }),
            (PulseCommand::End, None) => {
                return Ok(Outcome::Dropped { bytes: Bytes::ZERO, filled: Bytes::ZERO });
            }
            (PulseCommand::End, Some(pulse)) => {
                let outcome = pulse.end()?;
                self.pulse = None;
                self.huge.forget_holes();
                return Ok(outcome);
            }
            (_, None) => Err(anyhow!("no pulse has begun")),
            (PulseCommand::Read, Some(pulse)) => pulse.read(),
            (PulseCommand::Shrink(size), Some(pulse)) => {
                // Putting the sample back would fill some of the holes.
                self.window.iter_mut().for_each(|it| it.has_holes = true);
                pulse.shrink(size)
            }
        };
        Ok(Outcome::Balloon(balloon.map_err(|error| format!("{error:#}"))))
    }

    fn close(&mut self) {
        let Some(OpenWindow { sample, has_evicted, has_holes, .. }) = self.window.take() else {
            return;
        };
        self.attached.iter_mut().for_each(|it| it.backend.tracker.close());
        if let Some(mut sample) = sample {
            let _ = sample.count();
            match has_evicted || has_holes {
                true => sample.leave_out(&mut self.huge),
                false => sample.put_back(&mut self.huge),
            }
            self.huge.faults += sample.faults;
        }
        self.huge.repair();
        if !has_evicted {
            self.huge.accept_evicted();
        }
    }

    fn read_counters(&mut self) -> Result<Counters> {
        let Attached { backend, counter, .. } = self.attached.as_mut().context("no tracker")?;
        let now = backend.counters(&self.target);
        ensure!(!self.target.process().is_some_and(|process| process.is_gone()), Exited);
        let is_removed = |own: &Memcg| !own.cgroup().dir().exists();
        ensure!(
            now.is_ok() || !backend.own_memcg.as_ref().is_some_and(is_removed),
            Obstacle::Moved
        );
        let now = now?;
        if counter.has_faulted(&now) {
            self.sample().map(Sample::count).transpose()?;
        }
        // A cgroup counts only the faults that read from swap.
        let advised = self.prefetch.as_mut().map_or(0, |it| std::mem::take(&mut it.advised));
        let own = self.take_own_faults().saturating_sub(now.charge.map_or(0, |_| advised));
        self.attached()?.counter.update(now, own, Instant::now());
        Ok(now)
    }

    fn usage(&mut self) -> Result<Usage> {
        self.take_own_faults();
        let returns = match &mut self.returns {
            Some(returns) => returns,
            none => {
                none.insert(ReturnCounter::new(&self.target, footprint(&self.target)?.swapped)?)
            }
        };
        let (returned, swapped) = (returns.take(&self.target)?, returns.counter.swapped());
        let Counters { held, mapped, user_time, .. } = returns.counter.last;
        let of_processes = Usage { held, mapped, user_time, swapped, returned, ..Usage::default() };
        if self.attached.is_none() {
            return Ok(of_processes);
        }
        let sample_disturbed = self.sample().is_some_and(|it| std::mem::take(&mut it.disturbed));
        let has_split_pages =
            self.window.as_ref().is_none_or(|it| !it.has_evicted) && self.huge.has_split();
        let Attached { backend, counter, .. } = self.attached()?;
        let swap_cache = match &backend.own_memcg {
            _ if !backend.plan.evicts || !backend.kind.goes_by_address() => Bytes::ZERO,
            Some(own) => own.fresh_stat()?.swap_cache().min(counter.swapped()),
            // Only the host's ratio is known, not each target's.
            None => {
                let host = MemInfo::read(&Root::host())?;
                counter.swapped().scale(host.swap_cached.share_of(host.swap_used()).min(1.0))
            }
        };
        let (Counters { held, mapped, .. }, faults) =
            (counter.last, std::mem::take(&mut counter.faults));
        let dropped = counter.dropped();
        Ok(Usage {
            held,
            mapped,
            swap_cache,
            dropped,
            faults,
            has_split_pages,
            sample_disturbed,
            ..of_processes
        })
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.detach();
    }
}
