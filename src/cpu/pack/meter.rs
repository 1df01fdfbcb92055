//! One thread's demand, tick by tick.

use std::io;
use std::time::Duration;

use crate::cpu::policy::Demand;
use crate::linux::process::Pid;
use crate::linux::schedstat::{Schedstat, Times};

/// A thread that ran for longer than this when it got a CPU had been starved, and was not idle.
const LEAST_BUSY: Duration = Duration::from_millis(2);

pub struct Meter {
    schedstat: Schedstat,
    counted: Times,
    latest: Times,
    /// How long it ran or waited between the last two readings.
    pub runnable: Duration,
    /// What to report for the tick in which the thread was found.
    first: Option<Demand>,
}

impl Meter {
    /// A thread that is `runnable` when found counts as busy for that tick. Threads too
    /// short-lived to be read twice are thereby sampled instead.
    pub fn start(tid: Pid, runnable: bool) -> io::Result<Self> {
        let schedstat = Schedstat::open(tid)?;
        let counted = schedstat.read().ok_or(io::ErrorKind::NotFound)?;
        let first = Demand { running: if runnable { 1.0 } else { 0.0 }, waiting: 0.0 };
        Ok(Self {
            schedstat,
            counted,
            latest: counted,
            runnable: Duration::ZERO,
            first: Some(first),
        })
    }

    pub fn is_alive(&self) -> bool {
        self.schedstat.read().is_some()
    }

    /// The demand over the last `elapsed`; `None` once the thread has exited. A `late` reading
    /// follows ticks that had none.
    pub fn read(&mut self, elapsed: Duration, late: bool) -> Option<Demand> {
        if let Some(first) = self.first.take() {
            return Some(first);
        }
        let before = std::mem::replace(&mut self.latest, self.schedstat.read()?);
        let runnable = |times: Times| times.running + times.waiting;
        self.runnable = runnable(self.latest).saturating_sub(runnable(before));
        Some(count(&mut self.counted, self.latest, elapsed, late))
    }

    /// Whether part of a long wait is kept for the next reading.
    pub fn is_behind(&self) -> bool {
        self.counted.waiting < self.latest.waiting
    }
}

/// A long wait shows all at once, when it ends. What does not fit this tick is kept for the next,
/// so that a starved thread reads as the lasting demand that it is.
fn count(counted: &mut Times, total: Times, elapsed: Duration, late: bool) -> Demand {
    let running = total.running.saturating_sub(counted.running).min(elapsed);
    let waiting = total.waiting.saturating_sub(counted.waiting).min(elapsed - running);
    // An idle thread's many short waits, read all at once, must not pass for a surge.
    let was_idle = late && running < LEAST_BUSY;
    *counted = if was_idle { total } else { Times { waiting: counted.waiting + waiting, ..total } };
    let share = |time: Duration| time.div_duration_f64(elapsed.max(Duration::from_nanos(1)));
    Demand { running: share(running), waiting: share(waiting) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_is_spread_over_the_ticks_that_follow() {
        let millis = Duration::from_millis;
        let total = Times { running: millis(25), waiting: millis(100) };
        let mut counted = Times::default();
        let waits = [(); 4].map(|()| count(&mut counted, total, millis(50), false).waiting);
        assert_eq!(waits, [0.5, 1.0, 0.5, 0.0]);
    }

    #[test]
    fn a_late_reading_keeps_the_wait_of_a_starved_thread_but_not_of_an_idle_one() {
        let millis = Duration::from_millis;
        for (ran, next_tick) in [(20, 1.0), (1, 0.0)] {
            let total = Times { running: millis(ran), waiting: millis(400) };
            let mut counted = Times::default();
            count(&mut counted, total, millis(50), true);
            assert_eq!(count(&mut counted, total, millis(50), false).waiting, next_tick);
        }
    }
}
