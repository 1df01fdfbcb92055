//! Every syscall and kernel file. Readers return what the kernel said; callers interpret it.

pub mod advise;
pub mod affinity;
pub mod cgroup;
pub mod child;
pub mod cpu_layout;
pub mod cpu_time;
pub mod cpus;
pub mod cpuset;
pub mod interrupt;
pub mod journal;
pub mod lparcfg;
pub mod mapping;
pub mod maps;
pub mod memcg;
pub mod meminfo;
pub mod numa;
pub mod pagemap;
pub mod process;
pub mod root;
pub mod schedstat;
pub mod scratch;
pub mod signals;
pub mod swap;
pub mod uevent;
pub mod undo;
