//! The bytes here come from the `MetadataRecordSerde` of Kafka 4.4.0.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use proptest::prelude::*;
use uuid::Uuid;

use super::*;
use crate::id::Id;

const ID: Id = Id(Uuid::from_u128(7));

fn bytes(base64: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(base64).unwrap()
}

#[track_caller]
fn assert_reads(base64: &str, record: impl Into<MetadataRecord>) {
    assert_eq!(MetadataRecord::decode(&bytes(base64)), Ok(record.into()));
}

#[track_caller]
fn assert_reads_and_writes(base64: &str, record: impl Into<MetadataRecord>) {
    let record = record.into();
    assert_eq!(record.encode(), bytes(base64));
    assert_reads(base64, record);
}

#[test]
fn registrations_are_kafkas() {
    let latest = RegisterBroker {
        broker_id: 1,
        is_migrating_zk_broker: false,
        incarnation_id: ID,
        broker_epoch: 2,
        endpoints: vec![BrokerEndpoint {
            name: "L".into(),
            host: "h".into(),
            port: 40000,
            security_protocol: 3,
        }],
        features: vec![BrokerFeature {
            name: "f".into(),
            min_supported_version: 4,
            max_supported_version: 5,
        }],
        rack: Some("r".into()),
        fenced: true,
        in_controlled_shutdown: true,
        log_dirs: vec![ID],
        cordoned_log_dirs: Some(vec![]),
    };
    let old = RegisterBroker { log_dirs: vec![], cordoned_log_dirs: None, ..latest.clone() };
    assert_reads_and_writes(
        "AQAEAAAAAQAAAAAAAAAAAAAAAAAAAAAHAAAAAAAAAAICAkwCaJxAAAMAAgJmAAQABQACcgEBAgARAgAAAAAAAAAAAAAAAAAAAAcBAQE=",
        latest,
    );
    assert_reads(
        "AQABAAAAAQAAAAAAAAAAAAAAAAAAAAcAAAAAAAAAAgICTAJonEAAAwACAmYABAAFAAJyAQEA",
        old.clone(),
    );
    assert_reads(
        "AQAAAAAAAQAAAAAAAAAAAAAAAAAAAAcAAAAAAAAAAgICTAJonEAAAwACAmYABAAFAAJyAQA=",
        RegisterBroker { in_controlled_shutdown: false, ..old },
    );
    assert_reads_and_writes(
        "AQEAAAAAAQAAAAAAAAACAA==",
        UnregisterBroker { broker_id: 1, broker_epoch: 2 },
    );
}

#[test]
fn changes_to_registrations_are_kafkas() {
    let fence = |fenced| BrokerRegistrationChange {
        broker_id: 1,
        broker_epoch: 2,
        fenced: Some(fenced),
        in_controlled_shutdown: false,
        log_dirs: None,
        cordoned_log_dirs: None,
    };
    assert_reads("AQcAAAAAAQAAAAAAAAACAA==", fence(true));
    assert_reads("AQgAAAAAAQAAAAAAAAACAA==", fence(false));
    let all = BrokerRegistrationChange {
        in_controlled_shutdown: true,
        log_dirs: Some(vec![ID]),
        cordoned_log_dirs: Some(vec![]),
        ..fence(false)
    };
    assert_reads_and_writes("AREDAAAAAQAAAAAAAAACBAAB/wEBAQIRAgAAAAAAAAAAAAAAAAAAAAcDAQE=", all);
}

#[test]
fn partitions_are_kafkas() {
    let old = Partition {
        partition_id: 1,
        topic_id: ID,
        replicas: vec![2],
        isr: vec![3],
        removing_replicas: vec![4],
        adding_replicas: vec![5],
        leader: 6,
        leader_epoch: 7,
        partition_epoch: 8,
        directories: vec![],
        leader_recovery_state: 1,
        eligible_leader_replicas: vec![],
        last_known_elr: vec![],
    };
    assert_reads(
        "AQMAAAAAAQAAAAAAAAAAAAAAAAAAAAcCAAAAAgIAAAADAgAAAAQCAAAABQAAAAYAAAAHAAAACAEAAQE=",
        old.clone(),
    );
    let latest = Partition {
        directories: vec![ID],
        eligible_leader_replicas: vec![9],
        last_known_elr: vec![10],
        ..old
    };
    assert_reads_and_writes(
        "AQMCAAAAAQAAAAAAAAAAAAAAAAAAAAcCAAAAAgIAAAADAgAAAAQCAAAABQAAAAYAAAAHAAAACAIAAAAAAAAAAAAAAAAAAAAHAwABAQEFAgAAAAkCBQIAAAAK",
        latest,
    );
}

