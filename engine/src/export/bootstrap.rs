//! `bootstrap.checkpoint`: the records that a controller puts first in an empty metadata log.
//!
//! Kafka means the file for features and SCRAM users, but takes any record from it. That is the only
//! way to choose a topic's ID. Kafka 4.4 has another name for the file too, which harms older releases.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use bytes::Bytes;
use uuid::Uuid;

use super::error::Failure;
use super::partition::{Partition, batches};
use crate::acl::{Acl, Acls, Operation, Permission};
use crate::config::Properties;
use crate::id::Id;
use crate::protocol::RESOURCE_TOPIC;
use crate::protocol::metadata_log::{self as log, Hidden, MetadataRecord};
use crate::security::scram::Hash;
use crate::server::{UserError, Users};

/// The metadata version 3.9-IV0. No other feature is turned on, since 3.9 fails on any that it lacks.
const KAFKA_3_9: i16 = 21;
/// 4.4-IV1, the first in which the host of an ACL can be a range.
const HOST_RANGES: i16 = 32;
/// The broker finds the partition in whichever of its directories has it.
const UNASSIGNED_DIRECTORY: Id = Id(Uuid::from_u128(1));
const BATCH_RECORDS: usize = 1000;

pub(super) struct Bootstrap {
    node_id: i32,
    metadata_version: i16,
    records: Vec<MetadataRecord>,
}

impl Bootstrap {
    pub(super) fn new(node_id: i32) -> Self {
        Self { node_id, metadata_version: KAFKA_3_9, records: Vec::new() }
    }

    fn push(&mut self, record: impl Into<MetadataRecord>) {
        self.records.push(record.into());
    }

    pub(super) fn add_topic(
        &mut self,
        name: &str,
        topic_id: Id,
        config: &Properties,
        partitions: &[Partition],
    ) {
        self.push(log::Topic { name: name.into(), topic_id });
        for (key, value) in config.iter() {
            self.push(log::Config {
                resource_type: RESOURCE_TOPIC,
                resource_name: name.into(),
                name: key.into(),
                value: Some(value.into()),
            });
        }
        for partition in partitions {
            self.push(log::Partition {
                partition_id: partition.name.partition,
                topic_id,
                replicas: vec![self.node_id],
                isr: vec![self.node_id],
                removing_replicas: Vec::new(),
                adding_replicas: Vec::new(),
                leader: self.node_id,
                leader_epoch: partition.leader_epoch,
                partition_epoch: 0,
                directories: vec![UNASSIGNED_DIRECTORY],
                leader_recovery_state: 0,
                eligible_leader_replicas: Vec::new(),
                last_known_elr: Vec::new(),
            });
        }
    }

    /// It adds a note on those that only some releases understand.
    pub(super) fn add_acls(&mut self, acls: &Acls, notes: &mut Vec<String>) {
        // A controller stops at an ACL that it has already.
        let distinct: BTreeSet<_> = acls.iter().map(with_java_host).collect();
        for acl in &distinct {
            self.push(log::AccessControlEntry {
                id: Id::random(),
                resource_type: acl.resource as i8,
                resource_name: acl.name.to_string(),
                pattern_type: acl.matching as i8,
                principal: acl.principal.to_string(),
                host: acl.host.to_string(),
                operation: acl.operation as i8,
                permission_type: acl.permission as i8,
            });
        }
        let ranges = distinct.iter().filter(|acl| acl.host.contains('/'));
        match ranges.map(|acl| acl.permission).min() {
            None => {}
            Some(Permission::Allow) => notes.push(
                "an ACL allows a range of hosts, which has no effect before Kafka 4.4".into(),
            ),
            Some(Permission::Deny) => {
                self.metadata_version = HOST_RANGES;
                notes.push(
                    "an ACL denies a range of hosts, so it takes Kafka 4.4; older releases would \
                     let them in, and will not start"
                        .into(),
                );
            }
        }
        if distinct.iter().any(|acl| acl.operation == Operation::TwoPhaseCommit) {
            notes.push("an ACL is about TWO_PHASE_COMMIT, and Kafka 3.9 fails to list the ACLs while there is one".into());
        }
    }

    pub(super) fn add_user(&mut self, users: &Users, name: &str) -> Result<(), UserError> {
        for (mechanism, hash) in [(1, Hash::Sha256), (2, Hash::Sha512)] {
            let credential = users.stored(name, hash)?;
            self.push(log::UserScramCredential {
                name: name.into(),
                mechanism,
                salt: Hidden(credential.salt),
                stored_key: Hidden(credential.stored_key),
                server_key: Hidden(credential.server_key),
                iterations: credential.iterations as i32,
            });
        }
        Ok(())
    }

    /// A new producer with an old one's ID would have its writes dropped as duplicates.
    pub(super) fn skip_producer_ids(&mut self, next_producer_id: i64) {
        self.push(log::ProducerIds { broker_id: self.node_id, broker_epoch: 0, next_producer_id });
    }

    /// The file's contents. Each record is read back, since there is no second try once Kafka has it.
    pub(super) fn encode(self, now_ms: i64) -> Result<Vec<u8>, Failure> {
        let version = log::FeatureLevel {
            name: "metadata.version".into(),
            feature_level: self.metadata_version,
        };
        let encode = |record: MetadataRecord| {
            let value = record.encode();
            (MetadataRecord::decode(&value) == Ok(record))
                .then(|| (Bytes::new(), Some(value.into())).into())
                .ok_or(Failure::Unreadable)
        };
        let records = [version.into()].into_iter().chain(self.records).map(encode);
        Ok(batches(records.collect::<Result<_, _>>()?, BATCH_RECORDS, now_ms))
    }
}

/// A node compares addresses, but Kafka compares text with Java's, which has no `::`.
fn with_java_host(acl: &Acl) -> Acl {
    let Ok(address) = acl.host.parse::<Ipv6Addr>() else { return acl.clone() };
    let groups = address.segments().map(|group| format!("{group:x}"));
    Acl { host: groups.join(":").into(), ..acl.clone() }
}
