//! The node's part of a clone. The call names no path, and its answer holds no record.

use serde::{Deserialize, Serialize};

use super::Outcome;

/// Has a standalone node link its files into a directory inside its own. Only a process on that machine
/// that can read the node's directory gets at them. If none does within a minute, they are removed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TakeSnapshot {
    /// Takes the segments below each log's start too.
    pub with_hidden: bool,
    /// Only say what it would hold.
    pub dry_run: bool,
}

/// Where a snapshot is, and what the node knew when it took it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TakenSnapshot {
    pub(crate) cluster_id: String,
    /// The node's data directory.
    pub(crate) directory: String,
    /// A dry run has none.
    pub(crate) id: Option<crate::id::Id>,
    pub(crate) with_hidden: bool,
    /// Whether the node enforces its ACLs.
    pub(crate) guarded: bool,
    /// The addresses in its `advertised.listeners`.
    pub(crate) advertised: Vec<String>,
    pub(crate) topics: usize,
    pub(crate) partitions: usize,
    pub(crate) sealed_bytes: u64,
    pub(crate) active_bytes: u64,
    pub(crate) hidden: Vec<Undeleted>,
    /// What a failover of the node itself would have come to.
    pub(crate) failovers: Vec<MirrorOutcome>,
}

/// Offsets below a partition's log start that its clone has back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Undeleted {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: i32,
    /// The clone's log start.
    pub from: i64,
    /// The node's log start.
    pub until: i64,
}

/// The failover of one mirror in a clone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MirrorOutcome {
    /// The mirror's name.
    pub mirror: String,
    /// What the failover has done.
    #[serde(flatten)]
    pub outcome: Outcome,
}
