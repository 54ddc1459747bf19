//! The right to change a log's end: rolling segments and moving the start.

use std::sync::Arc;

use kmirror_io::Appender;
use tokio::sync::OwnedMutexGuard;

use super::contents::{ActiveSegment, Contents, SealedSegment};
use super::error::{Context, LogError};
use super::runway::Runway;
use super::transactions::OpenTransactions;
use super::write_behind::WriteBehind;
use super::{Log, Thoroughness, files, index};
use crate::batch::Header;

/// What only the writer needs.
pub(super) struct Tip {
    pub(super) file: Appender,
    pub(super) behind: WriteBehind,
    pub(super) runway: Runway,
}

impl Tip {
    pub(super) fn new(file: Appender) -> Self {
        Self { behind: WriteBehind::new(file.frozen().len()), runway: Runway::default(), file }
    }
}

/// The one writer of a log. A method that waits for the disk says so; move the writer to the
/// background pool to call it.
pub struct Writer {
    pub(super) log: Arc<Log>,
    pub(super) tip: OwnedMutexGuard<Tip>,
}

impl Log {
    /// Waits until the log has no other writer.
    pub async fn writer(self: &Arc<Self>) -> Writer {
        Writer { log: Arc::clone(self), tip: Arc::clone(&self.tip).lock_owned().await }
    }

    /// As [`Log::writer`], for background threads.
    pub fn blocking_writer(self: &Arc<Self>) -> Writer {
        Writer { log: Arc::clone(self), tip: Arc::clone(&self.tip).blocking_lock_owned() }
    }
}

impl Writer {
    /// Whether the batch `first` can be appended without a wait.
    pub fn has_room(&self, first: &Header) -> bool {
        let contents = self.log.contents();
        !contents.must_sync()
            && !self.must_roll(&contents, first)
            && !hides_source_epoch(&contents, first)
    }

    /// Makes [`Writer::has_room`] true. It waits for the disk.
    pub fn make_room(&mut self, first: &Header) -> Result<(), LogError> {
        let mut contents = self.log.contents();
        if hides_source_epoch(&contents, first) {
            let offset = contents.summary.end_offset;
            contents.summary.source_epochs.assign(first.leader_epoch, offset);
            contents.require_checkpoint();
        }
        drop(contents);
        self.prepare_segment(first)
    }

    /// Sees to it that the active segment can take the batch, and that a checkpoint names it.
    pub(super) fn prepare_segment(&mut self, first: &Header) -> Result<(), LogError> {
        self.finish_cut()?;
        let contents = self.log.contents();
        contents.check_writes()?;
        let (must_roll, must_sync) = (self.must_roll(&contents, first), contents.must_sync());
        drop(contents);
        match (must_roll, must_sync) {
            (true, _) => self.roll_at(first.base_offset),
            (false, true) => self.log.sync(Thoroughness::Routine),
            (false, false) => Ok(()),
        }
    }

    /// Seals the active segment, and starts the next where the log ends. It waits for the disk.
    pub(super) fn roll_now(&mut self) -> Result<(), LogError> {
        self.finish_cut()?;
        self.roll_at(self.log.bounds().end)
    }

    fn roll_at(&mut self, base_offset: i64) -> Result<(), LogError> {
        let open = self.log.contents().summary.open_transactions.clone();
        self.roll(base_offset, &open, |_| ())
    }

    fn must_roll(&self, contents: &Contents, first: &Header) -> bool {
        let active = &contents.summary.active;
        (active.size > 0 && active.size + first.size > self.log.segment_bytes())
            || !fits(active.base_offset, first)
    }

    /// Says where the copy starts or, if the source has deleted what would come next, where it goes
    /// on. Whatever the log has is hidden. It waits for the disk, unless the log ends at `offset`.
    pub fn start_at(&mut self, offset: i64) -> Result<(), LogError> {
        let mut contents = self.log.contents();
        if offset <= contents.summary.end_offset {
            contents.summary.positioned = true;
            contents.changed();
            return Ok(());
        }
        drop(contents);
        self.finish_cut()?;
        self.roll(offset, &OpenTransactions::default(), |contents| {
            let summary = &mut contents.summary;
            summary.positioned = true;
            if summary.open_transactions.first_offset().is_some() {
                summary.forgotten_until = summary.end_offset;
            }
            summary.end_offset = offset;
            // Their markers, and the epoch that precedes `offset`, are among what is gone.
            (summary.open_transactions, summary.unfinished_from) = Default::default();
            summary.source_epochs = Default::default();
            contents.advance_start(offset);
        })
    }

    /// Ends all use of the log's files, so that they can be removed. It waits for the disk.
    pub fn retire(mut self) {
        // The path may soon be another topic's.
        *self.tip = Tip::new(Appender::default());
        let log = &self.log;
        let (_no_reads, _no_sync, mut contents) =
            (log.change_files(), log.durable(), log.contents());
        (contents.removed, contents.writable) = (true, false);
        contents.advance_start(i64::MAX);
        contents.changed();
    }

    /// Seals the active segment, or drops it if it is empty, and starts one at `base_offset`. The
    /// change `with` it is made in the same checkpoint.
    fn roll(
        &mut self,
        base_offset: i64,
        open: &OpenTransactions,
        with: impl FnOnce(&mut Contents),
    ) -> Result<(), LogError> {
        let log = Arc::clone(&self.log);
        let fresh = ActiveSegment { base_offset, ..ActiveSegment::default() };
        if log.is_tail() {
            let mut contents = log.contents();
            contents.summary.active = fresh;
            with(&mut contents);
            return Ok(());
        }
        self.clear_runway()?;
        log.sync(Thoroughness::Complete)?;
        self.evict_sealed();

        let path = files::segment_file(&log.directory, base_offset, files::LOG);
        let file = Appender::open(path.clone(), 0).context("create", &path)?;
        open.store(&log.directory, base_offset)?;
        let old = {
            // A sync that is under way has a copy of the old segment's indexes.
            let _no_sync = log.durable();
            let mut contents = log.contents();
            let old = std::mem::replace(&mut contents.summary.active, fresh);
            if old.size > 0 {
                let has_aborted = old.aborted.stored_count > 0;
                contents.sealed.push(SealedSegment {
                    base_offset: old.base_offset,
                    size: old.size,
                    has_aborted,
                });
            }
            contents.active_bytes = file.frozen().clone();
            with(&mut contents);
            contents.require_checkpoint();
            old
        };
        *self.tip = Tip::new(file);
        log.sync(Thoroughness::Routine)?;
        if old.size == 0 && old.base_offset != base_offset {
            index::remove_segment(&log.directory, old.base_offset)?;
        }
        Ok(())
    }
}

/// Whether the indexes of a segment can express the offsets of a batch.
pub(super) fn fits(segment_base: i64, header: &Header) -> bool {
    header.base_offset >= segment_base && header.last_offset - segment_base <= i64::from(i32::MAX)
}

/// Whether the batch has a new source epoch that recovery could not tell from its stamp.
fn hides_source_epoch(contents: &Contents, header: &Header) -> bool {
    let summary = &contents.summary;
    !summary.own
        && contents.tail.is_none()
        && summary.source_epochs.latest() != Some(header.leader_epoch)
        && !summary.stamp_shows(header.leader_epoch)
}
