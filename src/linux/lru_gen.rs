//! MGLRU's files: its switch in sysfs, and its generations and commands in debugfs.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use super::interrupt;
use super::root::{Root, naming, write_once};
use crate::units::Pages;

pub const SWITCH: &str = "/sys/kernel/mm/lru_gen/enabled";
pub const FILE: &str = "/sys/kernel/debug/lru_gen";

/// The kernel never evicts from this many youngest generations.
pub const UNEVICTABLE_GENERATIONS: usize = 2;

/// What [`SWITCH`] reads back, which is what was asked for less what the hardware lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    pub on: bool,
    /// Without it, aging reports success but looks at no page.
    pub walks_page_tables: bool,
}

impl Features {
    /// `None` on a kernel without MGLRU.
    pub fn read(root: &Root) -> Option<Self> {
        let bits = u32::from_str_radix(root.read(SWITCH).ok()?.strip_prefix("0x")?, 16).ok()?;
        Some(Self { on: bits & 1 != 0, walks_page_tables: bits & 2 != 0 })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation {
    pub seq: u64,
    /// Since it was born, which is when the one before it ended.
    pub age: Duration,
    /// Anonymous and shared memory.
    pub anon: Pages,
    pub file: Pages,
}

/// One cgroup's pages on one NUMA node, without its children's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lruvec {
    /// 16 bits and recycled on older kernels, so good only while the cgroup is known to exist.
    pub memcg: u64,
    pub node: u32,
    /// Oldest first.
    pub generations: Vec<Generation>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub path: PathBuf,
    pub lruvecs: Vec<Lruvec>,
}

/// Every cgroup's generations.
#[derive(Debug, Default)]
pub struct Listing {
    /// In the kernel's order: each cgroup is followed by its descendants.
    cgroups: Vec<Listed>,
    /// A removed cgroup stays listed while pages are charged to it. A namesake comes after it.
    latest: HashMap<PathBuf, usize>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {0} of {FILE} is not in a format that this version knows")]
pub struct UnknownFormat(usize);

impl Listing {
    pub fn parse(text: &[u8]) -> Result<Self, UnknownFormat> {
        let mut listing = Self::default();
        let mut memcg = 0;
        for (index, line) in text.split(|byte| *byte == b'\n').enumerate() {
            listing.add_line(line, &mut memcg).ok_or(UnknownFormat(index + 1))?;
        }
        Ok(listing)
    }

    fn add_line(&mut self, line: &[u8], memcg: &mut u64) -> Option<()> {
        if let Some(rest) = line.strip_prefix(b"memcg ") {
            // The path is any bytes but a newline, and absent if the controller is disabled.
            let mut parts = rest.trim_ascii_start().splitn(2, |byte| *byte == b' ');
            *memcg = str::from_utf8(parts.next()?).ok()?.parse().ok()?;
            let path = PathBuf::from(OsStr::from_bytes(parts.next().unwrap_or_default()));
            self.latest.insert(path.clone(), self.cgroups.len());
            self.cgroups.push(Listed { path, lruvecs: Vec::new() });
            return Some(());
        }
        let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace();
        let Some(first) = words.next() else { return Some(()) };
        let lruvecs = &mut self.cgroups.last_mut()?.lruvecs;
        let mut number = || words.next()?.parse::<u64>().ok();
        if first == "node" {
            let node = number()?.try_into().ok()?;
            lruvecs.push(Lruvec { memcg: *memcg, node, generations: Vec::with_capacity(4) });
        } else {
            lruvecs.last_mut()?.generations.push(Generation {
                seq: first.parse().ok()?,
                age: Duration::from_millis(number()?),
                anon: Pages(number()?),
                file: Pages(number()?),
            });
        }
        Some(())
    }

