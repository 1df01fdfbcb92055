//! `load kv` against memcaslap on one memcached, and how fast `load numbers` writes.
//!
//!     cargo bench --bench workloads
//!
//! Neither client is taken at its word: requests are the server's count, and CPU time the kernel's.

#![allow(clippy::print_stdout)]

mod support;

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::support::median;

const OVERBOOK: &str = env!("CARGO_BIN_EXE_overbook");
const ROUNDS: usize = 5;
const WINDOW: Duration = Duration::from_millis(1500);
/// memcaslap's smallest window of keys for each connection.
const KEYS_PER_CONNECTION: u32 = 1024;
const OWN_TICKS: usize = 13;
const CHILDREN_TICKS: usize = 15;

struct Case {
    request: &'static str,
    protocol: &'static str,
    threads: u32,
    connections: u32,
}

const CASES: [Case; 5] = [
    Case { request: "get", protocol: "binary", threads: 1, connections: 1 },
    Case { request: "get", protocol: "binary", threads: 4, connections: 1 },
    Case { request: "get", protocol: "binary", threads: 1, connections: 16 },
    Case { request: "get", protocol: "text", threads: 1, connections: 16 },
    Case { request: "set", protocol: "binary", threads: 1, connections: 16 },
];

fn main() -> Result<()> {
    let megabytes = median((0..ROUNDS).map(|_| numbers_speed()).collect::<Result<_>>()?);
    println!("load numbers: {megabytes:.0} MB to a file on tmpfs in a second of CPU time\n");

    println!("{:28}{:>28}{:>28}", "", "requests a second", "client CPU a request, µs");
    println!("{:28}{}", "threads x connections", "   load kv memcaslap   ratio".repeat(2));
    let mut never_behind = true;
    for case in &CASES {
        let server = Server::start()?;
        let config = tempfile::NamedTempFile::new()?;
        let mut rounds = Vec::new();
        for round in 0..ROUNDS {
            let mut clients = [case.load_kv(&server), case.memcaslap(&server, config.path())?];
            let mut figures = [[0.0; 2]; 2];
            for turn in [round % 2, 1 - round % 2] {
                figures[turn] = server.measure(&mut clients[turn], case.request)?;
            }
            rounds.push(figures);
        }
        let Case { request, protocol, threads, connections } = case;
        print!("{:28}", format!("{request}, {protocol}, {threads} x {connections}"));
        let [speed, cpu] = [(0, 0), (1, 2)].map(|(figure, decimals)| {
            let over = |pick: fn(f64, f64) -> f64| {
                median(
                    rounds
                        .iter()
                        .map(|[ours, theirs]| pick(ours[figure], theirs[figure]))
                        .collect(),
                )
            };
            let (ours, theirs, ratio) = (over(|a, _| a), over(|_, b| b), over(|a, b| a / b));
            print!("{ours:10.decimals$}{theirs:10.decimals$}{ratio:8.2}");
            ratio
        });
        println!();
        never_behind &= speed >= 1.0 && cpu <= 1.0;
    }

    ensure!(megabytes >= 300.0, "missed: load numbers at 300 MB/s");
    ensure!(never_behind, "missed: load kv as fast as memcaslap, with no more CPU a request");
    Ok(())
}

fn numbers_speed() -> Result<f64> {
    let file = tempfile::NamedTempFile::new_in("/dev/shm")?;
    let mut command = Command::new(OVERBOOK);
    command.args(["load", "numbers", "--size", "512M", "--output"]).arg(file.path());
    let before = cpu_seconds("self", CHILDREN_TICKS)?;
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(file.as_file().metadata()?.len() as f64
        / 1e6
        / (cpu_seconds("self", CHILDREN_TICKS)? - before))
}

impl Case {
    fn load_kv(&self, server: &Server) -> Command {
        let Self { protocol, threads, connections, .. } = self;
        let phases = match self.request {
            "get" => format!("fill read --keys {}", threads * connections * KEYS_PER_CONNECTION),
            _ => "fill --keys 100000000".into(),
        };
        command(
            OVERBOOK,
            &format!(
                "load kv {phases} --server {} --protocol {protocol} --threads {threads} \
             --connections {connections} --value-size 2000 --duration 1m",
                server.address
            ),
        )
    }

    fn memcaslap(&self, server: &Server, config: &std::path::Path) -> Result<Command> {
        let gets = u8::from(self.request == "get");
        std::fs::write(
            config,
            format!("key\n16 16 1\nvalue\n2000 2000 1\ncmd\n0 {}\n1 {gets}\n", 1 - gets),
        )?;
        let (threads, all) = (self.threads, self.threads * self.connections);
        let mut command = command(
            "memcaslap",
            &format!("-s {} -T {threads} -c {all} -w 1k -t 1m", server.address),
        );
        command.args((self.protocol == "binary").then_some("-B")).arg("-F").arg(config);
        Ok(command)
    }
}

struct Server {
    _process: Running,
    address: SocketAddr,
}

impl Server {
    fn start() -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let arguments = format!("-u root -l 127.0.0.1 -p {} -U 0 -t 1 -m 256", address.port());
        let process = Running::start(&mut command("memcached", &arguments))?;
        let server = Self { _process: process, address };
        wait_until("memcached listens", || TcpStream::connect(address).is_ok())?;
        Ok(server)
    }

    fn count(&self, request: &str) -> Result<f64> {
        let mut socket = TcpStream::connect(self.address)?;
        socket.write_all(b"stats\r\nquit\r\n")?;
        let start = format!("STAT cmd_{request} ");
        let mut lines = BufReader::new(socket).lines().map_while(Result::ok);
        lines
            .find_map(|line| line.strip_prefix(&start)?.parse().ok())
            .context("memcached gave no count")
    }

    /// Requests a second, and the client's microseconds of CPU for each, once it is under way.
    fn measure(&self, client: &mut Command, request: &str) -> Result<[f64; 2]> {
        let idle = self.count(request)?;
        let client = Running::start(client)?;
        wait_until("requests arrive", || {
            self.count(request).is_ok_and(|count| count > idle + 5000.0)
        })?;
        let (requests, cpu, began) = (self.count(request)?, client.cpu_seconds()?, Instant::now());
        sleep(WINDOW);
        let (requests, cpu) = (self.count(request)? - requests, client.cpu_seconds()? - cpu);
        Ok([requests / began.elapsed().as_secs_f64(), cpu * 1e6 / requests])
    }
}

/// Killed on drop.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Result<Self> {
        let started = command.stdout(Stdio::null()).spawn().map(Self);
        let program = command.get_program().display();
        started.with_context(|| {
            format!("cannot run {program}: apt install memcached libmemcached-tools")
        })
    }

    fn cpu_seconds(&self) -> Result<f64> {
        cpu_seconds(&self.0.id().to_string(), OWN_TICKS)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// User and system time, from two neighbouring fields of the process's `stat`.
fn cpu_seconds(process: &str, field: usize) -> Result<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat"))?;
    let ticks =
        stat.split(' ').skip(field).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
    Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
}

fn command(program: &str, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace());
    command
}

fn wait_until(what: &str, done: impl Fn() -> bool) -> Result<()> {
    let began = Instant::now();
    while !done() {
        ensure!(began.elapsed() < Duration::from_secs(30), "gave up waiting until {what}");
        sleep(Duration::from_millis(50));
    }
    Ok(())
}
