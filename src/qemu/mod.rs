//! Starting QEMU guests: the lab, and the VMs of an experiment.
//!
//! [`launch`] turns hardware into a command line. [`lab`] builds on it: it boots a [`kernel`]
//! over the host's files and runs one command there.

pub mod arch;
pub mod cache;
mod debian;
mod initramfs;
pub mod kernel;
pub mod lab;
pub mod launch;
mod modules;
pub mod running;
mod tool;
pub mod trial;
