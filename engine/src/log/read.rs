//! Reads batches from the mapped segments, without a copy.

use std::io::ErrorKind;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering;

use bytes::Bytes;
use kmirror_io::Frozen;

use super::damage::{self, Damage, Flaw};
use super::epochs::EpochHistory;
use super::error::{Context, LogError};
use super::index::{self, Aborted, Entry, IndexFile, OffsetEntry};
use super::{Bounds, Log, files};
use crate::batch::{Batch, HEADER_SIZE, Header};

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
pub struct Cursor {
    place: Option<Place>,
    checks: bool,
}

impl Cursor {
    /// For a reader that copies the batches onward. It gets only those whose contents are sound, as every
    /// reader does in a segment that is known to be damaged.
    pub fn checking() -> Self {
        Self { place: None, checks: true }
    }
}

#[derive(Clone, Debug)]
struct Place {
    generation: u64,
    offset: i64,
    segment_base: i64,
    position: usize,
    /// The offset that follows the batches before the position.
    passed: i64,
    /// Keeps a sealed segment mapped.
    sealed_bytes: Option<Frozen>,
}

/// A mapped segment, and how far it is known to be in memory.
struct Window<'a> {
    log: &'a Log,
    /// Those of the segment.
    offsets: Range<i64>,
    /// The file can have become shorter.
    size: usize,
    bytes: Frozen,
    sealed: bool,
    position: usize,
    /// The batch at the position starts here or later.
    next_offset: i64,
    ready_end: usize,
    pace: Pace,
    /// There if the batches' contents are checked too.
    epochs: Option<EpochHistory>,
}

