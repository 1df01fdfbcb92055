//! A run whose guests each run the experiment's shell script, as processes or inside QEMU.

mod fleet;
mod guest;
mod timed;
mod twins;

use std::time::Duration;

use anyhow::Result;

pub use self::guest::whole_text;
use self::guest::{Guest, follow_all};
use super::context::{Role, RunContext};
use super::output;
use crate::bench::experiment::trial::Script;
use crate::bench::figures;

pub fn run(context: &mut RunContext, script: &Script) -> Result<()> {
    if let Some(fleet) = script.fleet {
        return fleet::run(context, script, fleet);
    }
    context.hold_controller(script.prepare_unmanaged)?;
    if script.twins {
        return twins::run(context, script);
    }
    context.run.speed.unit = script.speed_unit.clone();
    let mut guests = Guest::start_all(context, script, Role::Guest)?;
    let mut measuring = false;
    while guests.iter().any(|guest| !guest.exited) {
        if follow_all(context, script, &mut guests, Duration::MAX)? {
            context.record_speed(guests.iter().filter_map(|guest| guest.speed).sum());
        }
        if !measuring && guests.iter().any(|guest| guest.began.is_some()) {
            measuring = true;
            context.begin_measuring()?;
            context.hold_controller(false)?;
        }
        if guests.iter().all(|guest| guest.took.is_some()) {
            context.end_measuring()?;
        }
        guests.iter_mut().for_each(Guest::release);
    }

    let slowest = guests.iter().filter_map(|guest| guest.took).max().unwrap_or_default();
    context.record(figures::SECONDS, slowest.as_secs_f64());
    record_readings(context, script, &guests)
}

fn record_readings(context: &mut RunContext, script: &Script, guests: &[Guest]) -> Result<()> {
    let outputs: Vec<_> = guests.iter().map(|guest| guest.text.as_str()).collect();
    for reading in &script.readings {
        match output::read(reading, &outputs) {
            Err(_) if reading.optional => {}
            value => context.record(&reading.figure, value?),
        }
    }
    Ok(())
}
