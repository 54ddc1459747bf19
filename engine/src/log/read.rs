//! Reads batches from the mapped segments, without a copy.

use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use kmirror_io::Frozen;

use super::error::{Context, LogError};
use super::index::{self, Aborted, IndexFile, OffsetEntry};
use super::{Bounds, Log, files};
use crate::batch::{Batch, BatchError, HEADER_SIZE, Header};

/// How much is made ready at a time while looking for the first batch.
const SEEK_WINDOW: usize = 64 << 10;
const SCAN_WINDOW: usize = 4 << 20;
/// How many entries of a transaction index are read at a time.
const ABORTED_STEP: u64 = 512;

/// Whether a read may wait for the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// On a shard: fail with [`ReadError::Cold`] instead.
    Instant,
    /// On a background thread.
    Patient,
}

impl Pace {
    fn allow_wait(self) -> Result<(), ReadError> {
        (self == Self::Patient).then_some(()).ok_or(ReadError::Cold)
    }
}

/// What to read.
#[derive(Clone, Copy, Debug)]
pub struct ReadRequest {
    pub offset: i64,
    pub max_bytes: usize,
    /// Return the first batch even if it is larger than `max_bytes`.
    pub at_least_one: bool,
    /// Stop at the last stable offset, and list the aborted transactions.
    pub committed: bool,
}

/// Whole batches from one segment. The first can start before the offset asked for.
#[derive(Debug, Default)]
pub struct Read {
    pub bounds: Bounds,
    pub records: Bytes,
    /// The offset that follows `records`.
    pub next_offset: i64,
    pub aborted: Vec<Aborted>,
    /// Whether a size limit or the end of a segment has kept records back.
    pub has_more: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the offset is outside the log")]
    OutOfRange,
    #[error("the read would wait for the disk")]
    Cold,
    #[error(transparent)]
    Log(#[from] LogError),
}

impl ReadError {
    /// For a patient read that does not look at the log's bounds.
    pub(super) fn into_log_error(self) -> LogError {
        let Self::Log(error) = self else { unreachable!("only the disk can fail such a read") };
        error
    }
}

/// Where a reader of one log left off, which saves its next read the indexes.
#[derive(Clone, Debug, Default)]
pub struct Cursor(Option<Place>);

#[derive(Clone, Debug)]
struct Place {
    generation: u64,
    offset: i64,
    segment_base: i64,
    position: usize,
    /// Keeps a sealed segment mapped.
    sealed_bytes: Option<Frozen>,
}

/// A mapped segment, and how far it is known to be in memory.
struct Window<'a> {
    directory: &'a Path,
    base: i64,
    bytes: Frozen,
    sealed: bool,
    position: usize,
    ready_end: usize,
    pace: Pace,
}

impl Window<'_> {
    /// Makes sure that the next `len` bytes can be touched, and if it must check, checks `ahead`.
    fn make_ready(&mut self, len: usize, ahead: usize) -> Result<(), ReadError> {
        if self.bytes.len().min(self.position + len) <= self.ready_end {
            return Ok(());
        }
        let range =
            self.position.max(self.ready_end)..self.bytes.len().min(self.position + len.max(ahead));
        self.ready_end = range.end;
        if !self.bytes.is_resident(range.clone()) {
            self.pace.allow_wait()?;
            self.bytes
                .load(range)
                .context("read", &files::segment_file(self.directory, self.base, files::LOG))?;
        }
        Ok(())
    }

    /// The header at the position, unless the segment ends there.
    fn header(&mut self, ahead: usize) -> Result<Option<Header>, ReadError> {
        if self.position == self.bytes.len() {
            return Ok(None);
        }
        self.make_ready(HEADER_SIZE, ahead)?;
        let rest = self.bytes.get(self.position..).unwrap_or_default();
        let header = Header::parse(rest).ok().flatten().filter(|header| header.size <= rest.len());
        let path = || files::segment_file(self.directory, self.base, files::LOG);
        Ok(Some(header.ok_or_else(|| {
            LogError::damaged(&path(), format!("no batch starts at byte {}", self.position))
        })?))
    }
}

