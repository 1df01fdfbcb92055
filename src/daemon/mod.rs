//! `overbook run`: the engine, with its config, its sockets and its signals.

pub mod config;
mod describe;
mod engine;
mod inbox;
mod lock;
mod metrics;
mod packing;
mod pauses;
mod reclaiming;
mod roster;
mod server;
mod socket;
pub mod status;
mod systemd;
mod ward;
mod worker;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::config::{Config, Settings};
pub use self::engine::Engine;
use self::inbox::{Event, Inbox};
use self::lock::DaemonLock;
use self::metrics::Metrics;
use self::packing::Packing;
use self::pauses::Pauses;
use self::socket::StatusSocket;
pub use self::socket::{NoDaemon, Remote};
use self::status::Status;
use self::systemd::Systemd;
use crate::cpu::pack::Style;
use crate::linux::journal::Journal;
use crate::linux::signals::Stop;

/// What the command line says. A reload does not change it.
pub struct Invocation {
    pub flags: Config,
    pub config: Option<PathBuf>,
    pub state_dir: PathBuf,
}

impl Invocation {
    fn settings(&self) -> Result<Settings> {
        let file = self.config.as_deref().map(Config::read).transpose()?;
        Ok(Settings::new(&self.flags, file.unwrap_or_default()))
    }
}

struct Daemon {
    invocation: Invocation,
    inbox: Inbox,
    stop: Stop,
    systemd: Systemd,
    config_error: Option<String>,
    /// How the packer runs, and whether as a dry run.
    packing: Option<(Style, bool)>,
    // The rest is dropped in this order.
    metrics: Option<Metrics>,
    socket: StatusSocket,
    engine: Engine,
    journal: Option<Journal>,
    _lock: DaemonLock,
}

/// Runs until SIGTERM or SIGINT, or until no target can be left.
pub fn run(invocation: Invocation) -> Result<()> {
    let ((inbox, events), stop) = (Inbox::new(), Stop::default());
    forward_signals(inbox.clone(), stop.clone())?;
    let settings = invocation.settings()?;
    let lock = DaemonLock::take(&invocation.state_dir)?;
    let mut daemon = Daemon {
        socket: StatusSocket::open(&invocation.state_dir, inbox.clone())?,
        engine: Engine::new(settings.clone()),
        invocation,
        inbox,
        stop,
        systemd: Systemd::new(),
        config_error: None,
        packing: None,
        metrics: None,
        journal: None,
        _lock: lock,
    };
    daemon.engine.with_pauses(|pauses| *pauses = Pauses::load(&daemon.invocation.state_dir));
    daemon.apply(settings)?;
    daemon.systemd.ready();
    let served = daemon.serve(&events);
    daemon.systemd.stopping();
    served
}

fn forward_signals(inbox: Inbox, stop: Stop) -> Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let forward = move |signal| match signal {
        SIGHUP => inbox.send(Event::Reload),
        _ => {
            stop.request();
            inbox.send(Event::Stop);
        }
    };
    let thread = std::thread::Builder::new().name("signals".into());
    thread.spawn(move || signals.forever().for_each(forward))?;
    Ok(())
}

impl Daemon {
    fn serve(&mut self, events: &Receiver<Event>) -> Result<()> {
        while let Some(rest) = self.engine.round()? {
            self.systemd.alive(|| summary(&self.engine.status()));
            let due = Instant::now() + rest;
            while let Some(left) = due.checked_duration_since(Instant::now())
                && let Ok(event) = events.recv_timeout(left)
            {
                match event {
                    Event::Stop => return Ok(()),
                    Event::Reload => self.reload(),
                    Event::Describe(reply) => drop(reply.send(self.status())),
                    Event::PageAges { pid, reply } => drop(reply.send(self.engine.page_ages(pid))),
                    Event::Pause { targets, length, done } => {
                        drop(done.send(self.engine.with_pauses(|all| all.set(&targets, length))));
                    }
                }
            }
        }
        tracing::info!("every target has exited");
        Ok(())
    }

    fn reload(&mut self) {
        self.systemd.reloading();
        let outcome = self.invocation.settings().and_then(|settings| self.apply(settings));
        self.config_error = outcome.err().map(|error| format!("{error:#}"));
        match (&self.config_error, &self.invocation.config) {
            (Some(error), _) => tracing::error!("keeping the old settings: {error}"),
            (None, Some(path)) => tracing::info!("reloaded {}", path.display()),
            (None, None) => tracing::info!("nothing to reload: it was started without a config"),
        }
        self.systemd.ready();
    }

    /// All that can fail comes first, so that a failure leaves the old settings running.
    fn apply(&mut self, settings: Settings) -> Result<()> {
        settings.check_against_host()?;
        if !settings.dry_run && self.journal.is_none() {
            self.journal = Some(Journal::open(&self.invocation.state_dir)?);
        }
        let packing = settings.may_pack().then_some((settings.packing, settings.dry_run));
        let start = |(style, dry_run): (Style, bool)| {
            Packing::start(style, self.journal.clone().filter(|_| !dry_run), &self.stop)
        };
        let packer = packing.filter(|_| packing != self.packing).map(start).transpose()?;
        if let Err(error) = self.open_to(&settings) {
            let _ = self.open_to(&self.engine.settings().clone());
            return Err(error);
        }
        if std::mem::replace(&mut self.packing, packing) != packing {
            self.engine.set_packing(packer);
        }
        self.engine.adopt(settings);
        Ok(())
    }

    fn open_to(&mut self, settings: &Settings) -> Result<()> {
        self.socket.admit(settings.status_group.as_ref())?;
        if self.metrics.as_ref().map(|metrics| metrics.asked) != settings.listen {
            // Closed first, since the new address may overlap the old.
            self.metrics = None;
            let listen = |address: SocketAddr| Metrics::listen(address, self.inbox.clone());
            self.metrics = settings.listen.map(listen).transpose()?;
        }
        Ok(())
    }

    fn status(&self) -> Status {
        let mut status = self.engine.status();
        let config = self.invocation.config.as_ref();
        status.daemon.config = config.map(|path| path.display().to_string());
        status.daemon.config_error = self.config_error.clone();
        status.daemon.listen = self.metrics.as_ref().map(|metrics| metrics.bound);
        status
    }
}

fn summary(status: &Status) -> String {
    format!("targets: {}, saved: {}", status.targets.len(), status.host.saved_bytes)
}
