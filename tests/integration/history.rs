//! `history`, of a real daemon and real guests.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::background::Background;
use crate::support::cgroup::{TestCgroup, unique};
use crate::support::daemon::{ConfigFile, in_repository};
use crate::support::guest::Guest;
use crate::support::program::overbook;
use crate::support::vm::{MIB, NEEDS, TestVm, bytes, can_swap_guests};
use crate::support::{is_root, require, require_kvm};

/// `Null` while there is no history.
fn history(daemon: &Background, args: &[&str]) -> Value {
    let asked = daemon.ask(&[&["history", "--json", "--events", "10000"], args].concat());
    serde_json::from_str(&asked.stdout).unwrap_or_default()
}

fn events<'a>(history: &'a Value, action: &'a str) -> impl Iterator<Item = &'a Value> {
    history["events"].as_array().into_iter().flatten().filter(move |it| it["action"] == action)
}

#[track_caller]
fn wait_for_event(daemon: &mut Background, action: &str) {
    daemon.wait_until(action, |it| {
        std::thread::sleep(std::time::Duration::from_millis(150));
        events(&history(it, &[]), action).next().is_some()
    });
}

fn fields(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(fields).collect(),
        Value::Object(map) => map.keys().cloned().chain(map.values().flat_map(fields)).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn history_tells_what_was_done_and_outlasts_the_vm_and_a_killed_daemon() {
    require_kvm!();
    require!(can_swap_guests(), NEEDS);
    let (host, hostile) = (TestCgroup::new(), unique("a\x1b[2J\n'; --"));
    let cgroup = host.child("vm");
    let guest =
        Guest::start_in(&[cgroup.dir()], &["--name", &hostile, "--memory", "64M", "--duty", "0%"]);
    let (typed, shown) = (
        format!("vm:{hostile}"),
        format!("vm:{}", hostile.replace('\x1b', r"\u{1b}").replace('\n', r"\n")),
    );
    let mut daemon = Background::daemon("--cold-after 1s", &[&host.target()]);
    daemon.wait_for_saving(&shown, 56 * MIB);
    daemon.ask(&["pause", &shown]).succeeds();
    wait_for_event(&mut daemon, "leave alone");
    let row = daemon.row(&shown);
    daemon.kill();

    daemon.restart();
    daemon.wait_until("a sample of the saving", |it| {
        let all = history(it, &["--step", "1s", &host.target()]);
        let last = all["targets"][0]["steps"].as_array().and_then(|steps| steps.last());
        events(&all, "start").count() == 2 && last.is_some_and(|it| bytes(it, "saved") > 48 * MIB)
    });
    drop(guest);
    wait_for_event(&mut daemon, "gone");
    daemon.stop();

    let all = history(&daemon, &[&typed]);
    let counts = ["start", "found", "gone", "stop"].map(|action| events(&all, action).count());
    assert_eq!(counts, [2, 2, 1, 1], "{all}");
    let reclaimed = bytes(&all["targets"][0], "reclaimed");
    assert!(
        reclaimed > 48 * MIB && reclaimed.abs_diff(bytes(&row, "reclaimed")) <= 8 * MIB,
        "{all} {row}"
    );
    assert!(
        events(&all, "reclaim").any(|it| it["reason"] == "memory has been idle for 1s"),
        "{all}"
    );
    for args in [&["history"][..], &["history", &shown]] {
        let text = daemon.ask(args).succeeds().stdout;
        assert!(text.contains(&shown) && text.contains("leave alone: it is paused"), "{text}");
        assert!(!text.contains('\x1b'), "{text:?}");
    }
    daemon.ask(&["history", "vm:never"]).exits(1, &["nothing on vm:never"]);
    let manual = fs::read_to_string(in_repository("docs/history.md")).unwrap();
    for field in fields(&all) {
        assert!(
            ["`", "[]`"].iter().any(|end| manual.contains(&format!("`{field}{end}"))),
            "{field}"
        );
    }
}

#[test]
fn the_daemon_goes_on_while_history_cannot_be_written_and_catches_up() {
    require!(can_swap_guests(), NEEDS);
    let vm = TestVm::start("--memory 32M --duty 0%");
    let mut daemon = Background::daemon("--cold-after 1s", &[&vm.target()]);
    daemon.stop();
    // Opening a pipe that nobody reads never returns, as on a disk that is stuck.
    let path = daemon.state_dir().join("history.db");
    fs::remove_file(&path).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, 0o600.into()).unwrap();
    daemon.restart();
    daemon.wait_for_socket();
    daemon.wait_for_saving(&vm.target(), 24 * MIB);
    daemon.ask(&["pause", &vm.target()]).succeeds();

    let moved = daemon.state_dir().join("pipe");
    fs::rename(&path, &moved).unwrap();
    let _reader = fs::File::options().read(true).write(true).open(moved).unwrap();
    wait_for_event(&mut daemon, "leave alone");
    assert_eq!(events(&history(&daemon, &[]), "found").count(), 1);
    daemon.stop();
}

#[test]
fn history_is_for_root_and_the_status_group_and_can_be_turned_off() {
    let empty = TempDir::new().unwrap();
    overbook(["history", "--state-dir", empty.path().to_str().unwrap()]).exits(1, &["no history"]);
    require!(is_root(), "the daemon needs root");
    let (nothing, config) = (TestCgroup::new(), ConfigFile::new("history-size = 0"));
    let mut daemon = Background::daemon("--config", &[config.path(), &nothing.target()]);
    let path = daemon.state_dir().join("history.db");
    daemon.stop();
    assert!(!path.exists());

    let access = || fs::metadata(&path).ok().map(|it| (it.mode() & 0o777, it.gid()));
    config.write("status-group = 4242");
    daemon.restart();
    daemon.wait_until("it opened to the group", |_| access() == Some((0o640, 4242)));
    config.write("");
    daemon.signal(Signal::HUP);
    daemon.wait_until("it closed again", |_| access() == Some((0o600, 4242)));
    daemon.stop();
}

#[test]
fn memory_on_standby_is_resident_in_the_history() {
    require!(can_swap_guests(), NEEDS);
    let vm = TestVm::start("--memory 32M --hot 1M --duty 0%");
    let target = vm.target();
    let mut daemon = Background::daemon("--cold-after 1s --standby", &[&target]);
    daemon.wait_for_row(&target, "all on standby", |row| bytes(row, "standby") > 28 * MIB);
    let last_step = |daemon: &Background| {
        let all = history(daemon, &["--step", "1s", &target]);
        all["targets"][0]["steps"].as_array().and_then(|steps| steps.last().cloned())
    };
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    daemon.wait_until("a later sample", |it| {
        std::thread::sleep(std::time::Duration::from_millis(150));
        last_step(it).is_some_and(|step| step["time"].as_u64() > Some(now))
    });
    let step = last_step(&daemon).unwrap();
    assert!(bytes(&step, "resident") > 28 * MIB && bytes(&step, "saved") < 4 * MIB, "{step}");
}
