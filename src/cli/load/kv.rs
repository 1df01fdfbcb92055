//! `overbook load kv`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use crate::cli::output::{self, Usage};
use crate::cli::table::{Align, Table};
use crate::linux::signals::Stop;
use crate::load::kv::{Access, Outcome, Phase, Progress, Protocol, Server, Workload};
use crate::units::{Bytes, parse_duration, parse_share};

const DATA: &str = "The data (give every phase the same)";
const READING: &str = "The read phase";
const CLIENT: &str = "The client";

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("address").required(true))]
pub struct Args {
    /// What to do, in order
    #[arg(value_name = "PHASE", value_enum, ignore_case = true, default_values = ["fill", "read"])]
    phases: Vec<Phase>,

    /// The server's Unix socket
    #[arg(long, value_name = "PATH", group = "address")]
    socket: Option<PathBuf>,

    /// The server's TCP address
    #[arg(long, value_name = "HOST:PORT", group = "address")]
    server: Option<String>,

    /// Do not fail when the server has evicted keys
    #[arg(long)]
    allow_missing: bool,

    /// Report the speed on stderr this often
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    report_every: Option<Duration>,

    /// Print JSON, with the whole latency histogram
    #[arg(long)]
    json: bool,

    /// How many keys
    #[arg(long, value_name = "N", default_value_t = 10_000, help_heading = DATA)]
    keys: u64,

    /// The number of the first key
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = DATA)]
    first_key: u64,

    /// What comes before a key's number
    #[arg(long, value_name = "TEXT", default_value = "overbook-", help_heading = DATA)]
    key_prefix: String,

    /// The size of each value
    #[arg(long, value_name = "SIZE", default_value = "2000", help_heading = DATA)]
    value_size: Bytes,

    /// How much of each value compresses away; the rest is random
    #[arg(long, value_name = "PERCENT", default_value = "50%", value_parser = parse_share, help_heading = DATA)]
    compressible: f64,

    /// Decides the values and the order of reads
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = DATA)]
    seed: u64,

    /// The share of keys that is read
    #[arg(long, value_name = "PERCENT", default_value = "100%", value_parser = parse_share, help_heading = READING)]
    hot: f64,

    /// Hot keys lie in evenly spaced runs of this many
    #[arg(long, value_name = "N", default_value_t = 1000, help_heading = READING)]
    run_length: u64,

    /// How reads are spread over the hot keys
    #[arg(long, value_enum, ignore_case = true, default_value_t, help_heading = READING)]
    access: Access,

    /// Stop after this many gets [default: as many as there are hot keys]
    #[arg(long, value_name = "N", help_heading = READING)]
    requests: Option<u64>,

    /// Begin this far into the sequence of gets, so that one read differs from the last
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = READING)]
    first_request: u64,

    /// Stop after this time
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = READING)]
    duration: Option<Duration>,

    /// Which of memcached's protocols to speak
    #[arg(long, value_enum, ignore_case = true, default_value_t, help_heading = CLIENT)]
    protocol: Protocol,

    /// How many threads make requests
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = CLIENT)]
    threads: usize,

    /// Connections for each thread
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = CLIENT)]
    connections: usize,

    /// Requests sent together on a connection
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = CLIENT)]
    pipeline: usize,

    /// How long to wait for the server to start
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration, help_heading = CLIENT)]
    wait: Duration,

    /// How long to wait for an answer
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration, help_heading = CLIENT)]
    timeout: Duration,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let workload = Workload {
        server: args
            .server
            .map_or_else(|| Server::Unix(args.socket.unwrap_or_default()), Server::Tcp),
        protocol: args.protocol,
        key_prefix: args.key_prefix,
        first_key: args.first_key,
        keys: args.keys,
        value_size: args.value_size,
        compressible: args.compressible,
        seed: args.seed,
        first_request: args.first_request,
        hot: args.hot,
        run_length: args.run_length,
        access: args.access,
        requests: args.requests,
        duration: args.duration,
        threads: args.threads,
        connections: args.connections,
        pipeline: args.pipeline,
        wait: args.wait,
        timeout: args.timeout,
        report_every: args.report_every,
    };
    workload.check().map_err(|error| Usage(error.to_string()))?;
    let stop = Stop::on_signals()?;

    let mut outcomes = Vec::new();
    let ran = args.phases.iter().try_for_each(|&phase| {
        stop.check()?;
        outcomes.push(workload.run(phase, &stop, |progress| report(progress, args.json))?);
        // A signal is one way to end reading. A fill or a check that it cuts short has failed.
        if phase != Phase::Read {
            stop.check()?;
        }
        anyhow::Ok(())
    });
    match outcomes[..] {
        [] => {}
        _ if args.json => output::json(&json!({ "protocol": args.protocol, "phases": outcomes }))?,
        _ => output::line(table(&outcomes))?,
    }
    ran?;
    outcomes.iter().try_for_each(|outcome| judge(outcome, args.allow_missing))?;
    Ok(ExitCode::SUCCESS)
}

fn report(progress: &Progress, as_json: bool) {
    let Progress { phase, requests, elapsed_seconds, ops_per_second } = progress;
    if as_json {
        tracing::info!("{}", json!(progress));
    } else {
        tracing::info!(
            "{} {elapsed_seconds:7.1}s {ops_per_second:9.0} ops/s {requests:12} requests",
            name(*phase)
        );
    }
}

fn name(phase: Phase) -> String {
    format!("{phase:?}").to_lowercase()
}

fn table(outcomes: &[Outcome]) -> Table {
    let figures = [
        "requests", "ops/s", "mean ms", "p50", "p99", "p99.9", "max", "missing", "wrong", "refused",
    ];
    let mut columns = vec![("phase", Align::Left)];
    columns.extend(figures.map(|title| (title, Align::Right)));
    let mut table = Table::new(&columns);
    for Outcome { phase, requests, ops_per_second, latency_ms: ms, faults, .. } in outcomes {
        let start = [name(*phase), requests.to_string(), format!("{ops_per_second:.0}")];
        let latencies = [ms.mean, ms.p50, ms.p99, ms.p999, ms.max].map(|ms| format!("{ms:.3}"));
        let counts = [faults.missing, faults.wrong, faults.refused].map(|count| count.to_string());
        table.row(start.into_iter().chain(latencies).chain(counts));
    }
    table
}

fn judge(Outcome { faults, requests, .. }: &Outcome, allow_missing: bool) -> Result<()> {
    if let Some(key) = &faults.first_wrong_key {
        bail!(
            "{} of {requests} values came back wrong, among them that of {key}\n\
             If --seed, --value-size and --compressible are those of the fill, the data has changed.",
            faults.wrong
        );
    }
    if let Some(reason) = &faults.first_refusal {
        bail!(
            "the server refused {} of {requests} requests: {reason}\n\
             Check its memory limit (-m) and its largest item (-I).",
            faults.refused
        );
    }
    ensure!(
        allow_missing || faults.missing == 0,
        "{} of {requests} gets found no value\n\
         Fill first, with enough memory in the server (-m), or add --allow-missing.",
        faults.missing
    );
    Ok(())
}
