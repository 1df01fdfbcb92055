//! Bringing memory back: ahead of a guest that wakes, or for a floor, a window or a migration.
//!
//! A prefetch is asked for from any state, and the target is `Waking` once it has been granted.

use super::*;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Beginning,
    Reading,
    /// Nothing more is in swap. The guest is given this long to show what it uses.
    AllRead(Duration),
    Ending,
    Restoring,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Prefetch {
    phase: Phase,
    since: Duration,
    is_migrating: bool,
    /// Whether its last read was one that it required.
    is_required: bool,
    /// The latest burst that it has served, and what it has read on the word of bursts.
    burst: Option<Burst>,
    guessed: Bytes,
    last_read: Option<Duration>,
}

impl Lifecycle {
    pub(super) fn may_prefetch(&self) -> bool {
        let is_reachable = match &self.state {
            State::Blocked { obstacle, .. } => obstacle.allows_prefetch(),
            state => *state != State::Paused,
        };
        self.settings.goal == Goal::Manage && is_reachable
    }

    /// Whether it wants to hear of swap-ins at once.
    pub fn may_wake(&self) -> bool {
        self.settings.wake && self.may_prefetch()
    }

    /// Whether its guest is waking or may be, so that its counters should be read often.
    pub fn is_stirring(&self, now: Duration) -> bool {
        self.state == State::Waking || self.burst.is_some_and(|it| now < it.since + QUIET)
    }

    /// What must come back, whether it is used or not.
    pub(super) fn required(&self) -> Option<Bytes> {
        let is_migrating = self.prefetch.is_some_and(|it| it.is_migrating)
            || matches!(self.state, State::Blocked { obstacle: Obstacle::Migrating, .. });
        let out = self.usage.swapped - self.unreadable;
        let floor = if is_migrating && self.settings.wake { Bytes::MAX } else { self.floor() };
        let bytes = out.min((floor - self.usage.mapped).max(self.overshoot));
        // Reclaim may overshoot a floor by a little, which is not worth a prefetch of its own.
        let least = if self.prefetch.is_some() { page_size() } else { MIN_RECLAIM };
        (bytes >= least && self.may_prefetch()).then_some(bytes)
    }

    pub(super) fn why_prefetch(&self) -> Reason {
        let Prefetch { is_migrating, is_required, .. } = self.prefetch.unwrap_or_default();
        match () {
            _ if !is_required && self.required().is_none() => Reason::Waking,
            _ if is_migrating => Reason::Migration,
            _ if self.settings.keep_warm => Reason::KeepWarm,
            _ => Reason::BelowFloor,
        }
    }

    fn waking_burst(&self) -> Option<Burst> {
        self.burst.filter(|burst| burst.is_wake() && self.may_wake())
    }

    /// With whether that is a guess.
    fn to_read(&self, prefetch: &Prefetch) -> (Bytes, bool) {
        let earned = self.waking_burst().map_or(Bytes::ZERO, |it| it.earned() - prefetch.guessed);
        let earned = earned.min(self.usage.swapped.max(STEP));
        self.required().map_or((earned, true), |bytes| (bytes, false))
    }

    pub fn prefetch_request(&self, now: Duration) -> Option<PrefetchRequest> {
        /// A guest earns its prefetch by its own faults, and another's reads would slow those.
        const HEAD_START: Duration = Duration::from_secs(2);
        let prefetch = self.prefetch.as_ref()?;
        let (bytes, is_needed) = match prefetch.phase {
            Phase::Reading => (self.to_read(prefetch).0, true),
            Phase::Restoring => (MAX_PREFETCH, false),
            _ => return None,
        };
        let under_way = match self.running.map(|running| running.command) {
            Some(Command::Prefetch { bytes, .. } | Command::Restore(bytes)) => bytes,
            _ => Bytes::ZERO,
        };
        let wants_disk = bytes >= MIN_STEP || now < prefetch.since + HEAD_START;
        let is_responsive = self.unanswered_for(now).is_none_or(|time| time < QUIET);
        let (since, holds_disk) = (prefetch.since, is_needed && wants_disk && is_responsive);
        Some(PrefetchRequest { bytes, under_way, since, is_needed, holds_disk })
    }

