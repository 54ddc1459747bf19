//! A log that is this node's own: how it becomes one, takes writes, and goes back to being a mirror.

use kafka_protocol::ResponseError;

use super::completeness::Complete;
use super::contents::Appended;
use super::producers::Placed;
use super::{Log, LogError, OpenTransaction, Route, Writer};
use crate::batch::{self, Batch, Header};

/// A dying source may have had elections that we never saw, and its consumers know those epochs.
pub(super) const EPOCH_STEP: i32 = 1000;

/// Where a failover ends the copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MirroredEnd {
    /// The last mirrored offset: the end, less any last batches of unfinished transactions.
    pub offset: i64,
    pub source_epoch: Option<i32>,
    pub open_transactions: Vec<OpenTransaction>,
}

impl Log {
    /// Where a failover would end the copy now, unless the log is not a copy of anything.
    pub fn mirrored_end(&self) -> Option<MirroredEnd> {
        let contents = self.contents();
        let summary = &contents.summary;
        let offset = match &contents.tail {
            // Its replicas may have been given any of it, so nothing is taken back.
            Some(tail) => tail.foreign_from,
            None => summary.unfinished_from.filter(|&from| from > summary.start_offset),
        };
        let offset = offset.unwrap_or(summary.end_offset);
        (summary.positioned && !summary.own).then(|| MirroredEnd {
            offset,
            source_epoch: summary.source_epochs.at(offset - 1).filter(|&epoch| epoch >= 0),
            open_transactions: summary.open_transactions.iter().collect(),
        })
    }

    /// Oldest first.
    pub fn open_transactions(&self) -> Vec<OpenTransaction> {
        self.contents().summary.open_transactions.iter().collect()
    }

    /// Whether it has ever held a transaction.
    pub fn has_had_transactions(&self) -> bool {
        let summary = &self.contents().summary;
        summary.has_markers || summary.open_transactions.first_offset().is_some()
    }

    /// Whether the log has been failed over, or was created here.
    pub fn is_own(&self) -> bool {
        self.contents().summary.own
    }

    /// Whether producers may append right now. Only a [`Writer`] can rely on the answer.
    pub fn is_writable(&self) -> bool {
        self.contents().writable
    }
}

impl Writer {
    /// Makes the log a mirror's. `source_epoch` replaces what is known of the source's epochs.
    pub fn begin_mirroring(&mut self, source_epoch: Option<i32>, now_ms: i64) {
        let mut contents = self.log.contents();
        contents.writable = false;
        let summary = &mut contents.summary;
        if !summary.own && source_epoch.is_none() {
            return;
        }
        (summary.own, summary.was_complete, summary.producers) = (false, false, Default::default());
        summary.complete.get_or_insert(Complete { at_ms: now_ms, first_copy: true });
        if let Some(epoch) = source_epoch {
            summary.source_epochs = Default::default();
            summary.source_epochs.assign(epoch, summary.end_offset - 1);
        }
        contents.require_checkpoint();
    }

    /// Makes the log this node's own, in a new epoch. It does not take writes yet. A tail stays as it
    /// is, since its cluster hands out the epochs.
    pub fn end_mirroring(&mut self) {
        let mut contents = self.log.contents();
        if !contents.summary.own && contents.tail.is_none() {
            (contents.summary.own, contents.summary.positioned) = (true, true);
            contents.summary.mirrored_start = contents.summary.start_offset;
            contents.raise_epoch(EPOCH_STEP);
        }
    }

    /// Aborts the open transactions, which would hold `read_committed` consumers for ever. It waits
    /// for the disk.
    pub fn abort_transactions(&mut self, now_ms: i64) -> Result<(), LogError> {
        let mut open = self.log.open_transactions();
        // Those of the cluster's own producers are for its coordinators to end.
        open.retain(|open| self.log.foreign_from().is_none_or(|from| open.first_offset < from));
        open.iter().try_for_each(|open| {
            self.append_own(
                batch::abort_marker(now_ms, open.producer_id, open.producer_epoch),
                now_ms,
            )
        })
    }

    /// Lets producers append, unless the log holds a copy that has not been failed over.
    pub fn open_for_writes(&mut self) -> Result<(), LogError> {
        let mut contents = self.log.contents();
        if !contents.summary.positioned {
            (contents.summary.own, contents.summary.positioned, contents.has_fresh_epoch) =
                (true, true, true);
            contents.require_checkpoint();
        } else if !contents.summary.own {
            return Err(LogError::damaged(
                &self.log.directory,
                "it is a mirror's copy, but no mirror is on record for it",
            ));
        } else if !contents.has_fresh_epoch {
            // A machine crash may have lost records that were read. The new epoch tells their readers.
            contents.raise_epoch(1);
        }
        contents.writable = true;
        Ok(())
    }

    /// Hides the records below `offset`, if the log takes writes.
    pub fn delete_before(&mut self, offset: i64) {
        let mut contents = self.log.contents();
        if contents.writable {
            contents.advance_start(offset);
        }
    }

    /// Refuses producers from now on.
    pub fn close_for_writes(&mut self) {
        self.log.contents().writable = false;
    }

    /// Where a producer's batch is if it has been appended before, or why it may not be. A new one is
    /// given the next offset.
    pub fn admit(
        &self,
        header: &mut Header,
        bytes: &mut [u8],
    ) -> Result<Option<Placed>, ResponseError> {
        let duplicate = self.log.contents().summary.producers.check(header)?;
        self.place(header, bytes);
        Ok(duplicate)
    }

    fn place(&self, header: &mut Header, bytes: &mut [u8]) {
        let bounds = self.log.bounds();
        header.set_base_offset(bytes, bounds.end);
        header.set_leader_epoch(bytes, bounds.leader_epoch);
    }

    /// Appends a batch that has been admitted, and for which there is room.
    pub fn append_admitted(
        &mut self,
        header: Header,
        bytes: &[u8],
        now_ms: i64,
    ) -> Result<Placed, LogError> {
        self.log.settings.space.claim(bytes.len(), self.tip.file.path())?;
        self.publish(
            bytes,
            &[Appended { header, outcome: None, source_epoch: None, at_ms: now_ms }],
            Route::Cached,
        )?;
        Ok(Placed { base_offset: header.base_offset, max_timestamp: header.max_timestamp })
    }

    /// Appends a batch that this node has made. It may use the last of the disk, and waits for it.
    pub fn append_own(&mut self, mut bytes: Vec<u8>, now_ms: i64) -> Result<(), LogError> {
        let mut header = Header::parse(&bytes).ok().flatten().expect("our own batch is whole");
        self.place(&mut header, &mut bytes);
        let outcome = Batch { header, bytes: &bytes }.outcome().expect("our own batch is valid");
        self.prepare_segment(&header)?;
        self.publish(
            &bytes,
            &[Appended { header, outcome, source_epoch: None, at_ms: now_ms }],
            Route::Cached,
        )
    }
}
