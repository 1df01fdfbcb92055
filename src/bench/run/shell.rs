//! An experiment's commands on the host: checks, and an arm's set-up and teardown.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::output::last_lines;
use crate::bench::experiment::trial::Trial;
use crate::bench::record::Capture;
use crate::linux::child::OwnedChild;
use crate::linux::signals::Stop;
use crate::units::show_duration;

const CHECK_TIMEOUT: Duration = Duration::from_secs(120);
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(600);
const MOST_OUTPUT: u64 = 1 << 20;
/// Below the state directory.
const TEARDOWNS: &str = "teardown";

/// Gives what the command printed, on either stream.
fn execute(command: &str, dir: &Path, limit: Duration, stop: &Stop) -> Result<String> {
    // A file, since a daemon that the command starts would hold a pipe open.
    let mut printed = tempfile::tempfile()?;
    let mut shell = Command::new("sh");
    shell.args(["-ec", command]).current_dir(dir).stdin(Stdio::null());
    let mut child =
        OwnedChild::spawn(shell.stdout(printed.try_clone()?).stderr(printed.try_clone()?))?;
    let began = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        ensure!(began.elapsed() < limit, "it did not end in {}", show_duration(limit));
        stop.sleep(Duration::from_millis(5))?;
    };
    let mut raw = Vec::new();
    printed.rewind()?;
    printed.take(MOST_OUTPUT).read_to_end(&mut raw)?;
    let text = String::from_utf8_lossy(&raw);
    ensure!(status.success(), "{status}{}", last_lines(&text));
    Ok(text.trim_end().into())
}

/// `None` if the command fails.
pub fn capture(command: &str, dir: &Path) -> Option<Capture> {
    let output = execute(command, dir, CHECK_TIMEOUT, &Stop::default());
    let output = output.inspect_err(|error| tracing::debug!("{command}: {error:#}")).ok()?;
    Some(Capture { command: command.into(), output })
}

/// A teardown that has yet to run, as stored in the state directory.
#[derive(Serialize, Deserialize)]
struct PendingTeardown {
    version: u32,
    dir: PathBuf,
    command: String,
}

impl PendingTeardown {
    fn run(&self, note: &Path) {
        if let Err(error) = execute(&self.command, &self.dir, TEARDOWN_TIMEOUT, &Stop::default()) {
            tracing::warn!("an arm's teardown failed: {error:#}");
        }
        let _ = fs::remove_file(note);
    }
}

/// Runs the arm's teardown on drop. The note is locked for as long as this process lives.
pub struct Teardown {
    pending: PendingTeardown,
    note: PathBuf,
    _lock: File,
}

impl Drop for Teardown {
    fn drop(&mut self) {
        self.pending.run(&self.note);
    }
}

/// Writes the teardown down first, so that the next `bench run` does it if this one is killed.
pub fn set_up(
    trial: &Trial,
    dir: &Path,
    state_dir: &Path,
    stop: &Stop,
) -> Result<Option<Teardown>> {
    let record = |command: &String| -> Result<Teardown> {
        let pending = PendingTeardown {
            version: 1,
            dir: std::path::absolute(dir)?,
            command: command.clone(),
        };
        let notes = state_dir.join(TEARDOWNS);
        fs::create_dir_all(&notes)?;
        let (mut lock, note) = tempfile::NamedTempFile::new_in(notes)?.keep()?;
        lock.lock()?;
        lock.write_all(&serde_json::to_vec(&pending)?)?;
        Ok(Teardown { pending, note, _lock: lock })
    };
    let teardown =
        trial.teardown.as_ref().map(record).transpose().context("cannot note the teardown")?;
    if let Some(command) = &trial.setup {
        let done = execute(command, dir, trial.time_limit, stop);
        stop.check()?;
        done.with_context(|| format!("the set-up of {} failed", trial.name()))?;
    }
    Ok(teardown)
}

/// Runs the teardowns that a killed `bench run` left undone.
pub fn finish_abandoned(state_dir: &Path) -> Result<()> {
    let notes = match fs::read_dir(state_dir.join(TEARDOWNS)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        notes => notes?,
    };
    for path in notes.flatten().map(|note| note.path()) {
        let Ok(note) = File::open(&path) else { continue };
        // It holds a command, so one that another user wrote is not run.
        let ours = note.metadata()?.uid() == rustix::process::geteuid().as_raw();
        if ours
            && note.try_lock().is_ok()
            && let Ok(pending) = serde_json::from_reader::<_, PendingTeardown>(&note)
        {
            tracing::info!("running the teardown that an earlier run left undone");
            pending.run(&path);
        }
    }
    Ok(())
}
