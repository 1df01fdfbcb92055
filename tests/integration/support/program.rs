//! Runs the `overbook` binary.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use serde_json::Value;

pub const OVERBOOK: &str = env!("CARGO_BIN_EXE_overbook");

pub fn command<S: AsRef<OsStr>>(args: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new(OVERBOOK);
    command.args(args).stdin(Stdio::null());
    command
}

pub fn overbook<S: AsRef<OsStr>>(args: impl IntoIterator<Item = S>) -> Finished {
    Finished::of(&mut command(args))
}

#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0, &[])
    }

    /// Asserts the exit status, and that stderr says each of `phrases`.
    #[track_caller]
    pub fn exits(self, status: i32, phrases: &[&str]) -> Self {
        let Self { stdout, stderr, .. } = &self;
        assert_eq!(self.status, Some(status), "stdout:\n{stdout}\nstderr:\n{stderr}");
        for phrase in phrases {
            assert!(stderr.contains(phrase), "no {phrase:?} in:\n{stderr}");
        }
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}
