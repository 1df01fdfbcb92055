//! lparstat's figures from two samples: PowerVM's own counters there, estimates elsewhere.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::topology::Topology;
use crate::linux::cpu_time::{self, CpuTimes, Ticks};
use crate::linux::lparcfg::{self, Lparcfg};
use crate::linux::root::{self, Root};

/// A big core that is busier than this counts as awake.
const AWAKE_ABOVE: f64 = 0.05;

/// The counters at one moment.
#[derive(Clone, Debug)]
pub struct Sample {
    uptime: Option<Duration>,
    times: CpuTimes,
    partition: Option<Partition>,
}

#[derive(Clone, Debug)]
struct Partition {
    lparcfg: Lparcfg,
    timebase: Option<u64>,
    phantom_interrupts: Option<u64>,
}

impl Sample {
    pub fn now(root: &Root) -> Result<Self> {
        Self::read(root, Some(cpu_time::uptime()))
    }

    /// From a snapshot, at the time that it records.
    pub fn recorded(root: &Root) -> Result<Self> {
        Self::read(root, cpu_time::recorded_uptime(root))
    }

    fn read(root: &Root, uptime: Option<Duration>) -> Result<Self> {
        let times = CpuTimes::read(root).context("cannot read CPU times")?;
        let partition = Lparcfg::read(root).map(|lparcfg| Partition {
            lparcfg,
            timebase: lparcfg::timebase(root),
            phantom_interrupts: lparcfg::phantom_interrupts(root),
        });
        Ok(Self { uptime, times, partition })
    }

    fn lpar(&self, key: &str) -> Option<u64> {
        self.partition.as_ref()?.lparcfg.get(key)
    }

    /// The cores that a partition is entitled to.
    fn entitlement(&self) -> Option<f64> {
        let hundredths = self.lpar("DesEntCap").or(self.lpar("partition_entitled_capacity"));
        hundredths.map(|hundredths| hundredths as f64 / 100.0)
    }
}

/// lparstat's header line.
#[derive(Clone, Debug, Serialize)]
pub struct Configuration {
    /// Whether this is a shared partition; `None` where it is no PowerVM partition at all.
    pub shared: Option<bool>,
    pub capped: Option<bool>,
    pub smt: usize,
    /// Big cores, which PowerVM calls virtual processors.
    pub lcpu: u64,
    pub memory_bytes: Option<u64>,
    pub pool_cpus: Option<u64>,
    pub entitlement: Option<f64>,
}

impl Configuration {
    pub fn read(root: &Root, sample: &Sample, topology: &Topology) -> Self {
        let quota = || cpu_time::own_quota(root);
        let memory = root.read("/proc/meminfo").ok();
        let memory_kib = memory.and_then(|text| root::field(&text, "MemTotal"));
        Self {
            shared: sample.partition.as_ref().map(|partition| partition.lparcfg.is_shared()),
            capped: sample.lpar("capped").map(|capped| capped == 1).or(quota().map(|_| true)),
            smt: topology.big_cores.iter().map(|core| core.cpus.len()).max().unwrap_or(1),
            lcpu: (sample.lpar("partition_active_processors"))
                .unwrap_or(topology.big_cores.len() as u64),
            memory_bytes: memory_kib.map(|kib| kib.saturating_mul(1024)),
            pool_cpus: (sample.lpar("physical_procs_allocated_to_virtualization"))
                .or(sample.lpar("pool_capacity").map(|hundredths| hundredths / 100)),
            entitlement: sample.entitlement().or_else(quota),
        }
    }
}

/// One row. `None` is a figure that this machine does not give.
#[derive(Clone, Debug, Serialize)]
pub struct Usage {
    pub seconds: Option<f64>,
    pub user_percent: f64,
    pub sys_percent: f64,
    pub wait_percent: f64,
    pub idle_percent: f64,
    /// Physical cores consumed.
    pub physc: f64,
    pub physc_estimated: bool,
    pub entc_percent: Option<f64>,
    pub lbusy_percent: f64,
    /// Idle cores in the shared pool.
    pub app: Option<f64>,
    pub vcsw: Option<u64>,
    pub phint: Option<u64>,
    /// lparstat shows it nowhere, so a host busy with niced work would look mostly idle.
    pub nice_percent: f64,
    pub steal_percent: f64,
    /// Big cores that were over 5% busy.
    pub awake: usize,
}

