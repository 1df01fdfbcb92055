//! Takes one target through a single window on the caller's thread, for `wss`, `reclaim` and `demo`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::executor::Executor;
use super::heat::Picks;
use super::model::{Command, Outcome, PulseCommand, Report, TrackerKind};
use super::obstacle::Obstacle;
use super::occupancy::Occupancy;
use super::policy::{
    BUSY_ROUND, Drops, Ended, Event, Goal, Grant, Lifecycle, Limits, SHORT_RATE, Settings,
};
use super::pools::{DEFAULT_KEEP_FREE, Pool};
use super::reading::{Footprint, Reading};
use super::swap::Swap;
use crate::linux::journal::Journal;
use crate::linux::root::Root;
use crate::linux::signals::{Interrupted, Stop};
use crate::targets::Target;
use crate::units::Bytes;

#[derive(Clone, Debug)]
pub struct Measured {
    pub tracker: TrackerKind,
    /// From before anything was evicted.
    pub reading: Reading,
    /// Where memory was in use. Empty unless the tracker took a sample.
    pub picks: Picks,
}

#[derive(Clone, Debug)]
pub struct Reclaimed {
    pub measured: Measured,
    /// What the host got back.
    pub freed: Bytes,
    /// What left the target but waits in the swap cache, for the kernel to drop when it needs to.
    pub reclaimable: Bytes,
    pub drops: Drops,
    pub left: Footprint,
    pub refaults: u64,
    /// An obstacle if swap filled, or became unsafe, midway.
    pub ended: Result<Ended, Obstacle>,
}

pub struct OneShot<'a> {
    pub target: &'a Target,
    /// Memory that is idle for this long is cold.
    pub window: Duration,
    pub tracker: Option<TrackerKind>,
    pub stop: &'a Stop,
}

