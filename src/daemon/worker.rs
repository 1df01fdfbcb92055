//! A thread for each target, so that one that is slow or stuck delays no other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle, ThreadId};

use super::inbox::{Answer, Inbox, Message};
use crate::linux::journal::Journal;
use crate::linux::maps::Addresses;
use crate::memory::executor::Executor;
use crate::memory::model::{Command, Outcome, Report};
use crate::memory::obstacle::Obstacle;
use crate::targets::Target;
use crate::units::Bytes;

/// [`Executor::run`], but in tests of a worker that fails.
pub type Execute = fn(&mut Executor, Command) -> Result<Report, Obstacle>;

pub struct Worker {
    commands: Sender<(Command, Option<Journal>)>,
    thread: JoinHandle<()>,
}

impl Worker {
    pub fn start(
        target: Target,
        huge_pages: Vec<Addresses>,
        execute: Execute,
        inbox: Inbox,
    ) -> std::io::Result<Self> {
        let (commands, received) = mpsc::channel();
        let work = move || {
            let mut executor = Executor::resume(&target, &huge_pages);
            let mut set_size = Bytes::ZERO;
            for (command, journal) in received {
                executor.journal = journal;
                let ran = catch_unwind(AssertUnwindSafe(|| execute(&mut executor, command)));
                let report = ran.unwrap_or_else(|panic| {
                    if catch_unwind(AssertUnwindSafe(|| executor.detach())).is_err() {
                        executor = Executor::new(&target);
                    }
                    let text = panic.downcast_ref::<String>().map(String::as_str);
                    let text = text.or(panic.downcast_ref::<&str>().copied());
                    Err(Obstacle::WorkerPanicked(
                        text.and_then(|it| it.lines().next()).unwrap_or_default().into(),
                    ))
                });
                let (worker, page_ages) = (thread::current().id(), executor.page_ages());
                // A set that grows splits huge pages.
                let has_set_changed = match report.as_ref().map(|it| &it.outcome) {
                    Ok(Outcome::KeptOut(set)) => {
                        std::mem::replace(&mut set_size, set.size) != set.size
                    }
                    _ => false,
                };
                let may_change = has_set_changed
                    || matches!(
                        command,
                        Command::Close
                            | Command::Look(_)
                            | Command::Split
                            | Command::Collapse
                            | Command::Restore(_)
                    );
                let huge_pages = may_change.then(|| executor.huge_pages());
                inbox.send(Message::Answer(Box::new(Answer {
                    target: target.id(),
                    worker,
                    report,
                    page_ages,
                    huge_pages,
                })));
            }
        };
        Ok(Self { commands, thread: thread::Builder::new().name("target".into()).spawn(work)? })
    }

    pub fn id(&self) -> ThreadId {
        self.thread.thread().id()
    }

    pub fn send(&self, command: Command, journal: Option<Journal>) {
        // A thread that has died gives no answer, and is replaced like one that hangs.
        let _ = self.commands.send((command, journal));
    }

    /// The thread ends once it has finished its command, and put back what its window disturbed.
    pub fn stop(self) -> JoinHandle<()> {
        self.thread
    }
}
