//! Two guests that use all their memory, where it does not fit.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::background::Background;
use super::cgroup::TestCgroup;
use super::daemon::ConfigFile;

/// On recent kernels a full cgroup whose statistics nobody reads can OOM-kill with swap to spare.
/// They are read until the result is dropped.
pub fn keep_statistics_fresh(cgroups: &[&TestCgroup]) -> Sender<()> {
    let files: Vec<_> = cgroups.iter().map(|it| it.dir().join("memory.stat")).collect();
    let (running, stopped) = mpsc::channel();
    std::thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
            files.iter().for_each(|file| drop(fs::read(file)));
        }
    });
    running
}

pub fn higher_priority_for(name: &str) -> ConfigFile {
    ConfigFile::new(format!("overflow = true\n[[vm]]\nname = \"{name}\"\npriority = 1\n"))
}

/// Waits for a second in which overflow falls on `bearer` alone, and the guest in `spared` takes
/// next to none of the major faults. Gives what `status` says of the pool.
#[track_caller]
pub fn wait_until_spared(
    daemon: &mut Background,
    bearer: (&str, &TestCgroup),
    spared: &TestCgroup,
) -> Value {
    let faults = || [bearer.1, spared].map(|it| it.stat("pgmajfault"));
    let (mut pool, mut since) = (Value::Null, (Instant::now(), faults()));
    daemon.wait_until("overflow spares the other guest", |daemon| {
        std::thread::sleep(Duration::from_millis(200));
        pool = daemon.status()["host"]["overfull"][0].clone();
        let borne_by = pool["borne_by"].as_array().filter(|_| pool["overflow"] == true);
        assert!(borne_by.into_iter().flatten().all(|it| it == bearer.0), "{pool}");
        if borne_by.is_none_or(Vec::is_empty) || pool["shortfall_bytes"] == 0 {
            since = (Instant::now(), faults());
        }
        if since.0.elapsed() < Duration::from_secs(1) {
            return false;
        }
        let (_, before) = std::mem::replace(&mut since, (Instant::now(), faults()));
        let [borne, others] = [0, 1].map(|at| since.1[at] - before[at]);
        eprintln!("{borne} major faults, and {others} in the other: {pool}");
        borne > 100 && others < borne / 50
    });
    pool
}
