//! What each state does next.

use super::*;

/// Until an event arrives.
pub const NEVER: Duration = Duration::MAX;

pub enum Next {
    Enter(State),
    Run(Command),
    Wait(Duration),
}

impl Lifecycle {
    pub(super) fn decide(&mut self, now: Duration) -> Next {
        if let Some(next) = self.decide_pulse(now) {
            return next;
        }
        let goal = self.settings.goal;
        if goal == Goal::LeaveAlone && self.state != State::Paused {
            return Next::Enter(State::Paused);
        }
        if let Some(next) = self.decide_overflow(now).or_else(|| self.decide_prefetch(now)) {
            return next;
        }
        if self.state.is_active() && self.plan != Some(self.settings.plan()) {
            return Next::Enter(State::Attaching);
        }
        if self.window.is_some() && !self.state.has_window() {
            return Next::Run(Command::Close);
        }
        if self.state.is_active()
            && std::mem::take(&mut self.grant.split)
            && self.state != State::Splitting
        {
            return Next::Enter(State::Splitting);
        }
        match self.state {
            State::Paused if goal == Goal::LeaveAlone => Next::Wait(NEVER),
            State::Paused | State::Waking | State::Overflowing => Next::Enter(State::Attaching),
            State::Blocked { retry_at, .. } if now < retry_at => Next::Wait(retry_at),
            State::Attaching | State::Blocked { .. } => {
                Next::Run(Command::Attach(self.settings.plan()))
            }
            State::Settling { since, held } => self.settle(now, since, held),
            State::Opening | State::Resting { .. } if self.must_back_off(now) => {
                Next::Enter(State::BackingOff)
            }
            State::BackingOff if self.must_back_off(now) => Next::Wait(NEVER),
            State::BackingOff => Next::Enter(State::Opening),
            State::Opening => self.open(now),
            State::Dropping => Next::Enter(State::Measuring),
            State::Splitting if now < self.next_step => Next::Wait(self.next_step),
            State::Splitting => self.checked(now, Command::Split),
            State::Collapsing(_) => Next::Run(Command::Collapse),
            State::Resting { since, .. } => {
                // A target with nothing to give is watched for one window in four, or in two if short.
                let doublings =
                    self.windows_without_reclaim.min(if self.shortage.is_some() { 1 } else { 2 });
                let until = since + self.settings.limits.cold_after * ((1 << doublings) - 1);
                let is_over = now >= until || self.short_since > since || self.is_released();
                if is_over { Next::Enter(State::Opening) } else { Next::Wait(until) }
            }
            State::Ending { at, .. } if now < at => Next::Wait(at),
            State::Ending { ended, .. } => Next::Enter(State::Finished(ended)),
            State::Finished(_) => Next::Wait(NEVER),
            State::Measuring
            | State::Priming { .. }
            | State::Evicting(_)
            | State::Trimming { .. } => self.watch(now),
        }
    }

    /// Whatever moves memory follows a recent look for obstacles.
    pub(super) fn checked(&self, now: Duration, command: Command) -> Next {
        Next::Run(if self.is_checked(now) { command } else { Command::Check })
    }

    pub(super) fn is_checked(&self, now: Duration) -> bool {
        self.checked_at.is_some_and(|at| now <= at + BUSY_ROUND)
    }

    pub(super) fn next_poll(&self, now: Duration) -> Duration {
        // Twice a window at least, so that a back-off does not run out while the refaults go on.
        let may_refault =
            now < self.swap_ins_until && self.evicted + self.usage.swapped > Bytes::ZERO;
        let every = match () {
            _ if self.is_stirring(now) => WAKE_ROUND,
            _ if self.burst.is_some() || self.overflow.recent(now).is_faulting() => BUSY_ROUND,
            _ if may_refault
                || self.grant.is_overfull
                || now < self.next_slow_poll
                || !self.settings.goal.is_continuous() =>
            {
                FAST_POLL
            }
            _ => POLL,
        };
        let due = self.reported_at + every.min(self.settings.limits.cold_after / 2);
        let is_watched = self.state.is_active() || self.may_prefetch();
        if is_watched { due.min(self.surge_at.unwrap_or(NEVER)) } else { NEVER }
    }

    /// Whether it rests for a window in the calendar that has closed.
    fn is_released(&self) -> bool {
        matches!(self.state, State::Resting { reason: Reason::KeepWarm, .. })
            && !self.settings.keep_warm
    }

    /// Its huge pages may be the trouble, and only a sample can show that splitting would end it.
    fn must_back_off(&self, now: Duration) -> bool {
        let may_split = self.shortage.is_some() && self.layout.footprint.huge > Bytes::ZERO;
        self.budget.backing_off(now).is_some() && self.settled.is_some() && !may_split
    }

