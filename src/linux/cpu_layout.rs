//! What sysfs says about CPUs and NUMA nodes. Any of it may be missing, save the CPUs themselves.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::Path;

use super::cpus::{Cpu, CpuSet};
use super::root::{self, Root, naming};

const CPUS: &str = "/sys/devices/system/cpu";
const NODES: &str = "/sys/devices/system/node";

/// The CPUs that one CPU shares each thing with. The sets may name offline CPUs.
#[derive(Clone, Debug, Default)]
pub struct Siblings {
    pub core: Option<CpuSet>,
    pub l1_data: Option<CpuSet>,
    pub last_cache: Option<CpuSet>,
    pub package: Option<CpuSet>,
}

#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// An entry for each online CPU.
    pub siblings: BTreeMap<Cpu, Siblings>,
    /// `cpu_capacity`, or else the top frequency: comparable within one machine only.
    pub speed: BTreeMap<Cpu, u64>,
    pub nodes: BTreeMap<u32, CpuSet>,
    pub isolated: CpuSet,
}

impl Layout {
    pub fn read(root: &Root) -> io::Result<Self> {
        let online = online(root)?;
        let dir = |Cpu(cpu)| root.path(CPUS).join(format!("cpu{cpu}"));
        let speeds = |file: &str| -> Option<BTreeMap<Cpu, u64>> {
            online.iter().map(|cpu| Some((cpu, number(&dir(cpu).join(file))?))).collect()
        };
        // x86 reports one capacity for all CPUs on most hybrid parts.
        let differ = |speeds: &BTreeMap<Cpu, u64>| speeds.values().min() != speeds.values().max();
        let speed = speeds("cpu_capacity").filter(differ);
        let node = |id| {
            let cpus = cpu_set(&root.path(NODES).join(format!("node{id}")), "cpumap", "cpulist");
            Some((id, cpus?))
        };
        let nodes = numbered(&root.path(NODES), "node").unwrap_or_default();
        Ok(Self {
            siblings: online.iter().map(|cpu| (cpu, siblings(&dir(cpu)))).collect(),
            speed: speed.or_else(|| speeds("cpufreq/cpuinfo_max_freq")).unwrap_or_default(),
            nodes: nodes.into_iter().filter_map(node).collect(),
            isolated: isolated(root),
        })
    }
}

pub fn online(root: &Root) -> io::Result<CpuSet> {
    let cpus = root.path(CPUS);
    if let Some(online) = root.value(Path::new(CPUS).join("online")) {
        return Ok(online);
    }
    // A CPU that cannot be taken offline has no `online` file.
    let is_online = |cpu: &u32| number(&cpus.join(format!("cpu{cpu}/online"))) != Some(0);
    Ok(numbered(&cpus, "cpu")?.into_iter().filter(is_online).map(Cpu).collect())
}

/// The CPUs that `isolcpus=` took from the scheduler.
pub fn isolated(root: &Root) -> CpuSet {
    root.value(Path::new(CPUS).join("isolated")).unwrap_or_default()
}

fn siblings(cpu: &Path) -> Siblings {
    let topology = cpu.join("topology");
    let mut caches: Vec<(u64, CpuSet)> = Vec::new();
    for index in numbered(&cpu.join("cache"), "index").unwrap_or_default() {
        let cache = cpu.join(format!("cache/index{index}"));
        if root::read(&cache.join("type")).is_ok_and(|kind| kind != "Instruction") {
            let shared = cpu_set(&cache, "shared_cpu_map", "shared_cpu_list");
            caches.extend(number(&cache.join("level")).zip(shared));
        }
    }
    caches.sort();
    Siblings {
        core: cpu_set(&topology, "thread_siblings", "thread_siblings_list")
            .or_else(|| cpu_set(&topology, "core_cpus", "core_cpus_list")),
        l1_data: caches.first().filter(|(level, _)| *level == 1).map(|(_, cpus)| cpus.clone()),
        last_cache: caches.pop().map(|(_, cpus)| cpus),
        package: cpu_set(&topology, "core_siblings", "core_siblings_list")
            .or_else(|| cpu_set(&topology, "package_cpus", "package_cpus_list")),
    }
}

/// Old kernels have only the mask.
fn cpu_set(dir: &Path, mask: &str, list: &str) -> Option<CpuSet> {
    let from_mask = || CpuSet::from_mask(&root::read(&dir.join(mask)).ok()?).ok();
    from_mask().or_else(|| root::read(&dir.join(list)).ok()?.parse().ok())
}

fn number(path: &Path) -> Option<u64> {
    root::read(path).ok()?.trim().parse().ok()
}

/// The numbers of the entries in `dir` that are called `prefix` and a number.
fn numbered(dir: &Path, prefix: &str) -> io::Result<Vec<u32>> {
    let number = |entry: fs::DirEntry| -> Option<u16> {
        entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()
    };
    let entries = fs::read_dir(dir).map_err(|error| naming(dir, error))?;
    Ok(entries.flatten().filter_map(number).map(u32::from).collect())
}
