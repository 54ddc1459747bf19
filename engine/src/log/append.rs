//! Appends batches to the active segment.
//!
//! A batch is checked and rewritten in memory first, so whatever reaches the file is final. Recovery
//! relies on that: it accepts any batch with a valid CRC.

use bytes::Bytes;

use super::contents::Appended;
use super::error::Context;
use super::writer::fits;
use super::{LogError, Writer};
use crate::batch::{Batch, BatchError, Header};

/// Why a batch was not appended. The batches before it were.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AppendError {
    #[error("the batch that follows offset {after} cannot be copied: {cause}")]
    Batch { after: i64, cause: BatchError },
    #[error(
        "a batch covers the offsets {base_offset} to {last_offset}, but the copy already ends at {end_offset}"
    )]
    Overlap { base_offset: i64, last_offset: i64, end_offset: i64 },
    #[error(
        "the copy has been behind for longer than the topic's delete.retention.ms, and the source has compacted what \
         follows offset {after}; a tombstone or marker may be gone, so deleted keys could live on in the copy"
    )]
    Gap { after: i64 },
    #[error(transparent)]
    Log(#[from] LogError),
}

impl AppendError {
    fn overlap(header: &Header, end_offset: i64) -> Self {
        Self::Overlap {
            base_offset: header.base_offset,
            last_offset: header.last_offset,
            end_offset,
        }
    }
}

/// How bytes get to the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Through the page cache, where readers find them.
    Cached,
    /// Past the page cache, which takes a fraction of the CPU.
    Direct,
}

/// Batches that are ready to be appended, and what is wrong with the one after them.
pub struct Prepared {
    batches: Vec<Appended>,
    len: usize,
    fault: Option<AppendError>,
}

impl Prepared {
    /// Their size, if there are some and nothing is wrong.
    pub fn flawless_len(&self) -> Option<usize> {
        (self.len > 0 && self.fault.is_none()).then_some(self.len)
    }
}

/// The end of the log, as it will be after the batches that have been prepared.
struct End {
    segment_base: i64,
    segment_room: usize,
    offset: i64,
    stamp: i32,
    /// Whether the stamp replaces higher epochs too.
    stamps_all: bool,
    source_epoch: i32,
    refuses_gaps: bool,
    now_ms: i64,
}

impl End {
    /// Checks and rewrites the batch at the start of `bytes`. There is none if it is cut off, or if
    /// it needs [`Writer::make_room`] first.
    fn prepare(
        &mut self,
        bytes: &mut [u8],
        accept: &mut impl FnMut(&mut Header, &mut [u8]) -> Result<(), BatchError>,
    ) -> Result<Option<Appended>, AppendError> {
        let after = self.offset - 1;
        let invalid = |cause| AppendError::Batch { after, cause };
        let Some(Batch { mut header, .. }) = Batch::parse(bytes).map_err(invalid)? else {
            return Ok(None);
        };
        let source_epoch = header.leader_epoch;
        let hides_epoch =
            !self.stamps_all && source_epoch != self.source_epoch && source_epoch <= self.stamp;
        if header.base_offset < self.offset {
            return Err(AppendError::overlap(&header, self.offset));
        } else if hides_epoch
            || header.size > self.segment_room
            || !fits(self.segment_base, &header)
        {
            return Ok(None);
        }
        let bytes = &mut bytes[..header.size];
        accept(&mut header, bytes).map_err(invalid)?;
        let outcome = Batch { header, bytes }.outcome().map_err(invalid)?;
        if self.refuses_gaps && header.next_offset() - self.offset != i64::from(header.record_count)
        {
            return Err(AppendError::Gap { after });
        }
        if source_epoch < self.stamp || self.stamps_all {
            header.set_leader_epoch(bytes, self.stamp);
        }
        self.segment_room -= header.size;
        (self.offset, self.stamp, self.source_epoch) =
            (header.next_offset(), header.leader_epoch, source_epoch);
        Ok(Some(Appended { header, outcome, source_epoch: Some(source_epoch), at_ms: self.now_ms }))
    }
}

