//! Brings all of one target's memory back on the caller's thread, for `warm` and `hold`.

use anyhow::{Result, ensure};

use super::huge::HugePages;
use super::pools::Pool;
use super::prefetch::{Prefetch, Recency};
use super::survey::footprint;
use crate::linux::maps::Addresses;
use crate::linux::process::Exited;
use crate::linux::signals::Stop;
use crate::targets::Target;
use crate::units::{Amount, Bytes, page_size};

/// Free memory is looked at again after each step of this size.
const STEP: Bytes = Bytes::mib(8);

pub struct Request {
    pub keep_free: Amount,
    pub at_most: Bytes,
    /// What to bring back before the rest: runs of one age each, the youngest first.
    pub first: Vec<Vec<Addresses>>,
}

#[derive(Debug)]
pub struct Warmed {
    pub warmed: Bytes,
    pub still_swapped: Bytes,
    /// The pool that would have run short.
    pub stopped_by: Option<Pool>,
}

pub fn warm(target: &Target, request: &Request, stop: &Stop) -> Result<Warmed> {
    let pools = Pool::of(target)?;
    let mut prefetch = Prefetch::new(target, &pools, Recency::Runs(&request.first))?;
    let (mut warmed, mut tightest) = (Bytes::ZERO, None);
    while request.at_most - warmed >= page_size() && tightest.is_none() {
        stop.check()?;
        let step = STEP.min(request.at_most - warmed).pages().bytes();
        let is_tight = |pool: &&Pool| pool.room(request.keep_free).is_some_and(|it| it < step);
        tightest = pools.iter().find(is_tight).cloned();
        let read = if tightest.is_none() { prefetch.read(step, false)? } else { Bytes::ZERO };
        warmed += read;
        if read < step {
            break;
        }
    }
    prefetch.end()?;
    let mut huge = HugePages::default();
    while prefetch.restore(&mut huge, Bytes::ZERO)?.is_some() {
        stop.check()?;
    }
    ensure!(!target.has_exited(), Exited);
    let still_swapped = footprint(target)?.swapped;
    Ok(Warmed {
        warmed,
        still_swapped,
        stopped_by: tightest.filter(|_| still_swapped > Bytes::ZERO),
    })
}
