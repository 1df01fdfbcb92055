//! What probing costs the guest: a write and a fault for each page that was hot after all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::linux::process::Process;
use crate::memory::gauge::resident;
use crate::units::Bytes;

/// At 10 to 20 µs each, these take at most 2% of one vCPU. It also caps the writes that are wasted.
const FAULTS_PER_SECOND: f64 = 1000.0;
/// How far ahead that budget may be spent.
const BURST: Duration = Duration::from_secs(1);

pub struct Cost {
    process: Arc<Process>,
    window: Duration,
    /// While probed pages may still come back: until when, and the resident size if none does.
    expecting: Option<(Instant, Bytes)>,
    untaken: u64,
    /// When the faults so far are paid for.
    paid_up: Instant,
}

impl Cost {
    pub fn new(process: Arc<Process>, window: Duration) -> Self {
        Self { process, window, expecting: None, untaken: 0, paid_up: Instant::now() }
    }

    /// Goes by the resident size, since a fault from the swap cache shows in no counter of its own.
    fn settle(&mut self) {
        let Some((until, expected)) = self.expecting.take() else { return };
        let (now, resident) = (Instant::now(), resident(&self.process));
        let faults = (resident - expected).pages().0;
        self.untaken += faults;
        self.paid_up =
            self.paid_up.max(now) + Duration::from_secs_f64(faults as f64 / FAULTS_PER_SECOND);
        // A guest that grows is no reason to stop for longer than it takes to look again.
        self.paid_up = self.paid_up.min(now + self.window.max(10 * BURST));
        self.expecting = (now < until).then_some((until, resident));
    }

    pub fn before_probing(&mut self) {
        self.settle();
        self.expecting = Some((Instant::now() + self.window, resident(&self.process)));
    }

    pub fn after_probing(&mut self, put_out: Bytes) {
        self.expecting = self.expecting.map(|(until, resident)| (until, resident - put_out));
    }

    pub fn take_faults(&mut self) -> u64 {
        self.settle();
        std::mem::take(&mut self.untaken)
    }

    /// How long probing must wait for its budget.
    pub fn overspent(&mut self) -> Option<Duration> {
        self.settle();
        let owed = self.paid_up.saturating_duration_since(Instant::now());
        (owed > BURST).then(|| owed - BURST / 2)
    }
}