    /// The cgroup at `path`, then its descendants. It takes no longer on a host with more cgroups.
    pub fn subtree<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Listed> {
        let first = self.latest.get(path).copied().unwrap_or(self.cgroups.len());
        (first..)
            .zip(&self.cgroups[first..])
            .take_while(move |(_, cgroup)| cgroup.path.starts_with(path))
            .filter(|(index, cgroup)| self.latest.get(&cgroup.path) == Some(index))
            .map(|(_, cgroup)| cgroup)
    }
}

pub struct Snapshot {
    pub listing: Listing,
    pub began: Instant,
    pub ended: Instant,
}

/// The file lists the whole host, so all of this process's targets share each reading of it.
pub struct SharedReader<R> {
    read: R,
    latest: Mutex<Option<Arc<Snapshot>>>,
}

/// The running kernel's.
pub static HOST: SharedReader<fn() -> io::Result<Vec<u8>>> =
    SharedReader::new(|| fs::read(FILE).map_err(|error| naming(Path::new(FILE), error)));

impl<R: Fn() -> io::Result<Vec<u8>>> SharedReader<R> {
    /// Targets that ask within this long of each other are one round.
    const GATHER: Duration = Duration::from_millis(25);
    /// However many ask, and whenever, reading takes at most a fifth of the time.
    const REST_PER_READ: u32 = 4;

    pub const fn new(read: R) -> Self {
        Self { read, latest: Mutex::new(None) }
    }

    /// A listing that shows all that happened before `moment`.
    pub fn since(&self, moment: Instant) -> io::Result<Arc<Snapshot>> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let mut due = moment + Self::GATHER;
        if let Some(snapshot) = &*latest {
            if snapshot.began >= moment {
                return Ok(Arc::clone(snapshot));
            }
            due = due.max(snapshot.ended + (snapshot.ended - snapshot.began) * Self::REST_PER_READ);
        }
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let began = Instant::now();
        let listing = Listing::parse(&(self.read)()?).map_err(io::Error::other)?;
        let snapshot = Arc::new(Snapshot { listing, began, ended: Instant::now() });
        Ok(Arc::clone(latest.insert(snapshot)))
    }
}

impl Lruvec {
    /// Moves every page that was used since the last aging to the youngest generation, then
    /// starts a new one. If that would make five, the oldest two become one.
    ///
    /// If someone else has aged it since the listing, this may do nothing and still succeed.
    pub fn age(&self) -> io::Result<()> {
        let youngest = self.generations.last().map_or(0, |generation| generation.seq);
        // The two flags: look at anonymous pages even without swap, and skip no page table.
        match self.command('+', youngest, "1 1") {
            // Another aging ran at the same time, and started the generation.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            aged => aged,
        }
    }

    /// Evicts about `pages` from generations up to `seq`, for at most `slice`. A page that has
    /// been used since the last aging is spared.
    pub fn evict(&self, seq: u64, pages: Pages, slice: Duration) -> io::Result<()> {
        let with = |swappiness| self.command('-', seq, &format!("{swappiness} {}", pages.0));
        // From Linux 6.14, swappiness 200 goes on into younger anonymous generations while old
        // page cache remains. `max`, from 6.16, leaves page cache out and so stops at `seq`.
        let evict = || match with("max") {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => with("200"),
            evicted => evicted,
        };
        match interrupt::after(slice, evict)? {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            evicted => evicted,
        }
    }

