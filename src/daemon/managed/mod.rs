//! One target of the daemon: its lifecycle, and the worker that serves it.

mod log;

use std::thread::JoinHandle;
use std::time::Duration;

use super::config::Care;
use super::inbox::{Answer, Inbox};
use super::worker::{Execute, Worker};
use crate::linux::journal::Journal;
use crate::linux::maps::Addresses;
use crate::memory::ages::PageAges;
use crate::memory::obstacle::Obstacle;
use crate::memory::policy::{Action, Decision, Event, Goal, Lifecycle, Settings};
use crate::targets::Target;
use crate::units::Bytes;

/// A thread that is stuck in the kernel cannot be ended, and the next may stick in the same place.
const MAX_HUNG_WORKERS: usize = 2;

pub struct ManagedTarget {
    pub target: Target,
    pub care: Care,
    /// It outlives any worker, and with it what has been learned.
    pub lifecycle: Lifecycle,
    /// A dry run has none.
    pub journal: Option<Journal>,
    pub page_ages: Vec<PageAges>,
    pub huge_pages: Vec<Addresses>,
    /// While it is kept warm: how long ahead of a window that begins.
    pub warm_lead: Option<Duration>,
    /// With the time at which its reason arose.
    pub decision: (Duration, Decision),
    /// In a dry run, the last that would have been taken.
    pub last_action: Option<(Duration, Decision)>,
    logged: Option<Decision>,
    logged_warmed: Bytes,
    worker: Option<Worker>,
    hung: Vec<JoinHandle<()>>,
    execute: Execute,
    inbox: Inbox,
}

impl ManagedTarget {
    /// It is left alone until it is given a goal.
    pub fn new(target: Target, care: Care, execute: Execute, inbox: Inbox) -> Self {
        let lifecycle = Lifecycle::new(Settings::default());
        Self {
            target,
            care,
            decision: (Duration::ZERO, lifecycle.decision(Duration::ZERO)),
            lifecycle,
            journal: None,
            page_ages: Vec::new(),
            huge_pages: Vec::new(),
            warm_lead: None,
            last_action: None,
            logged: None,
            logged_warmed: Bytes::ZERO,
            worker: None,
            hung: Vec::new(),
            execute,
            inbox,
        }
    }

    pub fn set_goal(&mut self, now: Duration, goal: Goal) {
        let (Care { tracker, limits, balloon, wake, overflow, .. }, keep_warm) =
            (&self.care, self.warm_lead.is_some());
        let settings = Settings {
            goal,
            tracker: *tracker,
            limits: *limits,
            balloon: *balloon,
            wake: *wake,
            overflow: *overflow,
            keep_warm,
        };
        self.lifecycle.handle(now, Event::Configured(settings));
        self.advance(now);
    }

    pub fn take_answer(&mut self, now: Duration, answer: Answer) {
        if self.worker.as_ref().is_some_and(|worker| worker.id() == answer.worker) {
            self.page_ages = answer.page_ages;
            self.huge_pages = answer.huge_pages.unwrap_or(std::mem::take(&mut self.huge_pages));
            let wakes = self.lifecycle.wakes().count;
            let last_pulse = self.lifecycle.drops().last.clone();
            self.lifecycle.handle(now, Event::Answered(answer.report));
            self.log_pulse(last_pulse);
            if let Some((_, wake)) =
                self.lifecycle.wakes().last.filter(|_| self.lifecycle.wakes().count > wakes)
            {
                self.log_wake(wake);
            }
            self.advance(now);
        }
    }

    /// Gives its worker the next command, if one is due.
    pub fn advance(&mut self, now: Duration) {
        self.hung.retain(|thread| !thread.is_finished());
        if self.lifecycle.has_hung(now) {
            self.hung.extend(self.worker.take().map(Worker::stop));
            self.lifecycle.handle(now, Event::Answered(Err(Obstacle::WorkerHung)));
        }
        while let Some(command) = self.lifecycle.next(now) {
            let journal = self.journal.clone();
            match self.worker() {
                Ok(worker) => worker.send(command, journal),
                Err(obstacle) => self.lifecycle.handle(now, Event::Answered(Err(obstacle))),
            }
        }
        self.note(now, self.lifecycle.decision(now));
    }

    fn worker(&mut self) -> Result<&Worker, Obstacle> {
        let worker = match self.worker.take() {
            Some(worker) => worker,
            None if self.hung.len() >= MAX_HUNG_WORKERS => return Err(Obstacle::WorkerHung),
            None => Worker::start(
                self.target.clone(),
                self.huge_pages.clone(),
                self.execute,
                self.inbox.clone(),
            )
            .map_err(|error| {
                Obstacle::Failed(format!(
                    "cannot start a thread for it: {error}\nRaise the daemon's TasksMax=."
                ))
            })?,
        };
        Ok(self.worker.insert(worker))
    }

