//! Watches the guests' memory and the host's cores through a run.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::bench::figures;
use crate::bench::record::{Moment, Values};
use crate::cpu::topology::Topology;
use crate::cpu::usage::{Configuration, Sample, Usage};
use crate::linux::memcg::{Memcg, MemoryStat, host_stalled};
use crate::linux::root::{Root, field};
use crate::units::{Bytes, Pages};

const TICK: Duration = Duration::from_millis(250);
/// A second's worth. In less, one clock tick of work would count a core as awake.
const TICKS_PER_CPU_SAMPLE: u32 = 4;

#[derive(Default)]
struct Samples {
    timeline: Vec<Moment>,
    /// When each second began, and the cores that were awake in it.
    awake: Vec<(Instant, usize)>,
}

pub struct Monitor {
    memcg: Memcg,
    topology: Arc<Topology>,
    samples: Arc<Mutex<Samples>>,
    /// The thread ends when this is dropped.
    running: Option<Sender<()>>,
}

/// Running totals at one moment.
pub struct Counters {
    pub at: Instant,
    stat: MemoryStat,
    swapped_in: Bytes,
    swapped_out: Bytes,
    stalled: Option<Duration>,
    host_stalled: Option<Duration>,
    cpu: Sample,
}

fn lock(samples: &Mutex<Samples>) -> MutexGuard<'_, Samples> {
    samples.lock().unwrap_or_else(PoisonError::into_inner)
}

fn swapped(memcg: &Memcg) -> Option<u64> {
    let v1 = || field(&memcg.cgroup().read("memory.stat").ok()?, "total_swap");
    memcg.cgroup().read("memory.swap.current").ok().map_or_else(v1, |size| size.parse().ok())
}

impl Monitor {
    pub fn start(memcg: &Memcg, began: Instant) -> Result<Self> {
        let root = Root::host();
        let (running, stopped) = mpsc::channel();
        let monitor = Self {
            memcg: memcg.clone(),
            topology: Topology::read(&root)?.into(),
            samples: Arc::default(),
            running: Some(running),
        };
        let (memcg, topology, samples) =
            (memcg.clone(), monitor.topology.clone(), monitor.samples.clone());
        let mut last = (Instant::now(), Sample::now(&root)?);
        let watch = move || -> Result<()> {
            for tick in 1.. {
                let moment = Moment {
                    seconds: began.elapsed().as_millis() as f64 / 1e3,
                    memory_bytes: memcg.charge()?.0,
                    swapped_bytes: swapped(&memcg).unwrap_or(0),
                };
                lock(&samples).timeline.push(moment);
                if stopped.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
                if tick % TICKS_PER_CPU_SAMPLE == 0 {
                    let now = (Instant::now(), Sample::now(&root)?);
                    let awake = Usage::between(&last.1, &now.1, &topology, None).awake;
                    lock(&samples).awake.push((last.0, awake));
                    last = now;
                }
            }
            Ok(())
        };
        thread::Builder::new().name("monitor".into()).spawn(watch)?;
        Ok(monitor)
    }

    pub fn stop(&mut self) {
        self.running = None;
    }

    pub fn timeline(&self) -> Vec<Moment> {
        lock(&self.samples).timeline.clone()
    }

    pub fn peak(&self) -> Bytes {
        Bytes(lock(&self.samples).timeline.iter().map(|at| at.memory_bytes).max().unwrap_or(0))
    }

    pub fn counters(&self) -> Result<Counters> {
        let root = Root::host();
        let vmstat = root.read("/proc/vmstat")?;
        let size = |key| Pages(field(&vmstat, key).unwrap_or(0)).bytes();
        Ok(Counters {
            at: Instant::now(),
            stat: self.memcg.fresh_stat()?,
            swapped_in: size("pswpin"),
            swapped_out: size("pswpout"),
            stalled: self.memcg.stalled(),
            host_stalled: host_stalled(),
            cpu: Sample::now(&root)?,
        })
    }

    pub fn figures_since(&self, start: &Counters) -> Result<Values> {
        let end = self.counters()?;
        let count =
            |of: fn(&MemoryStat) -> u64| of(&end.stat).saturating_sub(of(&start.stat)) as f64;
        let pressure = |of: fn(&Counters) -> Option<Duration>| {
            Some(100.0 * of(&end)?.saturating_sub(of(start)?).div_duration_f64(end.at - start.at))
        };
        let entitlement = Configuration::read(&Root::host(), &end.cpu, &self.topology).entitlement;
        let usage = Usage::between(&start.cpu, &end.cpu, &self.topology, entitlement);
        let own = [
            (figures::MEMORY, self.memcg.charge()?.as_mib()),
            (figures::REFAULTS, count(|stat| stat.anon_refaults)),
            (figures::MAJOR_FAULTS, count(|stat| stat.major_faults)),
            (figures::SWAP_IN, (end.swapped_in - start.swapped_in).as_mib()),
            (figures::SWAP_OUT, (end.swapped_out - start.swapped_out).as_mib()),
            (figures::CORES_AWAKE, self.awake_since(start.at).unwrap_or(usage.awake as f64)),
        ];
        // Only cgroup v2 knows the guests' own pressure.
        let pressure = (pressure(|at| at.stalled).map(|own| (figures::PRESSURE, own)))
            .or(pressure(|at| at.host_stalled).map(|host| (figures::HOST_PRESSURE, host)));
        let mut values: Values =
            own.into_iter().chain(pressure).map(|(name, value)| (name.into(), value)).collect();
        values.extend(stat_columns(&usage, &Usage::since_boot(&start.cpu, &self.topology, None))?);
        Ok(values)
    }

    fn awake_since(&self, start: Instant) -> Option<f64> {
        let samples = lock(&self.samples);
        let seconds = samples.awake.iter().filter(|(began, _)| *began >= start);
        let (sum, count) =
            seconds.fold((0, 0), |(sum, count), (_, awake)| (sum + awake, count + 1));
        (count > 0).then(|| sum as f64 / f64::from(count))
    }
}

/// lparstat's vcsw and phint are totals since boot. Here they are counted from the start.
fn stat_columns(usage: &Usage, at_start: &Usage) -> Result<Values> {
    let since = |now: Option<u64>, before: Option<u64>| now?.checked_sub(before?);
    let (vcsw, phint) = (since(usage.vcsw, at_start.vcsw), since(usage.phint, at_start.phint));
    let row = serde_json::to_value(Usage { seconds: None, vcsw, phint, ..usage.clone() })?;
    Ok(figures::names().filter_map(|name| Some((name.into(), row[name].as_f64()?))).collect())
}
