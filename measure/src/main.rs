//! Takes the figures of the manual, one at a time, and writes them into it.

#![allow(clippy::print_stderr)]

mod measurements;
mod page;
mod record;
mod sections;
mod take;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;

use measurements::{ALL, Measurement};
use record::Records;
use take::Checkout;

/// Takes each figure that is not of the present code, in six hours at most, and writes
/// docs/results.md and the README after each. After an interruption, run it again.
///
/// It needs root, KVM, 4 GiB of swap and what scripts/install-bench-deps installs.
#[derive(Parser)]
#[command(name = "scripts/measure")]
struct Args {
    /// Take only these
    #[arg(value_parser = PossibleValuesParser::new(ALL.map(|it| it.name)))]
    names: Vec<String>,

    /// A directory with idle.trace.xz, web.trace.xz and db.trace.xz. Without it, the figures of
    /// recorded guests stay as they are
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,

    /// Take nothing, and write the pages from the figures that there are
    #[arg(long, conflicts_with_all = ["names", "traces"])]
    write_only: bool,
}

fn root() -> Result<&'static Path> {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("there is no checkout")
}

fn main() -> Result<()> {
    let (args, root) = (Args::parse(), root()?);
    let records = Records::read(root)?;
    if args.write_only {
        return page::write(root, &records);
    }
    let has_traces = args.traces.is_some();
    let checkout = Checkout::new(root, args.traces)?;
    let is_due = |it: &&Measurement| {
        let record = records.measurements.get(it.name);
        (args.names.is_empty() || args.names.iter().any(|name| name == it.name))
            && record.is_none_or(|old| old.commit != checkout.commit || old.command != it.command)
    };
    let (due, left): (Vec<_>, Vec<_>) =
        ALL.iter().filter(is_due).partition(|it| has_traces || !it.needs_traces());
    for measurement in left {
        eprintln!("{} is left as it is: it needs --traces", measurement.name);
    }
    let mut failed = Vec::new();
    for (at, measurement) in due.iter().enumerate() {
        let minutes: u32 = due[at..].iter().map(|it| it.minutes).sum();
        eprintln!("taking {}; about {minutes} min to go", measurement.name);
        match checkout.take(measurement) {
            Ok(record) => {
                // The file can have changed in the hour that this took.
                let mut records = Records::read(root)?;
                records.measurements.insert(measurement.name.into(), record);
                records.write(root)?;
                page::write(root, &records)?;
            }
            Err(error) => failed.push(format!("{}: {error:#}", measurement.name)),
        }
    }
    ensure!(failed.is_empty(), "these were not taken:\n{}", failed.join("\n"));
    Ok(())
}
