//! Child processes that never outlive this one.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// A child that is killed and reaped on drop, and by the kernel if this process is killed.
#[derive(Debug)]
pub struct OwnedChild(Child);

impl OwnedChild {
    /// The kernel ties the child to the calling *thread*, so that thread must outlive it.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // The parent may have died before the request above.
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
        };
        // SAFETY: the closure makes only async-signal-safe syscalls and does not allocate.
        unsafe { command.pre_exec(die_with_parent) };
        command.spawn().map(Self)
    }
}

impl Deref for OwnedChild {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for OwnedChild {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for OwnedChild {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// This program again. The link keeps working after an upgrade replaces the file.
pub fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("overbook");
    command
}
