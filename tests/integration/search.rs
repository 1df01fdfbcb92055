//! `overbook load search`.

use serde_json::Value;

use crate::support::program::overbook;

fn search(args: &str) -> Value {
    overbook(format!("load search --json {args}").split(' ')).succeeds().json()
}

#[test]
fn search_leads_with_records_per_second_as_ebizzy_does() {
    let stdout = overbook("load search -t 2 -S 0.3".split(' ')).succeeds().stdout;
    let rate = stdout.lines().next().unwrap().strip_suffix(" records/s").unwrap();
    assert!(rate.parse::<u64>().unwrap() > 0, "{stdout}");
}

#[test]
fn a_burst_is_fixed_work_and_then_a_sleep() {
    let outcome = search("-t 1 -S 1 --duty 20% --period 50ms --burst 7");
    let bursts = outcome["burst_latency_us"]["count"].as_u64().unwrap();
    assert!((1..=26).contains(&bursts), "{outcome}");
    assert_eq!(outcome["records"].as_u64().unwrap() / 7, bursts, "{outcome}");
    let [woken, done] = ["wakeup_latency_us", "burst_latency_us"].map(|key| &outcome[key]["p50"]);
    assert!(woken.as_u64() <= done.as_u64(), "{outcome}");
}

#[test]
fn a_duty_cycle_leaves_the_cpu_mostly_idle() {
    let outcome = search("-t 1 -S 1 --duty 10%");
    assert!(outcome["cpu_seconds"].as_f64().unwrap() < 0.5, "{outcome}");
    assert!(outcome["records"].as_u64().unwrap() > 0, "{outcome}");
}

#[test]
fn bad_search_input_names_the_fix() {
    for (args, phrase) in [
        ("--duty 0%", "no work"),
        ("--duty 20", "such as 25%"),
        ("--burst 5", "--duty 20%"),
        ("--chunk-size 900T", "Lower --chunk-size"),
        ("--threads 0", "--threads"),
    ] {
        overbook(format!("load search {args}").split(' ')).exits(2, &[phrase]);
    }
}