#[test]
fn changes_to_partitions_are_kafkas() {
    let nothing = PartitionChange {
        partition_id: 1,
        topic_id: ID,
        isr: None,
        leader: None,
        replicas: None,
        removing_replicas: None,
        adding_replicas: None,
        leader_recovery_state: None,
        eligible_leader_replicas: None,
        last_known_elr: None,
        directories: None,
    };
    assert_reads("AQUAAAAAAQAAAAAAAAAAAAAAAAAAAAcA", nothing.clone());
    let all = PartitionChange {
        isr: Some(vec![]),
        leader: Some(-1),
        replicas: Some(vec![2]),
        removing_replicas: Some(vec![3]),
        adding_replicas: Some(vec![4]),
        leader_recovery_state: Some(0),
        eligible_leader_replicas: Some(vec![5]),
        last_known_elr: Some(vec![6]),
        directories: Some(vec![ID]),
        ..nothing
    };
    assert_reads_and_writes(
        "AQUCAAAAAQAAAAAAAAAAAAAAAAAAAAcJAAEBAQT/////AgUCAAAAAgMFAgAAAAMEBQIAAAAEBQEABgUCAAAABQcFAgAAAAYIEQIAAAAAAAAAAAAAAAAAAAAH",
        all,
    );
}

#[test]
fn the_small_records_are_kafkas() {
    let check = assert_reads_and_writes;
    check("ARQAAA==", MetadataRecord::Other);
    check("AQIAAnQAAAAAAAAAAAAAAAAAAAAHAA==", Topic { name: "t".into(), topic_id: ID }.into());
    check("AQkAAAAAAAAAAAAAAAAAAAAABwA=", RemoveTopic { topic_id: ID }.into());
    check("ARwAAnQA", ClearElr { topic_name: "t".into() }.into());
    let config =
        Config { resource_type: 2, resource_name: "t".into(), name: "k".into(), value: None };
    check("AQQAAgJ0AmsAAA==", config.into());
    check("AQwAAmYAFQA=", FeatureLevel { name: "f".into(), feature_level: 21 }.into());
    check("ARcAAQACAm4=", BeginTransaction { name: Some("n".into()) }.into());
    check("ARgAAA==", EndTransaction {}.into());
    check("ARkAAA==", AbortTransaction { reason: None }.into());
    let ids = ProducerIds { broker_id: 1, broker_epoch: 2, next_producer_id: 3 };
    check("AQ8AAAAAAQAAAAAAAAACAAAAAAAAAAMA", ids.into());
}

#[test]
fn acls_and_users_are_kafkas() {
    let acl = AccessControlEntry {
        id: ID,
        resource_type: 2,
        resource_name: "t".into(),
        pattern_type: 3,
        principal: "User:a".into(),
        host: "*".into(),
        operation: 4,
        permission_type: 5,
    };
    assert_reads_and_writes("ARIAAAAAAAAAAAAAAAAAAAAABwICdAMHVXNlcjphAioEBQA=", acl);
    assert_reads_and_writes("ARMAAAAAAAAAAAAAAAAAAAAABwA=", RemoveAccessControlEntry { id: ID });
    let [salt, stored_key, server_key] = [2, 3, 4].map(|byte| Hidden(vec![byte]));
    let user = UserScramCredential {
        name: "a".into(),
        mechanism: 1,
        salt,
        stored_key,
        server_key,
        iterations: 4096,
    };
    assert_reads_and_writes("AQsAAmEBAgICAwIEAAAQAAA=", user);
    let removal = RemoveUserScramCredential { name: "a".into(), mechanism: 1 };
    assert_reads_and_writes("ARYAAmEBAA==", removal);
}

#[test]
fn an_unknown_tag_is_skipped_and_an_unknown_version_is_not() {
    let tagged = MetadataRecord::decode(&[1, 23, 0, 2, 0, 2, 2, b'n', 99, 1, 0xff]);
    assert_eq!(tagged, Ok(BeginTransaction { name: Some("n".into()) }.into()));
    let newer = MetadataRecord::decode(&[1, 23, 1, 0]).unwrap_err();
    assert!(newer.0.contains("version 1 of metadata record 23: it is newer"), "{newer}");
}

proptest! {
    #![proptest_config(crate::seeded(5000))]

    #[test]
    fn any_bytes_give_an_error_or_a_record_that_can_be_written(
        kind in 0..30_u8,
        version in 0..5_u8,
        body in prop::collection::vec(prop_oneof![4 => 0..3_u8, 1 => any::<u8>()], 0..100),
    ) {
        if let Ok(record) = MetadataRecord::decode(&[&[1, kind, version][..], &body].concat()) {
            prop_assert_eq!(MetadataRecord::decode(&record.encode()), Ok(record));
        }
    }
}
