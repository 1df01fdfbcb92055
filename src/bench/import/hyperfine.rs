//! `hyperfine --export-json`: a set of runs for each command and each value of its parameters.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::json::Documents;
use super::{Imported, Set};
use crate::bench::record::{Better, Figure};

#[derive(Deserialize)]
struct Export {
    results: Vec<Timed>,
}

#[derive(Deserialize)]
struct Timed {
    command: String,
    /// One that only `--prepare` or `--setup` uses leaves no trace in the command.
    #[serde(default)]
    parameters: BTreeMap<String, String>,
    times: Vec<f64>,
    /// `null` for a run that a signal ended. Versions before 1.12 lack the list.
    #[serde(default)]
    exit_codes: Vec<Option<i32>>,
}

pub fn json(documents: &Documents) -> Result<Option<Imported>> {
    for outline in documents.outlines() {
        if outline?.get("results").is_none() {
            return Ok(None);
        }
    }
    let figure = Figure::new("seconds", "time", "s", Some(Better::Lower));
    let (mut sets, mut places) = (Vec::new(), HashMap::new());
    for export in documents.each::<Export>() {
        // A benchmark in several exports is one set. Twice in one export, it is two.
        let mut repeats = HashMap::new();
        for timed in export.context("it is not hyperfine's JSON")?.results {
            let Timed { command, parameters, times, exit_codes } = timed;
            let mut details: Vec<_> =
                parameters.iter().map(|(name, value)| format!("{name} = {value}")).collect();
            let repeat = repeats.entry((command.clone(), parameters)).or_insert(0);
            *repeat += 1;
            details.extend((*repeat > 1).then(|| format!("repeat {repeat}")));
            let at = *places.entry((command, details.join(", "))).or_insert_with_key(|key| {
                sets.push(Set::named(&key.0, &key.1));
                sets.len() - 1
            });
            for (run, seconds) in times.into_iter().enumerate() {
                match exit_codes.get(run) {
                    None | Some(Some(0)) => sets[at].runs.add_run([(&*figure.name, seconds)]),
                    Some(_) => sets[at].runs.failed += 1,
                }
            }
        }
    }
    Ok(Some(Imported { tool: "hyperfine", figures: vec![figure], sets, notes: vec![] }))
}
