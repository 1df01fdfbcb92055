//! Finding a target's cold memory, moving it to swap, and bringing it back.
//!
//! The [`policy`] decides, and is pure. An [`executor`] carries its commands out, with a tracker
//! that only measures and an evictor that only takes. [`model`] is what passes between them.

pub mod admission;
pub mod ages;
pub mod backend;
mod counters;
mod evict;
pub mod executor;
pub mod heat;
mod huge;
pub mod model;
pub mod obstacle;
mod occupancy;
pub mod one_shot;
pub mod policy;
pub mod pools;
mod prefetch;
pub mod projection;
pub mod reading;
pub mod survey;
pub mod swap;
pub mod track;
pub mod warm;
pub mod watcher;
pub mod working_set;
