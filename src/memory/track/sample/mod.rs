//! A sample: a few pages that are paged out at random, to count those that come back.
//!
//! It sees guests on any kernel, because a guest cannot use a page that is not mapped. It learns
//! how much is cold, but only roughly where.

use std::io;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::draw::{Cluster, draw};
use super::estimate::{MARGIN_DEVIATIONS, Seen, estimate};
use crate::linux::advise::{Advice, advise, fault_in};
use crate::linux::maps::pages_in;
use crate::linux::pagemap::{Entry, PageState, Pagemap};
use crate::linux::process::{Exited, Process};
use crate::memory::heat::{Pick, Picks};
use crate::memory::huge::HugePages;
use crate::memory::model::{Look, SampleSize};
use crate::memory::reading::{Footprint, Reading};
use crate::memory::survey::{block_of, huge_page_at, huge_size};
use crate::targets::Target;
use crate::units::{Bytes, Pages, page_size};

struct Watched {
    /// Its `pages` are those that have not come back.
    cluster: Cluster,
    drawn: usize,
    address: u64,
    /// Pages that cannot be paged out, because another process or KSM shares them.
    unseen: usize,
    used_at: Option<Duration>,
    collapsed: bool,
    /// Set once all of the huge page is paged out: how many of its pages have come back.
    whole_back: Option<usize>,
    /// The one page that stays even then. Linux 6.1 collapses no range without a writable page, and
    /// a page that is read back from swap is not writable.
    spared: u64,
}

impl Watched {
    fn seen(&self) -> Seen {
        match self.collapsed {
            true => Seen::InUse,
            false => Seen::Counted { pages: self.drawn, idle: self.cluster.pages.len() },
        }
    }

    fn is_quiet(&self) -> bool {
        self.cluster.pages.len() == self.drawn && self.whole_back.unwrap_or(0) == 0
    }

    fn is_split(&self) -> bool {
        self.cluster.huge_page.is_some() && !self.collapsed
    }

    /// Gives how many pages have come back, and whether that was khugepaged's doing.
    fn count(&mut self, pagemap: &Pagemap) -> io::Result<(usize, bool)> {
        let spared = self.spared;
        let Cluster { process, huge_page, pages, .. } = &mut self.cluster;
        let out = pages.len();
        let Some(start) = *huge_page else {
            pages.retain(|&page| pagemap.entry(page).is_ok_and(|entry| !entry.holds_memory()));
            return Ok((out - pages.len(), false));
        };
        let (entries, mut is_huge) = (pagemap.entries(&huge_page_at(start))?, false);
        if entries.iter().copied().all(Entry::is_present) {
            pagemap.scan(&huge_page_at(start), |_, state| is_huge = state == PageState::Huge)?;
        }
        if is_huge {
            // That brought the idle pages back too. Any that are in use will soon show it again.
            page_out(process, pages.iter().copied())?;
            return Ok((out, true));
        }
        pages.retain(|page| !entries[((page - start) / page_size().0) as usize].holds_memory());
        let Some(counted) = &mut self.whole_back else { return Ok((out - pages.len(), false)) };
        let paged_out =
            entries.iter().zip(pages_in(&huge_page_at(start))).filter(|(_, page)| *page != spared);
        let back = paged_out.filter(|(entry, _)| entry.holds_memory()).count();
        let more = back.saturating_sub(*counted);
        *counted += more;
        Ok((more, false))
    }
}

fn page_out(process: &Process, pages: impl Iterator<Item = u64>) -> io::Result<()> {
    let pages: Vec<_> = pages.map(|page| page..page + page_size().0).collect();
    advise(process, &pages, Advice::PageOut).map(drop)
}

/// Page cache comes in large folios, and advice on one page of such a folio unmaps all of it. The
/// rest would look evicted, and be out of reach by address. So it is split first, and mapped again.
fn split_folio(process: &Process, pagemap: &Pagemap, address: u64) -> io::Result<()> {
    /// One fault maps this many pages.
    const FAULT_AROUND: usize = 16;
    if !pagemap.entry(address)?.is_file() {
        return Ok(());
    }
    // The mapping need not be aligned with its file.
    let (page, block) = (page_size().0, block_of(address));
    let around = block.saturating_sub(huge_size().0)..block + 2 * huge_size().0;
    let before = pagemap.entries(&around)?;
    advise(process, std::slice::from_ref(&(address..address + page)), Advice::Cold)?;
    if pagemap.entry(address)?.is_present() {
        return Ok(());
    }
    for stride in [FAULT_AROUND, 1] {
        let pages = pages_in(&around).zip(&before).zip(pagemap.entries(&around)?);
        let lost = pages.filter(|((_, was), now)| was.is_file() && !now.is_present());
        fault_in(process, lost.map(|((address, _), _)| address).step_by(stride))?;
    }
    Ok(())
}

