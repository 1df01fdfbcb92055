//! One round of the memory policy: shares out what may be reclaimed, then decides for each target.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::entrant::{Entrant, LEAST_WORTH};
use super::limits::{EASY_RATE, SHORT_RATE};
use super::{Action, Decision, Gave, Order, Phase, Reason};
use crate::memory::obstacle::SWAP_RESERVE;
use crate::memory::pools::{Level, Pool};
use crate::units::Bytes;

/// Rate that goes unused is saved for no longer than this.
const LONGEST_ROUND: Duration = Duration::from_secs(1);
/// A target with nothing to give is left unwatched for up to 2^this - 1 windows.
const MOST_REST_DOUBLINGS: u32 = 2;

pub struct Round {
    now: Duration,
    deficits: BTreeMap<Pool, Bytes>,
    swap_room: Bytes,
    swap_full: bool,
    writes_left: Bytes,
    short_quota: Bytes,
    easy_quota: Bytes,
}

impl Round {
    pub fn new(
        now: Duration,
        elapsed: Duration,
        swap: Level,
        writes_left: Bytes,
        deficits: BTreeMap<Pool, Bytes>,
    ) -> Self {
        let seconds = elapsed.min(LONGEST_ROUND).as_secs_f64();
        let swap_room = swap.free - swap.capacity.scale(SWAP_RESERVE);
        Self {
            now,
            deficits,
            swap_room,
            swap_full: swap_room < LEAST_WORTH,
            writes_left,
            short_quota: SHORT_RATE.scale(seconds),
            easy_quota: EASY_RATE.scale(seconds),
        }
    }

    pub fn play(mut self, entrants: &mut [Entrant]) -> Vec<Decision> {
        self.share_shortage(entrants);
        self.share_at_ease(entrants);
        let splits = self.choose_splits(entrants);
        let decide = |(index, entrant)| self.decide(entrant, splits.contains(&index));
        entrants.iter_mut().enumerate().map(decide).collect()
    }

    /// The most that any of the target's pools still needs.
    fn need(&self, entrant: &Entrant) -> Bytes {
        let needs = entrant.seen.pools.iter().filter_map(|pool| self.deficits.get(pool));
        needs.max().copied().unwrap_or_default()
    }

    fn relieve(&mut self, entrant: &Entrant, bytes: Bytes) {
        for pool in &entrant.seen.pools {
            self.deficits.entry(pool.clone()).and_modify(|deficit| *deficit -= bytes);
        }
    }

    /// Coldest first across all targets. A target that is busy keeps its place, so that warmer
    /// memory is not taken in its stead.
    fn share_shortage(&mut self, entrants: &mut [Entrant]) {
        let mut slices = Vec::new();
        for (index, entrant) in entrants.iter().enumerate().filter(|(_, e)| e.short.is_some()) {
            let bands = entrant.seen.reading.iter().flat_map(|reading| reading.ages.iter().rev());
            let mut older = Bytes::ZERO;
            for band in bands.take_while(|band| band.at_least >= entrant.least_age()) {
                let bytes = entrant.offer(band.at_least, self.now) - older;
                older += bytes;
                slices.push((
                    entrant.limits.priority,
                    Reverse(band.at_least),
                    Reverse(bytes),
                    index,
                ));
            }
        }
        slices.sort();
        for (_, _, Reverse(bytes), index) in slices {
            let entrant = &mut entrants[index];
            let needed = self.need(entrant);
            let share =
                bytes.min(if needed > Bytes::ZERO { needed.max(LEAST_WORTH) } else { needed });
            self.relieve(entrant, share);
            if !entrant.seen.busy {
                let granted = share.min(self.short_quota).min(self.swap_room);
                (self.short_quota, self.swap_room) =
                    (self.short_quota - granted, self.swap_room - granted);
                entrant.granted += granted;
            }
        }
    }

    /// One that has begun finishes first, and then the largest, since one target at full pace
    /// disturbs fewer guests than many at a trickle.
    fn share_at_ease(&mut self, entrants: &mut [Entrant]) {
        let at_ease = entrants.iter_mut().filter(|e| e.short.is_none() && !e.seen.busy);
        let mut offers: Vec<_> =
            at_ease.map(|e| (e.offer(e.limits.cold_after, self.now), e)).collect();
        offers.sort_by_key(|(offer, e)| (e.history.gave == Gave::Nothing, Reverse(*offer)));
        for (offer, entrant) in offers {
            let hurried = entrant.is_hurried();
            let quota = if hurried { &mut self.short_quota } else { &mut self.easy_quota };
            entrant.granted = offer.min(*quota).min(self.swap_room).min(self.writes_left);
            *quota -= entrant.granted;
            self.writes_left -= entrant.granted;
            self.swap_room -= entrant.granted;
        }
    }

