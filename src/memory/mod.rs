//! Which guest memory is cold, and what to do about it.

pub mod generations;
