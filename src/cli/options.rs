//! Arguments that several commands take.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::linux::journal::DEFAULT_STATE_DIR;
use crate::memory::track::SHORTEST_WINDOW;
use crate::units::{parse_duration, show_duration};

#[derive(clap::Args)]
pub struct StateDir {
    /// Where the undo journal is kept
    #[arg(long, value_name = "DIR", env = "OVERBOOK_STATE_DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
}

/// A time to watch memory for. In less, even a busy guest would look idle.
pub fn parse_window(text: &str) -> Result<Duration> {
    let window = parse_duration(text)?;
    ensure!(window >= SHORTEST_WINDOW, "the shortest is {}", show_duration(SHORTEST_WINDOW));
    Ok(window)
}

/// For the `NonZero` types, whose own errors speak of Rust.
pub fn parse_count<T: std::str::FromStr>(text: &str) -> Result<T, &'static str> {
    text.trim().parse().map_err(|_| "write a whole number, 1 or more and not enormous")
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