impl Usage {
    /// `entitlement`, in cores, is what `entc_percent` is measured against.
    pub fn between(
        earlier: &Sample,
        later: &Sample,
        topology: &Topology,
        entitlement: Option<f64>,
    ) -> Self {
        let elapsed = later.uptime.zip(earlier.uptime).and_then(|(to, from)| to.checked_sub(from));
        let counted = |key: &str| later.lpar(key)?.checked_sub(earlier.lpar(key)?);
        Self::new(&earlier.times, later, elapsed, counted, topology, entitlement)
    }

    pub fn since_boot(sample: &Sample, topology: &Topology, entitlement: Option<f64>) -> Self {
        let counted = |key: &str| match key {
            // These two run from the frame's boot, not the partition's.
            "pool_idle_time" => sample.lpar(key)?.checked_sub(sample.lpar("boot_pool_idle_time")?),
            "tbr" => None,
            _ => sample.lpar(key),
        };
        Self::new(&CpuTimes::default(), sample, sample.uptime, counted, topology, entitlement)
    }

    fn new(
        earlier: &CpuTimes,
        later: &Sample,
        elapsed: Option<Duration>,
        counted: impl Fn(&str) -> Option<u64>,
        topology: &Topology,
        entitlement: Option<f64>,
    ) -> Self {
        let ticks = later.times.total - earlier.total;
        // lparstat's total leaves out interrupts and steal, and its %user leaves out nice.
        let total = ticks.user + ticks.nice + ticks.system + ticks.idle + ticks.iowait;
        let percent = |part| 100.0 * ratio(part, total).unwrap_or(0.0);

        let partition = later.partition.as_ref();
        let seconds = elapsed.map(|elapsed| elapsed.as_secs_f64());
        let by_clock = || Some(partition?.timebase? as f64 * seconds?);
        let timebase_ticks = counted("tbr").map(|ticks| ticks as f64).or_else(by_clock);
        let cores = |key| ratio(counted(key)? as f64, timebase_ticks?);

        let busy_cores = busy_shares(earlier, &later.times, topology);
        let physc = cores("purr").unwrap_or_else(|| busy_cores.iter().sum());
        Self {
            seconds,
            user_percent: percent(ticks.user),
            sys_percent: percent(ticks.system),
            wait_percent: percent(ticks.iowait),
            idle_percent: percent(ticks.idle),
            physc,
            physc_estimated: cores("purr").is_none(),
            entc_percent: entitlement.and_then(|cores| ratio(100.0 * physc, cores)),
            lbusy_percent: percent(ticks.user + ticks.system),
            app: cores("pool_idle_time"),
            vcsw: later.lpar("dispatches"),
            phint: partition.and_then(|partition| partition.phantom_interrupts),
            nice_percent: percent(ticks.nice),
            steal_percent: 100.0 * ratio(ticks.steal, all(ticks)).unwrap_or(0.0),
            awake: busy_cores.iter().filter(|share| **share > AWAKE_ABOVE).count(),
        }
    }
}

/// For each big core, the share of the time that any of its threads ran. The kernel does not
/// count that, so the threads are taken to be independent.
fn busy_shares(earlier: &CpuTimes, later: &CpuTimes, topology: &Topology) -> Vec<f64> {
    let since_boot = earlier.each.is_empty();
    let resting = |cpu| {
        let before = earlier.each.get(&cpu).copied().or(since_boot.then(Ticks::default))?;
        let ticks = *later.each.get(&cpu)? - before;
        ratio(ticks.idle + ticks.iowait + ticks.steal, all(ticks))
    };
    let cores = topology.big_cores.iter();
    cores.map(|core| 1.0 - core.cpus.iter().filter_map(resting).product::<f64>()).collect()
}

fn all(ticks: Ticks) -> f64 {
    let Ticks { user, nice, system, idle, iowait, interrupts, steal } = ticks;
    user + nice + system + idle + iowait + interrupts + steal
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}
