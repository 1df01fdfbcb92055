//! A run whose guests each run the experiment's shell script, as processes or inside QEMU.

mod guest;
mod race;

use std::time::Duration;

use anyhow::Result;

pub use self::guest::whole_text;
use self::guest::{Guest, follow_all};
use super::output;
use super::stage::{Role, Stage};
use crate::bench::experiment::trial::Script;
use crate::bench::figures;

pub fn run(stage: &mut Stage, script: &Script) -> Result<()> {
    if script.twins {
        return race::run(stage, script);
    }
    stage.run.speed.unit = script.speed_unit.clone();
    let mut guests = Guest::start_all(stage, script, Role::Guest)?;
    let mut measuring = false;
    while guests.iter().any(|guest| !guest.exited) {
        if follow_all(stage, script, &mut guests, Duration::MAX)? {
            stage.record_speed(guests.iter().filter_map(|guest| guest.speed).sum());
        }
        if !measuring && guests.iter().any(|guest| guest.began.is_some()) {
            measuring = true;
            stage.begin_measuring()?;
        }
        if guests.iter().all(|guest| guest.took.is_some()) {
            stage.end_measuring()?;
        }
        guests.iter_mut().for_each(Guest::release);
    }

    let slowest = guests.iter().filter_map(|guest| guest.took).max().unwrap_or_default();
    stage.record(figures::SECONDS, slowest.as_secs_f64());
    let outputs: Vec<_> = guests.iter().map(|guest| guest.text.as_str()).collect();
    for reading in &script.readings {
        match output::read(reading, &outputs) {
            Err(_) if reading.optional => {}
            value => stage.record(&reading.figure, value?),
        }
    }
    Ok(())
}
