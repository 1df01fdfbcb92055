//! Following a lab guest: its output, its exit status, and its last words if it has none.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::fs::{FallocateFlags, fallocate};

use crate::linux::child::OwnedChild;
use crate::linux::signals::Stop;
use crate::text::printable;
use crate::units::show_duration;

const POLL_EVERY: Duration = Duration::from_millis(25);

/// Even a nested guest on a busy emulator has booted by then.
const BOOT_TIMEOUT: Duration = Duration::from_secs(600);

/// A kernel that is booting prints often, so one that has gone silent has hung.
const BOOT_SILENCE_TIMEOUT: Duration = Duration::from_secs(180);

/// The command's status counts even if the guest then fails to power off.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// Enough for a panic's reason, registers and call trace.
const LAST_LINES: usize = 60;
const LAST_BYTES: u64 = 16 << 10;

/// The files that QEMU appends to. Files and not pipes: QEMU holds data back from a full pipe,
/// and loses it when the guest powers off.
pub(super) struct Logs {
    stdout: Stream,
    stderr: Stream,
    control: File,
    console: File,
    qemu_errors: File,
}

impl Logs {
    pub fn new(console: Option<&Path>) -> Result<Self> {
        let unnamed = || tempfile::tempfile().context("cannot make a temporary file");
        let named = |path: &Path| {
            let file =
                OpenOptions::new().read(true).write(true).create(true).truncate(true).open(path);
            file.with_context(|| format!("cannot write {}", path.display()))
        };
        Ok(Self {
            stdout: Stream { file: unnamed()?, passed_on: 0 },
            stderr: Stream { file: unnamed()?, passed_on: 0 },
            control: unnamed()?,
            console: console.map_or_else(unnamed, named)?,
            qemu_errors: unnamed()?,
        })
    }

    pub fn files(&self) -> [(&'static str, &File); 4] {
        [
            ("stdout", &self.stdout.file),
            ("stderr", &self.stderr.file),
            ("control", &self.control),
            ("console", &self.console),
        ]
    }

    pub fn qemu_errors(&self) -> io::Result<File> {
        self.qemu_errors.try_clone()
    }
}

struct Stream {
    file: File,
    passed_on: u64,
}

impl Stream {
    fn pass_on(&mut self, to: &mut dyn Write) -> io::Result<()> {
        let end = self.file.metadata()?.len();
        if self.passed_on == end {
            return Ok(());
        }
        self.passed_on += io::copy(&mut io::Read::take(&self.file, end - self.passed_on), to)?;
        // What has been passed on need not take up space.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&self.file, punch, 0, self.passed_on);
        to.flush()
    }
}

/// A guest. Dropping it kills QEMU.
pub struct Running {
    qemu: OwnedChild,
    logs: Logs,
    started: Instant,
    finished: Option<Instant>,
    /// QEMU opens these through this process, at a time of its own.
    _inputs: Vec<File>,
}

impl Running {
    pub(super) fn new(qemu: OwnedChild, logs: Logs, inputs: Vec<File>) -> Self {
        Self { qemu, logs, started: Instant::now(), finished: None, _inputs: inputs }
    }

    /// Whether the guest has come as far as starting the command.
    fn booted(&self) -> bool {
        tail(&self.logs.control).starts_with("started")
    }

    /// Zero until the guest first prints.
    fn console_silence(&self) -> Duration {
        let written = self.logs.console.metadata().ok().filter(|file| file.len() > 0);
        written.and_then(|file| file.modified().ok()?.elapsed().ok()).unwrap_or_default()
    }

    /// Passes on new output without waiting. Gives the command's exit status once it has ended,
    /// and an error with the console's last lines if the guest died first.
    pub fn poll(&mut self, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Result<Option<u8>> {
        let qemu_status = self.qemu.try_wait()?;
        self.logs.stdout.pass_on(stdout)?;
        self.logs.stderr.pass_on(stderr)?;
        let control = tail(&self.logs.control);
        let status = control.split_once("exit ").and_then(|(_, rest)| rest.strip_suffix('\n'));
        match (status.and_then(|status| status.parse().ok()), qemu_status) {
            (Some(status), Some(_)) => Ok(Some(status)),
            (Some(status), None) => {
                let waited = self.finished.get_or_insert_with(Instant::now).elapsed();
                Ok((waited > SHUTDOWN_TIMEOUT).then_some(status))
            }
            // That is what QEMU on x86 says of any file that lacks a kernel's header.
            (None, Some(_)) if tail(&self.logs.qemu_errors).contains("kernel too old") => {
                Err(anyhow!(
                    "the file given as the kernel is no kernel image\n\
                     Give a bzImage or vmlinuz, a build tree, or a Debian version such as 6.12."
                ))
            }
            (None, Some(qemu)) if !qemu.success() => {
                Err(self.failure(&format!("QEMU failed ({qemu})")))
            }
            (None, Some(_)) if tail(&self.logs.console).contains("Kernel panic") => {
                Err(self.failure("the guest's kernel panicked"))
            }
            (None, Some(_)) if self.booted() => {
                Err(self.failure("the guest stopped before the command ended"))
            }
            (None, Some(_)) => Err(self.failure("the guest stopped before the command began")),
            (None, None) if !self.booted() && self.started.elapsed() > BOOT_TIMEOUT => {
                Err(self.overdue(BOOT_TIMEOUT))
            }
            (None, None) if !self.booted() && self.console_silence() > BOOT_SILENCE_TIMEOUT => {
                Err(self.failure(&format!(
                    "the guest's boot hung: it printed nothing for {}\n\
                     Under emulation, try --cpus 1.",
                    show_duration(BOOT_SILENCE_TIMEOUT)
                )))
            }
            (None, None) => Ok(None),
        }
    }

    /// Polls until the command has ended. `limit` counts from QEMU's start.
    pub fn wait(
        mut self,
        limit: Duration,
        stop: &Stop,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<u8> {
        loop {
            if let Some(status) = self.poll(stdout, stderr)? {
                return Ok(status);
            }
            if self.finished.is_none() && self.started.elapsed() > limit {
                return Err(self.overdue(limit));
            }
            stop.sleep(POLL_EVERY)?;
        }
    }

    fn overdue(&self, limit: Duration) -> anyhow::Error {
        let what = if self.booted() { "the command did not end" } else { "the guest did not boot" };
        self.failure(&format!("{what} within the time limit of {}", show_duration(limit)))
    }

    fn failure(&self, what: &str) -> anyhow::Error {
        let mut message = what.to_string();
        for (title, file) in [
            ("The console's last lines:", &self.logs.console),
            ("QEMU said:", &self.logs.qemu_errors),
        ] {
            let text = tail(file);
            let lines: Vec<_> =
                text.lines().map(str::trim_end).filter(|it| !it.is_empty()).collect();
            if !lines.is_empty() {
                message += &format!("\n{title}");
            }
            for line in &lines[lines.len().saturating_sub(LAST_LINES)..] {
                message += &format!("\n  {}", printable(line));
            }
        }
        anyhow!(message)
    }
}

fn tail(file: &File) -> String {
    let length = file.metadata().map_or(0, |metadata| metadata.len());
    let mut bytes = vec![0; length.min(LAST_BYTES) as usize];
    let read = file.read_at(&mut bytes, length.saturating_sub(LAST_BYTES)).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..read]).into()
}
