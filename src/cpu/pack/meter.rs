//! One thread's demand, tick by tick.

use std::io;
use std::time::Duration;

use crate::cpu::policy::Demand;
use crate::linux::process::Pid;
use crate::linux::schedstat::{Schedstat, Times};

pub struct Meter {
    schedstat: Schedstat,
    counted: Times,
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
        Ok(Self { schedstat, counted, first: Some(first) })
    }

    pub fn is_alive(&self) -> bool {
        self.schedstat.read().is_some()
    }

    /// The demand over the last `elapsed`; `None` once the thread has exited.
    pub fn read(&mut self, elapsed: Duration) -> Option<Demand> {
        if let Some(first) = self.first.take() {
            return Some(first);
        }
        Some(count(&mut self.counted, self.schedstat.read()?, elapsed))
    }
}

/// A long wait shows all at once, when it ends. What does not fit this tick is kept for the next,
/// so that a starved thread reads as the lasting demand that it is.
fn count(counted: &mut Times, total: Times, elapsed: Duration) -> Demand {
    let running = total.running.saturating_sub(counted.running).min(elapsed);
    let waiting = total.waiting.saturating_sub(counted.waiting).min(elapsed - running);
    *counted = Times { running: total.running, waiting: counted.waiting + waiting };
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
        let waits = [(); 4].map(|()| count(&mut counted, total, millis(50)).waiting);
        assert_eq!(waits, [0.5, 1.0, 0.5, 0.0]);
    }
}
