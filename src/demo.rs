//! The demo: starts guests of its own, and puts them through what the daemon would.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::linux::journal::Journal;
use crate::linux::meminfo::MemInfo;
use crate::linux::process::Pid;
use crate::linux::root::Root;
use crate::linux::scratch::{ScratchCgroup, TempSwap};
use crate::linux::signals::Stop;
use crate::load::guest::{Backing, Guest, GuestSpec, Layout};
use crate::memory::obstacle::{SWAP_RESERVE, swap_room};
use crate::memory::steward::Steward;
use crate::memory::track::{Plan, TrackerKind};
use crate::target::{Finder, Selection, Spec, Target, in_parallel};
use crate::units::{Amount, Bytes, show_duration};

const WINDOW: Duration = Duration::from_secs(2);
/// Each guest is timed alone, in this many turns, so that a moment's noise hits them all.
const TURNS: u32 = 5;
const TURN: Duration = Duration::from_millis(300);
const LARGEST_GUEST: Bytes = Bytes::mib(512);
const SMALLEST_GUEST: Bytes = Bytes::mib(64);

/// Name, pages, where the hot ones lie, and how many are hot.
const CAST: [(&str, Backing, Layout, f64); 3] = [
    ("web", Backing::Base, Layout::Scattered, 0.20),
    ("db", Backing::Thp, Layout::Contiguous, 0.40),
    ("files", Backing::Memfd, Layout::Scattered, 0.10),
];

pub struct Demo {
    pub kvm: bool,
    pub guest_size: Bytes,
    /// Where to try to put a temporary swap file. With none, the host's swap is used.
    pub swap_dirs: Vec<PathBuf>,
}

#[derive(Debug, Serialize)]
pub struct GuestResult {
    pub name: String,
    pub pages: Backing,
    pub tracker: TrackerKind,
    pub true_hot_bytes: Bytes,
    pub hot_bytes: Bytes,
    pub margin_bytes: Bytes,
    /// The charge of its cgroup.
    pub before_bytes: Bytes,
    pub after_bytes: Bytes,
    pub freed_bytes: Bytes,
    pub hops_per_second_before: f64,
    pub hops_per_second_after: f64,
    pub checked_pages: u64,
    pub bad_pages: u64,
}

/// Fields drop in order: the guest before its cgroup.
struct Player {
    guest: Guest,
    cgroup: ScratchCgroup,
    pages: Backing,
    hot: Bytes,
}

impl Demo {
    /// Guests that take at most half of what is free, so that the demo makes no host short.
    pub fn guest_size() -> Result<Bytes> {
        let available = MemInfo::read(&Root::host())?.available;
        let size = Bytes::mib((available.0 >> 20) / 2 / CAST.len() as u64).min(LARGEST_GUEST);
        ensure!(
            size >= SMALLEST_GUEST,
            "only {available} of memory is free\nThe demo needs 384 MiB."
        );
        Ok(size)
    }

    pub fn swap_needed(guest_size: Bytes) -> Bytes {
        guest_size.scale(CAST.len() as f64 * 1.25)
    }

    pub fn host_has_swap_for(guest_size: Bytes) -> bool {
        swap_room(None, SWAP_RESERVE).is_ok_and(|room| room >= Self::swap_needed(guest_size))
    }

