//! Accounts for each command, and takes in its report.

use std::time::Duration;

use super::{COMMAND_TIMEOUT, Lifecycle, Running, State};
use crate::budget::Allowance;
use crate::grant::Pace;
use crate::limits::{BUSY_ROUND, MAX_WINDOWS, POLL, SHORT_RATE, STEP, WAKE_ROUND};
use crate::model::{Command, Findings, Moved, Need, Outcome, Report, Usage};
use crate::obstacle::Obstacle;
use crate::pulse::PulseCommand;
use crate::reason::Action;
use crate::units::Bytes;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(16);
/// If zram keeps more than this share of what it is given, swapping gains next to nothing.
const MAX_KEPT_SHARE: f64 = 0.9;

impl Lifecycle {
    pub(super) fn start(&mut self, now: Duration, command: Command) -> Command {
        let bytes = match command {
            Command::Evict(bytes) if self.known.findings.by_lists => bytes,
            _ => command.may_write(),
        };
        self.running = Some(Running { since: now, command, bytes, pace: self.grant.pace });
        self.writes[self.grant.pace as usize] += bytes.0 as i64;
        match command {
            Command::Scan(scan) => {
                (self.known.terms, self.grant.to_scan) =
                    (Some(scan.terms), self.grant.to_scan - bytes);
            }
            Command::Evict(bytes) | Command::KeepOut { most: bytes, .. } => {
                self.grant.to_evict -= bytes
            }
            Command::Prefetch(bytes, _) => self.grant.to_prefetch -= bytes,
            _ => {}
        }
        if matches!(command, Command::Prefetch(..))
            || matches!(command, Command::Scan(it) if it.has_returns)
        {
            self.known.unharvested = (Bytes::ZERO, now);
        }
        (self.wake_at, self.surge_at) = (now + COMMAND_TIMEOUT, None);
        command
    }

    pub(super) fn take_report(&mut self, now: Duration, running: Running, report: Report) {
        let Report { outcome, mut usage, moved, tracker } = report;
        // Many guests write zeros to each page that they give, which reads it from swap.
        if self.pulse.is_some() || self.is_migrating() {
            (usage.faults, usage.returned) = Default::default();
        } else {
            let filled = |it: &Usage| it.mapped + it.swapped + it.dropped;
            // The table counts the use of what was read ahead.
            let has_guesses = self.known.findings.guessed > Bytes::ZERO;
            let returned = if has_guesses { Bytes::ZERO } else { usage.returned };
            self.known.unconfirmed += (filled(&usage) - filled(&self.known.usage))
                + returned.max(crate::units::Pages(usage.faults.refaults).bytes());
        }
        self.known.tracker = tracker.or(self.known.tracker);
        self.note_moved(now, running, moved, &usage);
        // What others have put in swap since the last reading hides what has come back.
        if running.command == Command::Poll
            && usage.swapped > self.known.usage.swapped
            && now < self.swap_ins_until
        {
            self.surge_at = self.may_wake().then_some(now + WAKE_ROUND);
        }
        self.note_harm(now, &usage, moved.written);
        self.note_usage(now, running.command, usage);
        match (running.command, outcome) {
            (Command::Pulse(command), outcome) => self.take_pulse(now, command, outcome),
            (Command::Attach(plan), Outcome::Attached { pools, findings }) => {
                let known = &mut self.known;
                known.untracked = usage.mapped - findings.footprint.resident - findings.overhead;
                (known.plan, known.pools, known.findings) = (Some(plan), pools, *findings);
                (known.checked_at, known.latest, known.settled_at, known.unconfirmed) =
                    Default::default();
                self.drops.restart(known.findings.windows);
                (self.state, self.filled) =
                    (State::Settling { since: now }, usage.mapped + usage.swapped);
            }
            (_, Outcome::Checked(conditions)) => {
                (self.known.conditions, self.known.checked_at) = (conditions, Some(now));
                self.known.taken_in += std::mem::take(&mut self.known.unconfirmed);
            }
            (_, Outcome::Located { pools, is_migrating }) => {
                self.take_location(pools, is_migrating)
            }
            (_, Outcome::KeptOut(set)) => self.take_kept_out(now, running, set),
            (_, Outcome::Found(findings)) => self.take_findings(now, running, moved, *findings),
            _ => {}
        }
    }

