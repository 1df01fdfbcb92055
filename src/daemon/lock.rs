//! One daemon to a state directory.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Result, anyhow, bail};

/// Held until it is dropped or the process dies.
pub struct DaemonLock(#[expect(dead_code, reason = "closing it unlocks")] File);

impl DaemonLock {
    pub fn take(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("daemon.lock");
        let open =
            |()| File::options().write(true).create(true).truncate(false).mode(0o600).open(&path);
        let mut file = fs::create_dir_all(state_dir).and_then(open).map_err(|error| {
            anyhow!(
                "cannot write to the state directory {}: {error}\n\
                 Free some space there, or choose another --state-dir.",
                state_dir.display()
            )
        })?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "another overbook (pid {}) is already running with the state directory {}\n\
                 Stop it first. Two daemons need a --state-dir each, and different targets.",
                fs::read_to_string(&path).unwrap_or_default().trim(),
                state_dir.display()
            ),
            locked => locked?,
        }
        let _ = file.set_len(0).and_then(|()| writeln!(file, "{}", std::process::id()));
        Ok(Self(file))
    }
}
