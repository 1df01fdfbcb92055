//! Guests arrive one by one in a fixed amount of memory. How many fit?

use std::time::{Duration, Instant};

use anyhow::Result;

use super::context::RunContext;
use super::guests::{Collapsed, Guests};
use super::pinning::{cpus_for, on_cpus};
use super::twins::{Pair, Twins, ratio};
use crate::bench::experiment::trial::{Arrivals, Chase};
use crate::bench::figures;
use crate::load::guest::Backing;
use crate::units::Bytes;

/// A guest has this many intervals to fill its memory in, and at least `MIN_FILL_TIMEOUT`.
const INTERVALS_TO_FILL: u32 = 3;
const MIN_FILL_TIMEOUT: Duration = Duration::from_secs(15);

struct Reference {
    /// In base pages, since a guest that has been split cannot keep its huge-page speed.
    twins: Twins,
    /// Their speed as a share of that in huge pages, where the guests have those.
    of_huge: Option<f64>,
}

impl Reference {
    fn start(context: &RunContext, chase: &Chase) -> Result<Self> {
        let stop = context.session.stop;
        let mut twins = Twins::start(chase, Backing::Base, context.trial.guests as usize, stop)?;
        let of_huge = (chase.guest.pages == Backing::Thp).then(|| {
            twins.against(&mut Twins::start(chase, Backing::Thp, 1, stop)?, chase.duration, stop)
        });
        Ok(Self { of_huge: of_huge.transpose()?, twins })
    }
}

pub fn run(context: &mut RunContext, chase: &Chase, arrivals: Arrivals) -> Result<()> {
    let (mut guests, reference) = (Guests::default(), Reference::start(context, chase)?);
    context.record(figures::GUESTS_FIT, 0.0);
    context.begin_measuring()?;
    let outcome = start_one_by_one(context, &mut guests, chase, arrivals, reference);
    // While the guests still hold their memory.
    context.end_measuring()?;
    match outcome {
        // That is the answer being looked for. But a guest in that state can't be checked.
        Err(error) if error.is::<Collapsed>() => {
            context.record(figures::SLOWEST, 0.0);
            context.run.remark = Some(error.to_string());
            Ok(())
        }
        outcome => outcome.and_then(|()| guests.verify(context)),
    }
}

fn slowest(pairs: &[Pair]) -> f64 {
    pairs.iter().map(|pair| pair.own / pair.twin).fold(f64::MAX, f64::min)
}

fn start_one_by_one(
    context: &mut RunContext,
    guests: &mut Guests,
    chase: &Chase,
    arrivals: Arrivals,
    Reference { mut twins, of_huge }: Reference,
) -> Result<()> {
    let (mut all_fit, mut filled, mut filling) = (true, Bytes::ZERO, 0.0);
    for count in 1..=context.trial.guests as usize {
        let came = Instant::now();
        on_cpus(&cpus_for(chase, count - 1)?, || guests.start(context, chase))?;
        let timeout = MIN_FILL_TIMEOUT.max(INTERVALS_TO_FILL * arrivals.every);
        let ready = guests.wait_ready(context, count - 1, timeout)?;
        // Only guests that find the memory taken tell the arms apart.
        let promised = ready.filled_bytes.scale(count as f64);
        if context.trial.host_memory.is_none_or(|limit| promised > limit) {
            (filled, filling) = (filled + ready.filled_bytes, filling + ready.fill_seconds);
            context.record(figures::FILL, filled.as_mib() / filling);
        }
        let settling = arrivals.every.saturating_sub(came.elapsed() + chase.duration);
        if !settling.is_zero() {
            guests.watch(context, settling)?;
        }

        let mut pairs = twins.alternate(context, guests, chase.duration)?;
        // One slow spell may be the machine's noise. Two in a row count.
        if all_fit && slowest(&pairs) < arrivals.keep_speed {
            pairs = twins.alternate(context, guests, chase.duration)?;
        }
        let slowest = slowest(&pairs);
        tracing::debug!("{count} guests, the slowest at {:.1}% of its twin", 100.0 * slowest);
        context.record(figures::SLOWEST, 100.0 * slowest);
        all_fit &= slowest >= arrivals.keep_speed;
        if all_fit {
            context.record(figures::GUESTS_FIT, count as f64);
            if let Some(of_huge) = of_huge {
                context.record(figures::HUGE_SPEED, 100.0 * ratio(&pairs) * of_huge);
            }
        }
        if slowest < arrivals.stop_below {
            return Ok(());
        }
    }
    if all_fit {
        context.run.remark =
            Some(format!("all {} guests fit, so more might have", context.trial.guests));
    }
    Ok(())
}
