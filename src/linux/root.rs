//! Where `/proc` and `/sys` are, so that a snapshot can stand in for a machine.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    pub fn host() -> Self {
        Self::at("/")
    }

    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    /// Where the absolute `path` is under this root.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<String> {
        read(&self.path(path))
    }

    /// A file that holds one value; `None` where this kernel lacks it.
    pub fn value<T: FromStr>(&self, path: impl AsRef<Path>) -> Option<T> {
        self.read(path).ok()?.parse().ok()
    }

    /// Differs from boot to boot.
    pub fn boot_id(&self) -> String {
        self.read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
    }

    /// As `uname -r` prints it.
    pub fn kernel_release(&self) -> String {
        self.read("/proc/sys/kernel/osrelease").unwrap_or_default()
    }

    /// The first two numbers of the release.
    pub fn kernel_version(&self) -> (u32, u32) {
        let release = self.kernel_release();
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        let mut next = || numbers.next().and_then(Result::ok).unwrap_or(0);
        (next(), next())
    }
}

/// A kernel file's text, without the newline, or the NUL that some kernels put after it.
pub fn read(path: &Path) -> io::Result<String> {
    // These files have no size to ask for, and `fs::read` would creep up on it from 32 bytes.
    let mut raw = Vec::with_capacity(4096);
    fs::File::open(path)
        .and_then(|file| io::Read::read_to_end(&mut io::Read::take(file, u64::MAX), &mut raw))
        .map_err(|error| naming(path, error))?;
    let text = String::from_utf8_lossy(&raw);
    Ok(text.trim_end_matches(['\n', '\0']).to_string())
}

/// Exactly one `write`. A control file acts on each, so a retry would act twice.
pub fn write_once(path: &Path, value: &str) -> io::Result<()> {
    let written =
        OpenOptions::new().write(true).open(path).and_then(|mut file| file.write(value.as_bytes()));
    written.map(drop).map_err(|error| naming(path, error))
}

/// The same kind of error, with the file in its message.
pub fn naming(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// The number after `key` in a file of `key value` or `key: value unit` lines.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(key)?.strip_prefix([':', ' ', '\t'])?;
        rest.split_whitespace().next()?.parse().ok()
    })
}