impl Window<'_> {
    /// A read on a shard may have been overtaken by a cut, so only a patient one reports damage.
    fn damaged(&self, flaw: Flaw) -> ReadError {
        let Range { start: base, end } = self.offsets;
        let what = format!("at byte {}, {flaw}", self.position);
        let damage = Damage::new(base, files::LOG, self.next_offset..end, what);
        self.pace.allow_wait().err().unwrap_or_else(|| self.log.note_damage(damage).into())
    }

    /// Makes sure that the next `len` bytes can be touched, and if it must check, checks `ahead`.
    fn make_ready(&mut self, len: usize, ahead: usize) -> Result<(), ReadError> {
        if self.bytes.len().min(self.position + len) <= self.ready_end {
            return Ok(());
        }
        let range =
            self.position.max(self.ready_end)..self.bytes.len().min(self.position + len.max(ahead));
        if !self.bytes.is_resident(range.clone()) {
            self.pace.allow_wait()?;
            match self.bytes.load(range.clone()) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    return Ok(Err(error).context("read", &self.log.directory)?);
                }
                // The page that cannot be read may be one of a later batch.
                Err(_) if ahead > len => return self.make_ready(len, 0),
                Err(error) => return Err(self.damaged(Flaw::Unreadable(error.to_string()))),
            }
        }
        self.ready_end = range.end;
        Ok(())
    }

    /// The header at the position, unless the segment ends there.
    fn header(&mut self, ahead: usize) -> Result<Option<Header>, ReadError> {
        if self.position == self.size {
            return Ok(None);
        }
        self.make_ready(HEADER_SIZE, ahead)?;
        let rest = self.bytes.get(self.position..).unwrap_or_default();
        let header = damage::frame(rest, rest.len(), self.next_offset..self.offsets.end);
        let header = header.map_err(|flaw| self.damaged(flaw))?;
        if header.base_offset > self.next_offset {
            self.make_ready(header.size + HEADER_SIZE, ahead)?;
            damage::check_gap(&header, &self.bytes[self.position + header.size..])
                .map_err(|flaw| self.damaged(flaw))?;
        }
        Ok(Some(header))
    }

    /// The batch at the position, which has `header`.
    fn batch(&mut self, header: Header, ahead: usize) -> Result<Batch<'_>, ReadError> {
        self.make_ready(header.size, ahead)?;
        let batch = Batch { header, bytes: &self.bytes[self.position..][..header.size] };
        let checked = self.epochs.as_ref().map(|epochs| damage::check_contents(batch, epochs));
        checked.transpose().map(|_| batch).map_err(|flaw| self.damaged(flaw))
    }

    fn pass(&mut self, header: &Header) {
        (self.position, self.next_offset) = (self.position + header.size, header.next_offset());
    }

    /// Passes the batches below `limit` that `request` has room for.
    fn take(&mut self, request: ReadRequest, limit: i64, read: &mut Read) -> Result<(), ReadError> {
        let (start, ahead) = (self.position, request.max_bytes + HEADER_SIZE);
        while let Some(header) = self.header(ahead)? {
            let too_large = self.position - start + header.size > request.max_bytes;
            read.has_more = header.base_offset < limit;
            if !read.has_more || (too_large && !(request.at_least_one && self.position == start)) {
                break;
            }
            self.batch(header, ahead)?;
            self.pass(&header);
            read.next_offset = header.next_offset();
            read.has_more = read.next_offset < limit;
        }
        Ok(())
    }

    /// Goes to the batch that an entry of the index file names or, if that is wrong, stays at the start.
    fn follow(&mut self, entry: OffsetEntry) -> Result<(), ReadError> {
        self.position = entry.position.min(self.bytes.len());
        self.make_ready(HEADER_SIZE, SEEK_WINDOW)?;
        match Header::parse(&self.bytes[self.position..]) {
            Ok(Some(header)) if header.last_offset == entry.offset => {
                self.next_offset = header.base_offset
            }
            _ => {
                (self.position, self.ready_end) = (0, 0);
                let (offsets, what) = (self.offsets.clone(), damage::WRONG_INDEX);
                self.log.note_damage(Damage::new(
                    offsets.start,
                    OffsetEntry::EXTENSION,
                    offsets,
                    what,
                ));
            }
        }
        Ok(())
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
        match window.take(request, limit, &mut read) {
            // The next read starts at the damage.
            Err(ReadError::Log(LogError::Corrupt { .. })) if window.position > start => {}
            taken => taken?,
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
        cursor.place = Some(Place {
            generation,
            offset: read.next_offset,
            segment_base: window.offsets.start,
            position: window.position,
            passed: window.next_offset,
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
            Ok(window.header(0)?.map(|header| (window.offsets.start, window.position, header)))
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
                if visit(window.batch(header, SCAN_WINDOW)?)?.is_break() {
                    return Ok(false);
                }
                window.pass(&header);
            }
            Ok(true)
        };
        walk().map_err(ReadError::into_log_error)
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
                window.pass(&header);
            }
            // The offset is in a gap that lasts to the end of its segment.
            let next = self.contents().segment_after(window.offsets.start);
            let Some(next) = next else { return Ok(None) };
            offset = offset.max(next);
        }
    }

    /// Opens the segment that has `offset`, at or a little before its batch.
    fn open_near(&self, offset: i64, cursor: &Cursor, pace: Pace) -> Result<Window<'_>, ReadError> {
        let before = |entry: &OffsetEntry| entry.offset <= offset;
        let contents = self.contents();
        let (summary, offsets) = (&contents.summary, contents.segment_around(offset));
        let (active, base) = (&summary.active, offsets.start);
        let (size, bytes, recent, stored_count) = match contents.sealed_from(offset).first() {
            Some(sealed) => (sealed.size, None, None, None),
            None => {
                let recent = index::last_where(&active.offsets.recent, before);
                let known = recent.or(active.offsets.last_stored.filter(before));
                let bytes = contents.active_bytes.clone();
                (active.size, Some(bytes), known, Some(active.offsets.stored_count))
            }
        };
        // A patient read waits for a swap to end, so this is one that has failed.
        if summary.cleaned.swapping.as_ref().is_some_and(|offsets| offsets.start == base) {
            pace.allow_wait()?;
            contents.check_writes()?;
        }
        let place = cursor.place.as_ref();
        let place =
            place.filter(|it| (it.generation, it.segment_base) == (contents.generation, base));
        let checks = cursor.checks || summary.damage.iter().any(|damage| damage.segment == base);
        let epochs = checks.then(|| summary.epochs.clone());
        drop(contents);

        let mut window = Window {
            log: self,
            sealed: bytes.is_none(),
            bytes: Frozen::default(),
            position: 0,
            next_offset: base,
            ready_end: 0,
            offsets,
            size,
            pace,
            epochs,
        };
        window.bytes = match bytes.or_else(|| place?.sealed_bytes.clone()) {
            Some(bytes) => bytes,
            None => {
                pace.allow_wait()?;
                let path = files::segment_file(&self.directory, base, files::LOG);
                match Frozen::open(&path) {
                    Err(error) if error.kind() == ErrorKind::NotFound => Frozen::default(),
                    other => other.context("open", &path)?.prefix(size),
                }
            }
        };
        match (place.filter(|place| place.offset == offset), recent) {
            (Some(place), _) => {
                (window.position, window.next_offset) = (place.position, place.passed)
            }
            (None, Some(entry)) => window.position = entry.position,
            (None, None) if stored_count == Some(0) => {}
            (None, None) => {
                pace.allow_wait()?;
                let entry =
                    IndexFile::open(&self.directory, base, stored_count)?.last_where(before)?;
                entry.map(|entry| window.follow(entry)).transpose()?;
            }
        }
        Ok(window)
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
            let is_needed = |it: &&Damage| it.extension == files::ABORTED && it.offsets.end > from;
            // Aborted records would pass for committed ones.
            if let Some(damage) = contents.summary.damage.iter().find(is_needed) {
                return Err(self.error_of(damage).into());
            }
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
