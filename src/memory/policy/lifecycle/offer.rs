//! How much a target may give just now, and if nothing, why.

use super::*;

impl Lifecycle {
    /// The open window's reading, less what has gone since.
    pub fn reading(&self) -> Option<Reading> {
        let window = self.window.as_ref()?;
        let opened = window.as_opened()?;
        let mut reading = opened.after_evicting(window.gone(self.usage.held));
        // Whatever else has left may be a balloon's work, until the next window shows.
        reading.footprint.swapped =
            reading.footprint.swapped.min(opened.footprint.swapped + window.evicted);
        Some(if self.pretends_split { reading.after_splitting() } else { reading })
    }

    pub(super) fn least_age(&self) -> Duration {
        if self.shortage.is_some() { self.settings.limits.least_age() } else { self.idle_age() }
    }

    pub(super) fn pace(&self) -> Pace {
        match self.window.as_ref().and_then(|window| window.pace) {
            _ if self.shortage.is_some() => Pace::Short,
            pace => pace.unwrap_or_default().min(Pace::AfterShortage),
        }
    }

    /// As the counters would show it.
    pub(super) fn floor(&self) -> Bytes {
        match self.settings.limits.floor.of(self.layout.footprint.size) {
            _ if self.settings.keep_warm => Bytes::MAX,
            Bytes::ZERO => Bytes::ZERO,
            floor => floor + self.layout.overhead,
        }
    }

    pub(super) fn why_no_room(&self) -> Reason {
        if self.settings.keep_warm { Reason::KeepWarm } else { Reason::Floor }
    }

    /// What may leave before it is down to its floor, or to its cgroup's protection.
    pub(super) fn room(&self) -> Bytes {
        let floor = self.floor().max(self.conditions.protected);
        let pretended = self.window.as_ref().filter(|_| self.settings.goal == Goal::DryRun);
        let mapped = self.usage.mapped - pretended.map_or(Bytes::ZERO, |window| window.evicted);
        if floor > Bytes::ZERO { mapped - floor } else { Bytes::MAX }
    }

    /// What a sample may page out. A user who asks for one measurement gets it whatever the floor.
    pub(super) fn room_to_sample(&self) -> Bytes {
        let room = if self.settings.goal.is_continuous() { self.room() } else { Bytes::MAX };
        room.min(self.conditions.swap_room)
    }

    /// The next window's sample, if it needs one and there is room.
    pub(super) fn sample_size(&self) -> Option<SampleSize> {
        /// Accessed bits cannot see into huge pages. With fewer than this, that hardly matters.
        const MANY_HUGE: f64 = 0.05;
        let footprint = self.layout.footprint;
        let has_many_huge = footprint.huge.share_of(footprint.resident) > MANY_HUGE;
        self.tracker.filter(|it| match it {
            TrackerKind::Mglru => has_many_huge,
            // It disturbs nothing until there is a reason to split.
            TrackerKind::Idle => {
                has_many_huge && self.shortage.is_some() && self.settings.goal == Goal::Manage
            }
            _ => it.needs_sample(),
        })?;
        let is_settled = self.previous.as_ref().is_some_and(|last| {
            let resident = last.footprint.resident;
            last.takeable(last.watched().min(self.least_age())) <= resident.scale(0.02)
                && self.usage.mapped <= (resident + self.layout.overhead).scale(1.1)
        });
        let sizes =
            [is_settled, true].map(|it| sample_size(self.settings.goal, self.usage.mapped, it));
        sizes.into_iter().find(|size| size.pages.bytes() <= self.room_to_sample())
    }

    /// How many huge pages a window pages out whole, if it has a sample.
    pub(super) fn whole_to_sample(&self) -> u64 {
        let has_huge = self.layout.footprint.huge > Bytes::ZERO;
        if has_huge && self.settings.goal != Goal::Measure { SAMPLED_WHOLE } else { 0 }
    }

    /// What is idle for `age` beyond the margin, and could go without splitting a huge page.
    pub(super) fn cold(&self, age: Duration) -> Bytes {
        self.reading().map_or(Bytes::ZERO, |reading| reading.takeable(age) - reading.margin)
    }

    pub(super) fn is_little(&self, cold: Bytes) -> bool {
        cold < self.layout.footprint.resident.scale(MIN_RECLAIM_SHARE)
    }

    pub(super) fn is_too_little(&self, now: Duration, cold: Bytes) -> bool {
        let is_critical = self.shortage.as_ref().is_some_and(|it| it.critical);
        let has_begun = self.window.as_ref().is_some_and(|window| window.pace.is_some());
        self.is_little(cold) && now < self.next_small_reclaim && !is_critical && !has_begun
    }

    /// At ease there is time to find out which idle memory stays idle, and the LRU cannot tell.
    pub(super) fn returning_share(&self) -> Option<f64> {
        let has_time = self.settings.goal.is_continuous() && self.pace() == Pace::AtEase;
        let window = self.window.as_ref().filter(|it| it.validity != Validity::Refuted)?;
        window
            .returning_share(BUDGET_PERIOD)
            .filter(|_| has_time && self.tracker == Some(TrackerKind::Sample))
    }

