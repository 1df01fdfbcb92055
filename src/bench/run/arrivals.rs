//! Guests arrive one by one in a fixed amount of memory. How many fit?
//!
//! Each guest is pinned to the next CPU. Left to the scheduler, three guests on two cores would
//! differ in speed by far more than the 10% that is being looked for.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Session;
use super::chase::{Collapsed, Fleet, spec};
use super::stage::Stage;
use crate::bench::experiment::trial::{Arrivals, Chase, Trial, Work};
use crate::bench::figures;
use crate::load::guest::{Backing, Guest, GuestSpec};
use crate::units::Bytes;

/// A guest has this many intervals to fill its memory in, and at least `LEAST_PATIENCE`.
const INTERVALS_TO_FILL: u32 = 3;
const LEAST_PATIENCE: Duration = Duration::from_secs(15);

/// Calls `start` with this thread confined to `cpus`, which what it starts inherits.
pub fn on_cpus<T>(
    cpus: impl IntoIterator<Item = usize>,
    start: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (before, mut only) = (sched_getaffinity(None)?, CpuSet::new());
    cpus.into_iter().filter(|cpu| *cpu < CpuSet::MAX_CPU).for_each(|cpu| only.set(cpu));
    sched_setaffinity(None, &only).context("cannot pin a guest")?;
    let started = start();
    sched_setaffinity(None, &before)?;
    started
}

fn cpus_for(chase: &Chase, at: usize) -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
    Ok(cpus.cycle().skip(at * chase.guest.vcpus).take(chase.guest.vcpus).collect())
}

/// With one guest, two guests and so on in ample memory: each one's speed.
type Speeds = Vec<Vec<f64>>;

#[derive(Default)]
pub struct References(Vec<(GuestSpec, Speeds)>);

fn in_pages(chase: &Chase, pages: Backing) -> GuestSpec {
    GuestSpec { pages, ..chase.guest.clone() }
}

impl References {
    /// Measures what `trial` will be judged against, unless that is known.
    pub fn prepare(&mut self, session: &Session, trial: &Trial) -> Result<()> {
        let Work::Chase(chase @ Chase { arrivals: Some(_), .. }) = &trial.work else {
            return Ok(());
        };
        let huge = (chase.guest.pages == Backing::Thp).then_some(Backing::Thp);
        for pages in [Backing::Base].into_iter().chain(huge) {
            if self.get(chase, pages, trial.guests as usize).is_none() {
                let speeds = measure(session, chase, pages, trial.guests);
                session.stop.check()?;
                self.0.push((
                    in_pages(chase, pages),
                    speeds.context("cannot measure the reference speed")?,
                ));
            }
        }
        Ok(())
    }

    fn get(&self, chase: &Chase, pages: Backing, guests: usize) -> Option<&[f64]> {
        let alike = self.0.iter().filter(|(spec, _)| *spec == in_pages(chase, pages));
        alike.filter_map(|(_, speeds)| speeds.get(guests - 1)).map(Vec::as_slice).next_back()
    }
}

fn measure(session: &Session, chase: &Chase, pages: Backing, count: u32) -> Result<Speeds> {
    let (mut guests, mut speeds) = (Vec::new(), Speeds::new());
    for number in 1..=count {
        let command = GuestSpec { pages, ..spec(chase, number) }.command();
        let mut guest = on_cpus(cpus_for(chase, guests.len())?, || Guest::start(command))?;
        guest.wait_ready(session.stop)?;
        guests.push(guest);
        let first: Vec<_> = guests.iter_mut().map(Guest::hops).collect::<Result<_>>()?;
        session.stop.sleep(chase.duration)?;
        let each =
            guests.iter_mut().zip(&first).map(|(guest, first)| Ok(guest.hops()?.since(first)));
        speeds.push(each.collect::<Result<_>>()?);
    }
    Ok(speeds)
}

pub fn run(
    stage: &mut Stage,
    chase: &Chase,
    arrivals: Arrivals,
    references: &References,
) -> Result<()> {
    let mut fleet = Fleet::default();
    stage.record(figures::GUESTS_FIT, 0.0);
    stage.begin_measuring()?;
    let outcome = admit_all(stage, &mut fleet, chase, arrivals, references);
    // While the guests still hold their memory.
    stage.end_measuring()?;
    match outcome {
        // That is the answer being looked for. But a guest in that state can't be checked.
        Err(error) if error.is::<Collapsed>() => {
            stage.record(figures::SLOWEST, 0.0);
            stage.run.remark = Some(error.to_string());
            Ok(())
        }
        outcome => outcome.and_then(|()| fleet.verify(stage)),
    }
}

fn admit_all(
    stage: &mut Stage,
    fleet: &mut Fleet,
    chase: &Chase,
    arrivals: Arrivals,
    references: &References,
) -> Result<()> {
    let (mut all_fit, mut filled, mut filling) = (true, Bytes::ZERO, 0.0);
    for count in 1..=stage.trial.guests as usize {
        let came = Instant::now();
        on_cpus(cpus_for(chase, count - 1)?, || fleet.start(stage, chase))?;
        let patience = LEAST_PATIENCE.max(INTERVALS_TO_FILL * arrivals.every);
        let ready = fleet.wait_ready(stage, count - 1, patience)?;
        // Only guests that find the memory taken tell the arms apart.
        if stage
            .trial
            .host_memory
            .is_none_or(|limit| ready.filled_bytes.scale(count as f64) > limit)
        {
            (filled, filling) = (filled + ready.filled_bytes, filling + ready.fill_seconds);
            stage.record(figures::FILL, filled.as_mib() / filling);
        }
        let settling = arrivals.every.saturating_sub(came.elapsed() + chase.duration);
        if !settling.is_zero() {
            fleet.watch(stage, settling)?;
        }

        let reference =
            references.get(chase, Backing::Base, count).context("no reference speed")?;
        let slowest = |speeds: &[f64]| {
            speeds
                .iter()
                .zip(reference)
                .map(|(speed, ample)| speed / ample)
                .fold(f64::MAX, f64::min)
        };
        let mut speeds = fleet.watch(stage, chase.duration)?;
        // One slow spell may be the machine's noise. Two in a row count.
        if all_fit && slowest(&speeds) < arrivals.keep_speed {
            speeds = fleet.watch(stage, chase.duration)?;
        }
        let slowest = slowest(&speeds);
        tracing::debug!("{count} guests, the slowest at {:.1}% of its reference", 100.0 * slowest);
        stage.record(figures::SLOWEST, 100.0 * slowest);
        all_fit &= slowest >= arrivals.keep_speed;
        if all_fit {
            stage.record(figures::GUESTS_FIT, count as f64);
            let huge = references.get(chase, Backing::Thp, count);
            if let Some(huge) = huge.filter(|_| chase.guest.pages == Backing::Thp) {
                stage.record(
                    figures::HUGE_SPEED,
                    100.0 * speeds.iter().sum::<f64>() / huge.iter().sum::<f64>(),
                );
            }
        }
        if slowest < arrivals.stop_below {
            return Ok(());
        }
    }
    if all_fit {
        stage.run.remark =
            Some(format!("all {} guests fit, so more might have", stage.trial.guests));
    }
    Ok(())
}
