//! One thread's share of a phase.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;

use super::connection::Connection;
use super::data::Values;
use super::tally::Tally;
use super::wire::Reply;
use super::{Phase, Workload};
use crate::text::printable;

/// The replies that one thread has had. In a cache line of its own, so that counting is free.
#[derive(Default)]
#[repr(align(128))]
pub struct Replies(pub AtomicU64);

pub struct Client<'a> {
    workload: &'a Workload,
    values: &'a Values,
    phase: Phase,
    pub tally: Tally,
    name: Vec<u8>,
    /// The requests to send, or the value to expect.
    scratch: Vec<u8>,
}

/// A connection, and the keys that it waits to hear about.
struct Pipeline<'a> {
    connection: &'a mut Connection,
    keys: Vec<u64>,
    sent: Instant,
}

impl<'a> Client<'a> {
    pub fn new(workload: &'a Workload, values: &'a Values, phase: Phase) -> Result<Self> {
        let name = workload.key_prefix.clone().into_bytes();
        Ok(Self { workload, values, phase, tally: Tally::new()?, name, scratch: Vec::new() })
    }

    /// Serves its connections in turn, which keeps each busy with no call to ask which is ready.
    pub fn run(
        &mut self,
        connections: &mut [Connection],
        mut keys: impl Iterator<Item = u64>,
        finished: impl Fn(Instant) -> bool,
        replies: &Replies,
    ) -> Result<()> {
        let pipeline = |connection| Pipeline { connection, keys: Vec::new(), sent: Instant::now() };
        let mut pipelines: Vec<Pipeline> = connections.iter_mut().map(pipeline).collect();
        loop {
            for pipeline in &mut pipelines {
                self.collect(pipeline)?;
                replies.0.store(self.tally.requests(), Relaxed);
                if !finished(pipeline.sent) {
                    pipeline.keys.extend(keys.by_ref().take(self.workload.pipeline));
                    self.send(pipeline)?;
                }
            }
            if pipelines.iter().all(|pipeline| pipeline.keys.is_empty()) {
                return Ok(());
            }
        }
    }

    fn send(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        let Self { workload: Workload { protocol, key_prefix, .. }, values, .. } = *self;
        self.scratch.clear();
        for &key in &pipeline.keys {
            self.name.truncate(key_prefix.len());
            self.name.extend_from_slice(itoa::Buffer::new().format(key).as_bytes());
            if self.phase == Phase::Fill {
                let value = |out: &mut Vec<u8>| values.append(key, out);
                protocol.set(&self.name, values.size(), value, &mut self.scratch);
            } else {
                protocol.get(&self.name, &mut self.scratch);
            }
        }
        pipeline.sent = Instant::now();
        pipeline.connection.send(&self.scratch, pipeline.sent)
    }

    fn collect(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        for key in pipeline.keys.drain(..) {
            pipeline.connection.receive(self.workload.protocol, pipeline.sent, |reply| {
                let latency = pipeline.sent.elapsed();
                self.check_reply(key, &reply);
                self.tally.record(latency)
            })??;
        }
        Ok(())
    }

    fn check_reply(&mut self, key: u64, reply: &Reply) {
        let faults = &mut self.tally.faults;
        let right = match (reply, self.phase) {
            (Reply::Refused(reason), _) => {
                faults.refused += 1;
                faults
                    .first_refusal
                    .get_or_insert_with(|| printable(&reason[..reason.len().min(200)]));
                return;
            }
            (_, Phase::Fill) => *reply == Reply::Stored,
            (Reply::Missing, _) => {
                faults.missing += 1;
                return;
            }
            _ => {
                self.scratch.clear();
                self.values.append(key, &mut self.scratch);
                *reply == Reply::Value(&self.scratch)
            }
        };
        if !right {
            faults.wrong += 1;
            faults
                .first_wrong_key
                .get_or_insert_with(|| format!("{}{key}", self.workload.key_prefix));
        }
    }
}