    fn note_usage(&mut self, now: Duration, command: Command, usage: Usage) {
        let (limits, known) = (self.settings.limits, &self.known);
        let elapsed = now.saturating_sub(known.reported_at);
        // Nobody has watched it until it is attached.
        if known.plan.is_some() && !matches!(command, Command::Attach(_)) {
            self.load.add(
                elapsed,
                usage.user_time.saturating_sub(known.usage.user_time),
                limits.cold_after,
            );
        }
        let hot = known
            .latest
            .as_ref()
            .or(self.settled())
            .map(|it| it.younger_than(it.watched().min(limits.cold_after)));
        let is_short = self.shortage.is_some() || !self.settings.goal.is_continuous();
        // Faults before a single reclaim has begun are none of its doing.
        let is_ours = self.settings.goal.is_continuous() || self.evicted > Bytes::ZERO;
        let allowance = Allowance {
            limits,
            busy_vcpus: self.load.vcpus(),
            hot: hot.unwrap_or_default(),
            is_short,
        };
        let was_spent = self.budget.is_spent();
        self.budget.spend(now, &if is_ours { usage } else { Usage::default() }, allowance);
        if self.budget.is_spent() && !was_spent {
            self.learn_from_wake(now, Bytes::MAX);
        }
        // What overflow keeps out would be taken for a wake.
        if self.state != State::Overflowing {
            self.note_returns(now, &usage);
        }
        self.faults += usage.faults;
        self.known.unharvested.0 +=
            usage.returned + crate::units::Pages(usage.faults.own_faults).bytes();
        (self.known.usage, self.known.reported_at) = (usage, now);
    }

    fn note_moved(&mut self, now: Duration, running: Running, moved: Moved, usage: &Usage) {
        let (Running { command, bytes, pace, since }, Moved { written, evicted, kept, .. }) =
            (running, moved);
        self.writes[pace as usize] += written.0 as i64 - bytes.0 as i64;
        let progress = written.max(evicted).max(moved.split);
        // What was not used is given back, unless there was no way to use any of it.
        let refund = |granted: Bytes, asked: Bytes, used: Bytes| granted + asked - used;
        match command {
            _ if pace != self.grant.pace => {}
            Command::Scan(_) => {
                self.grant.to_scan = refund(self.grant.to_scan, bytes, written.max(moved.split))
            }
            Command::KeepOut { .. } => {
                self.grant.to_evict = refund(self.grant.to_evict, bytes, written)
            }
            Command::Evict(asked) => {
                self.grant.to_evict = refund(self.grant.to_evict, asked, progress)
            }
            _ => {}
        }
        self.known.conditions.swap_room -= written;
        self.evicted += evicted;
        if evicted > Bytes::ZERO {
            self.asleep.get_or_insert((now, self.evicted - evicted));
        }
        // The kernel goes on unmapping until it has freed what it was asked for, which on a slow
        // disk is much later.
        let overshot =
            if matches!(command, Command::KeepOut { .. }) { Bytes::ZERO } else { written };
        self.overshoot =
            (self.overshoot + overshot).min(self.known.conditions.protected - usage.mapped);
        self.compressed = (self.compressed.0 + written, self.compressed.1 + kept);
        let is_evidence = self.compressed.0 >= STEP.max(self.filled.scale(1.0 / 16.0));
        if is_evidence && self.compressed.1 > self.compressed.0.scale(MAX_KEPT_SHARE) {
            self.not_before.taking = now + self.settings.limits.cold_after * MAX_WINDOWS;
        }
        let ahead = if matches!(command, Command::Prefetch(_, Need::Expected)) {
            moved.read
        } else {
            Bytes::ZERO
        };
        let actions = [
            (ahead, Action::Prefetch),
            (moved.collapsed, Action::Collapse),
            (moved.split, Action::SplitHuge),
            (evicted, Action::Reclaim),
        ];
        if command != Command::Check {
            self.did = actions.into_iter().find(|it| it.0 > Bytes::ZERO).map(|it| it.1);
        }
        if matches!(command, Command::Evict(_)) || progress >= STEP.scale(0.5) {
            // Freeing what an earlier daemon has left on standby must not pass over a pulse.
            let only_frees =
                evicted > Bytes::ZERO && written == Bytes::ZERO && pace == Pace::AtEase;
            self.pace = self.pace.max((!only_frees).then_some(pace));
            let took = now.saturating_sub(since).as_secs_f64().max(1e-3);
            // Weighted by time, so that one slow step counts for more than many quick ones.
            let weight = (took / BUSY_ROUND.as_secs_f64()).min(1.0);
            self.speed = self.speed.scale(1.0 - weight)
                + progress.scale(1.0 / took).min(SHORT_RATE).scale(weight);
        }
    }