impl Log {
    /// Reads from `request.offset` on. `cursor` must not have been used with another log.
    pub fn read(
        &self,
        request: ReadRequest,
        cursor: &mut Cursor,
        pace: Pace,
    ) -> Result<Read, ReadError> {
        let _files = (pace == Pace::Patient).then(|| self.read_files());
        let (bounds, generation) = {
            let contents = self.contents();
            (contents.bounds(), contents.generation)
        };
        if !(bounds.start..=bounds.end).contains(&request.offset) {
            return Err(ReadError::OutOfRange);
        }
        let mut read = Read { bounds, next_offset: request.offset, ..Read::default() };
        let limit = if request.committed { bounds.stable } else { bounds.end };
        if request.offset >= limit || (request.max_bytes == 0 && !request.at_least_one) {
            return Ok(read);
        }
        let Some(mut window) = self.seek(request.offset, cursor, pace)? else { return Ok(read) };
        let start = window.position;
        while let Some(header) = window.header(request.max_bytes + HEADER_SIZE)? {
            let too_large = window.position - start + header.size > request.max_bytes;
            read.has_more = header.base_offset < limit;
            if !read.has_more || (too_large && !(request.at_least_one && window.position == start))
            {
                break;
            }
            window.make_ready(header.size, request.max_bytes + HEADER_SIZE)?;
            window.position += header.size;
            read.next_offset = header.next_offset();
            read.has_more = read.next_offset < limit;
        }
        if request.committed && window.position > start {
            read.aborted = self.aborted_between(request.offset, read.next_offset, pace)?;
        }
        // Only a read on a shard can be overtaken by a cut.
        if self.contents().generation != generation {
            return Err(ReadError::Cold);
        }
        read.records = window.bytes.share(start..window.position);
        if !window.sealed {
            self.wanted_from.fetch_min(start, Ordering::Relaxed);
        }
        let sealed_bytes = window.sealed.then_some(window.bytes);
        cursor.0 = Some(Place {
            generation,
            offset: read.next_offset,
            segment_base: window.base,
            position: window.position,
            sealed_bytes,
        });
        Ok(read)
    }

    /// The segment, position and header of the first batch that ends at or after `offset`.
    pub(super) fn locate(&self, offset: i64) -> Result<Option<(i64, usize, Header)>, LogError> {
        let _files = self.read_files();
        let find = || {
            let Some(mut window) = self.seek(offset, &Cursor::default(), Pace::Patient)? else {
                return Ok(None);
            };
            Ok(window.header(0)?.map(|header| (window.base, window.position, header)))
        };
        find().map_err(ReadError::into_log_error)
    }

    /// Shows `visit` each batch that has an offset in `offsets`, hidden or not, within one segment.
    /// Returns false if it has broken off.
    pub(super) fn scan_stored(
        &self,
        offsets: Range<i64>,
        mut visit: impl FnMut(Batch<'_>) -> Result<ControlFlow<()>, LogError>,
    ) -> Result<bool, LogError> {
        let mut walk = || {
            let files = self.read_files();
            let Some(mut window) = self.seek(offsets.start, &Cursor::default(), Pace::Patient)?
            else {
                return Ok(true);
            };
            // What is mapped stays as it is, and a long walk must not hold up a failover.
            drop(files);
            while let Some(header) =
                window.header(SCAN_WINDOW)?.filter(|header| header.base_offset < offsets.end)
            {
                window.make_ready(header.size, SCAN_WINDOW)?;
                if visit(Batch { header, bytes: &window.bytes[window.position..][..header.size] })?
                    .is_break()
                {
                    return Ok(false);
                }
                window.position += header.size;
            }
            Ok(true)
        };
        walk().map_err(ReadError::into_log_error)
    }

    pub(super) fn damaged_batch(&self, header: &Header, cause: &BatchError) -> LogError {
        LogError::damaged(
            &self.directory,
            format!("the batch at offset {}: {cause}", header.base_offset),
        )
    }

    /// Finds the first batch that ends at or after `offset`.
    fn seek(
        &self,
        mut offset: i64,
        cursor: &Cursor,
        pace: Pace,
    ) -> Result<Option<Window<'_>>, ReadError> {
        loop {
            let mut window = self.open_near(offset, cursor, pace)?;
            while let Some(header) = window.header(SEEK_WINDOW)? {
                if header.last_offset >= offset {
                    return Ok(Some(window));
                }
                window.position += header.size;
            }
            // The offset is in a gap that lasts to the end of its segment.
            let Some(next) = self.contents().segment_after(window.base) else { return Ok(None) };
            offset = offset.max(next);
        }
    }

