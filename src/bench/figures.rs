//! The figures that `bench run` measures itself.

use super::record::Better::{Higher, Lower};
use super::record::{Better, Figure};

pub const SECONDS: &str = "seconds";
pub const HOPS: &str = "hops_per_second";
pub const OF_TWINS: &str = "twin_speed_percent";
pub const GUESTS_FIT: &str = "guests_fit";
pub const SLOWEST: &str = "slowest_guest_percent";
pub const HUGE_SPEED: &str = "huge_page_speed_percent";
pub const FILL: &str = "fill_mib_per_second";
pub const DEATHS: &str = "deaths";
pub const COLD_FREED: &str = "cold_freed_percent";
pub const MEMORY: &str = "memory_mib";
pub const REFAULTS: &str = "refaults";
pub const MAJOR_FAULTS: &str = "major_faults";
pub const SWAP_IN: &str = "swap_in_mib";
pub const SWAP_OUT: &str = "swap_out_mib";
pub const PRESSURE: &str = "pressure_percent";
pub const HOST_PRESSURE: &str = "host_pressure_percent";
pub const CORES_AWAKE: &str = "cores_awake";
pub const OVERBOOK_CPU: &str = "overbook_cpu_seconds";
pub const OVERBOOK_CPU_PER_GIB: &str = "overbook_cpu_percent_per_gib";

/// Name, label, unit and direction.
type Row = (&'static str, &'static str, &'static str, Option<Better>);

/// Shown wherever a run has them.
const ALWAYS: [Row; 17] = [
    (HOPS, "speed", "hops/s", Some(Higher)),
    (OF_TWINS, "speed against twins", "%", Some(Higher)),
    (GUESTS_FIT, "guests that fit", "", Some(Higher)),
    (SLOWEST, "slowest guest at the end", "% of its twin", Some(Higher)),
    (HUGE_SPEED, "speed kept", "% of huge-page speed", Some(Higher)),
    (FILL, "a new guest's fill rate", "MiB/s", Some(Higher)),
    (DEATHS, "guests that died", "", Some(Lower)),
    (COLD_FREED, "cold memory freed", "%", Some(Higher)),
    (MEMORY, "memory at the end", "MiB", Some(Lower)),
    (REFAULTS, "refaults", "", Some(Lower)),
    (MAJOR_FAULTS, "major faults", "", Some(Lower)),
    (SWAP_IN, "host swap read", "MiB", Some(Lower)),
    (SWAP_OUT, "host swap written", "MiB", Some(Lower)),
    (PRESSURE, "memory pressure", "%", Some(Lower)),
    (HOST_PRESSURE, "host memory pressure", "%", Some(Lower)),
    (CORES_AWAKE, "cores awake", "", Some(Lower)),
    (OVERBOOK_CPU, "overbook's CPU time", "s", Some(Lower)),
];

/// Shown where the experiment lists them. Most are `overbook stat`'s columns, by their JSON names.
const ON_REQUEST: [Row; 13] = [
    (SECONDS, "time", "s", Some(Lower)),
    (OVERBOOK_CPU_PER_GIB, "overbook's CPU", "% of a core per GiB", Some(Lower)),
    ("user_percent", "%user", "", None),
    ("sys_percent", "%sys", "", None),
    ("wait_percent", "%wait", "", None),
    ("idle_percent", "%idle", "", None),
    ("physc", "physc", "", Some(Lower)),
    ("entc_percent", "%entc", "", Some(Lower)),
    ("lbusy_percent", "lbusy", "", None),
    ("app", "app", "", Some(Higher)),
    ("vcsw", "vcsw", "", Some(Lower)),
    ("phint", "phint", "", Some(Lower)),
    ("steal_percent", "%steal", "", Some(Lower)),
];

fn figure((name, label, unit, better): Row) -> Figure {
    Figure::new(name, label, unit, better)
}

pub fn always_shown() -> impl Iterator<Item = Figure> {
    ALWAYS.into_iter().map(figure)
}

pub fn built_in(name: &str) -> Option<Figure> {
    ALWAYS.into_iter().chain(ON_REQUEST).find(|row| row.0 == name).map(figure)
}

pub fn names() -> impl Iterator<Item = &'static str> {
    ALWAYS.into_iter().chain(ON_REQUEST).map(|row| row.0)
}
