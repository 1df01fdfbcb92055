//! Arguments that several commands take.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

pub use crate::daemon::config::{parse_fill, parse_window};
use crate::linux::journal::DEFAULT_STATE_DIR;
use crate::units::{BadQuantity, parse_duration};

#[derive(clap::Args)]
pub struct StateDir {
    /// Where the undo journal is kept, and the daemon's socket, pauses, holds and history
    #[arg(long, value_name = "DIR", env = "OVERBOOK_STATE_DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
}

/// For the `NonZero` types, whose own errors speak of Rust.
pub fn parse_count<T: std::str::FromStr>(text: &str) -> Result<T, &'static str> {
    text.trim().parse().map_err(|_| "write a whole number, 1 or more and not enormous")
}

/// A duration, or a bare number of seconds as lparstat and ebizzy take it.
pub fn parse_seconds(text: &str) -> Result<Duration, BadQuantity> {
    parse_duration(text).or_else(|error| parse_duration(&format!("{text}s")).or(Err(error)))
}

/// Of a pause.
pub fn parse_length(text: &str) -> Result<Duration> {
    let length = parse_duration(text)?;
    ensure!(length >= Duration::from_secs(1), "the shortest is 1s; `overbook resume` ends a pause");
    Ok(length)
}

/// `command` is the subcommand's name.
pub fn require_root(command: &str) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "`overbook {command}` needs root, to look into other processes and their cgroups\n\
         Run it with sudo."
    );
    Ok(())
}
