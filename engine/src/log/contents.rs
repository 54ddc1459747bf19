//! What a log holds, and how each appended batch changes that. There is no I/O here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use kmirror_io::Frozen;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::LogError;
use super::cleaner::Cleaned;
use super::completeness::Complete;
use super::damage::Damage;
use super::epochs::EpochHistory;
use super::index::{Aborted, Index, OffsetEntry, TimeEntry};
use super::producers::Producers;
use super::tail::Tail;
use super::transactions::{self, OpenTransactions};
use crate::batch::{Header, Outcome};

/// Kafka's default `index.interval.bytes`.
const INDEX_INTERVAL_BYTES: usize = 4096;

/// One who waits for a log to change.
pub trait Waiter: Send + Sync + 'static {
    /// It is called under the log's lock.
    fn wake(&self);
}

impl Waiter for Notify {
    fn wake(&self) {
        self.notify_one();
    }
}

/// A log's offsets at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    /// The first offset that can be read.
    pub start: i64,
    /// The last stable offset: everything below it is committed or aborted.
    pub stable: i64,
    /// The offset that follows the last batch.
    pub end: i64,
    /// The epoch that clients are told.
    pub leader_epoch: i32,
    /// No batch is stamped with a lower epoch. A client that knows only a lower one may have read
    /// records that are gone.
    pub epoch_floor: i32,
    /// The offset from which the log's replicas lack the records, if they lack any.
    pub unreplicated: Option<i64>,
}

impl Bounds {
    /// The offsets as far as the log's replicas have the records too.
    pub fn replicated(self) -> Self {
        let end = self.unreplicated.unwrap_or(self.end);
        Self { end, stable: self.stable.min(end), unreplicated: None, ..self }
    }
}

/// A batch, as far as the log needs to know it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Appended {
    pub(super) header: Header,
    pub(super) outcome: Option<Outcome>,
    /// The epoch that the batch had before it was stamped, if it is mirrored.
    pub(super) source_epoch: Option<i32>,
    /// When it was appended.
    pub(super) at_ms: i64,
}

/// What tells a batch from another at the same offsets, whatever mirroring has rewritten.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fingerprint {
    pub last_offset: i64,
    pub size: usize,
    base_offset: i64,
    record_count: i32,
    max_timestamp: i64,
}

impl Fingerprint {
    fn of(header: &Header) -> Self {
        let Header { base_offset, last_offset, size, record_count, max_timestamp, .. } = *header;
        Self { last_offset, size, base_offset, record_count, max_timestamp }
    }

    /// Whether `found`, the first batch from this one's last offset on, shows that the log is another.
    /// Compaction can remove a batch or some of its records, but keeps its offsets.
    pub fn is_contradicted_by(&self, found: &Header) -> bool {
        let same_offsets =
            (found.base_offset, found.last_offset) == (self.base_offset, self.last_offset);
        let same_records =
            found.record_count != self.record_count || found.max_timestamp == self.max_timestamp;
        found.base_offset <= self.last_offset && !(same_offsets && same_records)
    }
}

/// The segment that is appended to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ActiveSegment {
    pub(super) base_offset: i64,
    pub(super) size: usize,
    /// When its first batch was appended.
    pub(super) started_ms: i64,
    pub(super) latest: Option<TimeEntry>,
    pub(super) offsets: Index<OffsetEntry>,
    pub(super) times: Index<TimeEntry>,
    pub(super) aborted: Index<Aborted>,
}

impl ActiveSegment {
    pub(super) fn add(&mut self, header: &Header) {
        self.note_timestamp(header);
        // After a cut the last entry is from the file, which may be damaged.
        let indexed = self.offsets.last().map_or(0, |entry| entry.position);
        if self.size.saturating_sub(indexed) > INDEX_INTERVAL_BYTES {
            self.offsets
                .recent
                .push(OffsetEntry { offset: header.last_offset, position: self.size });
            self.index_latest();
        }
        self.size += header.size;
    }

    pub(super) fn note_timestamp(&mut self, header: &Header) {
        // An emptied batch keeps a timestamp that none of its records has.
        if header.record_count > 0
            && header.max_timestamp > self.latest.map_or(-1, |latest| latest.timestamp)
        {
            self.latest =
                Some(TimeEntry { timestamp: header.max_timestamp, offset: header.last_offset });
        }
    }

    /// Makes the time index end with the segment's greatest timestamp.
    pub(super) fn index_latest(&mut self) {
        if self.latest != self.times.last() {
            self.times.recent.extend(self.latest);
        }
    }
}

