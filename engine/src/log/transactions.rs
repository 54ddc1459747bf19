//! The transactions of a log that have no marker yet.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::batch::Header;

/// A transaction that has records in the log and no marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OpenTransaction {
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub first_offset: i64,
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

    /// Notes a batch of transactional data.
    pub(super) fn extend(&mut self, header: &Header) {
        let Header { producer_id, producer_epoch, .. } = *header;
        let first_offset = *self.first_offsets.entry(producer_id).or_insert(header.base_offset);
        self.by_first_offset
            .insert(first_offset, OpenTransaction { producer_id, producer_epoch, first_offset });
    }

    /// Notes a marker, and returns the transaction that it ends. Markers can be repeated.
    pub(super) fn close(&mut self, producer_id: i64) -> Option<OpenTransaction> {
        self.by_first_offset.remove(&self.first_offsets.remove(&producer_id)?)
    }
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
