//! Linux under `qemu-system-x86_64 -accel kvm`, inside the lab.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Cursor, Write};
use std::path::Path;
use std::process::Stdio;

use cpio::NewcBuilder;

use super::host::*;
use crate::support::cgroup::TestCgroup;
use crate::support::guest::command_in;
use crate::support::lab;
use crate::support::program::overbook;

const DATA: u64 = 16 * MIB;
const QUICK_BOOT: &str = "console=ttyS0 quiet panic=-1 reboot=t mitigations=off no_timer_check \
    cryptomgr.notests nosoftlockup nokaslr init_on_alloc=0 \
    initcall_blacklist=tracer_init_tracefs,ftrace_check_for_weak_functions,init_ima,slab_sysfs_init";

/// Makes random data, and sums it before and after a line arrives on the console.
fn write_initramfs(to: &Path) {
    let init = format!(
        "#!/busybox sh
         /busybox mknod /random c 1 9
         /busybox dd if=/random of=/data bs=1M count={}
         /busybox md5sum /data; read -r _; /busybox md5sum /data
         /busybox poweroff -f",
        DATA / MIB
    );
    let files = [("init", init.into()), ("busybox", fs::read("/run/lab/bin/busybox").unwrap())];
    let entry = |(name, content)| (NewcBuilder::new(name).mode(0o100755), Cursor::new(content));
    cpio::write_cpio(files.into_iter().map(entry), File::create(to).unwrap()).unwrap();
}

#[test]
#[ignore = "runs in the lab"]
fn linux_in_qemu_is_found_by_name_and_keeps_its_data() {
    lab::inside!();
    let (cgroup, initramfs) = (TestCgroup::new(), tempfile::NamedTempFile::new().unwrap());
    write_initramfs(initramfs.path());
    // Nested under emulation, 6.1 boots in a fraction of the time that newer kernels take.
    let kernel = shell(r#". /run/lab/job; ls "${modules%/*/*}"/6.1.*/image | tail -1"#);
    let mut qemu = command_in(&[cgroup.dir()], "qemu-system-x86_64");
    qemu.args("-accel kvm -name guest=real-linux,debug-threads=on -machine microvm".split(' '));
    qemu.args("-cpu host -m 224M -nodefaults -no-reboot -display none -serial stdio".split(' '));
    qemu.args(["-append", QUICK_BOOT]);
    qemu.args(["-kernel", kernel.trim(), "-initrd"]).arg(initramfs.path());
    let mut qemu = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let console = BufReader::new(qemu.stdout.take().unwrap()).lines().map_while(Result::ok);
    let mut sums = console.inspect(|line| eprintln!("{line}")).filter(|it| it.ends_with("  /data"));
    let before = sums.next().expect("the inner guest did not boot");

    let measured = only_row(overbook(["wss", "vm:real-linux", "--window", "3s", "--json"]));
    assert_eq!((&measured["pid"], &measured["tracker"]), (&qemu.id().into(), &"mglru".into()));
    assert!(number(&measured, "cold_bytes") > DATA);

    let charge = cgroup.charge();
    let reclaim = ["reclaim", "vm:real-linux", "--older-than", "3s", "--split-huge", "--json"];
    let freed = number(&only_row(overbook(reclaim)), "freed_bytes");
    assert!(freed > DATA && charge - cgroup.charge() > DATA);
    assert!(cgroup.swap() > DATA);

    // One pass can leave the youngest of the cold memory, and that is the data.
    for _ in 0..2 {
        only_row(overbook(reclaim));
    }

    // Without readahead, only the pages that the guest touches come back, each by a major fault.
    shell("echo 0 >/proc/sys/vm/page-cluster");
    let faults = cgroup.stat("pgmajfault");
    writeln!(qemu.stdin.as_mut().unwrap()).unwrap();
    assert_eq!(sums.next(), Some(before));
    let back = (cgroup.stat("pgmajfault") - faults) * PAGE;
    eprintln!("summing {DATA} bytes again brought {back} back from swap");
    // Some of the data can share a huge page with memory that the guest keeps using.
    assert!(back > DATA / 2);
    qemu.kill().unwrap();
    qemu.wait().unwrap();
}
