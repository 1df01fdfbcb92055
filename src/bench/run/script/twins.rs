//! A script's guests against their twins, which do the same work under a limit of the same size,
//! with no controller. They take turns, so the clocks inside are wrong, and only the time that each
//! side was let run counts.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::guest::{Guest, follow_all};
use crate::bench::experiment::trial::Script;
use crate::bench::figures;
use crate::bench::run::context::{Role, RunContext};
use crate::bench::run::twins::TURN;

pub fn run(context: &mut RunContext, script: &Script) -> Result<()> {
    let mut all = Guest::start_all(context, script, Role::Guest)?;
    all.extend(Guest::start_all(context, script, Role::Twin)?);
    while all.iter().any(|guest| guest.began.is_none()) {
        follow_all(context, script, &mut all, Duration::MAX)?;
        all.iter().filter(|guest| guest.began.is_some()).try_for_each(|ready| ready.hold(true))?;
    }
    all.iter_mut().try_for_each(Guest::allow_run)?;

    context.begin_measuring()?;
    context.hold_controller(false)?;
    let (guests, twins) = all.split_at_mut(context.trial.guests as usize);
    let (mut own_time, mut twins_time) = (Duration::ZERO, Duration::ZERO);
    while !(are_done(guests) && are_done(twins)) {
        own_time += turn(context, script, guests)?;
        if are_done(guests) {
            // Before their memory is freed, or looks idle.
            context.end_measuring()?;
        }
        context.hold_controller(true)?;
        twins_time += turn(context, script, twins)?;
        context.hold_controller(false)?;
    }
    context.record(figures::OF_TWINS, 100.0 * twins_time.div_duration_f64(own_time));

    all.iter_mut().for_each(Guest::release);
    all.iter().try_for_each(|guest| guest.hold(false))?;
    while all.iter().any(|guest| !guest.exited) {
        follow_all(context, script, &mut all, Duration::MAX)?;
    }
    Ok(())
}

fn are_done(side: &[Guest]) -> bool {
    side.iter().all(|guest| guest.took.is_some())
}

/// Lets one side run, unless it is done, and gives for how long it did.
fn turn(context: &mut RunContext, script: &Script, side: &mut [Guest]) -> Result<Duration> {
    if are_done(side) {
        return Ok(Duration::ZERO);
    }
    let began = Instant::now();
    side.iter().try_for_each(|guest| guest.hold(false))?;
    while let Some(left) = TURN.checked_sub(began.elapsed()).filter(|_| !are_done(side)) {
        follow_all(context, script, side, left)?;
    }
    side.iter().try_for_each(|guest| guest.hold(true))?;
    Ok(began.elapsed())
}
