//! `overbook load chase`

use std::process::ExitCode;

use anyhow::Result;

use super::console;
use crate::load::microvm::spec::{Access, Backing, GuestSpec, Layout};
use crate::units::{Amount, Bytes};

#[derive(clap::Args)]
pub struct Args {
    /// The memory to chase through, rounded up to 2 MiB
    #[arg(long, value_name = "SIZE", default_value = "256M")]
    arena: Bytes,

    /// How many threads chase, or vCPUs in a microVM
    #[arg(long, value_name = "N", default_value_t = 1)]
    threads: usize,

    /// What backs the arena
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pages: Backing,

    /// Chase inside a KVM guest
    #[arg(long)]
    microvm: bool,

    /// The guest's RAM, of which only the arena is touched [default: the arena's size]
    #[arg(long, value_name = "SIZE", requires = "microvm")]
    memory: Option<Bytes>,

    /// The guest's name, as in vm:NAME
    #[arg(long, requires = "microvm")]
    name: Option<String>,

    #[command(flatten)]
    console: console::Options,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let spec = GuestSpec {
        name: args.name,
        memory: args.memory.unwrap_or(args.arena),
        fill: Amount::Size(args.arena),
        hot: Amount::Share(1.0),
        layout: Layout::Contiguous,
        access: Access::Grouped,
        pages: args.pages,
        vcpus: args.threads,
        seed: args.console.seed,
        kvm: args.microvm,
        ..GuestSpec::default()
    };
    console::run(spec, &args.console)
}
