//! A segment's offset, time and transaction indexes, in Kafka's formats.
//!
//! New entries collect in memory, and a sync appends them to the files.

use std::fs::File;
use std::io::ErrorKind;
use std::marker::PhantomData;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::contents::ActiveSegment;
use super::error::{Context, LogError};
use super::files::{self, Unsynced};

/// An entry of fixed size. `base` is the segment's base offset.
pub trait Entry: Copy {
    const EXTENSION: &str;
    const SIZE: usize;
    fn encode(&self, base: i64, out: &mut Vec<u8>);
    fn decode(base: i64, bytes: &[u8]) -> Self;
}

/// The batch that ends with `offset` starts at `position`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OffsetEntry {
    pub offset: i64,
    pub position: usize,
}

impl Entry for OffsetEntry {
    const EXTENSION: &str = "index";
    const SIZE: usize = 8;

    fn encode(&self, base: i64, out: &mut Vec<u8>) {
        out.put_u32((self.offset - base) as u32);
        out.put_u32(self.position as u32);
    }

    fn decode(base: i64, mut bytes: &[u8]) -> Self {
        Self {
            offset: base.saturating_add(bytes.get_u32().into()),
            position: bytes.get_u32() as usize,
        }
    }
}

/// The batch that ends with `offset` is the first of its segment to reach `timestamp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeEntry {
    pub timestamp: i64,
    pub offset: i64,
}

impl Entry for TimeEntry {
    const EXTENSION: &str = "timeindex";
    const SIZE: usize = 12;

    fn encode(&self, base: i64, out: &mut Vec<u8>) {
        out.put_i64(self.timestamp);
        out.put_u32((self.offset - base) as u32);
    }

    fn decode(base: i64, mut bytes: &[u8]) -> Self {
        Self { timestamp: bytes.get_i64(), offset: base.saturating_add(bytes.get_u32().into()) }
    }
}

/// A transaction whose abort marker is in this segment, at `last_offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Aborted {
    pub producer_id: i64,
    pub first_offset: i64,
    pub last_offset: i64,
    /// No transaction that is aborted later starts below this.
    pub last_stable_offset: i64,
}

impl Entry for Aborted {
    const EXTENSION: &str = files::ABORTED;
    const SIZE: usize = 34;

    fn encode(&self, _: i64, out: &mut Vec<u8>) {
        out.put_i16(0);
        for number in
            [self.producer_id, self.first_offset, self.last_offset, self.last_stable_offset]
        {
            out.put_i64(number);
        }
    }

    fn decode(_: i64, bytes: &[u8]) -> Self {
        let mut bytes = &bytes[2..];
        let [producer_id, first_offset, last_offset, last_stable_offset] =
            [(); 4].map(|()| bytes.get_i64());
        Self { producer_id, first_offset, last_offset, last_stable_offset }
    }
}

/// An index of the active segment. A checkpoint holds only what it says about the file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Index<E> {
    pub(super) stored_count: u64,
    pub(super) last_stored: Option<E>,
    #[serde(skip, default = "Vec::new")]
    pub(super) recent: Vec<E>,
}

impl<E> Default for Index<E> {
    fn default() -> Self {
        Self { stored_count: 0, last_stored: None, recent: Vec::new() }
    }
}

impl<E: Entry> Index<E> {
    /// The index that is left of a file when only the entries that are `before` stay.
    pub(super) fn stored_before(
        directory: &Path,
        base: i64,
        before: impl Fn(&E) -> bool,
    ) -> Result<Self, LogError> {
        let file = IndexFile::open(directory, base, None)?;
        Ok(Self {
            stored_count: file.partition_point(&before)?,
            last_stored: file.last_where(before)?,
            recent: Vec::new(),
        })
    }

    pub(super) fn last(&self) -> Option<E> {
        self.recent.last().copied().or(self.last_stored)
    }

    /// Appends the recent entries to the file, and cuts off whatever an interrupted sync left there.
    pub(super) fn store(
        &mut self,
        directory: &Path,
        base: i64,
        unsynced: &mut Unsynced,
    ) -> Result<(), LogError> {
        let mut bytes = Vec::with_capacity(self.recent.len() * E::SIZE);
        self.recent.iter().for_each(|entry| entry.encode(base, &mut bytes));
        unsynced.write(
            &files::segment_file(directory, base, E::EXTENSION),
            self.stored_count * E::SIZE as u64,
            &bytes,
        )?;
        self.last_stored = self.last();
        self.stored_count += self.recent.len() as u64;
        self.recent.clear();
        Ok(())
    }

    /// Takes note that `copy`, an earlier clone of this index, has stored some of the entries.
    pub(super) fn follow(&mut self, copy: &Self) {
        self.recent.drain(..(copy.stored_count - self.stored_count) as usize);
        self.recent.shrink_to(2 * self.recent.len());
        (self.stored_count, self.last_stored) = (copy.stored_count, copy.last_stored);
    }

