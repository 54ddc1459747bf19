//! A log of keys and values in which the latest value of a key counts.

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;

use crate::batch::records::{Record, Records};
use crate::batch::{self, BatchError, NewRecord};
use crate::clock;
use crate::config::TopicConfig;
use crate::id::{Id, TopicPartition};
use crate::log::{DataDirectory, Log, LogError, Writer};

/// A table is read whole at start-up, and only its sealed segments are compacted.
const SEGMENT_BYTES: usize = 16 << 20;

/// Every method waits for the disk.
#[derive(Clone)]
pub(super) struct Table {
    pub(super) log: Arc<Log>,
}

impl Table {
    pub(super) fn config() -> TopicConfig {
        TopicConfig::new(
            [("cleanup.policy", "compact"), ("segment.bytes", &SEGMENT_BYTES.to_string())]
                .into_iter()
                .collect(),
        )
    }

    pub(super) fn open(directory: &DataDirectory, name: &str, id: Id) -> Result<Self, LogError> {
        let log = directory.open_log(&TopicPartition { topic: name.into(), partition: 0 }, id)?;
        log.set_segment_bytes(Some(SEGMENT_BYTES));
        Ok(Self { log })
    }

    /// Shows `visit` every record, oldest first. It returns `None` for one that it cannot read.
    pub(super) fn replay_records(
        &self,
        mut visit: impl FnMut(Record<'_>) -> Option<()>,
    ) -> Result<(), LogError> {
        let scanned = self.log.scan::<()>(0..i64::MAX, |batch| {
            batch.header.verify(batch.bytes)?;
            Records::of(batch)?
                .iter()
                .try_for_each(|record| visit(record?).ok_or(BatchError::Invalid("key or value")))?;
            Ok(ControlFlow::Continue(()))
        });
        scanned.map(drop)
    }

    /// Shows `visit` every key and value of a table of JSON, oldest first.
    pub(super) fn replay(
        &self,
        mut visit: impl FnMut(&[u8], Option<&[u8]>) -> serde_json::Result<()>,
    ) -> Result<(), LogError> {
        self.replay_records(|record| visit(record.key?, record.value).ok())
    }

    /// Stores `entries` durably.
    pub(super) fn store(&self, entries: Vec<(Bytes, Option<Bytes>)>) -> Result<(), LogError> {
        Self::append(
            &mut self.log.blocking_writer(),
            entries.into_iter().map(NewRecord::from).collect(),
        )?;
        self.flush()
    }

    /// Appends `records` as one batch, so that a crash keeps all of them or none.
    pub(super) fn append(writer: &mut Writer, records: Vec<NewRecord>) -> Result<(), LogError> {
        let now_ms = clock::now_ms();
        if records.is_empty() {
            Ok(())
        } else {
            writer.append_own(batch::build(now_ms, records), now_ms)
        }
    }

    pub(super) fn flush(&self) -> Result<(), LogError> {
        self.log.flush(self.log.revision())
    }
}
