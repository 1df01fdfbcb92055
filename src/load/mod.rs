//! The workloads that the demo, the experiments and the tests run.

pub mod guest;
pub mod kv;
pub mod microvm;
pub mod numbers;
pub mod search;
mod shuffle;