pub struct Sample {
    target: Target,
    pub footprint: Footprint,
    watched: Vec<Watched>,
    idle_by_age: Vec<(Duration, Bytes)>,
    rng: Rng,
    /// For the caller to take: pages that have come back, and whether khugepaged brought any.
    pub faults: u64,
    pub disturbed: bool,
}

impl Sample {
    pub fn draw(target: &Target, resident: Bytes, size: SampleSize) -> io::Result<Self> {
        let mut rng = Rng::new();
        let (clusters, footprint) = draw(target, resident, size, &mut rng)?;
        let watch = |cluster: Cluster| Watched {
            drawn: cluster.pages.len(),
            address: cluster.huge_page.or(cluster.pages.first().copied()).unwrap_or_default(),
            cluster,
            unseen: 0,
            used_at: None,
            collapsed: false,
            whole_back: None,
            spared: 0,
        };
        let (target, watched) = (target.clone(), clusters.into_iter().map(watch).collect());
        let idle_by_age = Vec::new();
        Ok(Self { target, footprint, watched, idle_by_age, rng, faults: 0, disturbed: false })
    }

    /// Gives how much went.
    pub fn page_out(&mut self, huge: &mut HugePages) -> io::Result<Bytes> {
        self.by_process(|process, pagemap, group| {
            for Watched { cluster, unseen, drawn, address, .. } in group.iter_mut() {
                if cluster.in_private_file {
                    split_folio(process, pagemap, *address)?;
                }
                cluster.pages.retain(|&page| pagemap.entry(page).is_ok_and(Entry::is_exclusive));
                *unseen = *drawn - cluster.pages.len();
                cluster.huge_page.inspect(|&start| huge.keep_whole(&cluster.process, start));
            }
            page_out(process, group.iter().flat_map(|it| it.cluster.pages.iter().copied()))
        })?;
        Ok(self.watched.iter().map(|it| Pages(it.cluster.pages.len() as u64).bytes()).sum())
    }

