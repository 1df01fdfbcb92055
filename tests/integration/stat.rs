//! `overbook stat` against lparstat's published figures, and on this machine.

use std::fs;

use serde_json::Value;

use crate::support::program::overbook;
use crate::support::reference_data;
use crate::support::sysroot::Sysroot;

const TIMEBASE: f64 = 512e6;

/// A one-core partition `seconds` after boot, whose `lparcfg` has had `changes` added to it.
fn partition(lparcfg: &str, seconds: u64, changes: &[(&str, f64)], ticks: &str) -> Sysroot {
    let changed = |line: &str| {
        let (key, value) = line.split_once('=')?;
        let (_, change) = changes.iter().find(|(name, _)| *name == key)?;
        Some(format!("{key}={}", value.parse::<u64>().unwrap() + *change as u64))
    };
    let lines: Vec<_> = lparcfg.lines().map(|line| changed(line).unwrap_or(line.into())).collect();
    let root = Sysroot::with_cores(1, 8, 2);
    root.write("proc/ppc64/lparcfg", &lines.join("\n"));
    root.write("proc/cpuinfo", &format!("processor\t: 0\n\ntimebase\t: {TIMEBASE}"));
    root.write("proc/uptime", &format!("{seconds}.00 1.00"));
    root.write("proc/meminfo", "MemTotal:        8388608 kB");
    root.write("proc/interrupts", "LOC:  9  9  Local timer\nSPU:  500  78  Spurious interrupts");
    root.write("proc/stat", &format!("cpu  {ticks}"));
    root
}

/// The header line, and the cells of the one row.
fn between(earlier: &Sysroot, later: &Sysroot, args: &[&str]) -> (String, String) {
    let since = ["stat", "--since", earlier.0.path().to_str().unwrap()];
    let stdout = later.run(&[&since, args].concat()).succeeds().stdout;
    let lines: Vec<&str> = stdout.lines().collect();
    (lines[1].into(), lines[5].split_whitespace().collect::<Vec<_>>().join(" "))
}

#[test]
fn real_lparcfg_files_give_lparstats_header_and_figures() {
    let machines = [
        (
            "samples/lparcfg-shared.txt",
            "type=Shared mode=Uncapped smt=8 lcpu=1 mem=8388608 kB cpus=10 ent=0.10",
            "20.00 5.00 1.00 70.00 0.25 250.00 25.00 7.50 469392013 578 4.00 0.00 0",
        ),
        (
            "samples/lparcfg-dedicated.txt",
            "type=Dedicated mode=Capped smt=8 lcpu=1 mem=8388608 kB cpus=0 ent=1.00",
            "20.00 5.00 1.00 70.00 0.25 25.00 25.00 - 446465 578 4.00 0.00 0",
        ),
    ];
    for (sample, header, row) in machines {
        let Some(sample) = reference_data(sample) else { return };
        let lparcfg = fs::read_to_string(sample).unwrap();
        let changes =
            [("purr", 0.5 * TIMEBASE), ("pool_idle_time", 15.0 * TIMEBASE), ("dispatches", 400.0)];
        let earlier = partition(&lparcfg, 90_000, &[], "1000 0 0 0 0 0 0 0");
        let later = partition(&lparcfg, 90_002, &changes, "1320 64 80 1120 16 30 30 0");
        assert_eq!(between(&earlier, &later, &[]), (header.into(), row.into()));
    }
}

#[test]
fn a_power10_interval_gives_the_published_row() {
    let lparcfg = "DesEntCap=6400\npool_idle_time=0\npurr=0\ndispatches=276906989";
    let changes = [("purr", 26.06 * TIMEBASE), ("pool_idle_time", 69.88 * TIMEBASE)];
    let earlier = partition(lparcfg, 10, &[], "0 0 0 0 0");
    let later = partition(lparcfg, 11, &changes, "416 0 0 9584 0");
    let row = "4.16 0.00 0.00 95.84 26.06 40.72 4.16 69.88 276906989 578 0.00 0.00 0";
    assert_eq!(between(&earlier, &later, &[]).1, row);

    let still = between(&later, &later, &[]).1;
    assert!(!still.contains("inf") && !still.contains("NaN"), "{still}");
}

#[test]
fn elsewhere_physc_is_a_marked_estimate_over_big_cores() {
    let machine = |busy: [u32; 6], idle: [u32; 6]| {
        let root = Sysroot::with_cores(3, 2, 1);
        let row = |cpu: usize| format!("\ncpu{cpu} {} 0 0 {} 0 0 0 0", busy[cpu], idle[cpu]);
        let [busy, idle] = [busy, idle].map(|ticks| ticks.iter().sum::<u32>());
        let rows: String = (0..6).map(row).collect();
        root.write("proc/stat", &format!("cpu  {busy} 0 0 {idle} 0 0 0 0{rows}"));
        root.write("proc/self/cgroup", "0::/a/b");
        root.write("sys/fs/cgroup/a/cpu.max", "200000 100000");
        root.write("sys/fs/cgroup/a/b/cpu.max", "max 100000");
        root
    };
    let earlier = machine([0; 6], [0; 6]);
    let later = machine([100, 0, 50, 50, 4, 0], [0, 100, 50, 50, 96, 100]);
    let (header, row) = between(&earlier, &later, &[]);
    assert_eq!(header, "type=- mode=Capped smt=2 lcpu=3 mem=- kB cpus=- ent=2.00");
    assert_eq!(row, "34.00 0.00 0.00 66.00 ~1.79 ~89.50 34.00 - - - 0.00 0.00 2");
    assert!(between(&earlier, &later, &["--entitlement", "4"]).1.contains("~44.75"));
}

#[test]
fn stat_prints_as_many_rows_as_asked() {
    let stdout = overbook(["stat", "0.2", "2", "--json"]).succeeds().stdout;
    let rows: Vec<Value> = stdout.lines().map(|row| serde_json::from_str(row).unwrap()).collect();
    assert_eq!(rows.len(), 2);
    for row in rows {
        assert!(row["seconds"].as_f64().unwrap() >= 0.2);
        assert!(row["awake"].as_u64() <= row["configuration"]["lcpu"].as_u64());
    }
    assert_eq!(overbook(["stat"]).succeeds().stdout.lines().count(), 6);
}

#[test]
fn bad_stat_input_names_the_fix() {
    overbook(["stat", "0"]).exits(2, &["100ms or more"]);
    overbook(["stat", "soon"]).exits(2, &["not a duration"]);
    overbook(["stat", "--entitlement", "nan"]).exits(2, &["number of cores"]);
    Sysroot::with_cores(1, 1, 1).run(&["stat"]).exits(1, &["proc/stat"]);
}
