//! Takes one target through window after window of a dry run, on the caller's thread, for `assess`.
//!
//! The daemon extends a window, or keeps it open while others give. Here each ends on time, so that
//! all readings mean the same.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::executor::Executor;
use super::model::{Command, Look, Outcome, PulseCommand, SampleSize, TrackerKind};
use super::obstacle::Obstacle;
use super::one_shot::run_if_safe;
use super::policy::{
    ANSWER_TIMEOUT, Aim, BUSY_ROUND, Event, Goal, Grant, Lifecycle, Limits, Pulse, PulseEnd,
    Reason, Settings,
};
use super::projection::Projection;
use crate::linux::journal::Journal;
use crate::linux::signals::Stop;
use crate::targets::Target;
use crate::units::{Bytes, Pages};
use crate::vmm::Balloon;

/// The daemon's sample only has to show whether to act. This one has to say how much, so it has
/// more pages, and keeps more huge pages split to see how much of each is hot.
const SAMPLED_ONE_IN: u64 = 16;
const SAMPLED_PAGES: (u64, u64) = (256, 2048);
const SAMPLED_HUGE_PAGES: u64 = 64;
const KEPT_SPLIT: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Watched {
    pub tracker: TrackerKind,
    pub size: Bytes,
    /// Less than the window if that was cut short.
    pub age: Duration,
    pub projection: Projection,
    /// Whether some of its pages were paged out to measure.
    pub has_sample: bool,
    /// What the tracker has earned by the CPU time that it took.
    pub rest: Duration,
}

pub struct Watcher<'a> {
    target: &'a Target,
    executor: Executor,
    settings: Settings,
    deadlock_risk: Option<&'a str>,
    stop: &'a Stop,
}

impl<'a> Watcher<'a> {
    /// With a journal, the guest's balloon driver may be asked to send its figures.
    pub fn new(
        target: &'a Target,
        window: Duration,
        tracker: Option<TrackerKind>,
        journal: Option<Journal>,
        deadlock_risk: Option<&'a str>,
        stop: &'a Stop,
    ) -> Self {
        let limits = Limits { cold_after: window, ..Limits::default() };
        let settings = Settings { goal: Goal::DryRun, tracker, limits, ..Settings::default() };
        let mut executor = Executor::new(target);
        executor.journal = journal;
        Self { target, executor, settings, deadlock_risk, stop }
    }

    /// Once asked to stop, it gives what the window has shown so far, if anything.
    pub fn watch_one_window(&mut self) -> Result<Option<Watched>, Obstacle> {
        let watched = self.drive();
        let _ = self.executor.run(Command::Close);
        watched
    }

    fn drive(&mut self) -> Result<Option<Watched>, Obstacle> {
        let (mut lifecycle, began) = (Lifecycle::new(self.settings), Instant::now());
        let grant = Grant { to_measure: Bytes::MAX, ..Grant::default() };
        lifecycle.handle(Duration::ZERO, Event::Granted(grant));
        let window = self.settings.limits.cold_after;
        let (mut latest, mut protected) = (None, Bytes::ZERO);
        let (mut has_sample, mut rest) = (false, Duration::ZERO);
        while !self.stop.requested() && latest.is_none_or(|it: Watched| it.age < window) {
            let now = began.elapsed();
            let Some(command) = lifecycle.next(now) else {
                if let reason @ (Reason::Floor | Reason::SwapFull) = lifecycle.decision(now).reason
                {
                    return Err(Obstacle::Failed(format!(
                        "no sample of it may be paged out: {reason}\n\
                         Check its cgroup's memory.low and memory.min, and the room in swap."
                    )));
                }
                let _ = self.stop.sleep(lifecycle.wake_at().saturating_sub(now).min(window));
                continue;
            };
            let command = with_larger_sample(command, lifecycle.usage().mapped);
            has_sample |= command.takes_memory();
            let report = run_if_safe(&mut self.executor, command, &lifecycle, self.deadlock_risk)?;
            if let Outcome::Opened(_, earned) | Outcome::Looked(_, earned) = report.outcome {
                rest += earned;
            }
            match (command, &report.outcome, lifecycle.tracker()) {
                (_, Outcome::Checked(conditions), _) => protected = conditions.protected,
                (
                    Command::Look(Look { age, .. }),
                    Outcome::Looked(Some(reading), _),
                    Some(tracker),
                ) if age >= window / 8 => {
                    let overhead = lifecycle.overhead();
                    let projection = Projection::new(reading, age, protected - overhead, overhead);
                    let size = reading.footprint.size;
                    latest = Some(Watched { tracker, size, age, projection, has_sample, rest });
                }
                _ => {}
            }
            lifecycle.handle(began.elapsed(), Event::Answered(Ok(report)));
        }
        Ok(latest)
    }

    /// What a pulse would drop, by the guest's own figures. The balloon is never inflated.
    pub fn would_drop(&mut self, projection: &Projection) -> Result<Bytes> {
        let balloon = match self.executor.journal {
            Some(_) => {
                let balloon = self.ask_for_figures();
                self.executor.run(Command::Pulse(PulseCommand::End))?;
                balloon?
            }
            None => self.read_figures()?,
        };
        let Projection { resident, swapped, hot, margin, split_saving, .. } = *projection;
        let aim =
            Aim { hot: hot + margin, cold: split_saving, filled: resident + swapped, swapped };
        Ok(Pulse::would_drop(aim, balloon.size, &balloon.figures.ok_or(PulseEnd::NoFigures)?))
    }

    /// Changes nothing, so it works only where the manager has the guest send its figures.
    fn read_figures(&self) -> Result<Balloon> {
        /// Managers ask every 2 to 10 s.
        const MAX_AGE: u64 = 15;
        let vm = self.target.vm().context("it is no VM")?;
        let balloon = vm.find_balloon()?.read(&vm.process)?;
        // The stamp is the host's time of day.
        let now = jiff::Timestamp::now().as_second().unsigned_abs();
        match balloon.figures {
            Some(figures) if now.abs_diff(figures.stamp) <= MAX_AGE => Ok(balloon),
            _ => bail!("its guest sends no figures of its free memory; --balloon asks for them"),
        }
    }

    fn ask_for_figures(&mut self) -> Result<Balloon> {
        let mut ask = |command| match self.executor.run(Command::Pulse(command))?.outcome {
            Outcome::Balloon(balloon) => balloon.map_err(|why| anyhow!(why)),
            _ => bail!(PulseEnd::NoAnswer),
        };
        let stamp = |balloon: &Balloon| balloon.figures.map(|it| it.stamp);
        let (old, began) = (stamp(&ask(PulseCommand::Begin)?), Instant::now());
        while began.elapsed() < ANSWER_TIMEOUT && self.stop.sleep(2 * BUSY_ROUND).is_ok() {
            let balloon = ask(PulseCommand::Read)?;
            if stamp(&balloon) != old {
                return Ok(balloon);
            }
        }
        bail!(match old {
            _ if self.stop.requested() => PulseEnd::Interrupted,
            Some(_) => PulseEnd::Stale,
            None => PulseEnd::NoFigures,
        })
    }
}

fn with_larger_sample(command: Command, resident: Bytes) -> Command {
    match command {
        Command::Open(Some(_)) => {
            let (least, most) = SAMPLED_PAGES;
            let pages = Pages((resident.pages().0 / SAMPLED_ONE_IN).clamp(least, most));
            Command::Open(Some(SampleSize { pages, huge_pages: SAMPLED_HUGE_PAGES }))
        }
        Command::Look(look) => Command::Look(Look { keep_split: Some(KEPT_SPLIT), ..look }),
        other => other,
    }
}
