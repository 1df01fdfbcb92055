//! Dropping: a pulse of the guest's balloon, before its cold memory is swapped.

use super::*;

/// What its pulses have done.
#[derive(Clone, Debug, Default)]
pub struct Drops {
    pub pulses: u64,
    pub total: Bytes,
    /// When the last attempt ended, what it dropped, and why it ended.
    pub last: Option<(Duration, Bytes, PulseEnd)>,
    /// What was still dropped after the last, and what the guest then held in memory and in swap.
    outstanding: (Bytes, Bytes),
    not_before: Duration,
}

impl Drops {
    /// What the guest has not filled again, now that it holds `filled`.
    pub fn still_dropped(&self, filled: Bytes) -> Bytes {
        self.outstanding.0 - (filled - self.outstanding.1)
    }

    pub(super) fn hold_until(&mut self, time: Duration) {
        self.not_before = self.not_before.max(time);
    }
}

impl Lifecycle {
    /// Once a window, when it has shown enough cold memory, and before any of that is swapped.
    pub(super) fn try_to_drop(&mut self, now: Duration) -> Option<Next> {
        let (age, Settings { goal, balloon, .. }) = (self.least_age(), self.settings);
        let window = self.window.as_ref().filter(|it| {
            it.validity == Validity::Valid && it.pace.is_none() && it.pulsed_at.is_none()
        })?;
        let reading =
            self.reading().filter(|_| balloon && goal.evicts() && now >= self.drops.not_before)?;
        let cold = (reading.older_than(age) - reading.margin).min(self.room());
        if cold < MIN_DROP || self.is_too_little(now, cold) {
            return None;
        }
        let Footprint { resident, swapped, .. } = window.as_opened()?.footprint;
        let grown = self.usage.held - window.held_at_open;
        let hot = reading.younger_than(age) + reading.margin + grown;
        let mut pulse = Pulse::new(Aim { hot, cold, filled: resident + swapped, swapped });
        if grown > MIN_DROP + resident.scale(1.0 / 8.0) {
            pulse.stop(PulseEnd::Booting);
        }
        self.window.iter_mut().for_each(|it| it.pulsed_at = Some(now));
        self.pulse = Some(pulse);
        Some(Next::Enter(State::Dropping))
    }

    /// Whatever else is to happen, the guest gets its size back first.
    pub(super) fn decide_pulse(&mut self, now: Duration) -> Option<Next> {
        let Settings { goal, balloon, .. } = self.settings;
        let (room, is_checked) = (self.room(), self.is_checked(now));
        let is_wanted =
            self.state == State::Dropping && balloon && goal.evicts() && self.required().is_none();
        let pulse = self.pulse.as_mut()?;
        if !is_wanted {
            pulse.stop(PulseEnd::Interrupted);
        }
        Some(match pulse.next(now, room) {
            PulseNext::Run(PulseCommand::End) if now < self.next_release => {
                Next::Wait(self.next_release)
            }
            PulseNext::Run(PulseCommand::Begin | PulseCommand::Shrink(_)) if !is_checked => {
                Next::Run(Command::Check)
            }
            PulseNext::Run(command) => Next::Run(Command::Pulse(command)),
            PulseNext::Wait(until) => Next::Wait(until),
        })
    }

    pub(super) fn take_pulse(&mut self, now: Duration, command: PulseCommand, outcome: Outcome) {
        match outcome {
            Outcome::Balloon(balloon) => {
                self.pulse.iter_mut().for_each(|it| it.take(now, command, balloon.clone()))
            }
            Outcome::Dropped { bytes, filled } => {
                let end =
                    self.pulse.take().and_then(|it| it.end().cloned()).unwrap_or(PulseEnd::Done);
                // The guest touches what it gives, so a look that fell due meanwhile would find the
                // sample in use. The rest is swapped on the reading from before.
                if let Some(window) = &mut self.window {
                    window.opened += now - window.pulsed_at.unwrap_or(now);
                }
                let (drops, window) = (&mut self.drops, self.settings.limits.cold_after);
                if matches!(end, PulseEnd::Harm | PulseEnd::NoAnswer | PulseEnd::Resized) {
                    drops.hold_until(now + window * MAX_WINDOWS);
                }
                if bytes > Bytes::ZERO {
                    drops.outstanding = (drops.still_dropped(filled + bytes) + bytes, filled);
                    (drops.pulses, drops.total) = (drops.pulses + 1, drops.total + bytes);
                }
                drops.last = Some((now, bytes, end));
            }
            _ => {}
        }
    }

    pub fn drops(&self) -> &Drops {
        &self.drops
    }
}
