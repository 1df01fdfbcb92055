//! Finding a target's cold memory and moving it to swap.

pub mod ages;
mod escort;
mod gauge;
pub mod generations;
pub mod heat;
mod huge;
mod lru;
pub mod obstacle;
pub mod policy;
pub mod pools;
pub mod reading;
pub mod reclaim;
pub mod steward;
pub mod survey;
pub mod track;
pub mod warm;
pub mod working_set;
