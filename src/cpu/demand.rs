//! Turns a noisy stream of CPU use into the room to provide: up at once, down slowly.

use std::collections::VecDeque;
use std::ops::AddAssign;
use std::time::Duration;

/// Room beyond the demand, so that a full set of cores is widened before anything queues.
pub const HEADROOM: f64 = 1.125;

/// A level of demand is a surge, not two bursts colliding, once this many samples show it.
const SURGE_SAMPLES: usize = 3;
const AVERAGE_OVER: Duration = Duration::from_secs(1);
/// How long the highest demand is provided for after it has passed.
const PEAK_WINDOW: Duration = Duration::from_secs(8);
/// How long to watch before the first forecast.
const WARM_UP: Duration = Duration::from_secs(3);
/// A narrowing that is taken back this soon was a mistake.
const BACKOFF_IF_WIDENED_WITHIN: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
/// Work that has grown or shrunk by this factor is no longer the work that a backoff was about.
const LOAD_CHANGE_FACTOR: f64 = 1.4;

/// CPU use over a short interval, in threads: 1.0 is one thread for all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    pub running: f64,
    /// Ready to run, but without a CPU.
    pub waiting: f64,
}

impl Demand {
    pub fn scale(self, factor: f64) -> Self {
        Self { running: self.running * factor, waiting: self.waiting * factor }
    }

    fn runnable(self) -> f64 {
        self.running + self.waiting
    }
}

impl AddAssign for Demand {
    fn add_assign(&mut self, other: Self) {
        self.running += other.running;
        self.waiting += other.waiting;
    }
}

/// Work that looks light when spread can queue when packed. Without a memory of that, its cores
/// would be taken and given back for ever.
#[derive(Clone, Copy, Debug)]
struct Backoff {
    room: f64,
    running: f64,
    since: Duration,
    lasts: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Forecast {
    first_seen: Option<Duration>,
    samples: VecDeque<(Duration, Demand)>,
    /// Each is lower and later than the one before, so the first is the highest in the window.
    peaks: VecDeque<(Duration, f64)>,
    room: f64,
    /// When the room last fell by a whole thread, and how much was running then.
    narrowed: Option<(Duration, f64)>,
    backoff: Option<Backoff>,
}

impl Forecast {
    /// The threads' worth of room to provide; `None` until enough has been seen.
    pub fn update(&mut self, now: Duration, demand: Demand) -> Option<f64> {
        let average = self.remember(now, demand);
        // Two bursts that collide are both runnable until both are done, which counts the work
        // twice. Half the waiting is nearer to what a second core would have run.
        let steady = average.running + average.waiting / 2.0;
        let peak = self.peak(now, steady.max(self.surge()) * HEADROOM);
        let room = peak.max(self.backoff_room(now, average.running));

        if now.saturating_sub(*self.first_seen.get_or_insert(now)) < WARM_UP {
            self.room = room;
            return None;
        }
        if whole(room) < whole(self.room) {
            self.narrowed = Some((now, average.running));
        } else if whole(room) > whole(self.room) {
            self.widened(now, room);
        }
        self.room = room;
        Some(room)
    }

    /// Adds a sample, and gives the recent average.
    fn remember(&mut self, now: Duration, demand: Demand) -> Demand {
        self.samples.push_back((now, demand));
        while self.samples.len() > SURGE_SAMPLES && self.samples[0].0 + AVERAGE_OVER <= now {
            self.samples.pop_front();
        }
        let mut sum = Demand::default();
        self.samples.iter().for_each(|(_, demand)| sum += *demand);
        sum.scale(1.0 / self.samples.len() as f64)
    }

    fn surge(&self) -> f64 {
        let lowest_of = |count| {
            let latest = self.samples.iter().rev().take(count);
            latest.map(|(_, demand)| demand.runnable()).fold(f64::INFINITY, f64::min)
        };
        let lasting = lowest_of(SURGE_SAMPLES);
        // The surge began part-way through the oldest sample, which understates it.
        if lasting * HEADROOM > whole(self.room) { lowest_of(SURGE_SAMPLES - 1) } else { lasting }
    }

    fn peak(&mut self, now: Duration, room: f64) -> f64 {
        while self.peaks.back().is_some_and(|&(_, peak)| peak <= room) {
            self.peaks.pop_back();
        }
        while self.peaks.front().is_some_and(|&(at, _)| at + PEAK_WINDOW <= now) {
            self.peaks.pop_front();
        }
        self.peaks.push_back((now, room));
        self.peaks[0].1
    }

    fn backoff_room(&mut self, now: Duration, running: f64) -> f64 {
        let same_work = |backoff: &Backoff| {
            (backoff.running / LOAD_CHANGE_FACTOR..=backoff.running * LOAD_CHANGE_FACTOR)
                .contains(&running)
        };
        self.backoff = self.backoff.filter(same_work);
        let in_force = self.backoff.filter(|backoff| now < backoff.since + backoff.lasts);
        in_force.map_or(0.0, |backoff| backoff.room)
    }

    fn widened(&mut self, now: Duration, room: f64) {
        if let Some((_, running)) =
            self.narrowed.take().filter(|(at, _)| now < *at + BACKOFF_IF_WIDENED_WITHIN)
        {
            let lasts = (self.backoff.map_or(PEAK_WINDOW, |backoff| backoff.lasts) * 2)
                .min(LONGEST_BACKOFF);
            self.backoff = Some(Backoff { room, running, since: now, lasts });
        }
    }
}

fn whole(room: f64) -> f64 {
    room.ceil().max(1.0)
}