    /// `step` is told what is about to happen.
    pub fn run(
        &self,
        journal: &Journal,
        stop: &Stop,
        step: &mut dyn FnMut(String),
    ) -> Result<Vec<GuestResult>> {
        let _swap = self.add_swap(journal, step)?;
        let kind = if self.kvm { "KVM microVMs" } else { "processes" };
        step(format!("starting {} {kind} of {} each", CAST.len(), self.guest_size));
        let stage = ScratchCgroup::create(journal, "demo")?;
        let mut players = self.start(&stage, stop)?;
        let targets = find(&players)?;

        step("timing each alone".into());
        let speeds_before = speeds(&mut players, stop)?;
        let charge = |player: &Player| player.cgroup.memcg().charge();
        let charges_before = players.iter().map(charge).collect::<Result<Vec<_>, _>>()?;

        step(format!(
            "watching for {}, then moving what stayed idle to swap",
            show_duration(WINDOW)
        ));
        players.iter_mut().try_for_each(|player| player.guest.set_duty(1.0))?;
        let plan = Plan { window: WINDOW, evicts: true, continuous: false, tracker: None };
        let reclaimed = in_parallel(&targets, |target| {
            let mut steward = Steward::new(target, plan, stop)?;
            Ok((steward.reclaim_once(false)?, steward.tracker()))
        });

        stop.check()?;
        step("timing each again".into());
        let speeds_after = speeds(&mut players, stop)?;

        // All before any is checked: reading one guest back from swap reads its neighbours ahead.
        let charges_after = players.iter().map(charge).collect::<Result<Vec<_>, _>>()?;

        step("checking every page, which reads them all back".into());
        let mut results = Vec::new();
        for (index, reclaimed) in reclaimed.into_iter().enumerate() {
            let (player, target) = (&mut players[index], &targets[index]);
            let (reclaimed, tracker) =
                reclaimed.with_context(|| format!("cannot reclaim from {target}"))?;
            let verified = player.guest.verify()?;
            results.push(GuestResult {
                name: guest_name(CAST[index].0),
                pages: player.pages,
                tracker,
                true_hot_bytes: player.hot,
                hot_bytes: reclaimed.reading.younger_than(WINDOW),
                margin_bytes: reclaimed.reading.margin,
                before_bytes: charges_before[index],
                after_bytes: charges_after[index],
                freed_bytes: reclaimed.freed,
                hops_per_second_before: speeds_before[index],
                hops_per_second_after: speeds_after[index],
                checked_pages: verified.pages,
                bad_pages: verified.bad_pages,
            });
        }
        step("cleaning up".into());
        Ok(results)
    }

    fn add_swap(
        &self,
        journal: &Journal,
        step: &mut dyn FnMut(String),
    ) -> Result<Option<TempSwap>> {
        if self.swap_dirs.is_empty() {
            return Ok(None);
        }
        // The reserve is a share of all swap, so a full area elsewhere calls for more here.
        let reserve = MemInfo::read(&Root::host())?.swap_total.scale(SWAP_RESERVE * 1.25);
        let size = Self::swap_needed(self.guest_size) + reserve;
        let dirs: Vec<&Path> = self.swap_dirs.iter().map(PathBuf::as_path).collect();
        let swap = TempSwap::create(journal, &dirs, size)?;
        step(format!("using a temporary swap file of {size}, {}", swap.path().display()));
        Ok(Some(swap))
    }

    fn start(&self, stage: &ScratchCgroup, stop: &Stop) -> Result<Vec<Player>> {
        let mut players = Vec::new();
        for (name, pages, layout, hot) in CAST {
            let spec = GuestSpec {
                name: Some(guest_name(name)),
                memory: self.guest_size,
                hot: Amount::Share(hot),
                duty: 0.0,
                kvm: self.kvm,
                layout,
                pages,
                ..GuestSpec::default()
            };
            let (cgroup, mut command) = (stage.child(name)?, spec.command());
            cgroup.enclose(&mut command)?;
            players.push(Player { guest: Guest::start(command)?, cgroup, pages, hot: Bytes::ZERO });
        }
        for player in &mut players {
            player.hot = player.guest.wait_ready(stop)?.hot_bytes;
        }
        Ok(players)
    }
}

fn guest_name(role: &str) -> String {
    format!("demo-{role}")
}

/// Finds the guests as any VM is found, by pid so that no namesake is touched.
fn find(players: &[Player]) -> Result<Vec<Target>> {
    let specs = players.iter().map(|player| Spec::Pid(Pid(player.guest.pid() as i32))).collect();
    let found = Finder::new(Selection { specs, firecracker: false }).find()?;
    found.missing.into_iter().next().map_or(Ok(found.targets), |(_, error)| Err(error))
}

/// Each guest's median speed with the others paused, so that they do not compete for cores.
fn speeds(players: &mut [Player], stop: &Stop) -> Result<Vec<f64>> {
    players.iter_mut().try_for_each(|player| player.guest.set_duty(0.0))?;
    let mut turns = vec![Vec::new(); players.len()];
    for _ in 0..TURNS {
        for (Player { guest, .. }, speeds) in players.iter_mut().zip(&mut turns) {
            guest.set_duty(1.0)?;
            let start = guest.hops()?;
            stop.sleep(TURN)?;
            speeds.push(guest.hops()?.since(&start));
            guest.set_duty(0.0)?;
        }
    }
    turns.iter_mut().for_each(|speeds| speeds.sort_by(f64::total_cmp));
    Ok(turns.iter().map(|speeds| speeds[speeds.len() / 2]).collect())
}
