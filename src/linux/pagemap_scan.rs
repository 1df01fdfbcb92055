//! The `PAGEMAP_SCAN` ioctl (Linux 6.7), which gives runs of pages by category.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use super::maps::Addresses;

pub const IS_PRESENT: u64 = 1 << 3;
pub const IS_SWAPPED: u64 = 1 << 4;
pub const IS_ZERO_PAGE: u64 = 1 << 5;
pub const IS_HUGE: u64 = 1 << 6;
/// Used since userfaultfd last protected it from reads and writes (Linux 7.3).
pub const IS_ACCESSED: u64 = 1 << 9;

/// Which pages to find, and what to say about them. Each field is a set of categories.
#[derive(Clone, Copy)]
pub struct Query {
    pub any_of: u64,
    pub none_of: u64,
    pub report: u64,
}

#[repr(C)]
#[derive(Default)]
struct Request {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Region {
    start: u64,
    end: u64,
    categories: u64,
}

/// Visits each run that is found, in address order, with its categories.
pub fn scan(
    pagemap: &File,
    addresses: &Addresses,
    query: Query,
    mut visit: impl FnMut(Addresses, u64),
) -> io::Result<()> {
    let opcode = rustix::ioctl::opcode::read_write::<Request>(b'f', 16);
    let mut regions = vec![Region::default(); 512];
    let mut start = addresses.start;
    while start < addresses.end {
        let mut request = Request {
            size: size_of::<Request>() as u64,
            start,
            end: addresses.end,
            vec: regions.as_mut_ptr() as u64,
            vec_len: regions.len() as u64,
            category_inverted: query.none_of,
            category_mask: query.none_of,
            category_anyof_mask: query.any_of,
            return_mask: query.report,
            ..Request::default()
        };
        // SAFETY: `request` has the kernel's layout, and names a live buffer with its length.
        let count = unsafe { libc::ioctl(pagemap.as_raw_fd(), opcode as _, &raw mut request) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        for region in regions.iter().take(count) {
            visit(region.start..region.end, region.categories);
            start = region.end;
        }
        if count < regions.len() {
            break;
        }
    }
    Ok(())
}
