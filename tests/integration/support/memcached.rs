//! A real memcached on a Unix socket of its own.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use tempfile::TempDir;

use super::guest::command_in;
use super::{program, wait_until};

/// For `require!`.
pub fn has_memcached() -> bool {
    Command::new("memcached").arg("-V").output().is_ok()
}

/// Killed on drop.
pub struct Memcached {
    child: Child,
    dir: TempDir,
}

impl Memcached {
    pub fn start(args: &[&str]) -> Self {
        Self::start_in(&[] as &[&Path], args)
    }

    pub fn start_in(cgroups: &[impl AsRef<Path>], args: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        let mut command = command_in(cgroups, "memcached");
        command.args(["-u", "root", "-t", "2", "-s"]).arg(dir.path().join("socket")).args(args);
        let server = Self { child: command.spawn().unwrap(), dir };
        wait_until("memcached listens", Duration::from_secs(60), || server.connect().is_ok());
        server
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// `overbook load kv` against this server. `args` are split at spaces.
    pub fn kv(&self, args: &str) -> Command {
        let mut command = program::command(["load", "kv", "--json", "--socket"]);
        command.arg(self.dir.path().join("socket")).args(args.split_whitespace());
        command
    }

    /// Sends a request in the text protocol, and returns the reply up to its last line.
    pub fn ask(&self, request: &str) -> String {
        let mut socket = self.connect().unwrap();
        write!(socket, "{request}\r\n").unwrap();
        let (mut socket, mut reply) = (BufReader::new(socket), String::new());
        while !["END\r\n", "STORED\r\n"].iter().any(|last| reply.ends_with(last)) {
            assert_ne!(socket.read_line(&mut reply).unwrap(), 0, "{reply}");
        }
        reply
    }

    /// One of the server's own counters.
    pub fn stat(&self, name: &str) -> u64 {
        let (stats, start) = (self.ask("stats"), format!("STAT {name} "));
        stats.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }

    fn connect(&self) -> std::io::Result<UnixStream> {
        UnixStream::connect(self.dir.path().join("socket"))
    }
}

impl Drop for Memcached {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
