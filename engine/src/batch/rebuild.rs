//! Writes a batch again with fewer records, as Kafka's `MemoryRecords.filterTo` does.

use std::io::{self, Write};

use super::records::{Record, XERIAL_MAGIC};
use super::{
    ATTRIBUTES_AT, BASE_TIMESTAMP_AT, Batch, BatchError, CODEC_MASK, CRC_AT, DELETE_HORIZON,
    HEADER_SIZE, LENGTH_AT, MAX_TIMESTAMP_AT, PREFIX_SIZE, RECORD_COUNT_AT, crc,
};

/// The block size of snappy-java.
const SNAPPY_BLOCK_SIZE: usize = 32 << 10;

/// `batch` with only the records that are `kept`, which may be none. Its offsets, producer and sequence
/// numbers stay. A `delete_horizon` says from when its tombstones or its marker may be removed.
pub fn rebuild(
    batch: Batch<'_>,
    kept: &[Record<'_>],
    delete_horizon: Option<i64>,
) -> Result<Vec<u8>, BatchError> {
    let header = batch.header;
    // The horizon takes the place of the base timestamp, and the records' deltas count from it.
    let base_timestamp = delete_horizon.or(kept.first().map(|first| first.created)).unwrap_or(-1);
    let greatest = kept.iter().map(|record| record.timestamp).max().unwrap_or(header.max_timestamp);
    let codec = if kept.is_empty() { 0 } else { header.attributes & CODEC_MASK };
    let attributes = header.attributes & !(CODEC_MASK | DELETE_HORIZON)
        | codec
        | delete_horizon.map_or(0, |_| DELETE_HORIZON);

    let (mut records, mut delta) = (Vec::new(), Vec::new());
    for record in kept {
        delta.clear();
        put_varint(&mut delta, record.created.wrapping_sub(base_timestamp));
        put_varint(&mut records, (1 + delta.len() + record.rest.len()) as i64);
        records.push(0);
        records.extend_from_slice(&delta);
        records.extend_from_slice(record.rest);
    }
    let bytes = compress(codec, &records, batch.bytes[..HEADER_SIZE].to_vec());
    let mut bytes = bytes.map_err(|error| BatchError::Compression(error.to_string()))?;
    let length =
        i32::try_from(bytes.len() - PREFIX_SIZE).map_err(|_| BatchError::Invalid("length"))?;
    let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
    put(LENGTH_AT, &length.to_be_bytes());
    put(ATTRIBUTES_AT, &attributes.to_be_bytes());
    put(BASE_TIMESTAMP_AT, &base_timestamp.to_be_bytes());
    put(MAX_TIMESTAMP_AT, &greatest.to_be_bytes());
    put(RECORD_COUNT_AT, &(kept.len() as i32).to_be_bytes());
    let checksum = crc::checksum(&bytes[ATTRIBUTES_AT..]);
    bytes[CRC_AT..ATTRIBUTES_AT].copy_from_slice(&checksum.to_be_bytes());
    Ok(bytes)
}

fn put_varint(out: &mut Vec<u8>, number: i64) {
    let mut zigzag = ((number << 1) ^ (number >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

/// Appends `records` to `out`, framed as the Java client frames them.
fn compress(codec: u16, records: &[u8], mut out: Vec<u8>) -> io::Result<Vec<u8>> {
    match codec {
        1 => {
            let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
            encoder.write_all(records)?;
            return encoder.finish();
        }
        2 => {
            // The magic is followed by the format's version, and the oldest that can read it.
            out.extend([XERIAL_MAGIC, &1u32.to_be_bytes(), &1u32.to_be_bytes()].concat());
            let mut encoder = snap::raw::Encoder::new();
            for block in records.chunks(SNAPPY_BLOCK_SIZE) {
                let block = encoder.compress_vec(block)?;
                out.extend((block.len() as u32).to_be_bytes());
                out.extend(block);
            }
        }
        3 => {
            let frame =
                lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
            let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, out);
            encoder.write_all(records)?;
            return Ok(encoder.finish()?);
        }
        4 => out.extend(zstd::bulk::compress(records, zstd::DEFAULT_COMPRESSION_LEVEL)?),
        _ => out.extend_from_slice(records),
    }
    Ok(out)
}
