//! An engine on a thread of its own, for `top` when no daemon is running.

use std::thread::JoinHandle;

use anyhow::Result;

use super::api::status::Status;
use super::config::Settings;
use super::engine::{Engine, Return};
use super::inbox::{Inbox, Message, Request};

/// It only answers for its status.
pub struct Detached {
    inbox: Inbox,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Detached {
    pub fn start(settings: Settings) -> Result<Self> {
        let mut engine = Engine::new(settings, None)?;
        let inbox = engine.inbox();
        let serve = move || loop {
            match engine.run()? {
                Return::Request(Request::Describe(reply)) => drop(reply.send(engine.status())),
                Return::Request(_) | Return::NoTargets => return Ok(()),
                Return::Round => {}
            }
        };
        Ok(Self {
            inbox,
            thread: Some(std::thread::Builder::new().name("engine".into()).spawn(serve)?),
        })
    }

    /// False once no target can be left.
    pub fn is_running(&mut self) -> Result<bool> {
        let ended = self.thread.take_if(|thread| thread.is_finished());
        ended.and_then(|thread| thread.join().ok()).transpose()?;
        Ok(self.thread.is_some())
    }

    pub fn status(&self) -> Result<Status> {
        self.inbox.ask(Request::Describe)
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        self.inbox.send(Message::Request(Request::Stop));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
