//! Record batches in Kafka's message format v2.
//!
//! The mirror path reads only the [`Header`]. Records are decoded in [`records`], for the few
//! requests that need them.

mod build;
mod crc;
mod marker;
mod producer_id;
mod rebuild;
pub mod records;
pub mod validate;

pub use build::{NewRecord, abort_marker, build, build_sequenced};
pub use marker::Outcome;
pub use producer_id::ProducerIdMap;
pub use rebuild::rebuild;

/// The base offset and the length: all that the length does not count.
const PREFIX_SIZE: usize = 12;
/// Everything before the first record.
pub const HEADER_SIZE: usize = 61;

const LENGTH_AT: usize = 8;
const LEADER_EPOCH_AT: usize = 12;
const MAGIC_AT: usize = 16;
const CRC_AT: usize = 17;
/// The CRC covers the batch from here on.
const ATTRIBUTES_AT: usize = 21;
const LAST_OFFSET_DELTA_AT: usize = 23;
const BASE_TIMESTAMP_AT: usize = 27;
const MAX_TIMESTAMP_AT: usize = 35;
const PRODUCER_ID_AT: usize = 43;
const PRODUCER_EPOCH_AT: usize = 51;
const BASE_SEQUENCE_AT: usize = 53;
const RECORD_COUNT_AT: usize = 57;

const CODEC_MASK: u16 = 0x07;
const LOG_APPEND_TIME: u16 = 0x08;
const TRANSACTIONAL: u16 = 0x10;
const CONTROL: u16 = 0x20;
const DELETE_HORIZON: u16 = 0x40;

/// Why some bytes are not a batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    /// The batch was written by a broker or client from before Kafka 0.11.
    #[error("it is in message format v{0}, and only v2 can be mirrored")]
    OldFormat(u8),
    /// A field has a value that no batch can have.
    #[error("its {0} is invalid")]
    Invalid(&'static str),
    /// The contents have changed since the CRC was computed.
    #[error("its CRC is {stored:08x} but its contents give {computed:08x}")]
    Crc {
        /// The CRC in the header.
        stored: u32,
        /// The CRC of the contents.
        computed: u32,
    },
    /// The codec refused the records, or they are too large.
    #[error("its records cannot be decompressed: {0}")]
    Compression(String),
}

/// The fixed fields of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The offset of the first record that the batch ever had.
    pub base_offset: i64,
    /// The offset of the last record that the batch ever had. Compaction keeps both.
    pub last_offset: i64,
    /// The size of the whole batch, prefix included.
    pub size: usize,
    /// The epoch of the leader that appended it.
    pub leader_epoch: i32,
    /// The stored checksum.
    pub crc: u32,
    attributes: u16,
    /// What the timestamp deltas of the records count from.
    pub base_timestamp: i64,
    /// The greatest timestamp of any record.
    pub max_timestamp: i64,
    /// Negative if there is no producer to track.
    pub producer_id: i64,
    /// The producer's epoch.
    pub producer_epoch: i16,
    /// The producer's sequence number of the first record.
    pub base_sequence: i32,
    /// How many records are left. Compaction can leave none.
    pub record_count: i32,
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has N bytes")
}

