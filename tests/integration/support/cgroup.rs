//! A memory cgroup for one test. It reads the kernel's files itself, as a check on the program.

use std::fs;
use std::path::{Path, PathBuf};

const V1_MOUNT: &str = "/sys/fs/cgroup/memory";

pub struct TestCgroup {
    dir: PathBuf,
}

fn is_v1() -> bool {
    Path::new(V1_MOUNT).join("memory.stat").exists()
}

/// A name that no other test has, for a cgroup or a guest.
pub fn unique(stem: &str) -> String {
    format!("{stem}-{:08x}", fastrand::u32(..))
}

impl TestCgroup {
    /// Below our own cgroup on v1; at the top on v2, where ours has processes in it.
    pub fn new() -> Self {
        let parent = if is_v1() {
            let listing = fs::read_to_string("/proc/self/cgroup").unwrap();
            let own = listing.lines().find_map(|line| line.split_once(":memory:")).unwrap().1;
            format!("{V1_MOUNT}{own}")
        } else {
            "/sys/fs/cgroup".into()
        };
        Self::below(Path::new(&parent), &unique("overbook-test"))
    }

    /// Drop it before its parent.
    pub fn child(&self, name: &str) -> Self {
        Self::below(&self.dir, name)
    }

    fn below(parent: &Path, name: &str) -> Self {
        if !is_v1() {
            fs::write(parent.join("cgroup.subtree_control"), "+memory").unwrap();
        }
        let dir = parent.join(name);
        fs::create_dir(&dir).unwrap();
        Self { dir }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn target(&self) -> String {
        format!("cgroup:{}", self.dir.display())
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.dir.join(file)).unwrap().trim().into()
    }

    pub fn write(&self, file: &str, value: impl ToString) {
        fs::write(self.dir.join(file), value.to_string()).unwrap();
    }

    pub fn limit_file(&self) -> &'static str {
        if is_v1() { "memory.limit_in_bytes" } else { "memory.max" }
    }

    pub fn charge(&self) -> u64 {
        self.read(if is_v1() { "memory.usage_in_bytes" } else { "memory.current" }).parse().unwrap()
    }

    /// Only v2 has it.
    pub fn swap(&self) -> u64 {
        self.read("memory.swap.current").parse().unwrap()
    }

    /// Has the kernel reclaim what it can. It reports falling short as an error.
    pub fn empty(&self) {
        let file = if is_v1() { "memory.force_empty" } else { "memory.reclaim" };
        let _ = fs::write(self.dir.join(file), self.charge().to_string());
    }

    /// A line of `memory.stat`, children included.
    pub fn stat(&self, key: &str) -> u64 {
        let key = if is_v1() { format!("total_{key} ") } else { format!("{key} ") };
        let stats = self.read("memory.stat");
        stats.lines().find_map(|line| line.strip_prefix(&key)).unwrap().parse().unwrap()
    }

    /// Pages that came back from swap, by whichever counter saw more.
    pub fn refaults(&self) -> u64 {
        // A fault reads 8 pages at most. Any more were read ahead by another test's guest.
        let faults = self.stat("pgmajfault");
        self.stat("workingset_refault_anon").clamp(faults, 8 * faults)
    }
}

impl Drop for TestCgroup {
    fn drop(&mut self) {
        remove(&self.dir);
    }
}

/// A process that was killed can take a moment to leave.
pub fn remove(dir: &Path) {
    for _ in 0..500 {
        if fs::remove_dir(dir).is_ok() || !dir.exists() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    eprintln!("could not remove {}", dir.display());
}
