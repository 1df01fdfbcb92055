//! One sample, from paging it out to putting it back.

use std::io;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::draw::{Cluster, Effort, draw};
use super::estimate::{MARGIN_DEVIATIONS, Seen, estimate};
use crate::linux::advise::{Advice, advise, fault_in};
use crate::linux::pagemap::{PageState, Pagemap};
use crate::linux::process::{Exited, Process};
use crate::memory::heat::{Pick, Picks};
use crate::memory::huge::{HugePages, huge_page_at};
use crate::memory::reading::{Footprint, Reading};
use crate::target::Target;
use crate::units::{Bytes, page_size};

struct Watched {
    /// Its `pages` are those that have not come back.
    cluster: Cluster,
    drawn: usize,
    address: u64,
    /// Pages that cannot be paged out, because another process or KSM shares them.
    unseen: usize,
    healed: bool,
    /// khugepaged rebuilt it before any use was seen, so it says nothing either way.
    lost: bool,
    /// Set once all of the huge page is paged out: how many of its pages have come back.
    whole_back: Option<usize>,
}

impl Watched {
    fn seen(&self) -> Seen {
        match self.healed {
            true => Seen::InUse,
            false => Seen::Counted { pages: self.drawn, idle: self.cluster.pages.len() },
        }
    }

    fn is_quiet(&self) -> bool {
        self.cluster.pages.len() == self.drawn && self.whole_back.unwrap_or(0) == 0
    }

    fn is_split(&self) -> bool {
        self.cluster.huge_page.is_some() && !self.healed
    }
}

pub struct Window {
    target: Target,
    pub began: Instant,
    footprint: Footprint,
    watched: Vec<Watched>,
    idle_by_age: Vec<(Duration, Bytes)>,
    /// Faults that the sample has caused, for the caller to take.
    pub faults: u64,
}

impl Window {
    pub fn open(target: &Target, effort: Effort, rng: &mut Rng) -> io::Result<Self> {
        let (clusters, footprint) = draw(target, effort, rng)?;
        let watch = |cluster: Cluster| Watched {
            drawn: cluster.pages.len(),
            address: cluster.huge_page.or(cluster.pages.first().copied()).unwrap_or_default(),
            cluster,
            unseen: 0,
            healed: false,
            lost: false,
            whole_back: None,
        };
        let mut window = Self {
            target: target.clone(),
            began: Instant::now(),
            footprint,
            watched: clusters.into_iter().map(watch).collect(),
            idle_by_age: Vec::new(),
            faults: 0,
        };
        window.by_process(|process, pagemap, group| {
            for watched in group.iter_mut() {
                let pages = &mut watched.cluster.pages;
                pages.retain(|&page| pagemap.entry(page).is_ok_and(|entry| entry.is_exclusive()));
                watched.unseen = watched.drawn - pages.len();
            }
            let pages = group.iter().flat_map(|watched| &watched.cluster.pages);
            let pages: Vec<_> = pages.map(|&page| page..page + page_size().0).collect();
            advise(process, &pages, Advice::PageOut).map(drop)
        })?;
        window.began = Instant::now();
        Ok(window)
    }

