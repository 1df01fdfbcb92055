//! `overbook status`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};

use super::options::StateDir;
use super::output;
use super::table::{Align, Table};
use super::targets::target_parser;
use crate::daemon::Remote;
use crate::daemon::status::{Status, Step, TargetStatus};
use crate::linux::cpus::{Cpu, CpuSet};
use crate::target::{Finder, Selection, Spec};
use crate::text::nearest;
use crate::units::{Bytes, show_duration};

#[derive(clap::Args)]
pub struct Args {
    /// Show only these, in full: vm:NAME, pid:N or cgroup:PATH
    #[arg(value_name = "TARGET", value_parser = target_parser())]
    specs: Vec<Spec>,

    #[command(flatten)]
    state: StateDir,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut status = Remote { state_dir: &args.state.state_dir }.status()?;
    let errors = narrow(&mut status, &args.specs);
    if args.json {
        output::json(&status)?;
    } else if args.specs.is_empty() {
        output::line(overview(&status))?;
    } else if !status.targets.is_empty() {
        let in_full =
            status.targets.iter().map(|t| format!("{}\n  {}", t.target, details(t).join("\n  ")));
        output::line(in_full.collect::<Vec<_>>().join("\n\n"))?;
    }
    Ok(output::fail_each(&errors))
}

/// Keeps only the targets that `specs` stand for, if there are any, and gives an error for each
/// spec that stands for none.
pub fn narrow(status: &mut Status, specs: &[Spec]) -> Vec<Error> {
    let (mut wanted, mut errors) = (vec![specs.is_empty(); status.targets.len()], Vec::new());
    for spec in specs {
        let matched = matches(&status.targets, spec);
        matched.iter().for_each(|&index| wanted[index] = true);
        if matched.is_empty() {
            let known = status.targets.iter().map(|it| it.target.as_str());
            let hint = nearest(&spec.to_string(), known).map(|it| format!("Did you mean {it}? "));
            errors.push(anyhow!(
                "the daemon has no target {spec}\n{}`overbook status` lists them.",
                hint.unwrap_or_default()
            ));
        }
    }
    let mut wanted = wanted.into_iter();
    status.targets.retain(|_| wanted.next() == Some(true));
    errors
}

fn matches(targets: &[TargetStatus], spec: &Spec) -> Vec<usize> {
    let those = |test: &dyn Fn(&TargetStatus) -> bool| {
        (0..targets.len()).filter(|&index| test(&targets[index])).collect::<Vec<_>>()
    };
    match spec {
        Spec::Pid(pid) => those(&|it| it.memory.pid == Some(*pid)),
        // As it is displayed, or else as it is.
        Spec::Vm(name) => match those(&|it| it.target.strip_prefix("vm:") == Some(&name.text())) {
            shown if shown.is_empty() => those(&|it| it.target == spec.to_string()),
            shown => shown,
        },
        Spec::Cgroup(_) => {
            let selection = Selection { specs: vec![spec.clone()], firecracker: true };
            let found = Finder::new(selection).find().unwrap_or_default();
            those(&|it| found.targets.iter().any(|target| it.is(target)))
        }
    }
}

fn overview(status: &Status) -> String {
    use Align::{Left, Right};
    let mut lines = vec![daemon_line(status)];
    lines.extend(host_lines(status));
    if let Some(error) = &status.daemon.config_error {
        lines.push(format!("the last reload was refused: {}", error.replace('\n', "\n  ")));
    }
    if status.targets.is_empty() {
        return lines.join("\n");
    }
    let mut table = Table::new(&[
        ("TARGET", Left),
        ("SIZE", Right),
        ("HOT", Right),
        ("COLD", Right),
        ("SAVED", Right),
        ("REFAULTS/MIN", Right),
        ("TRACKER", Left),
        ("CPUS", Left),
        ("DECISION", Left),
    ]);
    let mut fixes = Vec::new();
    for it in &status.targets {
        table.row([
            it.target.clone(),
            it.memory.size_bytes.to_string(),
            measured(it, it.memory.hot_bytes),
            measured(it, it.memory.cold_bytes),
            it.saved_bytes.to_string(),
            refaults(it),
            tracker(it),
            cpus(it),
            step(&it.decision),
        ]);
        if let Some(fix) = &it.fix
            && !fixes.iter().any(|(known, _)| *known == fix)
        {
            fixes.push((fix, &it.target));
        }
    }
    lines.push(format!("\n{table}"));
    if status.targets.iter().any(|it| it.provisional) {
        lines.push("~ watched for less than cold-after so far".into());
    }
    let fixes =
        fixes.iter().map(|(fix, target)| format!("\n{target}: {}", fix.replace('\n', "\n  ")));
    lines.into_iter().chain(fixes).collect::<Vec<_>>().join("\n")
}

