//! Decides what is done to whom. It is pure: events and the time in, commands with reasons out.
//!
//! A [`Lifecycle`] takes one target through measuring and eviction. The [`Allocator`] shares the
//! host's rates and shortages out among the lifecycles.

mod allocate;
mod budget;
pub mod capacity;
mod grant;
mod lifecycle;
mod limits;
mod overflow;
mod prefetches;
mod pulse;
mod reason;
#[cfg(test)]
mod simulation;
mod wake;
mod window;

pub use allocate::{Allocator, Host};
pub use grant::Grant;
pub use lifecycle::{Drops, Ended, Event, Learned, Lifecycle, Settings};
pub use limits::{BUSY_ROUND, Goal, HostLimits, Limits, MIN_WINDOW, SHORT_RATE, SWAP_IN_TICK};
pub use overflow::{Overfull, Response};
pub use pulse::{ANSWER_TIMEOUT, Aim, Pulse, PulseEnd};
pub use reason::{Action, Decision, Reason};
pub use wake::Wake;
