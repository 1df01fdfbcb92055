//! Real Linux with a balloon, under an emulated QEMU, in a cgroup of its own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::cgroup::{TestCgroup, unique};
use super::daemon::Killed;
use super::guest::command_in;
use super::program::{OVERBOOK, overbook};
use super::{WAIT_TIMEOUT, wait_until};

/// Runs each script that appears in the directory `$0`, which the host shares.
const SERVER: &str =
    "cd $0; use() { yes $(seq -s- 300) | head -c $1M >/dev/shm/used; rm /dev/shm/used; }
    while :; do
        until [ -e script ]; do sleep 0.3; done
        . ./script >partial 2>&1; rm script; mv partial output
    done";

/// Fields drop in order: the guest before its cgroup.
pub struct LinuxGuest {
    _lab: Killed,
    pub cgroup: TestCgroup,
    pub pid: u32,
    pub dir: TempDir,
    socket: PathBuf,
}

impl LinuxGuest {
    /// `socket` is the QMP socket's place in a directory of its own, and `flags` are the lab's.
    pub fn start(socket: &str, flags: &str) -> Self {
        let (cgroup, dir) = (TestCgroup::new(), tempfile::tempdir().unwrap());
        let (socket, shared) = (dir.path().join(socket), dir.path().join("shared"));
        fs::create_dir_all(socket.parent().unwrap()).and(fs::create_dir(&shared)).unwrap();
        let mut lab = command_in(&[cgroup.dir()], OVERBOOK);
        lab.args("lab --accel tcg --kernel 6.1 --cpus 1 --timeout 15m".split(' '))
            .args(flags.split(' '));
        lab.args(["--name", &unique("linux"), "--balloon"])
            .arg(&socket)
            .arg("--writable")
            .arg(&shared);
        lab.args(["--", "sh", "-c", SERVER]).arg(&shared);
        let mut guest = Self { _lab: Killed(lab.spawn().unwrap()), cgroup, pid: 0, dir, socket };
        guest.run("true");
        let listed = overbook(["vms", "--json", &guest.cgroup.target()]).succeeds().json();
        guest.pid = listed["targets"][0]["pid"].as_u64().unwrap() as u32;
        guest
    }

    /// Gives its output. `use N` in it fills N MiB, and frees them.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let file = |name| self.dir.path().join("shared").join(name);
        fs::write(file("draft"), script).and(fs::rename(file("draft"), file("script"))).unwrap();
        wait_until("the guest has answered", 3 * WAIT_TIMEOUT, || file("output").exists());
        let output = fs::read_to_string(file("output")).unwrap();
        fs::remove_file(file("output")).unwrap();
        output
    }

    /// As a manager would: one command on a connection of its own.
    #[track_caller]
    pub fn qmp(&self, command: &str, arguments: Value) -> Value {
        let mut stream = UnixStream::connect(&self.socket).unwrap();
        let requests = [
            json!({"execute": "qmp_capabilities"}),
            json!({"execute": command, "arguments": arguments}),
        ];
        requests.iter().for_each(|request| writeln!(stream, "{request}").unwrap());
        let lines =
            BufReader::new(stream).lines().map(|it| serde_json::from_str(&it.unwrap()).unwrap());
        let mut answers = lines.filter(|it: &Value| it.get("return").or(it.get("error")).is_some());
        answers.nth(1).unwrap().get("return").unwrap().clone()
    }

    pub fn hold_monitor(&self) -> UnixStream {
        UnixStream::connect(&self.socket).unwrap()
    }

    /// Its RAM, less what is in the balloon.
    pub fn size(&self) -> u64 {
        self.qmp("query-balloon", json!({}))["actual"].as_u64().unwrap()
    }

    /// The seconds between updates of its figures.
    pub fn period(&self) -> Value {
        let path = "/machine/peripheral/balloon0";
        self.qmp("qom-get", json!({"path": path, "property": "guest-stats-polling-interval"}))
    }
}
