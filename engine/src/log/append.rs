//! Turns bytes in the mapped tail into batches of the log.
//!
//! The tail starts with 12 zero bytes, whatever has been received behind them; `recovery` relies on
//! that. The offset and length that belong there are held aside until the batch is ready.

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use kmirror_io::Tail;

use super::contents::Appended;
use super::writer::fits;
use super::{LogError, Writer};
use crate::batch::{Batch, BatchError, HEADER_SIZE, Header, PREFIX_SIZE};

/// A large record set is received and checked in pieces of this size, while they are in the cache.
const PIECE_SIZE: usize = 256 << 10;

/// Why a batch was not appended. The batches before it were.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AppendError {
    #[error("the batch that follows offset {after} cannot be copied: {cause}")]
    Batch { after: i64, cause: BatchError },
    #[error(
        "a batch covers the offsets {base_offset} to {last_offset}, but the copy already ends at {end_offset}"
    )]
    Overlap { base_offset: i64, last_offset: i64, end_offset: i64 },
    #[error(transparent)]
    Log(#[from] LogError),
}

/// A record set on its way into the tail.
pub struct Incoming {
    /// The first 12 bytes of the batch at the start of the tail.
    held: [u8; PREFIX_SIZE],
    /// How far the tail is filled.
    filled: usize,
    /// How many bytes of the set have not been asked for.
    remaining: usize,
    /// Set at a batch that needs [`Writer::make_room`] first. It will have to be fetched again.
    deferred: bool,
    segment_base: i64,
    next_offset: i64,
    stamp: i32,
    source_epoch: i32,
}

impl Incoming {
    /// The range of the tail to fill next, before calling [`Writer::commit`].
    pub fn next_piece(&mut self) -> Option<Range<usize>> {
        // A small last piece would not be worth its own receive.
        let len = if self.remaining < 2 * PIECE_SIZE { self.remaining } else { PIECE_SIZE };
        (len > 0 && !self.deferred).then(|| {
            self.remaining -= len;
            self.filled += len;
            self.filled - len..self.filled
        })
    }

    /// How many bytes of the set have not been asked for.
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// The next whole batch at `position`, checked and rewritten.
    fn prepare(
        &mut self,
        tail: &mut [u8],
        position: usize,
        accept: &mut impl FnMut(&mut Header, &mut [u8]) -> Result<(), BatchError>,
    ) -> Result<Option<Appended>, AppendError> {
        let after = self.next_offset - 1;
        let invalid = |cause| AppendError::Batch { after, cause };
        let bytes = &mut tail[position..self.filled];
        let parsed = match bytes.first_chunk::<HEADER_SIZE>() {
            Some(&(mut head)) if position == 0 => {
                head[..PREFIX_SIZE].copy_from_slice(&self.held);
                Header::parse(&head)
            }
            _ => Header::parse(bytes),
        };
        let Some(mut header) = parsed.map_err(invalid)? else { return Ok(None) };
        // The next batch's prefix has to be here already, to be held aside in its turn.
        if bytes.len() < header.size + if self.remaining > 0 { PREFIX_SIZE } else { 0 } {
            return Ok(None);
        }
        let Header { base_offset, last_offset, leader_epoch: source_epoch, .. } = header;
        if base_offset < self.next_offset {
            return Err(AppendError::Overlap {
                base_offset,
                last_offset,
                end_offset: self.next_offset,
            });
        }
        self.deferred = !fits(self.segment_base, &header)
            || (source_epoch != self.source_epoch && source_epoch <= self.stamp);
        if self.deferred {
            return Ok(None);
        }
        let bytes = &mut bytes[..header.size];
        accept(&mut header, bytes).map_err(invalid)?;
        let outcome = Batch { header, bytes }.outcome().map_err(invalid)?;
        if source_epoch < self.stamp {
            header.set_leader_epoch(bytes, self.stamp);
        }
        (self.next_offset, self.stamp, self.source_epoch) =
            (header.next_offset(), header.leader_epoch, source_epoch);
        Ok(Some(Appended { header, outcome, source_epoch: Some(source_epoch) }))
    }
}

