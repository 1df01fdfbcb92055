//! A guest as a list of equal chunks with the time of their last use, and a tracker and an evictor
//! for it. It fails the test if a command breaks its floor or its exclusion, or comes too early.

use std::ops::Range;
use std::time::Duration;

use crate::memory::model::*;
use crate::memory::obstacle::Obstacle;
use crate::memory::policy::lifecycle::State;
use crate::memory::policy::*;
use crate::memory::pools::Pool;
use crate::memory::reading::{Footprint, Reading};
use crate::memory::survey::huge_size;
use crate::units::Bytes;
use crate::vmm::{Balloon, Figures};

pub const CHUNKS: usize = 200;
/// Reclaim from a guest that runs flat out, the slowest that `benches/memory.rs` has measured.
const SWAP_SPEED: Bytes = Bytes::mib(115);
/// What a guest that does nothing but fault reads in a second.
const FAULT_SPEED: Bytes = Bytes::mib(24);
const SPEED_UNDER_OVERFLOW: f64 = 0.2;
const PREFETCH_SPEED: Bytes = Bytes::mib(800);

#[derive(Clone, Copy, Default)]
struct Chunk {
    /// `None` if it has never been touched.
    resident: Option<Bytes>,
    used: Duration,
    at_open: Bytes,
    /// The part of `resident` that was read ahead, and has not been used since.
    guessed: Bytes,
}

struct Window {
    opened: Duration,
    footprint: Footprint,
    sampled: Bytes,
    primed: Option<Duration>,
    /// Pages with no accessed bit, which priming has yet to pass.
    strays: Bytes,
}

pub enum Fault {
    Error(Obstacle),
    Hang,
}

pub struct Guest {
    pub lifecycle: Lifecycle,
    pub tracker: TrackerKind,
    pub size: Bytes,
    pub filled: Bytes,
    pub resident: Bytes,
    /// Every huge page has some of the hot set in it.
    pub huge: bool,
    pub has_split: bool,
    /// Where a sample would find one long unused stretch.
    pub quiet: Range<usize>,
    pub speed: Bytes,
    pub zram_keeps: f64,
    /// By its cgroup.
    pub protected: Bytes,
    /// What each step takes beyond what it was asked for.
    pub overshoot: Bytes,
    /// What freeing the swap cache takes besides, when the next window closes.
    pub overshoot_at_close: Bytes,
    /// What becomes of the next command.
    pub fault: Option<Fault>,
    /// Since the last report.
    pub faults: FaultStats,
    pub refaulted: Bytes,
    pub prefetched: Bytes,
    /// Since the last report, and since the prefetch began.
    returned: Bytes,
    prefetch_used: Bytes,
    pub is_migrating: bool,
    pub in_balloon: Bytes,
    /// Of `resident`: what the kernel has taken though it is in use, and what overflow has.
    pub taken: Bytes,
    pub kept_out: Bytes,
    /// Its share of its full speed while the kernel takes from it.
    pub speed_under_kernel: f64,
    pub is_unordered: bool,
    pub user_time: Duration,
    set_returned: Bytes,
    chunks: [Chunk; CHUNKS],
    /// In use all the time.
    hot: Range<usize>,
    window: Option<Window>,
    answer: Option<(Duration, Result<Report, Obstacle>)>,
    now: Duration,
}

impl Guest {
    pub fn new(size_mib: u64, hot_percent: usize) -> Self {
        let mut guest = Self::unfilled(size_mib);
        guest.touch(0..CHUNKS);
        guest.set_hot(0..CHUNKS * hot_percent / 100);
        guest
    }

