//! Stands in for `kvm` on architectures for which there is no guest program.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::KvmUnavailable;
use crate::linux::mapping::Mapping;

pub enum Vcpu {}

pub fn available() -> Result<()> {
    bail!(KvmUnavailable("the microVM runs only on x86-64\nUse an x86-64 host.".into()))
}

pub fn create(_ram: &Arc<Mapping>, _mailboxes: &Arc<Mapping>, _vcpus: usize) -> Result<Vec<Vcpu>> {
    available().map(|()| Vec::new())
}

impl Vcpu {
    pub fn run(&mut self) -> Result<()> {
        match *self {}
    }
}
