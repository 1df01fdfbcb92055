//! userfaultfd's read-write protection (Linux 7.3), in the mode where the kernel resolves each fault.
//!
//! A protected page faults on its next use, from a guest too, and the fault only takes the protection
//! off. No handler thread is needed, and contents never change.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::ioctl::opcode;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::check;
use super::maps::Addresses;

// From include/uapi/linux/userfaultfd.h.
const API: u8 = 0xaa;
const USER_MODE_ONLY: u32 = 1;
const FEATURE_RWP: u64 = 1 << 17;
const FEATURE_RWP_ASYNC: u64 = 1 << 18;
const REGISTER_MODE_RWP: u64 = 1 << 3;
const RWPROTECT_MODE_RWP: u64 = 1;
const IOCTL_REGISTER: u8 = 0x00;
const IOCTL_RWPROTECT: u8 = 0x09;
const IOCTL_API: u8 = 0x3f;

/// Closing it ends the registration and takes all protection off.
#[derive(Debug)]
pub struct AccessWatch(OwnedFd);

impl AccessWatch {
    /// `None` if this kernel lacks the feature.
    pub fn open() -> io::Result<Option<Self>> {
        // That flag needs no privilege. It only limits the faults sent to a handler, and none are.
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY);
        // SAFETY: in the only mode that this type sets, the descriptor cannot change any memory.
        let opened = unsafe { userfaultfd(flags) }.map(Self).map_err(io::Error::from);
        let agreed = opened.and_then(|watch| {
            watch.ioctl(IOCTL_API, [API.into(), FEATURE_RWP | FEATURE_RWP_ASYNC, 0])?;
            Ok(watch)
        });
        match agreed {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EINVAL)) => {
                Ok(None)
            }
            agreed => agreed.map(Some),
        }
    }

    pub fn register(&self, addresses: &Addresses) -> io::Result<()> {
        let len = addresses.end - addresses.start;
        self.ioctl(IOCTL_REGISTER, [addresses.start, len, REGISTER_MODE_RWP, 0])
    }

    pub fn protect(&self, addresses: &Addresses) -> io::Result<()> {
        let len = addresses.end - addresses.start;
        self.ioctl(IOCTL_RWPROTECT, [addresses.start, len, RWPROTECT_MODE_RWP])
    }

    /// The argument of each of these requests is a struct of 64-bit words.
    fn ioctl<const WORDS: usize>(&self, number: u8, mut argument: [u64; WORDS]) -> io::Result<()> {
        let opcode = opcode::read_write::<[u64; WORDS]>(API, number);
        // SAFETY: the opcode carries the size of `argument`, which holds no pointer to follow.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), opcode as _, &raw mut argument) })
    }
}
