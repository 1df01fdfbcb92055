//! One target, as one enum of states.
//!
//! [`Lifecycle::handle`] takes in what has happened, and [`Lifecycle::next`] moves from state to
//! state until there is a command to give, or nothing to do but wait. One command runs at a time.

mod decide;
mod drop;
mod offer;
mod overflow;
mod prefetch;
mod report;
mod state;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::decide::{NEVER, Next};
pub use self::drop::Drops;
use self::prefetch::Prefetch;
pub use self::state::Ended;
use self::state::Progress;
pub(super) use self::state::State;
use super::budget::{BackOff, Budget};
use super::grant::{Grant, Pace, PrefetchRequest, Request, Shortage};
use super::limits::*;
use super::overflow::{Account, Tally};
use super::pulse::{Aim, MIN_DROP, Pulse, PulseEnd, PulseNext};
use super::reason::{Action, Decision, Reason};
use super::wake::{Burst, IdleAge, QUIET, Wake, Wakes};
use super::window::{SAMPLED_WHOLE, Validity, Window, sample_size};
use crate::memory::model::*;
use crate::memory::obstacle::Obstacle;
use crate::memory::pools::Pool;
use crate::memory::reading::{Footprint, Reading};
use crate::memory::survey::huge_size;
use crate::units::{Bytes, Pages, page_size};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Settings {
    pub goal: Goal,
    pub tracker: Option<TrackerKind>,
    pub limits: Limits,
    /// Read its memory back ahead of it, when it wakes or migrates.
    pub wake: bool,
    /// It may bear a shortfall, when nothing is cold.
    pub overflow: bool,
    /// Pulse its balloon before swapping.
    pub balloon: bool,
    /// All its memory should be in RAM just now.
    pub keep_warm: bool,
}

/// What is worth keeping when the daemon restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Learned {
    back_off: Option<BackOff>,
    idle_age: IdleAge,
}

impl Learned {
    /// With its times on another clock.
    pub fn retimed(mut self, convert: impl Fn(Duration) -> Duration) -> Self {
        self.back_off.iter_mut().for_each(|it| it.until = convert(it.until));
        self.idle_age.halves_at = convert(self.idle_age.halves_at);
        self
    }

    pub fn lasts_until(&self) -> Duration {
        self.back_off.map_or(Duration::ZERO, |it| it.until).max(self.idle_age.halves_at)
    }

    pub fn is_empty(&self) -> bool {
        self.back_off.is_none() && self.idle_age.doublings == 0
    }
}

impl Settings {
    pub fn plan(&self) -> Plan {
        let Self { tracker, goal, .. } = *self;
        Plan { tracker, evicts: goal.evicts(), is_continuous: goal.is_continuous() }
    }
}

pub enum Event {
    Configured(Settings),
    /// The answer to the last command.
    Answered(Result<Report, Obstacle>),
    Shortage(Option<Shortage>),
    Granted(Grant),
    /// Some process on the host is reading from swap, and in a surge has only just begun.
    SwapIns {
        is_surge: bool,
    },
}

#[derive(Clone, Copy, Debug)]
struct Running {
    since: Duration,
    command: Command,
    /// What it may write, which is charged in advance.
    bytes: Bytes,
    pace: Pace,
}

#[derive(Clone, Debug, Default)]
pub struct Lifecycle {
    settings: Settings,
    pub(super) state: State,
    window: Option<Window>,
    prefetch: Option<Prefetch>,
    pulse: Option<Pulse>,
    running: Option<Running>,
    wake_at: Duration,

    // What the executor has said, and when.
    plan: Option<Plan>,
    tracker: Option<TrackerKind>,
    layout: Layout,
    conditions: Conditions,
    usage: Usage,
    checked_at: Option<Duration>,
    reported_at: Duration,
    burst: Option<Burst>,
    /// What it has in swap that a prefetch does not reach, such as its VMM's own memory.
    unreadable: Bytes,
    overshoot: Bytes,

    // What the allocator has said, and has yet to be told.
    shortage: Option<Shortage>,
    short_since: Duration,
    pub(super) grant: Grant,
    swap_ins_until: Duration,
    surge_at: Option<Duration>,
    writes: [i64; 3],

    // What outlasts windows, pauses and errors.
    budget: Budget,
    /// From the last window that lasted long enough to act on, and from the last whole one.
    previous: Option<Reading>,
    settled: Option<Reading>,
    hot: Bytes,
    evicted: Bytes,
    faults: FaultStats,
    speed: Bytes,
    windows_without_reclaim: u32,
    retry_after: Duration,
    growing_since: Option<Duration>,
    pretends_split: bool,
    idle_age: IdleAge,
    /// When it was first reclaimed since its last wake, and what had been evicted until then.
    asleep: Option<(Duration, Bytes)>,
    wakes: Wakes,
    drops: Drops,
    pub(super) overflow: Account,

    // The earliest times for some things.
    next_window: Duration,
    next_step: Duration,
    next_small_reclaim: Duration,
    incompressible_until: Duration,
    next_slow_poll: Duration,
    next_prefetch: Duration,
    next_release: Duration,
    next_keep_out: Duration,
}

