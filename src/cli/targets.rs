//! Target arguments, and serving each target while others fail.

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::Serialize;
use serde_json::json;

use super::output;
use crate::target::{FIRECRACKER_CAUTION, Finder, Selection, Spec, Target};

/// A VM's name need not be UTF-8.
pub fn target_parser() -> impl TypedValueParser<Value = Spec> {
    OsStringValueParser::new().try_map(|text| Spec::parse(&text))
}

#[derive(clap::Args)]
pub struct AnyTargets {
    /// vm:NAME, pid:N or cgroup:PATH [default: every VM]
    #[arg(value_name = "TARGET", value_parser = target_parser())]
    specs: Vec<Spec>,

    #[command(flatten)]
    consent: Consent,
}

impl AnyTargets {
    pub fn selection(self) -> Selection {
        self.consent.select(self.specs)
    }
}

#[derive(clap::Args)]
pub struct Consent {
    /// Also take Firecracker VMs that are not named; their diff snapshots can miss swapped pages
    #[arg(long)]
    firecracker: bool,
}

impl Consent {
    pub fn select(self, specs: Vec<Spec>) -> Selection {
        Selection { specs, firecracker: self.firecracker }
    }
}

#[derive(clap::Args)]
pub struct NamedTargets {
    /// vm:NAME, pid:N or cgroup:PATH
    #[arg(value_name = "TARGET", value_parser = target_parser(), required = true)]
    pub specs: Vec<Spec>,
}

/// What a command did for each target, and the errors of those that it could not serve.
pub struct Served<T> {
    pub results: Vec<(Target, T)>,
    errors: Vec<anyhow::Error>,
}

/// Finds the targets of a command that pages memory out.
pub fn find_to_page(selection: Selection) -> Result<Served<()>> {
    let found = find(selection)?;
    for (target, ()) in found.results.iter().filter(|(target, ())| target.is_firecracker()) {
        tracing::warn!("{target}: {FIRECRACKER_CAUTION}");
    }
    Ok(found)
}

pub fn find(selection: Selection) -> Result<Served<()>> {
    let found = Finder::new(selection).find()?;
    found.passed_over.iter().for_each(|target| tracing::warn!("{}", target.why_passed_over()));
    Ok(Served {
        results: found.targets.into_iter().map(|target| (target, ())).collect(),
        errors: found.missing.into_iter().map(|(_, error)| error).collect(),
    })
}

impl Served<()> {
    /// Runs `job` on all targets at once. `verb` completes "cannot …".
    pub fn each<T: Send>(self, verb: &str, job: impl Fn(&Target) -> Result<T> + Sync) -> Served<T> {
        let mut served = Served { results: Vec::new(), errors: self.errors };
        let targets: Vec<Target> = self.results.into_iter().map(|(target, ())| target).collect();
        for (target, result) in targets.iter().zip(crate::target::in_parallel(&targets, job)) {
            // Whatever failed first, the cause is that it has gone.
            let gone = target.has_exited() || target.process().is_some_and(|p| p.is_gone());
            let exited = |error| {
                if gone {
                    anyhow!("it exited midway\nTry again once it is running.")
                } else {
                    error
                }
            };
            match result.map_err(exited).with_context(|| format!("cannot {verb} {target}")) {
                Ok(result) => served.results.push((target.clone(), result)),
                Err(error) => served.errors.push(error),
            }
        }
        served
    }
}

impl<T: Serialize> Served<T> {
    /// Prints JSON, or else `render`'s text, and then the errors.
    pub fn report(
        &self,
        as_json: bool,
        render: impl Fn(&[(Target, T)]) -> String,
    ) -> Result<ExitCode> {
        if as_json {
            let targets: Vec<&T> = self.results.iter().map(|(_, result)| result).collect();
            let errors: Vec<String> = self.errors.iter().map(|e| format!("{e:#}")).collect();
            output::json(&json!({"targets": targets, "errors": errors}))?;
        } else if !self.results.is_empty() {
            output::line(render(&self.results))?;
        }
        if self.results.is_empty() && self.errors.is_empty() {
            tracing::info!("no KVM VM was found; `overbook demo` starts some to try this on");
        }
        Ok(output::fail_each(&self.errors))
    }
}
