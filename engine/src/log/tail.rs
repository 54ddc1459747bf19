//! A log that holds only the end of its partition. Other replicas have the rest, and are the truth.
//!
//! A tail has no files. It starts from an [`Outline`] of those replicas, and lets go of what they
//! have taken.

use std::sync::Arc;

use bytes::Bytes;
use kmirror_io::Appender;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::completeness::Complete;
use super::contents::{Appended, Contents, Summary};
use super::epochs::EpochHistory;
use super::pending::{Pending, Total};
use super::{Log, LogSettings, OpenTransaction, ReadRequest};
use crate::batch::ProducerIdMap;
use crate::id::Id;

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

pub(super) struct Tail {
    unrecorded: Arc<Notify>,
    pending: Pending,
    /// Enough replicas have what lies below.
    pub(super) replicated: i64,
    recorded: Origin,
    producer_id_limit: i64,
    /// From here on, batches depend on an origin that is not stored yet.
    unrecorded_from: Option<i64>,
    pub(super) foreign_from: Option<i64>,
}

impl Tail {
    /// Has the origin stored now.
    pub(super) fn hurry(&self) {
        self.unrecorded.notify_one();
    }

    pub(super) fn is_recorded_complete(&self) -> bool {
        self.recorded.was_complete
    }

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

    /// Keeps `batches`, which have been added to `summary` after the offset `from`.
    fn add(&mut self, summary: &Summary, from: i64, batches: &[Appended], bytes: Bytes) {
        let own_ids = batches
            .iter()
            .map(|batch| batch.header.producer_id)
            .filter(|&id| ProducerIdMap::is_untagged(id));
        let limits = own_ids.map(|id| (id / PRODUCER_ID_BLOCK + 1) * PRODUCER_ID_BLOCK);
        self.producer_id_limit = limits.fold(self.producer_id_limit, i64::max);
        self.pending.push(summary.end_offset, bytes);
        let is_recorded = self.recorded.producer_id_limit == self.producer_id_limit
            && self.recorded.last_epoch == summary.epochs.latest()
            && self.recorded.source_epochs.last() == summary.source_epochs.last();
        if !is_recorded && self.unrecorded_from.is_none() {
            self.unrecorded_from = Some(from);
            self.unrecorded.notify_one();
        }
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
#[derive(Default)]
pub struct Tails {
    total: Total,
    unrecorded: Arc<Notify>,
}

impl Tails {
    /// A log that goes on where the replicas end.
    pub fn adopt(&self, topic_id: Id, adoption: Adoption) -> Arc<Log> {
        let Adoption { outline: Outline { start, end, mut epochs }, origin, .. } = adoption;
        epochs.forget_from(end);
        let mut source_epochs = origin.source_epochs.clone();
        source_epochs.forget_from(end);
        let foreign_from = epochs.start_after(origin.last_epoch).filter(|_| start < end);
        let mut contents = Contents::default();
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
            unrecorded: Arc::clone(&self.unrecorded),
            pending: Pending::new(self.total.clone(), end),
            replicated: adoption.high_watermark.min(end),
            producer_id_limit: origin.producer_id_limit,
            recorded: origin,
            unrecorded_from: None,
            foreign_from,
        });
        let settings = LogSettings::new(1 << 30).into();
        Log::new(Default::default(), topic_id, settings, contents, Appender::default())
    }

    /// Ends the wait in [`Tails::unrecorded`].
    pub fn hurry(&self) {
        self.unrecorded.notify_one();
    }

    /// Waits until some tail holds batches back for its origin.
    pub async fn unrecorded(&self) {
        self.unrecorded.notified().await;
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
        self.contents().tail.as_ref().map_or(0, |tail| tail.pending.held_from)
    }

    /// Whether the replicas have to catch up before more is fetched.
    pub fn is_full(&self) -> bool {
        self.contents().tail.as_ref().is_some_and(|tail| tail.pending.is_full())
    }

    /// The most that a fetch should ask for.
    pub fn fetch_bytes_max(&self) -> usize {
        self.contents().tail.as_ref().map_or(usize::MAX, |tail| tail.pending.fetch_bytes_max())
    }

    /// How much of an answer a tail takes next, which can be nothing.
    pub fn tail_piece_bytes(&self) -> Option<usize> {
        self.contents().tail.as_ref().map(|tail| tail.pending.piece_bytes())
    }

    /// Batches of a tail from `request.offset` on. There are none if it has let go of that offset.
    pub fn read_tail(&self, request: ReadRequest) -> Option<Bytes> {
        let contents = self.contents();
        let (tail, start) = (contents.tail.as_ref()?, contents.summary.start_offset);
        (request.offset >= tail.pending.held_from.max(start)).then_some(())?;
        let mut parts = tail.pending.read(request, tail.unrecorded_from.unwrap_or(i64::MAX));
        drop(contents);
        Some(if parts.len() == 1 { parts.remove(0) } else { parts.concat().into() })
    }

    pub(super) fn append_to_tail(&self, piece: Bytes, batches: &[Appended]) {
        let contents = &mut *self.contents();
        let from = contents.summary.end_offset;
        batches.iter().for_each(|batch| contents.summary.add(batch));
        let active = &mut contents.summary.active;
        (active.offsets, active.times, active.aborted) = Default::default();
        contents.with_tail(|tail, summary| tail.add(summary, from, batches, piece));
        contents.changed();
    }

    /// Notes that enough replicas have what lies below `offset`.
    pub fn note_replicated(&self, offset: i64) {
        let mut contents = self.contents();
        if let Some(tail) = contents.tail.as_mut().filter(|tail| offset > tail.replicated) {
            tail.replicated = offset;
            tail.pending.release(offset);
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
                tail.unrecorded.notify_one();
            }
            tail.recorded = origin;
        });
        contents.changed();
    }
}
