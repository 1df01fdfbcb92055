//! One target in the daemon's care: its worker, what was last seen of it, and its lines in the log.

use std::mem::discriminant;
use std::thread::JoinHandle;
use std::time::Instant;

use super::worker::{Report, Worker};
use crate::memory::policy::{Action, Decision, Limits, Observation, Reason};
use crate::memory::track::Plan;
use crate::target::{Target, TargetId};
use crate::units::Bytes;

/// What is to be done about a target's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Duty {
    Tend(Plan),
    /// It is paused, or reclaim is off for it. Even measuring would page some of it out.
    Idle,
    Excluded,
}

pub struct Ward {
    pub target: Target,
    pub id: TargetId,
    pub duty: Duty,
    pub limits: Limits,
    pub report: Report,
    /// By workers before the present one.
    pub evicted_earlier: Bytes,
    pub decision: Option<Decision>,
    /// When its duty, or the reason for its decision, last changed.
    pub since: Instant,
    /// In a dry run, the last that would have been taken.
    pub last_action: Option<(Instant, Decision)>,
    /// With the key that the policy knows it by.
    pub worker: Option<(u64, Worker)>,
    /// The last decision that was worth a log line.
    logged: Option<Decision>,
}

impl Ward {
    pub fn new(target: Target, duty: Duty, limits: Limits) -> Self {
        Self {
            id: target.id(),
            target,
            duty,
            limits,
            report: Report::default(),
            evicted_earlier: Bytes::ZERO,
            decision: None,
            since: Instant::now(),
            last_action: None,
            worker: None,
            logged: None,
        }
    }

    pub fn hire(&mut self, key: u64, plan: Plan) {
        match Worker::start(self.target.clone(), plan) {
            Ok(worker) => {
                self.evicted_earlier += std::mem::take(&mut self.report.seen.evicted);
                self.worker = Some((key, worker));
            }
            Err(error) => self.take_report(Report {
                obstacle: Some(format!(
                    "cannot start a thread for it: {error}\nRaise the daemon's TasksMax=."
                )),
                ..self.report.clone()
            }),
        }
    }

    /// Gives the worker's thread, which ends once it has put back what it disturbed.
    pub fn dismiss(&mut self) -> Option<JoinHandle<()>> {
        (self.decision, self.logged, self.since) = (None, None, Instant::now());
        self.worker.take().map(|(_, worker)| worker.dismiss())
    }

    pub fn collect_report(&mut self) {
        if let Some((_, worker)) = &self.worker {
            self.take_report(worker.report());
        }
    }

    fn take_report(&mut self, mut report: Report) {
        // A VM that is exiting fails in all sorts of ways, none of them worth a warning.
        let gone =
            || self.target.has_exited() || self.target.process().is_some_and(|p| p.is_gone());
        if report.obstacle != self.report.obstacle && !gone() {
            match (&report.obstacle, &self.report.obstacle) {
                // Only the figures in it have changed.
                (Some(new), Some(old)) if new.split(':').next() == old.split(':').next() => {}
                (Some(obstacle), _) => tracing::warn!("leaving {} alone: {obstacle}", self.target),
                (None, _) => tracing::info!("{}: watching again", self.target),
            }
            self.since = Instant::now();
        }
        report.tracker = report.tracker.or(self.report.tracker);
        self.report = report;
    }

    /// What the policy is told, if it is being tended.
    pub fn entry(&self) -> Option<(u64, Limits, &Observation)> {
        self.worker.as_ref().map(|(key, _)| (*key, self.limits, &self.report.seen))
    }

    pub fn carry_out(&mut self, decision: Decision, dry_run: bool) {
        if let Some((_, worker)) = &self.worker {
            worker.follow(&decision);
        }
        if !matches!(decision.action, Action::Hold | Action::Measure) {
            self.last_action = Some((Instant::now(), decision.clone()));
        }
        if self.decision.as_ref().is_none_or(|last| last.reason != decision.reason) {
            self.since = Instant::now();
        }
        self.log(&decision, dry_run);
        self.decision = Some(decision);
    }

    /// Logs a change of course, not every round.
    fn log(&mut self, decision: &Decision, dry_run: bool) {
        let routine = matches!(
            (decision.action, &decision.reason),
            (_, Reason::Measuring | Reason::Queued)
                | (Action::Hold | Action::Measure, Reason::Idle(_) | Reason::Short(_))
                | (Action::Collapse, _)
        );
        let course = |decision: &Decision| {
            (decision.action == Action::SplitHuge, discriminant(&decision.reason))
        };
        // In a dry run the memory is still there after it was pretended away.
        let pretended = dry_run
            && matches!(decision.reason, Reason::NothingCold | Reason::Crumb | Reason::Floor)
            && self
                .logged
                .as_ref()
                .is_some_and(|logged| !matches!(logged.action, Action::Hold | Action::Measure));
        if routine || pretended || self.logged.as_ref().map(course) == Some(course(decision)) {
            return;
        }
        self.logged = Some(decision.clone());
        let (target, reason) = (&self.target, &decision.reason);
        let would = if dry_run { "would " } else { "" };
        let Some(reading) = &self.report.seen.reading else {
            return tracing::info!("{target}: hold: {reason}");
        };
        match decision.action {
            Action::Reclaim(order) => {
                let cold = reading
                    .takeable(order.older_than)
                    .min(reading.footprint.resident - order.floor);
                tracing::info!("{target}: {would}reclaim up to {cold}: {reason}");
            }
            Action::SplitHuge => tracing::info!("{target}: {would}split huge pages: {reason}"),
            _ => {
                let (resident, swapped) = (reading.footprint.resident, reading.footprint.swapped);
                let sizes = if dry_run {
                    String::new()
                } else {
                    format!(" at {resident}, with {swapped} in swap")
                };
                tracing::info!("{target}: hold{sizes}: {reason}");
            }
        }
    }
}
