//! Append-only files that are read through memory maps.
//!
//! What has been appended never changes, and that is what makes the slices here sound. It holds as
//! long as no other code shortens or writes the file, so keep its directory locked.
//!
//! Only a few busy files keep a descriptor, so the limit on open files does not limit their number.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::FallocateFlags;
use rustix::param::page_size;

/// A write past the page cache must be aligned to this, in memory and in the file.
pub(crate) const BLOCK_SIZE: usize = 4096;

static KEPT_COUNT: AtomicU64 = AtomicU64::new(0);

fn map(file: &File, len: usize) -> io::Result<Arc<MmapRaw>> {
    MmapOptions::new().len(len).map_raw_read_only(file).map(Arc::new).map_err(|error| {
        let advice = "raise vm.max_map_count, or the limit on addresses (ulimit -v)";
        match error.kind() {
            io::ErrorKind::OutOfMemory => {
                io::Error::new(error.kind(), format!("{error}: {advice}"))
            }
            _ => error,
        }
    })
}

/// What a file held at one moment. Any thread may read it.
#[derive(Clone, Debug, Default)]
pub struct Frozen {
    map: Option<Arc<MmapRaw>>,
    len: usize,
}

impl Frozen {
    /// Maps all of a file that nobody appends to.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let len = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        if len == 0 {
            return Ok(Self::default());
        }
        Ok(Self { map: Some(map(&file, len)?), len })
    }

    /// The first `len` bytes, or all if there are fewer.
    pub fn prefix(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// A range that keeps the map alive, to be sent without a copy.
    pub fn share(&self, range: Range<usize>) -> Bytes {
        Bytes::from_owner(self.clone()).slice(range)
    }

    /// Whether `range` can be read without waiting for the disk.
    pub fn is_resident(&self, range: Range<usize>) -> bool {
        let Some((map, range)) = self.pages(range) else { return true };
        let mut flags = vec![0u8; range.len().div_ceil(page_size())];
        // SAFETY: the range starts on a page inside the map, and there is a flag for each page.
        let status = unsafe {
            libc::mincore(map.as_mut_ptr().add(range.start).cast(), range.len(), flags.as_mut_ptr())
        };
        status == 0 && flags.iter().all(|flag| flag & 1 == 1)
    }

    /// Waits until `range` is in memory. A page that cannot be read is an error here, where touching
    /// it would be a SIGBUS.
    pub fn load(&self, range: Range<usize>) -> io::Result<()> {
        let Some((map, range)) = self.pages(range) else { return Ok(()) };
        // One large read, where faults would make a series of small ones.
        map.advise_range(Advice::WillNeed, range.start, range.len())?;
        match map.advise_range(Advice::PopulateRead, range.start, range.len()) {
            // Before Linux 5.14 the pages come in when they are touched.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {
                Err(io::Error::other("the file system could not supply a page of the file"))
            }
            other => other,
        }
    }

    /// Takes the pages of `range` out of this map. They stay in the page cache.
    pub fn unmap(&self, range: Range<usize>) -> io::Result<()> {
        let Some((map, range)) = self.pages(range) else { return Ok(()) };
        // SAFETY: on a shared map of a file this changes no byte: the next access faults the same
        // page back in.
        unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) }
    }

    /// `range` from the start of its first page, unless it is empty.
    fn pages(&self, range: Range<usize>) -> Option<(&MmapRaw, Range<usize>)> {
        assert!(range.end <= self.len);
        let map = self.map.as_ref().filter(|_| !range.is_empty())?;
        Some((map, range.start - range.start % page_size()..range.end))
    }
}

