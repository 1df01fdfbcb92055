//! Asks a running daemon, as an operator would.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use serde_json::Value;
use tempfile::NamedTempFile;

use super::background::Background;
use super::program::{Finished, command};

impl Background {
    /// Returns once it answers. `flags` are split at spaces.
    #[track_caller]
    pub fn daemon(flags: &str, targets: &[&str]) -> Self {
        let words = ["run"].into_iter().chain(flags.split_whitespace());
        let mut daemon = Self::start(words.chain(targets.iter().copied()));
        daemon.wait_for_socket();
        daemon
    }

    #[track_caller]
    pub fn wait_for_socket(&mut self) {
        self.wait_until("its socket", |this| this.ask(&["status"]).status == Some(0));
    }

    /// Runs a command with this daemon's state directory.
    pub fn ask(&self, args: &[&str]) -> Finished {
        Finished::of(command(args).env("OVERBOOK_STATE_DIR", self.state_dir()))
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.ask(&["status", "--json"]).succeeds().json()
    }

    /// `Null` while it has no such target.
    pub fn row(&self, target: &str) -> Value {
        self.ask(&["status", "--json", target]).json()["targets"][0].clone()
    }

    #[track_caller]
    pub fn wait_for_row(
        &mut self,
        target: &str,
        what: &str,
        done: impl Fn(&Value) -> bool,
    ) -> Value {
        let mut row = Value::Null;
        self.wait_until(&format!("{target} {what}"), |this| {
            std::thread::sleep(std::time::Duration::from_millis(150));
            row = this.row(target);
            !row.is_null() && done(&row)
        });
        row
    }

    #[track_caller]
    pub fn wait_for_saving(&mut self, target: &str, bytes: u64) -> Value {
        self.wait_for_row(target, "reclaimed", |row| row["saved_bytes"].as_u64() >= Some(bytes))
    }

    #[track_caller]
    pub fn wait_for_reason(&mut self, target: &str, phrase: &str) -> Value {
        self.wait_for_row(target, phrase, |row| {
            row["decision"]["reason"].to_string().contains(phrase)
        })
    }

    #[track_caller]
    pub fn metrics_address(&self) -> String {
        self.status()["daemon"]["listen"].as_str().unwrap().into()
    }

    pub fn threads(&self) -> usize {
        fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().count()
    }

    pub fn sockets(&self) -> usize {
        let all = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().flatten();
        let all = all.filter_map(|entry| fs::read_link(entry.path()).ok());
        all.filter(|file| file.to_string_lossy().starts_with("socket:")).count()
    }

    /// But for pidfds of living processes: it holds one for every VM on the host, other tests' too.
    pub fn descriptors(&self) -> usize {
        let all = fs::read_dir(format!("/proc/{}/fdinfo", self.pid())).unwrap().flatten();
        let all = all.filter_map(|entry| fs::read_to_string(entry.path()).ok());
        all.filter(|info| !info.contains("\nPid:") || info.contains("\nPid:\t-1")).count()
    }
}

/// The daemon answers with its last status for 250 ms. After this, the next is a new one.
pub fn let_status_expire() {
    std::thread::sleep(std::time::Duration::from_millis(250));
}

/// The whole response. `request` is a method and a path.
#[track_caller]
pub fn http(address: &str, request: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(format!("{request} HTTP/1.1\r\nHost: {address}\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

pub struct ConfigFile(NamedTempFile);

impl ConfigFile {
    pub fn new(text: impl AsRef<[u8]>) -> Self {
        let file = Self(NamedTempFile::new().unwrap());
        file.write(text);
        file
    }

    pub fn write(&self, text: impl AsRef<[u8]>) {
        fs::write(self.0.path(), text).unwrap();
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}

pub fn in_repository(path: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path).to_str().unwrap().into()
}

/// For `require!`.
pub fn is_installed(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap()).any(|dir| dir.join(program).exists())
}

/// Some other program, killed on drop.
pub struct Killed(pub std::process::Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The CPUs that each of a process's threads may run on.
pub fn masks(pid: u32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let mask = |status: String| {
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:\t")).map(String::from)
    };
    let mut masks: Vec<String> =
        threads.filter_map(|it| mask(fs::read_to_string(it.path().join("status")).ok()?)).collect();
    masks.sort();
    masks.dedup();
    masks
}
