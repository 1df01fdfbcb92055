//! `overbook pause` and `overbook resume`

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, ensure};
use serde_json::json;

use super::options::StateDir;
use super::targets::target_parser;
use super::{output, status};
use crate::daemon::Remote;
use crate::daemon::status::{State, TargetStatus};
use crate::target::Spec;
use crate::units::{parse_duration, show_duration};

/// A worker may be in the middle of a step, and has its sample to put back.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// How long for
    #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = parse_length)]
    length: Duration,

    #[command(flatten)]
    which: Which,
}

#[derive(clap::Args)]
pub struct Which {
    /// vm:NAME, pid:N or cgroup:PATH
    #[arg(value_name = "TARGET", value_parser = target_parser(), required_unless_present = "all")]
    specs: Vec<Spec>,

    /// Every target, later ones too
    #[arg(long, conflicts_with = "specs")]
    all: bool,

    #[command(flatten)]
    state: StateDir,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn parse_length(text: &str) -> Result<Duration> {
    let length = parse_duration(text)?;
    ensure!(length >= Duration::from_secs(1), "the shortest is 1s; `overbook resume` ends a pause");
    Ok(length)
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.which.set(args.length, &format!("paused for {}", show_duration(args.length)))
}

pub fn resume(which: Which) -> Result<ExitCode> {
    which.set(Duration::ZERO, "resumed")
}

impl Which {
    fn set(&self, length: Duration, outcome: &str) -> Result<ExitCode> {
        let daemon = Remote { state_dir: &self.state.state_dir };
        let mut before = daemon.status()?;
        let errors = status::narrow(&mut before, &self.specs);
        let changes = |it: &TargetStatus| !length.is_zero() || it.paused_seconds.is_some();
        let outcome_for = |it| if changes(it) { outcome } else { "was not paused" };
        let lines = before.targets.iter().map(|it| format!("{}: {}", it.target, outcome_for(it)));
        let named = before.targets.iter().map(|it| it.target.clone()).filter(|_| !self.all);
        let named: Vec<String> = named.collect();
        let mut targets = Vec::new();
        if self.all || !named.is_empty() {
            daemon.pause(&named, length)?;
            targets = once_at_rest(&daemon, |it| self.all || named.contains(&it.target))?;
        }
        if self.json {
            let errors: Vec<String> = errors.iter().map(Error::to_string).collect();
            output::json(&json!({"targets": targets, "errors": errors}))?;
        } else if self.all {
            output::line(format!("every target: {outcome}"))?;
        } else {
            lines.into_iter().try_for_each(output::line)?;
        }
        Ok(output::fail_each(&errors))
    }
}

/// Waits until nothing is still being done to the chosen targets.
fn once_at_rest(
    daemon: &Remote,
    chosen: impl Fn(&TargetStatus) -> bool,
) -> Result<Vec<TargetStatus>> {
    let began = Instant::now();
    loop {
        let targets: Vec<_> = daemon.status()?.targets.into_iter().filter(&chosen).collect();
        let Some(slow) = targets.iter().find(|it| it.state == State::Pausing) else {
            return Ok(targets);
        };
        ensure!(
            began.elapsed() < PATIENCE,
            "{} is paused, but a step that was under way has not ended\n\
             Swap may be stuck. `overbook status` says \"paused\" once it has.",
            slow.target
        );
        std::thread::sleep(Duration::from_millis(100));
    }
}