    /// `None` leaves the decision to its state.
    pub(super) fn decide_prefetch(&mut self, now: Duration) -> Option<Next> {
        let is_wanted = self.required().is_some() || self.waking_burst().is_some();
        if !self.may_prefetch() {
            self.prefetch = None;
        } else if is_wanted && now >= self.next_prefetch && self.state != State::Attaching {
            let since = self.waking_burst().map_or(now, |burst| burst.since);
            self.prefetch.get_or_insert(Prefetch { since, ..Prefetch::default() });
        }
        let is_waking = self.state == State::Waking;
        // It is attached again, since its layout has changed, and an obstacle may have gone.
        let leave = is_waking.then_some(Next::Enter(State::Attaching));
        let Some(prefetch) = self.prefetch else { return leave };
        let run =
            |command| Some(if is_waking { Next::Run(command) } else { Next::Enter(State::Waking) });
        let Grant { to_prefetch: granted, has_no_room, .. } = self.grant;
        let (wanted, is_guess) = self.to_read(&prefetch);
        let bytes = wanted.min(granted).min(STEP).pages().bytes();
        let is_short = self.shortage.as_ref().is_some_and(|it| !it.is_for_prefetch);
        let next_phase = match prefetch.phase {
            Phase::Beginning => return Some(Next::Run(Command::BeginPrefetch)),
            Phase::Reading if bytes > Bytes::ZERO => {
                return run(Command::Prefetch { bytes, is_guess });
            }
            Phase::Reading if is_wanted => {
                let is_starved =
                    has_no_room && prefetch.last_read.is_none_or(|at| now > at + QUIET);
                return if is_waking && !is_starved { Some(Next::Wait(NEVER)) } else { leave };
            }
            Phase::AllRead(until) if now < until && self.waking_burst().is_some() => {
                return is_waking.then_some(Next::Wait(until));
            }
            Phase::Reading | Phase::AllRead(_) => prefetch.last_read.map(|_| Phase::Ending),
            Phase::Ending => return run(Command::EndPrefetch),
            // The kernel drops what waits in the swap cache, and mapping it would read it again.
            Phase::Restoring if is_short => None,
            Phase::Restoring if granted == Bytes::ZERO && !has_no_room => {
                return Some(Next::Wait(NEVER));
            }
            Phase::Restoring => return run(Command::Restore(granted)),
        };
        self.prefetch = next_phase.map(|phase| Prefetch { phase, ..prefetch });
        if self.prefetch.is_none() {
            self.burst = None;
        }
        self.prefetch.map_or(leave, |_| run(Command::EndPrefetch))
    }

    /// Before the report's time is noted.
    pub(super) fn note_returns(&mut self, now: Duration, usage: &Usage) {
        let Usage { returned, swapped, mapped, .. } = *usage;
        let elapsed = now.saturating_sub(self.reported_at);
        self.unreadable = self.unreadable.min(swapped);
        if Burst::is_earnest(returned, elapsed, self.budget.allowance) {
            let first =
                Burst { since: now, last: now, returned: Bytes::ZERO, filled: swapped + mapped };
            self.burst =
                self.burst.or(self.may_wake().then_some(first)).map(|it| Burst { last: now, ..it });
        }
        self.burst.iter_mut().for_each(|burst| burst.returned += returned);
        let burst = self.waking_burst();
        self.prefetch.iter_mut().for_each(|it| it.burst = burst.or(it.burst));
        // Pages that were still in the swap cache can all be back before that is seen.
        let over = self.burst.take_if(|burst| now > burst.last + QUIET);
        if let Some(burst) = over.filter(|it| it.returned >= MIN_RECLAIM && self.prefetch.is_none())
        {
            self.learn_from_wake(now, burst.returned);
        }
    }

    pub(super) fn take_prefetch(&mut self, now: Duration, command: Command, outcome: Outcome) {
        /// For the guest to show what it uses, and before memory that would not come is tried again.
        const GRACE: Duration = Duration::from_secs(5);
        let Some(prefetch) = &mut self.prefetch else { return };
        match (command, outcome) {
            (_, Outcome::PrefetchBegun { pools, is_migrating }) => {
                prefetch.is_migrating = is_migrating;
                (prefetch.phase, self.layout.pools) = (Phase::Reading, pools);
                (self.grant.to_prefetch, self.grant.has_no_room) = (Bytes::ZERO, false);
            }
            (Command::Prefetch { is_guess, .. }, Outcome::Read { bytes, is_last }) => {
                *(if is_guess { &mut prefetch.guessed } else { &mut self.wakes.warmed }) += bytes;
                prefetch.is_required = !is_guess;
                prefetch.last_read = (bytes > Bytes::ZERO).then_some(now).or(prefetch.last_read);
                if is_last {
                    prefetch.phase = Phase::AllRead(now + GRACE);
                    (self.unreadable, self.next_prefetch) = (self.usage.swapped, now + GRACE);
                }
            }
            (_, Outcome::PrefetchEnded(used)) => {
                prefetch.phase = Phase::Restoring;
                (self.grant.to_prefetch, self.grant.has_no_room) = (Bytes::ZERO, false);
                let Prefetch { since, guessed, last_read, burst, .. } = *prefetch;
                if let Some((burst, end)) = burst.zip(last_read).filter(|_| guessed > Bytes::ZERO) {
                    let took = end.saturating_sub(since);
                    self.wakes
                        .add(now, Wake { took, prefetched: guessed, used: used.min(guessed) });
                    self.learn_from_wake(now, burst.returned + guessed);
                }
            }
            (_, Outcome::Read { bytes, is_last }) => {
                // It was charged with all that it might have read.
                if let Command::Restore(room) = command {
                    self.grant.to_prefetch = self.grant.to_prefetch.max(room - bytes);
                }
                if is_last {
                    (self.prefetch, self.burst) = (None, None);
                }
            }
            _ => {}
        }
    }

    /// A wake says that reclaim came too soon if it undid a good part of it.
    fn learn_from_wake(&mut self, now: Duration, came_back: Bytes) {
        let Some((since, evicted_before)) = self.asleep.take() else { return };
        if came_back > (self.evicted - evicted_before).scale(0.25) {
            self.idle_age.note_wake(now, now - since, self.settings.limits.cold_after);
        }
    }
}
