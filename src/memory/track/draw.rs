//! Draws pages at random, spread evenly over a target's resident memory.

use std::io;
use std::sync::Arc;

use fastrand::Rng;

use crate::linux::maps::{Backing, span};
use crate::linux::pagemap::PageState;
use crate::linux::process::Process;
use crate::memory::model::SampleSize;
use crate::memory::reading::Footprint;
use crate::memory::survey::{huge_size, survey};
use crate::targets::Target;
use crate::units::{Bytes, Pages, page_size};

/// A base page on its own, or several from one huge page. Sampling splits a huge page, and
/// collapsing it means copying it, so each that is split has to yield more than one page.
pub struct Cluster {
    pub process: Arc<Process>,
    pub huge_page: Option<u64>,
    pub pages: Vec<u64>,
    pub in_private_file: bool,
}

/// Picks one unit at random from each `stride` units of a stream.
struct Strata {
    stride: u64,
    next: u64,
    seen: u64,
}

impl Strata {
    fn new(stride: u64, rng: &mut Rng) -> Self {
        let stride = stride.max(1);
        Self { stride, next: rng.u64(..stride), seen: 0 }
    }

    /// The picks among the next `count` units, counted from the first of them.
    fn pick(&mut self, count: u64, rng: &mut Rng) -> Vec<u64> {
        let mut picks = Vec::new();
        while self.next < self.seen + count {
            picks.push(self.next - self.seen);
            self.next = (self.next / self.stride + 1) * self.stride + rng.u64(..self.stride);
        }
        self.seen += count;
        picks
    }
}

/// The clusters, in address order, and the memory that they stand for. `resident` only sets the
/// stride, and spares a second pass over the page tables.
pub fn draw(
    target: &Target,
    resident: Bytes,
    size: SampleSize,
    rng: &mut Rng,
) -> io::Result<(Vec<Cluster>, Footprint)> {
    let (page, huge) = (page_size().0, huge_size());
    let (Pages(resident), Pages(per_huge)) = (resident.pages(), huge.pages());
    let mut base_strata = Strata::new(resident.div_ceil(size.pages.0), rng);
    let mut huge_strata = Strata::new((resident / per_huge).div_ceil(size.huge_pages), rng);
    let stride_inside = base_strata.stride.div_ceil(huge_strata.stride).min(per_huge);

    let mut clusters = Vec::new();
    let footprint = survey(target, |space, run, state| {
        let mut add = |huge_page, pages| {
            let at = space.mappings.partition_point(|it| it.addresses.end <= run.start);
            let in_private_file = space.mappings[at].backing == Backing::PrivateFile;
            let process = space.process.clone();
            clusters.push(Cluster { process, huge_page, pages, in_private_file });
        };
        match state {
            PageState::Swapped => {}
            PageState::Present => {
                for index in base_strata.pick(span(&run).pages().0, rng) {
                    add(None, vec![run.start + index * page]);
                }
            }
            PageState::Huge => {
                for index in huge_strata.pick(span(&run).0 / huge.0, rng) {
                    let start = run.start + index * huge.0;
                    let parts = Strata::new(stride_inside, rng).pick(per_huge, rng);
                    add(Some(start), parts.into_iter().map(|part| start + part * page).collect());
                }
            }
        }
    })?;
    Ok((clusters, footprint))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stratum_gives_one_pick_however_the_stream_is_cut() {
        let mut rng = Rng::with_seed(1);
        let (mut strata, mut picks, mut seen) = (Strata::new(10, &mut rng), Vec::new(), 0);
        while seen < 10_000 {
            let count = rng.u64(1..40).min(10_000 - seen);
            picks.extend(strata.pick(count, &mut rng).into_iter().map(|pick| seen + pick));
            seen += count;
        }
        assert!(picks.iter().map(|pick| pick / 10).eq(0..1000));
        assert!((0..10).all(|place| picks.iter().filter(|pick| *pick % 10 == place).count() > 60));
    }
}
