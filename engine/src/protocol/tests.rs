//! Holds our Fetch parser and encoder to kafka-protocol's codec, at every version.

use kafka_protocol::messages::fetch_response::LeaderIdAndEpoch;
use proptest::collection::vec;
use proptest::prelude::*;

use super::frame::SIZE_LEN;
use super::fuzz::{expected_events, parse, response};
use super::*;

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