    /// Whether it has gained so much since it held `before` that a window of `time` says little of
    /// what it holds now. One that never stops growing is measured all the same.
    fn is_booting(&mut self, now: Duration, before: Bytes, time: Duration) -> bool {
        const MIN_BOOT_TIME: Duration = Duration::from_secs(30);
        let window = self.settings.limits.cold_after;
        // Once a boot has been seen, it lasts until growth has all but stopped.
        let much = before.scale(if self.growing_since.is_some() { 1.0 / 64.0 } else { 1.0 / 8.0 })
            + Bytes::mib(16);
        let much = much.scale(time.div_duration_f64(window));
        let is_booting = self.usage.held - before > much
            && now < *self.growing_since.get_or_insert(now) + MIN_BOOT_TIME.max(window * 2);
        // A boot can pause, and what sizes itself by `MemTotal` during a pulse stays too small.
        if is_booting {
            self.drops.hold_until(now + window);
        }
        is_booting
    }

    fn settle(&mut self, now: Duration, since: Duration, held: Bytes) -> Next {
        let due = since + (self.settings.limits.cold_after / 8).clamp(BUSY_ROUND, FAST_POLL);
        let attached = self.layout.footprint.resident + self.layout.overhead;
        match () {
            _ if now < due => Next::Wait(due),
            _ if self.reported_at < due => Next::Run(Command::Poll),
            _ if self.is_booting(now, held, self.reported_at - since) => {
                Next::Enter(State::Settling { since: self.reported_at, held: self.usage.held })
            }
            // Its layout is out of date.
            _ if self.is_booting(
                now,
                attached + (self.usage.held - self.usage.mapped),
                self.settings.limits.cold_after,
            ) =>
            {
                Next::Enter(State::Attaching)
            }
            _ => Next::Enter(State::Opening),
        }
    }

    fn open(&mut self, now: Duration) -> Next {
        let (sample, needs_sample) =
            (self.sample_size(), self.tracker.is_some_and(TrackerKind::needs_sample));
        let is_granted = sample.is_none_or(|size| size.pages.bytes() <= self.grant.to_measure);
        // Aging needs no sample, and goes on without one where none may be written.
        let may_wait =
            needs_sample || self.grant.withheld.as_ref().is_none_or(|it| *it == Reason::Queued);
        match sample {
            _ if now < self.next_window => Next::Wait(self.next_window),
            _ if !is_granted && may_wait => Next::Wait(NEVER),
            _ if !self.is_checked(now) => Next::Run(Command::Check),
            None if needs_sample => {
                self.windows_without_reclaim = 1;
                let is_full = self.conditions.swap_room < self.room();
                let reason = if is_full { Reason::SwapFull } else { self.why_no_room() };
                Next::Enter(State::Resting { since: now, reason })
            }
            _ => Next::Run(Command::Open(sample.filter(|_| is_granted))),
        }
    }

    /// In any state that has a window open.
    fn watch(&mut self, now: Duration) -> Next {
        let (goal, length) = (self.settings.goal, self.idle_age());
        let Some(window) = self.window.as_ref().filter(|window| window.length == length) else {
            return Next::Enter(State::Opening);
        };
        if window.validity == Validity::Refuted
            && goal.is_continuous()
            && self.budget.backing_off(now).is_none()
        {
            return Next::Enter(State::Opening);
        }
        // Only a sample can show whether splitting huge pages would help with a new shortage.
        let lacks_sample =
            !window.has_sample && self.short_since > window.opened && self.sample_size().is_some();
        if lacks_sample
            && self.state == State::Measuring
            && window.age >= self.least_age()
            && !self.has_offer(now)
        {
            return Next::Enter(State::Opening);
        }
        let (look, has_begun) = (window.next_look(), window.pace.is_some());
        let known = window.held_at_open + self.layout.footprint.swapped;
        let affordable = self.grant.to_measure.min(self.room_to_sample()).0 / huge_size().0;
        let whole = if window.age.is_zero() { 0 } else { window.whole_to_sample.min(affordable) };
        if goal.is_continuous() && !has_begun && self.is_booting(now, known, length) {
            return Next::Enter(State::Settling { since: self.reported_at, held: self.usage.held });
        }
        let next = match (self.state.clone(), look) {
            _ if whole > 0 => self.checked(now, Command::SampleWhole(whole)),
            (_, Some((due, look))) if now >= due => Next::Run(Command::Look(look)),
            (State::Priming { may_evict }, _) => self.prime(now, may_evict),
            (State::Evicting(progress), _) => self.evict(now, progress),
            (State::Trimming { most_refaults, .. }, _) => self.trim(now, most_refaults),
            _ => self.measure(now),
        };
        match (next, look) {
            (Next::Wait(until), Some((due, _))) => Next::Wait(until.min(due)),
            (next, _) => next,
        }
    }

    fn measure(&mut self, now: Duration) -> Next {
        if let Some(next) = self.try_to_drop(now) {
            return next;
        }
        let is_complete = self.window.as_ref().is_some_and(Window::is_complete);
        match self.has_offer(now) {
            _ if self.should_prime(now) => {
                Next::Enter(State::Priming { may_evict: self.usage.mapped.scale(PRIMING_SHARE) })
            }
            true if self.can_evict(now) && self.grant.to_evict >= MIN_STEP => {
                Next::Enter(State::Evicting(Progress::default()))
            }
            false if is_complete && self.returning_share().is_none() => {
                Next::Enter(self.end_window(now))
            }
            _ => Next::Wait(NEVER),
        }
    }

