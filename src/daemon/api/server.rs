//! Answers one request for each connection, from one thread, in bounded time and memory however
//! its clients behave. The status socket and the metrics port each have one.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketFlags, accept_with, recv, send, shutdown};

/// One more pushes the oldest out, so that clients that stall cannot lock others out.
const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: usize = 64 << 10;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// After each pass, so that a flood cannot take a whole CPU.
const PASS_PAUSE: Duration = Duration::from_millis(2);

/// Shared, so that many clients cost one copy.
pub type Answer = Arc<[u8]>;

/// Stops listening when it is dropped.
pub struct Server(Arc<OwnedFd>);

impl Server {
    /// `answer` is shown what a client has sent so far, and gives `None` until that is a request.
    pub fn start(
        name: &str,
        listener: OwnedFd,
        answer: impl FnMut(&[u8], BorrowedFd) -> Option<Answer> + Send + 'static,
    ) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&listener, true)?;
        let listener = Arc::new(listener);
        let shared = Arc::clone(&listener);
        std::thread::Builder::new().name(name.into()).spawn(move || serve(&shared, answer))?;
        Ok(Self(listener))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = shutdown(&self.0, Shutdown::Both);
    }
}

struct Client {
    socket: OwnedFd,
    deadline: Instant,
    request: Vec<u8>,
    /// With how much of it has been sent.
    answer: Option<(Answer, usize)>,
}

fn serve(listener: &OwnedFd, mut answer: impl FnMut(&[u8], BorrowedFd) -> Option<Answer>) {
    let mut clients = VecDeque::new();
    while wait(listener, &clients) {
        // Few enough that a newcomer gets several passes before a flood pushes it out.
        for _ in 0..MOST_CLIENTS / 8 {
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let Ok(socket) = accept_with(listener, flags) else { break };
            if clients.len() == MOST_CLIENTS {
                clients.pop_front();
            }
            let deadline = Instant::now() + CLIENT_TIMEOUT;
            clients.push_back(Client { socket, deadline, request: Vec::new(), answer: None });
        }
        clients.retain_mut(|client| {
            matches!(client.advance(&mut answer), Ok(true) | Err(Errno::AGAIN | Errno::INTR))
                && Instant::now() < client.deadline
        });
        std::thread::sleep(PASS_PAUSE);
    }
}

/// Returns false once the listener has been shut down.
fn wait(listener: &OwnedFd, clients: &VecDeque<Client>) -> bool {
    let mut watched = vec![PollFd::new(listener, PollFlags::IN)];
    watched.extend(clients.iter().map(|client| {
        let wanted = if client.answer.is_some() { PollFlags::OUT } else { PollFlags::IN };
        PollFd::new(&client.socket, wanted)
    }));
    let left =
        clients.front().map(|first| first.deadline.saturating_duration_since(Instant::now()));
    let _ = poll(&mut watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
    !watched[0].revents().contains(PollFlags::HUP)
}

impl Client {
    /// Returns whether there is more to do.
    fn advance(
        &mut self,
        answer: &mut impl FnMut(&[u8], BorrowedFd) -> Option<Answer>,
    ) -> Result<bool, Errno> {
        if self.answer.is_none() {
            let mut chunk = [0; 8192];
            let (length, _) = recv(&self.socket, &mut chunk, RecvFlags::empty())?;
            if length == 0 || self.request.len() + length > LONGEST_REQUEST {
                return Ok(false);
            }
            self.request.extend(&chunk[..length]);
            self.answer = answer(&self.request, self.socket.as_fd()).map(|answer| (answer, 0));
        }
        let Some((answer, sent)) = &mut self.answer else { return Ok(true) };
        *sent += send(&self.socket, &answer[*sent..], SendFlags::NOSIGNAL)?;
        Ok(*sent < answer.len())
    }
}