    fn command(&self, sign: char, seq: u64, options: &str) -> io::Result<()> {
        let Self { memcg, node, .. } = self;
        write_once(Path::new(FILE), &format!("{sign} {memcg} {node} {seq} {options}\n"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    fn cgroup(id: u32, path: &str) -> String {
        let generation = |seq| format!(" {seq:10} {:10} {id:10}  {:10} \n", 900 - seq, 0);
        format!("memcg {id:5} {path}\n node     0\n{}", [5, 6, 7].map(generation).concat())
    }

    fn ids(listing: &Listing, path: &str) -> Vec<u64> {
        listing.subtree(Path::new(path)).map(|cgroup| cgroup.lruvecs[0].memcg).collect()
    }

    #[test]
    fn a_subtree_has_its_children_but_no_dead_namesake_or_neighbour() {
        let paths = ["/", "/vm", "/vm/old", "/vm", "/vm/a b", "/vm/a b", "/vm/c", "/vm2"];
        let text: String = (1..).zip(paths).map(|(id, path)| cgroup(id, path)).collect();
        let listing = Listing::parse(text.as_bytes()).unwrap();
        assert_eq!(ids(&listing, "/vm"), [4, 6, 7]);
        assert!(ids(&listing, "/gone").is_empty());
    }

    #[test]
    fn a_path_need_not_be_text_and_an_id_can_be_64_bits() {
        let listing = Listing::parse(b"memcg 4294967296 /\xff\n node 1\n 7 20 3 4\n").unwrap();
        let found = listing.subtree(Path::new(OsStr::from_bytes(b"/\xff"))).next().unwrap();
        let age = Duration::from_millis(20);
        let generations = vec![Generation { seq: 7, age, anon: Pages(3), file: Pages(4) }];
        assert_eq!(found.lruvecs, [Lruvec { memcg: 1 << 32, node: 1, generations }]);
    }

    #[test]
    fn an_unknown_format_is_refused_and_not_guessed_at() {
        for (text, line) in [(" node 0", 1), ("memcg x /", 1), ("memcg 1 /\n node 0\n 1 2 3", 3)] {
            assert_eq!(Listing::parse(text.as_bytes()).unwrap_err(), UnknownFormat(line));
        }
    }

    #[test]
    fn real_kernels_listings_are_read() {
        let sample = |name| {
            let data = PathBuf::from(std::env::var_os("OVERBOOK_TEST_DATA")?);
            Some(Listing::parse(&fs::read(data.join("samples").join(name)).ok()?).unwrap())
        };
        let Some((memcgs, nodes)) =
            sample("lru_gen-memcgs.txt").zip(sample("lru_gen-two-nodes.txt"))
        else {
            return eprintln!("skipped: OVERBOOK_TEST_DATA does not name the lru_gen samples");
        };
        let totals = |listing: &Listing, path| -> Vec<(u64, u64)> {
            let sum = |lruvec: &Lruvec| {
                let pages = lruvec.generations.iter();
                pages.fold((0, 0), |(anon, file), it| (anon + it.anon.0, file + it.file.0))
            };
            listing.subtree(Path::new(path)).flat_map(|it| &it.lruvecs).map(sum).collect()
        };
        assert_eq!(totals(&memcgs, "/user.slice/user-0.slice/session-1.scope"), [(594_554, 1)]);
        assert_eq!(ids(&memcgs, "/user.slice/user-0.slice/user@0.service"), [36, 33]);
        assert_eq!(totals(&nodes, ""), [(18, 4262), (0, 0)]);
    }

    #[test]
    fn a_round_of_targets_among_10_000_cgroups_is_one_read() {
        let text: String = (0..10_000).map(|id| cgroup(id, &format!("/vm{id}"))).collect();
        let reads = AtomicU32::new(0);
        let reader = SharedReader::new(|| {
            reads.fetch_add(1, Ordering::Relaxed);
            Ok(text.clone().into_bytes())
        });
        let (rounds, targets) = (3, 50);
        let all_aged = Barrier::new(targets);
        thread::scope(|scope| {
            for id in (0..10_000).step_by(10_000 / targets) {
                let (reader, all_aged) = (&reader, &all_aged);
                scope.spawn(move || {
                    for _ in 0..rounds {
                        let aged = Instant::now();
                        all_aged.wait();
                        let snapshot = reader.since(aged).unwrap();
                        assert!(snapshot.began >= aged);
                        assert_eq!(ids(&snapshot.listing, &format!("/vm{id}")), [id]);
                    }
                });
            }
        });
        assert_eq!(reads.into_inner(), rounds);
    }
}
