//! Runs one measurement on a release build of the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Deserializer;

use crate::measurements::{Measurement, PEERS, PLOT, Prints};
use crate::page::PLOT_FILE;
use crate::record::{Output, Record};

/// A change anywhere else outdates no figure.
const PRODUCT: &str = "src policy trace experiments benches Cargo.toml Cargo.lock";

const MACHINE: &str = r#"echo "$(nproc) CPUs ($(sed -n 's/^model name.*: //p;T;q' /proc/cpuinfo)), \
$(awk '/^MemTotal/ { printf "%.0f", $2 / 2^20 }' /proc/meminfo) GiB, Linux $(uname -r | cut -d- -f1)""#;

pub struct Checkout {
    root: PathBuf,
    traces: Option<PathBuf>,
    pub commit: String,
}

fn stdout(command: &mut Command, script: &str) -> Result<String> {
    let output = command.args(["-ec", script]).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "`{script}` ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

fn run_in(dir: &Path, script: &str) -> Result<String> {
    stdout(Command::new("sh").current_dir(dir), script)
}

fn commit_of_product(root: &Path) -> Result<String> {
    let changed = run_in(root, &format!("git status --porcelain -- {PRODUCT}"))?;
    ensure!(changed.is_empty(), "no commit holds these changes:\n{changed}\nCommit them first.");
    run_in(root, &format!("git log -1 --format=%h -- {PRODUCT}"))
}

impl Checkout {
    pub fn new(root: &Path, traces: Option<PathBuf>) -> Result<Self> {
        let commit = commit_of_product(root)?;
        let traces = traces.map(fs::canonicalize).transpose().context("cannot find the traces")?;
        Ok(Self { root: root.into(), traces, commit })
    }

    pub fn take(&self, measurement: &Measurement) -> Result<Record> {
        ensure!(
            commit_of_product(&self.root)? == self.commit,
            "the code has changed since this began\nRun it again."
        );
        run_in(&self.root, "cargo build --quiet --release --locked")?;
        let printed = |options| self.run(&format!("{}{options}", measurement.command));
        let output = match measurement.prints {
            Prints::Report => Output::from_report(serde_json::from_str(&printed(" --json")?)?)?,
            Prints::JsonLines => Output {
                lines: Deserializer::from_str(&printed("")?)
                    .into_iter()
                    .collect::<Result<_, _>>()?,
                ..Output::default()
            },
            Prints::Text => Output { text: printed("")?, ..Output::default() },
        };
        if measurement.name == PEERS {
            fs::write(self.root.join("docs").join(PLOT_FILE), self.run(PLOT)? + "\n")?;
        }
        let (commit, command) = (self.commit.clone(), measurement.command.into());
        Ok(Record { commit, machine: run_in(&self.root, MACHINE)?, command, output })
    }

    /// In a directory for this commit, where `bench run` finds the runs that it has done already.
    fn run(&self, script: &str) -> Result<String> {
        let dir = self.root.join("target/measure").join(&self.commit);
        fs::create_dir_all(&dir)?;
        let path = format!("{}/target/release:{}", self.root.display(), std::env::var("PATH")?);
        let traces = self.traces.iter().map(|dir| ("TRACES", dir));
        stdout(Command::new("sh").current_dir(dir).env("PATH", path).envs(traces), script)
    }
}
