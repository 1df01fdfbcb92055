//! A thread for each target, so that one that is slow or stuck delays no other.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::linux::signals::Stop;
use crate::memory::ages::PageAges;
use crate::memory::policy::{Action, Decision, Observation, Order, Phase, Reason};
use crate::memory::pools::Pool;
use crate::memory::reading::Reading;
use crate::memory::reclaim::Ended;
use crate::memory::steward::Steward;
use crate::memory::track::{Plan, TrackerKind};
use crate::target::Target;
use crate::units::Bytes;

/// How often the counters are read while nothing else is done; or twice a window, so that a
/// back-off does not run out while the refaults go on.
const GLANCE_EVERY: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(16);

/// What a worker has to tell.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub seen: Observation,
    pub tracker: Option<TrackerKind>,
    /// From the last whole window, for display while the next one is open.
    pub settled: Option<Reading>,
    /// Empty unless the tracker knows each page's age.
    pub page_ages: Vec<PageAges>,
    /// Why nothing can be done with the target for now, and the fix.
    pub obstacle: Option<String>,
}

#[derive(Default)]
struct Desk {
    report: Report,
    /// An action has been sent, and its result is not yet in the report.
    pending: bool,
    /// The policy will reclaim nothing on the strength of this window.
    over_budget: bool,
}

#[derive(Clone, Default)]
struct SharedDesk(Arc<Mutex<Desk>>);

impl SharedDesk {
    fn lock(&self) -> MutexGuard<'_, Desk> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Worker {
    actions: Sender<Action>,
    desk: SharedDesk,
    stop: Stop,
    thread: JoinHandle<()>,
}

impl Worker {
    /// With a plan that does not evict, actions other than measuring are only pretended.
    pub fn start(target: Target, plan: Plan) -> std::io::Result<Self> {
        let (actions, inbox) = mpsc::channel();
        let (desk, stop) = (SharedDesk::default(), Stop::default());
        desk.lock().pending = true;
        let job = Job { target, plan, inbox, desk: desk.clone(), stop: stop.clone() };
        let thread = thread::Builder::new().name("target".into()).spawn(move || job.run())?;
        Ok(Self { actions, desk, stop, thread })
    }

    pub fn report(&self) -> Report {
        let desk = self.desk.lock();
        let mut report = desk.report.clone();
        report.seen.busy |= desk.pending;
        report
    }

    pub fn follow(&self, decision: &Decision) {
        let mut desk = self.desk.lock();
        desk.over_budget = matches!(decision.reason, Reason::Refaults | Reason::Pressure);
        if decision.action != Action::Hold {
            desk.pending = true;
            let _ = self.actions.send(decision.action);
        }
    }

    /// The thread ends once it has put back what its tracker disturbed.
    pub fn dismiss(self) -> JoinHandle<()> {
        self.stop.request();
        self.thread
    }
}

struct Job {
    target: Target,
    plan: Plan,
    inbox: Receiver<Action>,
    desk: SharedDesk,
    stop: Stop,
}

impl Job {
    fn run(self) {
        let mut retry = FIRST_RETRY;
        loop {
            let began = Instant::now();
            let Err(error) = self.serve() else { return };
            if self.stop.requested() {
                return;
            }
            let mut desk = self.desk.lock();
            let Report { seen, obstacle, .. } = &mut desk.report;
            *seen = Observation { evicted: seen.evicted, ..Observation::default() };
            (*obstacle, desk.pending) = (Some(format!("{error:#}")), true);
            drop(desk);

            retry = if began.elapsed() > LONGEST_RETRY { FIRST_RETRY } else { retry };
            let again = Instant::now() + retry;
            retry = (retry * 2).min(LONGEST_RETRY);
            while Instant::now() < again {
                if self.next_action(again) == Err(RecvTimeoutError::Disconnected) {
                    return;
                }
            }
        }
    }

    fn next_action(&self, until: Instant) -> Result<Action, RecvTimeoutError> {
        self.inbox.recv_timeout(until.saturating_duration_since(Instant::now()))
    }