    /// Runs `act` on each process's clusters, and forgets a cgroup's processes that have exited.
    fn by_process(
        &mut self,
        mut act: impl FnMut(&Process, &Pagemap, &mut [Watched]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut gone = Vec::new();
        let same = |a: &Watched, b: &Watched| a.cluster.process.pid() == b.cluster.process.pid();
        for group in self.watched.chunk_by_mut(same) {
            let process = group[0].cluster.process.clone();
            let acted = Pagemap::open(&process).and_then(|pagemap| act(&process, &pagemap, group));
            match (process.is_gone(), self.target.process()) {
                (true, Some(_)) => return Err(Exited.into()),
                (true, None) => gone.push(process.pid()),
                (false, _) => acted?,
            }
        }
        self.watched.retain(|watched| !gone.contains(&watched.cluster.process.pid()));
        Ok(())
    }

    /// Looks at which pages have come back.
    pub fn count(&mut self) -> io::Result<()> {
        let mut faults = 0;
        self.by_process(|_, pagemap, group| {
            for watched in group.iter_mut().filter(|watched| !watched.healed) {
                let (pages, before) = (watched.cluster.pages.len(), &mut watched.cluster.pages);
                before.retain(|&page| pagemap.entry(page).is_ok_and(|e| !e.holds_memory()));
                faults += pages - before.len();
                // khugepaged can rebuild it meanwhile, which brings back the idle pages too.
                let just_emptied = pages > 0 && before.is_empty();
                if let Some(start) = watched.cluster.huge_page.filter(|_| just_emptied) {
                    pagemap.scan(&huge_page_at(start), |_, state| {
                        watched.healed = state == PageState::Huge
                    })?;
                    watched.lost = watched.healed && pages + watched.unseen == watched.drawn;
                }
                if let Some((counted, start)) = watched.whole_back.zip(watched.cluster.huge_page) {
                    let entries = pagemap.entries(&huge_page_at(start))?;
                    let back = entries.iter().filter(|entry| entry.holds_memory()).count();
                    watched.whole_back = Some(back.max(counted));
                    faults += back.saturating_sub(counted);
                }
            }
            Ok(())
        })?;
        self.faults += faults as u64;
        Ok(())
    }

    /// Pages out the whole of a few quiet huge pages. A sample misses the odd hot page, and one
    /// is enough to keep a huge page in memory.
    pub fn probe_whole(&mut self, most: usize, rng: &mut Rng) -> io::Result<()> {
        let quiet = self.watched.iter_mut().filter(|w| w.is_split() && w.is_quiet());
        for watched in rng.choose_multiple(quiet, most) {
            let whole: Vec<_> = watched.cluster.huge_page.map(huge_page_at).into_iter().collect();
            // Twice, because the first call only drains pages that wait to join the LRU.
            for _ in 0..2 {
                advise(&watched.cluster.process, &whole, Advice::PageOut)?;
            }
            watched.whole_back = Some(0);
        }
        Ok(())
    }

    /// Heals the huge pages that are in use, except for `spared` that go on being counted.
    pub fn heal_in_use(&mut self, spared: usize, rng: &mut Rng) {
        let in_use = |watched: &&mut Watched| {
            watched.is_split() && watched.cluster.pages.len() + watched.unseen < watched.drawn
        };
        let mut in_use: Vec<&mut Watched> = self.watched.iter_mut().filter(in_use).collect();
        rng.shuffle(&mut in_use);
        self.faults += heal(in_use.into_iter().skip(spared));
    }

    /// Heals every huge page that any access was seen in.
    pub fn heal_touched(&mut self) {
        let touched = self.watched.iter_mut().filter(|w| w.is_split() && !w.is_quiet());
        self.faults += heal(touched);
    }

    fn telling(&self) -> impl Iterator<Item = &Watched> {
        self.watched.iter().filter(|watched| !watched.lost)
    }

    /// Notes what is idle now as idle for `age`, and sums up the window so far.
    pub fn reading_at(&mut self, age: Duration) -> Reading {
        let of_class = |huge: bool| {
            let class = self.telling().filter(|w| w.cluster.huge_page.is_some() == huge);
            estimate(&class.map(Watched::seen).collect::<Vec<_>>())
        };
        let (base, huge) = (of_class(false), of_class(true));
        let Footprint { resident, huge: huge_bytes, .. } = self.footprint;
        let base_bytes = resident - huge_bytes;
        let idle_in_huge = huge_bytes.scale(huge.idle);
        self.idle_by_age.push((age, base_bytes.scale(base.idle) + idle_in_huge));

        let deviation = f64::hypot(
            base_bytes.0 as f64 * base.variance.sqrt(),
            huge_bytes.0 as f64 * huge.variance.sqrt(),
        );
        let margin = Bytes((MARGIN_DEVIATIONS * deviation) as u64) + resident.scale(self.unseen());
        let wholly_idle = huge_bytes.scale(huge.quiet * self.share_confirmed_idle());
        Reading {
            mixed_huge: huge_bytes - wholly_idle,
            stranded: idle_in_huge - wholly_idle,
            ..Reading::from_idle(self.footprint, &self.idle_by_age, margin.min(resident))
        }
    }

    /// Past the window's usual end, what was idle at its early looks is out of date.
    pub fn forget_looks(&mut self) {
        self.idle_by_age.clear();
    }

    pub fn picks(&self) -> Picks {
        let idle_share = |w: &Watched| w.cluster.pages.len() as f64 / w.drawn.max(1) as f64;
        let pick = |watched: &Watched| Pick {
            pid: watched.cluster.process.pid(),
            address: watched.address,
            idle_share: idle_share(watched),
        };
        Picks::new(self.telling().map(pick).collect())
    }

    /// The share of the sample that could not be paged out. It counts as hot.
    pub fn unseen(&self) -> f64 {
        let sum = |of: fn(&Watched) -> usize| self.watched.iter().map(of).sum::<usize>() as f64;
        sum(|watched| watched.unseen) / sum(|watched| watched.drawn).max(1.0)
    }

    /// Of the huge pages whose sample is quiet, the share that is idle throughout, erring low.
    fn share_confirmed_idle(&self) -> f64 {
        let quiet = self.watched.iter().filter(|w| !w.healed && w.cluster.pages.len() == w.drawn);
        let probed: Vec<bool> = quiet.filter_map(|w| Some(w.whole_back? > 0)).collect();
        let idle = probed.iter().filter(|touched| !**touched).count();
        idle.saturating_sub(usize::from(idle < probed.len())) as f64 / probed.len().max(1) as f64
    }

    pub fn still_split(&self) -> HugePages {
        let mut split = HugePages::default();
        for watched in self.watched.iter().filter(|watched| watched.is_split()) {
            watched.cluster.huge_page.inspect(|&start| split.add(&watched.cluster.process, start));
        }
        split
    }

    /// Maps the sample again and heals its huge pages. Returns the faults that this took.
    pub fn put_back(mut self) -> u64 {
        let mut faults = self.faults;
        let _ = self.by_process(|process, _, group| {
            let base = group.iter().filter(|watched| watched.cluster.huge_page.is_none());
            let out: Vec<u64> = base.flat_map(|watched| watched.cluster.pages.clone()).collect();
            faults += out.len() as u64;
            faults += heal(group.iter_mut().filter(|w| w.is_split()));
            fault_in(process, out)
        });
        faults
    }
}

/// All at once, since each may have to wait for its writes to end. Returns how many pages that
/// brought back.
fn heal<'a>(split: impl Iterator<Item = &'a mut Watched>) -> u64 {
    let (mut places, mut brought_back) = (HugePages::default(), 0);
    for watched in split {
        let Cluster { process, huge_page: Some(start), pages } = &watched.cluster else { continue };
        let entries = Pagemap::open(process).and_then(|map| map.entries(&huge_page_at(*start)));
        let missing = entries.iter().flatten().filter(|entry| !entry.is_present()).count();
        // With more missing than we paged out, the kernel has reclaimed it or a balloon has it.
        if watched.whole_back.is_some() || missing <= pages.len() {
            places.add(process, *start);
            (watched.healed, brought_back) = (true, brought_back + missing as u64);
        }
    }
    places.collapse();
    brought_back
}
