//! Guests that replay traces side by side: how much memory each holds, and how long it waits.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::context::RunContext;
use super::guests::Guests;
use crate::bench::experiment::trial::Replays;
use crate::bench::figures::{self, of_role};
use crate::units::Bytes;

const SIXTH_MINUTE: Range<Duration> = Duration::from_secs(300)..Duration::from_secs(360);

pub fn run(context: &mut RunContext, replays: &Replays) -> Result<()> {
    let mut guests = Guests::default();
    for (at, (_, spec)) in replays.guests.iter().enumerate() {
        guests.start_spec(context, spec, 0.0)?;
        guests.wait_ready(context, at, Duration::MAX)?;
        context.limit_guest(at)?;
    }
    context.begin_measuring()?;
    guests.set_duty(context, 1.0)?;

    let (began, half) = (Instant::now(), replays.duration / 2);
    // Each guest's charge, by the time of the trace.
    let mut charges: Vec<(Duration, Vec<Bytes>)> = Vec::new();
    let mut watch_until = |context: &mut RunContext, end| -> Result<_> {
        while began.elapsed() * replays.speed_up < end {
            context.session.stop.sleep(Duration::from_secs(1) / replays.speed_up)?;
            context.check()?;
            charges.push((began.elapsed() * replays.speed_up, context.charges()?));
        }
        Ok((guests.read(context)?, context.major_faults()?))
    };
    let (at_half, faults_at_half) = watch_until(context, half)?;
    let (at_end, faults) = watch_until(context, replays.duration)?;
    context.end_measuring()?;

    for (at, (role, spec)) in replays.guests.iter().enumerate() {
        let mean_mib = |times: Range<Duration>| {
            let within = charges.iter().filter(|(time, _)| times.contains(time));
            let mib: Vec<f64> = within.map(|(_, each)| each[at].as_mib()).collect();
            mib.iter().sum::<f64>() / mib.len() as f64
        };
        let waits = at_end[at].waits.unwrap_or_default();
        // Of the trace, so that the same waits are the same share on a faster clock.
        let seconds =
            waits.replayed_seconds - at_half[at].waits.unwrap_or_default().replayed_seconds;
        let held = mean_mib(half..Duration::MAX);
        // A run that ends before the sixth minute has no mean for it, and such a figure is dropped.
        for (figure, value) in [
            (figures::HELD, held),
            (figures::SAVED, 100.0 * (1.0 - held / spec.ram().as_mib())),
            (figures::WAITED, 100.0 * waits.period_seconds / seconds as f64),
            (figures::LONGEST_WAIT, waits.period_longest_seconds),
            (figures::MAJOR_FAULTS, faults[at].saturating_sub(faults_at_half[at]) as f64),
            (figures::LONGEST_WAIT_OF_RUN, waits.longest_seconds),
            (figures::SIXTH_MINUTE, mean_mib(SIXTH_MINUTE)),
        ] {
            context.record(&of_role(*role, figure), value);
        }
    }
    guests.verify(context)
}
