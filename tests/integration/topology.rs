//! `overbook topology` on snapshots of real machines and on made-up ones.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::{Value, json};

use crate::support::program::overbook;
use crate::support::reference_data;
use crate::support::sysroot::{Sysroot, cpu_list, mask};

fn report(root: &Sysroot, args: &[&str]) -> Value {
    root.run(&[&["topology", "--json"], args].concat()).succeeds().json()
}

fn level_names(report: &Value) -> Vec<&str> {
    let levels = report["levels"].as_array().unwrap();
    levels.iter().map(|level| level["name"].as_str().unwrap()).collect()
}

fn groups(report: &Value, name: &str) -> Option<BTreeSet<Vec<u32>>> {
    let level = report["levels"].as_array()?.iter().find(|level| level["name"] == name)?;
    Some(level["groups"].as_array()?.iter().map(|list| cpu_list(list.as_str().unwrap())).collect())
}

/// lscpu's CPUs, grouped by their values in `columns`.
fn lscpu_groups(lscpu: &str, columns: &[usize]) -> BTreeSet<Vec<u32>> {
    let block = lscpu.lines().skip_while(|line| !line.starts_with("# CPU,")).skip(1);
    let mut groups: BTreeMap<Vec<&str>, Vec<u32>> = BTreeMap::new();
    for row in block.take_while(|line| line.starts_with(|c: char| c.is_ascii_digit())) {
        let cells: Vec<&str> = row.split(',').collect();
        let key = columns.iter().map(|column| cells[*column]).collect();
        groups.entry(key).or_default().push(cells[0].parse().unwrap());
    }
    groups.into_values().collect()
}

#[test]
fn real_machines_agree_with_lscpu() {
    let Some(machines) = reference_data("machines") else { return };
    let mut checked = 0;
    for file in fs::read_dir(machines).unwrap().map(|entry| entry.unwrap().path()) {
        let Some(machine) = file.to_str().unwrap().strip_suffix(".tar.gz") else { continue };
        let root = Sysroot::unpacked(&file);
        let lscpu = fs::read_to_string(format!("{machine}.lscpu")).unwrap();
        let report = report(&root, &["--plan", "9999"]);

        let cpus = lscpu_groups(&lscpu, &[]).pop_first().unwrap();
        // lscpu numbers cores afresh for each model; there the L1 cache tells them apart.
        let hybrid = lscpu.matches("Model name:").count() > 1;
        let cores = lscpu_groups(&lscpu, if hybrid { &[1, 5] } else { &[1] });
        let nodes = lscpu_groups(&lscpu, &[3]);
        assert_eq!(report["cpus"], cpus.len(), "{machine}");
        assert_eq!(report["plan"]["cpus"], json!(cpus), "{machine}");
        assert_eq!(report["big_cores"], cores.len(), "{machine}");
        assert_eq!(groups(&report, "big_core"), Some(cores), "{machine}");
        assert_eq!(report["nodes"], nodes.len(), "{machine}");
        assert_eq!(groups(&report, "node"), (nodes.len() > 1).then_some(nodes), "{machine}");
        let drawn = root.run(&["topology", "--plan", "3"]).succeeds().stdout;
        assert!(drawn.lines().all(|line| line.len() <= 80), "{machine}:\n{drawn}");
        checked += 1;
    }
    assert!(checked >= 21);
}

/// A shared POWER10 partition, given the node of each big core.
fn power10(nodes: &[u32]) -> Sysroot {
    let root = Sysroot::with_cores(nodes.len() as u32, 8, 2);
    let cpus = || 0..nodes.len() as u32 * 8;
    for &node in nodes.iter().collect::<BTreeSet<_>>() {
        root.node(node, cpus().filter(|cpu| nodes[*cpu as usize / 8] == node));
    }
    root.write("proc/ppc64/lparcfg", "lparcfg 1.9\nshared_processor_mode=1");
    root
}

fn big_cores_planned(root: &Sysroot, threads: usize, fill: &str) -> usize {
    let plan = &report(root, &["--plan", &threads.to_string(), "--fill", fill])["plan"];
    let cpus: BTreeSet<u64> = serde_json::from_value(plan["cpus"].clone()).unwrap();
    let cores: BTreeSet<u64> = cpus.iter().map(|cpu| cpu / 8).collect();
    assert_eq!(cpus.len(), threads);
    assert_eq!(plan["big_cores"], cores.len());
    assert_eq!(cores.last(), Some(&(cores.len() as u64 - 1)), "the lowest cores are used");
    cores.len()
}