impl Lifecycle {
    pub fn new(settings: Settings) -> Self {
        Self { settings, speed: SHORT_RATE, ..Self::default() }
    }

    pub fn learned(&self) -> Learned {
        Learned { back_off: self.budget.back_off, idle_age: self.idle_age }
    }

    pub fn remember(&mut self, learned: Learned) {
        (self.budget.back_off, self.idle_age) = (learned.back_off, learned.idle_age);
    }

    pub fn handle(&mut self, now: Duration, event: Event) {
        match event {
            Event::Configured(settings) => self.settings = settings,
            Event::Granted(grant) => self.grant = grant,
            Event::SwapIns { is_surge } => {
                self.swap_ins_until = now + 2 * FAST_POLL;
                self.surge_at = (is_surge && self.may_wake()).then_some(now).or(self.surge_at);
            }
            Event::Shortage(shortage) => {
                if self.shortage.is_none() && shortage.is_some() {
                    self.short_since = now;
                }
                self.shortage = shortage;
                self.spend(now, FaultStats::default());
            }
            Event::Answered(answer) => match (self.running.take(), answer) {
                (Some(running), Ok(report)) => self.take_report(now, running, report),
                (Some(running), Err(obstacle)) => self.block(now, running.command, obstacle),
                (None, _) => {}
            },
        }
    }

    /// [`Self::decision`] gives the reason for the command. With none, ask again at
    /// [`Self::wake_at`] or after an event.
    pub fn next(&mut self, now: Duration) -> Option<Command> {
        while self.running.is_none() {
            match self.decide(now) {
                Next::Enter(state) => self.state = state,
                Next::Run(command) => return Some(self.start(now, command)),
                Next::Wait(_) if now >= self.next_poll(now) => {
                    return Some(self.start(now, Command::Poll));
                }
                Next::Wait(until) => {
                    self.wake_at = until.min(self.next_poll(now));
                    break;
                }
            }
        }
        None
    }

    /// The open window's reading, with nothing taken off that a dry run only pretended to take.
    pub fn true_reading(&self) -> Option<Reading> {
        match self.plan?.evicts {
            true => self.reading(),
            false => self.window.as_ref()?.as_opened().cloned(),
        }
    }

    pub fn wake_at(&self) -> Duration {
        self.wake_at
    }

    /// For how long its command has gone unanswered. Past [`COMMAND_TIMEOUT`] it has hung.
    pub fn unanswered_for(&self, now: Duration) -> Option<Duration> {
        self.running.map(|running| now.saturating_sub(running.since))
    }

    /// Whether an obstacle has stood in its way since it was last looked at. A pause hides that.
    pub fn was_blocked(&self) -> bool {
        !self.retry_after.is_zero()
    }

    pub fn has_hung(&self, now: Duration) -> bool {
        self.unanswered_for(now) >= Some(COMMAND_TIMEOUT)
    }

    /// Whether nothing is being done to it, and nothing will be until its settings change.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.state, State::Paused | State::Finished(_))
            && self.running.is_none()
            && self.window.is_none()
            && self.pulse.is_none()
    }

    pub fn ended(&self) -> Option<Ended> {
        match self.state {
            State::Finished(ended) if self.is_at_rest() => Some(ended),
            _ => None,
        }
    }

    pub(super) fn take_writes(&mut self) -> [i64; 3] {
        std::mem::take(&mut self.writes)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn tracker(&self) -> Option<TrackerKind> {
        self.tracker
    }

    /// Those whose shortage it may be asked to relieve.
    pub fn pools(&self) -> &[Pool] {
        if self.settings.goal == Goal::LeaveAlone { &[] } else { self.known_pools() }
    }

    /// Those that it was last seen in. It takes room there even while it is left alone.
    pub fn known_pools(&self) -> &[Pool] {
        &self.layout.pools
    }

    /// The VMM's own memory.
    pub fn overhead(&self) -> Bytes {
        self.layout.overhead
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// From the last whole window.
    pub fn settled(&self) -> Option<&Reading> {
        self.settled.as_ref()
    }

    /// All that has been evicted from it, and all its faults.
    pub fn totals(&self) -> (Bytes, FaultStats) {
        (self.evicted, self.faults)
    }

    /// What reclaim has taken beyond its cgroup's protection. The kernel goes on unmapping until it
    /// has freed what it was asked for, which on a slow disk is much later.
    pub fn overshoot(&self) -> Bytes {
        self.overshoot
    }

    /// What overflow keeps out of it.
    pub fn kept_out(&self) -> Bytes {
        self.overflow.set.out
    }

    /// Whether it keeps faulting back what the kernel takes from it.
    pub fn is_thrashing(&self, now: Duration) -> bool {
        self.overflow.recent(now).is_thrashing()
    }

    pub fn wakes(&self) -> &Wakes {
        &self.wakes
    }

    /// At ease, memory that has been idle for this long is cold.
    pub fn idle_age(&self) -> Duration {
        self.idle_age.of(self.settings.limits.cold_after)
    }

    /// With the budget for them.
    pub fn refaults_per_minute(&self) -> (f64, u64) {
        (self.budget.refault_rate, self.budget.allowance.refaults)
    }
}
