//! Other tools' output, recognised by its content and read as sets of runs.

mod hyperfine;
mod lines;
mod memtier;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;
use serde_json::Value;

use super::analysis::RunSet;
use super::record::{Figure, Results, Values, cell_name};
use super::store;
use crate::text::read_user_file;

#[derive(Debug)]
pub struct Imported {
    pub tool: &'static str,
    /// The first is compared unless another is asked for. Bare numbers have one, with no name.
    pub figures: Vec<Figure>,
    pub sets: Vec<RunSet>,
    pub notes: Vec<String>,
}

impl Imported {
    fn one_set(tool: &'static str, figures: Vec<Figure>, runs: Vec<Values>) -> Self {
        Self { tool, figures, sets: vec![RunSet { runs, ..RunSet::default() }], notes: vec![] }
    }
}

pub fn read(path: &Path) -> Result<Imported> {
    let text = read_user_file(path, store::LARGEST_FILE)?;
    parse(&text).with_context(|| format!("cannot read {}", path.display()))
}

fn parse(text: &str) -> Result<Imported> {
    let text = text.replace('\r', "\n").replace('\u{feff}', "");
    let text = Regex::new(r"\x1b\[[0-9;]*[A-Za-z]")?.replace_all(&text, "");
    let imported = if store::is_result(&text) {
        stored(&store::parse(&text)?)
    } else if let Some(imported) = memtier::text(&text)? {
        imported
    } else if let Some(documents) = json_documents(&text)? {
        match hyperfine::json(&documents)? {
            Some(imported) => imported,
            None => memtier::json(&documents)?.unwrap_or_else(|| flat_json(&documents)),
        }
    } else if let Some(imported) = lines::ebizzy(&text)? {
        imported
    } else {
        lines::numbers(&text)?
    };
    ensure!(
        imported.sets.iter().any(|set| !set.is_empty()) && !imported.figures.is_empty(),
        "it holds no runs\nGive a stored result, numbers one to a line, or the output of \
         memtier_benchmark, ebizzy, multichase or `hyperfine --export-json`."
    );
    Ok(imported)
}

fn stored(results: &Results) -> Imported {
    let setup = &results.experiment;
    let cells = setup.cases.iter().flat_map(|case| setup.arms.iter().map(move |arm| (case, arm)));
    let sets = cells.map(|(case, arm)| RunSet {
        name: cell_name(case, &arm.name),
        ..RunSet::of(results, case, &arm.name)
    });
    let sets = sets.filter(|set| !set.is_empty()).collect();
    let mut figures = setup.figures.clone();
    figures.sort_by_key(|figure| !figure.headline);
    Imported { tool: "overbook bench", figures, sets, notes: vec![] }
}

/// The JSON objects that follow any title lines, one after another.
fn json_documents(text: &str) -> Result<Option<Vec<Value>>> {
    let Some(title_lines) = text.lines().position(|line| line.trim_start().starts_with('{')) else {
        return Ok(None);
    };
    // Blank lines stand in for the title, so that errors keep their line numbers.
    let lines = text.lines().enumerate().map(|(at, line)| if at < title_lines { "" } else { line });
    let body = lines.collect::<Vec<_>>().join("\n");
    // memtier_benchmark 2.1.0 prints C's spelling of a division by zero.
    let body = Regex::new(r#"":\s*-?(nan|inf)\b"#)?.replace_all(&body, "\":null");
    let documents: Result<_, _> = serde_json::Deserializer::from_str(&body).into_iter().collect();
    documents.map(Some).context("its JSON is malformed")
}

/// One object a run, as `overbook load … --json` prints.
fn flat_json(documents: &[Value]) -> Imported {
    let numbers = |document: &Value| -> Vec<(String, f64)> {
        let fields = document.as_object().into_iter().flatten();
        fields.filter_map(|(name, value)| Some((name.clone(), value.as_f64()?))).collect()
    };
    let names = documents.first().map(numbers).unwrap_or_default();
    let figures = names.iter().map(|(name, _)| Figure::new(name, name, "", None)).collect();
    let runs = documents.iter().map(|document| numbers(document).into_iter().collect()).collect();
    Imported::one_set(FLAT_JSON, figures, runs)
}

/// Its fields come in no order of importance, so the user has to choose one.
pub const FLAT_JSON: &str = "JSON";

/// A number as tools print it. Rust's own `nan` and `inf` are not measurements.
fn finite(word: &str) -> Option<f64> {
    word.parse().ok().filter(|value: &f64| value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_figure(text: &str) -> Vec<f64> {
        let imported = parse(text).unwrap();
        imported.sets[0].runs.iter().map(|run| run[&imported.figures[0].name]).collect()
    }

    fn refusal(text: &str) -> String {
        format!("{:#}", parse(text).unwrap_err())
    }

    #[test]
    fn numbers_may_have_a_title_comments_and_gaps() {
        assert_eq!(first_figure("Run 3, ops/s\n\n 1.5\n# warm\n2e3 # best\n"), [1.5, 2000.0]);
    }

    #[test]
    fn an_ambiguous_number_is_refused_with_its_line() {
        assert!(refusal("1,234\n2\n").contains("line 1"));
        assert!(refusal("1\n\n2 3\n").contains("line 3"));
        assert!(refusal("nan\n1\n").contains("line 1"));
        assert!(refusal("1\ncrashed\n2\n").contains("line 2"));
        assert!(refusal("only words\n").contains("no runs"));
    }

    #[test]
    fn verbose_multichase_gives_one_value_a_run() {
        let run = "nr_threads = 2\nsamples (one column per thread, one row per sample):\n \
                   81.000 83.000  avg=82.000\n80.500\n";
        assert_eq!(first_figure(&run.repeat(2)), [80.5, 80.5]);
    }

    #[test]
    fn memtier_json_may_hold_nan_and_several_runs() {
        let run =
            r#"{"ALL STATS":{"Sets":{"Latency": -nan},"Totals":{"Ops/sec": 12.5,"Latency": inf}}}"#;
        assert_eq!(first_figure(&format!("before\n{run}\n{run}")), [12.5, 12.5]);
    }

    #[test]
    fn a_command_that_failed_under_hyperfine_is_a_failed_run() {
        let text = r#"{"results":[{"command":"x","times":[1,2,3],"exit_codes":[0,null,1]}]}"#;
        assert_eq!(first_figure(text), [1.0]);
        assert_eq!(parse(text).unwrap().sets[0].failed, 2);
    }
}
