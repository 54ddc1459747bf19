//! The limits that the kernel puts on this process. `None` means that there is none, or that it is hidden.

use rustix::process::{Resource, getrlimit};

const KEPT_FILES_MAX: u64 = 1024;

/// How many files and sockets can be open.
pub fn files_max() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

/// How many of those the busy [`Appender`](crate::Appender)s keep open at most.
pub fn kept_files_max() -> u64 {
    files_max().map_or(KEPT_FILES_MAX, |max| KEPT_FILES_MAX.min(max / 16))
}

/// How many memory maps there can be.
pub fn maps_max() -> Option<u64> {
    std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()
}

/// How much memory all processes of this user can lock.
pub(crate) fn locked_bytes_max() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}
