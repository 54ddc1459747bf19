//! The fuzz target for batches and their records, in every codec.

use kafka_protocol::records::RecordBatchDecoder;

use super::fixtures::{Sample, concatenate, marker, plain, transactional};
use super::records::{Record, Records};
use super::validate::{Rules, validate};
use super::{
    ATTRIBUTES_AT, Batch, CODEC_MASK, CRC_AT, HEADER_SIZE, Header, LENGTH_AT, Outcome, PREFIX_SIZE,
    ProducerIdMap, batches, rebuild,
};
use crate::fuzz::Target;

const DECOMPRESSED_MAX: usize = 256 << 10;

/// A record set. An LZ4 frame can ask for buffers of 16 MiB.
pub const BATCHES: Target = Target { name: "batches", run, seeds, memory_max: 32 << 20 };

/// Gives each batch its right CRC, and a last one that is cut off its right length.
pub fn mend(mut bytes: &mut [u8]) {
    while let Ok(Some(header)) = Header::parse(bytes) {
        let size = header.size.min(bytes.len());
        let (batch, rest) = bytes.split_at_mut(size);
        batch[LENGTH_AT..PREFIX_SIZE].copy_from_slice(&((size - PREFIX_SIZE) as u32).to_be_bytes());
        let crc = crc32c::crc32c(&batch[ATTRIBUTES_AT..]);
        batch[CRC_AT..ATTRIBUTES_AT].copy_from_slice(&crc.to_be_bytes());
        bytes = rest;
    }
}

fn run(input: &[u8]) {
    assert!(batches(input).flatten().map(|batch| batch.bytes.len()).sum::<usize>() <= input.len());
    let mut bytes = input.to_vec();
    mend(&mut bytes);
    for batch in batches(&bytes).flatten() {
        check_mirroring(batch);
        check_validation(batch);
        let _ = batch.outcome();
        let Ok(records) = Records::within(batch, DECOMPRESSED_MAX) else { continue };
        let Ok(records) = records.iter().collect::<Result<Vec<_>, _>>() else { continue };
        check_rebuilding(batch, &records);
    }
}

/// Panics unless `bytes` are one batch with a right CRC.
fn intact(bytes: &[u8]) -> Batch<'_> {
    let batch = Batch::parse(bytes).unwrap().unwrap();
    assert_eq!(batch.header.crc, crc32c::crc32c(&bytes[ATTRIBUTES_AT..]));
    batch
}

fn check_mirroring(batch: Batch<'_>) {
    let (mut header, mut bytes) = (batch.header, batch.bytes.to_vec());
    ProducerIdMap::between("east", "west").rewrite(&mut header, &mut bytes).unwrap();
    assert_eq!(intact(&bytes).header, header);
    header.set_producer_id(&mut bytes, batch.header.producer_id);
    assert_eq!(bytes, batch.bytes);
}

/// What a producer gets into a log, another decoder reads alike.
fn check_validation(batch: Batch<'_>) {
    let rules = Rules {
        size_max: usize::MAX,
        needs_keys: false,
        log_append_time: batch.header.leader_epoch % 2 == 1,
        before_ms_max: i64::MAX,
        after_ms_max: 1 << 40,
    };
    let mut bytes = batch.bytes.to_vec();
    let Ok(header) = validate(&mut bytes, rules, DECOMPRESSED_MAX, 1 << 40) else { return };
    assert_eq!(intact(&bytes).header, header);
    let ours = Records::of(intact(&bytes)).unwrap();
    // That one is built without the codecs, and overflows where times wrap round.
    let mut times = ours.iter().flatten().map(|one| one.created).chain([header.base_timestamp]);
    if header.attributes & CODEC_MASK != 0 || times.any(|ms| ms.unsigned_abs() > 1 << 61) {
        return;
    }
    match RecordBatchDecoder::decode(&mut &bytes[..]).map_err(|error| error.to_string()) {
        Ok(theirs) => {
            let theirs = theirs.records.iter();
            let theirs = theirs.map(|one| (one.offset, one.key.as_deref(), one.value.as_deref()));
            assert!(ours.iter().flatten().map(|one| (one.offset, one.key, one.value)).eq(theirs));
        }
        // Java takes any negative length for null, and any bytes for a header's key.
        Err(error) => assert!(error.contains("negative") || error.contains("utf-8"), "{error}"),
    }
}

/// The cleaner changes nothing in the records that it keeps.
fn check_rebuilding(batch: Batch<'_>, records: &[Record<'_>]) {
    let kept: Vec<_> = records.iter().copied().step_by(2).collect();
    let bytes = rebuild(batch, &kept, batch.header.delete_horizon()).unwrap();
    let rebuilt = Records::of(intact(&bytes)).unwrap();
    assert_eq!(rebuilt.iter().collect::<Result<Vec<_>, _>>(), Ok(kept));
}

fn seeds() -> Vec<Vec<u8>> {
    let small = Sample { value_size: 9, ..plain(0, 3) };
    let compressed = (0..5).map(|codec| {
        let bytes = small.bytes();
        let records = Records::of(intact(&bytes)).unwrap();
        let header = Header { attributes: codec, ..intact(&bytes).header };
        let batch = Batch { header, bytes: &bytes[..HEADER_SIZE] };
        rebuild(batch, &records.iter().flatten().collect::<Vec<_>>(), None).unwrap()
    });
    let others = [
        concatenate(&[transactional(0, 1, 7), marker(1, 7, Outcome::Abort)]),
        // From this size on, a CRC is patched instead of computed.
        Sample { value_size: 4096, producer_id: 7, ..plain(0, 1) }.bytes(),
        Sample { tombstones: true, ..small }.bytes(),
    ];
    compressed.chain(others).collect()
}
