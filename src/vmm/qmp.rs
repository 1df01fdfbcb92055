//! QEMU's monitor protocol. A monitor serves one client, so a connection lasts for one exchange.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::net::sockopt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Balloon, Figures};
use crate::linux::process::Process;
use crate::linux::unix_socket;
use crate::text::printable;
use crate::units::Bytes;

/// For a whole connection. Proxmox gives up on a monitor after 3 s.
const TIMEOUT: Duration = Duration::from_secs(2);
const MOST_READ: u64 = 1 << 20;
/// Long enough for a guest to begin on a size that the last client asked for.
const REACTION: Duration = Duration::from_millis(50);

pub struct Qmp(io::BufReader<io::Take<Timed>>);

struct Timed {
    stream: UnixStream,
    deadline: Instant,
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.checked_duration_since(Instant::now()).filter(|it| !it.is_zero());
        self.stream.set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
        self.stream.read(buffer)
    }
}

impl Qmp {
    pub fn connect(qemu: &Process, socket: &Path) -> Result<Self> {
        let shown = printable(socket.as_os_str().as_encoded_bytes());
        let deadline = Instant::now() + TIMEOUT;
        let is_held = || anyhow!("another client holds its monitor {shown}");
        let stream = open(qemu, socket).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => is_held(),
            _ => anyhow!("cannot connect to {shown}: {error}"),
        })?;
        // Any process can name any socket, and a path can pass to another VM.
        let listener = sockopt::socket_peercred(&stream)?.pid.as_raw_nonzero().get();
        ensure!(listener == qemu.pid().0, "the socket {shown} is another process's");
        let mut qmp = Self(io::BufReader::new(Timed { stream, deadline }.take(MOST_READ)));
        qmp.message().map_err(|_| is_held())?;
        qmp.execute("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    fn message(&mut self) -> Result<Value> {
        let message = Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut self.0));
        message.map_err(|_| anyhow!("its monitor did not answer"))
    }

    fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments}).to_string();
        (&self.0.get_ref().get_ref().stream).write_all(request.as_bytes())?;
        loop {
            // Events come in between.
            let mut message = self.message()?;
            if let Some(answer) = message.get_mut("return") {
                return Ok(answer.take());
            }
            if let Some(error) = message.pointer("/error/desc").and_then(Value::as_str) {
                bail!("QEMU refused {command}: {}", printable(error));
            }
        }
    }

    pub fn find_balloon(&mut self) -> Result<Option<String>> {
        for parent in ["/machine/peripheral", "/machine/peripheral-anon"] {
            let children = self.execute("qom-list", json!({"path": parent}))?;
            let is_balloon = |it: &&Value| {
                it["type"].as_str().is_some_and(|it| it.starts_with("child<virtio-balloon"))
            };
            let found = children.as_array().into_iter().flatten().find(is_balloon);
            if let Some(name) = found.and_then(|it| it["name"].as_str()) {
                return Ok(Some(format!("{parent}/{name}")));
            }
        }
        Ok(None)
    }

    fn size(&mut self) -> Result<Bytes> {
        let answer = self.execute("query-balloon", json!({}))?;
        answer["actual"].as_u64().map(Bytes).context("its balloon has no size")
    }

    pub fn balloon(&mut self, device: &str) -> Result<Balloon> {
        let answer = self.execute("qom-get", json!({"path": device, "property": "guest-stats"}))?;
        let stats = ["free-memory", "available-memory", "swap-out", "major-faults"];
        // A missing figure is -1, signed or not.
        let [free, available, swap_outs, major_faults] = stats.map(|name| {
            answer["stats"][format!("stat-{name}")].as_u64().filter(|it| *it != u64::MAX)
        });
        let figures = Figures::new([
            answer["last-update"].as_u64(),
            free,
            available,
            swap_outs,
            major_faults,
        ]);
        Ok(Balloon { size: self.size()?, figures })
    }

    /// Whether it is running, and whether it is migrating.
    pub fn state(&mut self) -> Result<(bool, bool)> {
        let migration = self.execute("query-migrate", json!({}))?;
        let is_over = |status: &str| ["none", "completed", "failed", "cancelled"].contains(&status);
        let is_running = self.execute("query-status", json!({}))?["running"] == true;
        Ok((is_running, !migration["status"].as_str().is_none_or(is_over)))
    }

    /// Nobody else can ask on this socket between the check and the request.
    pub fn resize(&mut self, from: Option<Bytes>, to: Bytes) -> Result<bool> {
        std::thread::sleep(REACTION);
        if from.is_some() && from != Some(self.size()?) {
            return Ok(false);
        }
        self.execute("balloon", json!({"value": to.0})).map(|_| true)
    }

    pub fn period(&mut self, device: &str) -> Result<u64> {
        let period = self.execute("qom-get", json!({"path": device, "property": PERIOD}))?;
        period.as_u64().context("its balloon has no period")
    }

    pub fn set_period(&mut self, device: &str, seconds: u64) -> Result<()> {
        self.execute("qom-set", json!({"path": device, "property": PERIOD, "value": seconds}))
            .map(drop)
    }
}

const PERIOD: &str = "guest-stats-polling-interval";

/// By way of QEMU's own root and directory, which may differ from ours.
fn open(qemu: &Process, socket: &Path) -> io::Result<UnixStream> {
    let path = match socket.strip_prefix("/") {
        Ok(below) => qemu.path("root").join(below),
        Err(_) => qemu.path("cwd").join(socket),
    };
    // That path can be too long for a socket's address.
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    unix_socket::connect(&format!("/proc/self/fd/{}", file.as_raw_fd()), TIMEOUT)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::linux::process::Pid;

    /// What `balloon` makes of a stand-in that sends `script` and then nothing.
    fn read_from(script: &str, owner: Pid) -> Result<Balloon, String> {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("long".repeat(20));
        let listener = UnixListener::bind(&socket).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut client = listener.accept().unwrap().0;
                let _ = client
                    .write_all(script.as_bytes())
                    .and_then(|()| client.read_to_end(&mut Vec::new()));
            });
            let qmp = Qmp::connect(&Process::open(owner).unwrap(), &socket);
            qmp.and_then(|mut it| it.balloon("b")).map_err(|error| error.to_string())
        })
    }

    #[test]
    fn events_are_passed_over_and_missing_figures_are_none() {
        let answers = |stats| {
            format!(
                r#"{{"QMP":{{}}}} {{"return":{{}}}} {{"event":"STOP"}} {{"return":{stats}}} {{"return":{{"actual":4096}}}}"#
            )
        };
        let read = |stats| read_from(&answers(stats), Pid::own()).unwrap().figures;
        let old_driver = r#"{"last-update":7,"stats":{"stat-free-memory":9,"stat-available-memory":18446744073709551615}}"#;
        assert_eq!(
            read(old_driver),
            Some(Figures { stamp: 7, free: Bytes(9), available: Bytes(9), ..Figures::default() })
        );
        assert_eq!(read(r#"{"last-update":7,"stats":{"stat-free-memory":-1}}"#), None);
        assert_eq!(read("[1]"), None);
    }

    #[test]
    fn a_monitor_that_is_held_or_is_anothers_is_given_up() {
        assert!(read_from("", Pid::own()).unwrap_err().starts_with("another client holds"));
        let parent = Pid(std::os::unix::process::parent_id() as i32);
        assert!(read_from("{}", parent).unwrap_err().ends_with("is another process's"));
    }
}
