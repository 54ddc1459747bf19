//! Which records are the latest of their keys. There is no I/O.

use foldhash::HashMap;
use twox_hash::XxHash3_128;

use crate::batch::records::{Record, Records};
use crate::batch::{Batch, BatchError, Header};

/// What one key costs at worst: its hash and offset, in a table that is growing.
const BYTES_PER_KEY: usize = 88;

/// The latest offset of each key from some offset on, by a 128-bit hash of the key.
#[derive(Default)]
pub(super) struct LatestOffsets {
    from: i64,
    offsets: HashMap<[u8; 16], i64>,
    /// The same offsets in order, which spares a record from `from` on its lookup in the table.
    sorted: Vec<i64>,
    keys_max: usize,
    /// Chosen anew for each pass, so that no two keys collide for good.
    seed: u64,
}

impl LatestOffsets {
    pub(super) fn new(from: i64, memory: usize) -> Self {
        let seed = uuid::Uuid::new_v4().as_u64_pair().1;
        Self { from, keys_max: memory / BYTES_PER_KEY, seed, ..Self::default() }
    }

    fn hash(&self, key: &[u8]) -> [u8; 16] {
        XxHash3_128::oneshot_with_seed(self.seed, key).to_ne_bytes()
    }

    /// Notes the records of `batch`. Returns false, with none noted, if they may not fit. The first
    /// batch always does, so that each pass gets somewhere.
    pub(super) fn add(&mut self, batch: Batch<'_>) -> Result<bool, BatchError> {
        if batch.header.is_control() {
            return Ok(true);
        } else if !self.offsets.is_empty()
            && self.offsets.len() + batch.header.record_count.max(0) as usize > self.keys_max
        {
            return Ok(false);
        }
        let mut entries = Vec::new();
        for record in Records::of(batch)?.iter() {
            let Record { key, offset, .. } = record?;
            entries.extend(key.filter(|_| offset >= self.from).map(|key| (self.hash(key), offset)));
        }
        // In a loop of their own, the cache misses overlap.
        entries.into_iter().for_each(|(hash, offset)| _ = self.offsets.insert(hash, offset));
        Ok(true)
    }

    /// Ends the adding.
    pub(super) fn finish(mut self) -> Self {
        self.sorted = self.offsets.values().copied().collect();
        self.sorted.sort_unstable();
        self
    }

    /// The latest offsets among those of a batch.
    fn within(&self, header: &Header) -> &[i64] {
        let rest = &self.sorted[self.sorted.partition_point(|&it| it < header.base_offset)..];
        &rest[..rest.partition_point(|&it| it <= header.last_offset)]
    }

    /// Whether a data batch is known, without decoding it, to have no such record.
    pub(super) fn rules_out(&self, header: &Header) -> bool {
        header.base_offset >= self.from && self.within(header).is_empty()
    }

    /// The test for the records of a data batch. One without a key has no place in a compacted topic.
    pub(super) fn test(&self, header: &Header) -> impl Fn(&Record<'_>) -> bool {
        let within = self.within(header);
        move |record| match record.key {
            None => false,
            Some(_) if record.offset >= self.from => within.binary_search(&record.offset).is_ok(),
            Some(key) => !self.offsets.contains_key(&self.hash(key)),
        }
    }
}
