use kafka_protocol::records::RecordBatchDecoder;
use proptest::prelude::*;

use super::fixtures::{Sample, concatenate, marker, plain, transactional};
use super::records::Records;
use super::*;

fn header(sample: Sample) -> Header {
    Header::parse(&sample.bytes()).unwrap().unwrap()
}

#[test]
fn producer_ids_map_by_kind_and_transactional_ones_map_back() {
    let map = ProducerIdMap::between("east", "west");
    let idempotent = |producer_id| header(Sample { producer_id, ..plain(0, 1) });
    assert_eq!([-9, -1, 0, 7].map(|id| map.map(&idempotent(id))), [-9, -1, -2, -9]);

    let there = map.map(&header(transactional(0, 1, 7)));
    assert!(there >> 40 > 0 && there & ((1 << 40) - 1) == 7);
    assert_eq!(
        ProducerIdMap::between("west", "east").map(&header(marker(0, there, Outcome::Abort))),
        7
    );
}

#[test]
fn a_walk_drops_a_cut_off_last_batch() {
    let bytes = concatenate(&[plain(0, 3), plain(5, 2)]);
    for cut in 1..plain(5, 2).bytes().len() {
        let offsets: Vec<_> =
            batches(&bytes[..bytes.len() - cut]).map(|b| b.unwrap().header.last_offset).collect();
        assert_eq!(offsets, [2]);
    }
}

#[test]
fn a_short_message_of_an_old_format_is_named() {
    let mut message = [0; 30];
    message[MAGIC_AT] = 1;
    assert_eq!(Header::parse(&message), Err(BatchError::OldFormat(1)));
}

#[test]
fn markers_tell_their_outcome() {
    let outcome =
        |sample: Sample| Batch::parse(&sample.bytes()).unwrap().unwrap().outcome().unwrap();
    assert_eq!(outcome(marker(3, 1, Outcome::Abort)), Some(Outcome::Abort));
    assert_eq!(outcome(marker(3, 1, Outcome::Commit)), Some(Outcome::Commit));
    assert_eq!(outcome(transactional(3, 1, 1)), None);
}

#[test]
fn a_snappy_block_that_claims_gigabytes_is_refused() {
    let mut bytes = plain(0, 1).bytes();
    bytes[ATTRIBUTES_AT + 1] = 2;
    bytes[HEADER_SIZE..][..5].copy_from_slice(&[0xff, 0xff, 0xff, 0xff, 0x0f]);
    let error = Records::of(Batch::parse(&bytes).unwrap().unwrap()).err().unwrap();
    assert!(error.to_string().contains("256 MiB"), "{error}");
}

/// The header of `sample`, with `codec` and with `stored` for its records.
fn with_records(sample: Sample, codec: u8, stored: &[u8]) -> Vec<u8> {
    let mut bytes = [&sample.bytes()[..HEADER_SIZE], stored].concat();
    bytes[ATTRIBUTES_AT + 1] |= codec;
    bytes[LENGTH_AT] = 1;
    fuzz::mend(&mut bytes);
    bytes
}

#[test]
fn a_few_bytes_are_not_given_megabytes_as_a_snappy_block_or_as_a_marker() {
    let bytes = with_records(plain(0, 1), 2, &[0xff, 0xff, 0xff, 0x3f]);
    let error = Records::of(Batch::parse(&bytes).unwrap().unwrap()).err().unwrap();
    assert!(error.to_string().contains("claims more"), "{error}");
    let zeros = snap::raw::Encoder::new().compress_vec(&vec![0; 2 << 20]).unwrap();
    let bytes = with_records(marker(0, 1, Outcome::Abort), 2, &zeros);
    let batch = Batch::parse(&bytes).unwrap().unwrap();
    assert!(Records::of(batch).is_ok());
    assert!(batch.outcome().unwrap_err().to_string().contains("1 MiB"));
}

#[test]
fn a_varint_that_is_too_long_for_java_is_malformed() {
    let is_sound = |padding: usize| {
        // An offset delta of 0, between the timestamp and a null key.
        let body = [&[0, 0][..], &vec![0x80; padding], &[0, 1, 1, 0]].concat();
        let bytes = with_records(plain(0, 1), 0, &[vec![2 * body.len() as u8], body].concat());
        Records::of(Batch::parse(&bytes).unwrap().unwrap()).unwrap().iter().all(|it| it.is_ok())
    };
    assert_eq!([4, 5].map(is_sound), [true, false]);
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn another_decoder_accepts_a_rewritten_batch(size in (0u32..18, 0usize..256), from: i64, to: i64) {
        let value_size = (1 << size.0) + size.1;
        let mut bytes = Sample { value_size, producer_id: from, ..plain(4, 1) }.bytes();
        let mut header = Header::parse(&bytes).unwrap().unwrap();
        header.set_producer_id(&mut bytes, to);
        prop_assert_eq!(Header::parse(&bytes), Ok(Some(header)));
        prop_assert_eq!(RecordBatchDecoder::decode(&mut &bytes[..]).unwrap().records[0].producer_id, to);
    }

    #[test]
    fn damage_never_panics_and_the_crc_sees_what_it_covers(at in 0usize..390, flip in 1u8..) {
        let mut bytes = plain(4, 3).bytes();
        bytes[at] ^= flip;
        if let Ok(Some(batch)) = Batch::parse(&bytes) {
            let _ = (batch.outcome(), Records::of(batch).map(|records| records.iter().count()));
            prop_assert!(at < CRC_AT || batch.header.verify(batch.bytes).is_err());
        }
    }
}