impl OneShot<'_> {
    pub fn measure(&self) -> Result<Measured> {
        let (mut executor, mut lifecycle) =
            (Executor::new(self.target), self.lifecycle(Goal::Measure, false));
        Ok(self.drive(&mut lifecycle, &mut executor, |_, _, _| Ok(()))?.0)
    }

    /// Measures, then takes what was idle throughout, at the pace and budgets of a shortage.
    /// With a journal for it, the guest's balloon is pulsed first.
    pub fn reclaim(&self, split_huge: bool, balloon: Option<Journal>) -> Result<Reclaimed> {
        let (mut lifecycle, mut before) =
            (self.lifecycle(Goal::Reclaim { split_huge }, balloon.is_some()), None);
        let mut executor = Executor::new(self.target);
        executor.journal = balloon;
        let (mut held, mut taken) = (Bytes::ZERO, Bytes::ZERO);
        let driven = self.drive(&mut lifecycle, &mut executor, |executor, command, report| {
            let fall = std::mem::replace(&mut held, report.usage.held) - report.usage.held;
            match command {
                Command::Attach(_) => {
                    before = Some(Occupancy::now(self.target, executor.backend()?)?)
                }
                _ if command.takes_memory() => taken += fall,
                _ => {}
            }
            Ok(())
        });
        // However it ended, the guest gets back its size and what its cgroup protects, and hot huge
        // pages are not left split.
        let mut drops = lifecycle.drops().clone();
        if let Ok(Report { outcome: Outcome::Dropped { bytes, .. }, .. }) =
            executor.run(Command::Pulse(PulseCommand::End))
        {
            drops.total += bytes;
        }
        if let Ok(Report { written, usage, .. }) = executor.run(Command::Close) {
            lifecycle.note_overshoot(Command::Close, written, &usage);
        }
        if lifecycle.overshoot() > Bytes::ZERO {
            let read = Command::Prefetch { bytes: lifecycle.overshoot(), is_guess: false };
            let _ = [Command::BeginPrefetch, read, Command::EndPrefetch]
                .into_iter()
                .try_for_each(|command| executor.run(command).map(drop));
        }
        let is_advancing = |report: Report| report.outcome == Outcome::Advanced;
        while split_huge && executor.run(Command::Collapse).is_ok_and(is_advancing) {}

        let ((measured, ended), before) = (driven?, before.context("it was never attached")?);
        let after = Occupancy::now(self.target, executor.backend()?)?;
        // From Linux 6.12 the kernel drops the zeros in a huge page that it splits.
        let zeros = taken - (after.footprint.swapped - before.footprint.swapped);
        let zeros = zeros.min(before.footprint.huge - after.footprint.huge);
        let by_us = (drops.total + zeros).min(before.filled() - after.filled());
        let (freed, reclaimable) = after.gain_since(&before, by_us);
        Ok(Reclaimed {
            measured,
            freed,
            reclaimable,
            drops,
            left: after.footprint,
            refaults: lifecycle.totals().1.refaults,
            ended,
        })
    }

    fn lifecycle(&self, goal: Goal, balloon: bool) -> Lifecycle {
        let limits = Limits { cold_after: self.window, ..Limits::default() };
        Lifecycle::new(Settings {
            goal,
            tracker: self.tracker,
            limits,
            balloon,
            ..Settings::default()
        })
    }

    fn drive(
        &self,
        lifecycle: &mut Lifecycle,
        executor: &mut Executor,
        mut observe: impl FnMut(&Executor, Command, &Report) -> Result<()>,
    ) -> Result<(Measured, Result<Ended, Obstacle>)> {
        let (began, mut next_round, mut reading) = (Instant::now(), Duration::ZERO, None);
        let risk = Swap::read(&Root::host())?.deadlock_risk(&Root::host());
        let mut has_waited = false;
        let ended = loop {
            let now = began.elapsed();
            if now >= next_round {
                next_round = now + BUSY_ROUND;
                lifecycle.handle(
                    now,
                    Event::Granted(Grant::of(SHORT_RATE.scale(BUSY_ROUND.as_secs_f64()))),
                );
            }
            if self.stop.requested() {
                break Ok(Ended::Interrupted);
            }
            let Some(command) = lifecycle.next(now) else {
                match lifecycle.ended() {
                    Some(ended) => break Ok(ended),
                    None => drop(
                        self.stop.sleep(lifecycle.wake_at().min(next_round).saturating_sub(now)),
                    ),
                }
                continue;
            };
            let report = match run_if_safe(executor, command, lifecycle, risk.as_deref()) {
                Err(obstacle) if reading.is_some() && obstacle.concerns_swap() => {
                    break Err(obstacle);
                }
                Err(obstacle @ (Obstacle::MeasuredByAnother | Obstacle::Merged))
                    if command != Command::Attach(lifecycle.settings().plan()) =>
                {
                    if !std::mem::replace(&mut has_waited, true) {
                        let cause = obstacle.to_string();
                        tracing::info!(
                            "{}: its window begins later: {}",
                            self.target,
                            cause.lines().next().unwrap_or_default()
                        );
                    }
                    lifecycle.handle(began.elapsed(), Event::Answered(Err(obstacle)));
                    continue;
                }
                answer => answer?,
            };
            if let (Command::Look(look), Outcome::Looked(seen, _)) = (command, &report.outcome)
                && look.age >= self.window
            {
                reading = seen.clone();
            }
            observe(executor, command, &report)?;
            lifecycle.handle(began.elapsed(), Event::Answered(Ok(report)));
        };
        let (tracker, reading) = lifecycle.tracker().zip(reading).ok_or(Interrupted)?;
        Ok((Measured { tracker, reading, picks: executor.picks().clone() }, ended))
    }
}

/// Writes nothing to swap that has a `deadlock_risk` while memory is short.
pub(super) fn run_if_safe(
    executor: &mut Executor,
    command: Command,
    lifecycle: &Lifecycle,
    deadlock_risk: Option<&str>,
) -> Result<Report, Obstacle> {
    let is_short =
        |pool: &Pool| pool.level().is_ok_and(|it| it.free < DEFAULT_KEEP_FREE.of(it.capacity));
    match deadlock_risk.filter(|_| command.takes_memory() && lifecycle.pools().iter().any(is_short))
    {
        Some(risk) => Err(Obstacle::UnsafeSwap(risk.into())),
        None => executor.run(command),
    }
}