    fn take_findings(&mut self, now: Duration, running: Running, moved: Moved, findings: Findings) {
        /// For the kernel's writes to end, after a step that it could not take.
        const STALL_PAUSE: Duration = Duration::from_millis(20);
        let (before, cold_after) = (&self.known.findings, self.settings.limits.cold_after);
        if findings.windows != before.windows {
            let usage = self.known.usage;
            (self.known.latest, self.compressed, self.filled) =
                (None, Default::default(), usage.mapped + usage.swapped);
            self.idle_age.decay(now, cold_after);
        }
        if let Some(reading) = &findings.reading {
            (self.known.latest, self.retry_after) = (Some(reading.clone()), Duration::ZERO);
            if reading.watched() >= self.idle_age() {
                (self.known.settled, self.growing_since) = (Some(reading.clone()), None);
                self.known.settled_at = Some(now);
            }
        }
        let has_moved = moved != Moved::default();
        self.known.is_stuck = false;
        match running.command {
            Command::Release => self.known.terms = None,
            // It could not use what it was granted, so it waits for the next round.
            Command::Scan(scan) if !has_moved && findings == *before => {
                self.grant.to_scan = Bytes::ZERO;
                // A sample is written all at once, and in pages of 64 KiB it is more than a step.
                let needed =
                    (findings.to_sample + findings.to_probe).min(STEP).max(findings.to_sample);
                self.known.is_stuck = scan.may_write >= needed.min(scan.room);
            }
            Command::Evict(_) if !has_moved && findings.by_lists => {
                self.not_before.step = now + STALL_PAUSE
            }
            _ => {}
        }
        if matches!(running.command, Command::Scan(_)) && moved.written == Bytes::ZERO {
            let pause = now.saturating_sub(running.since) * findings.pause_factor;
            self.not_before.step = self.not_before.step.max(now + pause.min(POLL));
        }
        if findings.cold + findings.expected + findings.to_probe == Bytes::ZERO {
            self.pace = None;
        }
        self.wakes.total.used = findings.guesses_used.max(self.wakes.total.used);
        self.known.findings = findings;
        if let Command::Prefetch(most, need) = running.command {
            self.take_prefetch(now, running.since, (most, need), moved.read);
        }
    }

    pub(super) fn block(&mut self, now: Duration, command: Command, obstacle: Obstacle) {
        let has_lost_worker =
            matches!(obstacle, Obstacle::WorkerPanicked(_) | Obstacle::WorkerHung);
        if command == Command::Release || has_lost_worker {
            self.known.terms = None;
        }
        if matches!(command, Command::Locate | Command::Prefetch(..)) || has_lost_worker {
            (self.prefetch, self.not_before.prefetch) =
                (None, now + FIRST_RETRY.max(self.retry_after));
            self.overshoot = Bytes::ZERO;
        }
        if command == Command::Pulse(PulseCommand::End) {
            self.not_before.pulse_end = now + FIRST_RETRY;
        }
        if obstacle == Obstacle::Migrating {
            self.note_migration();
        }
        if command == Command::Poll {
            self.known.reported_at = now;
        }
        (self.known.plan, self.did) = (None, None);
        // The first obstacle is the cause of any that releasing or polling meets.
        if !matches!(command, Command::Release | Command::Poll)
            || !matches!(self.state, State::Blocked { .. })
        {
            self.retry_after = (self.retry_after * 2).clamp(FIRST_RETRY, LONGEST_RETRY);
            self.state = State::Blocked { obstacle, retry_at: now + self.retry_after };
        }
    }
}
