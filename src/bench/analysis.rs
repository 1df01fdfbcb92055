//! From stored runs to statistics: every arm against the baseline, in each case, for each figure.

use serde::Serialize;

use super::record::{Figure, Results, Values};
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
    pub values: Vec<f64>,
    pub failed_runs: usize,
    pub summary: Option<Summary>,
    pub change: Option<Change>,
    /// Whether it stays within the figure's tolerance.
    pub tolerance: Option<Verdict>,
}

/// The runs of one arm, from any source.
#[derive(Clone, Debug, Default)]
pub struct RunSet {
    pub name: String,
    pub runs: Vec<Values>,
    pub failed: usize,
}

impl RunSet {
    pub fn of(results: &Results, case: &str, arm: &str) -> Self {
        let (good, failed): (Vec<_>, Vec<_>) =
            results.runs_of(case, arm).partition(|run| run.failure.is_none());
        let runs = good.iter().map(|run| run.values.clone()).collect();
        Self { name: arm.into(), runs, failed: failed.len() }
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.failed == 0
    }
}

impl Finding {
    pub fn new(case: &str, figure: &Figure, sets: &[RunSet]) -> Self {
        let mut arms: Vec<ArmFinding> = Vec::new();
        for set in sets {
            let values: Vec<_> =
                set.runs.iter().filter_map(|run| run.get(&figure.name).copied()).collect();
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
