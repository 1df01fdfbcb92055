//! The status socket, both ends. A client sends one line of JSON, and reads one document.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::inbox::{Event, Inbox, Rendered};
use super::server::{Answer, Server};
use super::status::Status;
use crate::linux::group::Group;
use crate::linux::maps::Addresses;
use crate::linux::process::Pid;
use crate::memory::ages;

const NAME: &str = "status.sock";
const VERSION: u32 = 1;
const PATIENCE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(366 * 24 * 3600);

#[derive(Serialize, Deserialize)]
struct Envelope {
    version: u32,
    request: Request,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Status,
    Pause { targets: Vec<String>, seconds: f64 },
    RecentlyUsed { pid: Pid },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply<T> {
    Ok(T),
    Error(String),
}

/// A socket's path is limited to 107 bytes, so it is reached through its directory's descriptor.
fn by_short_path<T>(state_dir: &Path, act: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let dir = File::options().read(true).custom_flags(libc::O_PATH).open(state_dir)?;
    act(&format!("/proc/self/fd/{}/{NAME}", dir.as_raw_fd()))
}

/// Removed when it is dropped.
pub struct StatusSocket {
    path: PathBuf,
    _server: Server,
}

impl StatusSocket {
    /// Call it with the daemon's lock held: a socket that is already there is then a dead one's.
    pub fn open(state_dir: &Path, inbox: Inbox) -> Result<Self> {
        let path = state_dir.join(NAME);
        let _ = fs::remove_file(&path);
        let listen = |short: &str| {
            let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
            let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
            rustix::net::bind(&socket, &SocketAddrUnix::new(short)?)?;
            // Before listening, so that nobody gets in meanwhile.
            fs::set_permissions(short, Permissions::from_mode(0o600))?;
            rustix::net::listen(&socket, 128)?;
            let mut status = Rendered::new(inbox, render);
            Server::start("status", socket, move |sent, client| answer(sent, client, &mut status))
        };
        let server = by_short_path(state_dir, listen).map_err(|error| {
            anyhow!(
                "cannot make the status socket {}: {error}\n\
                 Free some space there, or choose another --state-dir.",
                path.display()
            )
        })?;
        Ok(Self { path, _server: server })
    }

    pub fn admit(&self, group: Option<&Group>) -> Result<()> {
        let mode = |mode| fs::set_permissions(&self.path, Permissions::from_mode(mode));
        let opened =
            |group: &Group| chown(&self.path, None, Some(group.id)).and_then(|()| mode(0o660));
        group
            .map_or_else(|| mode(0o600), opened)
            .with_context(|| format!("cannot set who may open {}", self.path.display()))
    }
}

impl Drop for StatusSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn render<T: Serialize>(outcome: Result<T>) -> Vec<u8> {
    let reply = outcome.map_or_else(|error| Reply::Error(format!("{error:#}")), Reply::Ok);
    serde_json::to_vec(&reply).unwrap_or_default()
}

fn answer(sent: &[u8], client: BorrowedFd, status: &mut Rendered) -> Option<Answer> {
    let line = &sent[..sent.iter().position(|byte| *byte == b'\n')?];
    let outcome = match serde_json::from_slice(line) {
        Ok(Envelope { version: VERSION, request: Request::Status }) => return Some(status.get()),
        Ok(Envelope { version: VERSION, request: Request::Pause { targets, seconds } }) => {
            pause(client, targets, seconds, &status.inbox).inspect(|()| status.forget())
        }
        Ok(Envelope { version: VERSION, request: Request::RecentlyUsed { pid } }) => {
            return Some(render(recently_used(client, pid, &status.inbox)).into());
        }
        _ => Err(anyhow!("the daemon does not know that request\nRestart it after an upgrade.")),
    };
    Some(render(outcome).into())
}

fn pause(client: BorrowedFd, targets: Vec<String>, seconds: f64, inbox: &Inbox) -> Result<()> {
    ensure!(
        sockopt::socket_peercred(client)?.uid.is_root(),
        "only root may pause or resume\nRun it with sudo."
    );
    let length = Duration::try_from_secs_f64(seconds)?.min(LONGEST_PAUSE);
    inbox.ask(|done| Event::Pause { targets, length, done })?
}

/// The table is read here, on the socket's thread, while its tracker goes on.
fn recently_used(client: BorrowedFd, pid: Pid, inbox: &Inbox) -> Result<Vec<Addresses>> {
    /// Keeps the answer to a few MiB.
    const MOST_RUNS: usize = 1 << 16;
    ensure!(sockopt::socket_peercred(client)?.uid.is_root(), "only root may ask for page ages");
    let regions = inbox.ask(|reply| Event::PageAges { pid, reply })?;
    Ok(ages::recently_used(&regions).take(MOST_RUNS).collect())
}

#[derive(Debug, thiserror::Error)]
#[error(
    "no overbook daemon is running with the state directory {}\n\
     Start one with `systemctl start overbook` or `overbook run`, or pass its --state-dir.",
    .0.display()
)]
pub struct NoDaemon(PathBuf);

/// The client's end.
pub struct Remote<'a> {
    pub state_dir: &'a Path,
}

impl Remote<'_> {
    pub fn status(&self) -> Result<Status> {
        self.call(Request::Status)
    }

    /// `targets` as the status spells them; none means the whole host. No length resumes.
    pub fn pause(&self, targets: &[String], length: Duration) -> Result<()> {
        self.call(Request::Pause { targets: targets.to_vec(), seconds: length.as_secs_f64() })
    }

    /// The process's pages in swap, the most recently used first, as far as their ages are known.
    pub fn recently_used(&self, pid: Pid) -> Result<Vec<Addresses>> {
        self.call(Request::RecentlyUsed { pid })
    }

    fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let path = self.state_dir.join(NAME);
        let line = serde_json::to_string(&Envelope { version: VERSION, request })? + "\n";
        let exchange = |short: &str| {
            let (mut stream, mut reply) = (UnixStream::connect(short)?, Vec::new());
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(line.as_bytes())?;
            stream.read_to_end(&mut reply).map(|_| reply)
        };
        let reply =
            by_short_path(self.state_dir, exchange).map_err(|error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                    NoDaemon(self.state_dir.into()).into()
                }
                ErrorKind::PermissionDenied => anyhow!(
                    "cannot open {}: permission denied\n\
                 Run it with sudo, or join the group that status-group names in the config.",
                    path.display()
                ),
                _ => anyhow!(
                    "the daemon did not answer on {}: {error}\nSee its log.",
                    path.display()
                ),
            })?;
        match serde_json::from_slice(&reply) {
            Ok(Reply::Ok(value)) => Ok(value),
            Ok(Reply::Error(message)) => bail!(message),
            Err(error) => bail!(
                "cannot read the daemon's answer: {error}\nTry again. After an upgrade, restart it."
            ),
        }
    }
}
