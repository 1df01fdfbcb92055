//! A running `overbook load microvm`.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use serde_json::Value;

use super::program::OVERBOOK;
use super::vm::PAGE;

/// Only guards against a hang.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);

/// Where it has none, a plain process runs each guest's workload.
pub fn kernel_has_kvm() -> bool {
    let devices = std::fs::read_to_string("/proc/misc").unwrap();
    cfg!(target_arch = "x86_64") && devices.lines().any(|line| line.ends_with(" kvm"))
}

/// For `require!`.
pub fn can_start_guests() -> bool {
    !kernel_has_kvm() || std::fs::File::options().write(true).open("/dev/kvm").is_ok()
}

/// A command that joins each cgroup directory and then becomes `program`.
pub fn command_in(cgroups: &[impl AsRef<Path>], program: &str) -> Command {
    let join = r#"while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs" || exit; shift; done
                  shift; exec "$@""#;
    let mut command = Command::new("sh");
    command.args(["-c", join, "sh"]).args(cgroups.iter().map(AsRef::as_ref));
    command.args(["--", program]);
    command
}

/// Killed on drop.
pub struct Guest {
    child: Child,
    events: Receiver<Value>,
    /// The `ready` event.
    pub ready: Value,
}

impl Guest {
    /// Returns once the guest has filled its RAM.
    #[track_caller]
    pub fn start(args: &[&str]) -> Self {
        Self::start_in(&[] as &[&Path], args)
    }

    /// Joins each cgroup directory first, so that all of the guest's memory is charged there.
    #[track_caller]
    pub fn start_in(cgroups: &[impl AsRef<Path>], args: &[&str]) -> Self {
        let mut command = command_in(cgroups, OVERBOOK);
        command.args(["load", "microvm", "--json"]).args(args);
        if !kernel_has_kvm() && !args.contains(&"--no-kvm") {
            eprintln!("the kernel offers no KVM, so a plain process stands in for this guest");
            command.arg("--no-kvm");
        }
        Self::spawn(command)
    }

    /// For any command that speaks as `load microvm --json` does.
    #[track_caller]
    pub fn spawn(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let (sender, events) = mpsc::channel();
        std::thread::spawn(move || {
            let events = lines.map(|line| serde_json::from_str::<Value>(&line).unwrap());
            events
                .filter(|event| event["periodic"] != true)
                .try_for_each(|event| sender.send(event))
        });
        let mut guest = Self { child, events, ready: Value::Null };
        guest.ready = guest.next_event();
        assert_eq!(guest.ready["event"], "ready");
        guest
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// How to name it to `overbook`, which knows only a VM by its `name`.
    pub fn target(&self, name: &str) -> String {
        if self.ready["kvm"] == true { format!("vm:{name}") } else { format!("pid:{}", self.pid()) }
    }

    /// Sends a command and returns the event that answers it.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> Value {
        // A guest that has died is reported below, with its status.
        let _ = writeln!(self.child.stdin.as_mut().unwrap(), "{command}");
        self.next_event()
    }

    #[track_caller]
    pub fn hops(&mut self) -> u64 {
        self.ask("speed")["hops"].as_u64().unwrap()
    }

    /// The numbers of the 4 KiB pages that are hot now.
    #[track_caller]
    pub fn hot_pages(&mut self) -> Vec<Range<u64>> {
        serde_json::from_value::<Vec<(u64, u64)>>(self.ask("map")["ranges"].take())
            .unwrap()
            .into_iter()
            .map(|(from, to)| from..to)
            .collect()
    }

    #[track_caller]
    pub fn assert_intact(&mut self) {
        let verified = self.ask("verify");
        assert_eq!(verified["bad_pages"], 0, "{verified}");
    }

    pub fn hot_set(&mut self) -> HashSet<u64> {
        self.hot_pages().into_iter().flatten().collect()
    }

    /// The word of each of its filled pages in `pagemap`.
    pub fn pagemap(&self) -> Vec<u64> {
        let [first, count] =
            ["ram_address", "filled_bytes"].map(|it| self.ready[it].as_u64().unwrap() / PAGE);
        let mut raw = vec![0; count as usize * 8];
        let file = File::open(format!("/proc/{}/pagemap", self.pid())).unwrap();
        file.read_exact_at(&mut raw, first * 8).unwrap();
        raw.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect()
    }

    /// The numbers of its pages that are not mapped.
    pub fn paged_out(&self) -> HashSet<u64> {
        (0..)
            .zip(self.pagemap())
            .filter(|(_, word)| word >> 63 == 0)
            .map(|(page, _)| page)
            .collect()
    }

    /// The share of the pages that are out that are cold, and of the cold pages that are out.
    pub fn precision_and_recall(&mut self) -> (f64, f64) {
        let (out, hot) = (self.paged_out(), self.hot_set());
        let right = out.difference(&hot).count() as f64;
        let pages = self.ready["filled_bytes"].as_u64().unwrap() / PAGE;
        (right / out.len().max(1) as f64, right / (pages - hot.len() as u64) as f64)
    }

    /// Waits for the guest to end, and gives its exit status.
    pub fn wait(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }

    #[track_caller]
    fn next_event(&mut self) -> Value {
        match self.events.recv_timeout(ANSWER_TIMEOUT) {
            Ok(event) => event,
            Err(error) => panic!("no answer from the guest ({error}): {:?}", self.child.try_wait()),
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
