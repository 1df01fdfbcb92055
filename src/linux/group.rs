//! User groups, from wherever the host keeps them.

use std::ffi::CString;
use std::mem::MaybeUninit;

use anyhow::{Context, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: String,
    pub id: u32,
}

impl Group {
    /// A number stands for itself.
    pub fn named(name: &str) -> Result<Self> {
        let id = look_up(name).or(name.parse().ok()).with_context(|| {
            format!("this host has no group {name:?}\nAdd it with groupadd, or name another.")
        })?;
        Ok(Self { name: name.into(), id })
    }
}

fn look_up(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    // It must hold the name of every member.
    let mut strings = vec![0; 1 << 20];
    let (mut group, mut found) = (MaybeUninit::<libc::group>::uninit(), std::ptr::null_mut());
    // SAFETY: every pointer is to a live local, with the buffer's true length. `found` is left
    // null, or points to `group`, which has then been filled in.
    unsafe {
        let (buffer, length) = (strings.as_mut_ptr(), strings.len());
        libc::getgrnam_r(name.as_ptr(), group.as_mut_ptr(), buffer, length, &raw mut found);
        found.as_ref().map(|group| group.gr_gid)
    }
}
