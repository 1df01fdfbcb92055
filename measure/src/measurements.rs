//! Every command whose result is in the manual.

pub struct Measurement {
    pub name: &'static str,
    /// On two cores.
    pub minutes: u32,
    /// For `sh`. Commands that store to the same file share their runs.
    pub command: &'static str,
    pub prints: Prints,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Prints {
    /// The report of `bench run`, with `--json`.
    Report,
    JsonLines,
    Text,
}

impl Measurement {
    pub fn needs_traces(&self) -> bool {
        self.command.contains("$TRACES")
    }
}

const fn report(name: &'static str, minutes: u32, command: &'static str) -> Measurement {
    Measurement { name, minutes, command, prints: Prints::Report }
}

const fn lines(name: &'static str, minutes: u32, command: &'static str) -> Measurement {
    Measurement { name, minutes, command, prints: Prints::JsonLines }
}

/// The measurement that [`PLOT`] follows.
pub const PEERS: &str = "traces-peers";
pub const PLOT: &str = "overbook bench report traces.jsonl --plot saved-against-waited";

pub const ALL: [Measurement; 15] = [
    Measurement { name: "demo", minutes: 1, command: "overbook demo --yes", prints: Prints::Text },
    report("traces", 61, "overbook bench run traces --set traces=$TRACES --set size=1000M"),
    report("fit", 35, "overbook bench run traces-fit --set traces=$TRACES"),
    report("wake", 6, "overbook bench run wake --case 4k --case thp"),
    lines("daemon-64", 7, "cargo bench --bench daemon -- 64"),
    report("fleet", 10, "overbook bench run fleet --arm kernel --arm overbook"),
    report("multichase", 3, "overbook bench run multichase"),
    report("packing", 2, "overbook bench run ebizzy --case light"),
    report("memcached", 5, "overbook bench run memcached --set twins=true"),
    report("spark", 4, "overbook bench run spark"),
    lines("daemon-640", 8, "cargo bench --bench daemon -- 640"),
    lines("soak", 20, "cargo bench --bench daemon -- soak"),
    report(
        PEERS,
        13,
        "overbook bench run traces --set traces=$TRACES --set size=1000M --arm overbook \
         --arm senpai --arm kernel-limited --set baseline_speed_up=10",
    ),
    report(
        "traces-generated",
        31,
        "overbook bench run traces --set size=256M --set minutes=30 -o generated.jsonl",
    ),
    report(
        "fit-generated",
        12,
        "overbook bench run traces-fit --set speed_up=5 --set options='--cold-after 24s' \
         -o generated-fit.jsonl",
    ),
];
