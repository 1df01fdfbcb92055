//! Other tools' output, recognised by its content and read as sets of runs.

mod hyperfine;
mod json;
mod lines;
mod memtier;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

use self::json::Documents;
use super::analysis::RunSet;
use super::record::{Figure, Results};
use super::store;
use crate::text::read_user_file;

#[derive(Debug)]
pub struct Imported {
    pub tool: &'static str,
    /// The first is compared unless another is asked for. Bare numbers have one, with no name.
    pub figures: Vec<Figure>,
    pub sets: Vec<Set>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Set {
    pub runs: RunSet,
    /// What tells it from others of the same name, such as hyperfine's parameters.
    pub details: String,
}

impl Set {
    fn named(name: &str, details: &str) -> Self {
        Self { runs: RunSet { name: name.into(), ..RunSet::default() }, details: details.into() }
    }
}

impl From<RunSet> for Set {
    fn from(runs: RunSet) -> Self {
        Self { runs, details: String::new() }
    }
}

impl Imported {
    fn one_set(tool: &'static str, figures: Vec<Figure>, runs: RunSet) -> Self {
        Self { tool, figures, sets: vec![runs.into()], notes: vec![] }
    }
}

pub fn read(path: &Path) -> Result<Imported> {
    let text = read_user_file(path, store::LARGEST_FILE)?;
    parse(text).with_context(|| format!("cannot read {}", path.display()))
}

fn parse(mut text: String) -> Result<Imported> {
    text.retain(|c| c != '\u{feff}');
    if text.contains('\x1b') {
        text = Regex::new(r"\x1b\[[0-9;]*[A-Za-z]")?.replace_all(&text, "").into();
    }
    let imported = if store::is_result(&text) {
        stored(&store::parse(&text)?)
    } else if let Some(imported) = memtier::text(&text)? {
        imported
    } else if let Some(documents) = Documents::find(&text)? {
        match hyperfine::json(&documents)? {
            Some(imported) => imported,
            None => memtier::json(&documents)?.map_or_else(|| flat_json(&documents), Ok)?,
        }
    } else if let Some(imported) = lines::ebizzy(&text)? {
        imported
    } else {
        lines::numbers(&text)?
    };
    ensure!(
        imported.sets.iter().any(|set| !set.runs.is_empty()) && !imported.figures.is_empty(),
        "it holds no runs\nGive a stored result, numbers one to a line, or the output of \
         memtier_benchmark, ebizzy, multichase or `hyperfine --export-json`."
    );
    Ok(imported)
}

fn stored(results: &Results) -> Imported {
    let sets = RunSet::all(results).map(Set::from).collect();
    let mut figures = results.experiment.figures.clone();
    figures.sort_by_key(|figure| !figure.headline);
    Imported { tool: "overbook bench", figures, sets, notes: vec![] }
}

/// One object a run, as `overbook load … --json` prints. The first has the figures.
fn flat_json(documents: &Documents) -> Result<Imported> {
    let (mut figures, mut known, mut runs) = (Vec::new(), HashSet::new(), RunSet::default());
    for document in documents.outlines() {
        let document = document?;
        let mut run = BTreeMap::new();
        for (name, value) in document.fields() {
            let Some(value) = value.number() else { continue };
            if runs.is_empty() && known.insert(name.to_string()) {
                figures.push(Figure::new(name, name, "", None));
            }
            run.extend(known.contains(name).then_some((name, value)));
        }
        runs.add_run(run);
    }
    Ok(Imported::one_set(FLAT_JSON, figures, runs))
}

/// Its fields come in no order of importance, so the user has to choose one.
pub const FLAT_JSON: &str = "JSON";

/// A number as tools print it. Rust's own `nan` and `inf` are not measurements.
fn finite(word: &str) -> Option<f64> {
    word.parse().ok().filter(|value: &f64| value.is_finite())
}

/// A rate or a latency. Tools print 0, `nan` or `inf` for one that they failed to measure.
fn measured(value: f64) -> Option<f64> {
    (value.is_finite() && value > 0.0).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_figure(text: &str) -> Vec<f64> {
        let imported = parse(text.into()).unwrap();
        imported.sets[0].runs.column(&imported.figures[0].name).to_vec()
    }

    fn refusal(text: &str) -> String {
        format!("{:#}", parse(text.into()).unwrap_err())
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
        assert_eq!(parse(text.into()).unwrap().sets[0].runs.failed, 2);
    }
}
