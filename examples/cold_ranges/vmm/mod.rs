//! Ages the guest's RAM while it runs, and scores the result against what it really uses.

mod guest;

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use overbook::aging::GuestRam;

use self::guest::{Guest, PAGE, PAGES};

const ROUND: Duration = Duration::from_millis(200);
const COLD_AFTER_ROUNDS: u32 = 2;

/// In pages.
#[derive(Debug)]
pub struct Score {
    pub hot_set: &'static str,
    pub truly_cold: usize,
    pub called_cold: usize,
    pub called_rightly: usize,
}

pub fn run() -> Result<Vec<Score>> {
    let mut guest = Guest::new()?;
    let addresses = guest.ram();
    let mut ram = GuestRam::register(addresses.clone())?;

    let mut pages: Vec<usize> = (0..PAGES).collect();
    guest.touch(&pages)?;
    fastrand::Rng::with_seed(1).shuffle(&mut pages);
    let hot_sets = [
        ("a fifth", &pages[..PAGES / 5]),
        ("half replaced", &pages[PAGES / 10..PAGES * 3 / 10]),
        ("grown to half", &pages[PAGES / 10..PAGES * 6 / 10]),
    ];

    let mut scores = Vec::new();
    for (hot_set, hot) in hot_sets {
        // In the first round, pages that have just left the hot set may still count as used.
        for _ in 0..=COLD_AFTER_ROUNDS {
            guest.run_during(hot, |wait_for_lap| {
                thread::sleep(ROUND);
                // Only so that the score is fair on the slowest emulator.
                wait_for_lap();
                ram.age()
            })??;
        }

        // A real VMM would page these out, or move them to slower memory.
        let cold = ram.ages().cold_ranges(COLD_AFTER_ROUNDS);

        let page_numbers =
            cold.flat_map(|range| range.step_by(PAGE)).map(|at| (at - addresses.start) / PAGE);
        let called: BTreeSet<usize> = page_numbers.collect();
        let mistaken = hot.iter().filter(|page| called.contains(page)).count();
        scores.push(Score {
            hot_set,
            truly_cold: PAGES - hot.len(),
            called_cold: called.len(),
            called_rightly: called.len() - mistaken,
        });
    }
    Ok(scores)
}
