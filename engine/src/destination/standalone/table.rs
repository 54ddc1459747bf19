//! A log of keys and values in which the latest value of a key counts.

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;

use crate::batch::records::Records;
use crate::batch::{self, BatchError};
use crate::id::{Id, TopicPartition};
use crate::log::{DataDirectory, Log, LogError};

/// Every method waits for the disk.
#[derive(Clone)]
pub(super) struct Table {
    pub(super) log: Arc<Log>,
}

impl Table {
    pub(super) fn open(directory: &DataDirectory, name: &str, id: Id) -> Result<Self, LogError> {
        Ok(Self {
            log: directory.open_log(&TopicPartition { topic: name.into(), partition: 0 }, id)?,
        })
    }

    /// Shows `visit` every key and value, oldest first.
    pub(super) fn replay(
        &self,
        mut visit: impl FnMut(&[u8], Option<&[u8]>) -> serde_json::Result<()>,
    ) -> Result<(), LogError> {
        let scanned = self.log.scan::<()>(0..i64::MAX, |batch| {
            batch.header.verify(batch.bytes)?;
            for record in Records::of(batch)?.iter() {
                let record = record?;
                visit(record.key.unwrap_or_default(), record.value)
                    .map_err(|_| BatchError::Invalid("JSON"))?;
            }
            Ok(ControlFlow::Continue(()))
        });
        scanned.map(drop)
    }

    /// Stores `entries` in one batch, so that a crash keeps all of them or none.
    pub(super) fn store(&self, entries: Vec<(Bytes, Option<Bytes>)>) -> Result<(), LogError> {
        if entries.is_empty() {
            return Ok(());
        }
        let now_ms = crate::clock::now_ms();
        self.log.blocking_writer().append_own(batch::build(now_ms, entries), now_ms)?;
        self.log.flush(self.log.revision())
    }
}
