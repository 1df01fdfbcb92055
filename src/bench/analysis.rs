//! From stored runs to statistics: every arm against the baseline, in each case, for each figure.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde::{Serialize, Serializer};

use super::record::{Figure, Results, Setup, cell_name};
use super::stats::{Change, Summary, Verdict};

/// One figure across the arms of one case.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub case: String,
    pub figure: Figure,
    /// The first is the baseline.
    pub arms: Vec<ArmFinding>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ArmFinding {
    pub name: String,
    /// From the runs that did not fail.
    #[serde(serialize_with = "as_list")]
    pub values: Column,
    pub failed_runs: usize,
    pub summary: Option<Summary>,
    pub change: Option<Change>,
    /// Whether it stays within the figure's tolerance.
    pub tolerance: Option<Verdict>,
}

/// One figure's measurements. Shared, since there can be millions and a baseline is in every pair.
pub type Column = Rc<Vec<f64>>;

fn as_list<S: Serializer>(column: &Column, serializer: S) -> Result<S::Ok, S::Error> {
    column.as_slice().serialize(serializer)
}

/// The runs of one arm, from any source.
#[derive(Clone, Debug, Default)]
pub struct RunSet {
    pub name: String,
    /// By figure name. A run that did not measure a figure has no place in its column.
    pub columns: BTreeMap<String, Column>,
    /// How many did not fail.
    pub runs: usize,
    pub failed: usize,
}

impl RunSet {
    fn of(results: &Results, case: &str, arm: &str) -> Self {
        let mut set = Self { name: arm.into(), ..Self::default() };
        for run in results.runs_of(case, arm) {
            match run.failure {
                None => set.add_run(run.values.iter().map(|(name, value)| (name.as_str(), *value))),
                Some(_) => set.failed += 1,
            }
        }
        set
    }

    /// A set for every arm that has run in any case, named for both.
    pub fn all(results: &Results) -> impl Iterator<Item = Self> {
        let Setup { cases, arms, .. } = &results.experiment;
        let cells =
            cases.iter().flat_map(move |case| arms.iter().map(move |arm| (case, &arm.name)));
        cells
            .map(|(case, arm)| Self { name: cell_name(case, arm), ..Self::of(results, case, arm) })
            .filter(|set| !set.is_empty())
    }

    pub fn add_run<'a>(&mut self, values: impl IntoIterator<Item = (&'a str, f64)>) {
        self.runs += 1;
        for (figure, value) in values {
            match self.columns.get_mut(figure) {
                Some(column) => Rc::make_mut(column).push(value),
                None => drop(self.columns.insert(figure.into(), Rc::new(vec![value]))),
            }
        }
    }

    pub fn column(&self, figure: &str) -> Column {
        self.columns.get(figure).cloned().unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.runs == 0 && self.failed == 0
    }
}

impl Finding {
    pub fn new(case: &str, figure: &Figure, sets: &[RunSet]) -> Self {
        let mut arms: Vec<ArmFinding> = Vec::new();
        for set in sets {
            let values = set.column(&figure.name);
            let summary = Summary::of(&values);
            let baseline = arms.first().and_then(|baseline| baseline.summary);
            let change = baseline.zip(summary).map(|(a, b)| Change::between(&a, &b));
            let judge = |change: Change| {
                let verdict = change.within(figure.tolerance_percent?, figure.better?);
                // The runs that survived can't vouch for an arm whose other runs did not.
                Some(if set.failed > 0 { Verdict::Missed } else { verdict })
            };
            let tolerance = change.and_then(judge);
            let name = set.name.clone();
            arms.push(ArmFinding {
                name,
                values,
                failed_runs: set.failed,
                summary,
                change,
                tolerance,
            });
        }
        Self { case: case.into(), figure: figure.clone(), arms }
    }
}

/// Leaves out arms that have not run yet, and figures that no run of a case has.
pub fn findings(results: &Results) -> Vec<Finding> {
    let setup = &results.experiment;
    let mut findings = Vec::new();
    for case in &setup.cases {
        let mut sets: Vec<_> =
            setup.arms.iter().map(|arm| RunSet::of(results, case, &arm.name)).collect();
        sets.retain(|set| !set.is_empty());
        let all = setup.figures.iter().map(|figure| Finding::new(case, figure, &sets));
        findings.extend(all.filter(|Finding { figure, arms, .. }| {
            let measured = results
                .runs
                .iter()
                .any(|run| run.case == *case && run.values.contains_key(&figure.name));
            measured && (figure.headline || arms.iter().any(|arm| arm.summary.is_some()))
        }));
    }
    findings
}
