//! `overbook lab` itself: what a command finds inside, and what comes back out.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::support::lab::{self, Lab};
use crate::support::program::{Finished, overbook};
use crate::support::{require, wait_until};

#[test]
fn a_command_runs_among_the_hosts_files_and_its_results_come_back() {
    require!(lab::available(), lab::NEEDS);
    let here = tempfile::Builder::new().prefix("it's, here ").tempdir_in("/dev/shm").unwrap();
    let out = tempfile::Builder::new().prefix("out,put").tempdir().unwrap();
    fs::write(here.path().join("note"), "from the host\n").unwrap();
    let script = r#"
        set -e
        cat note; uname -r | cut -d. -f1,2; echo "$GREETING"; echo "$2"
        for file in new /etc/new; do if touch $file 2>/dev/null; then exit 1; fi; done
        touch /dev/shm/new /tmp/new "$TMPDIR/new"
        test -c /dev/kvm; test -e /sys/kernel/debug/lru_gen; test -d /sys/devices/system/node/node1
        grep -qw memory /sys/fs/cgroup/cgroup.subtree_control; grep -q /dev/vd /proc/swaps
        modprobe zram; test -b /dev/zram0
        for line in kept once; do echo $line >> "$1/result"; sync; done
        sleep 1000 &
        seq 100000; echo complaint > /dev/stderr; exit 42"#;
    let out_dir = out.path().to_str().unwrap();
    // With two emulated CPUs, a boot can hang.
    let machine = "--swap 64M --nodes 2 --cpus 1 --timeout 3m".split(' ');
    let lab = Lab::new("6.12").flags(machine).flags(["--writable", out_dir]);
    let mut command = lab.command(&["sh", "-c", script, "sh", out_dir, "a 'quoted' $word"]);
    command.current_dir(here.path()).env("GREETING", "two\nlines");

    let finished = Finished::of(&mut command).exits(42, &["complaint"]);
    let numbers: String = (1..=100_000).map(|n| format!("{n}\n")).collect();
    assert!(
        finished.stdout == format!("from the host\n6.12\ntwo\nlines\na 'quoted' $word\n{numbers}")
    );
    assert_eq!(fs::read_to_string(out.path().join("result")).unwrap(), "kept\nonce\n");
    assert_eq!(fs::read_dir(here.path()).unwrap().count(), 1);
}

#[test]
fn a_panic_shows_the_console() {
    require!(lab::available(), lab::NEEDS);
    let lab = Lab::new("6.1").flags(["--machine", "microvm", "--cpus", "1", "--overlay"]);
    let script = "touch /etc/overbook-lab-was-here && echo c > /proc/sysrq-trigger";
    lab.run(&["sh", "-c", script]).exits(1, &["kernel panicked", "sysrq triggered crash"]);
    assert!(!Path::new("/etc/overbook-lab-was-here").exists());
}

#[test]
fn a_hang_ends_at_the_time_limit_and_leaves_no_qemu() {
    require!(lab::available(), lab::NEEDS);
    let name = format!("hang-{}", std::process::id());
    let lab = Lab::new("6.1").flags(["--timeout", "2s", "--name", &name]);
    lab.run(&["sleep", "1000"]).exits(1, &["time limit of 2s"]);
    assert!(!qemu_is_running(&name));
}

#[test]
fn qemu_dies_with_a_killed_lab() {
    require!(lab::available(), lab::NEEDS);
    let name = format!("killed-{}", std::process::id());
    let mut lab =
        Lab::new("6.1").flags(["--name", &name]).command(&["sleep", "1000"]).spawn().unwrap();
    wait_until("QEMU has started", Duration::from_secs(600), || qemu_is_running(&name));
    lab.kill().unwrap();
    lab.wait().unwrap();
    wait_until("QEMU has gone", Duration::from_secs(30), || !qemu_is_running(&name));
}

#[test]
fn a_disk_image_can_be_the_root_with_an_init_of_its_own() {
    require!(lab::available(), lab::NEEDS);
    let dir = tempfile::tempdir().unwrap();
    let (tree, image) = (dir.path().join("tree"), dir.path().join("root.img"));
    fs::create_dir_all(tree.join("etc")).unwrap();
    let init = "#!/run/lab/bin/sh\necho \"init is $$\" > /etc/said\nexec sleep 1000\n";
    fs::write(tree.join("init"), init).unwrap();
    Finished::of(Command::new("chmod").arg("+x").arg(tree.join("init"))).succeeds();
    let mut format = Command::new("/sbin/mkfs.ext4");
    Finished::of(format.arg("-d").arg(&tree).arg(&image).arg("8M")).succeeds();
    let before = fs::read(&image).unwrap();

    let flags = ["--cpus", "1", "--root-image", image.to_str().unwrap(), "--init", "/init"];
    let script =
        "until cat /etc/said 2>/dev/null | grep .; do sleep 1; done; test -d /run/host/usr";
    let finished = Lab::new("7.3").flags(flags).run(&["sh", "-c", script]).succeeds();
    assert_eq!(finished.stdout, "init is 1\n");
    assert!(fs::read(&image).unwrap() == before);
}

#[test]
fn a_dry_run_prints_the_machine_and_fetches_nothing() {
    let cache = tempfile::tempdir().unwrap();
    let flags = ["--arch", "ppc64le", "--cpus", "16", "--threads", "4", "--dry-run"];
    let mut command = Lab::new("6.12").flags(flags).command(&["true"]);
    let line = Finished::of(command.env("OVERBOOK_CACHE", cache.path())).succeeds().stdout;
    assert!(line.starts_with("qemu-system-ppc64 ") && line.contains("cores=4,threads=4"), "{line}");
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
}

#[test]
fn bad_input_is_refused_before_anything_starts() {
    for (flags, status, phrase) in [
        ("--kernel newest", 2, "such as 6.12"),
        ("--kernel ./missing/bzImage", 1, "no kernel image"),
        ("--kernel 6.12 --memory 512", 2, "too little"),
        ("--kernel 6.12 --swap 1", 2, "too little swap"),
        ("--kernel 6.12 --cpus 3 --threads 2", 2, "multiple of 2"),
        ("--kernel 6.12 --writable /missing/dir", 2, "not a directory"),
        ("--kernel 6.12 --arch mips", 2, "amd64, arm64 or ppc64el"),
    ] {
        overbook(format!("lab {flags} -- true").split(' ')).exits(status, &[phrase]);
    }
}

fn qemu_is_running(name: &str) -> bool {
    let wanted = format!("guest={name},");
    fs::read_dir("/proc").unwrap().flatten().any(|process| {
        let words = fs::read(process.path().join("cmdline")).unwrap_or_default();
        String::from_utf8_lossy(&words).contains(&wanted)
    })
}