impl Writer {
    /// Checks that a source's batch continues this log. Ask before making room for it.
    pub fn check_continues(&self, first: &Header) -> Result<(), AppendError> {
        let contents = self.log.contents();
        let summary = &contents.summary;
        // A log can start in the middle of a batch, which then comes whole.
        let holds_start = first.last_offset >= summary.end_offset
            && summary.start_offset == summary.end_offset
            && summary.active.size == 0
            && contents.sealed.last().is_none_or(|sealed| sealed.base_offset < first.base_offset);
        if first.base_offset >= summary.end_offset || holds_start {
            return Ok(());
        }
        Err(AppendError::overlap(first, summary.end_offset))
    }

    /// Has `accept` check and rewrite a source's batches in place, as far as they can be appended.
    /// `bytes` start with all of `first`, for which there is room.
    pub fn prepare(
        &self,
        first: &Header,
        bytes: &mut [u8],
        refuses_gaps: bool,
        now_ms: i64,
        mut accept: impl FnMut(&mut Header, &mut [u8]) -> Result<(), BatchError>,
    ) -> Prepared {
        let mut end = {
            let contents = self.log.contents();
            let summary = &contents.summary;
            End {
                stamps_all: contents.tail.is_some(),
                segment_base: summary.active.base_offset,
                segment_room: self
                    .log
                    .segment_bytes()
                    .saturating_sub(summary.active.size)
                    .max(first.size),
                offset: first.base_offset.min(summary.end_offset),
                stamp: summary.leader_epoch(),
                source_epoch: first.leader_epoch,
                refuses_gaps,
                now_ms,
            }
        };
        let (mut batches, mut len) = (Vec::new(), 0);
        loop {
            match end.prepare(&mut bytes[len..], &mut accept) {
                Ok(Some(batch)) => {
                    len += batch.header.size;
                    batches.push(batch);
                }
                stop => return Prepared { batches, len, fault: stop.err() },
            }
        }
    }

    /// Appends what was prepared in `bytes`, and returns its size. A direct write waits for the disk.
    pub fn append(
        &mut self,
        prepared: Prepared,
        bytes: &[u8],
        route: Route,
    ) -> Result<usize, AppendError> {
        if prepared.len > 0 {
            if !self.log.is_tail() {
                self.log.settings.space.claim(prepared.len, self.tip.file.path())?;
            }
            self.publish(&bytes[..prepared.len], &prepared.batches, route)?;
        }
        prepared.fault.map_or(Ok(prepared.len), Err)
    }

    /// As [`Writer::append`], without a copy, for a tail and [`Prepared::flawless_len`] bytes.
    pub fn append_to_tail(&mut self, prepared: Prepared, bytes: Bytes) {
        assert_eq!(prepared.flawless_len(), Some(bytes.len()));
        self.log.append_to_tail(bytes, &prepared.batches);
    }

    pub(super) fn publish(
        &mut self,
        bytes: &[u8],
        batches: &[Appended],
        route: Route,
    ) -> Result<(), LogError> {
        if self.log.is_tail() {
            self.log.append_to_tail(Bytes::copy_from_slice(bytes), batches);
            return Ok(());
        }
        if let (Route::Cached, Some(first)) = (route, batches.first()) {
            self.lay_runway(bytes.len(), first.at_ms);
        }
        let file = &mut self.tip.file;
        let written =
            if route == Route::Direct { file.append_direct(bytes) } else { file.append(bytes) };
        written.context("write", file.path())?;
        let contents = &mut *self.log.contents();
        batches.iter().for_each(|batch| contents.summary.add(batch));
        contents.active_bytes = file.frozen().clone();
        if let Some(first) = batches.first().filter(|_| contents.has_waiters()) {
            self.log.settings.audience.note(first.at_ms);
        }
        contents.changed();
        Ok(())
    }
}