    /// Makes the file end with the stored entries, after a restart or a cut.
    fn trim_file(&self, directory: &Path, base: i64) -> Result<(), LogError> {
        let file = IndexFile::<E>::open(directory, base, None)?;
        // In bytes, since the file can end inside an entry.
        let stored_size = self.stored_count * E::SIZE as u64;
        if file.size < stored_size {
            return Err(LogError::damaged(&file.path, "it has fewer entries than were synced"));
        } else if file.size > stored_size {
            Unsynced::default().write(&file.path, stored_size, &[])?;
            kmirror_io::disk::sync(&file.path).context("sync", &file.path)?;
        }
        Ok(())
    }
}

/// Reads an index from the disk.
pub(super) struct IndexFile<E> {
    path: PathBuf,
    file: Option<File>,
    base: i64,
    size: u64,
    pub(super) count: u64,
    entries: PhantomData<E>,
}

impl<E: Entry> IndexFile<E> {
    /// Opens the first `count` entries, or all. A file that does not exist has none.
    pub(super) fn open(directory: &Path, base: i64, count: Option<u64>) -> Result<Self, LogError> {
        let path = files::segment_file(directory, base, E::EXTENSION);
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            other => Some(other.context("open", &path)?),
        };
        let size =
            file.as_ref().map_or(Ok(0), |file| file.metadata().map(|metadata| metadata.len()));
        let size = size.context("open", &path)?;
        let count = count.unwrap_or(size / E::SIZE as u64);
        Ok(Self { path, file, base, size, count, entries: PhantomData })
    }

    /// Up to `limit` entries, from number `first` on.
    pub(super) fn read(&self, first: u64, limit: u64) -> Result<Vec<E>, LogError> {
        let mut bytes = vec![0; limit.min(self.count.saturating_sub(first)) as usize * E::SIZE];
        if !bytes.is_empty() {
            let file =
                self.file.as_ref().ok_or_else(|| LogError::damaged(&self.path, "it is missing"))?;
            file.read_exact_at(&mut bytes, first * E::SIZE as u64).context("read", &self.path)?;
        }
        Ok(bytes.chunks_exact(E::SIZE).map(|entry| E::decode(self.base, entry)).collect())
    }

    pub(super) fn last(&self) -> Result<Option<E>, LogError> {
        Ok(self.read(self.count.saturating_sub(1), 1)?.pop())
    }

    /// How many entries are `before`. They must come first.
    pub(super) fn partition_point(&self, before: impl Fn(&E) -> bool) -> Result<u64, LogError> {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            if self.read(middle, 1)?.iter().all(&before) { low = middle + 1 } else { high = middle }
        }
        Ok(low)
    }

    /// The last entry that is `before`.
    pub(super) fn last_where(&self, before: impl Fn(&E) -> bool) -> Result<Option<E>, LogError> {
        let Some(number) = self.partition_point(before)?.checked_sub(1) else { return Ok(None) };
        Ok(self.read(number, 1)?.pop())
    }
}

/// The last of the sorted `entries` that is `before`.
pub(super) fn last_where<E: Copy>(entries: &[E], before: impl Fn(&E) -> bool) -> Option<E> {
    entries[..entries.partition_point(before)].last().copied()
}

/// The files that a segment can have. The log is last, so that a removal leaves no index without it.
pub(super) const EXTENSIONS: [&str; 5] = [
    OffsetEntry::EXTENSION,
    TimeEntry::EXTENSION,
    Aborted::EXTENSION,
    super::transactions::EXTENSION,
    files::LOG,
];

/// Removes all files of a segment.
pub(super) fn remove_segment(directory: &Path, base: i64) -> Result<(), LogError> {
    let remove = |extension| files::remove(&files::segment_file(directory, base, extension));
    EXTENSIONS.into_iter().try_for_each(remove)
}

impl ActiveSegment {
    /// Writes all indexes of a segment that is complete.
    pub(super) fn store_indexes(
        &mut self,
        directory: &Path,
        unsynced: &mut Unsynced,
    ) -> Result<(), LogError> {
        self.index_latest();
        self.offsets.store(directory, self.base_offset, unsynced)?;
        self.times.store(directory, self.base_offset, unsynced)?;
        // Even if it is empty, since it may have to replace an old one.
        self.aborted.store(directory, self.base_offset, unsynced)
    }

    /// Makes the index files end with what is stored of them.
    pub(super) fn trim_indexes(&self, directory: &Path) -> Result<(), LogError> {
        self.offsets.trim_file(directory, self.base_offset)?;
        self.times.trim_file(directory, self.base_offset)?;
        self.aborted.trim_file(directory, self.base_offset)
    }
}
