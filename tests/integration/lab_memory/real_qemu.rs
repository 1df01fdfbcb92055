//! Linux under `qemu-system-x86_64 -accel kvm`, inside the lab.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use super::host::*;
use crate::support::cgroup::TestCgroup;
use crate::support::guest::command_in;
use crate::support::lab;
use crate::support::program::{OVERBOOK, overbook};

/// The smallest, and so the quickest to boot twice removed.
pub const INNER_KERNEL: &str = "6.1";
const DATA: u64 = 32 * MIB;

#[test]
#[ignore = "runs in the lab"]
fn linux_in_qemu_is_found_by_name_and_keeps_its_data() {
    lab::inside!();
    let (cgroup, mail) = (TestCgroup::new(), tempfile::tempdir().unwrap());
    let script = format!(
        "seq 9999 | while read -r n; do echo $n $n $n; done >/run/seed
         while cat /run/seed; do :; done | head -c {DATA} >/run/data
         md5sum /run/data
         until [ -e {0}/reclaimed ]; do sleep 1; done
         md5sum /run/data",
        mail.path().display()
    );
    let flags =
        "lab --accel kvm --machine microvm --cpus 1 --memory 192M --name real-linux --kernel";
    let mut inner = command_in(&[cgroup.dir()], OVERBOOK);
    inner.args(flags.split(' ')).args([INNER_KERNEL, "--append", "quiet", "--writable"]);
    inner.arg(mail.path()).args(["--", "/run/lab/bin/sh", "-c"]);
    inner.arg(format!("PATH=/run/lab/bin; {script}")).current_dir("/");
    let mut inner = inner.stdout(Stdio::piped()).spawn().unwrap();
    // QEMU is to have the cgroup to itself, so its parent moves out once it has started it.
    let mut sums = BufReader::new(inner.stdout.take().unwrap()).lines();
    let before = sums.next().expect("the inner guest did not boot").unwrap();
    std::fs::write("/sys/fs/cgroup/cgroup.procs", inner.id().to_string()).unwrap();

    let measured = only_row(overbook(["wss", "vm:real-linux", "--window", "3s", "--json"]));
    let command_line = read(format!("/proc/{}/cmdline", measured["pid"])).replace('\0', " ");
    assert!(command_line.starts_with("qemu-system-x86_64 ") && command_line.contains("-accel kvm"));
    assert_eq!(measured["tracker"], "mglru");
    assert!(number(&measured, "hot_bytes") > 0 && number(&measured, "cold_bytes") > DATA);

    let charge = cgroup.charge();
    let reclaim = ["reclaim", "vm:real-linux", "--older-than", "3s", "--json"];
    let freed = number(&only_row(overbook(reclaim)), "freed_bytes");
    assert!(freed > DATA && charge - cgroup.charge() > DATA);

    let swapped_in = || shell("awk '/^pswpin/ { print $2 }' /proc/vmstat").trim().parse::<u64>();
    let pages_before = swapped_in().unwrap();
    std::fs::write(mail.path().join("reclaimed"), "").unwrap();
    assert_eq!(sums.next().unwrap().unwrap(), before);
    assert!((swapped_in().unwrap() - pages_before) * PAGE > DATA / 2, "the data was never in swap");
    assert!(inner.wait().unwrap().success());
}