    /// Opens the segment that has `offset`, at or a little before its batch.
    fn open_near(&self, offset: i64, cursor: &Cursor, pace: Pace) -> Result<Window<'_>, ReadError> {
        let before = |entry: &OffsetEntry| entry.offset <= offset;
        let contents = self.contents();
        let active = &contents.summary.active;
        let (base, bytes, recent, stored_count) = match contents.sealed_from(offset).first() {
            Some(sealed) => (sealed.base_offset, None, None, None),
            None => {
                let recent = index::last_where(&active.offsets.recent, before);
                let known = recent.or(active.offsets.last_stored.filter(before));
                (
                    active.base_offset,
                    Some(contents.active_bytes.clone()),
                    known,
                    Some(active.offsets.stored_count),
                )
            }
        };
        // A patient read waits for a swap to end, so this is one that has failed.
        if contents.summary.cleaned.swapping.as_ref().is_some_and(|offsets| offsets.start == base) {
            pace.allow_wait()?;
            contents.check_writes()?;
        }
        let place = cursor
            .0
            .as_ref()
            .filter(|place| (place.generation, place.segment_base) == (contents.generation, base));
        drop(contents);

        let position = match (place.filter(|place| place.offset == offset), recent) {
            (Some(place), _) => place.position,
            (None, Some(entry)) => entry.position,
            (None, None) if stored_count == Some(0) => 0,
            (None, None) => {
                pace.allow_wait()?;
                IndexFile::open(&self.directory, base, stored_count)?
                    .last_where(before)?
                    .map_or(0, |entry| entry.position)
            }
        };
        let sealed = bytes.is_none();
        let bytes = match bytes.or_else(|| place?.sealed_bytes.clone()) {
            Some(bytes) => bytes,
            None => {
                pace.allow_wait()?;
                let path = files::segment_file(&self.directory, base, files::LOG);
                Frozen::open(&path).context("open", &path)?
            }
        };
        Ok(Window { directory: &self.directory, base, bytes, sealed, position, ready_end: 0, pace })
    }

    /// The aborted transactions that have a batch in `from..until`, as `LocalLog` collects them.
    pub(super) fn aborted_between(
        &self,
        from: i64,
        until: i64,
        pace: Pace,
    ) -> Result<Vec<Aborted>, ReadError> {
        let mut found = Vec::new();
        // Returns whether later entries can still matter.
        let mut collect = |entries: &[Aborted]| {
            entries.iter().all(|entry| {
                found.extend((entry.first_offset < until).then_some(*entry));
                entry.last_stable_offset < until
            })
        };
        let before = |entry: &Aborted| entry.last_offset < from;
        let (files, recent) = {
            let contents = self.contents();
            let active = &contents.summary.active;
            let sealed = contents.sealed_from(from).iter().filter(|sealed| sealed.has_aborted);
            let stored = active.aborted.last_stored.filter(|last| !before(last));
            let files: Vec<_> = (sealed.map(|sealed| (sealed.base_offset, None)))
                .chain(stored.map(|_| (active.base_offset, Some(active.aborted.stored_count))))
                .collect();
            (files, active.aborted.recent[active.aborted.recent.partition_point(before)..].to_vec())
        };
        for (base, count) in files {
            pace.allow_wait()?;
            let file = IndexFile::open(&self.directory, base, count)?;
            for first in (file.partition_point(before)?..file.count).step_by(ABORTED_STEP as usize)
            {
                if !collect(&file.read(first, ABORTED_STEP)?) {
                    return Ok(found);
                }
            }
        }
        collect(&recent);
        Ok(found)
    }
}