    /// Pages out the whole of a few quiet huge pages. A sample misses the odd hot page, and one
    /// is enough to keep a huge page in memory.
    pub fn page_out_whole(&mut self, most: u64) -> io::Result<Bytes> {
        let untried = |it: &&mut Watched| it.is_split() && it.is_quiet() && it.whole_back.is_none();
        let chosen =
            self.rng.choose_multiple(self.watched.iter_mut().filter(untried), most as usize);
        let size = huge_size().scale(chosen.len() as f64);
        for watched in chosen {
            watched.whole_back = Some(0);
            let (Range { start, end }, page) = (huge_page_at(watched.address), page_size().0);
            let unsampled = |address: &u64| !watched.cluster.pages.contains(address);
            watched.spared = pages_in(&(start..end)).find(unsampled).unwrap_or(start);
            let rest = [start..watched.spared, watched.spared + page..end];
            let rest: Vec<_> = rest.into_iter().filter(|part| !part.is_empty()).collect();
            // Twice, because the first call only drains pages that wait to join the LRU.
            for _ in 0..2 {
                advise(&watched.cluster.process, &rest, Advice::PageOut)?;
            }
        }
        Ok(size)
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

    /// Whether khugepaged could be undoing part of it.
    pub fn has_split_pages(&self) -> bool {
        self.watched.iter().any(Watched::is_split)
    }

    /// Looks at which pages have come back.
    pub fn count(&mut self) -> io::Result<()> {
        let (mut faults, mut disturbed) = (0, false);
        self.by_process(|_, pagemap, group| {
            for watched in
                group.iter_mut().filter(|it| !it.collapsed && !it.cluster.pages.is_empty())
            {
                let (back, by_khugepaged) = watched.count(pagemap)?;
                (faults, disturbed) = (faults + back as u64, disturbed || by_khugepaged);
            }
            Ok(())
        })?;
        self.faults += faults;
        self.disturbed |= disturbed;
        Ok(())
    }

    pub fn look(&mut self, look: &Look, huge: &mut HugePages) -> io::Result<Reading> {
        self.count()?;
        for watched in self.watched.iter_mut().filter(|watched| !watched.is_quiet()) {
            watched.used_at.get_or_insert(look.age);
        }
        // Past the window's usual end, what was idle at its early looks is out of date.
        self.idle_by_age.retain(|_| look.age <= look.window);
        let reading = self.reading_at(look.age);
        match look.keep_split {
            None => {}
            Some(0) => collapse(self.watched.iter_mut().filter(|it| !it.is_quiet()), huge),
            Some(spared) => {
                let in_use = |it: &&mut Watched| {
                    it.is_split() && it.cluster.pages.len() + it.unseen < it.drawn
                };
                let mut in_use: Vec<_> = self.watched.iter_mut().filter(in_use).collect();
                self.rng.shuffle(&mut in_use);
                collapse(in_use.into_iter().skip(spared), huge);
            }
        }
        Ok(reading)
    }

    /// Notes what is idle now as idle for `age`, and sums up the window so far.
    fn reading_at(&mut self, age: Duration) -> Reading {
        let of_class = |huge: bool| {
            let class = self.watched.iter().filter(|it| it.cluster.huge_page.is_some() == huge);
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
        let margin = Bytes((MARGIN_DEVIATIONS * deviation) as u64) + self.unseen();
        let wholly_idle = huge_bytes.scale(huge.quiet * self.share_confirmed_idle());
        let quiet: usize = self.picks().quiet_stretches(age).map(<[Pick]>::len).sum();
        Reading {
            mixed_huge: huge_bytes - wholly_idle,
            stranded: idle_in_huge - wholly_idle,
            quiet: resident.scale(quiet as f64 / self.watched.len().max(1) as f64),
            ..Reading::from_idle(self.footprint, &self.idle_by_age, margin.min(resident))
        }
    }

    pub fn picks(&self) -> Picks {
        let pick = |watched: &Watched| Pick {
            pid: watched.cluster.process.pid(),
            address: watched.address,
            idle_share: watched.cluster.pages.len() as f64 / watched.drawn.max(1) as f64,
            used_at: watched.used_at,
        };
        Picks::new(self.watched.iter().map(pick).collect())
    }

    /// What other processes map too, so that it could not be paged out. It counts as hot. Merged
    /// pages cannot be either, but they are counted exactly, and apart.
    pub fn unseen(&self) -> Bytes {
        let sum = |of: fn(&Watched) -> usize| self.watched.iter().map(of).sum::<usize>() as f64;
        let share = sum(|watched| watched.unseen) / sum(|watched| watched.drawn).max(1.0);
        self.footprint.resident.scale(share) - self.footprint.merged
    }

    /// Of the huge pages whose sample is quiet, the share that is idle throughout, erring low.
    fn share_confirmed_idle(&self) -> f64 {
        let quiet = self.watched.iter().filter(|it| it.cluster.pages.len() == it.drawn);
        let probed: Vec<bool> = quiet.filter_map(|it| Some(it.whole_back? > 0)).collect();
        let idle = probed.iter().filter(|touched| !**touched).count();
        idle.saturating_sub(usize::from(idle < probed.len())) as f64 / probed.len().max(1) as f64
    }

    /// Collapses the huge pages that are in use. What is idle stays out, with what was evicted.
    pub fn leave_out(&mut self, huge: &mut HugePages) {
        collapse(self.watched.iter_mut().filter(|watched| !watched.is_quiet()), huge);
    }

    /// Maps all of it again, and collapses its huge pages.
    pub fn put_back(&mut self, huge: &mut HugePages) {
        let mut faults = 0;
        let _ = self.by_process(|process, _, group| {
            collapse(group.iter_mut(), huge);
            let base = group.iter().filter(|watched| watched.cluster.huge_page.is_none());
            let out = base.flat_map(|watched| watched.cluster.pages.iter().copied());
            fault_in(process, out.inspect(|_| faults += 1))
        });
        self.faults += faults;
    }
}

/// All at once, since each may have to wait for its writes to end.
fn collapse<'a>(clusters: impl Iterator<Item = &'a mut Watched>, huge: &mut HugePages) {
    let mut places = Vec::new();
    for watched in clusters.filter(|watched| watched.is_split()) {
        let Cluster { process, pages, .. } = &watched.cluster;
        let whole = huge_page_at(watched.address);
        let entries = Pagemap::open(process).and_then(|pagemap| pagemap.entries(&whole));
        let missing = entries.iter().flatten().filter(|entry| !entry.is_present()).count();
        // With more missing than we paged out, the kernel has reclaimed it or a balloon has it.
        if watched.whole_back.is_some() || missing <= pages.len() {
            places.push((process.pid(), watched.address));
            watched.collapsed = true;
        }
    }
    huge.collapse(&places);
}
