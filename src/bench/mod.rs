//! A/B experiments. Running stores raw results; statistics and reports are worked out from those
//! afterwards, so they can be redone anywhere.

pub mod analysis;
pub mod compare;
mod import;
pub mod record;
pub mod report;
pub mod stats;
pub mod store;
