//! `overbook bench`: A/B experiments.

mod compare;
mod list;
mod report;
mod run;
mod text;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the built-in experiments, or print one's file
    List(list::Args),
    /// Run an experiment, or what is left of it
    Run(run::Args),
    /// Write the report for a stored result
    Report(report::Args),
    /// Test whether two results, or two files of another tool's output, differ
    Compare(compare::Args),
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.command {
        Command::List(args) => list::run(args),
        Command::Run(args) => run::run(args),
        Command::Report(args) => report::run(args),
        Command::Compare(args) => compare::run(args),
    }
}