impl Deref for Frozen {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the first `len` bytes are mapped and in the file, and appends go behind them.
        self.map
            .as_ref()
            .map_or(&[], |map| unsafe { std::slice::from_raw_parts(map.as_ptr(), self.len) })
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// A descriptor that stays open between appends.
#[derive(Debug)]
struct Kept(File);

impl Kept {
    fn if_allowed(file: File) -> Option<Self> {
        let (count, kept) = (KEPT_COUNT.fetch_add(1, Ordering::Relaxed), Self(file));
        (count < crate::limits::kept_files_max()).then_some(kept)
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        KEPT_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The one writer of a file. The default has none, and fails every append.
#[derive(Debug, Default)]
pub struct Appender {
    path: PathBuf,
    frozen: Frozen,
    /// Earlier maps, which readers may still have.
    retired: Vec<Weak<MmapRaw>>,
    /// Whether the file may go on past what has been appended.
    is_padded: bool,
    kept: Option<Kept>,
}

impl Appender {
    /// Opens or creates a file, keeps its first `len` bytes and erases the rest. No [`Frozen`] of the
    /// file may be alive that is longer than `len`.
    pub fn open(path: PathBuf, len: usize) -> io::Result<Self> {
        let (file, size) = crate::disk::open_to_change(&path)?;
        if size < len as u64 {
            return Err(io::Error::other(format!(
                "the file has {size} bytes where {len} are expected"
            )));
        } else if size > len as u64 {
            file.set_len(len as u64)?;
        }
        let mut appender = Self { path, ..Self::default() };
        appender.cover(len)?;
        appender.frozen.len = len;
        Ok(appender)
    }

    /// The file's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What has been written so far.
    pub fn frozen(&self) -> &Frozen {
        &self.frozen
    }

    /// Whether some copy of [`Appender::frozen`] is alive.
    pub fn is_shared(&self) -> bool {
        self.frozen.map.as_ref().is_some_and(|map| Arc::strong_count(map) > 1)
            || self.retired.iter().any(|map| map.strong_count() > 0)
    }

    /// Makes [`Appender::is_shared`] count the copies of `other`, a map of the same file.
    pub fn count_as_shared(&mut self, other: &Frozen) {
        self.retired.extend(other.map.as_ref().map(Arc::downgrade));
    }

    /// Fills `range`, past the end, with zeros for appends to overwrite. It does as much as it can.
    pub fn pad(&mut self, range: Range<usize>) {
        assert!(range.start >= self.frozen.len);
        self.is_padded = true;
        let zeros = vec![0; range.len()];
        let _ = self.with_file(|file| file.write_all_at(&zeros, range.start as u64));
        if self.kept.is_none() {
            self.kept = self.open_to_write().ok().and_then(Kept::if_allowed);
        }
    }

    /// Removes what is left of any padding.
    pub fn trim(&mut self) -> io::Result<()> {
        if self.is_padded {
            self.with_file(|file| file.set_len(self.frozen.len as u64))?;
            (self.is_padded, self.kept) = (false, None);
        }
        Ok(())
    }

    /// Writes `bytes` to the page cache, all or none.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.append_with(bytes.len(), |file, _, start| file.write_all_at(bytes, start as u64))
    }

    /// As [`Appender::append`], but whole blocks go straight to the disk if `bytes` are aligned like
    /// the end of the file. It waits for the disk. The bytes still need a sync to be durable.
    pub fn append_direct(&mut self, bytes: &[u8]) -> io::Result<()> {
        // A reader's read-ahead could cache the zeros of blocks that are being written.
        self.trim()?;
        let head_len = self.frozen.len.wrapping_neg() % BLOCK_SIZE;
        let Some((head, rest)) = bytes
            .split_at_checked(head_len)
            .filter(|(_, rest)| rest.as_ptr().addr() % BLOCK_SIZE == 0)
        else {
            return self.append(bytes);
        };
        let (blocks, tail) = rest.split_at(rest.len() - rest.len() % BLOCK_SIZE);
        self.append_with(bytes.len(), |file, path, start| {
            // The ends are written back later, and would otherwise get blocks somewhere else.
            let _ = rustix::fs::fallocate(
                file,
                FallocateFlags::KEEP_SIZE,
                start as u64,
                bytes.len() as u64,
            );
            let position = (start + head.len()) as u64;
            file.write_all_at(head, start as u64)?;
            let direct = OpenOptions::new().write(true).custom_flags(libc::O_DIRECT).open(path);
            match direct.and_then(|direct| direct.write_all_at(blocks, position)) {
                // The file system has no direct writes, or wants larger blocks.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                    file.write_all_at(blocks, position)?
                }
                other => other?,
            }
            file.write_all_at(tail, position + blocks.len() as u64)
        })
    }

