//! Arguments that several commands take.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::linux::journal::DEFAULT_STATE_DIR;
use crate::target::Spec;

#[derive(clap::Args)]
pub struct StateDir {
    /// Where the undo journal is kept
    #[arg(long, value_name = "DIR", env = "OVERBOOK_STATE_DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
}

/// A VM's name need not be UTF-8.
pub fn target_parser() -> impl TypedValueParser<Value = Spec> {
    OsStringValueParser::new().try_map(|text| Spec::parse(&text))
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
