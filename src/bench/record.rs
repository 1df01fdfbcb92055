//! What a stored result holds: everything that a report needs, and nothing derived.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A run's measurements, by figure name.
pub type Values = BTreeMap<String, f64>;

#[derive(Debug)]
pub struct Results {
    pub experiment: Setup,
    /// One for each time that `bench run` added runs, since the host may have changed between.
    pub hosts: Vec<Host>,
    pub runs: Vec<Run>,
}

/// The experiment as it was run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub name: String,
    pub title: String,
    pub scale: String,
    /// Orders the arms in each round.
    pub seed: u64,
    pub figures: Vec<Figure>,
    pub cases: Vec<String>,
    /// The first is the baseline.
    pub arms: Vec<Arm>,
    pub procedures: Vec<Procedure>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Arm {
    pub name: String,
    pub about: String,
}

/// Exactly what one arm does in one case. Runs join a result only while this stays the same.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Procedure {
    pub case: String,
    pub arm: String,
    pub steps: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figure {
    pub name: String,
    pub label: String,
    pub unit: String,
    pub better: Option<Better>,
    /// Gets full statistics, a plot and a place in the TLDR.
    pub headline: bool,
    /// How much worse than the baseline an arm may be.
    pub tolerance_percent: Option<f64>,
}

impl Figure {
    pub fn new(name: &str, label: &str, unit: &str, better: Option<Better>) -> Self {
        Self {
            name: name.into(),
            label: label.into(),
            unit: unit.into(),
            better,
            ..Self::default()
        }
    }

    pub fn with_unit(&self) -> String {
        match self.unit.as_str() {
            "" => self.label.clone(),
            unit => format!("{} ({unit})", self.label),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Better {
    Higher,
    Lower,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    pub kernel: String,
    /// The `bench run` command line.
    pub command: String,
    pub hardware: Vec<Capture>,
    pub software: Vec<Capture>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capture {
    pub command: String,
    pub output: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub case: String,
    pub arm: String,
    /// Counted from 1.
    pub round: u32,
    /// How the guests ran, such as `QEMU, emulated`.
    pub way: String,
    pub kernel: String,
    /// In RFC 3339.
    pub started: String,
    pub seconds: f64,
    /// Why the run failed. Its values are then shown, but enter no statistics.
    pub failure: Option<String>,
    /// Something to know about a run that still counts.
    pub remark: Option<String>,
    pub values: Values,
    pub timeline: Vec<Moment>,
    pub speed: Speed,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub arrivals: Vec<Arrival>,
}

/// How a script's guests fared from one arrival to the next.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Arrival {
    pub guests: u32,
    pub faults_per_guest_second: f64,
    pub memory_bytes: u64,
}

/// The guests' memory at one time in a run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Moment {
    pub seconds: f64,
    pub memory_bytes: u64,
    pub swapped_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Speed {
    pub unit: String,
    /// Seconds into the run, and the speed of all guests together.
    pub points: Vec<(f64, f64)>,
}

impl Results {
    pub fn runs_of<'a>(&'a self, case: &'a str, arm: &'a str) -> impl Iterator<Item = &'a Run> {
        self.runs.iter().filter(move |run| run.case == case && run.arm == arm)
    }
}

/// `arm`, or `case/arm` in an experiment that has cases.
pub fn cell_name(case: &str, arm: &str) -> String {
    if case.is_empty() { arm.into() } else { format!("{case}/{arm}") }
}
