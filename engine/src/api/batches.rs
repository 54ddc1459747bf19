//! Committed batches as they lie in a log's pages, and their records.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::{Lease, ReadError};
use crate::batch::records::{self, Record};
use crate::batch::{self, BatchError};
use crate::log::AbortedSet;

/// What one [read](crate::Reader::read) has found. It refers to the log's mapped pages, which stay as
/// they are whatever becomes of the log.
///
/// For that, it keeps the data directory locked even after the node has stopped. It also keeps a deleted
/// segment on the disk.
pub struct Batches {
    pub(super) bytes: Bytes,
    pub(super) offsets: Range<i64>,
    pub(super) aborted: AbortedSet,
    pub(super) _lease: Arc<Lease>,
}

impl Batches {
    /// The offsets that the read has covered. The next read starts at their end.
    pub fn offsets(&self) -> Range<i64> {
        self.offsets.clone()
    }

    /// The batches that a `read_committed` consumer gets records from, in order. Markers and aborted
    /// transactions are left out, so there can be none.
    pub fn iter(&self) -> impl Iterator<Item = Batch<'_>> {
        // The read has checked each of them.
        let stored = batch::batches(&self.bytes).map_while(Result::ok);
        let is_data = |header: &batch::Header| {
            header.record_count > 0 && !header.is_control() && !self.aborted.covers(header)
        };
        stored
            .filter(move |stored| is_data(&stored.header))
            .map(|stored| Batch { stored, from: self.offsets.start })
    }
}

impl fmt::Debug for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").field("offsets", &self.offsets).finish_non_exhaustive()
    }
}

/// One record batch, as its producer has compressed it.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    stored: batch::Batch<'a>,
    from: i64,
}

impl<'a> Batch<'a> {
    /// Its offsets. The first batch after a seek can start before the reader's position, and
    /// compaction leaves offsets without a record.
    pub fn offsets(&self) -> Range<i64> {
        self.stored.header.base_offset..self.stored.header.next_offset()
    }

    /// How many records it has.
    pub fn record_count(&self) -> usize {
        self.stored.header.record_count as usize
    }

    /// All of it in Kafka's message format v2, with a CRC that has been checked.
    pub fn bytes(&self) -> &'a [u8] {
        self.stored.bytes
    }

    /// Its records from the reader's position on. They are decompressed if need be, and otherwise
    /// not copied.
    pub fn records(&self) -> Result<Records<'a>, ReadError> {
        let decoded = records::Records::of(self.stored).map_err(|cause| self.malformed(cause))?;
        Ok(Records { batch: *self, decoded })
    }

    fn malformed(&self, cause: BatchError) -> ReadError {
        ReadError::Malformed { offset: self.stored.header.base_offset, cause: cause.to_string() }
    }
}

/// The records of one [`Batch`].
pub struct Records<'a> {
    batch: Batch<'a>,
    decoded: records::Records<'a>,
}

impl Records<'_> {
    /// The records in order. It ends after an error.
    pub fn iter(&self) -> impl Iterator<Item = Result<Record<'_>, ReadError>> {
        (self.decoded.iter())
            .filter(|record| !matches!(record, Ok(record) if record.offset < self.batch.from))
            .map(|record| record.map_err(|cause| self.batch.malformed(cause)))
    }
}
