//! What a phase counted.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::Phase;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Faults {
    /// Keys that the server did not have.
    pub missing: u64,
    /// Values that were not what had been stored.
    pub wrong: u64,
    /// Requests that the server turned down.
    pub refused: u64,
    pub first_wrong_key: Option<String>,
    pub first_refusal: Option<String>,
}

pub struct Tally {
    pub faults: Faults,
    /// In nanoseconds, to three digits. It grows to hold any latency.
    latencies: Histogram<u64>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub phase: Phase,
    pub requests: u64,
    pub seconds: f64,
    pub ops_per_second: f64,
    /// The client's own.
    pub cpu_seconds: f64,
    #[serde(flatten)]
    pub faults: Faults,
    pub latency_ms: Latency,
    /// Every bucket that is not empty: its highest latency in milliseconds, and its count.
    pub histogram: Vec<(f64, u64)>,
}

#[derive(Debug, Serialize)]
pub struct Latency {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Tally {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self { faults: Faults::default(), latencies: Histogram::new(3)? })
    }

    pub fn record(&mut self, latency: Duration) -> anyhow::Result<()> {
        Ok(self.latencies.record(latency.as_nanos() as u64)?)
    }

    pub fn requests(&self) -> u64 {
        self.latencies.len()
    }

    pub fn absorb(&mut self, other: Self) -> anyhow::Result<()> {
        let (faults, more) = (&mut self.faults, other.faults);
        faults.missing += more.missing;
        faults.wrong += more.wrong;
        faults.refused += more.refused;
        faults.first_wrong_key = faults.first_wrong_key.take().or(more.first_wrong_key);
        faults.first_refusal = faults.first_refusal.take().or(more.first_refusal);
        Ok(self.latencies.add(other.latencies)?)
    }

    pub fn outcome(self, phase: Phase, elapsed: Duration, cpu: Duration) -> Outcome {
        let Self { faults, latencies } = self;
        let millis = |nanos: u64| nanos as f64 / 1e6;
        let quantile = |share| millis(latencies.value_at_quantile(share));
        Outcome {
            phase,
            requests: latencies.len(),
            seconds: elapsed.as_secs_f64(),
            ops_per_second: latencies.len() as f64 / elapsed.as_secs_f64(),
            cpu_seconds: cpu.as_secs_f64(),
            faults,
            latency_ms: Latency {
                mean: millis(latencies.mean() as u64),
                p50: quantile(0.5),
                p90: quantile(0.9),
                p99: quantile(0.99),
                p999: quantile(0.999),
                max: millis(latencies.max()),
            },
            histogram: latencies
                .iter_recorded()
                .map(|bucket| (millis(bucket.value_iterated_to()), bucket.count_at_value()))
                .collect(),
        }
    }
}
