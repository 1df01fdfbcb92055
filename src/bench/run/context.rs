//! What surrounds the guests of one run: their cgroups, the arm's controller, and the measuring.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Session;
use super::controller::Running;
use super::monitor::{Counters, Monitor};
use super::stat_flush::StatFlusher;
use crate::bench::experiment::trial::Trial;
use crate::bench::figures;
use crate::bench::record::Run;
use crate::linux::memcg::Memcg;
use crate::linux::meminfo::MemInfo;
use crate::linux::root::Root;
use crate::linux::scratch::{ScratchCgroup, ScratchDir};
use crate::units::{Bytes, show_duration};

#[derive(Clone, Copy)]
pub enum Role {
    Guest,
    /// Out of the controller's reach, and of the figures.
    Twin,
}

impl Role {
    pub fn name(self, number: u32) -> String {
        format!("{self}-{number}")
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Guest => "guest",
            Self::Twin => "twin",
        })
    }
}

/// A cgroup that stands for a host, and one below it for each guest. Those are dropped first.
struct Host {
    _stat_flusher: Option<StatFlusher>,
    guests: Vec<ScratchCgroup>,
    whole: ScratchCgroup,
}

impl Host {
    fn new(session: &Session, trial: &Trial) -> Result<Self> {
        let whole = ScratchCgroup::create(&session.journal, "bench")?;
        trial.host_memory.map_or(Ok(()), |limit| whole.limit(limit))?;
        let stat_flusher =
            trial.has_limit().then(|| StatFlusher::start(whole.memcg().clone())).transpose()?;
        Ok(Self { _stat_flusher: stat_flusher, guests: Vec::new(), whole })
    }
}

/// Its fields are dropped in this order: first whatever reads the cgroups.
pub struct RunContext<'a> {
    pub session: &'a Session<'a>,
    pub trial: &'a Trial,
    /// Filled in as the run goes.
    pub run: Run,
    /// Of each guest, in the order of their coming, where they have their own.
    limits: Vec<Bytes>,
    began: Instant,
    window: Option<(Counters, Option<Duration>)>,
    monitor: Monitor,
    controller: Option<Running>,
    host: Host,
    twins_host: Option<Host>,
    dirs: Vec<ScratchDir>,
}

impl<'a> RunContext<'a> {
    pub fn new(session: &'a Session, trial: &'a Trial, limits: Vec<Bytes>) -> Result<Self> {
        let host = Host::new(session, trial)?;
        let controller = Running::start(&trial.controller, host.whole.memcg(), session)?;
        let began = Instant::now();
        let monitor = Monitor::start(host.whole.memcg(), began)?;
        let (run, window, twins_host) = (Run::default(), None, None);
        Ok(Self {
            session,
            trial,
            run,
            limits,
            began,
            window,
            monitor,
            controller,
            host,
            twins_host,
            dirs: Vec::new(),
        })
    }

    pub fn memcg(&self) -> &Memcg {
        self.host.whole.memcg()
    }

    /// Makes `command` start in a cgroup of its own, as the next guest or twin.
    pub fn assign_cgroup(&mut self, role: Role, command: &mut Command) -> Result<()> {
        let host = match (role, &mut self.twins_host) {
            (Role::Guest, _) => &mut self.host,
            (Role::Twin, Some(host)) => host,
            (Role::Twin, none) => none.insert(Host::new(self.session, self.trial)?),
        };
        let cgroup = host.whole.child(&role.name(host.guests.len() as u32 + 1))?;
        cgroup.enclose(command)?;
        host.guests.push(cgroup);
        Ok(())
    }

    /// Gives a guest its own limit, if it has one. Call it once the guest has filled its memory:
    /// a fill outruns reclaim in a small cgroup, and ends in an OOM kill. So can a limit that is
    /// set below the charge.
    pub fn limit_guest(&mut self, at: usize) -> Result<()> {
        let Some(&limit) = self.limits.get(at) else { return Ok(()) };
        let memcg = self.host.guests[at].memcg().clone();
        loop {
            self.check()?;
            match memcg.charge()? - limit {
                Bytes::ZERO => return Ok(self.host.guests[at].limit(limit)?),
                excess => memcg.reclaim(excess, Duration::from_millis(5))?,
            }
        }
    }

    /// A private directory that lasts as long as the run.
    pub fn scratch_dir(&mut self) -> Result<PathBuf> {
        let dir = ScratchDir::create(&self.session.journal, self.session.state_dir, "run")?;
        let path = dir.path().into();
        self.dirs.push(dir);
        Ok(path)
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

    /// Each guest's so far, in the order of their coming.
    pub fn major_faults(&self) -> Result<Vec<u64>> {
        self.host.guests.iter().map(|it| Ok(it.memcg().fresh_stat()?.major_faults)).collect()
    }

    /// Each guest's, in the same order.
    pub fn charges(&self) -> Result<Vec<Bytes>> {
        self.host.guests.iter().map(|it| Ok(it.memcg().charge()?)).collect()
    }

    /// A run that never filled its limit says nothing of a shortage.
    fn unbound_limit(&self) -> Option<String> {
        let (limit, timeline) = (self.trial.host_memory?, self.monitor.timeline());
        let peak = Bytes(timeline.iter().map(|at| at.memory_bytes + at.swapped_bytes).max()?);
        (peak < limit.scale(0.99)).then(|| {
            format!(
                "the limit of {limit} never bound: the guests had at most {peak} in memory and swap"
            )
        })
    }

    pub fn peak_memory(&self) -> Bytes {
        self.monitor.peak()
    }

    /// Ends the measured part. Checking every page would thrash under the limit, so that goes too,
    /// if the host has the memory.
    pub fn stop_and_raise_limit(&mut self) -> Result<()> {
        self.end_measuring()?;
        self.monitor.stop();
        self.controller.take().map_or(Ok(()), Running::stop)?;
        let of_whole = self.trial.host_memory.map(|limit| (&self.host.whole, limit));
        for (cgroup, limit) in self.host.guests.iter().zip(self.limits.clone()).chain(of_whole) {
            cgroup.limit(limit + MemInfo::read(&Root::host())?.available.scale(0.5))?;
        }
        Ok(())
    }

    pub fn finish(mut self, outcome: Result<()>) -> Run {
        let stopped = self.stop_and_raise_limit();
        let (unbound, mut run) = (self.unbound_limit(), self.run);
        run.failure = outcome.and(stopped).err().map(|error| format!("{error:#}"));
        run.remark = run.remark.or(unbound.filter(|_| run.failure.is_none()));
        run.timeline = thinned(self.monitor.timeline());
        run.speed.points = thinned(run.speed.points);
        run
    }
}

/// A run of hours is stored with no more points than a plot can show.
fn thinned<T>(points: Vec<T>) -> Vec<T> {
    const MOST_POINTS: usize = 600;
    let step = points.len().div_ceil(MOST_POINTS).max(1);
    points.into_iter().step_by(step).collect()
}
