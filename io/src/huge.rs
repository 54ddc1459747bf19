//! Buffers with a huge page in them. A direct write from one is a single request to the disk, where
//! small pages are pinned, listed and released one by one.

use rustix::param::page_size;

use crate::mapped::BLOCK_SIZE;

const PAGE_SIZE: usize = 2 << 20;

/// The most bytes that fit in a huge page, however they are aligned to the blocks of a file.
pub const DIRECT_PIECE_SIZE: usize = PAGE_SIZE - BLOCK_SIZE;

/// A buffer of zeros. Only the part that is used takes memory.
pub(crate) fn buffer() -> Vec<u8> {
    let mut buffer = vec![0u8; 2 * PAGE_SIZE];
    let skipped = buffer.as_ptr().addr().wrapping_neg() % page_size();
    let pages = &mut buffer[skipped..][..(2 * PAGE_SIZE - skipped) / page_size() * page_size()];
    // Small pages that the allocator has touched would be in the way. Without huge ones, all still works.
    for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTNEED] {
        // SAFETY: these whole pages are borrowed exclusively, and read as zeros before and after.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), advice) };
    }
    buffer
}

/// Where the huge page of `buffer` starts, if it is long enough to have one.
pub(crate) fn start(buffer: &[u8]) -> Option<usize> {
    (buffer.len() >= 2 * PAGE_SIZE).then(|| buffer.as_ptr().addr().wrapping_neg() % PAGE_SIZE)
}
