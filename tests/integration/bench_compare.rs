//! `bench compare` on other tools' output.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::program::{Finished, OVERBOOK, command};
use crate::support::reference_data;

fn compare_in(dir: &Path, args: &[&str]) -> Finished {
    Finished::of(command(["bench", "compare"]).args(args).current_dir(dir))
}

fn compare_texts(a: impl AsRef<[u8]>, b: impl AsRef<[u8]>, flags: &[&str]) -> Finished {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("a"), a).unwrap();
    std::fs::write(dir.path().join("b"), b).unwrap();
    compare_in(dir.path(), &[&["a", "b"], flags].concat())
}

#[track_caller]
fn assert_near(value: &Value, expected: f64, margin: f64) {
    assert!((value.as_f64().unwrap() - expected).abs() <= margin, "{value} is not {expected}");
}

/// Five values with exactly this mean and standard deviation.
fn five_runs(mean: f64, stddev: f64) -> String {
    [-1.0, -1.0, 0.0, 1.0, 1.0].map(|by| format!("{}\n", mean + by * stddev)).concat()
}

#[test]
fn numbers_give_the_known_answer_however_they_were_saved() {
    let (a, b) = (five_runs(3973936.6, 84264.456), five_runs(3854046.0, 71532.926));
    let clean = compare_texts(&a, &b, &["--json"]).succeeds().json();
    assert_near(&clean["change_percent"], -3.01692, 1e-5);
    assert_near(&clean["p_value"], 0.0423, 1e-4);
    assert_eq!(clean["significant"], true);

    let windows = format!("\u{feff}Records per second\n\n{a}\n").replace('\n', "\r\n");
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.into_bytes(), utf16] {
        assert_eq!(
            compare_texts(saved, &b, &["--json"]).succeeds().json()["pairs"],
            clean["pairs"]
        );
    }
}

#[test]
fn single_runs_get_a_change_and_no_verdict() {
    let text = compare_texts("6824\n", "7237\n", &[]).succeeds().stdout;
    assert!(text.contains("+6.05%, no verdict"), "{text}");
    let json = compare_texts("6824\n", "7237\n", &["--json"]).json();
    assert_eq!((&json["p_value"], &json["significant"]), (&Value::Null, &Value::Bool(false)));
}

#[test]
fn unlike_figures_and_unclear_files_are_refused() {
    let timed = r#"{"results":[{"command":"x","times":[1]},{"command":"y","times":[2]}]}"#;
    compare_texts("5 records/s\n", timed, &[]).exits(1, &["no figure in common"]);
    compare_texts("1\n", timed, &[]).exits(1, &["several sets", "b#2  y"]);
    compare_texts("1\n", "2\n3,5\n", &[]).exits(1, &["cannot read b: line 2", "no commas"]);
    compare_texts("", "1\n", &[]).exits(1, &["cannot read a: it holds no runs"]);
}

/// A hyperfine export of `make`, with three runs of about these seconds for each number of jobs.
fn export(jobs_and_seconds: &[(&str, f64)]) -> String {
    let result = |&(jobs, seconds): &(&str, f64)| {
        let times = [seconds - 0.5, seconds, seconds + 0.5];
        json!({"command": "make", "times": times, "parameters": {"jobs": jobs}})
    };
    json!({"results": jobs_and_seconds.iter().map(result).collect::<Vec<_>>()}).to_string()
}

