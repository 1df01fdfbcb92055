//! What can stand in the way of moving a target's memory to swap, each with its fix.

use anyhow::{Result, bail, ensure};

use crate::linux::maps::{Backing, span};
use crate::linux::memcg::{self, Memcg};
use crate::linux::meminfo::MemInfo;
use crate::linux::root::{Root, field};
use crate::target::Target;
use crate::units::Bytes;

/// Filling swap would take away the host's last reserve.
pub const SWAP_RESERVE: f64 = 0.10;

/// Less room than this in swap is as good as none.
const LEAST_ROOM: Bytes = Bytes::mib(16);

/// Fails if none of the target's pages may go to swap now, not even a sample.
pub fn check_paging(target: &Target) -> Result<()> {
    check_pinning(target)?;
    check_state(target)?;
    swap_room(target.memcg()?.as_ref(), 0.0).map(drop)
}

/// Fails while the target is in a state in which it should be left alone.
pub fn check_state(target: &Target) -> Result<()> {
    if let Some(vm) = target.vm() {
        ensure!(
            !vm.is_migrating()?,
            "it is migrating, which reads all its memory\nWait until the migration has ended."
        );
    }
    ensure!(
        !target.processes()?.iter().any(|process| memcg::is_frozen(process)),
        "its cgroup is frozen, so all its memory would look cold\nThaw it first."
    );
    Ok(())
}

/// Fails if the target's memory can never be swapped.
pub fn check_pinning(target: &Target) -> Result<()> {
    let Some(vm) = target.vm() else {
        let Some(process) = target.process() else { return Ok(()) };
        let status = process.read("status")?;
        let size = |key| field(&status, key).unwrap_or(0);
        ensure!(
            size("VmLck") <= size("VmRSS") / 2,
            "its memory is locked, so it cannot be swapped\nStart it without mlock."
        );
        return Ok(());
    };
    let ram = vm.ram()?;
    let size: Bytes = ram.iter().map(|mapping| span(&mapping.addresses)).sum();
    let hugetlb = ram.iter().filter(|mapping| mapping.backing == Backing::Hugetlb);
    ensure!(
        hugetlb.map(|mapping| span(&mapping.addresses)).sum::<Bytes>() <= size.scale(0.5),
        "its RAM is on hugetlbfs, which cannot be swapped\n\
         Restart it on ordinary memory; transparent huge pages keep most of the speed."
    );
    ensure!(
        !vm.pins_ram_for_a_device(),
        "its RAM is pinned for a passed-through device (VFIO), so it cannot be swapped\n\
         Leave it out, or give it virtio devices instead."
    );
    let status = vm.process.read("status")?;
    let locked = ["VmLck", "VmPin"].map(|key| Bytes::kib(field(&status, key).unwrap_or(0)));
    ensure!(
        size == Bytes::ZERO || locked.iter().all(|locked| *locked <= size.scale(0.5)),
        "its RAM is locked, so it cannot be swapped\n\
         Restart it without `-overcommit mem-lock=on`, or libvirt's <locked/>."
    );
    Ok(())
}

/// How much more may go to swap, leaving `reserve` of it unused.
pub fn swap_room(memcg: Option<&Memcg>, reserve: f64) -> Result<Bytes> {
    let host = MemInfo::read(&Root::host())?;
    ensure!(
        host.swap_total > Bytes::ZERO,
        "this host has no swap\n\
         Cold memory goes there, and sampling pages a few pages out to see which come back.\n\
         Add swap: `overbook doctor` prints the commands."
    );
    let room = host.swap_free - host.swap_total.scale(reserve);
    ensure!(
        room >= LEAST_ROOM,
        "swap is full: {} of {} is in use, and the rest is kept as the host's reserve\n\
         Add swap: `overbook doctor` prints the commands.",
        host.swap_used(),
        host.swap_total
    );
    match memcg.and_then(Memcg::swap_headroom) {
        Some(cap) if cap.free < LEAST_ROOM => bail!(
            "its cgroup may use only {} of swap\nRaise {}/memory.swap.max (systemd's MemorySwapMax=).",
            cap.limit,
            cap.cgroup.dir().display()
        ),
        cap => Ok(cap.map_or(room, |cap| cap.free.min(room))),
    }
}

/// The target's cgroup, if the kernel's LRU can reclaim from it and from nothing else.
pub fn reclaimable_memcg(target: &Target) -> Result<Memcg> {
    let memcg = target.own_memcg()?;
    ensure!(
        memcg.can_reclaim(),
        "this kernel has no memory.reclaim\nUpgrade to Linux 5.19 or later."
    );
    if let Some(file) = memcg.swappiness_block() {
        bail!(
            "swappiness is 0, with which the kernel reclaims no guest RAM\n\
             Raise it: echo 10 > {}",
            file.display()
        );
    }
    Ok(memcg)
}
