//! A baseline to beat: the pressure-driven rule of Meta's Senpai. It is not Meta's code.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::bench::experiment::trial::Senpai;
use crate::linux::cgroup::{Cgroup, Hierarchy, Version};
use crate::linux::memcg::{Memcg, host_stalled};
use crate::units::{Amount, Bytes, show_duration};

/// cgroup v1 reclaims until it is interrupted, so there a slice is what sizes a step.
const SLICE: Duration = Duration::from_micros(500);
const MOST_SLICES: u32 = 200;

pub fn describe(rule: &Senpai) -> String {
    let v1 = Hierarchy::with("memory").is_some_and(|tree| tree.top().version() == Version::V1);
    let stand_ins = "\n# This host has cgroup v1. The host's pressure stands in for each guest's,\n\
                     # and an interrupted write to memory.force_empty for memory.reclaim.";
    format!(
        "# Senpai's rule, as a baseline: every {}, reclaim from each guest\n\
         # its memory x {} x (1 - its pressure / {}).{}",
        show_duration(rule.every),
        Amount::Share(rule.step),
        Amount::Share(rule.pressure),
        if v1 { stand_ins } else { "" }
    )
}

fn step(rule: &Senpai, usage: Bytes, pressure: f64) -> Bytes {
    usage.scale(rule.step * (1.0 - pressure / rule.pressure).max(0.0))
}

fn stalled(guest: &Memcg) -> Duration {
    guest.stalled().or_else(host_stalled).unwrap_or_default()
}

/// Reclaims `due`, less the `excess` that earlier steps took beyond theirs. Gives the new excess.
fn reclaim(guest: &Memcg, due: Bytes, excess: Bytes) -> io::Result<Bytes> {
    let mut taken = excess;
    for _ in 0..MOST_SLICES {
        if taken >= due {
            break;
        }
        let charge = guest.charge()?;
        guest.reclaim(due - taken, SLICE)?;
        taken += charge - guest.charge()?;
    }
    Ok(taken - due)
}

/// Pressure is measured only between rounds of reclaim, which would itself count as a stall.
fn control(rule: Senpai, parent: &Cgroup, stopped: &Receiver<()>) -> io::Result<()> {
    let mut excesses: HashMap<PathBuf, Bytes> = HashMap::new();
    loop {
        let guests: Vec<_> = parent.subtree().into_iter().skip(1).filter_map(Memcg::new).collect();
        let before: Vec<_> = guests.iter().map(stalled).collect();
        if stopped.recv_timeout(rule.every) != Err(RecvTimeoutError::Timeout) {
            return Ok(());
        }
        let since = |(guest, before)| stalled(guest).saturating_sub(before);
        let stalls: Vec<_> = guests.iter().zip(before).map(since).collect();
        for (guest, stall) in guests.iter().zip(stalls) {
            let due = step(&rule, guest.charge()?, stall.div_duration_f64(rule.every));
            let excess = excesses.entry(guest.cgroup().dir().into()).or_default();
            *excess = reclaim(guest, due, *excess)?;
        }
    }
}

pub struct Running {
    thread: Option<JoinHandle<io::Result<()>>>,
    /// The thread ends when this is dropped.
    running: Option<Sender<()>>,
}

impl Running {
    pub fn start(rule: Senpai, guests: &Memcg) -> Result<Self> {
        let (running, stopped) = mpsc::channel();
        let parent = guests.cgroup().clone();
        let control = move || control(rule, &parent, &stopped);
        let thread = thread::Builder::new().name("senpai".into()).spawn(control)?;
        Ok(Self { thread: Some(thread), running: Some(running) })
    }

    pub fn check(&mut self) -> Result<()> {
        let ended = self.thread.take_if(|thread| thread.is_finished());
        let outcome = ended.and_then(|thread| thread.join().ok()).unwrap_or(Ok(()));
        outcome.context("Senpai's rule could not reclaim")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.running = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_step_shrinks_with_pressure_and_stops_at_the_threshold() {
        let rule = Senpai { every: Duration::from_secs(6), step: 0.0005, pressure: 0.001 };
        let steps = [0.0, 0.0005, 0.001, 0.5].map(|at| step(&rule, Bytes(2_000_000), at).0);
        assert_eq!(steps, [1000, 500, 0, 0]);
    }
}