fn of_each_pair(compared: &Value, pointer: &str) -> Value {
    let pairs = compared["pairs"].as_array().unwrap().iter();
    pairs.map(|pair| pair.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn commands_that_differ_only_in_parameters_or_position_are_kept_apart() {
    let scan = export(&[("1", 40.0), ("4", 12.0), ("4", 20.0)]);
    let same = compare_texts(&scan, &scan, &["--json"]).succeeds().json();
    assert_eq!(of_each_pair(&same, "/change_percent"), json!([0.0, 0.0, 0.0]));
    assert_eq!(
        of_each_pair(&same, "/b/name"),
        json!(["b#make (jobs = 1)", "b#make (jobs = 4)", "b#make (jobs = 4, repeat 2)"])
    );

    let joined = compare_texts(scan.repeat(2), &scan, &["--json"]).succeeds().json();
    assert_eq!(of_each_pair(&joined, "/a/n"), json!([6, 6, 6]));
    assert_eq!(of_each_pair(&joined, "/a/mean"), json!([40.0, 12.0, 20.0]));

    let fewer = compare_texts(&scan, export(&[("4", 6.0)]), &["--json"]).succeeds().json();
    assert_eq!(of_each_pair(&fewer, "/change_percent"), json!([-50.0]));
    assert!(fewer["notes"][0].as_str().unwrap().starts_with("a#make (jobs = 1): left out"));
}

#[test]
fn a_run_that_measured_nothing_is_left_out_and_said_to_be() {
    let text = |ops: &str, mean: &str, p99: &str| {
        format!("Type Ops/sec Avg. Latency p99 Latency KB/sec\nTotals {ops} {mean} {p99} 1.0\n")
    };
    let json = |ops: &str, mean: &str, p99: &str| {
        let latencies =
            format!(r#""Latency": {mean}, "Percentile Latencies": {{"p99.00": {p99}}}"#);
        format!(r#"{{"ALL STATS": {{"Totals": {{"Ops/sec": {ops}, {latencies}}}}}}}"#)
    };
    for run in [text, json] {
        let good = run("200", "3", "8").repeat(2);
        let partly = [run("0.00", "3", "4"), run("-nan", "3", "4"), run("100", "3", "4")].concat();
        let rates = compare_texts(&good, &partly, &["--json"]).succeeds().json();
        assert_eq!([&rates["b"]["n"], &rates["change_percent"]], [&json!(1), &json!(-50.0)]);
        let note = "b: left out 2 of 3 runs, which measured no throughput";
        assert_eq!(rates["notes"], json!([note]));
        assert!(compare_texts(&good, &partly, &[]).stdout.contains(note));

        let p99 = ["--figure", "latency_p99_ms", "--json"];
        assert_eq!(compare_texts(&good, &partly, &p99).succeeds().json()["b"]["n"], 3);
        compare_texts(&good, run("0.5", "-nan", "0.000"), &p99).exits(1, &["b has no p99 latency"]);
    }

    let tables = [("BEST RUN", "90"), ("WORST RUN", "0.00"), ("AGGREGATED AVERAGE", "45")];
    let averaged = tables.map(|(title, ops)| format!("{title} RESULTS\n{}", text(ops, "3", "4")));
    compare_texts("1\n", averaged.concat(), &[]).exits(1, &["b has no throughput"]);
    let ebizzy = compare_texts("8 records/s\n", "0 records/s\n6 records/s\n", &["--json"]).json();
    assert_eq!(ebizzy["change_percent"], -25.0);
}

#[test]
fn millions_of_runs_need_memory_in_proportion_to_their_file() {
    let dir = tempfile::tempdir().unwrap();
    let times =
        format!(r#"{{"results":[{{"command":"x","times":[{}1]}}]}}"#, "2,".repeat(4_999_999));
    for (text, runs) in [
        ("7\n".repeat(5_000_000), 5_000_000),
        (times, 5_000_000),
        ("{\"s\":7}\n".repeat(1_000_000), 1_000_000),
    ] {
        std::fs::write(dir.path().join("one"), "1").unwrap();
        std::fs::write(dir.path().join("many"), &text).unwrap();
        let figure = if text.contains("times") { "seconds" } else { "s" };
        // Each file has 8 to 10 MB.
        let capped = format!(
            "ulimit -v 400000; exec \"$0\" bench compare one many --json --figure {figure}"
        );
        let compared =
            Finished::of(Command::new("sh").args(["-c", &capped, OVERBOOK]).current_dir(&dir));
        assert_eq!(compared.succeeds().json()["b"]["n"], runs);
    }
}

fn samples() -> Option<PathBuf> {
    reference_data("samples")
}

#[test]
fn real_output_of_each_tool_is_read() {
    let Some(dir) = samples() else { return };
    for (file, figure, runs, mean) in [
        ("memtier-text-old.txt", None, 1, 102162.01),
        ("memtier-text-old.txt", Some("latency_mean_ms"), 1, 10.065),
        ("memtier-text-old-memcache.txt", None, 1, 9660.84),
        ("memtier-text-percentiles.txt", None, 1, 375029.89),
        ("memtier-text-percentiles.txt", Some("latency_p99_ms"), 1, 2.847),
        ("memtier-text-multirun.txt", None, 1, 4624.02),
        ("memtier-json-old.json", None, 1, 34458.60),
        ("memtier-json-new.json", None, 1, 201851.48),
        ("memtier-json-new.json", Some("latency_p99_ms"), 1, 1.887),
        ("ebizzy-single.txt", None, 1, 9416.0),
        ("ebizzy-ten-runs.txt", None, 10, 354854.9),
        ("multichase-default-x86_64.txt", None, 1, 1.035),
        ("hyperfine-two-commands.json#2", None, 3, 11.554405),
        ("hyperfine-six-commands.json#V0 naïve", None, 10, 34.394175),
    ] {
        let mut args = vec![file, file, "--json"];
        args.extend(figure.iter().flat_map(|figure| ["--figure", figure]));
        let json = compare_in(&dir, &args).succeeds().json();
        assert_eq!(json["a"]["n"], runs, "{file}");
        assert_near(&json["a"]["mean"], mean, 1e-5);
    }
}

#[test]
fn one_hyperfine_export_compares_its_commands_with_the_first() {
    let Some(dir) = samples() else { return };
    let json = compare_in(&dir, &["hyperfine-six-commands.json", "--json"]).succeeds().json();
    assert_eq!(json["pairs"].as_array().unwrap().len(), 5);
    assert_near(&json["pairs"][4]["change_percent"], -99.197, 1e-3);
}
