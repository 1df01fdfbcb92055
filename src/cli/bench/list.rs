//! `overbook bench list`.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::{Value, json};

use crate::bench::experiment::{self, BUILT_IN, Experiment};
use crate::cli::output::{self, Usage};

#[derive(clap::Args)]
pub struct Args {
    /// Print this experiment's file, to read or to start your own from
    name: Option<String>,

    /// Print JSON
    #[arg(long, conflicts_with = "name")]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(name) = args.name {
        let text = experiment::built_in(&name).map_err(|error| Usage(error.to_string()))?;
        output::line(text.trim_end())?;
        return Ok(ExitCode::SUCCESS);
    }
    let all = BUILT_IN.iter().map(|(name, _)| Experiment::open(name.as_ref()));
    let all: Vec<_> = all.collect::<Result<_>>()?;
    if args.json {
        output::json(&json!({ "experiments": all.iter().map(as_json).collect::<Vec<_>>() }))?;
    } else {
        output::line(all.iter().map(as_text).collect::<Vec<_>>().join("\n"))?;
        output::line("\nThose in brackets run only when named with --arm or --case.")?;
    }
    Ok(ExitCode::SUCCESS)
}

fn as_json(experiment: &Experiment) -> Value {
    let each = |all: Vec<(&str, bool)>| -> Value {
        all.iter().map(|(name, optional)| json!({ "name": name, "optional": optional })).collect()
    };
    json!({
        "name": experiment.name,
        "title": experiment.title(),
        "scales": experiment.scales(),
        "cases": each(experiment.cases()),
        "arms": each(experiment.arms()),
    })
}

fn as_text(experiment: &Experiment) -> String {
    let mut text = format!("{:<12}{}", experiment.name, experiment.title());
    for (kind, all) in [("arms", experiment.arms()), ("cases", experiment.cases())] {
        let show = |(name, optional): &(&str, bool)| {
            if *optional { format!(" [{name}]") } else { format!(" {name}") }
        };
        if !all.is_empty() {
            text += &format!("\n{:<12}  {kind}:{}", "", all.iter().map(show).collect::<String>());
        }
    }
    text
}
