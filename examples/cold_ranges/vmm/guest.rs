//! The least KVM guest that touches the pages on a list. Nothing here knows about aging.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_regs, kvm_segment, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

pub const PAGE: usize = 4096;
pub const PAGES: usize = 8192;

// Guest addresses. The program is at 0.
const PAGE_TABLES: usize = 0x1000;
const LIST: usize = 0x4000;
const RAM: usize = 0x20_0000;
/// Past the end of memory, so a write to it leaves the guest.
const END: usize = RAM + PAGES * PAGE;

#[rustfmt::skip]
const PROGRAM: [u8; 20] = [
    0x48, 0x89, 0xfe, // lap:  mov rsi, rdi
    0x48, 0xad,       //       lodsq           ; the list starts with its length
    0x48, 0x89, 0xc1, //       mov rcx, rax
    0x48, 0xad,       // page: lodsq
    0x48, 0xff, 0x00, //       inc qword [rax]
    0xe2, 0xf9,       //       loop page
    0x89, 0x45, 0x00, //       mov [rbp], eax
    0xeb, 0xec,       //       jmp lap
];

pub struct Guest {
    vcpu: VcpuFd,
    /// Mapped for the life of the process. The guest runs only while this is mutably borrowed.
    memory: &'static mut [u8],
}

impl Guest {
    pub fn new() -> Result<Self> {
        // SAFETY: the mapping is new, zeroed, and never unmapped.
        let memory = unsafe {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let start = mmap_anonymous(std::ptr::null_mut(), END, access, MapFlags::PRIVATE)?;
            // A huge page has one age for all of it.
            let _ = madvise(start, END, Advice::LinuxNoHugepage);
            std::slice::from_raw_parts_mut(start.cast::<u8>(), END)
        };
        let kvm = Kvm::new().context("cannot open /dev/kvm")?;
        let vm = kvm.create_vm()?;
        let (memory_size, userspace_addr) = (END as u64, memory.as_mut_ptr() as u64);
        let region =
            kvm_userspace_memory_region { memory_size, userspace_addr, ..Default::default() };
        // SAFETY: the memory outlives the VM.
        unsafe { vm.set_user_memory_region(region) }?;

        let vcpu = vm.create_vcpu(0)?;
        vcpu.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?)?;
        let mut guest = Self { vcpu, memory };
        guest.memory[..PROGRAM.len()].copy_from_slice(&PROGRAM);
        guest.enter_64_bit_user_mode()?;
        Ok(guest)
    }

    /// The host addresses of the pages that the guest can be told to touch.
    pub fn ram(&self) -> Range<usize> {
        let ram = self.memory[RAM..].as_ptr_range();
        ram.start.addr()..ram.end.addr()
    }

    /// Has the guest write to each of `pages` once.
    pub fn touch(&mut self, pages: &[usize]) -> Result<()> {
        self.write(LIST, [pages.len()]);
        self.write(LIST + 8, pages.iter().map(|page| RAM + page * PAGE));
        match self.vcpu.run()? {
            VcpuExit::MmioWrite(..) => Ok(()),
            exit => bail!("the guest crashed: {exit:?}"),
        }
    }

    /// Keeps the guest going round `pages` while `work` runs, which can wait for its first lap.
    pub fn run_during<T>(
        &mut self,
        pages: &[usize],
        work: impl FnOnce(&dyn Fn()) -> T,
    ) -> Result<T> {
        thread::scope(|scope| {
            let (lap_done, laps) = mpsc::channel();
            let vcpu = scope.spawn(move || {
                while self.touch(pages).map(|()| lap_done.send(()).is_ok())? {}
                anyhow::Ok(())
            });
            let result = work(&|| _ = laps.recv());
            drop(laps);
            vcpu.join().map_err(|_| anyhow!("the vCPU thread panicked"))??;
            Ok(result)
        })
    }

    fn write(&mut self, address: usize, words: impl IntoIterator<Item = usize>) {
        for (bytes, word) in self.memory[address..].chunks_exact_mut(8).zip(words) {
            bytes.copy_from_slice(&word.to_le_bytes());
        }
    }

    fn enter_64_bit_user_mode(&mut self) -> Result<()> {
        // Three levels that map the first GiB to itself: present, writable, for user mode.
        let [top, middle, directory] = [0, 1, 2].map(|level| PAGE_TABLES + level * PAGE);
        self.write(top, [middle | 0x7]);
        self.write(middle, [directory | 0x7]);
        self.write(directory, (0..512).map(|huge_page| huge_page << 21 | 0x87));

        let mut special = self.vcpu.get_sregs()?;
        let user = kvm_segment { dpl: 3, g: 1, limit: u32::MAX, base: 0, ..special.ds };
        special.cs = kvm_segment { selector: 0x33, type_: 0xb, l: 1, ..user };
        special.ss = kvm_segment { selector: 0x2b, db: 1, ..user };
        (special.cr0, special.cr3, special.cr4, special.efer) =
            (0x8005_0033, top as u64, 0x20, 0x500);
        self.vcpu.set_sregs(&special)?;
        let registers =
            kvm_regs { rflags: 0x2, rdi: LIST as u64, rbp: END as u64, ..Default::default() };
        Ok(self.vcpu.set_regs(&registers)?)
    }
}
