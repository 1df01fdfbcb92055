//! Every syscall and kernel file. Readers return what the kernel said; callers interpret it.

pub mod child;
pub mod cpu_layout;
pub mod cpu_time;
pub mod cpus;
pub mod lparcfg;
pub mod mapping;
pub mod root;
pub mod signals;