    fn prime(&mut self, now: Duration, may_evict: Bytes) -> Next {
        let most = may_evict.min(self.room()).min(self.conditions.swap_room);
        match self.tracker {
            _ if !self.should_prime(now) => Next::Enter(State::Measuring),
            Some(TrackerKind::Idle) if now < self.next_step => Next::Wait(self.next_step),
            // These evict nothing on the way, and need no grant.
            Some(TrackerKind::Idle | TrackerKind::Referenced) => {
                self.checked(now, Command::Prime(Bytes::ZERO))
            }
            _ if self.grant.to_measure < MIN_STEP.min(most) => Next::Wait(NEVER),
            _ => self.checked(now, Command::Prime(most.min(self.grant.to_measure))),
        }
    }

    fn evict(&mut self, now: Duration, progress: Progress) -> Next {
        let (offer, scope) = self.offer(now, self.least_age());
        let half_spent = self.budget.is_half_spent();
        if offer == Bytes::ZERO || !self.can_evict(now.max(self.next_step)) {
            return Next::Enter(State::Measuring);
        }
        if half_spent != progress.half_spent {
            // The LRU may have got to hot pages whose bits it has just cleared. They need time.
            if half_spent {
                self.next_step = now + self.settings.limits.least_age();
            }
            return Next::Enter(State::Evicting(Progress { half_spent, ..progress }));
        }
        let is_probing =
            self.tracker == Some(TrackerKind::Probe) && self.settings.goal == Goal::Manage;
        self.step(now, offer.min(if is_probing { CAREFUL_STEP } else { STEP }), scope)
    }

    fn trim(&mut self, now: Duration, most_refaults: u64) -> Next {
        let left = self.reading().map_or(Bytes::ZERO, |it| it.takeable(self.least_age()));
        // The last fiftieth is not worth the hot pages that the LRU takes once cold ones run out.
        let worth_it = |it: &Window| left >= it.evicted.scale(0.02).max(MIN_STEP);
        let is_valid =
            self.window.as_ref().is_some_and(|it| it.validity == Validity::Valid && worth_it(it));
        match () {
            _ if !is_valid || self.faults.refaults > most_refaults => {
                Next::Enter(State::Finished(Ended::Done))
            }
            _ if self.room() < MIN_STEP => Next::Enter(State::Finished(Ended::Protected)),
            _ => self.step(now, left.min(CAREFUL_STEP), Scope::Likely),
        }
    }

    fn step(&self, now: Duration, bytes: Bytes, scope: Scope) -> Next {
        // The kernel overshoots, so steps halve towards the floor.
        let bytes = bytes.min(self.room().scale(0.5).max(MIN_STEP)).min(self.grant.to_evict);
        let swap_room = if self.settings.goal.evicts() { self.conditions.swap_room } else { bytes };
        match () {
            _ if now < self.next_step => Next::Wait(self.next_step),
            _ if bytes < MIN_STEP => Next::Wait(NEVER),
            _ if swap_room < MIN_STEP && self.is_checked(now) => Next::Wait(NEVER),
            _ => self.checked(
                now,
                Command::Evict(Step {
                    bytes: bytes.min(swap_room),
                    older_than: self.least_age(),
                    scope,
                }),
            ),
        }
    }

    fn end_window(&mut self, now: Duration) -> State {
        let reason = self.why_no_more(now);
        let has_evicted = self.window.as_ref().is_some_and(|window| window.pace.is_some());
        if !self.settings.goal.is_continuous() {
            return self.end_single(now, &reason, has_evicted);
        }
        self.growing_since = None;
        self.windows_without_reclaim =
            if has_evicted { 0 } else { self.windows_without_reclaim + 1 };
        // Only a whole window that finds little cold shows that what is still resident is hot.
        let proved_hot = !has_evicted && self.is_little(self.cold(self.least_age()));
        match self.usage.has_split_pages && proved_hot && self.budget.backing_off(now).is_none() {
            true => State::Collapsing(reason),
            false => State::Resting { since: now, reason },
        }
    }

    fn end_single(&self, now: Duration, reason: &Reason, has_evicted: bool) -> State {
        let (limits, by_address) = (self.settings.limits, self.goes_by_address());
        let ended = match reason {
            Reason::Refaults => Ended::Refaults,
            Reason::Pressure => Ended::Pressure,
            Reason::Floor => Ended::Protected,
            Reason::Incompressible => Ended::Incompressible,
            Reason::Exhausted if !by_address => Ended::Exhausted,
            _ => Ended::Done,
        };
        match ended {
            _ if !has_evicted => State::Finished(ended),
            _ if self.tracker == Some(TrackerKind::Probe) => {
                State::Ending { at: now + limits.cold_after, ended }
            }
            Ended::Done if !by_address => {
                let most_refaults =
                    self.faults.refaults + limits.allowance(self.hot, false).refaults / 4;
                State::Trimming { progress: Progress::default(), most_refaults }
            }
            _ => State::Finished(ended),
        }
    }
}
