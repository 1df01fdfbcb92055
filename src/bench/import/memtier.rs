//! memtier_benchmark's text and JSON. With `--run-count` it prints only the best run, the worst and
//! the average, so the average stands as one run.

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Imported, finite};
use crate::bench::record::{Better, Figure, Values};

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

#[derive(Default)]
struct Totals {
    figures: Vec<Figure>,
    runs: Vec<Values>,
    averaged: bool,
}

impl Totals {
    fn add<'a>(&mut self, cells: impl Iterator<Item = (&'a str, Option<f64>)>) -> Option<()> {
        let mut run = Values::new();
        for (figure, value) in cells.filter_map(|(column, value)| figure_of(column).zip(value)) {
            run.insert(figure.name.clone(), value);
            if !self.figures.contains(&figure) {
                self.figures.push(figure);
            }
        }
        run.contains_key(THROUGHPUT).then(|| self.runs.push(run))
    }

    fn finish(self) -> Option<Imported> {
        if self.runs.is_empty() {
            return None;
        }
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
    let (mut totals, mut columns, mut extreme) = (Totals::default(), Vec::new(), false);
    let lower = text.to_ascii_lowercase();
    for (number, line) in (1..).zip(lower.lines()) {
        match line.split_whitespace().collect::<Vec<_>>().as_slice() {
            ["best" | "worst", "run", ..] => extreme = true,
            ["aggregated", "average", ..] => totals.averaged = true,
            ["type", names @ ..] if names.contains(&"ops/sec") => {
                columns = names.to_vec();
                // `p99 Latency` is one column, and so is a `Latency` on its own.
                columns.dedup_by(|word, before| *word == "latency" && !before.ends_with("/sec"));
            }
            ["totals", ..] if extreme => extreme = false,
            ["totals", cells @ ..] if !columns.is_empty() => {
                let row = columns.iter().copied().zip(cells.iter().map(|cell| finite(cell)));
                let added = (cells.len() == columns.len()).then(|| totals.add(row)).flatten();
                added.with_context(|| {
                    format!("line {number}: these totals do not fit the table's heading")
                })?;
            }
            _ => {}
        }
    }
    Ok(totals.finish())
}

pub fn json(documents: &[Value]) -> Result<Option<Imported>> {
    let mut totals = Totals::default();
    let sections = documents.iter().filter_map(Value::as_object).flatten();
    for (title, section) in sections {
        let averaged = title.starts_with("AGGREGATED");
        if averaged || title == "ALL STATS" {
            totals.averaged |= averaged;
            let groups = [&section["Totals"], &section["Totals"]["Percentile Latencies"]];
            let cells = groups.into_iter().filter_map(Value::as_object).flatten();
            totals
                .add(cells.map(|(column, value)| (column.as_str(), value.as_f64())))
                .context("its totals have no Ops/sec")?;
        }
    }
    Ok(totals.finish())
}
