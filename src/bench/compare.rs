//! Pairs up the runs in two files, whatever wrote them.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::analysis::{Column, Finding, RunSet};
use super::import::{self, FLAT_JSON, Imported, Set};
use super::record::Figure;
use crate::text::printable;

pub struct Comparison {
    /// Each has two arms: before and after.
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
}

struct Side {
    file: String,
    imported: Imported,
    /// The names that several of the file's sets have.
    shared_names: HashSet<String>,
}

impl Side {
    /// Reads `FILE`, or `FILE#SET` for one set in it, by name or by position.
    fn read(argument: &Path) -> Result<Self> {
        let (path, wanted) = split_selector(argument);
        let (imported, mut seen) = (import::read(&path)?, HashSet::new());
        let names = imported.sets.iter().map(|set| &set.runs.name);
        let shared_names = names.filter(|name| !seen.insert(*name)).cloned().collect();
        let mut side = Self { file: path.display().to_string(), imported, shared_names };
        if let Some(wanted) = wanted {
            let sets = &side.imported.sets;
            let by_position = || sets.get(wanted.parse::<usize>().ok()?.checked_sub(1)?);
            let set = sets.iter().find(|set| side.name_of(set) == wanted).or_else(by_position);
            let set = set.with_context(|| {
                format!("{} has no set \"{}\"\n{}", side.file, printable(wanted), side.choices())
            })?;
            side.imported.sets = vec![set.clone()];
        }
        Ok(side)
    }

    fn name_of(&self, Set { runs, details }: &Set) -> String {
        if self.shared_names.contains(&runs.name) && !details.is_empty() {
            format!("{} ({details})", runs.name)
        } else {
            runs.name.clone()
        }
    }

    fn label(&self, set: &Set) -> String {
        match self.name_of(set).as_str() {
            "" => self.file.clone(),
            name => format!("{}#{name}", self.file),
        }
    }

    fn choices(&self) -> String {
        let line = |(at, set)| format!("\n  {}#{at}  {}", self.file, printable(self.name_of(set)));
        let lines: String = (1..).zip(&self.imported.sets).map(line).collect();
        format!("Choose by number or name:{lines}")
    }

    fn is_bare_numbers(&self) -> bool {
        self.imported.figures.iter().all(|figure| figure.name.is_empty())
    }

    fn figure(&self, name: &str) -> Result<&Figure> {
        let found = self.imported.figures.iter().find(|figure| figure.name == name);
        found.with_context(|| {
            let (file, tool) = (&self.file, self.imported.tool);
            format!("{file} ({tool}) has no figure {}\n{}", printable(name), self.figure_choices())
        })
    }

    fn figure_choices(&self) -> String {
        let names: Vec<_> = self.imported.figures.iter().map(|f| printable(&f.name)).collect();
        format!("Choose with --figure: {}.", names.join(", "))
    }

    /// Bare numbers are taken to be `figure`.
    fn column(&self, set: &Set, figure: &Figure) -> Column {
        set.runs.column(if self.is_bare_numbers() { "" } else { &figure.name })
    }

    /// A set named for its file, with that one figure.
    fn labelled(&self, set: &Set, figure: &Figure) -> RunSet {
        let columns = [(figure.name.clone(), self.column(set, figure))].into();
        RunSet { name: self.label(set), columns, ..set.runs }
    }

    /// Says which runs did not measure `figure`. Fails if none did.
    fn unmeasured(&self, figure: &Figure) -> Result<Vec<String>> {
        let (sets, what) = (&self.imported.sets, printable(&figure.label));
        ensure!(
            sets.iter().all(|set| set.runs.runs == 0)
                || sets.iter().any(|set| !self.column(set, figure).is_empty()),
            "{} has no {what} to compare: every run has 0 for it, or no number\n\
             Repeat the runs, or choose another figure with --figure.",
            self.file
        );
        let note = |set: &Set| {
            let (all, label) = (set.runs.runs, printable(self.label(set)));
            let lacking = all.saturating_sub(self.column(set, figure).len());
            (lacking > 0).then(|| {
                format!("{label}: left out {lacking} of {all} runs, which measured no {what}")
            })
        };
        Ok(sets.iter().filter_map(note).collect())
    }
}

