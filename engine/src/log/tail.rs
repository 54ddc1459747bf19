//! A log that holds only the end of its partition. Other replicas have the rest, and are the truth.
//!
//! A tail is never synced and never recovered. It starts from an [`Outline`] of those replicas, and
//! lets go of what they have taken.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::completeness::Complete;
use super::contents::{Appended, Contents, Summary};
use super::epochs::EpochHistory;
use super::{Log, LogError, LogSettings, OpenTransaction, files, index};
use crate::batch::ProducerIdMap;
use crate::id::Id;

const DIRECTORY: &str = "tails";
const SEGMENT_BYTES: usize = 32 << 20;
/// With this much that the replicas lack, a partition is not fetched. No fetch asks for more either.
pub const PENDING_BYTES_MAX: usize = 8 << 20;
/// Past this for all tails together, only those that have nothing pending are fetched.
const ALL_PENDING_BYTES_MAX: usize = 256 << 20;
/// The active segment is given up at this age, so that quiet partitions hold nothing.
const SEGMENT_MS: i64 = 10_000;

const PRODUCER_ID_BLOCK: i64 = 1000;

/// What a log looks like from outside.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    pub start: i64,
    pub end: i64,
    pub epochs: EpochHistory,
}

impl Outline {
    /// Where `epoch` ends, if the log has records of that very epoch.
    pub fn end_of_epoch(&self, epoch: i32) -> Option<i64> {
        self.epochs.range_of(epoch, self.end).map(|range| range.end)
    }
}

/// What the replicas cannot tell about a copy. It is stored before they get a batch that depends on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Origin {
    /// Records in a later leader epoch are not the mirror's.
    pub last_epoch: Option<i32>,
    /// The copy has no producer ID from here up that its cluster could hand out.
    pub producer_id_limit: i64,
    source_epochs: EpochHistory,
    complete: Option<Complete>,
    was_complete: bool,
}

impl Origin {
    fn covers_as_much_as(&self, other: &Self) -> bool {
        let key = |origin: &Self| {
            (origin.last_epoch, origin.source_epochs.last(), origin.producer_id_limit)
        };
        key(self) == key(other)
    }
}

#[derive(Default)]
struct Shared {
    pending_bytes: AtomicUsize,
    unrecorded: Notify,
}

pub(super) struct Tail {
    shared: Arc<Shared>,
    /// Only the replicas have what lies below.
    pub(super) held_from: i64,
    /// Enough replicas have what lies below.
    pub(super) replicated: i64,
    /// The end offset and size of each append that they lack.
    pending: VecDeque<(i64, usize)>,
    pending_bytes: usize,
    /// The end offset of each sealed segment.
    pub(super) sealed_ends: VecDeque<i64>,
    recorded: Origin,
    producer_id_limit: i64,
    /// From here on, batches depend on an origin that is not stored yet.
    pub(super) unrecorded_from: Option<i64>,
    pub(super) foreign_from: Option<i64>,
}

impl Tail {
    fn origin(&self, summary: &Summary) -> Origin {
        let written = summary.epochs.latest().filter(|&epoch| epoch == summary.epoch_floor);
        Origin {
            last_epoch: written.or(self.recorded.last_epoch),
            producer_id_limit: self.producer_id_limit,
            source_epochs: summary.source_epochs.clone(),
            complete: summary.complete,
            was_complete: summary.was_complete,
        }
    }

    /// Accounts for `batches` of `len` bytes that have been appended after the offset `from`.
    pub(super) fn add(&mut self, summary: &Summary, from: i64, batches: &[Appended], len: usize) {
        let own_ids = batches
            .iter()
            .map(|batch| batch.header.producer_id)
            .filter(|&id| ProducerIdMap::is_untagged(id));
        let limits = own_ids.map(|id| (id / PRODUCER_ID_BLOCK + 1) * PRODUCER_ID_BLOCK);
        self.producer_id_limit = limits.fold(self.producer_id_limit, i64::max);
        self.pending.push_back((summary.end_offset, len));
        self.pending_bytes += len;
        self.shared.pending_bytes.fetch_add(len, Ordering::Relaxed);
        let is_recorded = self.recorded.producer_id_limit == self.producer_id_limit
            && self.recorded.last_epoch == summary.epochs.latest()
            && self.recorded.source_epochs.last() == summary.source_epochs.last();
        if !is_recorded && self.unrecorded_from.is_none() {
            self.unrecorded_from = Some(from);
            self.shared.unrecorded.notify_one();
        }
    }

