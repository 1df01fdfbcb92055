//! What an arm runs beside its guests: the real daemon, as a child process, or Senpai's rule.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Pid, Signal, kill_process};

use super::output::last_lines;
use super::{Session, senpai};
use crate::bench::experiment::trial::Controller;
use crate::linux::child::{OwnedChild, this_program};
use crate::linux::cpu_time;
use crate::linux::memcg::Memcg;
use crate::linux::process::{self, Stat};
use crate::linux::scratch::ScratchDir;

const EXIT_TIMEOUT: Duration = Duration::from_secs(60);
const LOG: &str = "log";
pub const CONFIG: &str = "config.toml";

pub enum Running {
    Overbook(Daemon),
    Senpai(senpai::Running),
}

pub struct Daemon {
    child: OwnedChild,
    /// Its own state directory, so that it never meets a daemon that the host already runs.
    dir: ScratchDir,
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
                let daemon = Daemon::start(arguments, config.as_deref(), guests, session);
                Some(Self::Overbook(daemon.context("cannot start `overbook run`")?))
            }
        })
    }

    /// An arm whose controller has gone is no longer that arm.
    pub fn check(&mut self) -> Result<()> {
        match self {
            Self::Overbook(daemon) => {
                daemon.child.try_wait()?.map_or(Ok(()), |status| Err(daemon.ended(status)))
            }
            Self::Senpai(senpai) => senpai.check(),
        }
    }

    /// Stops the daemon for the moment, or lets it go on. Senpai's rule takes next to no CPU.
    pub fn hold(&self, held: bool) -> Result<()> {
        let Self::Overbook(daemon) = self else { return Ok(()) };
        let signal = if held { Signal::STOP } else { Signal::CONT };
        Ok(kill_process(Pid::from_child(&daemon.child), signal)?)
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        let Self::Overbook(daemon) = self else { return None };
        let ticks = Stat::of(process::Pid(daemon.child.id() as i32)).ok()?.cpu_ticks;
        Some(cpu_time::from_ticks(ticks))
    }

    pub fn stop(mut self) -> Result<()> {
        self.check()?;
        self.hold(false)?;
        match self {
            Self::Overbook(daemon) => daemon.stop(),
            Self::Senpai(_) => Ok(()),
        }
    }
}

impl Daemon {
    fn start(
        arguments: &[String],
        config: Option<&str>,
        guests: &Memcg,
        session: &Session,
    ) -> Result<Self> {
        let scratch = ScratchDir::create(&session.journal, session.state_dir, "arm")?;
        let dir = scratch.path();
        let mut target = OsString::from("cgroup:");
        target.push(guests.cgroup().dir());
        let mut command = this_program();
        command.arg("run").arg(target).arg("--state-dir").arg(dir).args(arguments);
        if let Some(text) = config {
            fs::write(dir.join(CONFIG), text)?;
            command.arg("--config").arg(dir.join(CONFIG));
        }
        command.args(tracing::enabled!(tracing::Level::DEBUG).then_some("--verbose"));
        command.current_dir(&session.plan.dir).env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(dir.join(LOG))?);
        Ok(Self { child: OwnedChild::spawn(&mut command)?, dir: scratch })
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join(LOG)).unwrap_or_default()).into()
    }

    fn ended(&self, status: ExitStatus) -> anyhow::Error {
        anyhow!("`overbook run` ended ({status}){}", last_lines(&self.log()))
    }

    fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        let asked = Instant::now();
        while asked.elapsed() < EXIT_TIMEOUT {
            if let Some(status) = self.child.try_wait()? {
                tracing::debug!("`overbook run` said:\n{}", self.log());
                // After a very short run it may not yet have had its handler in place.
                let by_our_signal = status.signal() == Some(Signal::TERM.as_raw());
                return if status.success() || by_our_signal {
                    Ok(())
                } else {
                    Err(self.ended(status))
                };
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        bail!("`overbook run` did not exit on SIGTERM{}", last_lines(&self.log()))
    }
}
