//! The `mglru` tracker: has the kernel sort a cgroup's pages into generations by last use. It pages
//! nothing out to learn that, and so needs no swap.

mod history;
pub mod lists;
pub mod support;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::lists::Lists;
use super::Tracker;
use super::self_test::Subject;
use crate::linux::memcg::Memcg;
use crate::linux::root::Root;
use crate::memory::model::Look;
use crate::memory::reading::{Footprint, Reading};
use crate::memory::survey::footprint;
use crate::targets::Target;
use crate::units::Bytes;

/// The most of the time that may go on aging one target.
const LOCKLESS_DUTY: f64 = 0.10;
/// Under KVM's MMU lock, that is also the time for which the guest's faults can stall.
const LOCKED_DUTY: f64 = 0.02;

/// A target with less than this share of its memory in its cgroup's generations is refused.
const MIN_LISTED_SHARE: f64 = 0.9;
/// Libraries' data, and the like, that a small process has from before it entered its cgroup.
const FEW_UNLISTED: Bytes = Bytes::mib(4);

pub struct Mglru {
    target: Target,
    /// The evictor names generations from these.
    pub lists: Rc<RefCell<Lists>>,
    duty: f64,
    rest: Duration,
    /// The ages at which this window has had the kernel start a generation.
    agings: Vec<Duration>,
}

impl Mglru {
    pub fn new(target: &Target, own: Result<Memcg>) -> Result<Self> {
        support::check_interface(&Root::host())?;
        let memcg = own?;
        let is_vm = target.uses_kvm();
        support::check(if is_vm { Subject::Guest } else { Subject::Process })?;

        let mut lists = Lists::new(memcg.cgroup().clone());
        let resident = footprint(target)?.private();
        lists.refresh()?;
        ensure!(
            lists.total() + FEW_UNLISTED >= resident.scale(MIN_LISTED_SHARE),
            "only {} of its {resident} is in its cgroup's generations\n\
             Memory stays with the cgroup in which it was first touched: start it inside its own.",
            lists.total()
        );
        let locked = is_vm && !support::is_lockless(&Root::host());
        Ok(Self {
            target: target.clone(),
            lists: Rc::new(RefCell::new(lists)),
            duty: if locked { LOCKED_DUTY } else { LOCKLESS_DUTY },
            rest: Duration::ZERO,
            agings: Vec::new(),
        })
    }

    fn age(&mut self) -> Result<()> {
        let cost = self.lists.borrow_mut().age()?;
        self.rest += cost.div_f64(self.duty);
        tracing::debug!("{}: aging took {cost:.1?} of CPU", self.target);
        Ok(())
    }

    /// The ages that the bands start at. They double beyond the window, as far as anything is old.
    fn band_ages(&self, Look { age, window, .. }: Look) -> Vec<Duration> {
        let mut ages = self.agings.clone();
        if age >= window {
            ages.extend([window / 8, window / 2]);
            ages.retain(|age| *age < window);
            ages.push(window);
            let doubled = std::iter::successors(Some(window * 2), |age| age.checked_mul(2));
            ages.extend(doubled.take_while(|age| self.lists.borrow().idle(*age) > Bytes::ZERO));
        }
        ages.sort();
        ages.dedup();
        ages
    }
}

impl Tracker for Mglru {
    /// Ages once, so that whatever stays behind from now on is idle.
    fn open(&mut self, _: Footprint) -> Result<()> {
        self.agings.clear();
        self.age()
    }

    fn look(
        &mut self,
        look: &Look,
        at_open: Footprint,
        sampled: Option<Reading>,
    ) -> Result<Option<Reading>> {
        if !look.harvest {
            return Ok(None);
        }
        self.age()?;
        let cold_age = look.age.min(look.window);
        self.agings.extend((look.age < look.window).then_some(look.age));
        let (lists, now) = (self.lists.borrow(), footprint(&self.target)?);
        let footprint = if now.resident > at_open.resident { now } else { at_open };

        // The generations also hold the VMM's own memory, and some merged pages. All of that in use
        // is counted as the guest's, and so is what is not listed, which errs on the side of hot.
        let listed = lists.total();
        let (extra, unlisted) = (listed - now.private(), now.private() - listed);
        let hot = |age| listed - lists.idle(age) + unlisted;
        let idle = |age| footprint.private() - hot(age);
        let unproven = lists.idle(cold_age) - lists.surely_idle(cold_age);
        let mut margin = extra.min(hot(cold_age)) + unlisted + unproven;

        // A huge page has one accessed bit, so only a sample tells how much of it is in use.
        let (mut mixed_huge, mut stranded, mut unsplit) = (Bytes::ZERO, Bytes::ZERO, Bytes::ZERO);
        match sampled {
            Some(sampled) if sampled.mixed_huge > Bytes::ZERO => {
                mixed_huge = sampled.mixed_huge;
                stranded = sampled.stranded.min(sampled.older_than(cold_age) - idle(cold_age));
                margin += sampled.margin;
            }
            Some(_) => {}
            None => unsplit = hot(cold_age).min(footprint.huge),
        }

        let with_stranded = |age| idle(age) + if age <= cold_age { stranded } else { Bytes::ZERO };
        let ages = self.band_ages(*look).into_iter();
        let idle: Vec<_> = ages.map(|age| (age, with_stranded(age))).collect();
        let mut reading = Reading::from_idle(footprint, &idle, margin.min(footprint.resident));
        reading.ages.retain(|band| {
            band.bytes > Bytes::ZERO || [Duration::ZERO, cold_age].contains(&band.at_least)
        });
        Ok(Some(Reading { mixed_huge, stranded, ..reading }.with_used_huge(unsplit)))
    }

    fn take_rest(&mut self) -> Duration {
        std::mem::take(&mut self.rest)
    }
}