    pub fn unfilled(size_mib: u64) -> Self {
        Self {
            lifecycle: Lifecycle::new(Settings {
                goal: Goal::Manage,
                wake: true,
                overflow: true,
                ..Settings::default()
            }),
            tracker: TrackerKind::Sample,
            size: Bytes::mib(size_mib),
            filled: Bytes::ZERO,
            resident: Bytes::ZERO,
            huge: false,
            has_split: false,
            quiet: 0..0,
            speed: SWAP_SPEED,
            zram_keeps: 0.0,
            protected: Bytes::ZERO,
            overshoot: Bytes::ZERO,
            overshoot_at_close: Bytes::ZERO,
            fault: None,
            faults: FaultStats::default(),
            refaulted: Bytes::ZERO,
            prefetched: Bytes::ZERO,
            returned: Bytes::ZERO,
            prefetch_used: Bytes::ZERO,
            is_migrating: false,
            in_balloon: Bytes::ZERO,
            taken: Bytes::ZERO,
            kept_out: Bytes::ZERO,
            speed_under_kernel: 0.02,
            is_unordered: false,
            user_time: Duration::ZERO,
            set_returned: Bytes::ZERO,
            chunks: [Chunk::default(); CHUNKS],
            hot: 0..0,
            window: None,
            answer: None,
            now: Duration::ZERO,
        }
    }

    pub fn configure(&mut self, change: impl FnOnce(&mut Settings)) {
        let mut settings = *self.lifecycle.settings();
        change(&mut settings);
        self.lifecycle.handle(self.now, Event::Configured(settings));
    }

    pub fn with(mut self, change: impl FnOnce(&mut Limits)) -> Self {
        self.configure(|settings| change(&mut settings.limits));
        self
    }

    pub fn hot_bytes(&self) -> Bytes {
        Bytes(self.size.0 / CHUNKS as u64 * self.hot.len() as u64)
    }

    pub fn set_hot(&mut self, hot: Range<usize>) {
        let before = std::mem::replace(&mut self.hot, hot.clone());
        self.touch(before);
        self.touch(hot);
    }

    pub fn touch(&mut self, chunks: Range<usize>) {
        let whole = Bytes(self.size.0 / CHUNKS as u64);
        for index in chunks {
            let chunk = &mut self.chunks[index % CHUNKS];
            let before = chunk.resident.replace(whole);
            let back = before.map_or(Bytes::ZERO, |before| whole - before);
            self.filled += if before.is_none() { whole } else { Bytes::ZERO };
            self.resident += whole - before.unwrap_or_default();
            let guessed = std::mem::take(&mut chunk.guessed);
            (self.returned, self.prefetch_used) =
                (self.returned + back + guessed.scale(1.0 / 32.0), self.prefetch_used + guessed);
            self.faults.refaults += back.pages().0;
            (self.refaulted, chunk.used) = (self.refaulted + back, self.now);
        }
    }

    fn is_idle_since(&self, index: usize, time: Duration) -> bool {
        let is_hot = (index + CHUNKS - self.hot.start % CHUNKS) % CHUNKS < self.hot.len();
        !is_hot && self.chunks[index].used <= time
    }

    /// Serves its lifecycle for a round, and gives what that had it write.
    pub fn run(&mut self, from: Duration, until: Duration, swap_room: Bytes) -> Bytes {
        let mut written = Bytes::ZERO;
        self.now = from;
        while self.now < until {
            if let Some((_, answer)) = self.answer.take_if(|(at, _)| *at <= self.now) {
                self.lifecycle.handle(self.now, Event::Answered(answer));
            } else if self.lifecycle.has_hung(self.now) {
                self.lifecycle.handle(self.now, Event::Answered(Err(Obstacle::WorkerHung)));
            }
            if let Some(command) = self.lifecycle.next(self.now) {
                written += self.obey(command, swap_room - written);
            }
            let next = self.answer.as_ref().map_or(self.lifecycle.wake_at(), |(at, _)| *at);
            assert!(next > self.now, "it spins in {:?}", self.lifecycle.state);
            self.work_until(next.min(until));
        }
        written
    }

