//! Whether an error in a plan is the file's or a `--set`'s.
//!
//! A value can fail far from where it is given, through formulas or against another setting. So
//! the plan is made again without each flag, to see which of them the error depends on.

use anyhow::{Error, anyhow};
use tracing::subscriber::{NoSubscriber, with_default};

use super::Mistake;
use crate::text::printable;

type Flag = (String, String);

/// `error_with` gives the plan's error under other flags, if it has one.
pub fn name_flags(
    error: Error,
    flags: &[Flag],
    error_with: impl Fn(&[Flag]) -> Option<Error>,
) -> Error {
    // These plans are never run, so their warnings would mislead.
    let error_with = |flags: &[Flag]| with_default(NoSubscriber::new(), || error_with(flags));
    let said = format!("{error:#}");
    let is_same =
        |other: &Option<Error>| other.as_ref().is_some_and(|it| format!("{it:#}") == said);
    let without_any = error_with(&[]);
    if is_same(&without_any) {
        return error;
    }
    let matters = |at: &usize| !is_same(&error_with(&[&flags[..*at], &flags[at + 1..]].concat()));
    let mut causes: Vec<&Flag> = (0..flags.len()).filter(matters).map(|at| &flags[at]).collect();
    if causes.is_empty() {
        causes.extend(flags);
    }
    let typed = causes.iter().map(|(name, value)| printable(format!("--set {name}={value}")));
    let typed = typed.collect::<Vec<_>>().join(" ");
    let own_line = without_any.and_then(|error| Some(error.downcast_ref::<Mistake>()?.line));
    match error.downcast_ref::<Mistake>() {
        Some(mistake) if Some(mistake.line) != own_line => anyhow!("{typed}: {}", mistake.what),
        _ => error.context(typed),
    }
}