    /// A split guest runs a third slower, so only as many are split as the shortage needs.
    fn choose_splits(&mut self, entrants: &mut [Entrant]) -> Vec<usize> {
        entrants.iter().for_each(|entrant| self.relieve(entrant, entrant.history.promised));
        let candidate = |(index, entrant): (usize, &Entrant)| {
            Some((entrant.limits.priority, Reverse(entrant.worth_splitting()?), index))
        };
        let mut candidates: Vec<_> = entrants.iter().enumerate().filter_map(candidate).collect();
        candidates.sort();
        let mut chosen = Vec::new();
        for (_, Reverse(gain), index) in candidates {
            if self.need(&entrants[index]) > Bytes::ZERO && !self.swap_full {
                self.relieve(&entrants[index], gain);
                chosen.push(index);
            }
        }
        chosen
    }

    fn decide(&self, entrant: &mut Entrant, split: bool) -> Decision {
        let (action, reason) = match entrant.short.clone() {
            _ if entrant.granted >= LEAST_WORTH => self.reclaim(entrant),
            Some(pool) if split && !entrant.seen.busy => (Action::SplitHuge, Reason::Short(pool)),
            _ => self.tend(entrant),
        };
        entrant.remember(action, self.now);
        Decision { action, reason }
    }

    fn reclaim(&self, entrant: &Entrant) -> (Action, Reason) {
        let (refaults, stall) = entrant.history.budget.left();
        let order = Order {
            bytes: entrant.granted,
            older_than: entrant.least_age(),
            rate: if entrant.is_hurried() { SHORT_RATE } else { EASY_RATE },
            floor: entrant
                .seen
                .reading
                .as_ref()
                .map_or(Bytes::ZERO, |reading| entrant.floor(reading)),
            refaults,
            stall,
            careful: false,
        };
        (Action::Reclaim(order), self.motive(entrant))
    }

    fn motive(&self, entrant: &Entrant) -> Reason {
        entrant.short.clone().map_or(Reason::Idle(entrant.limits.cold_after), Reason::Short)
    }

    /// For a target that gives nothing this round: why not, and whether to look at it afresh.
    fn tend(&self, entrant: &Entrant) -> (Action, Reason) {
        let Entrant { seen, history, limits, .. } = entrant;
        let cold = entrant.cold(entrant.least_age());
        let offered = entrant.offer(entrant.least_age(), self.now) > Bytes::ZERO;
        let stranded = seen.reading.as_ref().filter(|r| r.stranded > r.margin).map(|r| r.stranded);
        let backing_off = history.budget.backing_off(self.now);
        let reason = backing_off.clone().unwrap_or_else(|| match () {
            _ if offered && self.swap_full => Reason::SwapFull,
            _ if offered && entrant.short.is_none() && self.writes_left < LEAST_WORTH => {
                Reason::DailyWrites
            }
            _ if offered && seen.busy => self.motive(entrant),
            _ if offered => Reason::Queued,
            _ if entrant.awaits_a_longer_window() => Reason::StillReturning,
            _ if seen.phase != Phase::Measured || history.discredited => Reason::Measuring,
            _ if cold > Bytes::ZERO && entrant.keeps_its_crumb() => Reason::Crumb,
            _ if cold > Bytes::ZERO && !entrant.is_stale(self.now) => Reason::Floor,
            _ if seen.exhausted => Reason::Exhausted,
            _ => stranded.map_or(Reason::NothingCold, Reason::Stranded),
        });

        let doublings =
            history.fruitless.min(if entrant.short.is_some() { 1 } else { MOST_REST_DOUBLINGS });
        let rest = limits.cold_after * ((1 << doublings) - 1);
        let has_huge = seen.reading.as_ref().is_some_and(|r| r.footprint.huge > r.margin);
        let action = match (seen.phase, entrant.since_measured(self.now)) {
            _ if seen.busy => Action::Hold,
            (Phase::Unmeasured, _) => Action::Measure,
            // A window that has been drawn out can outlast the back-off.
            (Phase::Measuring, _) if history.discredited && backing_off.is_none() => {
                Action::Measure
            }
            (Phase::Measuring, _) => Action::Hold,
            _ if offered => Action::Hold,
            // A sample would add to its troubles, unless it shows that splitting would end them.
            _ if backing_off.is_some() && !(has_huge && entrant.short.is_some()) => Action::Hold,
            _ if seen.has_split && !history.collapsed && entrant.has_proved_hot() => {
                return (Action::Collapse, Reason::ProvedHot);
            }
            (_, Some(since)) if since >= rest || (history.discredited && backing_off.is_none()) => {
                Action::Measure
            }
            _ => Action::Hold,
        };
        (action, reason)
    }
}