    fn work_until(&mut self, time: Duration) {
        let elapsed = time - std::mem::replace(&mut self.now, time);
        if self.lifecycle.state != State::Overflowing {
            self.kept_out = Bytes::ZERO;
        }
        let speed = match (self.taken, self.kept_out) {
            (Bytes::ZERO, Bytes::ZERO) => return self.user_time += elapsed,
            (Bytes::ZERO, _) => SPEED_UNDER_OVERFLOW,
            _ => self.speed_under_kernel,
        };
        let faulted = FAULT_SPEED.scale(elapsed.as_secs_f64());
        self.user_time += elapsed.mul_f64(speed);
        self.faults.refaults += faulted.pages().0;
        self.refaulted += faulted;
        // At its full speed it uses each page once in two seconds.
        self.set_returned += self.kept_out.scale(speed * elapsed.as_secs_f64() / 2.0);
    }

    pub fn held(&self) -> Bytes {
        self.resident - self.taken - self.kept_out
    }

    fn obey(&mut self, command: Command, swap_room: Bytes) -> Bytes {
        let Settings { goal, limits, .. } = *self.lifecycle.settings();
        let puts_back = matches!(command, Command::Close | Command::Pulse(PulseCommand::End));
        assert!(goal != Goal::LeaveAlone || puts_back, "{command:?} when excluded");
        let may_be_in_pulse = matches!(command, Command::Pulse(_) | Command::Check | Command::Poll);
        assert!(
            self.in_balloon == Bytes::ZERO || may_be_in_pulse,
            "{command:?} before it has its size back"
        );
        let (mut written, mut took) = (Bytes::ZERO, Duration::from_millis(1));
        let answer = match self.fault.take() {
            Some(Fault::Hang) => {
                self.window = None;
                return written;
            }
            Some(Fault::Error(obstacle)) => {
                self.window.take_if(|_| command == Command::Close);
                Err(obstacle)
            }
            None => {
                let floor = limits.floor.of(self.size);
                let (room, held) = (self.mapped() - floor, self.resident);
                let outcome = self.execute(command, swap_room, &mut written);
                assert!(
                    written <= room || floor == Bytes::ZERO,
                    "{command:?} with {room} above the floor"
                );
                assert!(goal.evicts() || held == self.resident, "a dry run moved memory");
                // Walking page tables takes 10 ms a GiB, and priming 0.3 s.
                took += Duration::from_secs_f64(match command {
                    Command::Attach(_) | Command::Open(_) => held.share_of(Bytes::gib(100)),
                    Command::Prime(_) => held.share_of(Bytes::gib(3)).min(2.0),
                    Command::Prefetch { bytes, .. } => bytes.share_of(PREFETCH_SPEED),
                    _ => written.share_of(self.speed),
                });
                let evicted = match command {
                    Command::Evict(step) if !goal.evicts() => step.bytes,
                    _ => held - self.resident,
                };
                let (faults, has_split_pages) = (std::mem::take(&mut self.faults), self.has_split);
                let usage = Usage {
                    held: self.held(),
                    mapped: self.mapped(),
                    swapped: self.filled - self.held(),
                    user_time: self.user_time,
                    returned: std::mem::take(&mut self.returned),
                    faults,
                    has_split_pages,
                    ..Usage::default()
                };
                let kept = written.scale(self.zram_keeps);
                outcome.map(|outcome| Report { outcome, usage, written, evicted, kept })
            }
        };
        self.answer = Some((self.now + took, answer));
        written
    }

    fn mapped(&self) -> Bytes {
        self.held() - self.window.as_ref().map_or(Bytes::ZERO, |window| window.sampled)
    }

    fn layout(&self) -> Layout {
        let (size, resident, swapped) = (self.size, self.held(), self.filled - self.held());
        let huge = if self.huge { resident } else { Bytes::ZERO };
        let footprint = Footprint { size, resident, swapped, huge, ..Footprint::default() };
        Layout { footprint, overhead: Bytes::ZERO, pools: vec![Pool::Host] }
    }

