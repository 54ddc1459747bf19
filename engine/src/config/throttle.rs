//! The two keys of the throttle, which can be changed while the node runs.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::properties::list;

/// The node key: bytes a second.
pub const THROTTLED_RATE: &str = "mirror.replication.throttled.rate";
/// The topic key: which partitions count.
pub const THROTTLED_REPLICAS: &str = "mirror.replication.throttled.replicas";

pub fn parse_rate(text: &str) -> Result<u64, String> {
    text.parse()
        .ok()
        .filter(|&rate| rate > 0)
        .ok_or_else(|| format!("{text:?} is not a number of bytes a second, from 1 up"))
}

/// The partitions of a topic that the throttle applies to, each with the node on which it does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThrottledReplicas(Option<BTreeSet<(i32, i32)>>);

impl ThrottledReplicas {
    pub fn is_all(&self) -> bool {
        self.0.is_none()
    }

    pub fn contains(&self, partition: i32, node_id: i32) -> bool {
        self.0.as_ref().is_none_or(|replicas| replicas.contains(&(partition, node_id)))
    }
}

impl FromStr for ThrottledReplicas {
    type Err = String;

    /// An empty list throttles nothing.
    fn from_str(text: &str) -> Result<Self, String> {
        let replica = |item: &str| {
            let numbers = item.split_once(':').and_then(|(partition, node)| {
                partition.trim().parse().ok().zip(node.trim().parse().ok())
            });
            numbers.ok_or_else(|| {
                format!("{item:?} is not PARTITION:NODE; give a list of those, or *")
            })
        };
        Ok(Self(
            (text != "*")
                .then(|| list(text.trim_matches(['[', ']'])).map(replica).collect())
                .transpose()?,
        ))
    }
}
