//! What PowerVM tells a partition about itself.

use std::collections::HashMap;

use super::root::Root;

/// The numeric fields of `lparcfg`. Which are present depends on firmware and partition type.
#[derive(Clone, Debug)]
pub struct Lparcfg(HashMap<String, u64>);

impl Lparcfg {
    /// `None` anywhere but on PowerVM. A read interrupts every CPU, so keep them rare.
    pub fn read(root: &Root) -> Option<Self> {
        let paths = ["/proc/ppc64/lparcfg", "/proc/powerpc/lparcfg"];
        paths.iter().find_map(|path| root.read(path).ok()).map(|text| Self::parse(&text))
    }

    pub fn parse(text: &str) -> Self {
        let field = |line: &str| {
            let (key, value) = line.split_once('=')?;
            Some((key.trim().to_string(), value.trim().parse().ok()?))
        };
        Self(text.lines().filter_map(field).collect())
    }

    pub fn get(&self, key: &str) -> Option<u64> {
        self.0.get(key).copied()
    }

    pub fn is_shared(&self) -> bool {
        self.get("shared_processor_mode") == Some(1)
    }
}

/// Ticks a second of the clock that `purr` and `pool_idle_time` count in.
pub fn timebase(root: &Root) -> Option<u64> {
    let cpuinfo = root.read("/proc/cpuinfo").ok()?;
    let line = cpuinfo.lines().find(|line| line.starts_with("timebase"))?;
    line.split_once(':')?.1.trim().parse().ok()
}

/// Interrupts that arrived for another partition, over all CPUs since boot.
pub fn phantom_interrupts(root: &Root) -> Option<u64> {
    let interrupts = root.read("/proc/interrupts").ok()?;
    let row = interrupts.lines().find_map(|line| line.trim_start().strip_prefix("SPU:"))?;
    let counts = row.split_whitespace().map_while(|count| count.parse::<u64>().ok());
    Some(counts.fold(0, u64::saturating_add))
}
