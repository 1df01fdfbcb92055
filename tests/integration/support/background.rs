//! An `overbook` that runs while the test goes on, with a state directory of its own.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::WAIT_TIMEOUT;
use super::program::{Finished, command};

/// Stopped on drop.
pub struct Background {
    child: Child,
    state: TempDir,
    command: Command,
}

impl Background {
    pub fn start<'a>(args: impl IntoIterator<Item = &'a str>) -> Self {
        Self::start_with(args, |command| command)
    }

    pub fn start_with<'a>(
        args: impl IntoIterator<Item = &'a str>,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Self {
        let state = TempDir::new().unwrap();
        let file = |name| File::create(state.path().join(name)).unwrap();
        let mut command = command(args);
        adjust(&mut command)
            .env("OVERBOOK_STATE_DIR", state.path())
            .stdout(file("out"))
            .stderr(file("log"));
        Self { child: command.spawn().unwrap(), state, command }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn state_dir(&self) -> &Path {
        self.state.path()
    }

    /// The same command again, after it has ended.
    pub fn restart(&mut self) {
        self.child = self.command.spawn().unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.state_dir().join("log")).unwrap()
    }

    /// Fails if it exits first.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut done: impl FnMut(&Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            let alive = self.child.try_wait().unwrap().is_none();
            assert!(alive && start.elapsed() < WAIT_TIMEOUT, "never saw {what}:\n{}", self.log());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, phrase: &str) {
        self.wait_until(phrase, |this| this.log().contains(phrase));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// SIGSTOP. Its other threads run on until the one that gets the signal has had a CPU.
    #[track_caller]
    pub fn suspend(&mut self) {
        self.signal(Signal::STOP);
        self.wait_until("every thread stopped", |this| {
            let threads = fs::read_dir(format!("/proc/{}/task", this.pid())).unwrap().flatten();
            let mut all =
                threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
            all.all(|status| status.contains("State:\tT"))
        });
    }

    pub fn finish(&mut self) -> Finished {
        let status = self.child.wait().unwrap().code();
        let stdout = fs::read_to_string(self.state_dir().join("out")).unwrap();
        Finished { status, stdout, stderr: self.log() }
    }

    /// SIGTERM, after which nothing may be left to undo.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        self.finish().succeeds();
        let trouble = |line: &str| line.starts_with("warning: cannot") && !line.contains("find");
        assert!(!self.log().lines().any(trouble), "{}", self.log());
        assert_eq!(self.journals(), 0, "{}", self.log());
    }

    pub fn journals(&self) -> usize {
        fs::read_dir(self.state_dir().join("journal")).map_or(0, Iterator::count)
    }

    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.child.wait().unwrap();
    }

    #[track_caller]
    pub fn undo(&self) -> Finished {
        Finished::of(command(["undo", "--state-dir"]).arg(self.state_dir())).succeeds()
    }

    pub fn children(&self) -> Vec<u32> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let lists =
            threads.filter_map(|task| fs::read_to_string(task.path().join("children")).ok());
        lists.collect::<String>().split_whitespace().map(|pid| pid.parse().unwrap()).collect()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            self.signal(Signal::TERM);
            let _ = self.child.wait();
        }
    }
}