impl Header {
    /// Reads the header at the start of `bytes`, or `None` if they end inside it.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, BatchError> {
        // A whole message of an old format can be shorter than this header.
        match bytes.get(MAGIC_AT) {
            Some(&magic @ (0 | 1)) => return Err(BatchError::OldFormat(magic)),
            Some(3..) => return Err(BatchError::Invalid("magic byte")),
            _ => {}
        }
        let Some(bytes) = bytes.first_chunk::<HEADER_SIZE>() else { return Ok(None) };
        let size = size_of(bytes).unwrap_or(0);
        if size < HEADER_SIZE {
            return Err(BatchError::Invalid("length"));
        }
        let base_offset = i64::from_be_bytes(field(bytes, 0));
        let delta = i32::from_be_bytes(field(bytes, LAST_OFFSET_DELTA_AT));
        if base_offset < 0 || delta < 0 || base_offset >= i64::MAX - i64::from(delta) {
            return Err(BatchError::Invalid("offset range"));
        }
        Ok(Some(Self {
            base_offset,
            last_offset: base_offset + i64::from(delta),
            size,
            leader_epoch: i32::from_be_bytes(field(bytes, LEADER_EPOCH_AT)),
            crc: u32::from_be_bytes(field(bytes, CRC_AT)),
            attributes: u16::from_be_bytes(field(bytes, ATTRIBUTES_AT)),
            base_timestamp: i64::from_be_bytes(field(bytes, BASE_TIMESTAMP_AT)),
            max_timestamp: i64::from_be_bytes(field(bytes, MAX_TIMESTAMP_AT)),
            producer_id: i64::from_be_bytes(field(bytes, PRODUCER_ID_AT)),
            producer_epoch: i16::from_be_bytes(field(bytes, PRODUCER_EPOCH_AT)),
            base_sequence: i32::from_be_bytes(field(bytes, BASE_SEQUENCE_AT)),
            record_count: i32::from_be_bytes(field(bytes, RECORD_COUNT_AT)),
        }))
    }

    /// The offset that follows this batch.
    pub fn next_offset(&self) -> i64 {
        self.last_offset + 1
    }

    /// Whether the batch is data of a transaction, or the marker that ends one.
    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    /// Whether the batch is a marker, or another record that is not for consumers.
    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    /// Whether the broker's time, in `max_timestamp`, stands for every record's.
    pub fn has_log_append_time(&self) -> bool {
        self.attributes & LOG_APPEND_TIME != 0
    }

    /// The codec, as `compression.type` names it.
    pub fn codec_name(&self) -> Option<&'static str> {
        let names = ["none", "gzip", "snappy", "lz4", "zstd"];
        names.get(usize::from(self.attributes & CODEC_MASK)).copied()
    }

    /// When the cleaner may remove the batch's tombstones or its marker, once it has decided that.
    pub fn delete_horizon(&self) -> Option<i64> {
        (self.attributes & DELETE_HORIZON != 0).then_some(self.base_timestamp)
    }

    /// The producer's sequence number of the record at `offset`, or -1 if the batch has none.
    pub fn sequence_at(&self, offset: i64) -> i32 {
        if self.base_sequence < 0 {
            return -1;
        }
        // After `i32::MAX` comes 0.
        self.base_sequence.wrapping_add(offset.wrapping_sub(self.base_offset) as i32) & i32::MAX
    }

    /// Checks the CRC of `batch`, whose header this is.
    pub fn verify(&self, batch: &[u8]) -> Result<(), BatchError> {
        match crc::checksum(&batch[ATTRIBUTES_AT..]) {
            computed if computed == self.crc => Ok(()),
            computed => Err(BatchError::Crc { stored: self.crc, computed }),
        }
    }

    /// Moves the batch to `offset`, here and in `batch`. The CRC does not cover the base offset.
    pub fn set_base_offset(&mut self, batch: &mut [u8], offset: i64) {
        self.last_offset += offset - self.base_offset;
        self.base_offset = offset;
        batch[..LENGTH_AT].copy_from_slice(&offset.to_be_bytes());
    }

    /// Changes the leader epoch here and in `batch`. The CRC does not cover it.
    pub fn set_leader_epoch(&mut self, batch: &mut [u8], epoch: i32) {
        self.leader_epoch = epoch;
        batch[LEADER_EPOCH_AT..][..4].copy_from_slice(&epoch.to_be_bytes());
    }

    /// Changes the producer ID here and in `batch`, whose CRC must be right and stays right.
    pub fn set_producer_id(&mut self, batch: &mut [u8], id: i64) {
        if id == self.producer_id {
            return;
        }
        batch[PRODUCER_ID_AT..][..8].copy_from_slice(&id.to_be_bytes());
        let flipped = (id ^ self.producer_id).to_be_bytes();
        self.crc = crc::after_change(
            self.crc,
            &batch[ATTRIBUTES_AT..],
            PRODUCER_ID_AT - ATTRIBUTES_AT,
            flipped,
        );
        self.producer_id = id;
        batch[CRC_AT..][..4].copy_from_slice(&self.crc.to_be_bytes());
    }
}

/// A borrowed view of one whole batch.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// Its parsed header.
    pub header: Header,
    /// All of it, header included.
    pub bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// The batch at the start of `bytes`, or `None` if they end inside it.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<Self>, BatchError> {
        Ok(Header::parse(bytes)?
            .and_then(|header| Some(Self { header, bytes: bytes.get(..header.size)? })))
    }

    /// Whether the two differ only in what mirroring rewrites: leader epoch, producer ID and CRC.
    pub fn has_contents_of(&self, other: &Batch<'_>) -> bool {
        self.bytes[..LEADER_EPOCH_AT] == other.bytes[..LEADER_EPOCH_AT]
            && self.bytes[ATTRIBUTES_AT..PRODUCER_ID_AT]
                == other.bytes[ATTRIBUTES_AT..PRODUCER_ID_AT]
            && self.bytes[PRODUCER_EPOCH_AT..] == other.bytes[PRODUCER_EPOCH_AT..]
    }
}

/// The size that the batch at the start of `bytes` claims, whatever its other fields are.
pub fn size_of(bytes: &[u8]) -> Option<usize> {
    let length = i32::from_be_bytes(field(bytes.get(..PREFIX_SIZE)?, LENGTH_AT));
    Some(usize::try_from(length).ok()? + PREFIX_SIZE)
}

/// The size of the whole batches at the start of `bytes` whose CRCs are right, and what is wrong with the
/// one after them.
pub fn check_all(bytes: &[u8]) -> (usize, Option<BatchError>) {
    let mut len = 0;
    let checked = batches(bytes).try_for_each(|batch| {
        let Batch { header, bytes } = batch?;
        header.verify(bytes).map(|()| len += header.size)
    });
    (len, checked.err())
}

/// Walks the whole batches in `bytes`. It ends at a batch that is cut off, or after an error.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = Result<Batch<'_>, BatchError>> {
    std::iter::from_fn(move || {
        let next = Batch::parse(bytes).transpose()?;
        bytes = next.as_ref().map_or(&[], |batch| &bytes[batch.header.size..]);
        Some(next)
    })
}

#[cfg(any(test, feature = "internals"))]
pub mod fixtures;
#[cfg(any(test, feature = "internals"))]
pub mod fuzz;
#[cfg(test)]
mod tests;