/// All that would otherwise have to be learned by reading the log. A checkpoint stores it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Summary {
    /// False until the log has been told where it starts.
    pub(super) positioned: bool,
    pub(super) start_offset: i64,
    pub(super) end_offset: i64,
    pub(super) epoch_floor: i32,
    pub(super) epochs: EpochHistory,
    pub(super) source_epochs: EpochHistory,
    pub(super) open_transactions: OpenTransactions,
    /// Where the batches start that end the log and are all data of open transactions.
    pub(super) unfinished_from: Option<i64>,
    pub(super) last_batch: Option<Fingerprint>,
    /// Whether the log has ever had a transaction marker.
    pub(super) has_markers: bool,
    /// Whether this node's producers append to it, and not a mirror.
    pub(super) own: bool,
    pub(super) producers: Producers,
    pub(super) complete: Option<Complete>,
    /// Whether the copy has ever caught up with its present source.
    pub(super) was_complete: bool,
    /// The records below this offset were hidden when the log was last failed over.
    pub(super) mirrored_start: i64,
    /// Where the log ended when its source last overtook an open transaction.
    #[serde(default)]
    pub(super) forgotten_until: i64,
    /// Since when each segment has been wholly below the log start, by base offset.
    pub(super) hidden_since: BTreeMap<i64, i64>,
    pub(super) cleaned: Cleaned,
    /// By offset.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) damage: Vec<Damage>,
    /// The files still hold what a cut has removed.
    pub(super) cutting: bool,
    pub(super) active: ActiveSegment,
}

impl Summary {
    pub(super) fn leader_epoch(&self) -> i32 {
        self.epochs.latest().unwrap_or(0).max(self.epoch_floor)
    }

    /// Whether a batch that is appended now with this epoch must have had it on the source.
    pub(super) fn stamp_shows(&self, epoch: i32) -> bool {
        let untouched =
            self.epoch_floor == 0 && self.epochs.latest().or(self.source_epochs.latest()).is_none();
        epoch > self.leader_epoch() || (epoch == 0 && untouched)
    }

    pub(super) fn bounds(&self) -> Bounds {
        Bounds {
            start: self.start_offset,
            stable: self
                .open_transactions
                .first_offset()
                .unwrap_or(self.end_offset)
                .max(self.start_offset),
            end: self.end_offset,
            leader_epoch: self.leader_epoch(),
            epoch_floor: self.epoch_floor,
            unreplicated: None,
        }
    }

    /// Accounts for a batch at the end of the active segment. Appends and recovery both come here.
    pub(super) fn add(&mut self, batch: &Appended) {
        let header = &batch.header;
        if self.own {
            self.producers.add(header, batch.at_ms);
        } else if self.start_offset == self.end_offset {
            self.complete = Some(Complete { at_ms: batch.at_ms, first_copy: true });
        }
        self.positioned = true;
        self.end_offset = header.next_offset();
        self.epochs.assign(header.leader_epoch, header.base_offset);
        if let Some(epoch) = batch.source_epoch {
            self.source_epochs.assign(epoch, header.base_offset);
        }
        if self.active.size == 0 {
            self.active.started_ms = batch.at_ms;
        }
        self.active.add(header);
        self.last_batch = Some(Fingerprint::of(header));
        self.has_markers |= batch.outcome.is_some();
        self.unfinished_from = transactions::is_data(header)
            .then(|| self.unfinished_from.unwrap_or(header.base_offset));
        self.active.aborted.recent.extend(self.open_transactions.index(header, batch.outcome));
    }
}

/// A segment that no longer changes. It is mapped only while it is read.
#[derive(Clone, Copy, Debug)]
pub(super) struct SealedSegment {
    pub(super) base_offset: i64,
    pub(super) size: usize,
    pub(super) has_aborted: bool,
}

/// The published state of a log.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) summary: Summary,
    pub(super) sealed: Vec<SealedSegment>,
    pub(super) active_bytes: Frozen,
    /// Changes when bytes that were published are taken back, so that old positions are not used.
    pub(super) generation: u64,
    /// Whether producers may append. A log never opens that way.
    pub(super) writable: bool,
    /// Whether the leader epoch has begun since the log was opened.
    pub(super) has_fresh_epoch: bool,
    /// Whether its topic has been deleted.
    pub(super) removed: bool,
    /// Counts changes, so that a sync can tell which it has covered.
    pub(super) revision: u64,
    pub(super) synced_revision: u64,
    /// The batches up to this revision are durable, though no checkpoint may say so.
    pub(super) flushed_revision: u64,
    /// Nothing is appended until this revision is synced, since recovery would misread it.
    pub(super) required_revision: u64,
    /// The one in which the first copy has ended, if that was since the log was opened.
    pub(super) complete_revision: u64,
    pub(super) sync_error: Option<LogError>,
    /// Held by the cleaner or a repair, which write their segments in the same directory.
    pub(super) rewriting: Arc<tokio::sync::Mutex<()>>,
    pub(super) tail: Option<Tail>,
    waiters: Vec<Weak<dyn Waiter>>,
}

