//! Where the copy lives. The coordinator talks to a [`Destination`] and never asks which kind it is.

mod catalog;
mod offsets;
mod standalone;

use std::collections::HashMap;
use std::sync::Arc;

pub use catalog::{Catalog, Topic};
pub use offsets::{Commit, Held, OffsetKey};
pub use standalone::{GroupOffsets, Standalone};

use crate::acl::{Acls, Claim};
use crate::config::Properties;
use crate::id::{Id, TopicPartition};
use crate::log::{Log, LogError};
use crate::state::Change;

/// A topic that should exist, with at least this many partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicSpec {
    pub name: Arc<str>,
    pub id: Id,
    pub partitions: i32,
    pub config: Properties,
    /// The topic config `mirror.name`.
    pub mirror_name: Option<String>,
}

/// What the coordinator needs from the cluster that holds the copy.
pub trait Destination: 'static {
    /// The topics as of now.
    fn catalog(&self) -> Arc<Catalog>;

    /// Writes `changes` to `__mirror_state`, all or none.
    async fn append_state(&self, changes: &[Change]) -> Result<(), LogError>;

    /// Makes all that has been written to `__mirror_state` durable.
    async fn sync_state(&self) -> Result<(), LogError>;

    /// Makes topics as `specs` say, and writes only differences. A partition that cannot be opened has
    /// its error in the catalog, and is tried again at the next call.
    async fn ensure_topics(&self, specs: Vec<TopicSpec>) -> Result<(), LogError>;

    /// Deletes topics with their records and group offsets. Their IDs are never used again.
    async fn delete_topics(&self, specs: Vec<TopicSpec>) -> Result<(), LogError>;

    /// What is committed for each of `keys`.
    async fn held_offsets(&self, keys: &[OffsetKey]) -> Vec<Held>;

    /// Stores each commit, unless what is held for its key has changed from what is given.
    async fn replace_offsets(&self, writes: Vec<(OffsetKey, Held, Commit)>)
    -> Result<(), LogError>;

    /// Moves the commits that are above these offsets down to them. They then count as a mirror's.
    async fn lower_offsets(&self, ends: HashMap<TopicPartition, i64>) -> Result<(), LogError>;

    /// The ACLs as of now.
    fn acls(&self) -> Arc<Acls>;

    /// Makes (`true`) and gives up (`false`) claims, all or none, and writes only differences.
    async fn change_acls(&self, changes: Vec<(Claim, bool)>) -> Result<(), LogError>;

    /// Waits until `logs` are as safe as this destination can make them. A log for which that fails
    /// says why in [`Log::sync_error`].
    async fn wait_for_replicas(&self, logs: Vec<Arc<Log>>);

    /// Lets producers write to `logs`, and returns how that went for each.
    async fn open_for_writes(&self, logs: Vec<Arc<Log>>) -> Vec<Result<(), LogError>>;

    /// Refuses producers, and waits for the writes that are under way.
    async fn close_for_writes(&self, logs: Vec<Arc<Log>>);

    /// Frees whatever has been kept back for a failover.
    async fn prepare_failover(&self);

    /// A producer ID that has never been handed out, and that no log holds.
    async fn next_producer_id(&mut self) -> Result<i64, LogError>;
}
