//! Drives the real program. A file per theme, in one binary, so that it links once.

#![allow(clippy::unwrap_used, clippy::print_stderr)]

mod bench_compare;
mod bench_files;
mod bench_report;
mod bench_run;
mod demo;
mod kv;
mod lab;
mod lab_memory;
mod library;
mod microvm;
mod numbers;
mod packing;
mod packing_lab;
mod probe;
mod reclaim;
mod run;
mod search;
mod stat;
mod support;
mod topology;
mod usage;
mod wss;
