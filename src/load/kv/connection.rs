//! One blocking connection to the server.

use std::fmt;
use std::io;
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::wire::{Protocol, Reply};
use crate::linux::signals::Stop;
use crate::units::show_duration;

const CHECK_STOP_EVERY: Duration = Duration::from_millis(200);
const RETRY_EVERY: Duration = Duration::from_millis(20);
const RECEIVE_AT_LEAST: usize = 16 << 10;

#[derive(Clone, Debug)]
pub enum Server {
    Unix(PathBuf),
    /// `HOST:PORT`
    Tcp(String),
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

impl Server {
    fn connect(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Unix(path) => UnixStream::connect(path).map(OwnedFd::from),
            Self::Tcp(address) => {
                let stream = TcpStream::connect(address)?;
                stream.set_nodelay(true)?;
                Ok(stream.into())
            }
        }
    }
}

pub struct Connection {
    socket: OwnedFd,
    received: Vec<u8>,
    /// How much of `received` has been parsed.
    taken: usize,
    timeout: Duration,
    stop: Stop,
}

impl Connection {
    /// Keeps trying for `wait` while nothing listens, for a server that is still starting.
    pub fn open(server: &Server, wait: Duration, timeout: Duration, stop: &Stop) -> Result<Self> {
        let began = Instant::now();
        let socket = loop {
            let error = match server.connect() {
                Ok(socket) => break socket,
                Err(error) => error,
            };
            if began.elapsed() >= wait || ![NotFound, ConnectionRefused].contains(&error.kind()) {
                bail!(
                    "cannot connect to {server}: {error}\n\
                     Check that memcached listens there. --wait gives it time to start."
                );
            }
            stop.sleep(RETRY_EVERY)?;
        };
        for direction in [Timeout::Send, Timeout::Recv] {
            set_socket_timeout(&socket, direction, Some(CHECK_STOP_EVERY))?;
        }
        Ok(Self { socket, received: Vec::new(), taken: 0, timeout, stop: stop.clone() })
    }

    pub fn send(&mut self, mut requests: &[u8], since: Instant) -> Result<()> {
        while !requests.is_empty() {
            match send(&self.socket, requests, SendFlags::NOSIGNAL) {
                Ok(sent) => requests = &requests[sent..],
                Err(error) => self.may_retry(error, since)?,
            }
        }
        Ok(())
    }

    /// Waits for the next reply, to a request made at `since`.
    pub fn receive<T>(
        &mut self,
        protocol: Protocol,
        since: Instant,
        judge: impl FnOnce(Reply) -> T,
    ) -> Result<T> {
        loop {
            if let Some((reply, len)) = protocol.parse(&self.received[self.taken..])? {
                self.taken += len;
                return Ok(judge(reply));
            }
            self.received.drain(..std::mem::take(&mut self.taken));
            self.received.reserve(RECEIVE_AT_LEAST);
            match recv(&self.socket, spare_capacity(&mut self.received), RecvFlags::empty()) {
                Ok((0, _)) => return Err(hung_up()),
                Ok(_) => {}
                Err(error) => self.may_retry(error, since)?,
            }
        }
    }

    fn may_retry(&self, error: Errno, since: Instant) -> Result<()> {
        match error {
            Errno::AGAIN | Errno::INTR => self.stop.check()?,
            Errno::PIPE | Errno::CONNRESET => return Err(hung_up()),
            _ => bail!(error),
        }
        ensure!(
            since.elapsed() < self.timeout,
            "it did not answer in {}\nCheck its --protocol, or raise --timeout if it is swapping.",
            show_duration(self.timeout)
        );
        Ok(())
    }
}

fn hung_up() -> anyhow::Error {
    anyhow!("it closed the connection\nCheck that it still runs, and speaks this --protocol.")
}
