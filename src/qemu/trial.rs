//! Whether KVM can boot Linux here. Some nested hosts have a `/dev/kvm` whose guests hang, and
//! only a trial tells.

use std::fs::{self, OpenOptions};
use std::io;
use std::time::Duration;

use anyhow::Result;

use super::arch::Arch;
use super::cache::Cache;
use super::kernel::Kernel;
use super::lab::Lab;
use super::launch::{Accel, Hardware, Machine};
use crate::linux::root::Root;
use crate::linux::signals::Stop;
use crate::units::Bytes;

/// Under KVM the trial takes a second or two.
const TRIAL_BOOT_TIMEOUT: Duration = Duration::from_secs(10);

/// KVM if it boots `kernel`, or else emulation. The answer is kept until the host reboots.
pub fn best_accel(kernel: &Kernel, arch: Arch, cache: &Cache, stop: &Stop) -> Result<Accel> {
    let may_use_kvm = OpenOptions::new().read(true).write(true).open("/dev/kvm").is_ok();
    if !arch.is_native() || !may_use_kvm {
        return Ok(Accel::Tcg);
    }
    let answers = cache.dir(arch).join("kvm-trials");
    let boot = Root::host().read("/proc/sys/kernel/random/boot_id")?;
    // The kernel is part of the question, so that a broken build condemns no other.
    let built = kernel.image.metadata()?.modified()?;
    let question = format!("{boot} {:?} {built:?} ", kernel.image);
    let known = fs::read_to_string(&answers).unwrap_or_default();
    if let Some(answer) = known.lines().find_map(|line| line.strip_prefix(&question)) {
        return Ok(if answer == "kvm" { Accel::Kvm } else { Accel::Tcg });
    }

    let hardware =
        Hardware::new("overbook-trial", Machine::usual(arch), Accel::Kvm, Bytes::mib(512));
    let guest = Lab::new(hardware, ["true"]).prepare(kernel)?.start()?;
    let outcome = guest.wait(TRIAL_BOOT_TIMEOUT, stop, &mut io::sink(), &mut io::sink());
    stop.check()?;
    if let Err(error) = &outcome {
        tracing::info!("KVM did not boot this kernel in a trial, so the guest is emulated");
        tracing::debug!("{error:#}");
    }

    let this_boot = known.lines().filter(|line| line.starts_with(&boot));
    let answer = question + if outcome.is_ok() { "kvm" } else { "tcg" };
    // A lost answer costs only another trial, so a read-only cache or a race is no failure.
    let _ = fs::write(answers, this_boot.chain([answer.as_str()]).collect::<Vec<_>>().join("\n"));
    Ok(if outcome.is_ok() { Accel::Kvm } else { Accel::Tcg })
}
