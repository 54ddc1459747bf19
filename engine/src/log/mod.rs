//! A partition's log, in Kafka's on-disk format.
//!
//! Three parties share a [`Log`]:
//! - One [`Writer`] at a time appends to the active segment, and then publishes the new [`Contents`].
//! - Readers on any thread look the contents up under a short lock, and read the pages outside it.
//! - [`sync`] runs in the background. It makes the files durable and then says so in a checkpoint.
//!
//! Sealed segments are always durable, and the checkpoint names the active segment before that
//! takes its first byte. So recovery reads only what the active segment has past the checkpoint.

mod append;
mod audience;
mod audit;
mod checkpoint;
mod cleaner;
mod completeness;
mod contents;
mod cut;
mod damage;
mod directory;
mod epochs;
mod error;
mod files;
mod index;
mod inspect;
mod mend;
mod own;
mod pending;
mod producers;
mod read;
mod recovery;
mod retention;
mod runway;
mod salvage;
mod saving;
mod search;
mod snapshot;
mod space;
mod sync;
mod tail;
mod transactions;
mod undelete;
mod write_behind;
mod writer;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub use append::{AppendError, Route};
pub use completeness::TombstoneRisk;
use contents::Contents;
pub use contents::{Bounds, Waiter};
pub use cut::Loss;
pub use directory::{DataDirectory, DirectoryError, USERS_DIRECTORY};
pub use epochs::EpochEnd;
pub use error::LogError;
pub use index::{Aborted, Entry, OffsetEntry, TimeEntry};
pub use inspect::{Inspector, Piece};
pub use mend::{MendError, Mending, Need};
pub use own::MirroredEnd;
pub use producers::Placed;
pub use read::{Cursor, Pace, Read, ReadError, ReadRequest};
pub use runway::RUNWAY_BYTES;
pub use saving::{Saver, Tally, saved_directory};
pub use search::Found;
pub use snapshot::{Extent, Snapshot};
pub use sync::{Thoroughness, sync};
pub use tail::{Adoption, Origin, Outline, Tails};
pub use transactions::{AbortedSet, OpenTransaction};
pub use writer::Writer;

/// What all logs of a node have in common.
#[derive(Debug, Default)]
pub struct LogSettings {
    /// For topics that do not set their own.
    pub segment_bytes: usize,
    pub space: space::Space,
    audience: audience::Audience,
    /// Whether the file system has no disk behind the page cache.
    is_in_memory: bool,
}

impl LogSettings {
    pub fn new(segment_bytes: usize) -> Self {
        Self { segment_bytes, ..Self::default() }
    }
}

/// One partition's records.
pub struct Log {
    directory: PathBuf,
    topic_id: crate::id::Id,
    settings: Arc<LogSettings>,
    /// Read while sealed files are used, and written while they change. It comes before `durable`,
    /// which comes before `contents`.
    files: RwLock<()>,
    flushing: Mutex<()>,
    /// A segment is rolled before it would grow past this size.
    segment_bytes: AtomicUsize,
    /// Never held across I/O, so shards may take it.
    contents: Mutex<Contents>,
    /// Held across I/O, so only background threads take it.
    durable: Mutex<sync::Durable>,
    tip: Arc<tokio::sync::Mutex<writer::Tip>>,
    /// The lowest position in the active segment that readers have asked for lately.
    wanted_from: AtomicUsize,
}

impl Log {
    fn new(
        directory: PathBuf,
        topic_id: crate::id::Id,
        settings: Arc<LogSettings>,
        contents: Contents,
        file: kmirror_io::Appender,
    ) -> Arc<Self> {
        Arc::new(Self {
            directory,
            topic_id,
            files: RwLock::new(()),
            flushing: Mutex::new(()),
            segment_bytes: AtomicUsize::new(settings.segment_bytes),
            settings,
            contents: Mutex::new(contents),
            durable: Mutex::default(),
            tip: Arc::new(tokio::sync::Mutex::new(writer::Tip::new(file))),
            wanted_from: AtomicUsize::new(usize::MAX),
        })
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("no thread panics under this lock")
    }

