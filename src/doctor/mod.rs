//! What this host can do and, for each thing that it can't, why and the fix. It changes nothing.

mod kernel;
mod mglru;
mod swap;
mod vms;

use serde::Serialize;

use crate::linux::root::Root;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It works, with a cost or a risk.
    Warning,
    /// Something cannot be done until this is fixed.
    Problem,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: String,
    pub status: Status,
    pub detail: String,
    /// Commands to run, or what to change.
    pub fix: Vec<String>,
}

impl Check {
    pub fn new(status: Status, name: &str, detail: impl Into<String>) -> Self {
        Self { name: name.into(), status, detail: detail.into(), fix: Vec::new() }
    }

    pub fn fix<S: Into<String>>(self, lines: impl IntoIterator<Item = S>) -> Self {
        Self { fix: lines.into_iter().map(Into::into).collect(), ..self }
    }
}

pub fn examine() -> Vec<Check> {
    let root = Root::host();
    [kernel::checks(&root), mglru::checks(&root), swap::checks(&root), vms::checks()].concat()
}
