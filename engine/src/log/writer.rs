//! The right to change a log's end: reserving space, rolling segments and moving the start.

use std::fs::File;
use std::sync::Arc;

use kmirror_io::{Appender, disk};
use tokio::sync::OwnedMutexGuard;

use super::contents::{ActiveSegment, Contents, SealedSegment};
use super::error::{Context, LogError};
use super::write_behind::WriteBehind;
use super::{Log, Thoroughness, files, index};
use crate::batch::{Header, PREFIX_SIZE};

/// Space is reserved in steps of a quarter of the segment's size, within these limits. Quiet
/// partitions stay small, and busy ones seldom wait for the file system.
const RESERVE_STEP_MIN: usize = 8 << 10;
const RESERVE_STEP_MAX: usize = 64 << 20;
/// Records never take the last of the disk. Indexes, checkpoints and the node's state need it.
const HEADROOM_BYTES: u64 = 32 << 20;

/// What only the writer needs.
pub(super) struct Tip {
    pub(super) file: Appender,
    pub(super) behind: WriteBehind,
}

impl Tip {
    pub(super) fn new(file: Appender) -> Self {
        Self { behind: WriteBehind::new(file.frozen().len()), file }
    }
}

/// The one writer of a log. A method that waits for the disk says so; move the writer to the
/// background pool to call it.
pub struct Writer {
    pub(super) log: Arc<Log>,
    pub(super) tip: OwnedMutexGuard<Tip>,
}

impl Log {
    /// Waits until the log has no other writer, and so no receive is pending on its tail.
    pub async fn writer(self: &Arc<Self>) -> Writer {
        Writer { log: Arc::clone(self), tip: Arc::clone(&self.tail).lock_owned().await }
    }

    /// As [`Log::writer`], for background threads.
    pub fn blocking_writer(self: &Arc<Self>) -> Writer {
        Writer { log: Arc::clone(self), tip: Arc::clone(&self.tail).blocking_lock_owned() }
    }
}

impl Writer {
    /// Whether `len` bytes that start with the batch `first` can be appended without a wait.
    pub fn has_room(&self, first: &Header, len: usize) -> bool {
        let contents = self.log.contents();
        self.tip.file.room() >= len + PREFIX_SIZE
            && !contents.must_sync()
            && !self.must_roll(&contents, first, len)
            && !hides_source_epoch(&contents, first)
    }

    /// Makes [`Writer::has_room`] true. It waits for the disk.
    pub fn make_room(&mut self, first: &Header, len: usize) -> Result<(), LogError> {
        let mut contents = self.log.contents();
        if hides_source_epoch(&contents, first) {
            let offset = contents.summary.end_offset;
            contents.summary.source_epochs.assign(first.leader_epoch, offset);
            contents.require_checkpoint();
        }
        drop(contents);
        self.prepare_segment(first, len)?;
        self.reserve(len + PREFIX_SIZE, HEADROOM_BYTES)
    }

    /// Sees to it that the active segment can take the batches, and that a checkpoint names it.
    pub(super) fn prepare_segment(&mut self, first: &Header, len: usize) -> Result<(), LogError> {
        let contents = self.log.contents();
        contents.check_writes()?;
        let (must_roll, must_sync) = (self.must_roll(&contents, first, len), contents.must_sync());
        drop(contents);
        match (must_roll, must_sync) {
            (true, _) => self.roll(first.base_offset, |_| ()),
            (false, true) => self.log.sync(Thoroughness::Routine),
            (false, false) => Ok(()),
        }
    }

    fn must_roll(&self, contents: &Contents, first: &Header, len: usize) -> bool {
        let active = &contents.summary.active;
        (active.size > 0 && active.size + len > self.log.settings.segment_bytes)
            || !fits(active.base_offset, first)
    }

    pub(super) fn reserve(&mut self, needed: usize, headroom: u64) -> Result<(), LogError> {
        let file = &mut self.tip.file;
        if file.room() >= needed {
            return Ok(());
        }
        let path = file.path().to_owned();
        let spare =
            disk::free_bytes(&path).context("measure the disk of", &path)?.saturating_sub(headroom);
        if ((needed - file.room()) as u64) > spare {
            return Err(LogError::DiskFull(path));
        }
        // Near the end of the disk, leave the other partitions their share.
        let size = file.frozen().len();
        let step = (size / 4).clamp(RESERVE_STEP_MIN, RESERVE_STEP_MAX).min((spare / 64) as usize);
        let step = step.min(self.log.settings.segment_bytes.saturating_sub(size + needed));
        file.reserve(needed + step).context("grow", &path)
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
        self.roll(offset, |contents| {
            let summary = &mut contents.summary;
            summary.positioned = true;
            summary.end_offset = offset;
            // Their markers, and the epoch that precedes `offset`, are among what is gone.
            summary.open_transactions = Default::default();
            summary.source_epochs = Default::default();
            contents.advance_start(offset);
        })
    }

    /// Seals the active segment, or drops it if it is empty, and starts one at `base_offset`. The
    /// change `with` it is made in the same checkpoint.
    fn roll(&mut self, base_offset: i64, with: impl FnOnce(&mut Contents)) -> Result<(), LogError> {
        let log = Arc::clone(&self.log);
        self.trim()?;
        let sealed_path = self.tip.file.path().to_owned();
        let synced = File::open(&sealed_path).context("open", &sealed_path)?.sync_data();
        synced.map_err(|cause| log.lose_writes(&sealed_path, cause))?;
        log.sync(Thoroughness::Complete)?;
        self.evict_sealed();

        let path = files::segment_file(&log.directory, base_offset, files::LOG);
        let file = Appender::open(path.clone(), 0).context("create", &path)?;
        let old = {
            // A sync that is under way has a copy of the old segment's indexes.
            let _no_sync = log.durable();
            let mut contents = log.contents();
            let fresh = ActiveSegment { base_offset, ..ActiveSegment::default() };
            let old = std::mem::replace(&mut contents.summary.active, fresh);
            if old.size > 0 {
                let has_aborted = old.aborted.stored_count > 0;
                contents.sealed.push(SealedSegment { base_offset: old.base_offset, has_aborted });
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

    /// Gives back the reserved space, so that the segment ends with its last batch as Kafka's tools
    /// expect. It waits for the disk.
    pub fn trim(&mut self) -> Result<(), LogError> {
        let trimmed = self.tip.file.trim();
        trimmed.context("trim", self.tip.file.path())
    }
}

/// Whether the indexes of a segment can express the offsets of a batch.
pub(super) fn fits(segment_base: i64, header: &Header) -> bool {
    header.base_offset >= segment_base && header.last_offset - segment_base <= i64::from(i32::MAX)
}

/// Whether the batch has a new source epoch that recovery could not tell from its stamp.
fn hides_source_epoch(contents: &Contents, header: &Header) -> bool {
    let summary = &contents.summary;
    summary.source_epochs.latest() != Some(header.leader_epoch)
        && !summary.stamp_shows(header.leader_epoch)
}
