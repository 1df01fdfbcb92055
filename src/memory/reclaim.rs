//! Moves cold memory to swap in small steps, and stops at the first sign that the guest minds.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use super::escort;
use super::gauge::{Compression, swap_is_all_zram};
use super::obstacle::{self, SWAP_RESERVE};
use super::policy::{Limits, Order, SHORT_RATE};
use super::reading::Reading;
use super::steward::Steward;
use super::track::Eviction;
use crate::units::Bytes;

const STEP: Bytes = Bytes::mib(8);
/// For the last bytes, where an estimate may be wrong: each step is given time to show refaults.
const CAREFUL_STEP: Bytes = Bytes::mib(1);
const CAREFUL_PAUSE: Duration = Duration::from_millis(30);
/// Less than this is not worth a step.
const CRUMB: Bytes = Bytes::kib(256);
/// The kernel has nothing more to give if it gives nothing for this long, in this many steps.
const PATIENCE: (Duration, u32) = (Duration::from_secs(2), 50);
/// How often it is checked again that the target still owns its cgroup, and so on.
const RECHECK_EVERY: Duration = Duration::from_millis(250);

/// Why an order ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ended {
    Done,
    /// The tracker needs this much longer before it can evict.
    #[serde(skip)]
    TooEarly(Duration),
    Refaults,
    Pressure,
    SwapFull,
    Protected,
    /// The kernel found nothing more to take.
    Exhausted,
    Interrupted,
}

/// What one `overbook reclaim` did to one target.
#[derive(Clone, Debug)]
pub struct Reclaimed {
    /// As measured before anything was evicted.
    pub reading: Reading,
    /// What the host got back.
    pub freed: Bytes,
    /// What left the target but waits in the swap cache, for the kernel to drop when it needs to.
    pub reclaimable: Bytes,
    pub refaults: u64,
    pub ended: Ended,
}

impl Steward {
    /// Carries out `order`, and gives how much left the target.
    pub fn reclaim(&mut self, order: &Order) -> Result<(Bytes, Ended)> {
        let began = Instant::now();
        self.counters()?;
        let before = self.strain();
        let (mut evicted, mut room) = (Bytes::ZERO, Bytes::ZERO);
        let (mut progressed, mut checked) = (began, None::<Instant>);
        let (mut in_vain, mut beside_target) = (0, None);
        let floor = self.protected().max(self.held_with(order.floor));
        let ended = loop {
            if checked.is_none_or(|checked| checked.elapsed() > RECHECK_EVERY) {
                room = match self.room_to_evict() {
                    Err(_) if evicted > Bytes::ZERO && room < STEP.scale(4.0) => Bytes::ZERO,
                    room => room?,
                };
                // Let go first, so that the next place is chosen among all CPUs.
                drop(beside_target.take());
                beside_target = escort::join(&self.target);
                checked = Some(Instant::now());
            }
            let counters = self.counters()?;
            let (left, unprotected) = (order.bytes - evicted, counters.mapped - floor);
            let stalled = self.strain().stalled - before.stalled;
            match () {
                _ if left < CRUMB => break Ended::Done,
                _ if self.stop.requested() => break Ended::Interrupted,
                _ if self.strain().refaults - before.refaults > order.refaults => {
                    break Ended::Refaults;
                }
                _ if stalled > order.stall => break Ended::Pressure,
                _ if room < CRUMB => break Ended::SwapFull,
                _ if unprotected < CRUMB => break Ended::Protected,
                _ if progressed.elapsed() > PATIENCE.0 && in_vain > PATIENCE.1 => {
                    break Ended::Exhausted;
                }
                _ => {}
            }
            let step = if order.careful { CAREFUL_STEP } else { STEP };
            let step = step.min(left).min(room).min(unprotected.scale(0.5).max(CRUMB));
            let gone = match self.evict(step, order.older_than)? {
                (Eviction::NotFor(wait), _) => break Ended::TooEarly(wait),
                (Eviction::Nothing, _) => break Ended::Exhausted,
                (Eviction::Tried, gone) => gone,
            };
            (evicted, room) = (evicted + gone, room - gone);
            // Page cache may have to go first, and that is progress too.
            if gone > Bytes::ZERO || self.probes() || self.counters()?.charge < counters.charge {
                (progressed, in_vain) = (Instant::now(), 0);
            }
            in_vain += 1;
            // No wait after the last step: the order would outlast its round, and miss the next.
            let paid_for = if order.bytes - evicted < CRUMB { Bytes::ZERO } else { evicted };
            let paced = began + Duration::from_secs_f64(paid_for.share_of(order.rate));
            let pause = if order.careful { CAREFUL_PAUSE } else { Duration::ZERO };
            let _ = self.stop.sleep(paced.saturating_duration_since(Instant::now()).max(pause));
        };
        let refaults = self.strain().refaults - before.refaults;
        tracing::debug!(
            "{}: evicted {evicted} of {} in {:.2?} with {refaults} refaults: {ended:?}",
            self.target,
            order.bytes,
            began.elapsed()
        );
        Ok((evicted, ended))
    }