    fn execute(
        &mut self,
        command: Command,
        swap_room: Bytes,
        written: &mut Bytes,
    ) -> Result<Outcome, Obstacle> {
        let evicts = self.lifecycle.settings().goal.evicts();
        Ok(match command {
            Command::Attach(_) | Command::Check if swap_room < Bytes::mib(16) => {
                return Err(Obstacle::SwapFull { used: Bytes::ZERO, size: Bytes::ZERO });
            }
            Command::Attach(_) | Command::Check if self.is_migrating => {
                return Err(Obstacle::Migrating);
            }
            Command::Attach(_) => Outcome::Attached(self.tracker, self.layout()),
            Command::Check => Outcome::Checked(Conditions { protected: self.protected, swap_room }),
            Command::Open(sample) => {
                *written = sample.map_or(Bytes::ZERO, |size| size.pages.bytes());
                self.chunks.iter_mut().for_each(|it| it.at_open = it.resident.unwrap_or_default());
                let (opened, footprint) = (self.now, self.layout().footprint);
                let window = Window {
                    opened,
                    footprint,
                    sampled: *written,
                    primed: None,
                    strays: self.resident.scale(0.01),
                };
                assert!(self.window.replace(window).is_none(), "a window was left open");
                Outcome::Opened(self.layout(), Duration::ZERO)
            }
            Command::SampleWhole(count) => {
                *written = huge_size().scale(count as f64);
                self.window.as_mut().unwrap().sampled += *written;
                Outcome::Finished
            }
            Command::Look(look) => {
                let has_news = look.harvest
                    || self.tracker.needs_sample()
                    || self.tracker == TrackerKind::Idle;
                Outcome::Looked(has_news.then(|| self.reading(look)), Duration::ZERO)
            }
            Command::Prime(most) => {
                let strays = self.window.as_ref().unwrap().strays;
                *written = self.take(most.min(strays), CHUNKS - 4..CHUNKS, self.now);
                let is_done = *written < most || most == Bytes::ZERO;
                let window = self.window.as_mut().unwrap();
                (window.primed, window.strays) = (Some(self.now), strays - *written);
                if is_done { Outcome::Finished } else { Outcome::Advanced }
            }
            Command::Evict(_) if !evicts => Outcome::Advanced,
            Command::Evict(Step { bytes, older_than, scope }) => {
                let window = self.window.as_ref().unwrap();
                let since = if self.tracker.needs_priming() {
                    window.primed.unwrap()
                } else {
                    window.opened
                };
                assert!(self.now - since >= older_than, "it cannot tell yet what is that old");
                assert!(!self.huge, "all its cold memory is stranded");
                let within = if scope == Scope::Quiet { self.quiet.clone() } else { 0..CHUNKS };
                *written = self.take(bytes + self.overshoot, within, since);
                if *written > Bytes::ZERO { Outcome::Advanced } else { Outcome::Stalled }
            }
            Command::KeepOut { size, step, most } => {
                assert!(evicts && self.lifecycle.settings().overflow, "it may not overflow");
                *written = (size - self.kept_out).min(step).min(most);
                self.kept_out = self.kept_out + *written - (self.kept_out - size).min(step);
                let (size, returned) = (self.kept_out, std::mem::take(&mut self.set_returned));
                let is_unordered = self.is_unordered;
                Outcome::KeptOut(KeptOut {
                    size,
                    out: size,
                    returned,
                    is_full: false,
                    is_unordered,
                })
            }
            // A fifth of it is said to be free, though none of that is backed.
            Command::Pulse(command) => {
                assert!(evicts || command == PulseCommand::End, "a dry run began a pulse");
                match command {
                    PulseCommand::Shrink(size) => self.in_balloon = self.size - size,
                    PulseCommand::End => self.in_balloon = Bytes::ZERO,
                    _ => {}
                }
                let free = self.size.scale(0.2) - self.in_balloon;
                let figures = Some(Figures {
                    stamp: self.now.as_secs(),
                    free,
                    available: free,
                    ..Figures::default()
                });
                match command {
                    PulseCommand::End => {
                        Outcome::Dropped { bytes: Bytes::ZERO, filled: self.filled }
                    }
                    _ => {
                        Outcome::Balloon(Ok(Balloon { size: self.size - self.in_balloon, figures }))
                    }
                }
            }
            Command::Close => {
                let since = self.window.take().map_or(self.now, |window| window.opened);
                let bytes = std::mem::take(&mut self.overshoot_at_close);
                *written = self.take(bytes, 0..CHUNKS, since);
                Outcome::Finished
            }
            Command::Split if evicts => {
                (self.has_split, self.huge) = (self.has_split || self.huge, false);
                Outcome::Finished
            }
            Command::Collapse => {
                self.has_split = false;
                Outcome::Finished
            }
            Command::Poll | Command::Split => Outcome::Finished,
            Command::BeginPrefetch => {
                self.prefetch_used = Bytes::ZERO;
                Outcome::PrefetchBegun { pools: vec![Pool::Host], is_migrating: self.is_migrating }
            }
            Command::Prefetch { bytes: most, is_guess } => {
                let bytes = self.read(most, is_guess);
                Outcome::Read { bytes, is_last: bytes < most }
            }
            Command::EndPrefetch => Outcome::PrefetchEnded(self.prefetch_used),
            Command::Restore(_) => {
                self.chunks.iter_mut().for_each(|chunk| chunk.guessed = Bytes::ZERO);
                Outcome::Read { bytes: Bytes::ZERO, is_last: true }
            }
        })
    }

