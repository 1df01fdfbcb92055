//! Pairs up the runs in two files, whatever wrote them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::analysis::{Finding, RunSet};
use super::import::{self, FLAT_JSON, Imported};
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
}

impl Side {
    /// Reads `FILE`, or `FILE#SET` for one set in it, by name or by position.
    fn read(argument: &Path) -> Result<Self> {
        let (path, wanted) = split_selector(argument);
        let mut side = Self { file: path.display().to_string(), imported: import::read(&path)? };
        if let Some(wanted) = wanted {
            let sets = &side.imported.sets;
            let by_position = || sets.get(wanted.parse::<usize>().ok()?.checked_sub(1)?);
            let set = sets.iter().find(|set| set.name == wanted).or_else(by_position);
            let set = set.with_context(|| {
                format!("{} has no set \"{}\"\n{}", side.file, printable(wanted), side.choices())
            })?;
            side.imported.sets = vec![set.clone()];
        }
        Ok(side)
    }

    fn choices(&self) -> String {
        let sets = (1..).zip(&self.imported.sets);
        let lines =
            sets.map(|(at, set)| format!("\n  {}#{at}  {}", self.file, printable(&set.name)));
        format!("Choose by number or name:{}", lines.collect::<String>())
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

    /// A set named for its file. Bare numbers are taken to be `figure`.
    fn labelled(&self, set: &RunSet, figure: &Figure) -> RunSet {
        let mut set = set.clone();
        set.name = match set.name.as_str() {
            "" => self.file.clone(),
            name => format!("{}#{name}", self.file),
        };
        for run in &mut set.runs {
            if let Some(value) = run.remove("") {
                run.insert(figure.name.clone(), value);
            }
        }
        set
    }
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

    let pairs: Vec<_> = match (&before.imported.sets[..], &after.imported.sets[..]) {
        ([_], _) if second.is_none() => {
            bail!("{} holds one set of runs\nName a second file to compare it with.", before.file)
        }
        ([first, rest @ ..], _) if second.is_none() => rest.iter().map(|b| (first, b)).collect(),
        ([a], [b]) => vec![(a, b)],
        (all_a, all_b) => {
            let twin = |a: &RunSet| all_b.iter().find(|b| b.name == a.name);
            all_a.iter().filter_map(|a| Some((a, twin(a)?))).collect()
        }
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
    let sides = [Some(&before), second.as_ref()].into_iter().flatten();
    let notes = sides
        .flat_map(|side| side.imported.notes.iter().map(|note| format!("{}: {note}", side.file)));
    Ok(Comparison {
        notes: notes.chain(assumed).collect(),
        findings: pairs.into_iter().map(finding).collect(),
    })
}
