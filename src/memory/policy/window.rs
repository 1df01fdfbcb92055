//! One window: when it is looked at, what it has shown so far, and what has been taken on its word.

use std::time::Duration;

use super::grant::Pace;
use super::limits::{Goal, Limits, MAX_WINDOWS};
use crate::memory::model::{Look, SampleSize};
use crate::memory::reading::Reading;
use crate::units::{Bytes, Pages};

/// Most of what is hot has come back by then, so the sample's huge pages can be collapsed.
const FIRST_LOOK: Duration = Duration::from_millis(250);
/// Huge pages in use that the daemon's sample keeps split, to see how much of each is hot.
const KEPT_SPLIT: usize = 4;
/// Quiet huge pages that are paged out whole, to be sure of them.
pub const SAMPLED_WHOLE: u64 = 8;

/// `is_settled` if the last window found nothing to take: it is then enough to notice a change.
pub fn sample_size(goal: Goal, resident: Bytes, is_settled: bool) -> SampleSize {
    // Sparse where memory is taken, so that its own faults stay small beside the refault budget.
    let (one_in, least, most, huge_pages) = match goal {
        Goal::Measure => (8, 256, 2048, 512),
        Goal::Reclaim { .. } => (64, 256, 2048, 512),
        _ if is_settled => (64, 128, 128, 8),
        _ => (64, 128, 1024, 64),
    };
    SampleSize { pages: Pages((resident.pages().0 / one_in).clamp(least, most)), huge_pages }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Validity {
    Valid,
    /// The evictor found nothing more, whatever the reading says. That holds until the next look.
    Exhausted,
    /// The guest went over its budget, so its reading was wrong, or it is too slow to look hot.
    Refuted,
}

#[derive(Clone, Debug)]
pub struct Window {
    pub opened: Duration,
    pub length: Duration,
    /// Of the latest look.
    pub age: Duration,
    /// Those still to come, the last first.
    looks: Vec<Look>,
    latest: Option<Reading>,
    /// What could have been taken at each look.
    idle_by_age: Vec<(Duration, Bytes)>,
    pub held_at_open: Bytes,
    pub evicted: Bytes,
    /// By eviction, and what zram has kept of that.
    pub written: Bytes,
    pub kept: Bytes,
    pub has_sample: bool,
    pub pulsed_at: Option<Duration>,
    pub whole_to_sample: u64,
    pub primed_at: Option<Duration>,
    /// The most pressing at which it has led to eviction.
    pub pace: Option<Pace>,
    pub validity: Validity,
}

impl Window {
    /// `rest` is what the tracker has earned by one harvest of accessed bits.
    pub fn open(
        now: Duration,
        length: Duration,
        goal: Goal,
        limits: &Limits,
        rest: Duration,
        held: Bytes,
    ) -> Self {
        // MGLRU keeps only three generations apart, which leaves room for one more harvest.
        let inner_harvest = match goal {
            Goal::Measure if rest <= length * 4 => length / 2,
            _ if goal.is_continuous() && rest <= length / 4 => limits.least_age(),
            _ => length,
        };
        let mut ages = [1, 2, 4, 8].map(|part| length / part).to_vec();
        ages.push(inner_harvest);
        ages.extend((length / 16 >= FIRST_LOOK).then_some(FIRST_LOOK));
        ages.sort_by(|a, b| b.cmp(a));
        ages.dedup();
        let look = |age| Look {
            age,
            window: length,
            harvest: age == inner_harvest || age == length,
            keep_split: if goal.is_continuous() {
                Some(KEPT_SPLIT)
            } else {
                (age == length).then_some(0)
            },
        };
        Self {
            opened: now,
            length,
            age: Duration::ZERO,
            looks: ages.into_iter().map(look).collect(),
            latest: None,
            idle_by_age: Vec::new(),
            held_at_open: held,
            evicted: Bytes::ZERO,
            written: Bytes::ZERO,
            kept: Bytes::ZERO,
            has_sample: false,
            pulsed_at: None,
            whole_to_sample: 0,
            primed_at: None,
            pace: None,
            validity: Validity::Valid,
        }
    }

    /// With its time.
    pub fn next_look(&self) -> Option<(Duration, Look)> {
        self.looks.last().map(|look| (self.opened + look.age, *look))
    }

    /// With `rest`, a look at the window's end is followed by another, so that its reading stays
    /// true however long eviction takes or waits.
    pub fn note_look(&mut self, reading: Option<Reading>, rest: Option<Duration>) {
        let Some(look) = self.looks.pop() else { return };
        self.age = look.age;
        let next = rest.map(|rest| Look { age: look.age + self.length.max(rest), ..look });
        self.looks.extend(next.filter(|_| self.looks.is_empty()));
        if self.validity == Validity::Exhausted {
            self.validity = Validity::Valid;
        }
        if self.age >= self.length / 2 {
            self.whole_to_sample = 0;
        }
        let Some(reading) = reading else { return };
        // Only the looks from halfway on are ever compared with the latest.
        let too_old = self.idle_by_age.partition_point(|(age, _)| *age <= look.age / 2);
        self.idle_by_age.drain(..too_old.saturating_sub(1));
        self.idle_by_age.push((look.age, reading.takeable(look.age.min(self.length))));
        self.latest = Some(reading);
    }

    pub fn is_complete(&self) -> bool {
        self.age >= self.length
    }

    /// The latest reading, with nothing taken off.
    pub fn as_opened(&self) -> Option<&Reading> {
        self.latest.as_ref()
    }

    /// What has left since it opened, by our doing or the kernel's.
    pub fn gone(&self, held: Bytes) -> Bytes {
        self.evicted.max(self.held_at_open - held)
    }

    /// What will still be idle at its end, if memory goes on coming back as since the last look. A
    /// guest that takes a while to go round its memory looks cold at first too, but less each time.
    pub fn idle_at_end(&self) -> Bytes {
        let [.., (then, idle_then), (age, idle)] = self.idle_by_age[..] else { return Bytes::ZERO };
        idle - (idle_then - idle)
            .scale(self.length.saturating_sub(age).div_duration_f64(age - then))
    }

    /// Under skewed access much of the hot set looks idle for a whole window. If the second half of
    /// the time watched shows that, this is the share of what is idle that comes back in `period`.
    pub fn returning_share(&self, period: Duration) -> Option<f64> {
        /// Of the margin: about five pages of a sample, so that the odd stray one counts for nothing.
        const NOTICEABLE: f64 = 1.0 / 6.0;
        let margin = self.latest.as_ref()?.margin;
        let (&(then, idle_then), &(age, idle)) =
            self.idle_by_age.first().zip(self.idle_by_age.last())?;
        let returned = idle_then - idle;
        let is_extended = (self.length..self.length * MAX_WINDOWS).contains(&age);
        (is_extended && idle > margin.scale(2.0) && returned > margin.scale(NOTICEABLE))
            .then(|| returned.share_of(idle) * period.div_duration_f64(age - then))
    }
}
