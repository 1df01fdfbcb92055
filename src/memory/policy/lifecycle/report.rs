//! Accounts for each command, and takes in its report.

use super::*;

impl Lifecycle {
    pub(super) fn start(&mut self, now: Duration, command: Command) -> Command {
        let bytes = match command {
            Command::Open(Some(size)) => size.pages.bytes(),
            Command::SampleWhole(count) => huge_size().scale(count as f64),
            Command::Prime(bytes) | Command::Evict(Step { bytes, .. }) => bytes,
            Command::KeepOut { most, .. } => most,
            _ => Bytes::ZERO,
        };
        self.running = Some(Running { since: now, command, bytes, pace: self.grant.pace });
        self.writes[self.grant.pace as usize] += bytes.0 as i64;
        self.wake_at = now + COMMAND_TIMEOUT;
        *self.granted_for(command) -= bytes;
        if let Command::Prefetch { bytes, .. } | Command::Restore(bytes) = command {
            self.grant.to_prefetch -= bytes;
        }
        self.surge_at = None;
        command
    }

    fn granted_for(&mut self, command: Command) -> &mut Bytes {
        match command {
            Command::Evict(_) | Command::KeepOut { .. } => &mut self.grant.to_evict,
            _ => &mut self.grant.to_measure,
        }
    }

    pub(super) fn take_report(&mut self, now: Duration, running: Running, report: Report) {
        let (
            Running { command, bytes, pace, .. },
            Report { outcome, mut usage, written, evicted, kept },
        ) = (running, report);
        // Many guests write zeros to each page that they give, which reads it from swap.
        if self.pulse.is_some() {
            (usage.faults, usage.returned) = Default::default();
        }
        self.writes[pace as usize] += written.0 as i64 - bytes.0 as i64;
        if pace == self.grant.pace {
            let used = if self.settings.goal.evicts() { written } else { bytes };
            *self.granted_for(command) = *self.granted_for(command) + bytes - used;
        }
        self.conditions.swap_room -= written;
        if matches!(command, Command::Evict(_)) {
            self.asleep.get_or_insert((now, self.evicted));
        }
        self.note_overshoot(command, written, &usage);
        // What others have put in swap since the last reading hides what has come back.
        if command == Command::Poll
            && usage.swapped > self.usage.swapped
            && now < self.swap_ins_until
        {
            self.surge_at = self.may_wake().then_some(now + WAKE_ROUND);
        }
        self.note_harm(now, &usage, written);
        // It would be taken for a wake.
        if self.state == State::Overflowing {
            usage.returned = Bytes::ZERO;
        }
        self.note_returns(now, &usage);
        self.evicted +=
            if self.plan.is_some_and(|plan| plan.evicts) { evicted } else { Bytes::ZERO };
        (self.usage, self.reported_at) = (usage, now);
        self.faults += usage.faults;
        // Faults before a single reclaim has begun are none of its doing.
        if self.settings.goal.is_continuous() || matches!(self.state, State::Evicting(_)) {
            self.spend(now, usage.faults);
        }
        if usage.sample_disturbed {
            self.next_slow_poll = now + 3 * POLL;
        }
        if let Some(window) = &mut self.window {
            window.evicted = window.evicted + evicted - Pages(usage.faults.own_faults).bytes();
            if matches!(command, Command::Evict(_)) {
                (window.written, window.kept) = (window.written + written, window.kept + kept);
                let is_evidence = window.written >= STEP.max(window.held_at_open.scale(1.0 / 16.0));
                if is_evidence && window.kept > window.written.scale(MAX_KEPT_SHARE) {
                    self.incompressible_until = now + window.length * MAX_WINDOWS;
                }
            }
        }
        if self.tracker == Some(TrackerKind::Probe) && self.settings.goal == Goal::Manage {
            let at_once =
                if matches!(command, Command::Evict(_)) { written - evicted } else { Bytes::ZERO };
            let paid =
                self.budget.pay_for_probing(now, usage.faults.own_faults + at_once.pages().0);
            self.next_step = self.next_step.max(paid);
        }
        self.take_outcome(now, running, outcome, written.max(evicted));
    }