impl Writer {
    /// Checks that a source's batch continues this log. Ask before making room for it.
    pub fn check_continues(&self, first: &Header) -> Result<(), AppendError> {
        let contents = self.log.contents();
        let summary = &contents.summary;
        let Header { base_offset, last_offset, .. } = *first;
        // A log can start in the middle of a batch, which then comes whole.
        let holds_start = last_offset >= summary.end_offset
            && summary.start_offset == summary.end_offset
            && summary.active.size == 0
            && contents.sealed.last().is_none_or(|sealed| sealed.base_offset < base_offset);
        if base_offset >= summary.end_offset || holds_start {
            return Ok(());
        }
        Err(AppendError::Overlap { base_offset, last_offset, end_offset: summary.end_offset })
    }

    /// Starts to take a record set of `len` bytes, for which there is room. The caller has read its
    /// `prefix`, and puts the rest where [`Incoming::next_piece`] says.
    pub fn begin(
        &mut self,
        first: &Header,
        prefix: [u8; PREFIX_SIZE],
        len: usize,
    ) -> (Incoming, Tail) {
        let summary = &self.log.contents().summary;
        let incoming = Incoming {
            held: prefix,
            filled: PREFIX_SIZE,
            remaining: len - PREFIX_SIZE,
            deferred: false,
            segment_base: summary.active.base_offset,
            next_offset: first.base_offset.min(summary.end_offset),
            stamp: summary.leader_epoch(),
            source_epoch: first.leader_epoch,
        };
        (incoming, self.tip.file.tail().expect("a receive is awaited before its writer is let go"))
    }

    /// Appends the whole batches that have arrived, each once `accept` has checked and rewritten it.
    /// `accept` must not read the first 12 bytes of a batch, which may be held aside.
    pub fn commit(
        &mut self,
        incoming: &mut Incoming,
        tail: &mut Tail,
        mut accept: impl FnMut(&mut Header, &mut [u8]) -> Result<(), BatchError>,
    ) -> Result<(), AppendError> {
        let (mut batches, mut len) = (Vec::new(), 0);
        let outcome = loop {
            match incoming.prepare(tail, len, &mut accept) {
                Ok(Some(batch)) => {
                    len += batch.header.size;
                    batches.push(batch);
                }
                end => break end.map(drop),
            }
        };
        if len > 0 {
            incoming.held = self.publish(tail, incoming.held, len, &batches);
            incoming.filled -= len;
        }
        outcome
    }

    /// Makes the first `len` bytes of the tail part of the log, and returns the 12 that followed.
    fn publish(
        &mut self,
        tail: &mut Tail,
        prefix: [u8; PREFIX_SIZE],
        len: usize,
        batches: &[Appended],
    ) -> [u8; PREFIX_SIZE] {
        let following = std::mem::take(
            tail[len..].first_chunk_mut().expect("room is made for one more prefix"),
        );
        // A kill can come between any two stores. It must find the end marked if it finds the start.
        compiler_fence(Ordering::SeqCst);
        tail[..PREFIX_SIZE].copy_from_slice(&prefix);
        self.tip.file.freeze(tail, len);

        let mut contents = self.log.contents();
        batches.iter().for_each(|batch| contents.summary.add(batch));
        contents.active_bytes = self.tip.file.frozen().clone();
        contents.changed();
        following
    }

    /// Appends a batch that this node has made, at the next offset. It may use the last of the disk,
    /// and waits for it.
    pub fn append_own(&mut self, mut bytes: Vec<u8>) -> Result<(), LogError> {
        let mut header = Header::parse(&bytes).ok().flatten().expect("our own batch is whole");
        let bounds = self.log.bounds();
        header.set_base_offset(&mut bytes, bounds.end);
        header.set_leader_epoch(&mut bytes, bounds.leader_epoch);
        let outcome = Batch { header, bytes: &bytes }.outcome().expect("our own batch is valid");
        self.prepare_segment(&header, bytes.len())?;
        self.reserve(bytes.len() + PREFIX_SIZE, 0)?;
        let mut tail =
            self.tip.file.tail().expect("a receive is awaited before its writer is let go");
        let (prefix, rest) = bytes.split_first_chunk().expect("our own batch is whole");
        tail[PREFIX_SIZE..bytes.len()].copy_from_slice(rest);
        self.publish(
            &mut tail,
            *prefix,
            bytes.len(),
            &[Appended { header, outcome, source_epoch: None }],
        );
        Ok(())
    }
}
