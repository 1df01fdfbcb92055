//! A memcached client that stores known values, reads them back, and checks every one.

mod client;
mod connection;
mod data;
mod tally;
mod wire;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};

use self::client::{Client, Replies};
use self::connection::Connection;
pub use self::connection::Server;
pub use self::data::Access;
use self::data::{HotKeys, Values, share_of};
pub use self::tally::Outcome;
use self::tally::Tally;
pub use self::wire::Protocol;
use self::wire::{LARGEST_VALUE, LONGEST_KEY};
use crate::linux::signals::{Interrupted, Stop};
use crate::units::Bytes;

const MOST_KEYS: u64 = 1 << 48;
const MOST_CONNECTIONS: usize = 65_536;
/// A batch is sent whole before any reply is read, so its replies must fit in the socket.
const DEEPEST_PIPELINE: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Store every key, each thread its own run of them, in order
    Fill,
    /// Get hot keys
    Read,
    /// Get every key once
    Verify,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub server: Server,
    pub protocol: Protocol,
    pub key_prefix: String,
    pub first_key: u64,
    pub keys: u64,
    pub value_size: Bytes,
    pub compressible: f64,
    pub seed: u64,
    pub first_request: u64,
    pub hot: f64,
    pub run_length: u64,
    pub access: Access,
    /// Reading ends at the first of these two. With neither, it makes one request per hot key.
    pub requests: Option<u64>,
    pub duration: Option<Duration>,
    pub threads: usize,
    /// For each thread.
    pub connections: usize,
    pub pipeline: usize,
    pub wait: Duration,
    pub timeout: Duration,
    pub report_every: Option<Duration>,
}

#[derive(Debug, serde::Serialize)]
#[serde(tag = "event", rename = "speed")]
pub struct Progress {
    pub phase: Phase,
    /// Since the phase began, as is the time.
    pub requests: u64,
    pub elapsed_seconds: f64,
    /// Since the previous report.
    pub ops_per_second: f64,
}

impl Workload {
    pub fn check(&self) -> Result<()> {
        let end = self.first_key.saturating_add(self.keys);
        ensure!(
            self.keys > 0 && end <= MOST_KEYS,
            "cannot use {} keys from number {}\nUse at least one, with numbers below {MOST_KEYS}.",
            self.keys,
            self.first_key
        );
        let prefix = self.key_prefix.as_bytes();
        ensure!(
            prefix.iter().all(u8::is_ascii_graphic)
                && prefix.len() + end.to_string().len() <= LONGEST_KEY,
            "memcached cannot take keys with that prefix\nKeys are ASCII without spaces, up to {LONGEST_KEY} bytes."
        );
        let largest = Bytes(LARGEST_VALUE as u64);
        ensure!(
            (Bytes(1)..=largest).contains(&self.value_size),
            "cannot store values of {}\nGive a size from 1 B to {largest}.",
            self.value_size
        );
        ensure!(
            (1..=MOST_CONNECTIONS).contains(&self.threads.saturating_mul(self.connections)),
            "cannot run {} threads of {} connections\nUse 1 to {MOST_CONNECTIONS} connections in all.",
            self.threads,
            self.connections
        );
        ensure!(
            (1..=DEEPEST_PIPELINE).contains(&self.pipeline),
            "cannot send {} requests at once\nGive --pipeline 1 to {DEEPEST_PIPELINE}.",
            self.pipeline
        );
        ensure!(self.run_length > 0, "a run cannot be empty\nGive --run-length 1 or more.");
        Ok(())
    }

    /// After `stop`, the outcome covers what was done until then.
    pub fn run(
        &self,
        phase: Phase,
        stop: &Stop,
        mut report: impl FnMut(&Progress),
    ) -> Result<Outcome> {
        let open = |_| Connection::open(&self.server, self.wait, self.timeout, stop);
        let mut connections =
            (0..self.threads * self.connections).map(open).collect::<Result<Vec<_>>>()?;
        let values = Values::new(self.value_size.0 as usize, self.compressible, self.seed);
        let failed = Stop::default();
        let (began, cpu_before) = (Instant::now(), cpu_time());
        let end = self.duration.filter(|_| phase == Phase::Read).map(|duration| began + duration);
        let finished =
            |now| stop.requested() || failed.requested() || end.is_some_and(|end| now >= end);

        let replies: Vec<Replies> = (0..self.threads).map(|_| Replies::default()).collect();
        let work = |thread: usize, connections: &mut [Connection]| {
            let mut client = Client::new(self, &values, phase)?;
            match client.run(connections, self.keys_of(thread, phase), finished, &replies[thread]) {
                Err(error) if !error.is::<Interrupted>() => {
                    failed.request();
                    Err(error.context(format!("cannot use the server at {}", self.server)))
                }
                _ => Ok(client.tally),
            }
        };
        let mut tally = Tally::new()?;
        thread::scope(|scope| {
            let (sender, tallies) = mpsc::channel();
            for (index, own) in connections.chunks_mut(self.connections).enumerate() {
                let sender = sender.clone();
                let started = thread::Builder::new()
                    .spawn_scoped(scope, move || drop(sender.send(work(index, own))));
                started.inspect_err(|_| failed.request()).context("cannot start a thread")?;
            }
            drop(sender);
            let period =
                self.report_every.filter(|period| !period.is_zero()).unwrap_or(Duration::MAX);
            let mut last = (began, 0);
            loop {
                match tallies.recv_timeout(period.saturating_sub(last.0.elapsed())) {
                    Ok(part) => tally.absorb(part?)?,
                    Err(RecvTimeoutError::Disconnected) => return anyhow::Ok(()),
                    Err(RecvTimeoutError::Timeout) => {
                        let requests = replies.iter().map(|count| count.0.load(Relaxed)).sum();
                        let ops_per_second =
                            (requests - last.1) as f64 / last.0.elapsed().as_secs_f64();
                        let elapsed_seconds = began.elapsed().as_secs_f64();
                        last = (Instant::now(), requests);
                        report(&Progress { phase, requests, elapsed_seconds, ops_per_second });
                    }
                }
            }
        })?;
        Ok(tally.outcome(phase, began.elapsed(), cpu_time().saturating_sub(cpu_before)))
    }

    fn keys_of(&self, thread: usize, phase: Phase) -> impl Iterator<Item = u64> {
        let hot = HotKeys::new(self.keys, self.hot, self.run_length, self.access, self.seed);
        let total = match (phase, self.requests, self.duration) {
            (Phase::Fill | Phase::Verify, ..) => self.keys,
            (Phase::Read, Some(requests), _) => requests,
            (Phase::Read, None, Some(_)) => u64::MAX,
            (Phase::Read, None, None) => hot.count(),
        };
        let [from, to] =
            [thread, thread + 1].map(|n| share_of(total, n as u64, self.threads as u64));
        // A timed read makes other picks than a counted one, so that it can be its warm-up.
        let skipped = if total == u64::MAX { hot.count() << 24 } else { 0 };
        let key = move |n: u64| match phase {
            Phase::Read => hot.pick(n.wrapping_add(skipped).wrapping_add(self.first_request)),
            Phase::Fill | Phase::Verify => n,
        };
        (from..to).map(move |n| self.first_key + key(n))
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