    fn room_to_evict(&self) -> Result<Bytes> {
        obstacle::check_state(&self.target)?;
        if let Some(memcg) = &self.memcg {
            anyhow::ensure!(self.target.own_memcg()? == *memcg, "it has moved to another cgroup");
        }
        obstacle::swap_room(self.memcg.as_ref(), SWAP_RESERVE)
    }

    /// Measures for one window, then takes what was idle throughout, at the short mode's pace.
    pub fn reclaim_once(&mut self, split_huge: bool) -> Result<Reclaimed> {
        self.room_to_evict()?;
        let (before, compression) = (self.counters()?, Compression::now(self.memcg.as_ref())?);
        if split_huge {
            self.split_huge()?;
        }
        let outcome = self.measure().and_then(|reading| Ok((self.drain(&reading)?, reading)));
        if split_huge {
            self.collapse_hot();
        }
        self.rest();
        let (ended, reading) = outcome?;

        let after = self.counters()?;
        let evicted = before.held - after.held;
        let copies = Compression::now(self.memcg.as_ref())?.cost_since(&compression, evicted);
        let (freed, reclaimable) = match before.charge.zip(after.charge) {
            Some((before, after)) => (before - after - copies, Bytes::ZERO),
            None if swap_is_all_zram() => (evicted - copies, Bytes::ZERO),
            None => (Bytes::ZERO, evicted),
        };
        Ok(Reclaimed { reading, freed, reclaimable, refaults: self.strain().refaults, ended })
    }

    /// Takes what is surely cold at full speed, and what is within the margin carefully.
    fn drain(&mut self, reading: &Reading) -> Result<Ended> {
        let age = self.plan.window;
        let hot = reading.younger_than(age);
        let limits = Limits::default();
        if reading.takeable(age) <= reading.margin {
            return Ok(Ended::Done);
        }
        let mut order = Order {
            bytes: Bytes::ZERO,
            older_than: age,
            rate: SHORT_RATE,
            floor: Bytes::ZERO,
            refaults: limits.refault_allowance(hot, true) / 2,
            stall: limits.stall_allowance(true),
            careful: false,
        };
        if self.probes() {
            // Every page is tried once, and has the window to come back.
            let (_, ended) = self.reclaim(&Order { bytes: Bytes::MAX, ..order })?;
            self.stop.sleep(age)?;
            return Ok(if ended == Ended::Exhausted { Ended::Done } else { ended });
        }
        let mut spare_budget = true;
        loop {
            let cold = self.reading().map_or(Bytes::ZERO, |now| now.takeable(age));
            order.bytes = if order.careful { cold } else { cold - reading.margin };
            match self.reclaim(&order)?.1 {
                Ended::TooEarly(wait) => self.stop.sleep(wait)?,
                Ended::Done if !order.careful => {
                    order.careful = true;
                    order.refaults = limits.refault_allowance(hot, false);
                }
                // Within the margin these only mean that the cold memory has run out.
                Ended::Refaults | Ended::Exhausted if order.careful => return Ok(Ended::Done),
                // The order had half the budget. After a pause the hot pages are marked again.
                Ended::Refaults if std::mem::take(&mut spare_budget) => self.stop.sleep(age)?,
                ended => return Ok(ended),
            }
        }
    }
}
