//! `hyperfine --export-json`: a set of runs for each command.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::Imported;
use crate::bench::analysis::RunSet;
use crate::bench::record::{Better, Figure, Values};

#[derive(Deserialize)]
struct Timed {
    command: String,
    times: Vec<f64>,
    /// `null` for a run that a signal ended. Versions before 1.12 lack the list.
    #[serde(default)]
    exit_codes: Vec<Option<i32>>,
}

pub fn json(documents: &[Value]) -> Result<Option<Imported>> {
    let figure = Figure::new("seconds", "time", "s", Some(Better::Lower));
    let mut sets: Vec<RunSet> = Vec::new();
    for document in documents {
        let Some(results) = document.get("results") else { return Ok(None) };
        let earlier = sets.len();
        for timed in Vec::<Timed>::deserialize(results).context("it is not hyperfine's JSON")? {
            // A command in several exports is one set. Twice in one export, it is two.
            let known = sets[..earlier].iter().position(|set| set.name == timed.command);
            let at = known.unwrap_or_else(|| {
                sets.push(RunSet { name: timed.command, ..RunSet::default() });
                sets.len() - 1
            });
            for (run, seconds) in timed.times.into_iter().enumerate() {
                match timed.exit_codes.get(run) {
                    None | Some(Some(0)) => {
                        sets[at].runs.push(Values::from([(figure.name.clone(), seconds)]));
                    }
                    Some(_) => sets[at].failed += 1,
                }
            }
        }
    }
    Ok(Some(Imported { tool: "hyperfine", figures: vec![figure], sets, notes: vec![] }))
}
