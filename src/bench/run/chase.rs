//! The run in which all pointer-chasing guests start at once.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::context::RunContext;
use super::guests::Guests;
use super::pinning::{cpus_for, on_cpus};
use super::twins::{Twins, ratio};
use crate::bench::experiment::trial::Chase;
use crate::bench::figures;
use crate::units::Bytes;

pub fn run(context: &mut RunContext, chase: &Chase) -> Result<()> {
    let count = context.trial.guests as usize;
    let mut guests = Guests::default();
    let start_twins = || Twins::start(chase, chase.guest.pages, count, context.session.stop);
    let twins = chase.twins.then(start_twins).transpose()?;
    (0..count).try_for_each(|at| match twins {
        Some(_) => on_cpus(&cpus_for(chase, at)?, || guests.start(context, chase)),
        None => guests.start(context, chase),
    })?;
    for at in 0..count {
        guests.wait_ready(context, at, Duration::MAX)?;
    }
    if !chase.warm_up.is_zero() {
        guests.watch(context, chase.warm_up)?;
    }
    context.begin_measuring()?;
    let last_guests_faults =
        |context: &RunContext| context.major_faults().map(|mut all| all.pop().unwrap_or(0));
    let (began, faults_before) = (Instant::now(), last_guests_faults(context)?);
    let speeds = match twins {
        None => guests.watch(context, chase.duration)?,
        Some(mut twins) => {
            let pairs = twins.alternate(context, &mut guests, chase.duration)?;
            context.record(figures::OF_TWINS, 100.0 * ratio(&pairs));
            pairs.iter().map(|pair| pair.own).collect()
        }
    };
    let measured = began.elapsed();
    context.end_measuring()?;
    context.record(figures::HOPS, speeds.iter().sum());
    context.record(figures::SLOWEST_HOPS, speeds.into_iter().fold(f64::MAX, f64::min));
    let faults = last_guests_faults(context)?.saturating_sub(faults_before);
    context.record(figures::LAST_GUEST_FAULTS, faults as f64);

    // Under a limit the kernel frees memory too, and it is no longer the arm's doing.
    if context.trial.host_memory.is_none() {
        let filled = chase.guest.filled().scale(count as f64);
        let freed = context.peak_memory().max(filled) - context.memcg().charge()?;
        let cold = filled - guests.used(context, measured)?;
        if cold > Bytes::ZERO {
            context.record(figures::COLD_FREED, 100.0 * freed.share_of(cold));
        }
    }
    guests.verify(context)
}
