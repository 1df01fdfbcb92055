//! The result file: JSON, an entry to a line, only ever appended to. A crash can tear the last
//! line and no other.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::record::{Host, Results, Run, Setup};
use crate::text::read_user_file;
use crate::units::Bytes;

const FORMAT: &str = "overbook-bench";
const VERSION: u32 = 1;
pub const LARGEST_FILE: Bytes = Bytes::mib(256);

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// A later one replaces an earlier one, as when an arm is added.
    Experiment(Setup),
    Host(Host),
    Run(Run),
}

fn version_of(text: &str) -> Option<u32> {
    let header: Header = serde_json::from_str(text.trim_start().lines().next()?).ok()?;
    (header.format == FORMAT).then_some(header.version)
}

pub fn is_result(text: &str) -> bool {
    version_of(text).is_some()
}

pub fn read(path: &Path) -> Result<Results> {
    let results = parse(&read_user_file(path, LARGEST_FILE)?);
    results.with_context(|| format!("cannot read {}", path.display()))
}

pub fn parse(text: &str) -> Result<Results> {
    let version = version_of(text)
        .context("it is not a stored result\nName the file that `overbook bench run` wrote.")?;
    ensure!(
        version <= VERSION,
        "it has format version {version}, and this overbook reads up to {VERSION}\n\
         Upgrade overbook."
    );
    let mut results = Results { experiment: Setup::default(), hosts: vec![], runs: vec![] };
    let lines = (1..).zip(text.split_inclusive('\n')).filter(|(_, line)| !line.trim().is_empty());
    for (number, line) in lines.skip(1) {
        match serde_json::from_str(line) {
            Ok(Entry::Experiment(setup)) => results.experiment = setup,
            Ok(Entry::Host(host)) => results.hosts.push(host),
            Ok(Entry::Run(run)) => results.runs.push(run),
            Err(_) if !line.ends_with('\n') => {
                tracing::warn!("line {number} of the result is cut short, so its run is left out")
            }
            Err(error) => {
                bail!("line {number} is damaged: {error}\nDelete that line to use the rest.")
            }
        }
    }
    Ok(results)
}

/// A result file, open for adding to and locked against a second writer.
pub struct Store {
    file: File,
    path: PathBuf,
}

impl Store {
    /// Opens or creates the file, and returns what it holds already.
    pub fn open(path: &Path) -> Result<(Self, Results)> {
        Self::try_open(path).with_context(|| format!("cannot store results in {}", path.display()))
    }

    fn try_open(path: &Path) -> Result<(Self, Results)> {
        let file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "another `bench run` is writing to it\nWait for that, or give another --output."
            ),
            locked => locked?,
        }
        let mut store = Self { file, path: path.into() };
        if store.file.metadata()?.len() == 0 {
            store.write_line(&Header { format: FORMAT.into(), version: VERSION })?;
        }
        let results = parse(&read_user_file(path, LARGEST_FILE)?)?;
        store.mend_last_line()?;
        Ok((store, results))
    }

    /// Drops a torn entry, or ends a whole one that only lacks its newline.
    fn mend_last_line(&mut self) -> Result<()> {
        let raw = std::fs::read(&self.path)?;
        let start = raw.iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
        if start == 0 || serde_json::from_slice::<Entry>(&raw[start..]).is_ok() {
            Ok(self.file.write_all(b"\n")?)
        } else {
            Ok(self.file.set_len(start as u64)?)
        }
    }

    /// The entry is on disk when this returns: the next run may take the host down.
    pub fn append(&mut self, entry: &Entry) -> Result<()> {
        self.write_line(entry).with_context(|| format!("cannot write to {}", self.path.display()))
    }

    fn write_line(&mut self, value: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        self.file.write_all(&line)?;
        Ok(self.file.sync_data()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(round: u32) -> Entry {
        Entry::Run(Run { round, arm: "größer".into(), ..Run::default() })
    }

    #[test]
    fn a_crash_at_any_byte_of_an_entry_loses_no_other() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (mut store, _) = Store::open(file.path()).unwrap();
        store.append(&run(1)).unwrap();
        let kept = std::fs::read(&file).unwrap().len();
        store.append(&run(2)).unwrap();
        drop(store);
        let whole = std::fs::read(&file).unwrap();
        for cut in (kept..whole.len()).rev().step_by(7) {
            std::fs::write(&file, &whole[..cut]).unwrap();
            Store::open(file.path()).unwrap().0.append(&run(3)).unwrap();
            let rounds: Vec<_> = read(file.path()).unwrap().runs.iter().map(|r| r.round).collect();
            let only_the_newline_lost = cut == whole.len() - 1;
            assert_eq!(rounds, if only_the_newline_lost { vec![1, 2, 3] } else { vec![1, 3] });
        }
    }

    #[test]
    fn someone_elses_file_is_left_as_it_is() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "notes\nunfinished").unwrap();
        assert!(Store::open(file.path()).is_err());
        assert_eq!(std::fs::read(&file).unwrap(), b"notes\nunfinished");
    }

    #[test]
    fn a_second_writer_and_a_newer_format_are_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let _first = Store::open(file.path()).unwrap();
        assert!(Store::open(file.path()).is_err());
        assert!(parse(r#"{"format":"overbook-bench","version":2}"#).is_err());
    }
}
