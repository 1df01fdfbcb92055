//! Whether aging notices memory that wakes up, tried on a small workload of our own.
//!
//! Distributions backport, so a version number proves little. The answer is kept until the host
//! reboots.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::watch::Watch;
use crate::linux::journal::Journal;
use crate::linux::scratch::ScratchCgroup;
use crate::linux::signals::Stop;
use crate::load::guest::{Guest, GuestSpec};
use crate::load::microvm::kvm_available;
use crate::target::SELF_TEST_GUEST;
use crate::units::{Amount, Bytes};

/// Holds the answers, and the journal for the workload's cgroup. A reboot empties it.
pub const STATE_DIR: &str = "/run/overbook/self-test";

const QUICK: Bytes = Bytes::mib(4);
/// Aging flushes no TLB, and an access that hits in the TLB sets no accessed bit. This is more
/// than any TLB reaches.
const BEYOND_THE_TLB: Bytes = Bytes::mib(96);

/// A blind kernel moves only the workload's own few pages, and one that sees moves nearly all.
const ENOUGH: f64 = 0.5;

/// Enough to merge every page into the oldest generation, where long-idle memory is.
const AGINGS_TO_GROW_OLD: usize = 5;
const PATIENCE: Duration = Duration::from_secs(120);

/// Whose accesses are in question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// They set bits in KVM's page tables.
    Guest,
    Process,
}

/// Fails if the test cannot run here. `expected` only decides how hard a "no" is checked.
pub fn aging_sees(subject: Subject, expected: bool) -> Result<bool> {
    let dir = Path::new(STATE_DIR);
    let answer = dir.join(format!("v1-{subject:?}").to_lowercase());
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
    let passes = |size| anyhow::Ok(share_noticed(subject, size, &journal)? >= ENOUGH);
    let sees = passes(QUICK)? || (expected && passes(BEYOND_THE_TLB)?);
    fs::write(answer, format!("{sees}\n"))?;
    Ok(sees)
}

/// Lets a workload's memory grow old, has it use all of that again, and counts what is young.
fn share_noticed(subject: Subject, memory: Bytes, journal: &Journal) -> Result<f64> {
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
    guest.timeout = PATIENCE;
    guest.wait_ready(&Stop::default())?;

    let mut watch = Watch::new(cgroup.memcg().cgroup().clone());
    for _ in 0..AGINGS_TO_GROW_OLD {
        watch.age()?;
    }
    let asleep = Instant::now();
    guest.set_duty(1.0)?;
    // Twice, because from Linux 6.14 a page may have to be seen twice to count as used.
    for _ in 0..2 {
        let two_laps = guest.hops()?.hops + 2 * memory.0 / Bytes::kib(4).0;
        while guest.hops()?.hops < two_laps {
            ensure!(asleep.elapsed() < PATIENCE, "the self-test's workload does not run");
            std::thread::sleep(Duration::from_millis(5));
        }
        watch.age()?;
    }
    let noticed = (watch.total() - watch.idle_since(asleep)).share_of(memory);
    tracing::debug!("self-test: aging noticed {:.0}% of {memory} ({subject:?})", noticed * 100.0);
    Ok(noticed)
}