    fn append_with(
        &mut self,
        len: usize,
        write: impl FnOnce(&File, &Path, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = self.frozen.len;
        self.cover(start + len)?;
        self.with_file(|file| {
            write(file, &self.path, start)
                .or_else(|error| file.set_len(start as u64).and(Err(error)))
        })?;
        self.frozen.len += len;
        Ok(())
    }

    fn open_to_write(&self) -> io::Result<File> {
        OpenOptions::new().write(true).open(&self.path)
    }

    fn with_file(&self, work: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        match &self.kept {
            Some(Kept(file)) => work(file),
            None => work(&self.open_to_write()?),
        }
    }

    /// Makes the map reach `size`. It goes well past that, which costs only addresses.
    fn cover(&mut self, size: usize) -> io::Result<()> {
        if self.frozen.map.as_ref().map_or(0, |map| map.len()) < size {
            let len = size.saturating_mul(8).min(size + (1 << 30)).max(1 << 16);
            // Readers keep the old map, which shows the same pages.
            self.retired.extend(self.frozen.map.as_ref().map(Arc::downgrade));
            self.frozen.map = Some(map(&File::open(&self.path)?, len)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_keep_their_bytes_while_the_file_grows() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = Appender::open(directory.path().join("file"), 0).unwrap();
        file.append(b"first").unwrap();
        let early = file.frozen().share(1..5);
        file.append(&vec![7; 1 << 20]).unwrap();
        file.frozen().unmap(0..1 << 20).unwrap();

        assert_eq!(&early[..], b"irst");
        assert!(file.frozen().is_resident(0..1 << 20));
        assert_eq!(std::fs::read(file.path()).unwrap(), &file.frozen()[..]);
    }

    #[test]
    fn direct_and_cached_appends_mix_under_a_reader() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = Appender::open(directory.path().join("file"), 0).unwrap();
        let source: Vec<u8> = (0..1u32 << 20).map(|index| (index % 251) as u8).collect();
        let source = &source[source.as_ptr().align_offset(BLOCK_SIZE)..];
        let mut end = 0;
        for (round, len) in
            [100, 50_000, 300_000, 3, 8192, 70_001, 4000, 200_000].into_iter().enumerate()
        {
            let bytes = &source[end..end + len];
            if round % 3 == 2 { file.append(bytes) } else { file.append_direct(bytes) }.unwrap();
            end += len;
            assert!(file.frozen()[..] == source[..end]);
        }
        assert!(std::fs::read(file.path()).unwrap() == source[..end]);
    }

    #[test]
    fn another_name_of_the_file_keeps_what_it_had() {
        let directory = tempfile::tempdir().unwrap();
        let [own, other] = ["own", "other"].map(|name| directory.path().join(name));
        std::fs::write(&other, "sealed").unwrap();
        std::fs::hard_link(&other, &own).unwrap();
        Appender::open(own.clone(), 4).unwrap().append(b"ing").unwrap();
        assert_eq!(
            [own, other].map(|it| std::fs::read_to_string(it).unwrap()),
            ["sealing", "sealed"]
        );
    }

    #[test]
    fn a_reader_of_another_map_can_count_as_sharing() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = Appender::open(directory.path().join("file"), 0).unwrap();
        file.append(b"held").unwrap();
        let other = Frozen::open(file.path()).unwrap();
        file.count_as_shared(&other);
        assert!(file.is_shared());
        drop(other);
        assert!(!file.is_shared());
    }

    #[test]
    fn a_page_that_is_gone_is_an_error() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        std::fs::write(&path, vec![1; 1 << 16]).unwrap();
        let frozen = Frozen::open(&path).unwrap();
        File::create(&path).unwrap();
        assert!(!frozen.is_resident(0..1 << 16));
        assert!(frozen.load(0..1 << 16).is_err());
    }
}
