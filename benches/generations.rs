//! The table of page ages for a 300 GiB guest: its memory, and its speed against a `memcpy`.
//!
//!     cargo bench --features internals --bench generations

#![allow(clippy::print_stdout)]

mod support;

use std::hint::black_box;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use overbook::internals::{Generations, Pages, Seen, State};
use rustix::time::{ClockId, clock_gettime};

use self::support::median;

const PAGES_IN_GIB: u64 = 1 << 18;
const PAGES: u64 = 300 * PAGES_IN_GIB;
/// Apart from its pages, a table has a header of 1 KiB, which may take a new page of the heap.
const HEADER_KIB: u64 = 4;
const ROUNDS: usize = 15;

fn main() -> Result<()> {
    let (full, sparse, untouched) = (kib_for(256)?, kib_for(16)?, kib_for(0)?);
    let bits = (full * 8192) as f64 / (256 * PAGES_IN_GIB) as f64;
    println!("a 256 GiB guest's table: {full} KiB, {bits:.3} bits a page");
    println!("with 16 GiB touched: {sparse} KiB; with none: {untouched} KiB\n");

    let mut table = Generations::new(Pages(PAGES))?;
    let (clustered, scattered) = (harvest(1024), harvest(8));
    table.merge(scattered.iter().cloned());
    let source = vec![1u8; PAGES as usize / 2];
    let mut copy = vec![2u8; source.len()];

    type Job<'a> = (String, &'a mut dyn FnMut(&mut Generations));
    let merging = |runs: &[_]| format!("merge {} runs", runs.len());
    let mut jobs: [Job; 6] = [
        ("memcpy".into(), &mut |_| black_box(&mut copy).copy_from_slice(black_box(&source))),
        ("age every page".into(), &mut |table| table.merge([(0..PAGES, Seen::Idle)])),
        (merging(&scattered), &mut |table| table.merge(scattered.iter().cloned())),
        (merging(&clustered), &mut |table| table.merge(clustered.iter().cloned())),
        ("histogram".into(), &mut |table| _ = black_box(table.histogram(table.all()))),
        ("ranges older than 2".into(), &mut |table| {
            _ = black_box(table.ranges(table.all(), State::idle_for_at_least(2)).count())
        }),
    ];
    let mut millis = vec![Vec::new(); jobs.len()];
    for _ in 0..ROUNDS {
        for ((_, job), millis) in jobs.iter_mut().zip(&mut millis) {
            let began = cpu_millis();
            job(&mut table);
            millis.push(cpu_millis() - began);
        }
    }
    let medians: Vec<f64> = millis.into_iter().map(median).collect();
    for ((name, _), millis) in jobs.iter().zip(&medians) {
        println!("{name:24} {millis:7.1} ms {:6.2} x memcpy", millis / medians[0]);
    }

    ensure!(
        full <= 32 * 1024 + HEADER_KIB && untouched <= HEADER_KIB,
        "missed: 4 bits a page, and none for untouched RAM"
    );
    ensure!(medians[1] <= 2.0 * medians[0], "missed: an aging pass within twice a memcpy");
    Ok(())
}

fn cpu_millis() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

/// What the process grows by for a 256 GiB guest of which this much was touched.
fn kib_for(touched_gib: u64) -> Result<u64> {
    let (touched, all) = (touched_gib * PAGES_IN_GIB, 256 * PAGES_IN_GIB);
    let before = anonymous_kib()?;
    let mut table = Generations::new(Pages(all))?;
    table.merge([(0..touched, Seen::Used), (touched..all, Seen::Gone)]);
    black_box(table.histogram(table.all()));
    Ok(anonymous_kib()?.saturating_sub(before))
}

fn anonymous_kib() -> Result<u64> {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let mut words = rollup.split_whitespace().skip_while(|word| *word != "Anonymous:");
    Ok(words.nth(1).context("smaps_rollup has no Anonymous line")?.parse()?)
}

/// Used and idle runs by turns, of about this many pages, over all of RAM.
fn harvest(mean_run: u64) -> Vec<(Range<u64>, Seen)> {
    let mut random = fastrand::Rng::with_seed(1);
    let next = |run: &Range<u64>| {
        (run.end < PAGES).then(|| run.end..run.end + random.u64(1..2 * mean_run))
    };
    std::iter::successors(Some(0..1), next)
        .zip([Seen::Used, Seen::Idle].into_iter().cycle())
        .collect()
}
