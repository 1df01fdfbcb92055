//! A target as the user types it.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::Name;
use crate::linux::process::Pid;
use crate::text::printable;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Spec {
    Vm(Name),
    Pid(Pid),
    Cgroup(PathBuf),
}

impl Spec {
    pub fn parse(text: &OsStr) -> Result<Self, String> {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b':');
        let kind = parts.next().unwrap_or_default().to_ascii_lowercase();
        match (&kind[..], parts.next().filter(|value| !value.is_empty())) {
            (b"vm", Some(name)) => Ok(Self::Vm(Name::new(name))),
            (b"cgroup", Some(path)) => Ok(Self::Cgroup(OsStr::from_bytes(path).into())),
            (b"pid", Some(digits)) => match String::from_utf8_lossy(digits).trim().parse() {
                Ok(pid @ 1..) => Ok(Self::Pid(Pid(pid))),
                _ => Err("a pid is a number above 0, as in pid:4321".into()),
            },
            _ => Err("write vm:NAME, pid:N or cgroup:PATH; `overbook vms` lists the VMs".into()),
        }
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vm(name) => write!(f, "vm:{name}"),
            Self::Pid(pid) => write!(f, "pid:{pid}"),
            Self::Cgroup(path) => write!(f, "cgroup:{}", printable(path.as_os_str().as_bytes())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_colon_divides() {
        assert_eq!(Spec::parse("VM:a:b".as_ref()), Ok(Spec::Vm(Name::new("a:b"))));
        for bad in ["web-1", "vm:", "pid:0", "pid:-1", "pid:x", "pid:99999999999", ""] {
            assert!(Spec::parse(bad.as_ref()).is_err(), "{bad}");
        }
    }
}