impl Contents {
    pub(super) fn bounds(&self) -> Bounds {
        let bounds = self.summary.bounds();
        // No replica can have what is below the start.
        let replicated = self.tail.as_ref().map(|tail| tail.replicated.max(bounds.start));
        Bounds { unreplicated: replicated.filter(|&offset| offset < bounds.end), ..bounds }
    }

    /// Marks a change, and wakes those who wait for one.
    pub(super) fn changed(&mut self) {
        self.revision += 1;
        self.waiters
            .drain(..)
            .filter_map(|waiter| waiter.upgrade())
            .for_each(|waiter| waiter.wake());
    }

    /// Marks a change that must be in a checkpoint before the next append.
    pub(super) fn require_checkpoint(&mut self) {
        self.changed();
        self.required_revision = self.revision;
    }

    /// Makes every cursor into the log useless, also one into an earlier log of the same name.
    pub(super) fn next_generation(&mut self) {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        self.generation = GENERATIONS.fetch_add(1, Ordering::Relaxed);
    }

    /// Starts a leader epoch that is `step` above any that clients have been told.
    pub(super) fn raise_epoch(&mut self, step: i32) {
        let summary = &mut self.summary;
        summary.epoch_floor = summary.leader_epoch().saturating_add(step);
        summary.epochs.assign(summary.epoch_floor, summary.end_offset);
        self.has_fresh_epoch = true;
        self.require_checkpoint();
    }

    /// Whether appends have to wait for a sync. After one has failed, they would outrun the disk.
    pub(super) fn must_sync(&self) -> bool {
        self.sync_error.is_some()
            || self.summary.cutting
            || (self.synced_revision < self.required_revision && self.tail.is_none())
    }

    /// Fails for good once the disk has lost a write.
    pub(super) fn check_writes(&self) -> Result<(), LogError> {
        self.sync_error
            .as_ref()
            .filter(|error| matches!(error, LogError::WriteLost { .. }))
            .cloned()
            .map_or(Ok(()), Err)
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.waiters.iter().any(|waiter| waiter.strong_count() > 0)
    }

    pub(super) fn add_waiter(&mut self, waiter: Weak<dyn Waiter>) {
        self.waiters.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&waiter));
        self.waiters.push(waiter);
    }

    pub(super) fn advance_start(&mut self, offset: i64) {
        let summary = &mut self.summary;
        let offset = offset.min(summary.end_offset);
        if offset > summary.start_offset {
            summary.start_offset = offset;
            summary.epochs.forget_before(offset);
            summary.source_epochs.forget_before(offset);
            self.changed();
        }
    }

    /// How many sealed segments are not wholly hidden, and how many of those have aborted transactions.
    pub(super) fn needed_counts(&self) -> (usize, usize) {
        let needed = self.sealed_from(self.summary.start_offset);
        (needed.len(), needed.iter().filter(|sealed| sealed.has_aborted).count())
    }

    /// The base offset of the first sealed segment that is not wholly hidden.
    pub(super) fn first_needed(&self) -> Option<i64> {
        self.sealed_from(self.summary.start_offset).first().map(|first| first.base_offset)
    }

    /// The base offset and size of every segment, hidden ones included.
    pub(super) fn segments(&self) -> impl Iterator<Item = (i64, usize)> {
        let active = &self.summary.active;
        self.sealed
            .iter()
            .map(|sealed| (sealed.base_offset, sealed.size))
            .chain([(active.base_offset, active.size)])
    }

    /// The sealed segments that can hold `offset` or anything after it.
    pub(super) fn sealed_from(&self, offset: i64) -> &[SealedSegment] {
        if offset >= self.summary.active.base_offset {
            return &[];
        }
        &self.sealed[self
            .sealed
            .partition_point(|segment| segment.base_offset <= offset)
            .saturating_sub(1)..]
    }

    /// The base offset of the first segment that starts above `offset`.
    pub(super) fn segment_after(&self, offset: i64) -> Option<i64> {
        let sealed = self.sealed_from(offset).iter().map(|segment| segment.base_offset);
        sealed.chain([self.summary.active.base_offset]).find(|&base| base > offset)
    }
}
