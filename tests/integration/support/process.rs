//! A process that starts threads and children, and keeps them busy, when told to.
//!
//! It is this test binary again, running the one ignored test below.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;

const IS_TEST_PROCESS: &str = "OVERBOOK_TEST_PROCESS";
const ANSWER: &str = "answer ";

/// Killed on drop, and its children end with it.
pub struct TestProcess {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl TestProcess {
    pub fn start() -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["support::process::serve_commands", "--exact", "--ignored", "--nocapture"]);
        command.env(IS_TEST_PROCESS, "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut process = Self { child, answers };
        process.rest();
        process
    }

    pub fn start_in(cgroup: &Path) -> Self {
        let process = Self::start();
        process.move_to(cgroup);
        process
    }

    pub fn move_to(&self, cgroup: &Path) {
        std::fs::write(cgroup.join("cgroup.procs"), self.pid().to_string()).unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn target(&self) -> String {
        format!("pid:{}", self.pid())
    }

    /// The id of a new thread that sleeps.
    pub fn thread(&mut self) -> u32 {
        self.ask("thread")
    }

    /// The id of a new thread that spins until `rest`.
    pub fn busy_thread(&mut self) -> u32 {
        self.ask("busy")
    }

    pub fn rest(&mut self) {
        self.ask("rest");
    }

    /// The pid of a new child process.
    pub fn fork(&mut self) -> u32 {
        self.ask("fork")
    }

    fn ask(&mut self, command: &str) -> u32 {
        writeln!(self.child.stdin.as_mut().unwrap(), "{command}").unwrap();
        let answer = |line: String| line.split_once(ANSWER)?.1.parse().ok();
        self.answers.by_ref().map_while(Result::ok).find_map(answer).unwrap()
    }
}

impl Drop for TestProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "not a test: the body of a TestProcess"]
fn serve_commands() {
    static RESTING: AtomicBool = AtomicBool::new(false);
    if std::env::var_os(IS_TEST_PROCESS).is_none() {
        return;
    }
    let thread = |busy: bool| {
        let (sender, id) = mpsc::channel();
        RESTING.fetch_and(!busy, Ordering::Relaxed);
        std::thread::spawn(move || {
            sender.send(rustix::thread::gettid().as_raw_pid() as u32).unwrap();
            // No spin hint: a hypervisor takes that as leave to run something else.
            while busy && !RESTING.load(Ordering::Relaxed) {
                std::hint::black_box(());
            }
            loop {
                std::thread::park();
            }
        });
        id.recv().unwrap()
    };
    // Each child reads a pipe that closes when this process dies.
    let mut children = Vec::new();
    for command in std::io::stdin().lines().map_while(Result::ok) {
        let answer = match command.as_str() {
            "thread" => thread(false),
            "busy" => thread(true),
            "fork" => {
                children.push(Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
                children[children.len() - 1].id()
            }
            _ => RESTING.swap(true, Ordering::Relaxed).into(),
        };
        writeln!(std::io::stdout(), "{ANSWER}{answer}").unwrap();
    }
}
