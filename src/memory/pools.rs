//! The pools that a target's memory comes out of. It is short if any of them is.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{fmt, io};

use crate::linux::cgroup::Hierarchy;
use crate::linux::memcg::Memcg;
use crate::linux::meminfo::MemInfo;
use crate::linux::numa::{self, Placement};
use crate::linux::root::Root;
use crate::target::Target;
use crate::text::printable;
use crate::units::Bytes;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pool {
    Host,
    /// The NUMA nodes that a target is bound to.
    Nodes(BTreeSet<u32>),
    /// A cgroup with a memory limit, by its path.
    Limit(PathBuf),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level {
    pub capacity: Bytes,
    pub free: Bytes,
}

impl Pool {
    pub fn of(target: &Target) -> anyhow::Result<Vec<Self>> {
        let mut pools = vec![Self::Host];
        let nodes = numa::memory_nodes(&Root::host());
        if let Some(process) = target.processes()?.first().filter(|_| nodes.len() > 1) {
            let allowed = &Placement::of(process)?.allowed & &nodes;
            pools.extend((allowed != nodes && !allowed.is_empty()).then_some(Self::Nodes(allowed)));
        }
        let lineage = target.memcg()?.into_iter().flat_map(|memcg| memcg.cgroup().lineage());
        let limited = lineage.filter_map(Memcg::new).filter(|memcg| memcg.limit().is_some());
        pools.extend(limited.map(|memcg| Self::Limit(memcg.cgroup().path())));
        Ok(pools)
    }

    pub fn level(&self) -> io::Result<Level> {
        let root = Root::host();
        match self {
            Self::Host => MemInfo::read(&root)
                .map(|host| Level { capacity: host.total, free: host.available }),
            Self::Nodes(nodes) => nodes.iter().try_fold(Level::default(), |sum, &node| {
                let node = numa::node_memory(&root, node)?;
                Ok(Level { capacity: sum.capacity + node.total, free: sum.free + node.available })
            }),
            Self::Limit(path) => {
                let memcg = Hierarchy::with("memory").and_then(|tree| Memcg::new(tree.open(path)?));
                let room =
                    memcg.and_then(|memcg| memcg.headroom()).ok_or(io::ErrorKind::NotFound)?;
                Ok(Level { capacity: room.limit, free: room.free })
            }
        }
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("the host"),
            Self::Nodes(nodes) => {
                let numbers: Vec<String> = nodes.iter().map(u32::to_string).collect();
                write!(f, "NUMA node {}", numbers.join("+"))
            }
            Self::Limit(path) => {
                write!(f, "cgroup {}", printable(path.as_os_str().as_encoded_bytes()))
            }
        }
    }
}
