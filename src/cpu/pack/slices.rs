//! Longer turns on the CPU for threads that are packed.
//!
//! With the kernel's slice of a few milliseconds, two bursts that collide take turns, both finish
//! late, and so they wake together again. If the first may finish, the second falls in behind it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use crate::linux::journal::{Entry, Journal};
use crate::linux::process::Pid;
use crate::linux::slice::{self, Slice};
use crate::linux::undo::Change;

pub const DEFAULT_SLICE: Duration = Duration::from_millis(20);

/// The slice for all targets, which is journalled before any thread has it.
pub struct LongSlice {
    slice: Slice,
    entry: Option<Entry>,
}

impl LongSlice {
    /// `None` for a length of zero, and on a kernel before 6.12.
    pub fn new(length: Duration) -> Option<Self> {
        let slice = Slice::about(length).filter(|_| !length.is_zero())?;
        Some(Self { slice, entry: None })
    }

    fn journalled(&mut self, journal: &Journal) -> Result<Slice> {
        if self.entry.is_none() {
            self.entry = Some(journal.record(Change::Slice(self.slice))?);
        }
        Ok(self.slice)
    }
}

/// One target's threads, and which of them have the long slice. It is taken back on drop.
#[derive(Default)]
pub struct ThreadSlices {
    slice: Option<Slice>,
    long: BTreeMap<Pid, bool>,
}

impl ThreadSlices {
    /// `threads` says of each whether it is packed. One that is not may have inherited the slice.
    pub fn follow(
        &mut self,
        long_slice: &mut LongSlice,
        journal: &Journal,
        threads: impl Iterator<Item = (Pid, bool)> + Clone,
    ) -> Result<()> {
        if threads.clone().eq(self.long.iter().map(|(tid, long)| (*tid, *long))) {
            return Ok(());
        }
        if self.slice.is_none() && threads.clone().any(|(_, packed)| packed) {
            self.slice = Some(long_slice.journalled(journal)?);
        }
        let mut before = std::mem::replace(&mut self.long, threads.collect());
        let Some(slice) = self.slice else { return Ok(()) };
        let usual = slice::usual();
        for (&tid, &packed) in &self.long {
            // A thread that refuses is packed all the same.
            let _ = match before.remove(&tid) {
                Some(long) if long == packed => Ok(()),
                _ if packed => slice.give(tid, usual),
                _ => slice.take_back(tid).map(drop),
            };
        }
        before.into_keys().for_each(|left| drop(slice.take_back(left)));
        Ok(())
    }
}

impl Drop for ThreadSlices {
    fn drop(&mut self) {
        if let Some(slice) = self.slice {
            self.long.keys().for_each(|tid| drop(slice.take_back(*tid)));
        }
    }
}
