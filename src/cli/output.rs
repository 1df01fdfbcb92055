//! Results go to stdout; errors and logs go to stderr.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use serde::Serialize;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Bad usage that only shows after parsing. It exits with 2, as clap's own errors do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Whoever read stdout has gone, as `head` does. That ends the command but is no failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
struct ReaderGone;

/// Writes `text` and a newline to stdout.
pub fn line(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        written => Ok(written?),
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// Reports an error and gives the exit status for it. By convention its first line says what
/// failed and why, and further lines say what to do.
pub fn fail(error: &anyhow::Error) -> ExitCode {
    if error.is::<ReaderGone>() {
        return ExitCode::SUCCESS;
    }
    tracing::error!("{error:#}");
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

/// Reports the failures of a command that served its other targets all the same.
pub fn fail_each(errors: &[anyhow::Error]) -> ExitCode {
    errors.iter().map(fail).fold(ExitCode::SUCCESS, |_, status| status)
}

static MUTED: AtomicBool = AtomicBool::new(false);

/// For a command that has the whole screen.
pub fn mute_logging(muted: bool) {
    MUTED.store(muted, Ordering::Relaxed);
}

/// systemd names the stream that it made, so that one which was redirected is not mistaken for it.
fn stderr_is_the_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

pub fn start_logging(verbose: bool) {
    tracing_subscriber::fmt()
        .with_max_level(if verbose { Level::DEBUG } else { Level::INFO })
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .event_format(PlainLog { for_journal: stderr_is_the_journal() })
        .init();
}

/// `warning: what happened`, with any further lines indented. The journal gets one line for each
/// event instead, with its syslog priority in front.
struct PlainLog {
    for_journal: bool,
}

impl<S, N> FormatEvent<S, N> for PlainLog
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if MUTED.load(Ordering::Relaxed) {
            return Ok(());
        }
        let (prefix, priority) = match *event.metadata().level() {
            Level::ERROR => ("error: ", 3),
            Level::WARN => ("warning: ", 4),
            Level::INFO => ("", 6),
            _ => ("debug: ", 7),
        };
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        if self.for_journal {
            writeln!(writer, "<{priority}>{}", message.replacen('\n', ". ", 1).replace('\n', " "))
        } else {
            writeln!(writer, "{prefix}{}", message.replace('\n', "\n  "))
        }
    }
}
