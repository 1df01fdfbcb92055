//! What a guest's speed is judged against: a twin with ample memory, which nothing manages.
//!
//! A shared machine's speed drifts by 20% within a minute, far more than is being looked for. So
//! guests and twins take short turns on the same CPUs.

use std::time::Duration;

use anyhow::{Context, Result};

use super::context::{Role, RunContext};
use super::guests::{Guests, spec};
use super::pinning::{cpus_for, on_cpus};
use crate::bench::experiment::trial::Chase;
use crate::linux::signals::Stop;
use crate::load::guest::{Backing, Guest, GuestSpec};

pub const TURN: Duration = Duration::from_millis(125);

/// They run only in their turns.
pub struct Twins {
    guests: Vec<Guest>,
    duty: f64,
}

/// A guest's speed, and its twin's.
#[derive(Clone, Copy, Default)]
pub struct Pair {
    pub own: f64,
    pub twin: f64,
}

/// The guests' speed over their twins', all together.
pub fn ratio(pairs: &[Pair]) -> f64 {
    pairs.iter().map(|pair| pair.own).sum::<f64>() / pairs.iter().map(|pair| pair.twin).sum::<f64>()
}

impl Twins {
    pub fn start(chase: &Chase, pages: Backing, count: usize, stop: &Stop) -> Result<Self> {
        let start = |at: usize| {
            let (name, alike) = (Some(Role::Twin.name(at as u32 + 1)), spec(chase, at as u32 + 1));
            let command = GuestSpec { name, pages, duty: 0.0, ..alike }.command();
            let mut guest = on_cpus(&cpus_for(chase, at)?, || Guest::start(command))?;
            guest.wait_ready(stop).map(|_| guest)
        };
        let guests = (0..count).map(start).collect::<Result<_>>().context("cannot start a twin")?;
        Ok(Self { guests, duty: chase.guest.duty })
    }

    /// Runs the first `count` for one turn, and gives their speeds.
    fn turn(&mut self, count: usize, length: Duration, stop: &Stop) -> Result<Vec<f64>> {
        let running = self.guests.get_mut(..count).context("a guest has no twin")?;
        running.iter_mut().try_for_each(|twin| twin.set_duty(self.duty))?;
        let first: Vec<_> = running.iter_mut().map(Guest::hops).collect::<Result<_>>()?;
        stop.sleep(length)?;
        let since = |(twin, first): (&mut Guest, _)| Ok(twin.hops()?.since(first));
        let speeds = running.iter_mut().zip(&first).map(since).collect();
        running.iter_mut().try_for_each(|twin| twin.set_duty(0.0))?;
        speeds
    }

    /// Lets the guests run for `time` in all. Their controller is stopped whenever they are, so
    /// that none of its work falls on the twins.
    pub fn alternate(
        &mut self,
        context: &mut RunContext,
        guests: &mut Guests,
        time: Duration,
    ) -> Result<Vec<Pair>> {
        in_turns(time, |length| {
            let own = guests.watch(context, length)?;
            context.hold_controller(true)?;
            guests.set_duty(context, 0.0)?;
            let twins = self.turn(own.len(), length, context.session.stop)?;
            guests.set_duty(context, self.duty)?;
            context.hold_controller(false)?;
            Ok((own, twins))
        })
    }

    /// The first twin's speed over that of the first of `others`.
    pub fn against(&mut self, others: &mut Self, time: Duration, stop: &Stop) -> Result<f64> {
        let both = |length| Ok((self.turn(1, length, stop)?, others.turn(1, length, stop)?));
        Ok(ratio(&in_turns(time, both)?))
    }
}

/// The mean speeds over turns that add up to `time` for each side.
fn in_turns(
    time: Duration,
    mut both: impl FnMut(Duration) -> Result<(Vec<f64>, Vec<f64>)>,
) -> Result<Vec<Pair>> {
    let turns = time.div_duration_f64(TURN).ceil().max(1.0);
    let mut pairs = Vec::new();
    for _ in 0..turns as u64 {
        let (own, twins) = both(time.div_f64(turns))?;
        pairs.resize(own.len(), Pair::default());
        for (pair, (own, twin)) in pairs.iter_mut().zip(own.into_iter().zip(twins)) {
            (pair.own, pair.twin) = (pair.own + own / turns, pair.twin + twin / turns);
        }
    }
    Ok(pairs)
}
