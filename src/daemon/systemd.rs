//! Tells systemd how the daemon is. Without systemd, nothing is sent.

use std::time::{Duration, Instant};

use sd_notify::{NotifyState, notify};

pub struct Systemd {
    ping_every: Option<Duration>,
    pinged: Instant,
}

impl Systemd {
    pub fn new() -> Self {
        let ping_every = sd_notify::watchdog_enabled().map(|limit| limit / 4);
        Self { ping_every, pinged: Instant::now() }
    }

    pub fn ready(&self) {
        let _ = notify(&[NotifyState::Ready]);
    }

    pub fn reloading(&self) {
        let _ = NotifyState::monotonic_usec_now()
            .and_then(|now| notify(&[NotifyState::Reloading, now]));
    }

    /// Call it from the loop itself, so that the watchdog bites if that is stuck.
    pub fn alive(&mut self, summary: impl FnOnce() -> String) {
        if self.ping_every.is_some_and(|every| self.pinged.elapsed() >= every) {
            self.pinged = Instant::now();
            let _ = notify(&[NotifyState::Watchdog, NotifyState::Status(&summary())]);
        }
    }

    pub fn stopping(&self) {
        let _ = notify(&[NotifyState::Stopping]);
    }
}
