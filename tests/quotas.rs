//! The source's client quotas.

use kmirror_harness::assert_mirrored;

use crate::fixtures::{mirror, source_with};

#[test]
fn a_source_quota_slows_the_copy_and_is_not_an_error() {
    let (kafka, source) = source_with("rationed", 1);
    // The node ID keeps the quota away from the nodes of other tests.
    let ids: Vec<_> = (0..32).map(|n| format!("broker-77-fetcher-{n}-mirror-default")).collect();
    source.set_fetch_quota(&ids, Some(100_000));
    source.fill("rationed", 1000, 10_000);
    let node = mirror(kafka.address(), "rationed")
        .set("node.id", "77")
        .monitored()
        .set_mirror("fetch.max.bytes", "100000")
        .start();

    let status = node.wait_for_status("rationed", 0, |status| status.note_has("quota"));
    assert!(status.is("MIRRORING") && status.error_message.is_none(), "{status:?}");
    assert!(status.lag > Some(0), "an empty, throttled answer is not the end: {status:?}");
    node.wait_for_status("rationed", 0, |now| now.destination_offset > status.destination_offset);
    let throttled = |side| {
        node.metric(&format!(
            r#"kmirror_throttled_seconds_total{{mirror="default",side="{side}"}}"#
        ))
    };
    assert!(throttled("source") > 0.0 && throttled("destination") == 0.0);

    source.set_fetch_quota(&ids, None);
    assert_mirrored(&source, &node, "rationed");
    node.wait_for_status("rationed", 0, |status| status.note.is_none());
}
