//! libvirt, through `virsh`. It never passes a command to QEMU's monitor, which taints a domain.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::{Balloon, Figures};
use crate::linux::child::OwnedChild;
use crate::text::printable;
use crate::units::Bytes;

/// libvirt makes a call wait while another job has the domain.
const TIMEOUT: Duration = Duration::from_secs(10);

fn virsh(command: &str, uuid: &str, options: &[&str]) -> Result<String> {
    let (mut output, began) = (tempfile::tempfile()?, Instant::now());
    let mut virsh = Command::new("virsh");
    virsh.args(["--connect", "qemu:///system", command, "--domain", uuid]).args(options);
    virsh
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?);
    let mut child = OwnedChild::spawn(&mut virsh).context("cannot run virsh")?;
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if began.elapsed() > TIMEOUT => bail!("libvirt did not answer {command}"),
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    };
    let mut raw = Vec::new();
    output.rewind().and_then(|()| output.read_to_end(&mut raw))?;
    let text = String::from_utf8_lossy(&raw).into_owned();
    ensure!(
        status.success(),
        "virsh {command}: {}",
        printable(text.trim().lines().last().unwrap_or_default())
    );
    Ok(text)
}

pub fn balloon(uuid: &str) -> Result<Balloon> {
    parse_stats(&virsh("dommemstat", uuid, &[])?).context("it has no balloon")
}

fn parse_stats(text: &str) -> Option<Balloon> {
    let number = |name: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u64>().ok())
    };
    let bytes = |name| number(name)?.checked_mul(1024);
    // Its `available` is the guest's total.
    let figures = [
        number("last_update"),
        bytes("unused"),
        bytes("usable"),
        number("swap_out"),
        number("major_fault"),
    ];
    Some(Balloon { size: Bytes(bytes("actual")?), figures: Figures::new(figures) })
}

/// Whether it is running, and whether it has a job such as a migration.
pub fn state(uuid: &str) -> Result<(bool, bool)> {
    let is_running = virsh("domstate", uuid, &[])?.trim() == "running";
    let job = virsh("domjobinfo", uuid, &[])?;
    Ok((is_running, job.split_whitespace().nth(2) != Some("None")))
}

pub fn resize(uuid: &str, from: Option<Bytes>, to: Bytes) -> Result<bool> {
    if from.is_some() && from != Some(balloon(uuid)?.size) {
        return Ok(false);
    }
    virsh("setmem", uuid, &["--live", "--size", &format!("{}KiB", to.0 >> 10)]).map(|_| true)
}

pub fn period(uuid: &str) -> Result<u64> {
    let xml = virsh("dumpxml", uuid, &[])?;
    let in_balloon =
        xml.split_once("<memballoon").and_then(|(_, rest)| rest.split_once("<stats period='"));
    Ok(in_balloon.and_then(|(_, rest)| rest.split('\'').next()?.parse().ok()).unwrap_or(0))
}

pub fn set_period(uuid: &str, seconds: u64) -> Result<()> {
    virsh("dommemstat", uuid, &["--live", "--period", &seconds.to_string()]).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usable_is_what_is_available_and_an_absurd_figure_is_none() {
        let text =
            "actual 1024\nswap_out 3\nunused 100\navailable 900\nusable 500\nlast_update 77\n";
        let (free, available) = (Bytes::kib(100), Bytes::kib(500));
        let figures = Some(Figures { stamp: 77, free, available, swap_outs: 3, major_faults: 0 });
        assert_eq!(parse_stats(text), Some(Balloon { size: Bytes::mib(1), figures }));
        assert_eq!(parse_stats(&text.replace("100", &u64::MAX.to_string())).unwrap().figures, None);
        assert_eq!(parse_stats("rss 4000\n"), None);
    }
}
