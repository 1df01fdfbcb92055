//! Records on their way to the disk. A thread of its own writes them, and holds no lock meanwhile.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::record::{Event, Record, unix_time};
use super::store::{self, Options};
use crate::units::Bytes;

/// About an hour's worth on a host of 640 VMs.
pub const MOST_ROWS: usize = 16_384;
/// Each write waits for the disk, which may be the one that swap is on.
const WRITE_EVERY: Duration = Duration::from_secs(5);
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

struct Pending {
    options: Options,
    records: Vec<Record>,
    rows: usize,
    /// The rows that found no room, and when the first of them came.
    lost: Option<(usize, i64)>,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Pending>>);

impl Shared {
    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it writes what is left, unless the disk is stuck.
pub struct Queue {
    shared: Shared,
    stop: Sender<()>,
    /// Closed when the thread ends.
    ended: Receiver<()>,
}

impl Queue {
    pub fn start(path: PathBuf, options: Options) -> io::Result<Self> {
        let pending = Pending { options, records: Vec::new(), rows: 0, lost: None };
        let shared = Shared(Arc::new(Mutex::new(pending)));
        let ((stop, stopped), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let queue = Self { shared: shared.clone(), stop, ended };
        std::thread::Builder::new().name("history".into()).spawn(move || {
            write_until(&stopped, &shared, &path);
            drop(running);
        })?;
        Ok(queue)
    }

    pub fn adopt(&self, options: Options) {
        self.shared.pending().options = options;
    }

    pub fn push(&self, records: impl IntoIterator<Item = Record>) {
        let mut pending = self.shared.pending();
        for record in records {
            if pending.rows < MOST_ROWS {
                pending.rows += record.rows();
                pending.records.push(record);
            } else {
                pending.lost.get_or_insert_with(|| (0, unix_time())).0 += record.rows();
            }
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.ended.recv_timeout(EXIT_TIMEOUT);
    }
}

impl Pending {
    fn take(&mut self) -> Vec<Record> {
        let mut records = std::mem::take(&mut self.records);
        self.rows = 0;
        records.extend(self.lost.take().map(|(rows, time)| {
            let reason = format!("{rows} events and samples could not be written");
            Record::Event(Event::new(time, None, "lost", reason))
        }));
        records
    }
}

fn write_until(stopped: &Receiver<()>, shared: &Shared, path: &Path) {
    let mut writer =
        Writer { shared, path, unwritten: Vec::new(), written_with: None, has_failed: false };
    // Soon, so that a new daemon has a history, and says at once if it cannot keep one.
    let mut rest = Duration::from_millis(500);
    while stopped.recv_timeout(rest) == Err(RecvTimeoutError::Timeout) {
        writer.write();
        rest = WRITE_EVERY.min(rest * 2);
    }
    if !writer.unwritten.is_empty() {
        writer.write();
    }
    writer.write();
}

struct Writer<'a> {
    shared: &'a Shared,
    path: &'a Path,
    /// Nothing is added to these until they are written, so that the queue's limit holds.
    unwritten: Vec<Record>,
    written_with: Option<Options>,
    has_failed: bool,
}

impl Writer<'_> {
    fn write(&mut self) {
        let mut pending = self.shared.pending();
        if self.unwritten.is_empty() {
            self.unwritten = pending.take();
        }
        let options = pending.options;
        drop(pending);
        if options.size == Bytes::ZERO {
            return self.unwritten.clear();
        }
        if self.unwritten.is_empty() && self.written_with == Some(options) {
            return;
        }
        let outcome = store::write(self.path, options, &mut self.unwritten);
        self.written_with = outcome.is_ok().then_some(options);
        match (std::mem::replace(&mut self.has_failed, outcome.is_err()), outcome) {
            (false, Err(error)) => {
                tracing::warn!("history is not being written to {}: {error:#}", self.path.display())
            }
            (true, Ok(())) => tracing::info!("history is being written again"),
            _ => {}
        }
    }
}
