//! A CPU and memory workload shaped like ebizzy's: pick a chunk, copy it, search the copy, free it.
//!
//! Copies come from the C library's `malloc`. The allocator changes the result many times over,
//! so figures from here cannot be compared with ebizzy's own.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use hdrhistogram::Histogram;
use serde::Serialize;

use crate::linux::cpu_time;
use crate::linux::signals::Stop;
use crate::units::Bytes;

/// CPU time spent on finding how many records fill a burst.
const CALIBRATION: Duration = Duration::from_millis(100);

pub struct Settings {
    pub threads: usize,
    pub duration: Duration,
    pub chunks: usize,
    pub chunk_size: Bytes,
    /// `None` keeps every thread busy.
    pub bursts: Option<Bursts>,
}

/// A fixed amount of work, then a fixed sleep. Any wait for a CPU therefore costs throughput.
#[derive(Clone, Copy)]
pub struct Bursts {
    pub work: Work,
    pub sleep: Duration,
}

#[derive(Clone, Copy)]
pub enum Work {
    Records(u64),
    /// As many records as this much CPU time does when the run starts.
    Lasting(Duration),
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub records_per_second: f64,
    pub records: u64,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub threads: usize,
    pub burst_records: Option<u64>,
    /// From the end of a sleep until the thread runs.
    pub wakeup_latency_us: Option<Latency>,
    /// From the end of a sleep until the burst's work is done.
    pub burst_latency_us: Option<Latency>,
}

#[derive(Debug, Serialize)]
pub struct Latency {
    pub count: u64,
    pub p50: u64,
    pub p99: u64,
    pub max: u64,
}

impl Latency {
    fn of(micros: &Histogram<u64>) -> Option<Self> {
        (!micros.is_empty()).then(|| Self {
            count: micros.len(),
            p50: micros.value_at_quantile(0.5),
            p99: micros.value_at_quantile(0.99),
            max: micros.max(),
        })
    }
}

/// Sorted chunks, in which the key at each index is known.
struct SortedChunks(Vec<Vec<u64>>);

impl SortedChunks {
    fn new(chunks: usize, chunk_size: Bytes) -> Self {
        let keys = (chunk_size.0 as usize / size_of::<u64>()).max(1);
        let chunk = |chunk| (0..keys).map(|index| Self::key(chunk, index)).collect();
        Self((0..chunks).map(chunk).collect())
    }

    fn key(chunk: usize, index: usize) -> u64 {
        3 * index as u64 + chunk as u64
    }

    fn search_one(&self, random: &mut fastrand::Rng) -> Result<()> {
        let chunk = random.usize(..self.0.len());
        let copy = black_box(self.0[chunk].clone());
        let index = random.usize(..copy.len());
        let found = copy.binary_search(&Self::key(chunk, index));
        ensure!(found == Ok(index), "chunk {chunk} changed in memory\nCheck this machine's RAM.");
        Ok(())
    }

    /// Goes by CPU time, so that other load on the machine does not shrink the bursts.
    fn records_in(&self, work: Duration) -> Result<u64> {
        let mut random = fastrand::Rng::with_seed(0);
        let (start, mut records) = (cpu_time::this_thread(), 0.0);
        while cpu_time::this_thread() - start < CALIBRATION {
            (0..16).try_for_each(|_| self.search_one(&mut random))?;
            records += 16.0;
        }
        let spent = cpu_time::this_thread() - start;
        Ok(((records * work.div_duration_f64(spent)) as u64).max(1))
    }
}

struct Tally {
    records: u64,
    cpu: Duration,
    wakeups: Histogram<u64>,
    bursts: Histogram<u64>,
}

impl Tally {
    fn new() -> Result<Self> {
        let (wakeups, bursts) = (Histogram::new(2)?, Histogram::new(2)?);
        Ok(Self { records: 0, cpu: Duration::ZERO, wakeups, bursts })
    }

    fn add(&mut self, other: Self) -> Result<()> {
        self.records += other.records;
        self.cpu += other.cpu;
        self.wakeups.add(other.wakeups)?;
        Ok(self.bursts.add(other.bursts)?)
    }
}

struct Worker<'a> {
    sorted: &'a SortedChunks,
    /// Records, then sleep.
    bursts: Option<(u64, Duration)>,
    end: Instant,
    stop: &'a Stop,
}

impl Worker<'_> {
    fn run(&self, seed: u64) -> Result<Tally> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut tally = Tally::new()?;
        match self.bursts {
            None => tally.records = self.search(u64::MAX, &mut random)?,
            Some((records, sleep)) => {
                // Independent guests do not wake in step, so neither do the threads.
                let mut due = Instant::now() + sleep.mul_f64(random.f64());
                while self.sleep_until(due) {
                    tally.wakeups.record(due.elapsed().as_micros() as u64)?;
                    let done = self.search(records, &mut random)?;
                    tally.records += done;
                    if done == records {
                        tally.bursts.record(due.elapsed().as_micros() as u64)?;
                    }
                    due = Instant::now() + sleep;
                }
            }
        }
        tally.cpu = cpu_time::this_thread();
        Ok(tally)
    }

    /// The records done: `limit`, unless the run ends first.
    fn search(&self, limit: u64, random: &mut fastrand::Rng) -> Result<u64> {
        let mut done = 0;
        while done < limit && Instant::now() < self.end && !self.stop.requested() {
            self.sorted.search_one(random)?;
            done += 1;
        }
        Ok(done)
    }

    /// Whether the run is still on.
    fn sleep_until(&self, due: Instant) -> bool {
        let left = due.min(self.end).saturating_duration_since(Instant::now());
        self.stop.sleep(left).is_ok() && due < self.end
    }
}

/// Runs for the set time, or until `stop`, and reports on what was done.
pub fn run(settings: &Settings, stop: &Stop) -> Result<Outcome> {
    let sorted = SortedChunks::new(settings.chunks, settings.chunk_size);
    let sized = |Bursts { work, sleep }| match work {
        Work::Records(records) => Ok((records, sleep)),
        Work::Lasting(time) => sorted.records_in(time).map(|records| (records, sleep)),
    };
    let bursts = settings.bursts.map(sized).transpose()?;
    let start = Instant::now();
    let worker = &Worker { sorted: &sorted, bursts, end: start + settings.duration, stop };

    let mut total = Tally::new()?;
    thread::scope(|scope| {
        let spawn = |index| {
            let builder = thread::Builder::new().name(format!("search {index}"));
            builder.spawn_scoped(scope, move || worker.run(index as u64 + 1))
        };
        let threads: Result<Vec<_>, _> = (0..settings.threads).map(spawn).collect();
        let threads = threads.inspect_err(|_| stop.request()).context("cannot start a thread")?;
        threads.into_iter().try_for_each(|thread| {
            total.add(thread.join().map_err(|_| anyhow!("a search thread panicked"))??)
        })
    })?;

    let seconds = start.elapsed().as_secs_f64();
    Ok(Outcome {
        records_per_second: total.records as f64 / seconds,
        records: total.records,
        seconds,
        cpu_seconds: total.cpu.as_secs_f64(),
        threads: settings.threads,
        burst_records: bursts.map(|(records, _)| records),
        wakeup_latency_us: Latency::of(&total.wakeups),
        burst_latency_us: Latency::of(&total.bursts),
    })
}
