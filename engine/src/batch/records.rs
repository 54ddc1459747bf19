//! Decompresses and decodes the records of a batch.

use std::borrow::Cow;
use std::io::{self, Read};

use bytes::Buf;

use super::{Batch, BatchError, CODEC_MASK, HEADER_SIZE, Header};

/// The most that one batch may decompress to. Producers stop at a few MiB unless told otherwise.
const DECOMPRESSED_SIZE_MAX: usize = 256 << 20;

const READ_STEP_MIN: usize = 32 << 10;
/// What snappy-java puts before its blocks, ahead of two version numbers.
pub(super) const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_SIZE: usize = 16;
/// At best, snappy writes 64 bytes as three.
const SNAPPY_RATIO_MAX: usize = 22;

const MALFORMED: BatchError = BatchError::Invalid("record framing");

/// One record, borrowed from its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// Its offset in the partition.
    pub offset: i64,
    /// The timestamp that consumers see, in milliseconds since 1970.
    pub timestamp: i64,
    /// The key.
    pub key: Option<&'a [u8]>,
    /// The value, or `None` for a tombstone.
    pub value: Option<&'a [u8]>,
    /// The producer's timestamp, which consumers do not see under LogAppendTime.
    pub(super) created: i64,
    /// All that follows the timestamp, as it is encoded.
    pub(super) rest: &'a [u8],
    header_count: usize,
    headers: &'a [u8],
}

impl<'a> Record<'a> {
    /// What a consumer would find different in `other`, which has the same offset.
    pub(crate) fn difference(&self, other: &Record<'_>) -> Option<&'static str> {
        let parts = [
            ("keys", self.key == other.key),
            ("values", self.value == other.value),
            ("headers", self.headers == other.headers),
            ("timestamps", self.timestamp == other.timestamp),
        ];
        parts.into_iter().find(|(_, is_same)| !is_same).map(|(name, _)| name)
    }

    /// The key and the value of each of its headers.
    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let mut rest = self.headers;
        (0..self.header_count).map_while(move |_| next_header(&mut rest))
    }
}

fn next_header<'a>(rest: &mut &'a [u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    Some((nullable_bytes(rest)??, nullable_bytes(rest)?))
}

/// The decompressed records of one batch.
pub struct Records<'a> {
    header: Header,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Records<'a> {
    /// Decompresses `batch`, if it is compressed.
    pub fn of(batch: Batch<'a>) -> Result<Self, BatchError> {
        Self::within(batch, DECOMPRESSED_SIZE_MAX)
    }

    /// As [`Records::of`], but it fails if that gives more than `limit` bytes.
    pub fn within(batch: Batch<'a>, limit: usize) -> Result<Self, BatchError> {
        let stored = &batch.bytes[HEADER_SIZE..];
        let decompressed = match batch.header.attributes & CODEC_MASK {
            _ if stored.is_empty() => Ok(Cow::Borrowed(stored)),
            0 => Ok(Cow::Borrowed(stored)),
            1 => read_all(flate2::bufread::MultiGzDecoder::new(stored), limit),
            2 => read_snappy(stored, limit),
            3 => read_all(lz4_flex::frame::FrameDecoder::new(stored), limit),
            4 => zstd::Decoder::with_buffer(stored).and_then(|decoder| read_all(decoder, limit)),
            _ => return Err(BatchError::Invalid("codec")),
        };
        let bytes = decompressed.map_err(|error| BatchError::Compression(error.to_string()))?;
        Ok(Self { header: batch.header, bytes })
    }

    /// The records in order. The walk ends after an error.
    pub fn iter(&self) -> impl Iterator<Item = Result<Record<'_>, BatchError>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            (!rest.is_empty()).then(|| {
                decode(&self.header, &mut rest).ok_or(MALFORMED).inspect_err(|_| rest = &[])
            })
        })
    }
}

fn decode<'a>(header: &Header, rest: &mut &'a [u8]) -> Option<Record<'a>> {
    let mut body = nullable_bytes(rest)??;
    let _attributes = body.try_get_u8().ok()?;
    let created = header.base_timestamp.wrapping_add(varlong(&mut body)?);
    let record = Record {
        created,
        rest: body,
        timestamp: if header.has_log_append_time() { header.max_timestamp } else { created },
        offset: header.base_offset.checked_add(varint(&mut body)?.into())?,
        key: nullable_bytes(&mut body)?,
        value: nullable_bytes(&mut body)?,
        header_count: varint(&mut body)?.try_into().ok()?,
        headers: body,
    };
    (0..record.header_count).try_for_each(|_| next_header(&mut body).map(drop))?;
    body.is_empty().then_some(record)
}

fn nullable_bytes<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(varint(rest)?) {
        Ok(len) => rest.split_off(..len).map(Some),
        Err(_) => Some(None),
    }
}

/// As Java reads it: five bytes at most, and their bits past 32 do not count.
fn varint(rest: &mut &[u8]) -> Option<i32> {
    unsigned::<32>(rest).map(|value| (value as u32 >> 1) as i32 ^ -((value & 1) as i32))
}

fn varlong(rest: &mut &[u8]) -> Option<i64> {
    unsigned::<64>(rest).map(|value| (value >> 1) as i64 ^ -((value & 1) as i64))
}

fn unsigned<const BITS: u32>(rest: &mut &[u8]) -> Option<u64> {
    let mut value = 0u64;
    for shift in (0..BITS).step_by(7) {
        let byte = rest.try_get_u8().ok()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn check_size(size: usize, limit: usize) -> io::Result<()> {
    if size > limit {
        return Err(io::Error::other(format!("they take more than {} MiB", limit >> 20)));
    }
    Ok(())
}

fn read_all(decoder: impl Read, limit: usize) -> io::Result<Cow<'static, [u8]>> {
    let (mut decoder, mut output) = (decoder.take(limit as u64 + 1), Vec::new());
    // Left to itself, the buffer would double to twice the limit.
    while decoder.limit() > 0 {
        let step = (output.len().max(READ_STEP_MIN) as u64).min(decoder.limit());
        output.reserve_exact(step as usize);
        if (decoder.by_ref().take(step).read_to_end(&mut output)? as u64) < step {
            break;
        }
    }
    check_size(output.len(), limit)?;
    Ok(output.into())
}

/// Java clients write snappy-java's blocks, and librdkafka writes one bare block.
fn read_snappy(stored: &[u8], limit: usize) -> io::Result<Cow<'static, [u8]>> {
    let mut output = Vec::new();
    let mut append = |block: &[u8]| {
        let start = output.len();
        let end = start + snap::raw::decompress_len(block)?;
        check_size(end, limit)?;
        if end - start > block.len() * SNAPPY_RATIO_MAX {
            return Err(io::Error::other("a block claims more than it can hold"));
        }
        output.resize(end, 0);
        io::Result::Ok(snap::raw::Decoder::new().decompress(block, &mut output[start..])?)
    };
    match stored.get(XERIAL_HEADER_SIZE..).filter(|_| stored.starts_with(XERIAL_MAGIC)) {
        None => _ = append(stored)?,
        Some(mut blocks) => {
            while !blocks.is_empty() {
                let len = blocks.try_get_u32()? as usize;
                append(blocks.split_off(..len).ok_or(io::ErrorKind::UnexpectedEof)?)?;
            }
        }
    }
    Ok(output.into())
}
