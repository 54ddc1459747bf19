//! Moves a clone's log start back over the segments that are hidden. All of this waits for the disk.
//!
//! Where the source's retention has overtaken the copy, the transactions that were open are forgotten.
//! Their records would come back as committed ones, so they get abort markers in the gap.

use std::ops::{ControlFlow, Range};

use super::contents::{ActiveSegment, SealedSegment};
use super::files::{self, Unsynced};
use super::index::{IndexFile, OffsetEntry};
use super::transactions::OpenTransactions;
use super::{Log, LogError, OpenTransaction, Writer};
use crate::batch::{self, Header, Outcome};

impl Writer {
    /// Returns the offsets that can be read again. No node may have the log, and its caller syncs the
    /// file system before one does.
    pub fn undelete(&mut self, now_ms: i64) -> Result<Range<i64>, LogError> {
        let log = &self.log;
        let start = log.bounds().start;
        let mut bases: Vec<_> = log.contents().segments().collect();
        bases.retain(|&(base, size)| base < start && size > 0);
        let mut from = start;
        for (base, _) in bases.into_iter().rev() {
            let next = log.contents().segment_after(base).filter(|&next| next <= start);
            match next.map_or(Ok(true), |next| log.end_transactions(base..next, now_ms)) {
                Ok(true) => from = base,
                Ok(false) | Err(LogError::Corrupt { .. }) => break,
                Err(error) => return Err(error),
            }
        }
        let mut contents = log.contents();
        (contents.summary.start_offset, contents.summary.mirrored_start) = (from, from);
        contents.require_checkpoint();
        Ok(from..start)
    }
}

impl Log {
    /// Aborts the transactions that are forgotten after the segment that has `offsets`. Returns false if
    /// there is no room for their markers.
    fn end_transactions(&self, offsets: Range<i64>, now_ms: i64) -> Result<bool, LogError> {
        let Range { start: base, end: next } = offsets;
        let indexed = IndexFile::<OffsetEntry>::open(&self.directory, base, None)?.last()?;
        let mut last = None;
        self.scan_stored(indexed.map_or(base, |entry| entry.offset)..next, |batch| {
            last = Some(batch.header);
            Ok(ControlFlow::Continue(()))
        })?;
        // Even without a gap: a batch that holds the source's log start comes whole.
        let is_doubtful = next <= self.contents().summary.forgotten_until;
        let Some(last) = last.filter(|it| is_doubtful || it.next_offset() < next) else {
            return Ok(true);
        };
        let gap = last.next_offset()..next;

        let mut open = self.open_after(offsets)?;
        let known = OpenTransactions::load(&self.directory, next)?;
        let goes_on = |open: &OpenTransaction| {
            known.iter().any(|it| it.producer_id == open.producer_id && it.first_offset < gap.start)
        };
        let forgotten: Vec<_> = open.iter().filter(|open| !goes_on(open)).collect();
        if forgotten.is_empty() || forgotten.len() as i64 > gap.end - gap.start {
            return Ok(forgotten.is_empty());
        }
        let (directory, base) = (&self.directory, gap.start);
        open.store(directory, base)?;
        let mut segment = ActiveSegment { base_offset: base, ..ActiveSegment::default() };
        let mut markers = Vec::new();
        for (offset, it) in gap.zip(forgotten) {
            let mut bytes = batch::abort_marker(now_ms, it.producer_id, it.producer_epoch);
            let mut header = Header::parse(&bytes).ok().flatten().expect("our own batch is whole");
            header.set_base_offset(&mut bytes, offset);
            header.set_leader_epoch(&mut bytes, last.leader_epoch);
            segment.add(&header);
            segment.aborted.recent.extend(open.index(&header, Some(Outcome::Abort)));
            markers.extend(bytes);
        }
        let mut unsynced = Unsynced::default();
        segment.store_indexes(directory, &mut unsynced)?;
        unsynced.write(&files::segment_file(directory, base, files::LOG), 0, &markers)?;
        let sealed = &mut self.contents().sealed;
        sealed.push(SealedSegment { base_offset: base, size: segment.size, has_aborted: true });
        sealed.sort_by_key(|sealed| sealed.base_offset);
        Ok(true)
    }
}
