//! What an arm runs beside its guests: the real daemon, as a child process, or Senpai's rule.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Pid, Signal, kill_process};

use super::output::last_lines;
use super::{Session, senpai};
use crate::bench::experiment::trial::Controller;
use crate::daemon::ChildDaemon;
use crate::linux::cpu_time;
use crate::linux::memcg::Memcg;
use crate::linux::process::{self, Stat};
use crate::linux::scratch::ScratchDir;

const EXIT_TIMEOUT: Duration = Duration::from_secs(60);
pub const CONFIG: &str = "config.toml";

pub enum Running {
    Overbook(ChildDaemon),
    Senpai(senpai::Running),
}

impl Running {
    pub fn start(
        controller: &Controller,
        guests: &Memcg,
        session: &Session,
    ) -> Result<Option<Self>> {
        Ok(match controller {
            Controller::None => None,
            Controller::Senpai(rule) => Some(Self::Senpai(senpai::Running::start(*rule, guests)?)),
            Controller::Overbook { arguments, config } => {
                let daemon = start_daemon(arguments, config.as_deref(), guests, session);
                Some(Self::Overbook(daemon.context("cannot start `overbook run`")?))
            }
        })
    }

    /// An arm whose controller has gone is no longer that arm.
    pub fn check(&mut self) -> Result<()> {
        match self {
            Self::Overbook(daemon) => {
                daemon.process.try_wait()?.map_or(Ok(()), |status| Err(ended(daemon, status)))
            }
            Self::Senpai(senpai) => senpai.check(),
        }
    }

    /// Stops the daemon for the moment, or lets it go on. Senpai's rule takes next to no CPU.
    pub fn hold(&self, held: bool) -> Result<()> {
        let Self::Overbook(daemon) = self else { return Ok(()) };
        let signal = if held { Signal::STOP } else { Signal::CONT };
        Ok(kill_process(Pid::from_child(&daemon.process), signal)?)
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        let Self::Overbook(daemon) = self else { return None };
        let ticks = Stat::of(process::Pid(daemon.process.id() as i32)).ok()?.cpu_ticks;
        Some(cpu_time::from_ticks(ticks))
    }

    pub fn stop(mut self) -> Result<()> {
        self.check()?;
        self.hold(false)?;
        match self {
            Self::Overbook(daemon) => stop_daemon(daemon),
            Self::Senpai(_) => Ok(()),
        }
    }
}

fn start_daemon(
    arguments: &[String],
    config: Option<&str>,
    guests: &Memcg,
    session: &Session,
) -> Result<ChildDaemon> {
    let dir = ScratchDir::create(&session.journal, session.state_dir, "arm")?;
    ChildDaemon::start(dir, |command, dir| {
        let mut target = OsString::from("cgroup:");
        target.push(guests.cgroup().dir());
        command.arg(target).args(arguments).current_dir(&session.plan.dir);
        if let Some(text) = config {
            fs::write(dir.join(CONFIG), text)?;
            command.arg("--config").arg(dir.join(CONFIG));
        }
        command.args(tracing::enabled!(tracing::Level::DEBUG).then_some("--verbose"));
        Ok(())
    })
}

fn stop_daemon(mut daemon: ChildDaemon) -> Result<()> {
    kill_process(Pid::from_child(&daemon.process), Signal::TERM)?;
    let asked = Instant::now();
    while asked.elapsed() < EXIT_TIMEOUT {
        if let Some(status) = daemon.process.try_wait()? {
            tracing::debug!("`overbook run` said:\n{}", daemon.log());
            // After a very short run it may not yet have had its handler in place.
            let is_clean = status.success() || status.signal() == Some(Signal::TERM.as_raw());
            return if is_clean { Ok(()) } else { Err(ended(&daemon, status)) };
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    bail!("`overbook run` did not exit on SIGTERM{}", last_lines(&daemon.log()))
}

fn ended(daemon: &ChildDaemon, status: ExitStatus) -> anyhow::Error {
    anyhow!("`overbook run` ended ({status}){}", last_lines(&daemon.log()))
}
