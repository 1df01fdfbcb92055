//! KVM announces each VM that is created or destroyed, which spares a daemon from polling `/proc`.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with};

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

    /// Whether a VM may have come or gone since the last call.
    pub fn any(&self) -> bool {
        let mut seen = false;
        let mut header = [0; 64];
        loop {
            match recv(&self.0, &mut header, RecvFlags::empty()) {
                Ok((length, _)) => {
                    seen |= header[..length].starts_with(b"change@/devices/virtual/misc/kvm\0");
                }
                Err(Errno::NOBUFS) => seen = true,
                Err(_) => return seen,
            }
        }
    }
}
