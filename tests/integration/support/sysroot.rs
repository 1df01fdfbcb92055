//! Made-up machines, as the files that `--sysroot` reads.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::program::{Finished, command};

pub struct Sysroot(pub TempDir);

impl Sysroot {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn unpacked(archive: &std::path::Path) -> Self {
        let root = Self::empty();
        let mut tar = Command::new("tar");
        tar.args(["--strip-components=1", "-xzf"]).arg(archive).arg("-C").arg(root.0.path());
        Finished::of(&mut tar).succeeds();
        root
    }

    /// Cores of `threads` adjacent CPUs, whose small cores take their CPUs in turn as on POWER.
    pub fn with_cores(cores: u32, threads: u32, small_cores: u32) -> Self {
        let root = Self::empty();
        for cpu in 0..cores * threads {
            let core = cpu / threads * threads..(cpu / threads + 1) * threads;
            let small = core.clone().filter(|other| other % small_cores == cpu % small_cores);
            root.cpu_file(cpu, "topology/thread_siblings", &mask(core));
            root.cache(cpu, 1, small);
        }
        root
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    pub fn cpu_file(&self, cpu: u32, file: &str, text: &str) {
        self.write(&format!("sys/devices/system/cpu/cpu{cpu}/{file}"), text);
    }

    pub fn cache(&self, cpu: u32, level: u32, shared: impl IntoIterator<Item = u32>) {
        let facts = [("level", level.to_string()), ("type", "Data".into())];
        for (file, text) in facts.into_iter().chain([("shared_cpu_map", mask(shared))]) {
            self.cpu_file(cpu, &format!("cache/index{level}/{file}"), &text);
        }
    }

    pub fn node(&self, node: u32, cpus: impl IntoIterator<Item = u32>) {
        self.write(&format!("sys/devices/system/node/node{node}/cpumap"), &mask(cpus));
    }

    pub fn run(&self, args: &[&str]) -> Finished {
        Finished::of(command(args).arg("--sysroot").arg(self.0.path()))
    }
}

/// The kernel's hex notation.
pub fn mask(cpus: impl IntoIterator<Item = u32>) -> String {
    let mut words = [0u32; 24];
    cpus.into_iter().for_each(|cpu| words[23 - cpu as usize / 32] |= 1 << (cpu % 32));
    words.map(|word| format!("{word:08x}")).join(",")
}

/// The CPUs in a list such as `0-3,8`.
pub fn cpu_list(list: &str) -> Vec<u32> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().unwrap()..=last.parse().unwrap()
    };
    list.trim().split(',').flat_map(range).collect()
}