    /// What it should give of the memory that is idle for `age`, and from where.
    pub(super) fn offer(&self, now: Duration, age: Duration) -> (Bytes, Scope) {
        let nothing = (Bytes::ZERO, Scope::Likely);
        let Some(window) = self.window.as_ref().filter(|it| it.validity == Validity::Valid) else {
            return nothing;
        };
        let (cold, has_begun) = (self.cold(age), window.pace.is_some());
        let (bytes, scope) =
            match (self.settings.goal, self.returning_share().zip(window.as_opened())) {
                (Goal::Measure, _) => nothing,
                _ if now < self.incompressible_until => nothing,
                // A single pass has no later window to learn in, so it tries every page.
                (Goal::Reclaim { .. }, _)
                    if self.goes_by_address() && (has_begun || cold > Bytes::ZERO) =>
                {
                    (Bytes::MAX, Scope::Everywhere)
                }
                _ if self.is_too_little(now, self.cold(self.least_age())) => nothing,
                // Each page is asked before it goes, so none of the margin need stay.
                (Goal::Manage, _)
                    if self.tracker == Some(TrackerKind::Idle)
                        && (has_begun || cold > Bytes::ZERO) =>
                {
                    let most =
                        window.as_opened().map_or(Bytes::ZERO, |it| it.takeable(age) + it.margin);
                    (most - window.gone(self.usage.held), Scope::Everywhere)
                }
                // What is surely cold goes first: the quiet stretches, or else as much as can come
                // back at the present rate on half the budget.
                (_, Some((share, opened))) => {
                    let affordable =
                        Pages(self.budget.allowance.refaults / 2).bytes().scale(1.0 / share);
                    let scope =
                        if opened.quiet > affordable { Scope::Quiet } else { Scope::Likely };
                    (cold.min(opened.quiet.max(affordable) - window.gone(self.usage.held)), scope)
                }
                (_, None) => (cold, Scope::Likely),
            };
        let bytes = bytes.min(self.room());
        if bytes >= if has_begun { MIN_STEP } else { MIN_RECLAIM } {
            (bytes, scope)
        } else {
            nothing
        }
    }

    pub(super) fn has_offer(&self, now: Duration) -> bool {
        self.offer(now, self.least_age()).0 > Bytes::ZERO
    }

    pub(super) fn needs_lru(&self) -> bool {
        self.settings.goal.evicts() && self.tracker.is_some_and(TrackerKind::needs_lru)
    }

    fn needs_priming(&self) -> bool {
        self.settings.goal.evicts() && self.tracker.is_some_and(TrackerKind::needs_priming)
    }

    pub(super) fn goes_by_address(&self) -> bool {
        self.tracker.is_some_and(TrackerKind::goes_by_address)
    }

    /// Priming comes early, so that its wait overlaps the window's. But it costs a pass over every
    /// page, so there must be a prospect of something to take.
    pub(super) fn should_prime(&self, now: Duration) -> bool {
        let unprimed =
            self.window.as_ref().filter(|it| it.primed_at.is_none() && self.needs_priming());
        let Some(window) = unprimed.filter(|it| it.validity == Validity::Valid) else {
            return false;
        };
        let promising = |reading: &Reading| {
            let cold = window.idle_at_end() - reading.margin;
            cold > reading.margin
                && cold.min(self.room()) >= MIN_RECLAIM
                && !self.is_too_little(now, cold)
                && now >= self.incompressible_until
        };
        // Priming clears the very bits that `referenced` reads, so there it opens the window.
        self.tracker == Some(TrackerKind::Referenced)
            || self.has_offer(now)
            || window.as_opened().is_some_and(promising)
    }

    /// Whether the evictor can tell, at `time`, which pages are old enough.
    pub(super) fn can_evict(&self, time: Duration) -> bool {
        let primed_at = self.window.as_ref().and_then(|window| window.primed_at);
        time >= self.next_step
            && (!self.needs_priming() || primed_at.is_some_and(|at| time >= at + self.least_age()))
    }