/// Pairs the sets of the same name, and notes those that are left over. Where a file has a name
/// several times, the details must agree too.
fn namesakes<'a>(
    [before, after]: [&'a Side; 2],
    notes: &mut Vec<String>,
) -> Vec<(&'a Set, &'a Set)> {
    let key = |Set { runs, details }: &'a Set| {
        let shared = [before, after].iter().any(|side| side.shared_names.contains(&runs.name));
        (&runs.name, shared.then_some(details))
    };
    let mut unpaired: HashMap<_, _> = after.imported.sets.iter().map(|b| (key(b), b)).collect();
    let mut left_out = |side: &Side, set| {
        let label = printable(side.label(set));
        notes.push(format!("{label}: left out, since the other file has no such set"));
    };
    let mut pairs = Vec::new();
    for a in &before.imported.sets {
        match unpaired.remove(&key(a)) {
            Some(b) => pairs.push((a, b)),
            None => left_out(before, a),
        }
    }
    let rest = after.imported.sets.iter().filter(|b| unpaired.contains_key(&key(b)));
    rest.for_each(|b| left_out(after, b));
    pairs
}

fn split_selector(argument: &Path) -> (PathBuf, Option<&str>) {
    let text = argument.to_str().filter(|_| !argument.exists()).unwrap_or_default();
    let mut splits = text.match_indices('#').map(|(at, _)| (&text[..at], &text[at + 1..]));
    match splits.find(|(file, _)| Path::new(file).exists()) {
        Some((file, wanted)) => (file.into(), Some(wanted)),
        None => (argument.into(), None),
    }
}

fn choose_figure(sides: [&Side; 2], wanted: Option<&str>) -> Result<Figure> {
    let named: Vec<_> = sides.into_iter().filter(|side| !side.is_bare_numbers()).collect();
    let Some(first) = named.first() else { return Ok(sides[0].imported.figures[0].clone()) };
    let has = |side: &Side, figure: &Figure| side.figure(&figure.name).is_ok();
    if let [a, b] = named[..] {
        ensure!(
            a.imported.figures.iter().any(|figure| has(b, figure)),
            "{} ({}) and {} ({}) have no figure in common\nCompare two runs of the same tool.",
            a.file,
            a.imported.tool,
            b.file,
            b.imported.tool
        );
    }
    let leading = named.iter().find(|side| side.imported.tool != FLAT_JSON);
    let name = wanted.or(leading.map(|side| side.imported.figures[0].name.as_str()));
    let name = name.with_context(|| {
        format!("cannot tell which field of {} to compare\n{}", first.file, first.figure_choices())
    })?;
    for side in &named {
        side.figure(name)?;
    }
    leading.unwrap_or(first).figure(name).cloned()
}

/// With one file, its first set against each of the others. With two, their only sets, or else
/// the sets of the same name.
pub fn files(before: &Path, after: Option<&Path>, figure: Option<&str>) -> Result<Comparison> {
    let before = Side::read(before)?;
    let second = after.map(Side::read).transpose()?;
    let after = second.as_ref().unwrap_or(&before);
    let figure = choose_figure([&before, after], figure)?;

    let mut notes = Vec::new();
    for side in [Some(&before), second.as_ref()].into_iter().flatten() {
        notes.extend(side.imported.notes.iter().map(|note| format!("{}: {note}", side.file)));
        notes.extend(side.unmeasured(&figure)?);
    }
    let pairs: Vec<_> = match (&before.imported.sets[..], &after.imported.sets[..]) {
        ([_], _) if second.is_none() => {
            bail!("{} holds one set of runs\nName a second file to compare it with.", before.file)
        }
        ([first, rest @ ..], _) if second.is_none() => rest.iter().map(|b| (first, b)).collect(),
        ([a], [b]) => vec![(a, b)],
        _ => namesakes([&before, after], &mut notes),
    };
    let crowded = if before.imported.sets.len() > 1 { &before } else { after };
    ensure!(
        !pairs.is_empty(),
        "{} holds several sets of runs, and none has a namesake in the other file\n{}",
        crowded.file,
        crowded.choices()
    );

    let finding = |(a, b)| {
        Finding::new("", &figure, &[before.labelled(a, &figure), after.labelled(b, &figure)])
    };
    let bare = [&before, after]
        .into_iter()
        .filter(|side| side.is_bare_numbers() && !figure.name.is_empty());
    let assumed = bare.map(|side| {
        format!(
            "{}: its numbers have no unit, and are taken to be {}",
            side.file,
            printable(&figure.name)
        )
    });
    notes.extend(assumed);
    Ok(Comparison { notes, findings: pairs.into_iter().map(finding).collect() })
}