    fn release(&mut self, offset: i64) {
        while let Some((_, len)) = self.pending.pop_front_if(|&mut (end, _)| end <= offset) {
            self.pending_bytes -= len;
            self.shared.pending_bytes.fetch_sub(len, Ordering::Relaxed);
        }
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.release(i64::MAX);
    }
}

/// Where a tail starts from.
pub struct Adoption {
    pub outline: Outline,
    pub high_watermark: i64,
    /// Every batch is stamped with it.
    pub leader_epoch: i32,
    pub origin: Origin,
    pub open_transactions: Vec<OpenTransaction>,
}

/// The tails of one node.
pub struct Tails {
    directory: PathBuf,
    settings: Arc<LogSettings>,
    shared: Arc<Shared>,
    opened: AtomicUsize,
}

impl Tails {
    pub fn new(data_directory: &Path) -> Self {
        let settings = LogSettings { segment_bytes: SEGMENT_BYTES, space: Default::default() };
        Self {
            directory: data_directory.join(DIRECTORY),
            settings: settings.into(),
            shared: Arc::default(),
            opened: AtomicUsize::new(0),
        }
    }

    /// Those of an earlier run must go before the first is adopted. It waits for the disk.
    pub fn remove_all(&self) -> Result<(), LogError> {
        files::remove_directory(&self.directory)
    }

    /// A log that goes on where the replicas end. It waits for the disk.
    pub fn adopt(&self, topic_id: Id, adoption: Adoption) -> Result<Arc<Log>, LogError> {
        // An earlier tail of the partition may still be in use.
        let name = self.opened.fetch_add(1, Ordering::Relaxed).to_string();
        let log = Log::open(self.directory.join(name), topic_id, Arc::clone(&self.settings))?;
        let Adoption { outline: Outline { start, end, mut epochs }, origin, .. } = adoption;
        epochs.forget_from(end);
        let mut source_epochs = origin.source_epochs.clone();
        source_epochs.forget_from(end);
        let foreign_from = epochs.start_after(origin.last_epoch).filter(|_| start < end);
        let mut contents = log.contents();
        contents.summary = Summary {
            positioned: end > 0,
            start_offset: start,
            end_offset: end,
            epoch_floor: adoption.leader_epoch,
            epochs,
            source_epochs,
            open_transactions: adoption.open_transactions.into(),
            complete: origin.complete,
            was_complete: origin.was_complete,
            ..Summary::default()
        };
        contents.tail = Some(Tail {
            shared: Arc::clone(&self.shared),
            held_from: end,
            replicated: adoption.high_watermark.min(end),
            pending: VecDeque::new(),
            pending_bytes: 0,
            sealed_ends: VecDeque::new(),
            producer_id_limit: origin.producer_id_limit,
            recorded: origin,
            unrecorded_from: None,
            foreign_from,
        });
        drop(contents);
        Ok(log)
    }

    /// Ends the wait in [`Tails::unrecorded`].
    pub fn hurry(&self) {
        self.shared.unrecorded.notify_one();
    }

    /// Waits until some tail holds batches back for its origin.
    pub async fn unrecorded(&self) {
        self.shared.unrecorded.notified().await;
    }
}

impl Contents {
    fn with_tail<T>(&mut self, work: impl FnOnce(&mut Tail, &Summary) -> T) -> Option<T> {
        self.tail.as_mut().map(|tail| work(tail, &self.summary))
    }
}

impl Log {
    pub fn is_tail(&self) -> bool {
        self.contents().tail.is_some()
    }

