//! What a data directory really holds of a topic, found without asking the program that wrote it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use kmirror_harness::read_batches;

use crate::topic::PARTITIONS;

/// A digest of all partitions. A complete copy has the same as its source.
#[derive(Debug, PartialEq)]
pub struct Contents {
    pub bytes: u64,
    pub records: u64,
    /// Of each batch's offset and records. Producer IDs stay out, because a mirror rewrites them.
    fingerprint: u64,
}

impl Contents {
    /// Reads every segment in full, which also leaves it in the page cache.
    pub fn read(partition_dir: impl Fn(i32) -> PathBuf) -> Self {
        let (mut bytes, mut records, mut hasher) = (0, 0, DefaultHasher::new());
        for batch in PARTITIONS.flat_map(|partition| read_batches(&partition_dir(partition))) {
            bytes += batch.bytes as u64;
            records += batch.record_count as u64;
            (batch.base_offset, batch.records_checksum).hash(&mut hasher);
        }
        Self { bytes, records, fingerprint: hasher.finish() }
    }
}
