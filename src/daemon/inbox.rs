//! How other threads reach the daemon's loop. They wait for it; it never waits for them.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::server::Answer;
use super::status::Status;
use crate::linux::process::Pid;
use crate::memory::ages::PageAges;

const PATIENCE: Duration = Duration::from_secs(5);
/// However many clients ask, the loop describes itself no more often than this.
const FRESH_FOR: Duration = Duration::from_millis(250);

pub enum Event {
    Stop,
    Reload,
    Describe(Sender<Status>),
    PageAges {
        pid: Pid,
        reply: Sender<Vec<PageAges>>,
    },
    /// A pause of no length resumes. No targets means the whole host.
    Pause {
        targets: Vec<String>,
        length: Duration,
        done: Sender<Result<()>>,
    },
}

#[derive(Clone)]
pub struct Inbox(Sender<Event>);

impl Inbox {
    pub fn new() -> (Self, Receiver<Event>) {
        let (sender, events) = mpsc::channel();
        (Self(sender), events)
    }

    pub fn send(&self, event: Event) {
        let _ = self.0.send(event);
    }

    pub fn ask<T>(&self, event: impl FnOnce(Sender<T>) -> Event) -> Result<T> {
        let (sender, answer) = mpsc::channel();
        self.send(event(sender));
        answer.recv_timeout(PATIENCE).ok().context("the daemon is stopping, or stuck\nSee its log.")
    }
}

/// The status as one server sends it, kept for a moment.
pub struct Rendered {
    pub inbox: Inbox,
    render: fn(Result<Status>) -> Vec<u8>,
    kept: Option<(Instant, Answer)>,
}

impl Rendered {
    pub fn new(inbox: Inbox, render: fn(Result<Status>) -> Vec<u8>) -> Self {
        Self { inbox, render, kept: None }
    }

    pub fn get(&mut self) -> Answer {
        self.kept.take_if(|(since, _)| since.elapsed() >= FRESH_FOR);
        let (_, answer) = self.kept.get_or_insert_with(|| {
            let answer = (self.render)(self.inbox.ask(Event::Describe)).into();
            (Instant::now(), answer)
        });
        Answer::clone(answer)
    }

    pub fn forget(&mut self) {
        self.kept = None;
    }
}
