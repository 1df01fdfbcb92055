//! Packing light load onto few big cores. `docs/packing.md` has the rules and their reasons.

mod demand;
pub mod pack;
pub mod plan;
pub mod policy;
pub mod topology;
pub mod usage;

#[cfg(test)]
mod policy_tests;
