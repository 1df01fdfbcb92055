//! Picks the best tracker that works for a target, and the evictor that goes with it.

use std::sync::Once;

use anyhow::{Result, ensure};

use super::counters::Counters;
use super::evict::{ByAddress, ByGeneration, DryRun, Evictor, IdlePages, Lru, SwapCache};
use super::model::{Plan, TrackerKind};
use super::obstacle::{self, Obstacle};
use super::survey::has_merged;
use super::swap::{SWAP_RESERVE, swap_room};
use super::track::idle::Idle;
use super::track::mglru::Mglru;
use super::track::mglru::support::Unusable;
use super::track::probe::Probe;
use super::track::referenced::Referenced;
use super::track::{SampleOnly, Tracker};
use crate::linux::maps::{Backing, share_backed_by};
use crate::linux::memcg::Memcg;
use crate::targets::Target;
use crate::units::Bytes;

pub struct Backend {
    pub kind: TrackerKind,
    pub plan: Plan,
    /// The cgroup that may be reclaimed.
    pub own_memcg: Option<Memcg>,
    /// Whether its clean file pages count as its memory.
    maps_snapshot: bool,
    pub(super) tracker: Box<dyn Tracker>,
    pub(super) evictor: Box<dyn Evictor>,
}

impl Backend {
    /// The choice is logged only if it differs from the tracker that the target had `before`.
    pub fn choose(target: &Target, plan: Plan, before: Option<TrackerKind>) -> Result<Self> {
        use TrackerKind::*;
        let own = reclaimable_memcg(target).map_err(Obstacle::from);
        let build = |kind| Self::new(kind, target, &own, plan);
        if target.only_to_measure {
            ensure!(
                !plan.evicts && plan.tracker.is_none_or(|it| it == Idle),
                target.why_passed_over()
            );
            return build(Idle);
        }
        // A dry run chooses as the real one would.
        let is_merged = (plan.evicts || plan.is_continuous) && has_merged(target)?;
        let mut refusal = Obstacle::Merged.into();
        let backend = match plan.tracker {
            Some(kind)
                if is_merged
                    && plan.evicts
                    && !kind.goes_by_address()
                    && target.process().is_some() =>
            {
                build(Probe)?
            }
            Some(kind) => return build(kind),
            None => {
                match build(Mglru) {
                    Ok(backend) if !is_merged => return Ok(backend),
                    Ok(_) => {}
                    Err(error) => refusal = error,
                }
                let may_probe =
                    target.vm().is_some() || (plan.evicts && target.process().is_some());
                let by_paging =
                    if may_probe && (own.is_err() || is_merged) { Probe } else { Sample };
                // If nothing works, the error to show is that of the tracker which works most widely.
                let backend = build(Idle)
                    .or_else(|_| build(by_paging))
                    .or_else(|error| build(Referenced).map_err(|_| error))?;
                let doubt = own.clone().err().or(is_merged.then_some(Obstacle::Merged));
                let doubt = doubt.filter(|_| backend.kind == Probe);
                refusal = doubt.map_or(refusal, Into::into);
                backend
            }
        };
        if before != Some(backend.kind) {
            explain(target, backend.kind, &refusal);
        }
        Ok(backend)
    }

