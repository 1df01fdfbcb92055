//! The run in which all pointer-chasing guests start at once.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::fleet::Fleet;
use super::pinning::{cpus_for, on_cpus};
use super::stage::Stage;
use super::twins::{Twins, ratio};
use crate::bench::experiment::trial::Chase;
use crate::bench::figures;
use crate::units::Bytes;

pub fn run(stage: &mut Stage, chase: &Chase) -> Result<()> {
    let count = stage.trial.guests as usize;
    let mut fleet = Fleet::default();
    let start_twins = || Twins::start(chase, chase.guest.pages, count, stage.session.stop);
    let twins = chase.twins.then(start_twins).transpose()?;
    (0..count).try_for_each(|at| match twins {
        Some(_) => on_cpus(&cpus_for(chase, at)?, || fleet.start(stage, chase)),
        None => fleet.start(stage, chase),
    })?;
    for at in 0..count {
        fleet.wait_ready(stage, at, Duration::MAX)?;
    }
    if !chase.warm_up.is_zero() {
        fleet.watch(stage, chase.warm_up)?;
    }
    stage.begin_measuring()?;
    let began = Instant::now();
    let speed = match twins {
        None => fleet.watch(stage, chase.duration)?.iter().sum(),
        Some(mut twins) => {
            let pairs = twins.race(stage, &mut fleet, chase.duration)?;
            stage.record(figures::OF_TWINS, 100.0 * ratio(&pairs));
            pairs.iter().map(|pair| pair.own).sum()
        }
    };
    let measured = began.elapsed();
    stage.end_measuring()?;
    stage.record(figures::HOPS, speed);

    // Under a limit the kernel frees memory too, and it is no longer the arm's doing.
    if stage.trial.host_memory.is_none() {
        let filled = chase.guest.filled().scale(count as f64);
        let freed = stage.peak_memory().max(filled) - stage.memcg().charge()?;
        let cold = filled - fleet.used(stage, measured)?;
        if cold > Bytes::ZERO {
            stage.record(figures::COLD_FREED, 100.0 * freed.share_of(cold));
        }
    }
    fleet.verify(stage)
}
