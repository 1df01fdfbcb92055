//! How long a thread has run, and how long it has waited for a CPU.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use super::process::Pid;

#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub running: Duration,
    /// A wait is added only when it ends.
    pub waiting: Duration,
}

/// Kept open, which makes a reading cheap and ties it to this thread even if its id is reused.
#[derive(Debug)]
pub struct Schedstat(File);

impl Schedstat {
    pub fn open(tid: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{tid}/task/{tid}/schedstat")).map(Self)
    }

    /// `None` once the thread has exited.
    pub fn read(&self) -> Option<Times> {
        let mut buffer = [0; 64];
        let length = self.0.read_at(&mut buffer, 0).ok()?;
        let mut fields = str::from_utf8(&buffer[..length]).ok()?.split(' ');
        let mut next = || fields.next()?.parse().ok().map(Duration::from_nanos);
        Some(Times { running: next()?, waiting: next()? })
    }
}

/// The file is absent without `CONFIG_SCHED_INFO`, and all zeros with `nodelayacct` before 5.14.
pub fn available() -> bool {
    std::fs::read_to_string("/proc/self/schedstat").is_ok_and(|text| text.trim() != "0 0 0")
}
