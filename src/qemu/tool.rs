//! Running the host's tools: apt, depmod, decompressors.

use std::io::{self, Read, Seek};
use std::process::{Command, Stdio};

use anyhow::{Result, anyhow, ensure};

use crate::linux::child::OwnedChild;

/// Starts `command`. If its program is missing, the error names the Debian `package`.
pub fn spawn(command: &mut Command, package: &str) -> Result<OwnedChild> {
    let program = command.get_program().display().to_string();
    OwnedChild::spawn(command).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            anyhow!("{program} is not installed\nOn Debian or Ubuntu: apt install {package}")
        }
        _ => anyhow!("cannot run {program}: {error}"),
    })
}

/// Runs `command` to its end, and gives its stdout.
pub fn output(command: &mut Command, package: &str) -> Result<Vec<u8>> {
    tracing::debug!("running {command:?}");
    let mut errors = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(errors.try_clone()?);
    let mut child = spawn(command, package)?;
    let mut stdout = Vec::new();
    if let Some(mut pipe) = child.stdout.take() {
        pipe.read_to_end(&mut stdout)?;
    }
    let status = child.wait()?;
    errors.rewind()?;
    let errors = io::read_to_string(errors).unwrap_or_default();
    let program = command.get_program().display();
    ensure!(status.success(), "{program} failed ({status})\n{}", errors.trim_end());
    Ok(stdout)
}
