//! Fuzz targets for Fetch responses, which are held to kafka-protocol, and for metadata records.

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, EpochEndOffset, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::{FetchResponse, ResponseHeader};
use kafka_protocol::protocol::{Decodable, HeaderVersion};
use uuid::Uuid;

use super::fetch_parser::{Event, FetchParser, PartitionHead, PartitionTail};
use super::frame::{self, Malformed, SIZE_LEN};
use super::metadata_log::MetadataRecord;
use super::{FETCH_FLEXIBLE, FETCH_TOPIC_IDS, encode_fetch_response, string};
use crate::fuzz::Target;

const FETCH_VERSIONS: std::ops::RangeInclusive<u8> = 4..=18;

/// The version, the size of the pieces that arrive, and a frame.
pub const FETCH_RESPONSES: Target =
    Target { name: "fetch_responses", run: read_fetch, seeds: fetch_seeds, memory_max: 16 << 20 };

/// The value of one record.
pub const METADATA_RECORDS: Target = Target {
    name: "metadata_records",
    run: read_metadata,
    seeds: metadata_seeds,
    memory_max: 2 << 20,
};

fn read_fetch(input: &[u8]) {
    let [version, step, frame @ ..] = input else { return };
    if !FETCH_VERSIONS.contains(version) || frame.len() < SIZE_LEN {
        return;
    }
    let (version, step) = (i16::from(*version), usize::from(*step) + 1);
    assert_eq!(parse(version, frame, step), parse(version, frame, frame.len()));

    // The two may differ on odd spellings, such as a tagged field with a false size.
    let Some(response) = decode(version, frame) else { return };
    let Ok(usual) = frame::response(0, &response, version) else { return };
    // It cannot write a tag from 2^31 up.
    if decode(version, &usual).as_ref() != Some(&response) {
        return;
    }
    let mut expected = expected_events(version, &response);
    assert_eq!(parse(version, &usual, step).as_ref(), Ok(&expected));

    for event in &mut expected {
        if let Event::PartitionEnd(tail) = event {
            tail.current_leader = None;
        }
    }
    let ours = encode_fetch_response(0, &response, version).concat();
    assert_eq!(parse(version, &ours, step), Ok(expected));
}

fn decode(version: i16, frame: &[u8]) -> Option<FetchResponse> {
    let mut body = Bytes::copy_from_slice(&frame[SIZE_LEN..]);
    ResponseHeader::decode(&mut body, FetchResponse::header_version(version)).ok()?;
    FetchResponse::decode(&mut body, version).ok()
}

fn fetch_seeds() -> Vec<Vec<u8>> {
    let topics = [vec![(70, Some(2), false), (0, None, true)], vec![]];
    let seed = |version: u8| {
        let frame = frame::response(0, &response(version.into(), &topics), version.into());
        [&[version, 9][..], &frame.expect("it fits its version")].concat()
    };
    FETCH_VERSIONS.map(seed).collect()
}

/// For each partition: the size of its records, its aborted transactions, and whether it diverges.
pub(super) fn response(
    version: i16,
    topics: &[Vec<(usize, Option<usize>, bool)>],
) -> FetchResponse {
    let partition =
        |(index, &(records, aborted, diverges)): (i32, &(usize, Option<usize>, bool))| {
            let diverging = EpochEndOffset::default().with_epoch(3).with_end_offset(12);
            PartitionData::default()
                .with_partition_index(index)
                .with_high_watermark(30)
                .with_last_stable_offset(20)
                .with_log_start_offset(if version >= 5 { 10 } else { -1 })
                .with_aborted_transactions(
                    aborted.map(|count| {
                        vec![AbortedTransaction::default().with_first_offset(9); count]
                    }),
                )
                .with_diverging_epoch(if diverges && version >= FETCH_FLEXIBLE {
                    diverging
                } else {
                    Default::default()
                })
                .with_records(Some(vec![7; records].into()))
        };
    let topic = |partitions: &Vec<_>| {
        FetchableTopicResponse::default()
            .with_topic(string("orders"))
            .with_topic_id(Uuid::from_u128(77))
            .with_partitions((0..).zip(partitions).map(partition).collect())
    };
    FetchResponse::default()
        .with_throttle_time_ms(5)
        .with_responses(topics.iter().map(topic).collect())
}

pub(super) fn expected_events(version: i16, response: &FetchResponse) -> Vec<Event> {
    let FetchResponse { throttle_time_ms: throttle_ms, error_code, session_id, .. } = *response;
    let mut events = vec![Event::Start { throttle_ms, error_code, session_id }];
    for topic in &response.responses {
        events.push(match version >= FETCH_TOPIC_IDS {
            true => Event::TopicId(topic.topic_id),
            false => Event::TopicName(topic.topic.to_string()),
        });
        for partition in &topic.partitions {
            let head = PartitionHead {
                index: partition.partition_index,
                error_code: partition.error_code,
                high_watermark: partition.high_watermark,
                last_stable_offset: partition.last_stable_offset,
                log_start_offset: partition.log_start_offset,
                preferred_replica: Some(partition.preferred_read_replica.0).filter(|&id| id >= 0),
            };
            let records_len = partition.records.as_ref().map_or(0, Bytes::len);
            let (end, leader) = (&partition.diverging_epoch, &partition.current_leader);
            let tail = PartitionTail {
                diverging_epoch: (end.end_offset >= 0).then_some((end.epoch, end.end_offset)),
                current_leader: (leader.leader_id.0 >= 0)
                    .then_some((leader.leader_id.0, leader.leader_epoch)),
            };
            events.extend([Event::Partition { head, records_len }, Event::PartitionEnd(tail)]);
        }
    }
    events.push(Event::End);
    events
}

/// Parses a frame that arrives `step` bytes at a time.
pub(super) fn parse(version: i16, frame: &[u8], step: usize) -> Result<Vec<Event>, Malformed> {
    let body = &frame[SIZE_LEN..];
    let mut parser = FetchParser::new(version, body.len());
    let (mut events, mut start, mut end) = (Vec::new(), 0, 0);
    while events.last() != Some(&Event::End) {
        let (consumed, event) = parser.next(&body[start..end.max(start)])?;
        start += consumed;
        match event {
            Some(Event::Partition { records_len, .. }) => start += records_len,
            Some(_) => {}
            None => {
                assert!(end < body.len(), "the parser asks for more than the frame");
                end = body.len().min(end + step);
            }
        }
        events.extend(event);
    }
    Ok(events)
}

fn read_metadata(value: &[u8]) {
    if let Ok(record) = MetadataRecord::decode(value) {
        assert_eq!(MetadataRecord::decode(&record.encode()), Ok(record));
    }
}

/// Bytes that are all 1 make an empty string or list, or a tagged field, wherever they are.
fn metadata_seeds() -> Vec<Vec<u8>> {
    let starts = (0..30).flat_map(|kind| (0..5).map(move |version| [1, kind, version]));
    let records =
        starts.filter_map(|start| MetadataRecord::decode(&[&start[..], &[1; 99]].concat()).ok());
    let mut seeds: Vec<_> = records.map(|record| record.encode()).collect();
    seeds.sort();
    seeds.dedup();
    seeds
}
