//! `overbook topology`: the packing levels, and where busy threads would go.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use serde::Serialize;

use super::options::parse_fill;
use super::output;
use super::table::{Align, Table};
use crate::cpu::plan;
use crate::cpu::topology::{BigCore, Fill, LevelKind, Topology};
use crate::linux::cpus::{Cpu, CpuSet};
use crate::linux::root::Root;
use crate::text::counted;

const WIDTH: usize = 80;

#[derive(clap::Args)]
pub struct Args {
    /// Read a copy of /sys and /proc under DIR
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,

    /// Show where this many busy threads would go
    #[arg(long, value_name = "THREADS")]
    plan: Option<usize>,

    /// Busy threads that a small core takes before another big core is woken
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_fill)]
    fill: Fill,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn read_topology(sysroot: Option<&Path>) -> Result<Topology> {
    let fix = match sysroot {
        Some(_) => {
            "--sysroot takes a directory that holds sys/ and proc/. Unpack an archive first."
        }
        None => "Check that sysfs is mounted on /sys.",
    };
    let root = sysroot.map_or_else(Root::host, Root::at);
    Topology::read(&root).map_err(|error| anyhow!("{error:#}\n{fix}"))
}

#[derive(Serialize)]
struct Report<'a> {
    cpus: usize,
    small_cores: usize,
    big_cores: usize,
    nodes: usize,
    online: &'a CpuSet,
    isolated: &'a CpuSet,
    shared_partition: bool,
    levels: Vec<LevelReport<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<Plan>,
}

#[derive(Serialize)]
struct LevelReport<'a> {
    name: LevelKind,
    count: usize,
    groups: &'a [CpuSet],
}

#[derive(Serialize)]
struct Plan {
    threads: usize,
    fill: Fill,
    cpus: Vec<Cpu>,
    big_cores: usize,
    big_cores_spread: usize,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let topology = read_topology(args.sysroot.as_deref())?;
    let busy = plan::pack(&topology, args.plan.unwrap_or(0), args.fill);
    let levels = topology.levels.iter().map(|level| LevelReport {
        name: level.kind,
        count: level.groups.len(),
        groups: &level.groups,
    });
    let report = Report {
        cpus: topology.online.len(),
        small_cores: topology.small_core_count(),
        big_cores: topology.big_cores.len(),
        nodes: topology.nodes.len(),
        online: &topology.online,
        isolated: &topology.isolated,
        shared_partition: topology.shared_partition,
        levels: levels.collect(),
        plan: args.plan.map(|threads| Plan {
            threads,
            fill: args.fill,
            cpus: busy.iter().collect(),
            big_cores: topology.big_cores_in(&busy),
            big_cores_spread: plan::big_cores_when_spread(&topology, threads),
        }),
    };
    if args.json {
        output::json(&report)?;
    } else {
        let mut parts = vec![summary(&report), levels_table(&report), map(&topology, &busy)];
        parts.extend(report.plan.as_ref().map(|plan| verdict(plan, &busy, report.big_cores)));
        output::line(parts.join("\n\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn summary(report: &Report<'_>) -> String {
    let mut summary = [
        counted(report.cpus, "CPU"),
        counted(report.small_cores, "small core"),
        counted(report.big_cores, "big core"),
        counted(report.nodes, "node"),
    ]
    .join(", ");
    if report.shared_partition {
        summary += " (shared partition)";
    }
    summary
}

fn levels_table(report: &Report<'_>) -> String {
    let mut table = Table::new(&[
        ("level", Align::Left),
        ("count", Align::Right),
        ("CPUs each", Align::Right),
        ("the first", Align::Left),
    ]);
    for level in report.levels.iter().rev() {
        let name = match level.name {
            LevelKind::Thread => "thread",
            LevelKind::SmallCore => "small core",
            LevelKind::BigCore => "big core",
            LevelKind::Cache => "cache",
            LevelKind::Package => "package",
            LevelKind::Node => "node",
        };
        let sizes = || level.groups.iter().map(CpuSet::len);
        let each = match (sizes().min().unwrap_or(0), sizes().max().unwrap_or(0)) {
            (least, most) if least == most => most.to_string(),
            (least, most) => format!("{least} to {most}"),
        };
        let first = level.groups.first().map(|cpus| abridged(cpus, 44)).unwrap_or_default();
        table.row([name.to_string(), level.count.to_string(), each, first]);
    }
    table.to_string()
}

/// A row of big cores for each node, in packing order, each row led by its first CPU's number.
fn map(topology: &Topology, busy: &CpuSet) -> String {
    let glyph = |cpu| match cpu {
        _ if busy.contains(cpu) => '#',
        _ if topology.isolated.contains(cpu) => 'x',
        _ => '.',
    };
    let draw = |core: &BigCore| {
        let small_cores = core.small_cores.iter().map(|small| small.iter().map(glyph).collect());
        format!("[{}]", small_cores.collect::<Vec<String>>().join("|"))
    };
    let mut lines = Vec::new();
    for (node, cpus) in &topology.nodes {
        lines.push(format!("node {node}: CPUs {}", abridged(cpus, WIDTH - 16)));
        let cores: Vec<_> = topology.big_cores.iter().filter(|core| core.node == *node).collect();
        let widest = cores.iter().map(|core| draw(core).len()).max().unwrap_or(1);
        let per_row = 1 << ((WIDTH - 14) / widest).max(1).ilog2();
        let classes = cores.chunk_by(|a, b| a.speed_class == b.speed_class);
        for row in classes.flat_map(|class| class.chunks(per_row)) {
            let first = row[0].cpus.first().map_or(0, |Cpu(cpu)| cpu);
            let drawn: String = row.iter().map(|core| draw(core)).collect();
            let note = if row[0].speed_class > 0 { " slower" } else { "" };
            lines.push(format!("{first:>6} {drawn}{note}"));
        }
    }
    let legend = [
        (true, "[ ] big core"),
        (topology.small_core_count() > topology.big_cores.len(), "| between small cores"),
        (true, ". CPU"),
        (!busy.is_empty(), "# busy"),
        (!topology.isolated.is_empty(), "x isolated"),
    ];
    let legend: Vec<_> = legend.iter().filter(|(shown, _)| *shown).map(|(_, key)| *key).collect();
    format!("{}\n\n{}", lines.join("\n"), legend.join("   "))
}

fn verdict(plan: &Plan, busy: &CpuSet, big_cores: usize) -> String {
    format!(
        "{}, packed: {} of {} awake (spread: {})\nCPUs: {}",
        counted(plan.threads, "busy thread"),
        plan.big_cores,
        counted(big_cores, "big core"),
        plan.big_cores_spread,
        if busy.is_empty() { "none".into() } else { abridged(busy, WIDTH - 6) },
    )
}

/// The list, cut at a comma if it is longer than `width`. `--json` has it whole.
fn abridged(cpus: &CpuSet, width: usize) -> String {
    let list = cpus.to_string();
    let cut = (list.len() > width).then(|| list[..width - 3].rfind(',')).flatten();
    cut.map_or_else(|| list.clone(), |comma| format!("{},...", &list[..comma]))
}
