//! A/B experiments. Running stores raw results; statistics and reports are worked out from those
//! afterwards, so they can be redone anywhere.

pub mod analysis;
pub mod compare;
pub mod experiment;
mod figures;
mod import;
pub mod record;
pub mod report;
pub mod run;
pub mod stats;
pub mod store;