    pub fn note_overshoot(&mut self, command: Command, written: Bytes, usage: &Usage) {
        if matches!(command, Command::Evict(_) | Command::Prime(_) | Command::Close) {
            self.overshoot += written;
        }
        self.overshoot = self.overshoot.min(self.conditions.protected - usage.mapped);
    }

    fn take_outcome(&mut self, now: Duration, running: Running, outcome: Outcome, moved: Bytes) {
        let Settings { goal, limits, .. } = self.settings;
        match (running.command, outcome) {
            (command, outcome) if command.is_prefetch() => {
                self.take_prefetch(now, command, outcome)
            }
            (Command::Pulse(command), outcome) => self.take_pulse(now, command, outcome),
            (Command::Attach(plan), Outcome::Attached(tracker, layout)) => {
                self.settled.iter_mut().for_each(|it| it.footprint.huge = layout.footprint.huge);
                (self.plan, self.tracker, self.layout) = (Some(plan), Some(tracker), layout);
                (self.checked_at, self.pretends_split) = (None, false);
                self.state = match goal {
                    Goal::Reclaim { split_huge: true } => State::Splitting,
                    _ if goal.is_continuous() => {
                        State::Settling { since: now, held: self.usage.held }
                    }
                    _ => State::Opening,
                };
            }
            (_, Outcome::Checked(conditions)) => {
                (self.conditions, self.checked_at) = (conditions, Some(now))
            }
            (Command::Open(sample), Outcome::Opened(layout, rest)) => {
                (self.layout, self.next_window) =
                    (layout, self.next_window.max(running.since) + rest);
                self.idle_age.decay(now, limits.cold_after);
                let mut window =
                    Window::open(now, self.idle_age(), goal, &limits, rest, self.usage.held);
                window.has_sample = sample.is_some();
                window.whole_to_sample = sample.map_or(0, |_| self.whole_to_sample());
                if self.budget.backing_off(now).is_some() {
                    window.validity = Validity::Refuted;
                }
                (self.window, self.state) = (Some(window), State::Measuring);
            }
            (_, Outcome::Looked(reading, rest)) => self.take_look(running.since, reading, rest),
            (Command::SampleWhole(count), _) => {
                self.window.iter_mut().for_each(|window| window.whole_to_sample -= count);
            }
            (Command::Prime(_), outcome) => {
                let State::Priming { may_evict } = self.state else { return };
                let may_evict = may_evict - moved;
                // Pages that it has not reached keep their old bits; the budget bounds that harm.
                let is_spent = self.needs_lru() && may_evict.min(self.room()) < MIN_STEP;
                let is_over = outcome == Outcome::Finished || is_spent;
                self.rest_after_flags(now, running);
                self.window.iter_mut().for_each(|window| window.primed_at = is_over.then_some(now));
                self.state = State::Priming { may_evict };
            }
            (Command::Evict(_), outcome) => self.take_step(now, running, &outcome, moved),
            (_, Outcome::KeptOut(set)) => self.take_kept_out(now, running, set),
            (Command::Close, _) => self.forget_window(),
            (Command::Split, Outcome::Finished) => {
                self.previous = self.previous.take().map(Reading::after_splitting);
                (self.pretends_split, self.state) = (goal == Goal::DryRun, State::Opening);
            }
            (Command::Split, _) => self.next_step = now + Duration::from_millis(10),
            (Command::Collapse, Outcome::Finished) => {
                let State::Collapsing(reason) = self.state.clone() else { return };
                self.state = State::Resting { since: now, reason };
            }
            _ => {}
        }
    }

    /// Setting or reading a page's idle flag takes KVM's MMU lock, for which the guest's faults wait.
    fn rest_after_flags(&mut self, now: Duration, running: Running) {
        if self.tracker == Some(TrackerKind::Idle) {
            let rest = now.saturating_sub(running.since) * REST_AFTER_FLAGS;
            self.next_step = self.next_step.max(now + rest.min(POLL));
        }
    }

