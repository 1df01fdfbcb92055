//! `overbook load numbers`

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;

use crate::cli::output;
use crate::load::numbers::{self, Length, Written};
use crate::units::{Bytes, show_duration};

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("length").required(true))]
pub struct Args {
    /// How many numbers
    #[arg(long, value_name = "N", group = "length")]
    count: Option<u64>,

    /// Write whole lines until this size is reached
    #[arg(long, value_name = "SIZE", group = "length")]
    size: Option<Bytes>,

    /// Write to this file, and print the first ten in text order [default: write to stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Decides the numbers
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,

    /// Print JSON
    #[arg(long, requires = "output")]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    written: Written,
    seconds: f64,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let length = args.size.map_or(Length::Count(args.count.unwrap_or(0)), Length::Size);
    let Some(path) = &args.output else {
        return match numbers::write(length, args.seed, io::stdout().lock()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(error).context("cannot write to stdout")
            }
            _ => Ok(ExitCode::SUCCESS),
        };
    };

    let began = Instant::now();
    let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    let written = numbers::write(length, args.seed, file).map_err(|error| {
        anyhow!(
            "cannot finish {}: {error}\nA number takes about 20 bytes. Make room, or write fewer.",
            path.display()
        )
    })?;
    if args.json {
        output::json(&Report { written, seconds: began.elapsed().as_secs_f64() })?;
    } else {
        let Written { count, size_bytes, first_ten } = written;
        tracing::info!(
            "wrote {count} numbers, {size_bytes}, in {}",
            show_duration(began.elapsed())
        );
        first_ten.iter().try_for_each(output::line)?;
    }
    Ok(ExitCode::SUCCESS)
}
