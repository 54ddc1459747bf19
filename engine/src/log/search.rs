//! Walks a log, and finds records by their timestamps. All of this waits for the disk.

use std::ops::{ControlFlow, Range};

use super::error::LogError;
use super::index::{self, IndexFile, TimeEntry};
use super::{Cursor, Log, Pace, ReadError, ReadRequest};
use crate::batch::records::Records;
use crate::batch::{self, Batch, BatchError};

const SCAN_STEP_BYTES: usize = 256 << 10;

/// A record that a search has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub offset: i64,
    pub timestamp: i64,
}

/// What the time index of one segment says about a timestamp.
struct Hint {
    offsets: Range<i64>,
    greatest: Option<i64>,
    /// No earlier batch of the segment reaches the timestamp.
    from: i64,
}

impl Log {
    /// Shows `visit` each batch that has an offset in `offsets`, until it breaks off.
    pub fn scan<T>(
        &self,
        mut offsets: Range<i64>,
        mut visit: impl FnMut(Batch<'_>) -> Result<ControlFlow<T>, BatchError>,
    ) -> Result<Option<T>, LogError> {
        let mut cursor = Cursor::default();
        loop {
            let bounds = self.bounds();
            let offset = offsets.start.max(bounds.start);
            if offset >= offsets.end.min(bounds.end) {
                return Ok(None);
            }
            let request = ReadRequest {
                offset,
                max_bytes: SCAN_STEP_BYTES,
                at_least_one: true,
                committed: false,
            };
            let read = match self.read(request, &mut cursor, Pace::Patient) {
                Ok(read) if read.records.is_empty() => return Ok(None),
                Ok(read) => read,
                Err(ReadError::Log(error)) => return Err(error),
                // The log start has just moved.
                Err(ReadError::OutOfRange | ReadError::Cold) => continue,
            };
            let damaged = |cause| {
                LogError::damaged(
                    &self.directory,
                    format!("a batch after offset {offset}: {cause}"),
                )
            };
            for batch in batch::batches(&read.records) {
                let batch = batch.map_err(damaged)?;
                if batch.header.base_offset >= offsets.end {
                    return Ok(None);
                } else if let ControlFlow::Break(result) = visit(batch).map_err(damaged)? {
                    return Ok(Some(result));
                }
            }
            offsets.start = read.next_offset;
        }
    }

    /// The first record whose timestamp is at least `timestamp`.
    pub fn find_timestamp(&self, timestamp: i64) -> Result<Option<Found>, LogError> {
        let start = self.bounds().start;
        for hint in self.hints(start, timestamp) {
            let hint = hint?;
            if hint.greatest.is_some_and(|greatest| greatest < timestamp) {
                continue;
            }
            let found = self.scan(hint.from..hint.offsets.end, |batch| {
                if batch.header.max_timestamp >= timestamp {
                    for record in Records::of(batch)?.iter() {
                        let record = record?;
                        if record.timestamp >= timestamp && record.offset >= start {
                            return Ok(ControlFlow::Break(Found {
                                offset: record.offset,
                                timestamp: record.timestamp,
                            }));
                        }
                    }
                }
                Ok(ControlFlow::Continue(()))
            })?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// The first record with the greatest timestamp.
    pub fn find_greatest_timestamp(&self) -> Result<Option<Found>, LogError> {
        let mut greatest = -1;
        let start = self.bounds().start;
        for hint in self.hints(start, i64::MAX) {
            let hint = hint?;
            match hint.greatest {
                Some(indexed)
                    if hint.offsets.start > start || self.find_timestamp(indexed)?.is_some() =>
                {
                    greatest = greatest.max(indexed);
                }
                // The index is missing, or its record is hidden.
                _ => {
                    self.scan::<()>(hint.offsets, |batch| {
                        if batch.header.max_timestamp > greatest {
                            for record in Records::of(batch)?.iter() {
                                let record = record?;
                                greatest = greatest.max(if record.offset >= start {
                                    record.timestamp
                                } else {
                                    -1
                                });
                            }
                        }
                        Ok(ControlFlow::Continue(()))
                    })?;
                }
            }
        }
        if greatest < 0 { Ok(None) } else { self.find_timestamp(greatest) }
    }

    /// A hint from each segment that has offsets from `start` on.
    fn hints(&self, start: i64, timestamp: i64) -> impl Iterator<Item = Result<Hint, LogError>> {
        std::iter::successors(Some(self.hint(start, timestamp)), move |last| {
            let next = last.as_ref().ok()?.offsets.end;
            (next < i64::MAX).then(|| self.hint(next, timestamp))
        })
    }

    /// Consults the time index of the segment that has `offset`.
    fn hint(&self, offset: i64, timestamp: i64) -> Result<Hint, LogError> {
        let before = |entry: &TimeEntry| entry.timestamp <= timestamp;
        let _files = self.read_files();
        let contents = self.contents();
        let active = &contents.summary.active;
        let (base, stored_count, latest, recent) = match contents.sealed_from(offset).first() {
            Some(sealed) => (sealed.base_offset, None, None, None),
            None => {
                let recent = active
                    .latest
                    .filter(before)
                    .or(index::last_where(&active.times.recent, before));
                (active.base_offset, Some(active.times.stored_count), active.latest, recent)
            }
        };
        let end = contents.segment_after(base.max(offset)).unwrap_or(i64::MAX);
        drop(contents);

        let file = IndexFile::<TimeEntry>::open(&self.directory, base, stored_count)?;
        let latest = latest.or(file.last()?);
        let entry = if recent.is_some() { recent } else { file.last_where(before)? };
        Ok(Hint {
            offsets: offset..end,
            greatest: latest.map(|latest| latest.timestamp),
            from: entry.map_or(offset, |entry| entry.offset.max(offset)),
        })
    }
}
