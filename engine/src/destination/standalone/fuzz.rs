//! The fuzz target for the records of `__mirror_state` and `__consumer_offsets`.

use super::offsets::{decode_key, decode_value, encode};
use crate::destination::{Commit, OffsetKey};
use crate::fuzz::Target;
use crate::id::TopicPartition;
use crate::state::{Change, State};

/// Keys and values in turn, each on a line. A pattern in a value can compile to tens of MiB.
pub const STORED_RECORDS: Target =
    Target { name: "stored_records", run, seeds, memory_max: 128 << 20 };

const STATE_SEED: &str = r#"{"type":"mirror","mirror":"m"}
{"config":{"bootstrap.servers":"a:1"},"sourceClusterId":"east","subscriptions":[{"topics":"a,b.*","exclude":"bb"}],"detached":["c"],"paused":false}
{"type":"topic","topic":"a"}
{"mirror.name":"m.removed","topicId":"AAAAAAAAAAAAAAAAAAAABw","sourceTopicId":null,"partitions":2,"config":{"cleanup.policy":"compact"},"upstream":["far"],"throttled":[[0,1]]}
{"type":"lastMirroredOffset","topicId":"AAAAAAAAAAAAAAAAAAAABw","partition":0,"sourceClusterId":"east"}
{"offset":7,"sourceEpoch":3,"sourceTopicId":null,"failover":1}
{"type":"partition","mirror":"m","topicId":"AAAAAAAAAAAAAAAAAAAABw","partition":0}
{"state":"STOPPED"}
{"type":"seed"}
{"config":{},"topics":".*"}
{"type":"throttledRate"}
1000
{"type":"topic","topic":"a"}"#;

fn records(input: &[u8]) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
    let mut lines = input.split(|&byte| byte == b'\n');
    std::iter::from_fn(move || Some((lines.next()?, lines.next()))).take(8)
}

fn run(input: &[u8]) {
    let mut state = State::default();
    for (key, value) in records(input) {
        if let Ok(change) = Change::decode(key, value) {
            let (key, value) = change.encode();
            assert_eq!(Change::decode(&key, value.as_deref()).unwrap(), change);
            state.apply(change);
        }
        if let Some(key) = decode_key(key) {
            let commit = value.and_then(|value| decode_value(value, false));
            let record = encode(&key, commit.as_ref(), 0);
            assert_eq!(decode_key(&record.key), Some(key));
            assert_eq!(record.value.and_then(|value| decode_value(&value, false)), commit);
        }
    }
    for (name, topic) in &state.topics {
        let _ = (topic.tombstone_life_ms(), state.entries_of(name).next());
    }
}

fn seeds() -> Vec<Vec<u8>> {
    for (key, value) in records(STATE_SEED.as_bytes()) {
        Change::decode(key, value).expect("the seed has today's form");
    }
    let partition = TopicPartition { topic: "orders".into(), partition: 1 };
    let key = OffsetKey { group: "shop".into(), partition };
    let commit = encode(&key, Some(&Commit::mirrored(7, "page 4".into())), 0);
    let commit = [&commit.key[..], &commit.value.unwrap_or_default()].join(&b'\n');
    vec![STATE_SEED.into(), commit]
}
