//! memtier_benchmark's text and JSON. With `--run-count` it prints only the best run, the worst and
//! the average, so the average stands as one run.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::json::{Documents, Outline};
use super::{Imported, finite, measured};
use crate::bench::analysis::RunSet;
use crate::bench::record::{Better, Figure};

const THROUGHPUT: &str = "ops_per_second";

/// A column's figure, whichever version of memtier_benchmark named it.
fn figure_of(column: &str) -> Option<Figure> {
    let latency = |which: &str| {
        let name = format!("latency_{}_ms", which.replace('.', ""));
        Figure::new(&name, &format!("{which} latency"), "ms", Some(Better::Lower))
    };
    match column.to_ascii_lowercase().as_str() {
        "ops/sec" => Some(Figure::new(THROUGHPUT, "throughput", "ops/s", Some(Better::Higher))),
        "latency" | "avg." | "average latency" => Some(latency("mean")),
        other => Some(latency(&format!("p{}", finite(other.strip_prefix('p')?)?))),
    }
}

/// What a table of totals stands for.
#[derive(Clone, Copy, PartialEq)]
enum Table {
    Run,
    BestOrWorst,
    Average,
}

#[derive(Default)]
struct Totals {
    figures: Vec<Figure>,
    runs: RunSet,
    averaged: bool,
    /// The average to come takes in a run whose throughput is a false zero.
    average_has_a_zero: bool,
}

impl Totals {
    /// `None` if there is no column for throughput.
    fn add<'a>(
        &mut self,
        table: Table,
        cells: impl Iterator<Item = (&'a str, Option<f64>)>,
    ) -> Option<()> {
        let mut run = BTreeMap::new();
        for (figure, value) in cells.filter_map(|(name, value)| Some((figure_of(name)?, value))) {
            run.insert(figure.name.clone(), value.and_then(measured));
            if !self.figures.contains(&figure) {
                self.figures.push(figure);
            }
        }
        let throughput = run.get_mut(THROUGHPUT)?;
        if table == Table::BestOrWorst {
            self.average_has_a_zero |= throughput.is_none();
            return Some(());
        }
        if std::mem::take(&mut self.average_has_a_zero) && table == Table::Average {
            *throughput = None;
        }
        self.averaged |= table == Table::Average;
        self.runs.add_run(run.iter().filter_map(|(name, value)| Some((name.as_str(), (*value)?))));
        Some(())
    }

    fn finish(mut self) -> Option<Imported> {
        if self.runs.is_empty() {
            return None;
        }
        self.figures.sort_by_key(|figure| figure.name != THROUGHPUT);
        let mut imported = Imported::one_set("memtier_benchmark", self.figures, self.runs);
        imported.notes.extend(self.averaged.then(|| {
            "an average over --run-count counts as one run, since the single runs are not in it; \
             append separate runs to one file instead"
                .into()
        }));
        Some(imported)
    }
}

pub fn text(text: &str) -> Result<Option<Imported>> {
    let lower = text.to_ascii_lowercase();
    if !lower.contains("ops/sec") {
        return Ok(None);
    }
    let (mut totals, mut columns, mut table) = (Totals::default(), Vec::new(), Table::Run);
    for (number, line) in (1..).zip(lower.lines()) {
        match line.split_whitespace().collect::<Vec<_>>().as_slice() {
            ["best" | "worst", "run", ..] => table = Table::BestOrWorst,
            ["aggregated", "average", ..] => table = Table::Average,
            ["type", names @ ..] if names.contains(&"ops/sec") => {
                columns = names.to_vec();
                // `p99 Latency` is one column, and so is a `Latency` on its own.
                columns.dedup_by(|word, before| *word == "latency" && !before.ends_with("/sec"));
            }
            ["totals", cells @ ..] if !columns.is_empty() => {
                let table = std::mem::replace(&mut table, Table::Run);
                let row = columns.iter().copied().zip(cells.iter().map(|cell| cell.parse().ok()));
                // `nan` is a number that was not measured. `1,234` is one that we cannot read.
                let fits = cells.len() == columns.len()
                    && row.clone().all(|(name, value)| name != "ops/sec" || value.is_some());
                fits.then(|| totals.add(table, row)).flatten().with_context(|| {
                    format!("line {number}: these totals do not fit the table's heading")
                })?;
            }
            _ => {}
        }
    }
    Ok(totals.finish())
}

pub fn json(documents: &Documents) -> Result<Option<Imported>> {
    let mut totals = Totals::default();
    for document in documents.outlines() {
        for (title, section) in document?.fields() {
            let table = match title {
                "ALL STATS" => Table::Run,
                "BEST RUN RESULTS" | "WORST RUN RESULTS" => Table::BestOrWorst,
                _ if title.starts_with("AGGREGATED") => Table::Average,
                _ => continue,
            };
            let own = section.get("Totals");
            let groups = [own, own.and_then(|own| own.get("Percentile Latencies"))];
            let cells = groups.into_iter().flatten().flat_map(Outline::fields);
            totals
                .add(table, cells.map(|(column, value)| (column, value.number())))
                .context("its totals have no Ops/sec")?;
        }
    }
    Ok(totals.finish())
}
