//! KVM announces each VM that is created or destroyed, which spares a daemon from polling `/proc`.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with};

use super::process::Pid;
use super::root::{Root, field};

const FROM_KVM: &[u8] = b"change@/devices/virtual/misc/kvm\0";
/// `PROC_PID_INIT_INO`
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct KvmEvents(OwnedFd);

impl KvmEvents {
    pub fn subscribe() -> io::Result<Self> {
        const KERNEL_GROUP: u32 = 1;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))?;
        bind(&socket, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
        Ok(Self(socket))
    }

    /// The processes that have made or destroyed a VM since the last call; `None` if there were
    /// some that cannot be named.
    pub fn drain(&self) -> Option<Vec<Pid>> {
        let mut pids = Vec::new();
        let mut message = [0; 512];
        loop {
            match recv(&self.0, &mut message, RecvFlags::empty()) {
                Ok((length, _)) => {
                    let fields = message[..length].strip_prefix(FROM_KVM);
                    pids.extend(fields.map(process_named_in));
                }
                Err(Errno::NOBUFS) => pids.push(None),
                Err(_) => return pids.into_iter().collect(),
            }
        }
    }
}

/// KVM names the thread that made the VM, by its id in the first pid namespace.
fn process_named_in(fields: &[u8]) -> Option<Pid> {
    if fs::metadata("/proc/self/ns/pid").ok()?.ino() != FIRST_PID_NAMESPACE {
        return None;
    }
    let id = fields.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"PID="))?;
    let thread: i32 = str::from_utf8(id).ok()?.parse().ok()?;
    match Root::host().read(format!("/proc/{thread}/status")) {
        Ok(status) => field(&status, "Tgid").map(|pid| Pid(pid as i32)),
        // A VM can outlive the thread that made it.
        Err(_) => fields.windows(13).any(|it| it == b"EVENT=destroy").then_some(Pid(thread)),
    }
}
