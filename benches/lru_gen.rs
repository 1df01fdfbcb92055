//! Whether reading `lru_gen` stays linear: parse a listing, then look every cgroup up in it.
//!
//!     cargo bench --features internals --bench lru_gen

#![allow(clippy::print_stdout)]

mod support;

use std::hint::black_box;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use overbook::internals::Listing;

use self::support::median;

const SIZES: [usize; 3] = [1_000, 10_000, 100_000];
const ROUNDS: usize = 15;

/// A quadratic reader would cost ten times as much a cgroup at each step. Caches explain less.
const MOST_GROWTH: f64 = 3.0;

fn main() -> Result<()> {
    let hosts = SIZES.map(host);
    let mut seconds = SIZES.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((paths, text), seconds) in hosts.iter().zip(&mut seconds) {
            let began = Instant::now();
            let listing = Listing::parse(black_box(text.as_bytes()))?;
            let found: usize = paths.iter().map(|path| listing.subtree(path).count()).sum();
            seconds.push(began.elapsed().as_secs_f64());
            ensure!(found == paths.len(), "found {found} of {} cgroups", paths.len());
        }
    }
    println!("cgroups   file MB       ms   µs a cgroup");
    let mut each = Vec::new();
    for ((paths, text), seconds) in hosts.iter().zip(seconds) {
        let (count, millis) = (paths.len(), median(seconds) * 1e3);
        let micros = millis * 1e3 / count as f64;
        println!("{count:7} {:9.1} {millis:8.1} {micros:13.2}", text.len() as f64 / 1e6);
        each.push(micros);
    }
    ensure!(each.windows(2).all(|pair| pair[1] < pair[0] * MOST_GROWTH), "it is not linear");
    Ok(())
}

/// Two NUMA nodes and four generations for each cgroup, spaced as the kernel does.
fn host(cgroups: usize) -> (Vec<PathBuf>, String) {
    let path = |id| format!("/machine.slice/machine-qemu\\x2d{id}\\x2dguest.scope");
    let generation = |seq| format!(" {seq:10} {:10} {:10}  {:10} \n", 98_765, 262_144, 1_024);
    let node = |node| format!(" node {node:5}\n{}", [40, 41, 42, 43].map(generation).concat());
    let cgroup = |id| format!("memcg {id:5} {}\n{}{}", path(id), node(0), node(1));
    ((0..cgroups).map(|id| path(id).into()).collect(), (0..cgroups).map(cgroup).collect())
}
