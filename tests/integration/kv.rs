//! `load kv`, against a real memcached.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::memcached::{Memcached, has_memcached};
use crate::support::program::{Finished, overbook};
use crate::support::{require, wait_until};

fn kv(server: &Memcached, args: &str) -> Finished {
    Finished::of(&mut server.kv(args))
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

#[test]
fn what_one_protocol_stores_the_other_reads_and_the_server_counts_the_same() {
    require!(has_memcached(), "memcached is not installed");
    for (writer, reader, size) in [("binary", "text", "2001"), ("text", "binary", "40K")] {
        let server = Memcached::start(&["-m", "128"]);
        let data = format!("--keys 1003 --value-size {size} --threads 3 --connections 2");
        kv(&server, &format!("fill {data} --protocol {writer} --pipeline 128")).succeeds();
        assert_eq!(server.stat("curr_items"), 1003);

        let reads = format!("read verify {data} --protocol {reader} --requests 2500 --pipeline 7");
        let report = kv(&server, &reads).succeeds().json();
        assert_eq!(server.stat("get_hits"), 2500 + 1003);
        for (phase, requests) in report["phases"].as_array().unwrap().iter().zip([2500, 1003]) {
            let buckets = phase["histogram"].as_array().unwrap();
            assert_eq!(
                buckets.iter().map(|bucket| bucket[1].as_u64().unwrap()).sum::<u64>(),
                requests
            );
            assert_eq!(phase["requests"], requests);
        }
    }
}

#[test]
fn a_changed_value_is_caught_and_only_hot_keys_are_read() {
    require!(has_memcached(), "memcached is not installed");
    let server = Memcached::start(&[]);
    let data = "--keys 1000 --value-size 8 --hot 20% --run-length 10 --access ordered";
    kv(&server, &format!("fill {data}")).succeeds();
    server.ask("set overbook-60 0 0 8\r\n12345678");
    kv(&server, &format!("read {data}")).succeeds();

    server.ask("set overbook-59 0 0 8\r\n12345678");
    kv(&server, &format!("read {data}")).exits(1, &["1 of 200", "overbook-59"]);
    kv(&server, &format!("read {data} --requests 5")).succeeds();
    kv(&server, &format!("read {data} --requests 5 --first-request 15")).exits(1, &["1 of 5"]);
    let report = kv(&server, &format!("verify {data}")).exits(1, &["2 of 1000"]).json();
    assert_eq!(report["phases"][0]["wrong"], 2);
}

#[test]
fn progress_goes_to_stderr_and_counts_up_to_the_result() {
    require!(has_memcached(), "memcached is not installed");
    let run = kv(&Memcached::start(&[]), "--keys 9 --threads 2 --duration 1s --report-every 50ms")
        .succeeds();
    let reports = run.stderr.lines().map(|line| line.parse::<Value>().unwrap());
    let reads = reports.filter(|report| report["event"] == "speed" && report["phase"] == "read");
    let mut counts: Vec<u64> = reads.map(|report| report["requests"].as_u64().unwrap()).collect();
    assert!(counts.last() > Some(&0));
    counts.push(run.json()["phases"][1]["requests"].as_u64().unwrap());
    assert!(counts.is_sorted());
}

#[test]
fn missing_and_refused_values_fail_the_run() {
    require!(has_memcached(), "memcached is not installed");
    let server = Memcached::start(&[]);
    for protocol in ["binary", "text"] {
        let run = |args| kv(&server, &format!("{args} --keys 5 --protocol {protocol}"));
        run("verify").exits(1, &["5 of 5", "--allow-missing"]);
        assert_eq!(run("verify --allow-missing").succeeds().json()["phases"][0]["missing"], 5);
        run("fill --value-size 2M").exits(1, &["refused 5 of 5", "large"]);
    }
}

#[test]
fn a_stall_of_over_a_second_is_kept_and_sigterm_still_reports() {
    require!(has_memcached(), "memcached is not installed");
    let server = Memcached::start(&[]);
    let client =
        server.kv("fill read --keys 100 --duration 5m").stdout(Stdio::piped()).spawn().unwrap();
    let reads_go_on = || {
        let before = server.stat("get_hits");
        wait_until("the client reads", Duration::from_secs(60), || {
            server.stat("get_hits") > before + 9
        });
    };
    reads_go_on();
    signal(server.pid(), Signal::STOP);
    std::thread::sleep(Duration::from_secs(2));
    signal(server.pid(), Signal::CONT);
    reads_go_on();
    signal(client.id(), Signal::TERM);

    let output = client.wait_with_output().unwrap();
    assert!(output.status.success());
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["phases"][1]["latency_ms"]["max"].as_f64().unwrap() > 1000.0);
}

#[test]
fn a_server_that_is_absent_stuck_or_in_another_protocol_is_named() {
    require!(has_memcached(), "memcached is not installed");
    let dir = tempfile::tempdir().unwrap();
    let nowhere = dir.path().join("socket");
    overbook(["load", "kv", "--socket", nowhere.to_str().unwrap()])
        .exits(1, &["cannot connect", "--wait"]);

    let server = Memcached::start(&["-B", "binary"]);
    kv(&server, "--protocol text").exits(1, &["--protocol"]);
    signal(server.pid(), Signal::STOP);
    kv(&server, "--timeout 300ms").exits(1, &["did not answer in 300ms"]);
}

#[test]
fn a_tcp_server_that_is_not_memcached_is_quoted_as_plain_text() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        client.write_all(b"HTTP/1.1 400 \x1b[2J\r\n").unwrap();
        let _ = client.read_to_end(&mut Vec::new());
    });
    overbook(["load", "kv", "read", "--server", &address]).exits(1, &[r"HTTP/1.1 400 \u{1b}[2J"]);
}

#[test]
fn impossible_settings_are_bad_usage() {
    overbook(["load", "kv"]).exits(2, &["--socket"]);
    for (option, value, cause) in [
        ("--keys", "0", "at least one"),
        ("--first-key", "18446744073709551615", "below"),
        ("--key-prefix", "a b", "without spaces"),
        ("--value-size", "2G", "1 B to 1 GiB"),
        ("--threads", "0", "connections in all"),
        ("--pipeline", "999", "1 to 128"),
    ] {
        overbook(["load", "kv", "--socket", "/dev/null", option, value]).exits(2, &[cause]);
    }
}
