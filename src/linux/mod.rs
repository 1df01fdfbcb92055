//! Every syscall and kernel file. Readers return what the kernel said; callers interpret it.

pub mod child;
pub mod mapping;
pub mod root;
pub mod signals;
