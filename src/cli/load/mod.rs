//! `overbook load`: a file per workload.

mod chase;
mod console;
mod kv;
mod microvm;
mod numbers;
mod search;

use std::process::ExitCode;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    workload: Workload,
}

#[derive(clap::Subcommand)]
enum Workload {
    /// A small KVM guest with a known working set
    Microvm(microvm::Args),
    /// Chase pointers through an arena, as multichase does
    Chase(chase::Args),
    /// Fill and read a memcached server, checking every value
    Kv(Box<kv::Args>),
    /// Write random integers for the Spark job to sort
    Numbers(numbers::Args),
    /// Copy and search chunks of memory, as ebizzy does
    Search(search::Args),
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.workload {
        Workload::Microvm(args) => microvm::run(args),
        Workload::Chase(args) => chase::run(args),
        Workload::Kv(args) => kv::run(*args),
        Workload::Numbers(args) => numbers::run(args),
        Workload::Search(args) => search::run(args),
    }
}
