//! Drives the real program. A file per theme, in one binary, so that it links once.

#![allow(clippy::unwrap_used, clippy::print_stderr)]

mod bench_compare;
mod bench_files;
mod bench_report;
mod bench_run;
mod config;
mod demo;
mod faults;
mod faults_lab;
mod kv;
mod lab;
mod lab_memory;
mod library;
mod metrics;
mod microvm;
mod numbers;
mod packing;
mod packing_lab;
mod probe;
mod reclaim;
mod run;
mod search;
mod service;
mod stat;
mod support;
mod topology;
mod usage;
mod wss;
