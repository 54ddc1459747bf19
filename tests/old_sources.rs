//! Sources whose Fetch has no topic IDs and no divergence check. A proxy hides a real broker's newer
//! versions, so the broker answers in the old ones.

use kafka_protocol::messages::ApiKey;
use kmirror_harness::{Action, Cluster, Isolation, Proxy, assert_mirrored};

use crate::fixtures::{mirror, numbered, source_with, write_transactions};

/// The highest versions of Kafka 2.4 and of Kafka 1.1, which has no fetch epochs at all.
const KAFKA_2_4: [(ApiKey, i16); 3] =
    [(ApiKey::Fetch, 11), (ApiKey::Metadata, 9), (ApiKey::ListOffsets, 5)];
const KAFKA_1_1: [(ApiKey, i16); 3] =
    [(ApiKey::Fetch, 7), (ApiKey::Metadata, 5), (ApiKey::ListOffsets, 2)];

fn limited_to(kafka: &Cluster, versions: [(ApiKey, i16); 3]) -> Proxy {
    let proxy = Proxy::start(kafka);
    proxy.intercept(move |response| {
        if response.api_key == ApiKey::ApiVersions as i16 {
            // Version 0: a correlation ID, an error and a count, then each key with its range.
            for entry in response.bytes[10..].as_chunks_mut::<6>().0 {
                if let Some((_, max)) =
                    versions.iter().find(|(api, _)| entry[..2] == (*api as i16).to_be_bytes())
                {
                    entry[4..].copy_from_slice(&max.to_be_bytes());
                }
            }
        }
        Action::Forward
    });
    proxy
}

#[test]
fn old_versions_copy_transactions_across_a_restart() {
    let (kafka, source) = source_with("unused-old", 1);
    for (topic, versions) in [("old-2.4", KAFKA_2_4), ("old-1.1", KAFKA_1_1)] {
        write_transactions(&source, topic);
        let proxy = limited_to(&kafka, versions);
        let mut node = mirror(proxy.address(), topic).start();
        assert_mirrored(&source, &node, topic);
        node.kill();
        source.fill(topic, 100, 100);
        node.start();
        assert_mirrored(&source, &node, topic);
    }
}

#[test]
fn a_recreated_topic_without_an_id_is_not_joined_to_the_old_copy() {
    let (kafka, source) = source_with("nameless", 1);
    source.producer(&[]).send("nameless", 0, ["original"]);
    let proxy = limited_to(&kafka, KAFKA_2_4);
    let mut node = mirror(proxy.address(), "nameless").start();
    assert_mirrored(&source, &node, "nameless");
    node.stop();

    source.delete_topic("nameless");
    source.create_topic("nameless", 1, &[]);
    let producer = source.producer(&[]);
    [1, 5].into_iter().for_each(|count| _ = producer.send("nameless", 0, numbered(count)));
    node.start();
    node.wait_for_status("nameless", 0, |status| {
        status.is("FAILED") && status.error_has("other records")
    });
    assert_eq!(node.client().read("nameless", 0, Isolation::Uncommitted).values(), ["original"]);
}
