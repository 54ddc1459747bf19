//! The layout of each record, after the schemas in `common/metadata` of kafka-metadata's jar.

use super::field::{Field, Flaw, Hidden, Reader, Unless, layouts, put_tags, tagged};
use crate::id::Id;

layouts! {
    /// A listener of a broker.
    BrokerEndpoint {
        name: String,
        host: String,
        port: u16,
        security_protocol: i16,
    }

    /// The levels of a feature that a broker can work with.
    BrokerFeature {
        name: String,
        min_supported_version: i16,
        max_supported_version: i16,
    }

    /// Replaces all that is known about a broker.
    RegisterBroker {
        broker_id: i32,
        is_migrating_zk_broker: bool [since 2],
        incarnation_id: Id,
        broker_epoch: i64,
        endpoints: Vec<BrokerEndpoint>,
        features: Vec<BrokerFeature>,
        rack: Option<String>,
        fenced: bool,
        in_controlled_shutdown: bool [since 1],
    } + tagged {
        0 log_dirs: Vec<Id>,
        /// `None` until the broker has said.
        1 cordoned_log_dirs: Option<Vec<Id>>,
    }

    UnregisterBroker {
        broker_id: i32,
        broker_epoch: i64,
    }

    /// What is `None` stays as it was.
    BrokerRegistrationChange {
        broker_id: i32,
        broker_epoch: i64,
    } + tagged {
        0 fenced: Option<bool>,
        /// Only a new registration ends a controlled shutdown, so `false` changes nothing.
        1 in_controlled_shutdown: bool,
        2 log_dirs: Option<Vec<Id>>,
        3 cordoned_log_dirs: Option<Vec<Id>>,
    }

    Topic {
        name: String,
        topic_id: Id,
    }

    RemoveTopic {
        topic_id: Id,
    }

    /// Replaces all that is known about a partition.
    Partition {
        partition_id: i32,
        topic_id: Id,
        replicas: Vec<i32>,
        isr: Vec<i32>,
        removing_replicas: Vec<i32>,
        adding_replicas: Vec<i32>,
        /// -1 if there is none.
        leader: i32,
        leader_epoch: i32,
        partition_epoch: i32,
        directories: Vec<Id> [since 1],
    } + tagged {
        0 leader_recovery_state: i8,
        1 eligible_leader_replicas: Vec<i32>,
        2 last_known_elr: Vec<i32>,
    }

    /// What is `None` stays as it was. The partition epoch goes up by one.
    PartitionChange {
        partition_id: i32,
        topic_id: Id,
    } + tagged {
        0 isr: Option<Vec<i32>>,
        /// Any value raises the leader epoch by one, even the same leader, or -1 for none.
        1 leader: Option<i32> [as Unless<-2>],
        2 replicas: Option<Vec<i32>>,
        3 removing_replicas: Option<Vec<i32>>,
        4 adding_replicas: Option<Vec<i32>>,
        5 leader_recovery_state: Option<i8> [as Unless<-1>],
        6 eligible_leader_replicas: Option<Vec<i32>>,
        7 last_known_elr: Option<Vec<i32>>,
        8 directories: Option<Vec<Id>>,
    }

    /// Empties both lists of eligible leaders, and raises the epoch of each partition that had any.
    ClearElr {
        /// Empty for every topic.
        topic_name: String,
    }

    Config {
        resource_type: i8,
        resource_name: String,
        name: String,
        /// `None` removes the setting. A broker's can be a password.
        value: Option<String>,
    }

    FeatureLevel {
        name: String,
        feature_level: i16,
    }

    /// The records that follow take effect at `EndTransaction`, or never.
    BeginTransaction {} + tagged {
        0 name: Option<String>,
    }

    EndTransaction {}

    AbortTransaction {} + tagged {
        0 reason: Option<String>,
    }

    AccessControlEntry {
        id: Id,
        resource_type: i8,
        resource_name: String,
        pattern_type: i8,
        principal: String,
        host: String,
        operation: i8,
        permission_type: i8,
    }

    RemoveAccessControlEntry {
        id: Id,
    }

    UserScramCredential {
        name: String,
        mechanism: i8,
        salt: Hidden,
        stored_key: Hidden,
        server_key: Hidden,
        iterations: i32,
    }

    RemoveUserScramCredential {
        name: String,
        mechanism: i8,
    }

    /// A broker has been given the producer IDs up to `next_producer_id`.
    ProducerIds {
        broker_id: i32,
        broker_epoch: i64,
        next_producer_id: i64,
    }
}
