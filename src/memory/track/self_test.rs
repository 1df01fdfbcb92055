//! Whether a tracker notices memory that wakes up, tried on a small workload of our own.
//!
//! Distributions backport, so a version number proves little. The answer is kept until the host
//! reboots.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::linux::journal::Journal;
use crate::linux::maps::{Addresses, span};
use crate::linux::process::Pid;
use crate::linux::scratch::ScratchCgroup;
use crate::linux::signals::Stop;
use crate::load::guest::{Guest, GuestSpec};
use crate::load::microvm::kvm_available;
use crate::targets::SELF_TEST_GUEST;
use crate::units::{Amount, Bytes};

/// Holds the answers, and the journal for the workload's cgroup. A reboot empties it.
pub const STATE_DIR: &str = "/run/overbook/self-test";

const QUICK: Bytes = Bytes::mib(4);
/// No tracker flushes the TLB, and an access that hits in the TLB sets no accessed bit. This is more
/// than any TLB reaches.
const BEYOND_THE_TLB: Bytes = Bytes::mib(96);

/// A blind kernel notices only the workload's own few pages, and one that sees nearly all.
const ENOUGH: f64 = 0.5;

const WORKLOAD_TIMEOUT: Duration = Duration::from_secs(120);

/// Whose accesses are in question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// They set bits in KVM's page tables.
    Guest,
    Process,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Evidence {
    #[error("shown by a self-test")]
    SelfTest,
    #[error("going by its version, since no self-test can run: {0}")]
    Version(String),
}

/// Gives the share of a workload's memory that a tracker saw go from idle to used.
type Trial = fn(&mut Workload) -> Result<f64>;

/// Whether the tracker that `name` stands for sees the subject. `expected` is the answer where no
/// test can run, and decides how hard a "no" is checked.
pub fn judge(name: &str, subject: Subject, expected: bool, trial: Trial) -> (bool, Evidence) {
    match sees(name, subject, expected, trial) {
        Ok(sees) => (sees, Evidence::SelfTest),
        Err(error) => {
            let cause = format!("{error:#}").lines().next().unwrap_or_default().to_string();
            (expected, Evidence::Version(cause))
        }
    }
}

fn sees(name: &str, subject: Subject, expected: bool, trial: Trial) -> Result<bool> {
    let dir = Path::new(STATE_DIR);
    let answer = dir.join(format!("v1-{name}-{subject:?}").to_lowercase());
    let known = || fs::read_to_string(&answer).ok()?.trim().parse().ok();
    if let Some(sees) = known() {
        return Ok(sees);
    }
    if subject == Subject::Guest {
        kvm_available()?;
    }
    fs::create_dir_all(dir)?;
    let turn = File::open(dir)?;
    turn.lock()?;
    if let Some(sees) = known() {
        return Ok(sees);
    }
    let journal = Journal::open(dir)?;
    let passes = |size| {
        let noticed = trial(&mut Workload::start(subject, size, &journal)?)?;
        tracing::debug!(
            "self-test: {name} noticed {:.0}% of {size} ({subject:?})",
            noticed * 100.0
        );
        anyhow::Ok(noticed >= ENOUGH)
    };
    let sees = passes(QUICK)? || (expected && passes(BEYOND_THE_TLB)?);
    fs::write(answer, format!("{sees}\n"))?;
    Ok(sees)
}

/// It has filled its memory, and sleeps. Fields drop in order: the guest before its cgroup.
pub struct Workload {
    guest: Guest,
    pub cgroup: ScratchCgroup,
    pub ram: Addresses,
}

impl Workload {
    fn start(subject: Subject, memory: Bytes, journal: &Journal) -> Result<Self> {
        let cgroup = ScratchCgroup::create(journal, "self-test")?;
        let spec = GuestSpec {
            name: Some(SELF_TEST_GUEST.into()),
            memory,
            hot: Amount::Share(1.0),
            duty: 0.0,
            kvm: subject == Subject::Guest,
            ..GuestSpec::default()
        };
        let mut command = spec.command();
        cgroup.enclose(&mut command)?;
        let mut guest = Guest::start(command)?;
        guest.timeout = WORKLOAD_TIMEOUT;
        let start = guest.wait_ready(&Stop::default())?.ram_address;
        Ok(Self { guest, cgroup, ram: start..start + memory.0 })
    }

    pub fn pid(&self) -> Pid {
        Pid(self.guest.pid() as _)
    }

    /// Returns once it has used all its memory.
    pub fn go_round(&mut self) -> Result<()> {
        let began = Instant::now();
        self.guest.set_duty(1.0)?;
        let two_laps = self.guest.hops()?.hops + 2 * span(&self.ram).0 / Bytes::kib(4).0;
        while self.guest.hops()?.hops < two_laps {
            ensure!(began.elapsed() < WORKLOAD_TIMEOUT, "the self-test's workload does not run");
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}