    pub fn outline(&self) -> Outline {
        let summary = &self.contents().summary;
        Outline {
            start: summary.start_offset,
            end: summary.end_offset,
            epochs: summary.epochs.clone(),
        }
    }

    /// The first offset that somebody else has written on the replicas, if there is one.
    pub fn foreign_from(&self) -> Option<i64> {
        self.contents().tail.as_ref()?.foreign_from
    }

    /// The offset below which only the replicas have the records.
    pub fn held_from(&self) -> i64 {
        self.contents().tail.as_ref().map_or(0, |tail| tail.held_from)
    }

    /// Whether the replicas have to catch up before more is fetched.
    pub fn is_full(&self) -> bool {
        self.contents().tail.as_ref().is_some_and(|tail| {
            let all = tail.shared.pending_bytes.load(Ordering::Relaxed);
            tail.pending_bytes >= if all < ALL_PENDING_BYTES_MAX { PENDING_BYTES_MAX } else { 1 }
        })
    }

    /// Notes that enough replicas have what lies below `offset`.
    pub fn note_replicated(&self, offset: i64) {
        let mut contents = self.contents();
        if let Some(tail) = contents.tail.as_mut().filter(|tail| offset > tail.replicated) {
            tail.replicated = offset;
            tail.release(offset);
            contents.changed();
        }
    }

    /// The origin, if it has to be stored. The time of completeness counts in steps of `step_ms`.
    pub fn unrecorded_origin(&self, step_ms: i64) -> Option<Origin> {
        let stale = self.contents().with_tail(|tail, summary| {
            let origin = tail.origin(summary);
            let rough = |origin: &Origin| {
                let complete =
                    origin.complete.map(|known| (known.first_copy, known.at_ms / step_ms));
                (origin.was_complete, complete)
            };
            let is_stale = tail.unrecorded_from.is_some()
                || !origin.covers_as_much_as(&tail.recorded)
                || rough(&origin) != rough(&tail.recorded);
            is_stale.then_some(origin)
        });
        stale.flatten()
    }

    /// Notes that `origin` is stored, which frees the batches that depend on it.
    pub fn note_recorded(&self, origin: Origin) {
        let mut contents = self.contents();
        contents.with_tail(|tail, summary| {
            if tail.origin(summary).covers_as_much_as(&origin) {
                tail.unrecorded_from = None;
            } else {
                tail.shared.unrecorded.notify_one();
            }
            tail.recorded = origin;
        });
        contents.changed();
    }

    /// Whether [`Log::trim`] has anything to do.
    pub fn can_trim(&self, now_ms: i64) -> bool {
        let spent = self.contents().with_tail(|tail, summary| {
            tail.sealed_ends.front().is_some_and(|&end| end <= tail.replicated)
                || is_spent(tail, summary, now_ms)
        });
        spent == Some(true)
    }

    /// Deletes the segments that the replicas have taken. It waits for the disk.
    pub fn trim(self: &Arc<Self>, now_ms: i64) -> Result<(), LogError> {
        if self.contents().with_tail(|tail, summary| is_spent(tail, summary, now_ms)) == Some(true)
        {
            self.blocking_writer().roll_now()?;
        }
        loop {
            let (no_reads, mut contents) = (self.change_files(), self.contents());
            let taken = contents.with_tail(|tail, _| {
                let replicated = tail.replicated;
                tail.sealed_ends
                    .pop_front_if(|&mut end| end <= replicated)
                    .map(|end| tail.held_from = end)
            });
            let Some(Some(())) = taken else { return Ok(()) };
            let base_offset = contents.sealed.remove(0).base_offset;
            drop((no_reads, contents));
            index::remove_segment(&self.directory, base_offset)?;
        }
    }

    /// Deletes the files of a tail that nobody else holds. It waits for the disk.
    pub fn discard(self) -> Result<(), LogError> {
        files::remove_directory(&self.directory)
    }
}

fn is_spent(tail: &Tail, summary: &Summary, now_ms: i64) -> bool {
    let active = &summary.active;
    active.size > 0
        && tail.replicated >= summary.end_offset
        && now_ms - active.started_ms > SEGMENT_MS
}
