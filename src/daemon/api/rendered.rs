//! The status as one server sends it, kept for a moment.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::server::Answer;
use super::status::Status;
use crate::daemon::inbox::{Inbox, Request};

/// However many clients ask, the loop describes itself no more often than this.
const LIFETIME: Duration = Duration::from_millis(250);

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
        self.kept.take_if(|(since, _)| since.elapsed() >= LIFETIME);
        let (_, answer) = self.kept.get_or_insert_with(|| {
            let answer = (self.render)(self.inbox.ask(Request::Describe)).into();
            (Instant::now(), answer)
        });
        Answer::clone(answer)
    }

    pub fn forget(&mut self) {
        self.kept = None;
    }
}