    /// In an order that has nothing to do with the guest's.
    fn read(&mut self, most: Bytes, is_guess: bool) -> Bytes {
        let (whole, mut left) = (Bytes(self.size.0 / CHUNKS as u64), most);
        for index in (0..CHUNKS).map(|it| it * 77 % CHUNKS) {
            let Chunk { resident: Some(resident), guessed, .. } = &mut self.chunks[index] else {
                continue;
            };
            let part = left.min(whole - *resident);
            (*resident, left) = (*resident + part, left - part);
            *guessed += if is_guess { part } else { Bytes::ZERO };
        }
        (self.resident, self.prefetched) =
            (self.resident + most - left, self.prefetched + most - left);
        most - left
    }

    fn reading(&self, look: Look) -> Reading {
        let Window { opened, footprint, sampled, .. } = *self.window.as_ref().unwrap();
        let idle_in = |chunks: Range<usize>| {
            chunks
                .filter(|it| self.is_idle_since(*it, opened))
                .map(|it| self.chunks[it].at_open)
                .sum::<Bytes>()
        };
        let idle = idle_in(0..CHUNKS);
        let reading =
            Reading::from_idle(footprint, &[(look.age, idle)], footprint.resident.scale(0.02));
        match self.huge {
            true if self.tracker == TrackerKind::Idle && sampled == Bytes::ZERO => {
                Reading::from_idle(footprint, &[(look.age, Bytes::ZERO)], Bytes::ZERO)
                    .with_used_huge(footprint.resident)
            }
            true => Reading { mixed_huge: footprint.resident, stranded: idle, ..reading },
            false => Reading { quiet: idle_in(self.quiet.clone()), ..reading },
        }
    }

    /// Like the kernel's LRU, it takes whatever has not been used `since`, whatever its age.
    fn take(&mut self, bytes: Bytes, within: Range<usize>, since: Duration) -> Bytes {
        let mut left = bytes;
        for index in (0..CHUNKS).map(|it| it * 77 % CHUNKS).filter(|it| within.contains(it)) {
            if left == Bytes::ZERO {
                break;
            }
            if self.is_idle_since(index, since)
                && let Chunk { resident: Some(resident), guessed, .. } = &mut self.chunks[index]
            {
                (left, *resident) = (left - *resident, *resident - left);
                *guessed = (*resident).min(*guessed);
            }
        }
        self.resident -= bytes - left;
        bytes - left
    }
}
