//! The workloads that the demo, the experiments and the tests run.

pub mod guest;
pub mod microvm;
pub mod search;
mod shuffle;
