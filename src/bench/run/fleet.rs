//! The pointer-chasing guests of one run: asking them, and noticing one that has collapsed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::stage::{Role, Stage};
use crate::bench::experiment::trial::Chase;
use crate::bench::figures;
use crate::linux::signals::Interrupted;
use crate::load::guest::{Guest, GuestSpec, Ready, Speed};
use crate::units::{Bytes, show_duration};

const READ_EVERY: Duration = Duration::from_millis(500);
/// A guest that stays under this share of its best speed for this long is thrashing, and leaving
/// it to that can take the host down.
const COLLAPSE_SHARE: f64 = 0.01;
const COLLAPSE_TIME: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
#[error("guest {guest} collapsed: {how}")]
pub struct Collapsed {
    guest: usize,
    how: String,
}

pub fn spec(chase: &Chase, number: u32) -> GuestSpec {
    GuestSpec { name: Some(Role::Guest.name(number)), seed: number.into(), ..chase.guest.clone() }
}

struct Member {
    guest: Guest,
    last: Speed,
    best: f64,
    last_well: Instant,
}

/// The guests of one run, in the order of their coming.
#[derive(Default)]
pub struct Fleet(Vec<Member>);

impl Fleet {
    pub fn start(&mut self, stage: &mut Stage, chase: &Chase) -> Result<()> {
        let mut command = spec(chase, self.0.len() as u32 + 1).command();
        stage.admit(Role::Guest, &mut command)?;
        stage.run.speed.unit = "hops/s".into();
        stage.run.values.entry(figures::DEATHS.into()).or_default();
        let guest = Guest::start(command)?;
        self.0.push(Member { guest, last: Speed::default(), best: 0.0, last_well: Instant::now() });
        Ok(())
    }

    /// Tells a guest that has stopped answering from one that has died.
    fn ask<T>(
        &mut self,
        stage: &mut Stage,
        at: usize,
        patience: Duration,
        question: impl FnOnce(&mut Guest) -> Result<T>,
    ) -> Result<T> {
        let (guest, asked) = (&mut self.0[at].guest, Instant::now());
        guest.timeout = patience.min(stage.time_left());
        question(guest).or_else(|error| {
            stage.check()?;
            if asked.elapsed() >= patience {
                let how = format!("it gave no answer in {}", show_duration(patience));
                bail!(Collapsed { guest: at + 1, how });
            }
            if !error.is::<Interrupted>() {
                *stage.run.values.entry(figures::DEATHS.into()).or_default() += 1.0;
            }
            Err(error).with_context(|| format!("guest {}", at + 1))
        })
    }

    pub fn wait_ready(
        &mut self,
        stage: &mut Stage,
        at: usize,
        patience: Duration,
    ) -> Result<Ready> {
        let stop = stage.session.stop;
        let ready = self.ask(stage, at, patience, |guest| guest.wait_ready(stop))?;
        self.0[at].last_well = Instant::now();
        Ok(ready)
    }

    fn read(&mut self, stage: &mut Stage) -> Result<Vec<Speed>> {
        (0..self.0.len()).map(|at| self.ask(stage, at, 5 * COLLAPSE_TIME, Guest::hops)).collect()
    }

    /// Lets the guests run for `time`, and gives each one's speed over it.
    pub fn watch(&mut self, stage: &mut Stage, time: Duration) -> Result<Vec<f64>> {
        let (first, end) = (self.read(stage)?, Instant::now() + time);
        self.0.iter_mut().zip(&first).for_each(|(member, first)| member.last = *first);
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            // Equal steps: a sliver at the end would read as a wild speed.
            stage
                .session
                .stop
                .sleep(left.div_f64(left.div_duration_f64(READ_EVERY).round().max(1.0)))?;
            stage.check()?;
            let mut total = 0.0;
            for (at, now) in self.read(stage)?.into_iter().enumerate() {
                total += self.0[at].observe(now).map_err(|how| Collapsed { guest: at + 1, how })?;
            }
            stage.record_speed(total.round());
        }
        Ok(self.0.iter().zip(&first).map(|(member, first)| member.last.since(first)).collect())
    }

    pub fn set_duty(&mut self, stage: &mut Stage, duty: f64) -> Result<()> {
        let patience = 5 * COLLAPSE_TIME;
        (0..self.0.len()).try_for_each(|at| self.ask(stage, at, patience, |it| it.set_duty(duty)))
    }

    /// What the guests truly touched in the last `window`.
    pub fn used(&mut self, stage: &mut Stage, window: Duration) -> Result<Bytes> {
        (0..self.0.len()).map(|at| self.ask(stage, at, Duration::MAX, |it| it.used(window))).sum()
    }

    /// One guest at a time, each making room for the next as it goes.
    pub fn verify(mut self, stage: &mut Stage) -> Result<()> {
        stage.wind_down()?;
        (0..self.0.len())
            .try_for_each(|at| self.ask(stage, at, Duration::MAX, |it| it.set_duty(0.0)))?;
        while let Some(at) = self.0.len().checked_sub(1) {
            let found = self.ask(stage, at, Duration::MAX, Guest::verify)?;
            let (guest, bad) = (at + 1, found.bad_pages);
            ensure!(bad == 0, "{bad} of guest {guest}'s {} pages came back wrong", found.pages);
            self.0.pop();
        }
        Ok(())
    }
}

impl Member {
    fn observe(&mut self, now: Speed) -> Result<f64, String> {
        let speed = now.since(&self.last);
        self.last = now;
        self.best = self.best.max(speed);
        if speed >= COLLAPSE_SHARE * self.best {
            self.last_well = Instant::now();
        }
        match self.last_well.elapsed() {
            slow if slow > COLLAPSE_TIME => Err(format!(
                "it ran at under {}% of its best speed for {}",
                100.0 * COLLAPSE_SHARE,
                show_duration(slow)
            )),
            _ => Ok(speed),
        }
    }
}
