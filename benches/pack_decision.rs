//! How long one packing decision takes for 768 CPUs and 1,000 threads.
//!
//!     cargo bench --features internals --bench pack_decision

#![allow(clippy::print_stdout)]

use std::hint::black_box;
use std::time::{Duration, Instant};

use overbook::internals::{Cpu, CpuSet, Demand, Fill, Load, Policy, Topology};

const THREADS: u32 = 1000;
const DECISIONS: u32 = 5000;
const TICK: Duration = Duration::from_millis(50);

/// Every thread is a target of its own, which is the most work for the policy.
fn measure(case: &str, allowed: impl Fn(u32) -> CpuSet) {
    let mut policy = Policy::new(Topology::regular(6, 96, 2, 4), Fill::MIN);
    let guest = |n| (allowed(n), [(n % 6, 1.0), ((n + 1) % 6, 0.3)]);
    let guests: Vec<_> = (0..THREADS).map(guest).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut times = Vec::new();
    for tick in 0..DECISIONS {
        let mut loads = Vec::new();
        for (allowed, nodes) in &guests {
            let demand = Demand { running: random.f64() * 0.2, waiting: random.f64() * 0.02 };
            loads.push(Load { allowed, nodes, demand });
        }
        let start = Instant::now();
        black_box(policy.decide(TICK * tick, &loads));
        times.push(start.elapsed().as_micros());
    }
    let first = times[0];
    times.sort_unstable();
    let [median, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    println!("{case:<36} median {median:>5} us   p99 {p99:>5} us   first {first:>6} us");
}

fn main() {
    let span = |first: u32, count: u32| (first..first + count).map(|cpu| Cpu(cpu % 768)).collect();
    measure("all may use every CPU", |_| span(0, 768));
    measure("in 16 cpusets", |thread| span(thread % 16 * 48, 96));
    measure("each pinned to one CPU", |thread| span(thread, 1));
    measure("each in a cpuset of its own", |thread| span(thread, 64 + thread / 768));
}
