//! Append-only files that are written and read through memory maps.
//!
//! A file has a frozen prefix, which never changes and which any thread may read, and a tail, which
//! has one owner at a time. The two never overlap, and that is what makes the slices here sound.
//! It holds as long as no other code shortens or writes the file, so keep its directory locked.
//!
//! No descriptor stays open, so the limit on open files does not limit the number of files.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::param::page_size;

/// The part of a file that no longer changes.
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
        let map = MmapOptions::new().len(len).map_raw_read_only(&file)?;
        Ok(Self { map: Some(Arc::new(map)), len })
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
        populate(map, Advice::PopulateRead, range)
    }

    /// Takes the pages of `range` out of this map. They stay in the page cache, dirty or not.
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
        // SAFETY: the first `len` bytes are mapped and in the file, and no `Tail` covers them.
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

fn populate(map: &MmapRaw, advice: Advice, range: Range<usize>) -> io::Result<()> {
    match map.advise_range(advice, range.start, range.len()) {
        // Before Linux 5.14 the pages come in when they are touched.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {
            Err(io::Error::other("the file system could not supply a page of the file"))
        }
        other => other,
    }
}

/// The one writer of a file.
#[derive(Debug)]
pub struct Appender {
    path: PathBuf,
    frozen: Frozen,
    /// The size of the file. Disk blocks are allocated up to here.
    reserved: usize,
    /// Shared with the `Tail`, while there is one.
    loan: Arc<()>,
}

impl Appender {
    /// Opens or creates a file, freezes its first `len` bytes and erases the rest. No [`Frozen`] of
    /// the file may be alive that is longer than `len`.
    pub fn open(path: PathBuf, len: usize) -> io::Result<Self> {
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&path)?;
        let size = file.metadata()?.len();
        if size < len as u64 {
            return Err(io::Error::other(format!(
                "the file has {size} bytes where {len} are expected"
            )));
        } else if size > len as u64 {
            file.set_len(len as u64)?;
        }
        let map = (len > 0).then(|| map_for_writing(&file, len)).transpose()?;
        Ok(Self { path, frozen: Frozen { map, len }, reserved: len, loan: Arc::default() })
    }

    /// The file's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What has been written so far.
    pub fn frozen(&self) -> &Frozen {
        &self.frozen
    }

    /// How many bytes the tail has.
    pub fn room(&self) -> usize {
        self.reserved - self.frozen.len
    }

    /// Allocates disk blocks until the tail has `room` bytes. A full disk shows here, as an error,
    /// and not as a SIGBUS when a page is touched.
    pub fn reserve(&mut self, room: usize) -> io::Result<()> {
        let size = self.frozen.len + room;
        if size <= self.reserved {
            return Ok(());
        }
        let file = OpenOptions::new().read(true).write(true).open(&self.path)?;
        let flags = rustix::fs::FallocateFlags::empty();
        rustix::fs::fallocate(&file, flags, self.reserved as u64, (size - self.reserved) as u64)?;
        if self.frozen.map.as_ref().is_none_or(|map| map.len() < size) {
            // Readers keep the old map, which shows the same pages.
            self.frozen.map = Some(map_for_writing(&file, size)?);
        }
        self.reserved = size;
        Ok(())
    }

    /// Lends the tail. There is none if nothing is reserved, or while the last one is alive.
    pub fn tail(&mut self) -> Option<Tail> {
        Arc::get_mut(&mut self.loan)?;
        let map = Arc::clone(self.frozen.map.as_ref()?);
        Some(Tail { map, range: self.frozen.len..self.reserved, loan: Arc::clone(&self.loan) })
    }

    /// Moves the first `len` bytes of `tail` to the frozen prefix.
    pub fn freeze(&mut self, tail: &mut Tail, len: usize) {
        assert!(Arc::ptr_eq(&self.loan, &tail.loan) && len <= tail.range.len());
        tail.range.start += len;
        self.frozen.len = tail.range.start;
    }

    /// Gives the tail's blocks back, so that the file ends with its frozen prefix.
    pub fn trim(&mut self) -> io::Result<()> {
        Arc::get_mut(&mut self.loan).ok_or(io::ErrorKind::ResourceBusy)?;
        if self.room() > 0 {
            OpenOptions::new().write(true).open(&self.path)?.set_len(self.frozen.len as u64)?;
            self.reserved = self.frozen.len;
        }
        Ok(())
    }
}

/// Maps well past `size`, which costs only addresses, so that a growing file is seldom mapped anew.
fn map_for_writing(file: &File, size: usize) -> io::Result<Arc<MmapRaw>> {
    let map = MmapOptions::new().len(size.saturating_mul(8).min(size + (1 << 30))).map_raw(file)?;
    map.advise(Advice::Sequential)?;
    Ok(Arc::new(map))
}

/// The reserved bytes that follow a file's frozen prefix.
#[derive(Debug)]
pub struct Tail {
    map: Arc<MmapRaw>,
    range: Range<usize>,
    loan: Arc<()>,
}

impl Tail {
    /// Makes the pages of `range` writable with one call, in place of a fault for each.
    pub fn prepare(&self, range: Range<usize>) -> io::Result<()> {
        assert!(range.end <= self.range.len());
        populate(
            &self.map,
            Advice::PopulateWrite,
            self.range.start + range.start..self.range.start + range.end,
        )
    }
}

impl Deref for Tail {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped and in the file, and this is its only owner.
        unsafe {
            std::slice::from_raw_parts(self.map.as_ptr().add(self.range.start), self.range.len())
        }
    }
}

impl DerefMut for Tail {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. No `Frozen` reaches past `range.start`.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.map.as_mut_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(file: &mut Appender, bytes: &[u8]) {
        file.reserve(bytes.len() + 10).unwrap();
        let mut tail = file.tail().unwrap();
        tail[..bytes.len()].copy_from_slice(bytes);
        file.freeze(&mut tail, bytes.len());
    }

    #[test]
    fn readers_keep_their_bytes_while_the_file_grows_and_is_trimmed() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = Appender::open(directory.path().join("file"), 0).unwrap();
        append(&mut file, b"first");
        let early = file.frozen().share(1..5);
        append(&mut file, &vec![7; 1 << 20]);
        file.frozen().unmap(0..1 << 20).unwrap();
        file.trim().unwrap();

        assert_eq!(&early[..], b"irst");
        assert!(file.frozen().is_resident(0..1 << 20));
        assert_eq!(std::fs::read(file.path()).unwrap(), &file.frozen()[..]);
    }

    #[test]
    fn a_lent_tail_has_one_owner() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = Appender::open(directory.path().join("file"), 0).unwrap();
        file.reserve(100).unwrap();
        let tail = file.tail().unwrap();
        assert!(file.tail().is_none());
        assert_eq!(file.trim().unwrap_err().kind(), io::ErrorKind::ResourceBusy);
        drop(tail);
        assert_eq!(file.tail().unwrap().len(), 100);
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
