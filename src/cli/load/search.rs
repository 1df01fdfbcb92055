//! `overbook load search`: records per second, flat out or in bursts.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::cli::options::{parse_count, parse_seconds};
use crate::cli::output::{self, Usage};
use crate::linux::meminfo::MemInfo;
use crate::linux::root::Root;
use crate::linux::signals::Stop;
use crate::load::search::{self, Bursts, Latency, Outcome, Settings, Work};
use crate::units::{Bytes, parse_duration, parse_share};

#[derive(clap::Args)]
pub struct Args {
    /// Threads that search [default: one for each CPU]
    #[arg(short, long, value_name = "N", value_parser = parse_count::<NonZeroU16>)]
    threads: Option<NonZeroU16>,

    /// How long to run: seconds, or a duration such as 2m
    #[arg(short = 'S', long, visible_alias = "duration", value_name = "TIME")]
    #[arg(default_value = "10", value_parser = parse_seconds)]
    seconds: Duration,

    /// Size of the chunk that each record copies and searches
    #[arg(short = 's', long, value_name = "SIZE", default_value = "512K")]
    chunk_size: Bytes,

    /// Chunks to choose from
    #[arg(short = 'n', long, value_name = "N", default_value = "10", value_parser = parse_count::<NonZeroU32>)]
    chunks: NonZeroU32,

    /// Share of the time that each thread works. Below 100% it does a burst of fixed work, then
    /// sleeps for the rest of --period
    #[arg(long, value_name = "SHARE", default_value = "100%", value_parser = parse_share)]
    duty: f64,

    /// Length of one burst and its sleep
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = parse_duration)]
    period: Duration,

    /// Records in a burst. Set it when comparing runs [default: measured at the start, from --duty]
    #[arg(long, value_name = "RECORDS", value_parser = parse_count::<NonZeroU64>)]
    burst: Option<NonZeroU64>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let outcome = search::run(&settings(&args)?, &Stop::on_signals()?)?;
    if args.json { output::json(&outcome) } else { output::line(describe(&outcome)) }?;
    Ok(ExitCode::SUCCESS)
}

fn settings(args: &Args) -> Result<Settings, Usage> {
    let refuse = |wrong: bool, why: &str| if wrong { Err(Usage(why.into())) } else { Ok(()) };
    refuse(args.duty == 0.0, "--duty 0% would do no work\nGive a share such as 20%.")?;
    refuse(args.seconds.is_zero(), "--seconds 0 would do no work\nGive a time such as 10.")?;
    refuse(args.period.is_zero(), "--period is zero\nGive a time such as 50ms.")?;
    refuse(args.chunk_size < Bytes(8), "--chunk-size holds no 8-byte key\nTry 512K.")?;
    refuse(
        args.burst.is_some() && args.duty == 1.0,
        "--burst has no effect at --duty 100%\nAdd a share such as --duty 20%.",
    )?;

    let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
    let threads = args.threads.map_or_else(cpus, |threads| threads.get().into());
    let chunks = args.chunks.get() as usize;
    let needed = args.chunk_size.scale((chunks + threads) as f64);
    let memory = MemInfo::read(&Root::host()).map_or(Bytes::MAX, |memory| memory.total);
    refuse(
        needed > memory,
        &format!(
            "the chunks and their copies need {needed}, and this machine has {memory}\n\
             Lower --chunk-size, --chunks or --threads."
        ),
    )?;

    let busy = args.period.mul_f64(args.duty);
    let work = args.burst.map_or(Work::Lasting(busy), |records| Work::Records(records.get()));
    let sleep = args.period.saturating_sub(busy);
    let bursts = (args.duty < 1.0).then_some(Bursts { work, sleep });
    Ok(Settings { threads, duration: args.seconds, chunks, chunk_size: args.chunk_size, bursts })
}

fn describe(outcome: &Outcome) -> String {
    let latency = |what: &str, latency: &Option<Latency>| {
        let Latency { p50, p99, max, .. } = latency.as_ref()?;
        Some(format!("{what} p50 {p50} us, p99 {p99} us, max {max} us"))
    };
    let lines = [
        Some(format!("{:.0} records/s", outcome.records_per_second)),
        Some(format!("real {:.2} s", outcome.seconds)),
        Some(format!("cpu  {:.2} s", outcome.cpu_seconds)),
        outcome.burst_records.map(|records| format!("bursts of {records} records")),
        latency("woken after", &outcome.wakeup_latency_us),
        latency("done after ", &outcome.burst_latency_us),
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
