//! The state of one mirrored partition.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Past this many, the oldest lost ranges are joined into one.
const LOST_RANGES_MAX: usize = 100;

/// Where a partition is in the life of a mirror.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum PartitionState {
    /// There is no record of it.
    #[default]
    Unknown,
    /// Its log is being made ready, and cut if it has to be.
    Preparing,
    /// It is being copied, or retried after an error that can pass.
    Mirroring,
    /// An operator has paused it.
    Paused,
    /// It is being failed over.
    Stopping,
    /// It has been failed over, and takes writes.
    Stopped,
    /// It needs an operator. Its data is kept.
    Failed,
}

impl fmt::Display for PartitionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// Where a new copy starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StartFrom {
    /// At the source's log start.
    #[default]
    Earliest,
    /// At the source's log end.
    Latest,
    /// At the first record with this timestamp or a later one, in milliseconds since 1970.
    Time(u64),
}

/// A transaction that a failover has aborted. The source may have committed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AbortedTransaction {
    /// The producer's ID on the source.
    pub producer_id: i64,
    /// The offset of its first record in the partition.
    pub first_offset: i64,
}

/// Offsets that the source deleted before they were copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LostRange {
    /// The first lost offset.
    pub from: i64,
    /// The offset after the last lost one.
    pub to: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PartitionRecord {
    pub state: PartitionState,
    /// Why it has failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<LostRange>,
}

impl PartitionRecord {
    pub fn failed(&self, reason: String) -> Self {
        Self { state: PartitionState::Failed, error: Some(reason), ..self.clone() }
    }

    /// Adds a loss. One that is reported again after a crash is not counted twice.
    pub fn with_loss(&self, offsets: Range<i64>) -> Self {
        let mut record = self.clone();
        match record.lost.last_mut() {
            Some(last) if (last.from..=last.to).contains(&offsets.start) => {
                last.to = last.to.max(offsets.end)
            }
            _ => record.lost.push(LostRange { from: offsets.start, to: offsets.end }),
        }
        if record.lost.len() > LOST_RANGES_MAX {
            record.lost[0].from = record.lost.remove(0).from;
        }
        record
    }
}
