//! NUMA nodes: what each has free, and which of them a process uses.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::check;
use super::cpus::CpuSet;
use super::meminfo::unmapped_anon;
use super::process::Process;
use super::root::{Root, field};
use crate::units::Bytes;

#[derive(Clone, Copy, Debug)]
pub struct NodeMemory {
    pub total: Bytes,
    /// Free memory, page cache and reclaimable slab.
    pub available: Bytes,
    /// Neither that nor in use by a process. ZFS's cache is part of it.
    pub unexplained: Bytes,
    pub swap_cache: Bytes,
}

/// The nodes that have memory; none on a kernel without NUMA.
pub fn memory_nodes(root: &Root) -> BTreeSet<u32> {
    node_list(&root.read("/sys/devices/system/node/has_memory").unwrap_or_default())
}

pub fn node_memory(root: &Root, node: u32) -> io::Result<NodeMemory> {
    let text = root.read(format!("/sys/devices/system/node/node{node}/meminfo"))?;
    let size = |key| Bytes::kib(field(&text, &format!("Node {node} {key}")).unwrap_or(0));
    let available = ["MemFree", "Active(file)", "Inactive(file)", "SReclaimable"];
    let (total, available) = (size("MemTotal"), available.into_iter().map(size).sum());
    let unexplained = total - available - size("Active(anon)") - size("Inactive(anon)");
    Ok(NodeMemory { total, available, unexplained, swap_cache: unmapped_anon(size) })
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The nodes of its largest bound mapping, even if all of that is in swap, or of its cpuset.
    pub allowed: BTreeSet<u32>,
    /// How much of its memory each node holds.
    pub resident: BTreeMap<u32, Bytes>,
}

impl Placement {
    /// Walks the process's page tables, so call it rarely, and only where there are several nodes.
    pub fn of(process: &Process) -> io::Result<Self> {
        Ok(Self::parse(&process.read("status")?, &process.read("numa_maps")?))
    }

    fn parse(status: &str, numa_maps: &str) -> Self {
        let cpuset = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:"));
        let mut resident: BTreeMap<u32, Bytes> = BTreeMap::new();
        let mut largest = None;
        for line in numa_maps.lines() {
            let page = line.rsplit_once("kernelpagesize_kB=").and_then(|(_, kib)| kib.parse().ok());
            let on_node = |word: &str| {
                let (node, pages) = word.strip_prefix('N')?.split_once('=')?;
                let kib = pages.parse::<u64>().ok()?.saturating_mul(page?);
                Some((node.parse::<u32>().ok()?, Bytes::kib(kib)))
            };
            let mut size = Bytes::ZERO;
            for (node, bytes) in line.split(' ').filter_map(on_node) {
                *resident.entry(node).or_default() += bytes;
                size += bytes;
            }
            let policy = line.split(' ').nth(1).filter(|policy| policy.starts_with("bind"));
            largest = largest.max(policy.and_then(|it| it.split_once(':')).map(|it| (size, it.1)));
        }
        let allowed = largest.map(|(_, nodes)| nodes).or(cpuset).unwrap_or_default();
        Self { allowed: node_list(allowed), resident }
    }
}

/// Keeps this thread's allocations on some nodes, until it is dropped. Pages that it reads in for
/// another process go by its policy and cpuset, not by that process's.
pub struct Binding(());

impl Binding {
    pub fn to(nodes: &BTreeSet<u32>) -> io::Result<Self> {
        const BIND: i32 = 2;
        let mut mask: Vec<libc::c_ulong> =
            vec![0; nodes.last().map_or(0, |it| *it as usize) / BITS + 1];
        nodes.iter().for_each(|&node| mask[node as usize / BITS] |= 1 << (node as usize % BITS));
        set_policy(BIND, &mask).map(Self)
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        const DEFAULT: i32 = 0;
        let _ = set_policy(DEFAULT, &[0]);
    }
}

const BITS: usize = libc::c_ulong::BITS as usize;

fn set_policy(mode: i32, mask: &[libc::c_ulong]) -> io::Result<()> {
    // SAFETY: the kernel reads one bit fewer than it is told of, which is all of the live `mask`.
    check(unsafe {
        libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), mask.len() * BITS + 1)
    })
}

/// Nodes are listed as CPUs are.
fn node_list(text: &str) -> BTreeSet<u32> {
    text.parse::<CpuSet>().unwrap_or_default().iter().map(|node| node.0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guest_ram_bound_to_a_node_narrows_the_cpuset() {
        let maps = "1000 default file=/bin/x mapped=2 N0=2 kernelpagesize_kB=4\n\
                    9000 bind=static:2-3 anon=768 N2=512 N3=256 kernelpagesize_kB=4";
        let placement = Placement::parse("Mems_allowed_list:\t0-3", maps);
        assert_eq!(placement.allowed, [2, 3].into());
        assert_eq!(placement.resident[&2], Bytes::mib(2));
        let in_swap = "1000 default anon=9 N0=9 kernelpagesize_kB=4\n9000 bind:1";
        assert_eq!(Placement::parse("Mems_allowed_list:\t0-3", in_swap).allowed, [1].into());
        assert_eq!(Placement::parse("Mems_allowed_list:\t0,4", "").allowed, [0, 4].into());
    }
}