    pub fn request(&self, now: Duration) -> Request {
        let whole = |count: u64| huge_size().scale(count as f64);
        let to_measure = match (&self.state, &self.window) {
            (State::Opening, _) => self
                .sample_size()
                .map_or(Bytes::ZERO, |it| it.pages.bytes() + whole(self.whole_to_sample())),
            (State::Priming { may_evict }, Some(window)) if self.needs_lru() => {
                STEP.scale(4.0).min(*may_evict) + whole(window.whole_to_sample)
            }
            (_, window) => whole(window.as_ref().map_or(0, |window| window.whole_to_sample)),
        };
        let has_begun = self.window.as_ref().is_some_and(|window| window.pace.is_some());
        let (pace, priority, speed) =
            (self.pace(), self.settings.limits.priority, self.speed.max(STEP));
        let mut request =
            Request { pace, priority, to_measure, speed, has_begun, ..Request::default() };
        request.prefetch = self.prefetch_request(now);

        let (least_age, mut offered) = (self.least_age(), Bytes::ZERO);
        let is_responsive = self.running.as_ref().is_none_or(|it| now < it.since + 2 * BUSY_ROUND);
        let opened = self.window.as_ref().and_then(|window| window.as_opened());
        let ages = opened.iter().flat_map(|it| it.ages.iter().rev().map(|band| band.at_least));
        let is_ready = is_responsive
            && self.state.has_window()
            && self.pulse.is_none()
            && self.can_evict(now + BUSY_ROUND);
        for age in ages.take_while(|age| is_ready && *age >= least_age) {
            let more = self.offer(now, age).0 - offered;
            request.cold.extend((more > Bytes::ZERO).then_some((age, more)));
            offered += more;
        }
        if pace == Pace::Short
            && self.state.is_active()
            && !matches!(self.state, State::Waking | State::Overflowing)
            && now >= self.incompressible_until
        {
            let current = self.reading().filter(|reading| reading.watched() >= least_age);
            if let Some(reading) = current.as_ref().or(self.previous.as_ref()) {
                let stranded = reading.stranded.min(reading.older_than(least_age));
                let gain = stranded.min(self.room());
                // Only huge pages that are mostly cold are worth the guest's loss of speed.
                if stranded > reading.mixed_huge.scale(0.5) && gain >= MIN_RECLAIM {
                    request.split_gain = gain;
                }
                if is_responsive && self.budget.backing_off(now).is_none() {
                    request.expected =
                        (reading.takeable(least_age) - reading.margin).min(self.room()) - offered;
                }
            }
        }
        Request {
            can_bear: self.can_bear(now),
            may_have_cold: self.may_have_cold(now, &request),
            swapped: self.usage.swapped,
            least_age: self.settings.limits.least_age(),
            ..request
        }
    }

    /// Why a window that has nothing more to offer ends.
    pub(super) fn why_no_more(&self, now: Duration) -> Reason {
        let cold = self.cold(self.least_age());
        let validity = self.window.as_ref().map(|window| window.validity);
        let reading = self.reading().unwrap_or_default();
        let unsure = reading.takeable(self.least_age());
        match self.budget.backing_off(now) {
            Some(reason) => reason,
            None if self.settings.keep_warm => Reason::KeepWarm,
            None if cold < MIN_RECLAIM => match () {
                _ if reading.stranded > reading.margin => Reason::Stranded(reading.stranded),
                _ if unsure >= STEP && !self.is_little(unsure) => Reason::WithinMargin(unsure),
                _ => Reason::NothingCold,
            },
            None if now < self.incompressible_until => Reason::Incompressible,
            None if self.room() < MIN_RECLAIM => Reason::Floor,
            None if validity == Some(Validity::Exhausted) => Reason::Exhausted,
            None => Reason::LittleCold,
        }
    }

    pub fn decision(&self, now: Duration) -> Decision {
        let motive = match self.shortage.clone() {
            Some(Shortage { pool, is_for_prefetch: true, .. }) => Reason::MakingRoom(pool),
            Some(Shortage { pool, .. }) => Reason::Short(pool),
            None => Reason::Idle(self.idle_age()),
        };
        let unmet = self.required().filter(|_| self.grant.has_no_room).map(Reason::NoRoom);
        let held_by = unmet.or(self.budget.backing_off(now));
        let hold = |reason: &Reason| (Action::Hold, reason.clone());
        let (action, reason) = match (&self.state, &held_by, &self.grant.withheld) {
            (State::Dropping, ..) => (Action::Drop, motive),
            (State::Paused | State::Finished(_), ..) => hold(&Reason::LeftAlone),
            (State::Blocked { obstacle, .. }, ..) => hold(&Reason::Blocked(obstacle.clone())),
            (State::Waking, ..) => (Action::Prefetch, self.why_prefetch()),
            (State::Overflowing, ..) => (Action::KeepOut, Reason::Overfull),
            (State::Splitting, ..) => (Action::SplitHuge, motive),
            (State::Collapsing(_), ..) => (Action::Collapse, Reason::ProvedHot),
            (_, Some(reason), _) | (State::Resting { reason, .. }, ..) => hold(reason),
            (State::Settling { .. }, ..) if self.growing_since.is_some() => {
                (Action::Measure, Reason::Growing)
            }
            // A sample's wait for its turn is too short to speak of.
            (_, _, Some(reason)) if *reason != Reason::Queued || self.has_offer(now) => {
                hold(reason)
            }
            (State::Evicting(_) | State::Trimming { .. }, ..) => (Action::Reclaim, motive),
            _ if self.returning_share().is_some() => (Action::Measure, Reason::StillReturning),
            _ => (Action::Measure, Reason::Measuring),
        };
        Decision { action, reason }
    }

    /// The most that the present eviction will take.
    pub fn to_reclaim(&self, now: Duration) -> Bytes {
        self.offer(now, self.least_age()).0
    }
}