    fn take_look(&mut self, began: Duration, reading: Option<Reading>, rest: Duration) {
        let Settings { goal, limits, .. } = self.settings;
        let Some(window) = &mut self.window else { return };
        if let Some(reading) = &reading {
            self.hot = reading.younger_than(reading.watched().min(limits.cold_after));
            self.layout.footprint = reading.footprint;
        }
        window.note_look(reading, goal.is_continuous().then_some(rest));
        self.next_window = self.next_window.max(began) + rest;
        self.retry_after = Duration::ZERO;
        if window.is_complete() {
            self.settled = self.true_reading();
        }
    }

    fn take_step(&mut self, now: Duration, running: Running, outcome: &Outcome, moved: Bytes) {
        /// With a longer pause after each, the kernel has had 2.5 s for its writes to end.
        const MAX_STALLS: u32 = 50;
        const STALL_PAUSE: Duration = Duration::from_millis(2);
        /// Within the margin, each step is given time to show refaults.
        const TRIM_PAUSE: Duration = Duration::from_millis(30);
        let is_little = self.is_little(self.cold(self.least_age()) + moved);
        // The rates pace a step that finds what it was asked for.
        if moved < running.bytes.scale(0.5) {
            self.rest_after_flags(now, running);
        }
        let pause =
            if matches!(self.state, State::Trimming { .. }) { TRIM_PAUSE } else { Duration::ZERO };
        let (State::Evicting(progress) | State::Trimming { progress, .. }, Some(window)) =
            (&mut self.state, &mut self.window)
        else {
            return;
        };
        if window.pace.is_none() && is_little {
            self.next_small_reclaim = now + window.length * MAX_WINDOWS;
        }
        window.pace = window.pace.max(Some(running.pace));
        progress.stalls = if *outcome == Outcome::Stalled { progress.stalls + 1 } else { 0 };
        if *outcome == Outcome::Finished || progress.stalls > MAX_STALLS {
            window.validity = if window.validity == Validity::Valid {
                Validity::Exhausted
            } else {
                window.validity
            };
        }
        self.next_step = self.next_step.max(now + pause.max(STALL_PAUSE * progress.stalls));
        let took = (self.next_step - running.since).as_secs_f64().max(1e-3);
        let speed = moved.scale(1.0 / took).min(SHORT_RATE);
        // Weighted by time, so that one slow step counts for more than many quick ones.
        let weight = (took / BUSY_ROUND.as_secs_f64()).min(1.0);
        self.speed = self.speed.scale(1.0 - weight) + speed.scale(weight);
    }

    pub(super) fn spend(&mut self, now: Duration, faults: FaultStats) {
        let Settings { goal, limits, .. } = self.settings;
        let allowance =
            limits.allowance(self.hot, self.shortage.is_some() || !goal.is_continuous());
        self.budget.spend(now, faults, allowance, limits.cold_after);
        if let Some(window) =
            self.window.as_mut().filter(|_| self.budget.backing_off(now).is_some())
        {
            window.validity = Validity::Refuted;
        }
    }

    pub(super) fn block(&mut self, now: Duration, command: Command, obstacle: Obstacle) {
        let has_lost_worker =
            matches!(obstacle, Obstacle::WorkerPanicked(_) | Obstacle::WorkerHung);
        if command == Command::Close || has_lost_worker {
            self.forget_window();
        }
        if command.is_prefetch() || has_lost_worker {
            (self.prefetch, self.next_prefetch) = (None, now + FIRST_RETRY.max(self.retry_after));
        }
        if command == Command::Pulse(PulseCommand::End) {
            self.next_release = now + FIRST_RETRY;
        }
        if command == Command::Poll {
            self.reported_at = now;
        }
        // The first obstacle is the cause of any that closing or polling meets.
        if !matches!(command, Command::Close | Command::Poll)
            || !matches!(self.state, State::Blocked { .. })
        {
            self.retry_after = (self.retry_after * 2).clamp(FIRST_RETRY, LONGEST_RETRY);
            self.state = State::Blocked { obstacle, retry_at: now + self.retry_after };
        }
    }

    fn forget_window(&mut self) {
        let least_age = self.settings.limits.least_age();
        self.previous =
            self.reading().filter(|it| it.watched() >= least_age).or(self.previous.take());
        if self.window.as_ref().is_some_and(Window::is_complete) {
            self.settled = self.true_reading();
        }
        self.window = None;
    }
}