    fn read_files(&self) -> RwLockReadGuard<'_, ()> {
        self.files.read().expect("no thread panics under this lock")
    }

    fn change_files(&self) -> RwLockWriteGuard<'_, ()> {
        self.files.write().expect("no thread panics under this lock")
    }

    fn durable(&self) -> MutexGuard<'_, sync::Durable> {
        self.durable.lock().expect("no thread panics under this lock")
    }

    fn segment_bytes(&self) -> usize {
        self.segment_bytes.load(Ordering::Relaxed)
    }

    /// Without a size, the node's counts.
    pub fn set_segment_bytes(&self, bytes: Option<usize>) {
        self.segment_bytes.store(bytes.unwrap_or(self.settings.segment_bytes), Ordering::Relaxed);
    }

    /// Fails if `len` more bytes would take the last of the disk.
    pub fn claim_space(&self, len: usize) -> Result<(), LogError> {
        self.settings.space.claim(len, &self.directory)
    }

    /// Whether its topic has been deleted.
    pub fn is_removed(&self) -> bool {
        self.contents().removed
    }

    /// The log's offsets as of now.
    pub fn bounds(&self) -> Bounds {
        self.contents().bounds()
    }

    /// The log's offsets as of now. `waiter` is notified once, when they next change.
    pub fn watch(&self, waiter: &Arc<impl Waiter>) -> Bounds {
        let mut contents = self.contents();
        contents.add_waiter(Arc::downgrade(waiter) as _);
        contents.bounds()
    }

    /// Where `epoch` ends in this log, as OffsetForLeaderEpoch answers it.
    pub fn end_of_epoch(&self, epoch: i32) -> Option<EpochEnd> {
        let summary = &self.contents().summary;
        summary.epochs.end_of(epoch, summary.leader_epoch(), summary.end_offset)
    }

    /// Where the records end that the source wrote in `epoch` or before, if that is known.
    pub fn end_of_source_epoch(&self, epoch: i32) -> Option<i64> {
        let summary = &self.contents().summary;
        summary.source_epochs.first_after(epoch, summary.end_offset)
    }

    /// Whether the source could be asked if it has the same records up to `end`.
    pub fn can_compare_up_to(&self, end: i64) -> bool {
        let summary = &self.contents().summary;
        end <= summary.start_offset || summary.source_epochs.at(end - 1).is_some()
    }

    /// The leader epoch in which `offset` was written.
    pub fn epoch_at(&self, offset: i64) -> Option<i32> {
        self.contents().summary.epochs.at(offset)
    }

    /// Where mirroring goes on: the end offset, and the source's epoch of the batch before it. There
    /// is no such place until [`Writer::start_at`] has said where the copy starts.
    pub fn position(&self) -> Option<(i64, Option<i32>)> {
        let summary = &self.contents().summary;
        let epoch = summary.source_epochs.at(summary.end_offset - 1).filter(|&epoch| epoch >= 0);
        summary.positioned.then_some((summary.end_offset, epoch))
    }

    /// The batch that ends the log, if that is known.
    pub fn last_batch(&self) -> Option<contents::Fingerprint> {
        let summary = &self.contents().summary;
        summary.last_batch.filter(|last| last.last_offset + 1 == summary.end_offset)
    }

    /// Where in its file the next batch goes, if that may be past the page cache. It may not if a reader
    /// is likely to want it from memory.
    pub fn direct_position(&self) -> Option<usize> {
        let contents = self.contents();
        let is_unread = self.wanted_from.load(Ordering::Relaxed) == usize::MAX;
        (is_unread && contents.tail.is_none() && !self.settings.is_in_memory)
            .then_some(contents.summary.active.size)
    }

    /// Hides the records below `offset`, or all of them if the log ends before it.
    pub fn advance_start(&self, offset: i64) {
        self.contents().advance_start(offset);
    }

    /// Why the latest sync failed, if it did.
    pub fn sync_error(&self) -> Option<String> {
        self.contents().sync_error.as_ref().map(ToString::to_string)
    }

    /// Whether the disk lacks something that the log has. No failover can finish before a restart.
    pub fn has_lost_write(&self) -> bool {
        self.contents().check_writes().is_err()
    }
}

#[cfg(test)]
mod power_loss;
#[cfg(test)]
mod tests;
