//! A KVM machine whose vCPUs start in 64-bit user mode.
//!
//! The guest never enters ring 0, which some nested hypervisors cannot run.
//!
//! Like every real VM, it has an in-kernel irqchip and runs with interrupts on. Only then does KVM
//! hand its swap-ins to a kernel worker, where the process's own fault count misses them. No device
//! or timer is wired to the irqchip, so no interrupt comes, and the guest needs no handlers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, KVM_MP_STATE_RUNNABLE, kvm_mp_state, kvm_regs, kvm_segment,
    kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};

use super::KvmUnavailable;
use super::content::{HUGE_PAGE, PAGE};
use super::mailbox::Mailbox;
use super::program::PROGRAM;
use crate::linux::mapping::Mapping;
use crate::units::{Bytes, Pages};

// Guest addresses, virtual and physical alike. The program is at 0, and the page tables follow it.
const TOP_TABLE: u64 = PAGE;
const MAILBOXES: u64 = 1 << 30;
/// Nothing backs it, so a write to it leaves the guest.
const DOORBELL: u64 = 2 << 30;
/// Above the pages that KVM keeps for itself on Intel.
const RAM: u64 = 4 << 30;

const ENTRIES_IN_TABLE: u64 = 512;
/// Present, writable, open to user mode, and already accessed.
const TABLE_ENTRY: u64 = 0x27;
/// The same, already dirty, and 2 MiB large.
const HUGE_ENTRY: u64 = TABLE_ENTRY | 0xc0;
/// The bit that is always set, and the interrupt flag.
const RFLAGS: u64 = 0x202;

pub struct Vcpu {
    fd: VcpuFd,
    /// Last, so that the memory stays mapped while the guest can run.
    _vm: Arc<Vm>,
}

struct Vm {
    fd: VmFd,
    _memory: [Arc<Mapping>; 3],
}

pub fn available() -> Result<()> {
    open().map(drop)
}

fn open() -> Result<Kvm> {
    let kvm = Kvm::new().map_err(|error| {
        let error = io::Error::from(error);
        let fix = match error.kind() {
            io::ErrorKind::PermissionDenied => "Run as root or join the kvm group",
            _ => "Turn on virtualisation and load kvm_intel or kvm_amd",
        };
        KvmUnavailable(format!("cannot open /dev/kvm: {error}\n{fix}."))
    })?;
    ensure!(
        kvm.get_api_version() > 0,
        KvmUnavailable("/dev/kvm is not a KVM device\nPut the host's device there.".into())
    );
    Ok(kvm)
}

pub fn create(ram: &Arc<Mapping>, mailboxes: &Arc<Mapping>, vcpus: usize) -> Result<Vec<Vcpu>> {
    let kvm = open()?;
    let fd = loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            created => break created.context("KVM cannot create a VM")?,
        }
    };
    fd.create_irq_chip().context("KVM cannot create an irqchip")?;
    let memory = [Arc::new(firmware(ram.size())?), Arc::clone(mailboxes), Arc::clone(ram)];
    for (slot, (mapping, guest_phys_addr)) in memory.iter().zip([0, MAILBOXES, RAM]).enumerate() {
        let region = kvm_userspace_memory_region {
            slot: slot as u32,
            flags: 0,
            guest_phys_addr,
            memory_size: mapping.size().0,
            userspace_addr: mapping.address(),
        };
        // SAFETY: the regions do not overlap, and `Vm` keeps each mapped until the VM is closed.
        unsafe { fd.set_user_memory_region(region) }
            .with_context(|| format!("KVM cannot give a guest {}", mapping.size()))?;
    }
    let vm = Arc::new(Vm { fd, _memory: memory });
    let start = |index| {
        Vcpu::new(&kvm, &vm, index).with_context(|| format!("KVM cannot create vCPU {index}"))
    };
    (0..vcpus as u64).map(start).collect()
}

/// The program, and page tables that map each address up to the end of RAM to itself.
fn firmware(ram: Bytes) -> io::Result<Mapping> {
    let huge_pages = (RAM + ram.0) / HUGE_PAGE;
    let directories = huge_pages.div_ceil(ENTRIES_IN_TABLE);
    let middle_tables = directories.div_ceil(ENTRIES_IN_TABLE);
    let first_middle_table = TOP_TABLE + PAGE;
    let first_directory = first_middle_table + middle_tables * PAGE;
    let firmware = Mapping::base_pages(Bytes(first_directory) + Pages(directories).bytes())?;

    let write = |address: u64, values: &mut dyn Iterator<Item = u64>| {
        for (word, value) in firmware.words()[address as usize / 8..].iter().zip(values) {
            word.store(value, Relaxed);
        }
    };
    let tables = |first: u64, count: u64| (0..count).map(move |n| (first + n * PAGE) | TABLE_ENTRY);
    write(0, &mut PROGRAM.into_iter());
    write(TOP_TABLE, &mut tables(first_middle_table, middle_tables));
    write(first_middle_table, &mut tables(first_directory, directories));
    write(first_directory, &mut (0..huge_pages).map(|n| (n * HUGE_PAGE) | HUGE_ENTRY));
    Ok(firmware)
}

impl Vcpu {
    fn new(kvm: &Kvm, vm: &Arc<Vm>, index: u64) -> Result<Self> {
        let fd = vm.fd.create_vcpu(index)?;
        fd.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?)?;

        let flat =
            kvm_segment { limit: u32::MAX, present: 1, dpl: 3, s: 1, g: 1, ..Default::default() };
        let data = kvm_segment { selector: 0x2b, type_: 0x3, db: 1, ..flat };
        let mut special = fd.get_sregs()?;
        special.cs = kvm_segment { selector: 0x33, type_: 0xb, l: 1, ..flat };
        [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
        special.cr0 = 0x8005_0033; // Protected mode with paging, as Linux sets it.
        special.cr3 = TOP_TABLE;
        special.cr4 = 0x20; // PAE.
        special.efer = 0x500; // Long mode, enabled and active.
        fd.set_sregs(&special)?;

        let rdi = MAILBOXES + index * Mailbox::SIZE;
        fd.set_regs(&kvm_regs {
            rflags: RFLAGS,
            rdi,
            rsi: RAM,
            rbp: DOORBELL,
            ..Default::default()
        })?;
        // With an irqchip, each vCPU but the first would wait for a start-up interrupt.
        fd.set_mp_state(kvm_mp_state { mp_state: KVM_MP_STATE_RUNNABLE })?;
        Ok(Self { fd, _vm: Arc::clone(vm) })
    }

    /// Runs the guest until it has done what its mailbox says.
    pub fn run(&mut self) -> Result<()> {
        loop {
            match self.fd.run() {
                Ok(VcpuExit::MmioWrite(DOORBELL, _)) => return Ok(()),
                Ok(VcpuExit::Intr) => {}
                Ok(exit) => bail!("the guest crashed: KVM reports {exit:?}"),
                Err(error) if [libc::EINTR, libc::EAGAIN].contains(&error.errno()) => {}
                Err(error) => bail!(
                    "KVM cannot run the guest: {error}\nCheck that its host and cgroup have memory or swap left."
                ),
            }
        }
    }
}
