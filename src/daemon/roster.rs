//! The daemon's list of targets, and the log of their coming and going.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use crate::target::{FIRECRACKER_CAUTION, Finder, Selection, Spec, Target, TargetId};

pub struct Roster {
    finder: Finder,
    present: HashMap<TargetId, Target>,
    passed_over: HashSet<TargetId>,
    missing: HashSet<Spec>,
}

impl Roster {
    pub fn new(selection: Selection) -> Self {
        Self {
            finder: Finder::new(selection),
            present: HashMap::new(),
            passed_over: HashSet::new(),
            missing: HashSet::new(),
        }
    }

    pub fn select(&mut self, selection: Selection) {
        self.finder.set_selection(selection);
    }

    /// The new list, if it may have changed.
    pub fn refresh(&mut self) -> Result<Option<Vec<Target>>> {
        let Some(found) = self.finder.poll()? else { return Ok(None) };
        let present = found.targets.iter().map(|target| (target.id(), target.clone())).collect();
        let mut before = std::mem::replace(&mut self.present, present);
        for target in found.targets.iter().filter(|target| before.remove(&target.id()).is_none()) {
            tracing::info!("{target}: found");
            if target.is_firecracker() {
                tracing::warn!("{target}: {FIRECRACKER_CAUTION}");
            }
        }
        before.values().for_each(|target| tracing::info!("{target}: gone"));

        for target in found.passed_over.iter().filter(|t| !self.passed_over.contains(&t.id())) {
            tracing::info!("{}", target.why_passed_over());
        }
        self.passed_over = found.passed_over.iter().map(Target::id).collect();
        for (spec, error) in found.missing.iter().filter(|(spec, _)| !self.missing.contains(spec)) {
            match spec {
                Spec::Pid(pid) if before.values().any(|gone| gone.pid() == Some(*pid)) => {}
                Spec::Pid(_) => tracing::warn!("{error:#}"),
                _ => tracing::warn!("{error:#}\nIt is looked for again every few seconds."),
            }
        }
        self.missing = found.missing.into_iter().map(|(spec, _)| spec).collect();
        Ok(Some(found.targets))
    }

    /// Whether every target was named by pid and has exited, so that none can ever come.
    pub fn is_hopeless(&self, selection: &Selection) -> bool {
        let gone = |spec| matches!(spec, &Spec::Pid(_)) && self.missing.contains(spec);
        !selection.specs.is_empty() && selection.specs.iter().all(gone)
    }
}
