//! The control records that end transactions.

use super::records::Records;
use super::{Batch, BatchError};

/// A marker has a few bytes, and a shard must not be made to decompress much more.
const CONTROL_SIZE_MAX: usize = 1 << 20;

/// How a transaction ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Its records are hidden from `read_committed` consumers.
    Abort = 0,
    /// Its records stand.
    Commit = 1,
}

impl Batch<'_> {
    /// What this batch says about its producer's transaction. A marker that the cleaner has emptied
    /// says nothing, as in Kafka's `ProducerAppendInfo`.
    pub fn outcome(&self) -> Result<Option<Outcome>, BatchError> {
        if !self.header.is_control() {
            return Ok(None);
        }
        let records = Records::within(*self, CONTROL_SIZE_MAX)?;
        let Some(record) = records.iter().next().transpose()? else { return Ok(None) };
        // The key is a version and a type, of 16 bits each.
        match record.key {
            Some([_, _, 0, 0, ..]) => Ok(Some(Outcome::Abort)),
            Some([_, _, 0, 1, ..]) => Ok(Some(Outcome::Commit)),
            Some([_, _, _, _, ..]) => Ok(None),
            _ => Err(BatchError::Invalid("control record")),
        }
    }
}
