//! When a target's threads are looked at. The less CPU it uses, the less often, so that an idle guest
//! costs one look at its clock however many vCPUs it has.

use std::time::Duration;

/// Threads are read once the target has run this long. Their counters keep what happened
/// meanwhile, so running is counted late but in full. A surge passes this within its first tick.
const READ_AFTER_RUNNING: Duration = Duration::from_millis(1);
/// How often masks are read, to notice what others have changed.
pub const CHECK_EVERY: Duration = Duration::from_secs(1);
/// No mask matters to a target that has run for less than this since its last check.
const CHECK_AFTER_RUNNING: Duration = Duration::from_millis(20);
const FULL_CHECK_EVERY: Duration = Duration::from_secs(30);

/// What to do in a tick. Each takes in those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    Nothing,
    Demand,
    /// New threads, and masks.
    Check,
    /// Each thread's cpuset too.
    FullCheck,
}

#[derive(Default)]
pub struct Pace {
    cpu_time_at_reading: Duration,
    cpu_time_at_check: Duration,
    next_check: Duration,
    next_full_check: Duration,
}

impl Pace {
    /// `cpu_time` is all that the target has used; `None` where that is not known.
    pub fn due(&mut self, now: Duration, cpu_time: Option<Duration>) -> Due {
        let has_run = |since, long| cpu_time.is_none_or(|total| total.abs_diff(since) >= long);
        let due = match () {
            () if now >= self.next_full_check => Due::FullCheck,
            () if now >= self.next_check
                && has_run(self.cpu_time_at_check, CHECK_AFTER_RUNNING) =>
            {
                Due::Check
            }
            () if has_run(self.cpu_time_at_reading, READ_AFTER_RUNNING) => Due::Demand,
            () => return Due::Nothing,
        };
        // Jittered, so that many targets are not all checked in the same tick.
        let within = |period: Duration| now + period.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.cpu_time_at_reading = cpu_time.unwrap_or_default();
        if due >= Due::Check {
            (self.next_check, self.cpu_time_at_check) =
                (within(CHECK_EVERY), self.cpu_time_at_reading);
        }
        if due == Due::FullCheck {
            self.next_full_check = within(FULL_CHECK_EVERY);
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::pack::TICK;

    /// What is due in each tick of a minute, given the share of a CPU that is used in each.
    fn minute(share: impl Fn(u32) -> f64) -> Vec<Due> {
        let (mut pace, mut used) = (Pace::default(), Duration::ZERO);
        let tick = |tick| {
            used += TICK.mul_f64(share(tick));
            pace.due(TICK * tick, Some(used))
        };
        (0..1200).map(tick).collect()
    }

    #[test]
    fn an_idle_target_is_seldom_read_but_never_forgotten() {
        let dues = minute(|_| 0.001);
        assert!(dues.iter().filter(|due| **due > Due::Nothing).count() <= 75);
        assert!(minute(|_| 0.0).chunks_exact(601).all(|dues| dues.contains(&Due::FullCheck)));
    }

    #[test]
    fn a_surge_is_read_from_its_first_tick_and_checked_every_second() {
        let dues = minute(|tick| if tick < 601 { 0.0 } else { 0.05 });
        assert!(dues[601..].iter().all(|due| *due >= Due::Demand));
        assert!(dues[601..].windows(22).all(|dues| dues.iter().any(|due| *due >= Due::Check)));
    }
}
