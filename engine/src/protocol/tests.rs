//! Holds our Fetch parser and encoder to kafka-protocol's codec, at every version.

use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, EpochEndOffset, FetchableTopicResponse, LeaderIdAndEpoch, PartitionData,
};
use proptest::collection::vec;
use proptest::prelude::*;
use uuid::Uuid;

use super::fetch_parser::{Event, FetchParser, PartitionHead, PartitionTail};
use super::frame::{Malformed, SIZE_LEN};
use super::*;

fn response(version: i16, topics: &[Vec<(usize, Option<usize>, bool)>]) -> FetchResponse {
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

fn expected_events(version: i16, response: &FetchResponse) -> Vec<Event> {
    let mut events = vec![Event::Start { throttle_ms: 5, error_code: 0, session_id: 0 }];
    for topic in &response.responses {
        let by_id = version >= FETCH_TOPIC_IDS;
        events.push(if by_id {
            Event::TopicId(topic.topic_id)
        } else {
            Event::TopicName("orders".into())
        });
        for partition in &topic.partitions {
            let head = PartitionHead {
                index: partition.partition_index,
                error_code: 0,
                high_watermark: 30,
                last_stable_offset: 20,
                log_start_offset: partition.log_start_offset,
                preferred_replica: None,
            };
            events.push(Event::Partition {
                head,
                records_len: partition.records.as_ref().unwrap().len(),
            });
            events.push(Event::PartitionEnd(PartitionTail {
                diverging_epoch: (partition.diverging_epoch.epoch == 3).then_some((3, 12)),
                current_leader: (partition.current_leader.leader_epoch == 8).then_some((2, 8)),
            }));
        }
    }
    events.push(Event::End);
    events
}

/// Parses a frame that arrives `step` bytes at a time.
fn parse(version: i16, frame: &[u8], step: usize) -> Result<Vec<Event>, Malformed> {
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

fn topics() -> impl Strategy<Value = Vec<Vec<(usize, Option<usize>, bool)>>> {
    vec(vec((0usize..300, proptest::option::of(0usize..4), any::<bool>()), 0..4), 0..4)
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn our_encoder_writes_the_same_bytes(version in 4i16..=18, topics in topics()) {
        let response = response(version, &topics);
        let ours = encode_fetch_response(9, &response, version).concat();
        prop_assert_eq!(ours, frame::response(9, &response, version).unwrap());
    }

    #[test]
    fn our_parser_reads_a_response_in_any_pieces(version in 4i16..=18, topics in topics(), step in 1usize..200) {
        let mut response = response(version, &topics);
        for topic in response.responses.iter_mut().filter(|_| version >= FETCH_FLEXIBLE) {
            topic.unknown_tagged_fields.insert(9, "from the future".into());
            if let Some(partition) = topic.partitions.first_mut() {
                partition.current_leader = LeaderIdAndEpoch::default().with_leader_id(2.into()).with_leader_epoch(8);
            }
        }
        let frame = frame::response(9, &response, version).unwrap();
        prop_assert_eq!(parse(version, &frame, step).unwrap(), expected_events(version, &response));
    }

    #[test]
    fn our_parser_ends_on_any_damage(version in 4i16..=18, topics in topics(), at: prop::sample::Index, byte: u8) {
        let mut frame = frame::response(9, &response(version, &topics), version).unwrap().to_vec();
        let at = at.index(frame.len());
        prop_assert!(parse(version, &frame[..at.max(SIZE_LEN)], 16).is_err());
        frame[at] = byte;
        let _ = parse(version, &frame, 16);
    }
}

#[test]
fn error_codes_are_spelled_as_in_kafka() {
    assert_eq!(error_name(ResponseError::NotLeaderOrFollower), "NOT_LEADER_OR_FOLLOWER");
    assert_eq!(error_name(ResponseError::Unknown(999)), "error code 999");
}
