//! What surrounds the guests of one run: their cgroups, the arm's controller, and the measuring.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Session;
use super::controller::Running;
use super::monitor::{Counters, Monitor};
use crate::bench::experiment::trial::Trial;
use crate::bench::figures;
use crate::bench::record::Run;
use crate::linux::memcg::Memcg;
use crate::linux::meminfo::MemInfo;
use crate::linux::root::Root;
use crate::linux::scratch::ScratchCgroup;
use crate::units::{Bytes, show_duration};

/// Its fields are dropped in this order: first whatever reads the cgroups.
pub struct Stage<'a> {
    pub session: &'a Session<'a>,
    pub trial: &'a Trial,
    /// Filled in as the run goes.
    pub run: Run,
    began: Instant,
    window: Option<(Counters, Option<Duration>)>,
    monitor: Monitor,
    controller: Option<Running>,
    guests: Vec<ScratchCgroup>,
    host: ScratchCgroup,
}

impl<'a> Stage<'a> {
    pub fn new(session: &'a Session, trial: &'a Trial) -> Result<Self> {
        let host = ScratchCgroup::create(&session.journal, "bench")?;
        if let Some(limit) = trial.host_memory {
            host.limit(limit)?;
        }
        let controller = Running::start(&trial.controller, host.memcg(), session)?;
        let began = Instant::now();
        let monitor = Monitor::start(host.memcg(), began)?;
        let (run, window, guests) = (Run::default(), None, Vec::new());
        Ok(Self { session, trial, run, began, window, monitor, controller, guests, host })
    }

    pub fn memcg(&self) -> &Memcg {
        self.host.memcg()
    }

    /// Makes `command` start in a cgroup of its own, as the next guest.
    pub fn admit(&mut self, command: &mut Command) -> Result<()> {
        let cgroup = self.host.child(&guest_name(self.guests.len() as u32 + 1))?;
        cgroup.enclose(command)?;
        self.guests.push(cgroup);
        Ok(())
    }

    pub fn time_left(&self) -> Duration {
        self.trial.time_limit.saturating_sub(self.began.elapsed())
    }

    /// Fails once the run should not go on. Call it often.
    pub fn check(&mut self) -> Result<()> {
        self.session.stop.check()?;
        let limit = show_duration(self.trial.time_limit);
        ensure!(!self.time_left().is_zero(), "it ran past its time_limit of {limit}");
        self.controller.as_mut().map_or(Ok(()), Running::check)
    }

    pub fn hold_controller(&self, held: bool) -> Result<()> {
        self.controller.as_ref().map_or(Ok(()), |controller| controller.hold(held))
    }

    pub fn record(&mut self, figure: &str, value: f64) {
        self.run.values.insert(figure.into(), value);
    }

    pub fn record_speed(&mut self, speed: f64) {
        self.run.speed.points.push((self.began.elapsed().as_secs_f64(), speed));
    }

    fn controller_cpu(&self) -> Option<Duration> {
        self.controller.as_ref().map_or(Some(Duration::ZERO), Running::cpu_time)
    }

    /// Starts the time that the figures beside the result are counted over.
    pub fn begin_measuring(&mut self) -> Result<()> {
        self.window = Some((self.monitor.counters()?, self.controller_cpu()));
        Ok(())
    }

    pub fn end_measuring(&mut self) -> Result<()> {
        let Some((start, cpu_at_start)) = self.window.take() else { return Ok(()) };
        let seconds = start.at.elapsed().as_secs_f64();
        self.run.values.extend(self.monitor.figures_since(&start)?);
        if let Some((from, to)) = cpu_at_start.zip(self.controller_cpu()) {
            let cpu = to.saturating_sub(from).as_secs_f64();
            let gib = self.monitor.peak().share_of(Bytes::gib(1));
            self.record(figures::OVERBOOK_CPU, cpu);
            self.record(figures::OVERBOOK_CPU_PER_GIB, 100.0 * cpu / seconds / gib);
        }
        Ok(())
    }

    pub fn peak_memory(&self) -> Bytes {
        self.monitor.peak()
    }

    /// Ends the measured part. Checking every page would thrash under the limit, so that goes too,
    /// if the host has the memory.
    pub fn wind_down(&mut self) -> Result<()> {
        self.end_measuring()?;
        self.monitor.stop();
        self.controller.take().map_or(Ok(()), Running::stop)?;
        if let Some(limit) = self.trial.host_memory {
            self.host.limit(limit + MemInfo::read(&Root::host())?.available.scale(0.5))?;
        }
        Ok(())
    }

    pub fn finish(mut self, outcome: Result<()>) -> Run {
        let wound_down = self.wind_down();
        let mut run = self.run;
        run.failure = outcome.and(wound_down).err().map(|error| format!("{error:#}"));
        run.timeline = thinned(self.monitor.timeline());
        run.speed.points = thinned(run.speed.points);
        run
    }
}

pub fn guest_name(number: u32) -> String {
    format!("guest-{number}")
}

/// A run of hours is stored with no more points than a plot can show.
fn thinned<T>(points: Vec<T>) -> Vec<T> {
    const MOST_POINTS: usize = 600;
    let step = points.len().div_ceil(MOST_POINTS).max(1);
    points.into_iter().step_by(step).collect()
}