    /// Whether none of its pages is being moved, even by a worker that was given up on.
    pub fn is_at_rest(&self) -> bool {
        self.lifecycle.is_at_rest() && self.hung.is_empty()
    }

    pub fn stop(self) -> Option<JoinHandle<()>> {
        self.worker.map(Worker::stop)
    }

    fn note(&mut self, now: Duration, decision: Decision) {
        if decision.action.is_lasting() {
            self.last_action = Some((now, decision.clone()));
        }
        let warmed = self.lifecycle.wakes().warmed;
        if decision.action != Action::Prefetch && warmed > self.logged_warmed {
            tracing::info!("{}: brought back {}", self.target, warmed - self.logged_warmed);
            self.logged_warmed = warmed;
        }
        if decision != self.decision.1 {
            self.log(now, &decision);
            let is_new = decision.reason != self.decision.1.reason;
            self.decision = (if is_new { now } else { self.decision.0 }, decision);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::Receiver;
    use std::sync::{Arc, Barrier};

    use super::*;
    use crate::daemon::api::describe::Describer;
    use crate::daemon::api::status::{State, TargetStatus};
    use crate::daemon::config::{Config, Settings};
    use crate::daemon::inbox::Message;
    use crate::linux::process::{Pid, Process};
    use crate::memory::policy::Reason;
    use crate::targets::{Kind, Name};

    fn start(execute: Execute) -> (ManagedTarget, Receiver<Message>) {
        let kind = Kind::Process(Arc::new(Process::open(Pid::own()).unwrap()));
        let (target, (inbox, messages)) = (Target::new(Name::new("test"), kind), Inbox::new());
        let care = Settings::new(&Config::default(), Config::default()).care(&target);
        let mut managed = ManagedTarget::new(target, care, execute, inbox);
        managed.set_goal(Duration::ZERO, Goal::Manage);
        (managed, messages)
    }

    /// Its status after the loop has looked at it, and passed on any `answer`.
    fn at(
        seconds: u64,
        managed: &mut ManagedTarget,
        answer: Option<&Receiver<Message>>,
    ) -> TargetStatus {
        let now = Duration::from_secs(seconds);
        managed.advance(now);
        if let Some(Ok(Message::Answer(answer))) = answer.map(Receiver::recv) {
            managed.take_answer(now, *answer);
        }
        let (pauses, limits) = (&Default::default(), &Default::default());
        let describer = Describer {
            overfull: Vec::new(),
            now,
            short: &[],
            deadlock_risk: None,
            packing: None,
            pauses,
            limits,
            dry_run: false,
        };
        describer.describe([&*managed].into_iter()).1.remove(0)
    }

    #[test]
    fn a_worker_that_panics_shows_in_the_status_and_goes_on() {
        static FIRST: std::sync::Once = std::sync::Once::new();
        let (mut managed, messages) = start(|_, _| {
            let mut is_first = false;
            FIRST.call_once(|| is_first = true);
            assert!(!is_first, "on purpose");
            Err(Obstacle::Frozen)
        });
        let status = at(0, &mut managed, Some(&messages));
        assert_eq!(status.state, State::Blocked);
        assert_eq!(status.decision.reason, "its worker panicked: on purpose");
        assert!(at(1, &mut managed, Some(&messages)).decision.reason.contains("frozen"));
    }

    #[test]
    fn a_worker_that_hangs_shows_in_the_status_and_is_replaced() {
        static STUCK: Barrier = Barrier::new(2);
        static FIRST: std::sync::Once = std::sync::Once::new();
        let (mut managed, messages) = start(|_, _| {
            let mut is_first = false;
            FIRST.call_once(|| is_first = true);
            (0..2).filter(|_| is_first).for_each(|_| _ = STUCK.wait());
            Err(if is_first { Obstacle::NoSwap } else { Obstacle::Frozen })
        });
        STUCK.wait();
        assert_eq!(
            at(20, &mut managed, None).decision.reason,
            "its worker has not answered for 20s"
        );
        assert!(at(60, &mut managed, None).decision.reason.contains("stuck in the kernel"));
        assert!(at(61, &mut managed, Some(&messages)).decision.reason.contains("frozen"));

        managed.set_goal(Duration::from_secs(61), Goal::LeaveAlone);
        assert!(!managed.is_at_rest(), "the first may still be moving pages");
        STUCK.wait();
        at(61, &mut managed, Some(&messages));
        assert_eq!(managed.decision.1.reason, Reason::LeftAlone);
    }
}
