//! Guests that replay traces arrive one by one in a fixed amount of memory. How many fit?
//!
//! A guest too many may take minutes to show, and more have come by then. So once any guest waits
//! too long, the latest leave one by one, until the rest get through a whole window.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::context::RunContext;
use super::guests::Guests;
use crate::bench::experiment::trial::{ReplayArrivals, Replays};
use crate::bench::figures;
use crate::load::guest::Waits;
use crate::text::counted;

const READS_IN_WINDOW: u32 = 60;

pub fn run(context: &mut RunContext, replays: &Replays, rule: ReplayArrivals) -> Result<()> {
    let mut watch = Watch { replays, rule, guests: Guests::default(), recent: Vec::new() };
    context.begin_measuring()?;
    let mut breach = None;
    for (at, (_, spec)) in replays.guests.iter().enumerate() {
        let next = Instant::now() + rule.every;
        watch.guests.start_spec(context, spec, 0.0)?;
        watch.guests.wait_ready(context, at, Duration::MAX)?;
        watch.recent.push(watch.no_waits());
        breach = watch.until(context, next)?;
        if breach.is_some() {
            break;
        }
    }
    let mut remark = format!("all {} guests fit, so more might have", replays.guests.len());
    loop {
        if let Some(breach) = breach {
            remark = format!("with {}, {breach}", counted(watch.recent.len(), "guest"));
            watch.remove_latest(context)?;
        }
        if watch.recent.is_empty() {
            break;
        }
        breach = watch.until(context, Instant::now() + rule.window)?;
        if breach.is_none() {
            break;
        }
    }

    context.run.remark = Some(remark);
    context.record(figures::GUESTS_FIT, watch.recent.len() as f64);
    // With no guest left these are not numbers, and such a figure is dropped.
    let worst = |of: fn(&RecentWaits) -> f64| watch.recent.iter().map(of).fold(f64::NAN, f64::max);
    context.record(figures::WAITED, 100.0 * worst(RecentWaits::share));
    context.record(figures::LONGEST_WAIT, worst(RecentWaits::longest));
    watch.guests.verify(context)
}

struct Watch<'a> {
    replays: &'a Replays,
    rule: ReplayArrivals,
    guests: Guests,
    /// One for each guest that is running.
    recent: Vec<RecentWaits>,
}

impl Watch<'_> {
    fn no_waits(&self) -> RecentWaits {
        RecentWaits::new(self.rule.window, self.replays.speed_up)
    }

    /// Ends early if a guest waits too long, and says how.
    fn until(&mut self, context: &mut RunContext, end: Instant) -> Result<Option<String>> {
        loop {
            let left = end.saturating_duration_since(Instant::now());
            context.session.stop.sleep(left.min(self.rule.window / READS_IN_WINDOW))?;
            context.check()?;
            for (at, waits) in self.guests.waits(context)?.into_iter().enumerate() {
                self.recent[at].add(Instant::now(), waits);
                if let Some(how) = self.recent[at].breach(&self.rule) {
                    let role = self.replays.guests[at].0;
                    return Ok(Some(format!("guest {} ({role}) waited {how}", at + 1)));
                }
            }
            if Instant::now() >= end {
                let percents = Vec::from_iter(self.recent.iter().map(|it| 100.0 * it.share()));
                tracing::debug!("the guests have waited, in percent: {percents:.2?}");
                return Ok(None);
            }
        }
    }

    /// The rest get one interval to take their memory back, which does not count against them.
    fn remove_latest(&mut self, context: &mut RunContext) -> Result<()> {
        self.guests.remove_latest();
        context.session.stop.sleep(self.rule.every)?;
        let staying = self.guests.waits(context)?;
        self.recent = staying.iter().map(|_| self.no_waits()).collect();
        Ok(())
    }
}

/// One guest's waits in the last window.
struct RecentWaits {
    window: Duration,
    speed_up: u32,
    periods: VecDeque<(Instant, Waits)>,
}

impl RecentWaits {
    fn new(window: Duration, speed_up: u32) -> Self {
        Self { window, speed_up, periods: VecDeque::new() }
    }

    fn add(&mut self, now: Instant, waits: Waits) {
        self.periods.retain(|(ended, _)| now - *ended < self.window);
        self.periods.push_back((now, waits));
    }

    /// Of the whole window, by the trace's clock. A newcomer's first wait would else be most of
    /// its time.
    fn share(&self) -> f64 {
        let seconds: f64 = self.periods.iter().map(|(_, waits)| waits.period_seconds).sum();
        seconds / (self.window * self.speed_up).as_secs_f64()
    }

    fn longest(&self) -> f64 {
        self.periods.iter().map(|(_, waits)| waits.period_longest_seconds).fold(0.0, f64::max)
    }

    fn breach(&self, rule: &ReplayArrivals) -> Option<String> {
        if self.longest() > rule.longest_wait.as_secs_f64() {
            return Some(format!("{:.2} s at once", self.longest()));
        }
        let share = self.share();
        (share >= rule.most_waited).then(|| format!("{:.2}% of the time", 100.0 * share))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After waits of these lengths, one a minute, on a clock 10 times as fast.
    fn breach(lengths: &[f64]) -> Option<String> {
        let [every, window, longest_wait] = [6, 30, 2].map(Duration::from_secs);
        let (mut recent, began) = (RecentWaits::new(window, 10), Instant::now());
        for (minute, &length) in (0..).zip(lengths) {
            let waits = Waits {
                period_seconds: length,
                period_longest_seconds: length,
                ..Waits::default()
            };
            recent.add(began + every * minute, waits);
        }
        recent.breach(&ReplayArrivals { every, window, most_waited: 0.01, longest_wait })
    }

    #[test]
    fn a_guest_fits_by_its_longest_wait_and_by_its_waits_in_one_window() {
        assert_eq!(breach(&[1.9]), None);
        assert_eq!(breach(&[2.1]).unwrap(), "2.10 s at once");
        assert_eq!(breach(&[1.8, 0.0, 0.0, 0.0, 1.8]).unwrap(), "1.20% of the time");
        assert_eq!(breach(&[1.8, 0.0, 0.0, 0.0, 0.0, 1.8]), None);
    }
}
