//! What the checks share: the lab as a VM host, and small guests on it.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::cgroup::{TestCgroup, unique};
use crate::support::guest::{Guest, command_in};
use crate::support::lab;
use crate::support::program::{Finished, OVERBOOK, overbook};

pub const MIB: u64 = 1 << 20;
pub const PAGE: u64 = 4096;
pub const SWAP_DISK: &str = "/dev/vda";

pub fn aging_sees_guests() -> bool {
    lab::kernel().unwrap() != "6.1"
}

pub fn tracker_for_guests() -> &'static str {
    if aging_sees_guests() { "mglru" } else { "sample" }
}

/// Debian's 6.1 has it built in but off.
pub fn turn_mglru_on() {
    fs::write("/sys/kernel/mm/lru_gen/enabled", "y").unwrap();
}

#[track_caller]
pub fn shell(script: &str) -> String {
    Finished::of(Command::new("sh").args(["-ec", script])).succeeds().stdout
}

/// Runs `undo` when dropped, so that a failed check does not fail those after it.
pub struct Afterwards(pub String);

impl Drop for Afterwards {
    fn drop(&mut self) {
        let _ = Command::new("sh").args(["-c", &self.0]).status();
    }
}

#[track_caller]
pub fn number(row: &Value, field: &str) -> u64 {
    row[field].as_u64().unwrap_or_else(|| panic!("no {field} in {row}"))
}

/// The one row of a successful `wss` or `reclaim`.
#[track_caller]
pub fn only_row(finished: Finished) -> Value {
    let finished = finished.succeeds();
    eprintln!("{}{}", finished.stderr, finished.json());
    finished.json()["targets"][0].take()
}

#[track_caller]
pub fn assert_hot_share(row: &Value, truth: f64) {
    let share = number(row, "hot_bytes") as f64 / number(row, "resident_bytes") as f64;
    assert!((share - truth).abs() <= 0.05, "{share:.3} is hot, not {truth}: {row}");
}

/// A microVM in a cgroup of its own.
pub struct Vm {
    pub guest: Guest,
    pub cgroup: TestCgroup,
    pub target: String,
}

impl Vm {
    pub fn start(flags: &str) -> Self {
        Self::start_behind(&[], TestCgroup::new(), flags)
    }

    pub fn start_behind(wrapper: &[&str], cgroup: TestCgroup, flags: &str) -> Self {
        turn_mglru_on();
        let name = unique("guest");
        let words = [wrapper, &[OVERBOOK, "load", "microvm", "--json", "--name", &name]].concat();
        let mut command = command_in(&[cgroup.dir()], words[0]);
        command.args(&words[1..]).args(flags.split(' '));
        let guest = Guest::spawn(command);
        // It never rests, and the lab has one CPU.
        cgroup.write("cpu.weight", 30);
        Self { guest, cgroup, target: format!("vm:{name}") }
    }

    /// Filling RAM costs a fault for each page, so it shows how slow the emulator is just now. In
    /// this time the guest can fault on a tenth of its pages and use its hot set many times over.
    pub fn window_ms(&self) -> u64 {
        ((self.guest.ready["fill_seconds"].as_f64().unwrap() * 400.0) as u64).max(1500)
    }

    pub fn wss(&self, flags: &[&str]) -> Finished {
        self.run("wss", "--window", flags)
    }

    pub fn reclaim(&self) -> Finished {
        self.reclaim_with(&[])
    }

    pub fn reclaim_with(&self, flags: &[&str]) -> Finished {
        self.run("reclaim", "--older-than", flags)
    }

    fn run(&self, command: &str, window_flag: &str, flags: &[&str]) -> Finished {
        let window = format!("{}ms", self.window_ms());
        overbook([&[command, &self.target, window_flag, &window, "--json"], flags].concat())
    }

    pub fn cold_bytes(&self) -> u64 {
        number(&self.guest.ready, "filled_bytes") - number(&self.guest.ready, "hot_bytes")
    }

    /// Long enough for any hot page that was taken to have come back.
    /// Asking the guest would bring back pages of its VMM, which are no part of its hot set.
    pub fn let_it_run(&self) {
        std::thread::sleep(std::time::Duration::from_millis(self.window_ms() / 2));
    }
}

#[track_caller]
pub fn doctor_says(check: &str) -> String {
    let report = overbook(["doctor", "--json"]).succeeds().json();
    let found = report["checks"].as_array().unwrap().iter().find(|it| it["name"] == check);
    found.unwrap_or_else(|| panic!("no {check} in {report}")).to_string()
}

/// A counter of the whole host.
pub fn vmstat(key: &str) -> u64 {
    let text = read("/proc/vmstat");
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()).unwrap()
}

pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap().trim().into()
}