pub fn daemon_line(status: &Status) -> String {
    let daemon = &status.daemon;
    let mode = match (daemon.paused_seconds, &status.host.short[..]) {
        (Some(left), _) => format!("paused for another {}", seconds(left)),
        (None, []) => "at ease".into(),
        (None, pools) => format!("short of memory: {}", pools.join(", ")),
    };
    let dry_run = if daemon.dry_run { ", dry run" } else { "" };
    let up = seconds(daemon.uptime_seconds);
    format!("overbook {}, pid {}, up {up}{dry_run}: {mode}", daemon.version, daemon.pid)
}

pub fn host_lines(status: &Status) -> [String; 2] {
    let host = &status.host;
    let swap = match host.swap_bytes {
        Bytes::ZERO => "no swap".into(),
        size => format!("swap {} free of {size}", host.swap_free_bytes),
    };
    let (free, all, kept) = (host.free_bytes, host.memory_bytes, host.keep_free_bytes);
    let targets = match status.targets.len() {
        1 => "1 target".into(),
        count => format!("{count} targets"),
    };
    let room = host.more_vms_fit.map_or(String::new(), |count| match count {
        0 => "; no more such VMs would fit".into(),
        _ => format!("; about {count} more such VMs would fit"),
    });
    [
        format!("RAM {free} free of {all} (keeps {kept}); {swap}"),
        format!("saved {} on {targets}{room}", host.saved_bytes),
    ]
}

fn details(it: &TargetStatus) -> Vec<String> {
    let memory = &it.memory;
    let mut rows = vec![
        ("pid", memory.pid.map_or("-".into(), |pid| pid.to_string())),
        ("state", it.state.to_string().replace('_', " ")),
        ("decision", step(&it.decision)),
    ];
    rows.extend(it.fix.iter().map(|fix| ("fix", fix.replace('\n', " "))));
    rows.extend(it.last_action.iter().map(|last| ("last action", past_step(last))));
    let (resident, huge) = (memory.resident_bytes, memory.huge_bytes);
    rows.extend([
        ("size", memory.size_bytes.to_string()),
        ("resident", format!("{resident}, of which {huge} is in huge pages")),
    ]);
    if it.measured {
        let window =
            show_duration(Duration::try_from_secs_f64(memory.window_seconds).unwrap_or_default());
        rows.push(("hot", format!("{}, used within {window}", memory.hot_bytes)));
        rows.push(("cold", format!("{} ±{}", memory.cold_bytes, memory.margin_bytes)));
    }
    rows.extend([
        ("saved", format!("{}, with {} in swap", it.saved_bytes, memory.swapped_bytes)),
        ("refaults/min", refaults(it)),
        ("tracker", tracker(it)),
    ]);
    rows.extend(
        it.packing.iter().map(|packing| ("CPUs", format!("{}: {}", cpus(it), packing.reason))),
    );
    rows.iter().map(|(name, value)| format!("{name:14}{value}")).collect()
}

pub fn seconds(seconds: f64) -> String {
    let whole = Duration::from_secs(seconds.round() as u64);
    humantime::format_duration(whole).to_string()
}

pub fn step(step: &Step) -> String {
    format!("{}: {}", step.action, step.reason)
}

pub fn past_step(past: &Step) -> String {
    format!("{} ago, {}", seconds(past.seconds_ago), step(past))
}

pub fn measured(it: &TargetStatus, size: Bytes) -> String {
    match (it.measured, it.provisional) {
        (false, _) => "-".into(),
        (true, true) => format!("~{size}"),
        (true, false) => size.to_string(),
    }
}

pub fn refaults(it: &TargetStatus) -> String {
    let both = it.refaults_per_minute.zip(it.refault_budget_per_minute);
    both.map_or("-".into(), |(rate, budget)| format!("{rate:.0} of {budget}"))
}

pub fn tracker(it: &TargetStatus) -> String {
    it.memory.tracker.map_or("-".into(), |tracker| tracker.to_string())
}

pub fn cpus(it: &TargetStatus) -> String {
    let cpus: CpuSet = it.packing.iter().flat_map(|it| &it.cpus).copied().map(Cpu).collect();
    if cpus.is_empty() { "-".into() } else { cpus.to_string() }
}
