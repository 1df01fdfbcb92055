//! `overbook stat`: lparstat's columns on any machine.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::options::{parse_count, parse_seconds};
use super::output;
use super::topology::read_topology;
use crate::cpu::usage::{Configuration, Sample, Usage};
use crate::linux::cpu_layout;
use crate::linux::root::Root;
use crate::text::or_dash;

/// `/proc/stat` counts in hundredths of a second.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

const COLUMNS: [(&str, usize); 13] = [
    ("%user", 6),
    ("%sys", 6),
    ("%wait", 5),
    ("%idle", 6),
    ("physc", 6),
    ("%entc", 6),
    ("lbusy", 6),
    ("app", 5),
    ("vcsw", 5),
    ("phint", 5),
    ("%nice", 6),
    ("%steal", 6),
    ("awake", 5),
];

#[derive(clap::Args)]
pub struct Args {
    /// Time between rows: seconds, or a duration such as 500ms [default: one row, since boot]
    #[arg(value_parser = parse_interval)]
    interval: Option<Duration>,

    /// Rows to print [default: until interrupted]
    #[arg(value_parser = parse_count::<NonZeroU64>)]
    count: Option<NonZeroU64>,

    /// Cores that %entc is measured against [default: the partition's, or the cgroup's quota]
    #[arg(long, value_name = "CORES", value_parser = parse_cores)]
    entitlement: Option<f64>,

    /// Read a copy of /proc and /sys under DIR
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,

    /// Print one row, for the time from this earlier copy to the one in --sysroot
    #[arg(long, value_name = "DIR", requires = "sysroot", conflicts_with = "interval")]
    since: Option<PathBuf>,

    /// Print a JSON object for each row, one to a line
    #[arg(long)]
    json: bool,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    match parse_seconds(text).map_err(|error| error.to_string())? {
        interval if interval >= SHORTEST_INTERVAL => Ok(interval),
        _ => Err("the kernel's counters are too coarse for that; use 100ms or more".into()),
    }
}

fn parse_cores(text: &str) -> Result<f64, &'static str> {
    let cores = text.trim().parse().ok().filter(|cores| (0.01..1e6).contains(cores));
    cores.ok_or("write a number of cores, 0.01 or more, such as 4 or 0.5")
}

pub fn run(args: Args) -> Result<ExitCode> {
    let root = args.sysroot.clone().map_or_else(Root::host, Root::at);
    let mut topology = read_topology(args.sysroot.as_deref())?;
    let recorded = args.sysroot.is_some() && args.interval.is_none();
    let mut sample = if recorded { Sample::recorded(&root)? } else { Sample::now(&root)? };
    let earlier = args.since.map(|dir| Sample::recorded(&Root::at(dir))).transpose()?;
    let configure = |sample: &_, topology: &_| {
        let found = Configuration::read(&root, sample, topology);
        Configuration { entitlement: args.entitlement.or(found.entitlement), ..found }
    };
    let mut printer = Printer { json: args.json, header: None };

    let Some(interval) = args.interval else {
        let configuration = configure(&sample, &topology);
        let usage = match earlier {
            Some(earlier) => {
                Usage::between(&earlier, &sample, &topology, configuration.entitlement)
            }
            None => Usage::since_boot(&sample, &topology, configuration.entitlement),
        };
        printer.row(&configuration, &usage)?;
        return Ok(ExitCode::SUCCESS);
    };

    for _ in 0..args.count.map_or(u64::MAX, NonZeroU64::get) {
        std::thread::sleep(interval);
        if cpu_layout::online(&root)? != topology.online {
            topology = read_topology(args.sysroot.as_deref())?;
        }
        let earlier = std::mem::replace(&mut sample, Sample::now(&root)?);
        let configuration = configure(&sample, &topology);
        let usage = Usage::between(&earlier, &sample, &topology, configuration.entitlement);
        printer.row(&configuration, &usage)?;
    }
    Ok(ExitCode::SUCCESS)
}

struct Printer {
    json: bool,
    /// The last one printed. It is printed again when the machine changes.
    header: Option<String>,
}

impl Printer {
    fn row(&mut self, configuration: &Configuration, usage: &Usage) -> Result<()> {
        #[derive(Serialize)]
        struct Row<'a> {
            configuration: &'a Configuration,
            #[serde(flatten)]
            usage: &'a Usage,
        }
        if self.json {
            return output::line(serde_json::to_string(&Row { configuration, usage })?);
        }
        // vcsw is a running total that soon outgrows its title.
        let vcsw_width = usage.vcsw.map_or(0, |_| 11);
        let line = |cells: [String; COLUMNS.len()]| {
            let padded = cells.iter().zip(COLUMNS).map(|(cell, (title, width))| {
                let width = if title == "vcsw" { width.max(vcsw_width) } else { width };
                format!("{cell:>width$}")
            });
            output::line(padded.collect::<Vec<_>>().join(" "))
        };
        let header = header(configuration);
        if self.header.as_ref() != Some(&header) {
            output::line(format_args!("System Configuration\n{header}\n"))?;
            line(COLUMNS.map(|(title, _)| title.to_string()))?;
            line(COLUMNS.map(|_| "-----".to_string()))?;
            self.header = Some(header);
        }
        line(cells(usage))
    }
}

fn header(configuration: &Configuration) -> String {
    let Configuration { shared, capped, smt, lcpu, memory_bytes, pool_cpus, entitlement } =
        configuration;
    format!(
        "type={} mode={} smt={} lcpu={lcpu} mem={} kB cpus={} ent={}",
        or_dash(shared.map(|shared| if shared { "Shared" } else { "Dedicated" })),
        or_dash(capped.map(|capped| if capped { "Capped" } else { "Uncapped" })),
        if *smt > 1 { smt.to_string() } else { "Off".into() },
        or_dash(memory_bytes.map(|bytes| bytes / 1024)),
        or_dash(*pool_cpus),
        or_dash(entitlement.map(fixed)),
    )
}

fn cells(usage: &Usage) -> [String; COLUMNS.len()] {
    let mark = if usage.physc_estimated { "~" } else { "" };
    let marked = |figure| format!("{mark}{}", fixed(figure));
    [
        fixed(usage.user_percent),
        fixed(usage.sys_percent),
        fixed(usage.wait_percent),
        fixed(usage.idle_percent),
        marked(usage.physc),
        or_dash(usage.entc_percent.map(marked)),
        fixed(usage.lbusy_percent),
        or_dash(usage.app.map(fixed)),
        or_dash(usage.vcsw),
        or_dash(usage.phint),
        fixed(usage.nice_percent),
        fixed(usage.steal_percent),
        usage.awake.to_string(),
    ]
}

fn fixed(figure: f64) -> String {
    format!("{figure:.2}")
}
