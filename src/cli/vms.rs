//! `overbook vms`

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::options::require_root;
use super::table::{Align, Table};
use super::targets;
use crate::linux::maps::span;
use crate::linux::process::Pid;
use crate::memory::survey::footprint;
use crate::target::{Manager, Name, Selection, Spec, Target};
use crate::text::printable;
use crate::units::Bytes;

#[derive(clap::Args)]
pub struct Args {
    /// vm:NAME, pid:N or cgroup:PATH [default: every VM]
    #[arg(value_name = "TARGET", value_parser = targets::target_parser())]
    specs: Vec<Spec>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    name: Name,
    pid: Pid,
    manager: Manager,
    size_bytes: Bytes,
    resident_bytes: Bytes,
    swapped_bytes: Bytes,
    huge_bytes: Bytes,
    ram: Vec<Ram>,
    vcpu_threads: Vec<Pid>,
    cgroup: Option<String>,
    own_cgroup: bool,
}

#[derive(Serialize)]
struct Ram {
    address: u64,
    bytes: Bytes,
}

pub fn run(args: Args) -> Result<ExitCode> {
    require_root("vms")?;
    let found = targets::find(Selection { specs: args.specs, firecracker: true })?;
    found.each("describe", describe).report(args.json, table)
}

fn describe(target: &Target) -> Result<Row> {
    let Some(vm) = target.vm() else { anyhow::bail!("it holds no KVM VM") };
    let ram = vm
        .ram()?
        .into_iter()
        .map(|m| Ram { address: m.addresses.start, bytes: span(&m.addresses) });
    let (ram, footprint): (Vec<Ram>, _) = (ram.collect(), footprint(target)?);
    Ok(Row {
        name: target.name.clone(),
        pid: vm.process.pid(),
        manager: vm.manager,
        size_bytes: ram.iter().map(|part| part.bytes).sum(),
        resident_bytes: footprint.resident,
        swapped_bytes: footprint.swapped,
        huge_bytes: footprint.huge,
        ram,
        vcpu_threads: vm.vcpu_threads()?,
        cgroup: target.memcg()?.map(|memcg| memcg.cgroup().path().to_string_lossy().into()),
        own_cgroup: target.own_memcg().is_ok(),
    })
}

fn table(rows: &[(Target, Row)]) -> String {
    use Align::{Left, Right};
    let mut table = Table::new(&[
        ("TARGET", Left),
        ("PID", Right),
        ("MANAGER", Left),
        ("VCPUS", Right),
        ("RAM", Right),
        ("RESIDENT", Right),
        ("SWAPPED", Right),
        ("CGROUP", Left),
    ]);
    for (target, row) in rows {
        let shared = if row.own_cgroup { "" } else { " (shared)" };
        table.row([
            target.to_string(),
            row.pid.to_string(),
            row.manager.to_string(),
            row.vcpu_threads.len().to_string(),
            row.size_bytes.to_string(),
            row.resident_bytes.to_string(),
            row.swapped_bytes.to_string(),
            row.cgroup.as_ref().map_or("-".into(), |path| printable(path) + shared),
        ]);
    }
    table.to_string()
}