    /// Returns `Ok` when dismissed.
    fn serve(&self) -> Result<()> {
        let evicted = self.desk.lock().report.seen.evicted;
        let mut shift = Shift {
            steward: Steward::new(&self.target, self.plan, &self.stop)?,
            seen: Observation { evicted, ..Observation::default() },
            not_before: None,
            pretended: Pretended::default(),
        };
        shift.steward.wait_out_growth()?;
        let glance = GLANCE_EVERY.min(self.plan.window / 2);
        let mut action = Some(Action::Measure);
        while !self.stop.requested() {
            if action.is_none() && self.desk.lock().over_budget {
                shift.steward.expect_no_eviction();
            }
            match action {
                Some(action) => self.act(&mut shift, action)?,
                None if shift.look_is_due() && shift.steward.has_outgrown_window()? => {
                    shift.steward.wait_out_growth()?;
                    self.act(&mut shift, Action::Measure)?;
                }
                None => shift.glance()?,
            }
            self.publish(&mut shift, action.is_some());
            let wakes = [shift.steward.next_look(), shift.not_before];
            let wake = wakes.into_iter().flatten().fold(Instant::now() + glance, Instant::min);
            action = match self.next_action(wake) {
                Err(RecvTimeoutError::Disconnected) => break,
                received => received.ok(),
            };
        }
        Ok(())
    }

    fn act(&self, shift: &mut Shift, action: Action) -> Result<()> {
        match action {
            Action::Hold => {}
            Action::Measure => {
                shift.steward.begin()?;
                shift.seen.pools = Pool::of(&self.target)?;
                shift.seen.protected = shift.steward.protected();
                (shift.seen.phase, shift.seen.exhausted) = (Phase::Measuring, false);
                (shift.not_before, shift.pretended) = (None, Pretended::default());
            }
            Action::Reclaim(order) if self.plan.evicts => shift.reclaim(order)?,
            Action::Reclaim(order) => shift.pretended.taken += order.bytes,
            Action::SplitHuge if self.plan.evicts => {
                shift.steward.split_huge()?;
                self.act(shift, Action::Measure)?;
            }
            Action::SplitHuge => shift.pretended.split = true,
            Action::Collapse => shift.steward.collapse_hot(),
        }
        Ok(())
    }

    fn publish(&self, shift: &mut Shift, acted: bool) {
        let (steward, seen) = (&shift.steward, &mut shift.seen);
        let reading = steward.reading();
        seen.reading = reading.as_ref().map(|reading| match shift.pretended {
            Pretended { split: true, .. } => {
                Reading { stranded: Bytes::ZERO, ..reading.clone() }.after_evicting(Bytes::MAX)
            }
            Pretended { taken, .. } => reading.after_evicting(taken),
        });
        (seen.strain, seen.has_split) = (steward.strain(), steward.has_split());
        seen.relief = if self.plan.evicts { steward.relief() } else { Bytes::ZERO };
        seen.busy = shift.not_before.is_some();

        let mut desk = self.desk.lock();
        desk.pending &= !acted;
        let whole = |reading: &Reading| seen.phase == Phase::Measured || reading.still_returning;
        let settled = reading.filter(whole).or(desk.report.settled.take());
        desk.report = Report {
            seen: seen.clone(),
            tracker: Some(steward.tracker()),
            settled,
            page_ages: steward.page_ages(),
            obstacle: None,
        };
    }
}

/// A worker's state from one obstacle to the next.
struct Shift {
    steward: Steward,
    seen: Observation,
    /// When the tracker will be able to evict.
    not_before: Option<Instant>,
    pretended: Pretended,
}

/// What a dry run would have done in this window.
#[derive(Clone, Copy, Default)]
struct Pretended {
    taken: Bytes,
    split: bool,
}

impl Shift {
    fn look_is_due(&self) -> bool {
        self.steward.next_look().is_some_and(|due| due <= Instant::now())
    }

    fn glance(&mut self) -> Result<()> {
        let now = Instant::now();
        self.not_before = self.not_before.filter(|time| *time > now);
        if !self.look_is_due() {
            return self.steward.counters().map(drop);
        }
        self.steward.look()?;
        if self.steward.next_look().is_none() {
            self.seen.phase = Phase::Measured;
        }
        Ok(())
    }

    fn reclaim(&mut self, mut order: Order) -> Result<()> {
        // The order was given on the last report, and the guest may have woken since.
        self.steward.counters()?;
        let unreported = self.steward.strain().refaults - self.seen.strain.refaults;
        let Some(allowed) = order.refaults.checked_sub(unreported) else { return Ok(()) };
        order.refaults = allowed;
        let (evicted, ended) = self.steward.reclaim(&order)?;
        self.seen.evicted += evicted;
        match ended {
            Ended::TooEarly(wait) => self.not_before = Some(Instant::now() + wait),
            Ended::Exhausted | Ended::Protected => self.seen.exhausted = true,
            _ => {}
        }
        Ok(())
    }
}
