//! Guests arrive one by one in a fixed amount of memory. How many fit?

use std::time::{Duration, Instant};

use anyhow::Result;

use super::fleet::{Collapsed, Fleet};
use super::pinning::{cpus_for, on_cpus};
use super::stage::Stage;
use super::twins::{Pair, Twins, ratio};
use crate::bench::experiment::trial::{Arrivals, Chase};
use crate::bench::figures;
use crate::load::guest::Backing;
use crate::units::Bytes;

/// A guest has this many intervals to fill its memory in, and at least `LEAST_PATIENCE`.
const INTERVALS_TO_FILL: u32 = 3;
const LEAST_PATIENCE: Duration = Duration::from_secs(15);

struct Reference {
    /// In base pages, since a guest that has been split cannot keep its huge-page speed.
    twins: Twins,
    /// Their speed as a share of that in huge pages, where the guests have those.
    of_huge: Option<f64>,
}

impl Reference {
    fn start(stage: &Stage, chase: &Chase) -> Result<Self> {
        let stop = stage.session.stop;
        let mut twins = Twins::start(chase, Backing::Base, stage.trial.guests as usize, stop)?;
        let of_huge = (chase.guest.pages == Backing::Thp).then(|| {
            twins.against(&mut Twins::start(chase, Backing::Thp, 1, stop)?, chase.duration, stop)
        });
        Ok(Self { of_huge: of_huge.transpose()?, twins })
    }
}

pub fn run(stage: &mut Stage, chase: &Chase, arrivals: Arrivals) -> Result<()> {
    let (mut fleet, reference) = (Fleet::default(), Reference::start(stage, chase)?);
    stage.record(figures::GUESTS_FIT, 0.0);
    stage.begin_measuring()?;
    let outcome = admit_all(stage, &mut fleet, chase, arrivals, reference);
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

fn slowest(pairs: &[Pair]) -> f64 {
    pairs.iter().map(|pair| pair.own / pair.twin).fold(f64::MAX, f64::min)
}

fn admit_all(
    stage: &mut Stage,
    fleet: &mut Fleet,
    chase: &Chase,
    arrivals: Arrivals,
    Reference { mut twins, of_huge }: Reference,
) -> Result<()> {
    let (mut all_fit, mut filled, mut filling) = (true, Bytes::ZERO, 0.0);
    for count in 1..=stage.trial.guests as usize {
        let came = Instant::now();
        on_cpus(&cpus_for(chase, count - 1)?, || fleet.start(stage, chase))?;
        let patience = LEAST_PATIENCE.max(INTERVALS_TO_FILL * arrivals.every);
        let ready = fleet.wait_ready(stage, count - 1, patience)?;
        // Only guests that find the memory taken tell the arms apart.
        let promised = ready.filled_bytes.scale(count as f64);
        if stage.trial.host_memory.is_none_or(|limit| promised > limit) {
            (filled, filling) = (filled + ready.filled_bytes, filling + ready.fill_seconds);
            stage.record(figures::FILL, filled.as_mib() / filling);
        }
        let settling = arrivals.every.saturating_sub(came.elapsed() + chase.duration);
        if !settling.is_zero() {
            fleet.watch(stage, settling)?;
        }

        let mut pairs = twins.race(stage, fleet, chase.duration)?;
        // One slow spell may be the machine's noise. Two in a row count.
        if all_fit && slowest(&pairs) < arrivals.keep_speed {
            pairs = twins.race(stage, fleet, chase.duration)?;
        }
        let slowest = slowest(&pairs);
        tracing::debug!("{count} guests, the slowest at {:.1}% of its twin", 100.0 * slowest);
        stage.record(figures::SLOWEST, 100.0 * slowest);
        all_fit &= slowest >= arrivals.keep_speed;
        if all_fit {
            stage.record(figures::GUESTS_FIT, count as f64);
            if let Some(of_huge) = of_huge {
                stage.record(figures::HUGE_SPEED, 100.0 * ratio(&pairs) * of_huge);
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
