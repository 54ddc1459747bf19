use super::*;
use crate::protocol::admin::{Certificate, Description, SyncStatus};
use crate::state::LostRange;

const DAY: i64 = 24 * 3600;

fn row(topic: &str, partition: i32) -> Description {
    Description {
        mirror: "east".into(),
        topic: Some(topic.into()),
        partition: Some(partition),
        state: PartitionState::Mirroring,
        lag: Some(1),
        recovery_point_age_ms: Some(500),
        sync: SyncStatus {
            offset_sync_age_ms: Some(900),
            topics_sync_age_ms: Some(900),
            ..SyncStatus::default()
        },
        ..Description::default()
    }
}

fn node(free_bytes: u64) -> NodeReport {
    NodeReport {
        disk: Some(Disk { free_bytes, total_bytes: 100 << 30 }),
        metadata_refresh_ms: 5000,
        ..NodeReport::default()
    }
}

/// What is not ok, in 1970.
fn complaints(node: &NodeReport, rows: &[Description]) -> Vec<String> {
    let mirrors = Vec::from_iter((!rows.is_empty()).then(|| MirrorSummary::of(rows)));
    let findings = assess(node, &mirrors, Duration::from_secs(30), SystemTime::UNIX_EPOCH);
    let bad = findings.into_iter().filter(|it| it.verdict != Verdict::Ok);
    bad.map(|it| format!("{:?} {}: {}", it.verdict, it.subject, it.detail)).collect()
}

#[track_caller]
fn assert_complaints(found: Vec<String>, expected: &[&str]) {
    let fits = found.iter().zip(expected).all(|(found, start)| found.starts_with(start));
    assert!(fits && found.len() == expected.len(), "expected {expected:#?}, found {found:#?}");
}

#[test]
fn one_partition_decides_for_its_mirror_and_unknown_is_never_well() {
    let check = |change: fn(&mut Description), expected: &[&str]| {
        let mut rows = [row("orders", 0), row("orders", 1)];
        change(&mut rows[0]);
        assert_complaints(complaints(&node(50 << 30), &rows), expected);
    };
    check(|row| row.recovery_point_age_ms = Some(30_000), &[]);
    check(
        |row| row.recovery_point_age_ms = Some(30_001),
        &["Failed recovery point: 30.1 s old, and 30 s is allowed; orders-0 is the oldest"],
    );
    check(
        |row| row.recovery_point_age_ms = None,
        &["Failed recovery point: of unknown age; orders-0"],
    );
    check(|row| row.sync.offset_sync_age_ms = None, &["Failed group offsets: of unknown age"]);
    check(|row| (row.state, row.recovery_point_age_ms) = (PartitionState::Stopped, None), &[]);
    check(|row| row.sync.topics_sync_age_ms = Some(35_000), &[]);
    check(|row| row.sync.topics_sync_age_ms = Some(35_001), &["Failed topic list: 35.1 s old"]);
    check(
        |row| (row.state, row.topic) = (PartitionState::Stopped, Some("gone".into())),
        &["Warning topics: STOPPED, and not copied: gone"],
    );
    check(|row| row.state = PartitionState::Paused, &["Warning partitions: 1 of 2 PAUSED"]);
    check(
        |row| (row.state, row.error_message) = (PartitionState::Failed, Some("why".into())),
        &["Failed partitions: orders-0: why"],
    );
    check(
        |row| (row.damaged, row.error_message) = (true, Some("why".into())),
        &["Failed partitions: orders-0: why"],
    );
    check(
        |row| (row.partition, row.error_message) = (None, Some("why".into())),
        &["Failed topics: orders: why"],
    );
    check(
        |row| (row.error_message, row.sync.sync_error) = (Some("why".into()), Some("why".into())),
        &["Warning error: orders-0: why"],
    );
    check(|row| row.sync.acl_sync_error = Some("why".into()), &["Warning ACLs: not synced: why"]);
    check(|row| row.lost_ranges = vec![LostRange { from: 1, to: 3 }], &["Warning lost offsets"]);
}

#[test]
fn a_node_that_copies_nothing_is_not_ready() {
    let stopped = Description { state: PartitionState::Stopped, ..row("orders", 0) };
    for rows in [&[][..], &[stopped]] {
        assert_complaints(complaints(&node(50 << 30), rows), &["Failed mirrors"]);
    }
    let empty = complaints(&node(50 << 30), &[Description::default()]);
    assert_complaints(
        empty,
        &[
            "Failed recovery point: of unknown age",
            "Failed group offsets: of unknown age",
            "Failed topic list: of unknown age",
        ],
    );
}

#[test]
fn disks_and_certificates_warn_before_they_fail() {
    let check = |node, expected| assert_complaints(complaints(&node, &[row("a", 0)]), expected);
    check(node(4 << 30), &["Warning disk: 4.0 GiB of 100.0 GiB free"]);
    check(node(900 << 20), &["Failed disk: 900.0 MiB"]);
    check(NodeReport::default(), &["Failed disk: the free space is unknown"]);
    let certificate = |days| Certificate { owner: format!("{days}"), expires_at: days * DAY };
    let with = |days: &[i64]| NodeReport {
        certificates: days.iter().copied().map(certificate).collect(),
        ..node(50 << 30)
    };
    check(with(&[90, 30]), &[]);
    check(
        with(&[90, 29, 0]),
        &["Failed certificates: that of 0", "Warning certificates: that of 29"],
    );
}

#[test]
fn ten_thousand_partitions_in_trouble_fit_on_a_screen() {
    let rows = (0..10_000).map(|number| Description {
        error_message: (number >= 9900).then(|| format!("error {number}")),
        ..row(&format!("topic-{number:04}"), 0)
    });
    let rows: Vec<_> = rows.collect();
    let found = complaints(&node(50 << 30), &rows);
    assert_eq!(found[3..], ["Warning error: and 97 more; `kmirror describe` has them"]);
    let summary = MirrorSummary::of(&rows);
    assert_eq!((summary.topic_count, summary.topics.len()), (10_000, 500));
    assert_eq!((&*summary.topics[0].0, &*summary.topics[100].0), ("topic-9900", "topic-0000"));
    assert_eq!((summary.totals.lag, summary.totals.with_errors), (Some(10_000), 100));
}
