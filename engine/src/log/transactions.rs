//! The transactions of a log that have no marker yet, and those that were aborted.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::ops::{ControlFlow, Range};
use std::path::Path;

use kmirror_io::disk;
use serde::{Deserialize, Serialize};

use super::error::{Context, LogError};
use super::index::Aborted;
use super::{Log, files};
use crate::batch::{Header, Outcome};
use crate::protocol::admin::to_json;

pub(super) const EXTENSION: &str = "kmirror-open";

/// A transaction that has records in the log and no marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OpenTransaction {
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub first_offset: i64,
}

/// The aborted transactions that overlap some batches.
pub struct AbortedSet(HashMap<i64, Vec<Aborted>>);

impl AbortedSet {
    /// `entries` come in the order of their markers.
    pub fn new(entries: Vec<Aborted>) -> Self {
        let mut by_producer: HashMap<_, Vec<_>> = HashMap::new();
        entries
            .into_iter()
            .for_each(|entry| by_producer.entry(entry.producer_id).or_default().push(entry));
        Self(by_producer)
    }

    /// The transaction that a batch belongs to, as data or as its marker.
    pub(super) fn find(&self, header: &Header) -> Option<Aborted> {
        let entries = self.0.get(&header.producer_id).filter(|_| header.is_transactional())?;
        let entry =
            entries.get(entries.partition_point(|entry| entry.last_offset < header.base_offset))?;
        (entry.first_offset <= header.last_offset).then_some(*entry)
    }

    pub fn covers(&self, header: &Header) -> bool {
        self.find(header).is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<OpenTransaction>", into = "Vec<OpenTransaction>")]
pub(super) struct OpenTransactions {
    by_first_offset: BTreeMap<i64, OpenTransaction>,
    first_offsets: HashMap<i64, i64>,
}

impl OpenTransactions {
    /// The first offset of the oldest.
    pub(super) fn first_offset(&self) -> Option<i64> {
        self.by_first_offset.keys().next().copied()
    }

    /// Oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = OpenTransaction> {
        self.by_first_offset.values().copied()
    }

    /// Notes any batch, and returns the transaction that it aborts. Markers can be repeated.
    pub(super) fn add(
        &mut self,
        header: &Header,
        outcome: Option<Outcome>,
    ) -> Option<OpenTransaction> {
        let Header { producer_id, producer_epoch, .. } = *header;
        if is_data(header) {
            let first_offset = *self.first_offsets.entry(producer_id).or_insert(header.base_offset);
            self.by_first_offset.insert(
                first_offset,
                OpenTransaction { producer_id, producer_epoch, first_offset },
            );
            return None;
        }
        let outcome = outcome?;
        self.by_first_offset
            .remove(&self.first_offsets.remove(&producer_id)?)
            .filter(|_| outcome == Outcome::Abort)
    }

    /// As [`Self::add`], with the entry that the batch gets in the transaction index.
    pub(super) fn index(&mut self, header: &Header, outcome: Option<Outcome>) -> Option<Aborted> {
        let OpenTransaction { producer_id, first_offset, .. } = self.add(header, outcome)?;
        Some(Aborted {
            producer_id,
            first_offset,
            last_offset: header.last_offset,
            last_stable_offset: self.first_offset().unwrap_or(header.next_offset()),
        })
    }

    /// Stores these as the transactions that are open where a segment starts, for a later cut.
    pub(super) fn store(&self, directory: &Path, base_offset: i64) -> Result<(), LogError> {
        let path = files::segment_file(directory, base_offset, EXTENSION);
        if self.by_first_offset.is_empty() {
            return files::remove(&path);
        }
        disk::replace(&path, &to_json(self)[..]).context("write", &path)
    }

    /// The transactions that are open where a segment starts.
    pub(super) fn load(directory: &Path, base_offset: i64) -> Result<Self, LogError> {
        let path = files::segment_file(directory, base_offset, EXTENSION);
        match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            read => serde_json::from_slice(&read.context("read", &path)?)
                .map_err(|cause| LogError::damaged(&path, cause)),
        }
    }
}

impl Log {
    /// Those that are open after the batches at `offsets`, which start a segment. It waits for the disk.
    pub(super) fn open_after(&self, offsets: Range<i64>) -> Result<OpenTransactions, LogError> {
        let mut open = OpenTransactions::load(&self.directory, offsets.start)?;
        self.scan_stored(offsets, |batch| {
            let outcome =
                batch.outcome().map_err(|cause| self.damaged_batch(&batch.header, &cause));
            open.add(&batch.header, outcome?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(open)
    }
}

/// Whether a batch holds records of a transaction that Kafka would track.
pub(super) fn is_data(header: &Header) -> bool {
    header.producer_id >= 0 && header.is_transactional() && !header.is_control()
}

impl From<Vec<OpenTransaction>> for OpenTransactions {
    fn from(list: Vec<OpenTransaction>) -> Self {
        Self {
            first_offsets: list.iter().map(|open| (open.producer_id, open.first_offset)).collect(),
            by_first_offset: list.into_iter().map(|open| (open.first_offset, open)).collect(),
        }
    }
}

impl From<OpenTransactions> for Vec<OpenTransaction> {
    fn from(open: OpenTransactions) -> Self {
        open.by_first_offset.into_values().collect()
    }
}
