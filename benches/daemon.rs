//! What the daemon itself costs. It needs root, /dev/kvm and swap.
//!
//!     cargo bench --bench daemon                  64 and then 640 guests, 6 minutes each
//!     cargo bench --bench daemon -- 64 200        other numbers of guests
//!     cargo bench --bench daemon -- soak          20 minutes of guests coming and going
//!
//! Every figure is the kernel's account of the daemon's process, its own page-outs included.

#![allow(clippy::print_stdout, clippy::print_stderr, clippy::unwrap_used)]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/integration/support/cgroup.rs"]
mod cgroup;

use std::collections::VecDeque;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use self::cgroup::{TestCgroup, unique};

const OVERBOOK: &str = env!("CARGO_BIN_EXE_overbook");
const MINUTE: Duration = Duration::from_secs(60);
/// Three windows at the default cold-after, in which all that is cold is reclaimed.
const COST_MINUTES: u32 = 6;
const SOAK_MINUTES: u32 = 20;
const SOAK_GUESTS: usize = 12;
const MIB: f64 = (1 << 20) as f64;

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if words == ["soak"] {
        return soak();
    }
    let counts = words.iter().map(|word| word.parse()).collect::<Result<Vec<usize>, _>>()?;
    let counts = if counts.is_empty() { vec![64, 640] } else { counts };
    let costs = counts.iter().map(|count| cost(*count)).collect::<Result<Vec<_>>>()?;
    for (count, cpu) in counts.iter().zip(&costs).skip(1) {
        println!("{count} guests cost {:.1} times the CPU of {}", cpu / costs[0], counts[0]);
    }
    Ok(())
}

/// Gives the share of one core, in percent, at the default settings.
fn cost(count: usize) -> Result<f64> {
    let host = TestCgroup::new();
    let _guests = (0..count).map(|_| Guest::start(&host)).collect::<Result<Vec<_>>>()?;
    let daemon = Daemon::start(&host, &[])?;
    let (began, mut before) = (Instant::now(), 0.0);
    let mut by_minute = Vec::new();
    for minute in 1..=COST_MINUTES {
        sleep((MINUTE * minute).saturating_sub(began.elapsed()));
        let used = daemon.cpu_seconds()?;
        by_minute.push(format!("{:.2}", (used - before) / 60.0 * 100.0));
        before = used;
    }
    let percent = before / began.elapsed().as_secs_f64() * 100.0;
    let peak = daemon.mib("VmHWM")?;
    let status = daemon.status()?;
    let served = status["targets"].as_array().context("no targets")?.iter();
    let served = served.filter(|target| target["reclaimed_bytes"].as_u64() > Some(0)).count();
    println!(
        "{count} guests, {served} reclaimed, {:.0} MiB saved: {percent:.2}% of a core \
         (by minute: {}), {peak:.1} MiB at the peak",
        status["host"]["saved_bytes"].as_f64().unwrap_or(0.0) / MIB,
        by_minute.join(" ")
    );
    Ok(percent)
}

/// Each second the oldest guest is killed, a new one starts, and both sockets are read.
fn soak() -> Result<()> {
    let host = TestCgroup::new();
    let mut guests =
        (0..SOAK_GUESTS).map(|_| Guest::start(&host)).collect::<Result<VecDeque<_>>>()?;
    let daemon = Daemon::start(&host, &["--cold-after", "2s", "--pack", "--listen", "0"])?;
    let (began, mut started) = (Instant::now(), 0);
    println!("minute  guests so far  heap and stacks, MiB  descriptors  threads");
    for minute in 1..=SOAK_MINUTES {
        let mut least = [f64::MAX; 3];
        while began.elapsed() < MINUTE * minute {
            sleep(Duration::from_secs(1));
            // The least of the minute, since a leak raises the floor and a busy moment does not.
            let descriptors = fs::read_dir(daemon.proc("fd"))?.count() as f64;
            let memory = daemon.mib("RssAnon")? + daemon.mib("VmSwap")?;
            let now = [memory, descriptors, daemon.field("Threads")?];
            least = [0, 1, 2].map(|index| least[index].min(now[index]));
            scrape(daemon.status()?["daemon"]["listen"].as_str().context("no address")?)?;
            guests.pop_front();
            guests.push_back(Guest::start(&host)?);
            started += 1;
        }
        let [memory, descriptors, threads] = least;
        println!("{minute:6}{started:15}{memory:22.2}{descriptors:13}{threads:9}");
    }
    Ok(())
}

fn scrape(address: &str) -> Result<()> {
    let (mut stream, mut page) = (TcpStream::connect(address)?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n")?;
    stream.read_to_string(&mut page)?;
    ensure!(page.contains("overbook_targets "), "the metrics are missing: {page}");
    Ok(())
}

/// An idle microVM of 16 MiB with a quarter of it filled, in a cgroup of its own.
struct Guest {
    child: Child,
    _cgroup: TestCgroup,
}

impl Guest {
    fn start(host: &TestCgroup) -> Result<Self> {
        let cgroup = host.child(&unique("guest"));
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#]).arg(cgroup.dir());
        command.args([OVERBOOK, "load", "microvm", "--json", "--name", &unique("bench")]);
        command.args(["--memory", "16M", "--fill", "25%", "--duty", "0%"]);
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let (mut guest, mut ready) = (Self { child, _cgroup: cgroup }, String::new());
        BufReader::new(guest.child.stdout.as_mut().context("no pipe")?).read_line(&mut ready)?;
        ensure!(ready.contains("ready"), "a guest did not start");
        Ok(guest)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

struct Daemon {
    child: Child,
    state: TempDir,
}

impl Daemon {
    fn start(host: &TestCgroup, flags: &[&str]) -> Result<Self> {
        let state = TempDir::new()?;
        let mut command = Command::new(OVERBOOK);
        command.args(["run", &host.target()]).args(flags).arg("--state-dir").arg(state.path());
        Ok(Self {
            child: command.stderr(fs::File::create(state.path().join("log"))?).spawn()?,
            state,
        })
    }

    fn status(&self) -> Result<Value> {
        let mut command = Command::new(OVERBOOK);
        let output =
            command.args(["status", "--json", "--state-dir"]).arg(self.state.path()).output()?;
        serde_json::from_slice(&output.stdout).with_context(|| {
            let log = fs::read_to_string(self.state.path().join("log")).unwrap_or_default();
            let last: Vec<&str> = log.lines().rev().take(5).collect();
            format!(
                "{}its log ends, last first: {last:#?}",
                String::from_utf8_lossy(&output.stderr)
            )
        })
    }

    fn proc(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.child.id())
    }

    fn field(&self, key: &str) -> Result<f64> {
        let status = fs::read_to_string(self.proc("status"))?;
        let line = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        Ok(line
            .and_then(|line| line.split_whitespace().next())
            .context("it has exited")?
            .parse()?)
    }

    fn mib(&self, key: &str) -> Result<f64> {
        Ok(self.field(key)? / 1024.0)
    }

    /// In user space and in the kernel, by threads that have ended too.
    fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(self.proc("stat"))?;
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / rustix::param::clock_ticks_per_second() as f64)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        let _ = self.child.wait();
    }
}
