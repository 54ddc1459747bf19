//! Reads a file as the disk has it, and leaves the page cache to others.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use bytes::{Bytes, BytesMut};

use crate::disk;
use crate::mapped::BLOCK_SIZE;

/// A file that is read without a map, so that a bad sector is an error. Every method waits for the disk.
pub struct Uncached {
    cached: File,
    direct: Option<File>,
    /// The last buffer, which is used again if nobody holds a part of it.
    spare: Bytes,
}

impl Uncached {
    /// Opens `path` for reading.
    pub fn open(path: &Path) -> io::Result<Self> {
        let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(path).ok();
        Ok(Self { cached: File::open(path)?, direct, spare: Bytes::new() })
    }

    /// Reads through the page cache from now on. A direct read makes the file's writer wait.
    pub fn spare_writer(&mut self) {
        self.direct = None;
    }

    /// The bytes in `range`, as far as the file has them. Pages that this brings into the cache are
    /// dropped again if they lie below `evict_below`.
    pub fn read(&mut self, range: Range<usize>, evict_below: usize) -> io::Result<Bytes> {
        let blocks = range.start - range.start % BLOCK_SIZE..range.end.next_multiple_of(BLOCK_SIZE);
        let mut buffer: BytesMut =
            std::mem::take(&mut self.spare).try_into_mut().unwrap_or_default();
        buffer.resize(buffer.len().max(blocks.len() + BLOCK_SIZE), 0);
        let skipped = buffer.as_ptr().addr().wrapping_neg() % BLOCK_SIZE;
        let target = &mut buffer[skipped..][..blocks.len()];
        let len = match self.direct.as_ref().map(|file| fill(file, target, blocks.start)) {
            // The file system has no direct reads, or wants larger blocks.
            Some(Err(error)) if error.kind() != io::ErrorKind::InvalidInput => return Err(error),
            Some(Ok(len)) => len,
            _ => {
                let len = fill(&self.cached, target, blocks.start)?;
                let _ = disk::evict(&self.cached, blocks.start..blocks.end.min(evict_below));
                len
            }
        };
        self.spare = buffer.freeze();
        let [start, end] = [range.start, range.end].map(|at| skipped + len.min(at - blocks.start));
        Ok(self.spare.slice(start..end))
    }
}

fn fill(file: &File, target: &mut [u8], position: usize) -> io::Result<usize> {
    let mut len = 0;
    // Only the end of the file gives a part of a block.
    while len < target.len() && len.is_multiple_of(BLOCK_SIZE) {
        match file.read_at(&mut target[len..], (position + len) as u64)? {
            0 => break,
            step => len += step,
        }
    }
    Ok(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_reads_the_same_on_both_routes() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        let contents: Vec<u8> = (0..20_000u32).map(|index| (index % 251) as u8).collect();
        std::fs::write(&path, &contents).unwrap();
        let mut file = Uncached::open(&path).unwrap();
        for _ in 0..2 {
            let held = file.read(1..9000, usize::MAX).unwrap();
            for range in [0..4096, 4095..4097, 7..19_999, 19_000..30_000, 25_000..26_000] {
                let expected = &contents[range.start.min(20_000)..range.end.min(20_000)];
                assert!(file.read(range, usize::MAX).unwrap() == expected);
            }
            assert!(held == contents[1..9000]);
            file.spare_writer();
        }
    }
}
