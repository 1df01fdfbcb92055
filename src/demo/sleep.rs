//! A guest sleeps in swap and wakes under the real daemon. Its twin does so under the kernel alone.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::{DemoGuest, WINDOW, find};
use crate::daemon::ChildDaemon;
use crate::linux::journal::Journal;
use crate::linux::scratch::ScratchDir;
use crate::linux::signals::Stop;
use crate::memory::one_shot::OneShot;
use crate::units::{Bytes, show_duration};

/// A guest is asleep in swap once it holds no more than this share of its hot memory.
const ASLEEP: f64 = 0.15;
const SLEEP_TIMEOUT: Duration = Duration::from_secs(15);
const READ_EVERY: Duration = Duration::from_millis(10);

#[derive(Debug, Serialize)]
pub struct Wake {
    pub name: String,
    /// The charge of its cgroup while it slept.
    pub asleep_bytes: Bytes,
    /// To go once round its hot memory.
    pub first_pass_seconds: f64,
    pub twin_first_pass_seconds: f64,
}

/// Both must be at rest.
pub fn sleep_and_wake(
    [guest, twin]: &mut [DemoGuest; 2],
    journal: &Journal,
    state_dir: &Path,
    stop: &Stop,
) -> Result<Wake> {
    let dir = ScratchDir::create(journal, state_dir, "demo")?;
    let mut daemon = ChildDaemon::start(dir, |command, _| {
        let target = format!("pid:{}", guest.guest.pid());
        command.args([&target, "--cold-after", &show_duration(WINDOW)]);
        Ok(())
    })?;

    let began = Instant::now();
    for target in &find([&*twin])? {
        OneShot { target, window: WINDOW, tracker: None, stop }.reclaim(false, None)?;
    }
    while guest.charge()? > guest.hot.scale(ASLEEP) && began.elapsed() < SLEEP_TIMEOUT {
        stop.sleep(READ_EVERY)?;
    }
    stop.check()?;
    let is_running = daemon.process.try_wait()?.is_none();
    ensure!(is_running, "`overbook run` ended early\nSee `overbook doctor`.");
    let (asleep_bytes, first_pass_seconds) = (guest.charge()?, first_pass(guest, stop)?);
    // Its reads would hold up the twin's.
    drop(daemon);
    let twin_first_pass_seconds = first_pass(twin, stop)?;
    Ok(Wake { name: guest.name.clone(), asleep_bytes, first_pass_seconds, twin_first_pass_seconds })
}

fn first_pass(DemoGuest { guest, hot, .. }: &mut DemoGuest, stop: &Stop) -> Result<f64> {
    let (end, woke) = (guest.hops()?.hops + hot.0 / Bytes::kib(4).0, Instant::now());
    guest.set_duty(1.0)?;
    while guest.hops()?.hops < end {
        stop.sleep(READ_EVERY)?;
    }
    let took = woke.elapsed();
    guest.set_duty(0.0).map(|()| took.as_secs_f64())
}