#[test]
fn a_96_core_power10_partition_is_packed_by_big_core() {
    let nodes = [0, 1, 5, 7].into_iter().chain([0, 1, 5, 7, 4, 6].into_iter().cycle());
    let root = power10(&nodes.take(96).collect::<Vec<_>>());
    let report = report(&root, &["--plan", "32"]);
    let counts = ["cpus", "small_cores", "big_cores", "nodes"].map(|key| report[key].clone());
    assert_eq!(counts, [768, 192, 96, 6]);
    assert_eq!(level_names(&report), ["thread", "small_core", "big_core", "node"]);
    assert!(groups(&report, "node").unwrap().iter().any(|cpus| cpus[0] == 64 && cpus[8] == 112));
    assert_eq!(report["plan"]["cpus"].as_array().unwrap()[..4], [0, 1, 8, 9]);
    assert_eq!(report["plan"]["big_cores_spread"], 32);

    assert_eq!(big_cores_planned(&root, 32, "1"), 16);
    assert_eq!(big_cores_planned(&root, 128, "2"), 32);
    assert_eq!(big_cores_planned(&root, 512, "1"), 96);

    let drawn = root.run(&["topology", "--plan", "32"]).succeeds().stdout;
    assert!(drawn.lines().count() < 50 && drawn.lines().all(|line| line.len() <= 80), "{drawn}");
    assert_eq!(drawn.matches("[#...|#...]").count(), 16, "{drawn}");
}

#[test]
fn a_40_core_power10_partition_is_packed_by_big_core() {
    let root = power10(&[0, 1, 4, 5].repeat(10));
    let report = report(&root, &[]);
    let counts = ["cpus", "small_cores", "big_cores", "nodes"].map(|key| report[key].clone());
    assert_eq!(counts, [320, 80, 40, 4]);
    assert_eq!([32, 64, 256].map(|threads| big_cores_planned(&root, threads, "1")), [16, 32, 40]);
}

#[test]
fn a_shared_partition_has_no_cache_level() {
    let root = Sysroot::with_cores(4, 2, 1);
    for cpu in 0..8 {
        root.cache(cpu, 3, cpu / 4 * 4..cpu / 4 * 4 + 4);
        root.cpu_file(cpu, "topology/core_siblings", &mask(0..8));
    }
    assert_eq!(level_names(&report(&root, &[])), ["thread", "big_core", "cache", "package"]);
    root.write("proc/ppc64/lparcfg", "shared_processor_mode=1");
    assert_eq!(level_names(&report(&root, &[])), ["thread", "big_core", "package"]);
}

#[test]
fn offline_and_isolated_cpus_get_no_thread() {
    let root = Sysroot::with_cores(3, 2, 1);
    root.cpu_file(0, "online", "0\n\0");
    root.write("sys/devices/system/cpu/isolated", "2-3");
    root.node(3, 0..6);
    root.node(7, []);
    let report = report(&root, &["--plan", "6"]);
    assert_eq!([&report["cpus"], &report["nodes"]], [5, 1]);
    assert_eq!(report["plan"]["cpus"], json!([1, 4, 5]));
}

#[test]
fn a_hybrid_machine_fills_its_fast_cores_first() {
    let root = Sysroot::with_cores(4, 1, 1);
    for (cpu, khz) in (0..).zip(["3000000", "3000000", "5000000", "5200000"]) {
        root.cpu_file(cpu, "cpu_capacity", "1024");
        root.cpu_file(cpu, "cpufreq/cpuinfo_max_freq", khz);
    }
    assert_eq!(report(&root, &["--plan", "1"])["plan"]["cpus"], json!([2]));
    assert_eq!(report(&root, &["--plan", "3"])["plan"]["cpus"], json!([0, 2, 3]));
}

#[test]
fn this_machine_has_the_cpus_that_it_lists() {
    let online = cpu_list(&fs::read_to_string("/sys/devices/system/cpu/online").unwrap());
    assert_eq!(overbook(["topology", "--json"]).succeeds().json()["cpus"], online.len());
}

#[test]
fn bad_topology_input_names_the_fix() {
    Sysroot::empty().run(&["topology"]).exits(1, &["sys/devices/system/cpu", "--sysroot takes"]);
    overbook(["topology", "--plan", "4", "--fill", "0"]).exits(2, &["1 or more"]);
}
