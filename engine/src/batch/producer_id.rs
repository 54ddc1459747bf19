//! Keeps the source's producer IDs apart from those that the destination hands out.
//!
//! With IDs unchanged, a new producer can inherit a mirrored one's sequence numbers, and its writes
//! are then acknowledged as duplicates and never stored.

use super::{BatchError, Header, crc};

const TAG_SHIFT: u32 = 40;
/// The tag fills bits 40 to 62, so a tagged ID is still positive.
const TAG_MAX: u32 = (1 << 23) - 1;

/// The mapping between one pair of clusters. It is the same in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerIdMap {
    tag: i64,
}

impl ProducerIdMap {
    /// The mapping between the clusters with these IDs. Stored logs depend on this hash.
    pub fn between(one: &str, other: &str) -> Self {
        let hash = crc::checksum(format!("{}\n{}", one.min(other), one.max(other)).as_bytes());
        Self { tag: i64::from(hash % TAG_MAX + 1) << TAG_SHIFT }
    }

    /// All that mirroring does to a batch: checks its CRC, and maps its producer ID in place.
    pub fn rewrite(&self, header: &mut Header, batch: &mut [u8]) -> Result<(), BatchError> {
        header.verify(batch)?;
        header.set_producer_id(batch, self.map(header));
        Ok(())
    }

    /// Whether `id` is one that a cluster may hand out, and not the result of any mapping.
    pub fn is_untagged(id: i64) -> bool {
        id >> TAG_SHIFT == 0
    }

    /// The ID that a transactional producer has on the other side.
    pub fn map_transactional(&self, id: i64) -> i64 {
        id ^ self.tag
    }

    /// The ID that a source batch has on the destination.
    pub fn map(&self, header: &Header) -> i64 {
        match header.producer_id {
            id if id < 0 => id,
            // Kafka ignores the transactions of negative IDs, and would show aborted records. XOR is
            // its own inverse, so at failback a marker closes the original transaction.
            id if header.is_transactional() || header.is_control() => self.map_transactional(id),
            // KIP-1279.
            id => (-2i64).saturating_sub(id),
        }
    }
}