    fn new(
        kind: TrackerKind,
        target: &Target,
        own: &Result<Memcg, Obstacle>,
        plan: Plan,
    ) -> Result<Self> {
        let evicts = plan.evicts;
        let lru = || -> Result<Box<dyn Evictor>> {
            Ok(if evicts { Box::new(Lru::new(target, own.clone()?)) } else { Box::new(DryRun) })
        };
        let swap_cache = || SwapCache::new(target, own.clone().ok());
        let (tracker, evictor): (Box<dyn Tracker>, Box<dyn Evictor>) = match kind {
            TrackerKind::Mglru => {
                let mglru = Mglru::new(target, own.clone().map_err(Into::into))?;
                let evictor = ByGeneration { lists: mglru.lists.clone(), swap_cache: swap_cache() };
                (Box::new(mglru), Box::new(evictor))
            }
            TrackerKind::Idle => {
                let idle = Idle::new(target, plan)?;
                (Box::new(idle.clone()), Box::new(IdlePages::new(target, idle, swap_cache())))
            }
            TrackerKind::Probe => {
                let probe = Probe::new(target)?;
                (Box::new(probe.clone()), Box::new(ByAddress::new(target, probe, swap_cache())))
            }
            TrackerKind::Sample => (Box::new(SampleOnly), lru()?),
            TrackerKind::Referenced => (Box::new(Referenced::new(target)?), lru()?),
        };
        let evictor = if evicts { evictor } else { Box::new(DryRun) };
        let (own_memcg, maps_snapshot) = (own.clone().ok(), maps_snapshot(target)?);
        let backend = Self { kind, plan, own_memcg, maps_snapshot, tracker, evictor };
        if evicts || kind != TrackerKind::Referenced {
            obstacle::check_pinning(target)?;
        }
        backend.check(target).map(|_| backend)
    }

    /// What goes by address stays charged for a while, so its processes are counted instead.
    pub fn counters(&self, target: &Target) -> std::io::Result<Counters> {
        let counted = self.own_memcg.as_ref().filter(|_| !self.kind.goes_by_address());
        Ok(Counters::read(target, counted, self.maps_snapshot)?
            .with_stalls(self.own_memcg.as_ref()))
    }

    /// Fails if it may not work on the target just now. Gives the room that it has in swap.
    pub fn check(&self, target: &Target) -> Result<Bytes> {
        let evicts = self.plan.evicts;
        obstacle::check_state(target)?;
        let reserve = if evicts { SWAP_RESERVE } else { 0.0 };
        let room = match swap_room(target.memcg()?.as_ref(), reserve) {
            Err(_) if !evicts && !self.kind.needs_sample() => Bytes::ZERO,
            room => room?,
        };
        if evicts && !self.kind.goes_by_address() {
            let memcg = target.own_memcg()?;
            self.kind.needs_lru().then(|| obstacle::check_lru(&memcg)).transpose()?;
            ensure!(!has_merged(target)?, Obstacle::Merged);
        }
        Ok(room)
    }
}

/// The cgroup whose reclaim takes the target's memory, and nobody else's.
fn reclaimable_memcg(target: &Target) -> Result<Memcg> {
    // The kernel splits a cgroup's reclaim between file and anonymous pages by its own ratio, so it
    // takes hot pages of one kind while cold ones of the other remain.
    ensure!(
        !maps_snapshot(target)?,
        "its memory is a private mapping of a file, as a restored snapshot's is\n\
         That can only be reclaimed by address: leave out --tracker."
    );
    let memcg = target.own_memcg()?;
    target.check_charged_to(&memcg).map(|()| memcg)
}

fn maps_snapshot(target: &Target) -> Result<bool> {
    /// A root image beside ordinary RAM, as Kata has, is not worth giving up the cgroup for.
    const LEAST_SHARE: f64 = 0.25;
    let spaces = if target.process().is_some() { target.memory()? } else { Vec::new() };
    Ok(spaces.iter().any(|it| share_backed_by(&it.mappings, Backing::PrivateFile) > LEAST_SHARE))
}

/// People are told why a target goes by address, and why MGLRU is not used where it is on.
fn explain(target: &Target, chosen: TrackerKind, refusal: &anyhow::Error) {
    static SAID_OF_THE_HOST: Once = Once::new();
    let refusal_text = format!("{refusal:#}");
    let cause = refusal_text.lines().next().unwrap_or_default();
    match refusal.downcast_ref() {
        Some(Unusable::Absent | Unusable::Off) => tracing::debug!("{target}: {cause}"),
        Some(_) => {
            SAID_OF_THE_HOST.call_once(|| tracing::info!("using {chosen}, not mglru: {cause}"))
        }
        None if chosen == TrackerKind::Probe => tracing::info!("{target}: using probe: {cause}"),
        None => tracing::info!("{target}: using {chosen}, not mglru: {cause}"),
    }
}
