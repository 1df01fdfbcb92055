//! How many more VMs like the present ones would fit, for the status.

use std::collections::BTreeMap;

use crate::memory::pools::Pool;
use crate::units::Bytes;

/// The most room that a newcomer would have beside any VM, given each VM's pools and the room in
/// a pool. The cgroup that a VM is in, and a systemd scope, are not the newcomer's.
pub fn room_under_limits(vms: &[&[Pool]], room_in: impl Fn(&Pool) -> Option<Bytes>) -> Bytes {
    let (mut rooms, mut members) = (BTreeMap::new(), BTreeMap::new());
    vms.iter().copied().flatten().for_each(|pool| *members.entry(pool).or_insert(0) += 1);
    let mut room_beside = |pools: &[Pool]| {
        let limits = pools.iter().filter_map(|pool| match pool {
            Pool::Limit(path) => Some((pool, path.to_string_lossy().contains(".scope"))),
            _ => None,
        });
        let parents = limits
            .enumerate()
            .filter(|(depth, (pool, in_scope))| (*depth > 0 && !in_scope) || members[pool] > 1);
        let known = parents.filter_map(|(_, (pool, _))| {
            *rooms.entry(pool.clone()).or_insert_with(|| room_in(pool))
        });
        known.min().unwrap_or(Bytes::MAX)
    };
    vms.iter()
        .filter(|pools| !pools.is_empty())
        .map(|pools| room_beside(pools))
        .max()
        .unwrap_or(Bytes::MAX)
}

/// How many more VMs of the mean kind the room would hold, given what each has in RAM and in swap.
pub fn more_that_fit(
    vms: Vec<(Bytes, Bytes)>,
    memory_room: Bytes,
    swap_room: Bytes,
) -> Option<u64> {
    let (in_memory, in_swap) = vms
        .iter()
        .fold((Bytes::ZERO, Bytes::ZERO), |(memory, swap), vm| (memory + vm.0, swap + vm.1));
    // Once swap is full, what would have gone there stays in memory.
    let times = memory_room.share_of(in_memory.max(Bytes(1)));
    let times = times.min((memory_room + swap_room).share_of(in_memory + in_swap));
    (in_memory + in_swap > Bytes::ZERO).then_some((times * vms.len() as f64) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_of_a_parent_cgroup_counts_and_that_of_a_vm_does_not() {
        let limit = |path: &str| Pool::Limit(path.into());
        let vm = ["/vms/a.scope/libvirt", "/vms/a.scope", "/vms", "/"].map(limit);
        let room =
            |pool: &Pool| (*pool != vm[3]).then_some(Bytes(if *pool == vm[2] { 5 } else { 1 }));
        assert_eq!(room_under_limits(&[&vm], room), Bytes(5));
        assert_eq!(room_under_limits(&[&vm, &[limit("/other"), limit("/")]], room), Bytes::MAX);
    }

    #[test]
    fn the_room_for_more_vms_is_limited_by_memory_and_by_swap() {
        let vms = vec![(Bytes::gib(1), Bytes::gib(2)), (Bytes::gib(1), Bytes::gib(4))];
        assert_eq!(more_that_fit(vms.clone(), Bytes::gib(10), Bytes::gib(100)), Some(10));
        assert_eq!(more_that_fit(vms, Bytes::gib(10), Bytes::gib(6)), Some(4));
        let all_in_swap = vec![(Bytes::ZERO, Bytes::gib(1))];
        assert_eq!(more_that_fit(all_in_swap, Bytes::gib(1), Bytes::gib(2)), Some(3));
        assert_eq!(more_that_fit(Vec::new(), Bytes::gib(10), Bytes::ZERO), None);
    }
}
