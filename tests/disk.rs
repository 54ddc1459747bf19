//! A disk that fills up.

use std::fs;
use std::io::ErrorKind;

use kmirror_harness::{Isolation, assert_mirrored};

use crate::fixtures::{mirror, source_with};

#[test]
fn a_full_disk_holds_the_copy_and_clears_by_itself() {
    let (kafka, source) = source_with("full", 1);
    source.fill("full", 100, 10_000);
    let mut node =
        mirror(kafka.address(), "full").set("log.segment.bytes", "4000000").small_disk(128).start();
    assert_mirrored(&source, &node, "full");

    let ballast = node.disk().join("ballast");
    let error = fs::write(&ballast, vec![0; 128 << 20]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull);
    source.fill("full", 1500, 10_000);
    let status = node.wait_for_status("full", 0, |status| status.error_has("disk is full"));
    assert!(status.is("MIRRORING") && status.lag != Some(0), "{status:?}");
    node.wait_for_log("disk is full");
    let held = node.client().read("full", 0, Isolation::Committed).records;
    assert!(held.len() >= 100);
    assert!(source.read("full", 0, Isolation::Committed).records.starts_with(&held));

    fs::remove_file(ballast).unwrap();
    assert_mirrored(&source, &node, "full");
    node.wait_for_status("full", 0, |status| status.error_message.is_none());
    node.stop();
}
