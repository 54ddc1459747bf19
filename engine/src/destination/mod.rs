//! Where the copy lives. The coordinator talks to a [`Destination`] and never asks which kind it is.

mod catalog;
pub mod kafka;
mod offsets;
mod standalone;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use catalog::{Catalog, Topic};
pub use offsets::{Commit, Held, OffsetKey};
#[cfg(any(test, feature = "internals"))]
pub use standalone::fuzz;
pub use standalone::{GroupOffsets, Standalone};

use crate::acl::{Acls, Claim};
use crate::config::{Pattern, Properties};
use crate::id::{Id, TopicPartition};
use crate::log::{Log, LogError, Loss, Outline};
use crate::protocol::admin::{AdminCall, Refusal, TakeSnapshot, TakenSnapshot};
use crate::state::{Change, CutOrder};

/// Why a change was not stored. It can be decided on anew.
pub const CONFLICT: &str = "another node has changed the same thing at the same moment; try again";
/// Why no ACL is copied. Waiting does not cure it.
pub const NO_AUTHORIZER: &str = "the destination has no authorizer, so nothing there is restricted";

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

/// What the state wants of a mirror's topic.
#[derive(Clone, Debug, PartialEq)]
pub struct Wish {
    /// With the source's settings.
    pub spec: TopicSpec,
    /// Whether a failover has been asked for.
    pub is_ending: bool,
    /// Whether every partition is STOPPED. From then on, its settings are its own.
    pub failed_over: bool,
    /// The settings that are not copied.
    pub excluded: Option<Pattern>,
}

/// What the coordinator needs from the cluster that holds the copy.
///
/// The methods that have a body are about brokers and nodes that work on their own. A destination that
/// is one node has none.
pub trait Destination: Clone + 'static {
    /// How long a command waits without progress for what the destination does in the background.
    const PATIENCE: Duration = Duration::ZERO;
    const TAKES_TRANSACTIONS: bool = false;
    /// Whether others can write to `__mirror_state`.
    const SHARES_STATE: bool = false;

    /// Waits until the catalog may have changed, or there is news.
    async fn changed(&self) {
        std::future::pending().await
    }

    /// Reads what other nodes have stored so far.
    async fn refresh(&self) {}

    /// The changes to the state that others have made since the last call.
    fn take_news(&self) -> Vec<Change> {
        Vec::new()
    }

    /// Why a partition is not yet as its topic's [`Wish`] has it, or is at risk.
    fn delay(&self, _: &TopicPartition) -> Option<String> {
        None
    }

    /// Whether a failover has no copy of a partition to end, and never will. `is_uncut` says that the
    /// partition was there before its mirror, and has not been prepared.
    fn has_no_copy(&self, _: &TopicPartition, _is_uncut: bool) -> bool {
        false
    }

    /// The node that takes the commands and syncs the metadata, unless it is this one.
    fn chief(&self) -> Option<i32> {
        None
    }

    fn other_nodes(&self) -> Vec<i32> {
        Vec::new()
    }

    /// Makes a call to one of [`Destination::other_nodes`].
    async fn ask_node<C: AdminCall>(
        &self,
        id: i32,
        _: &C,
    ) -> Result<Result<C::Response, Refusal>, String> {
        Err(format!("there is no node {id}"))
    }

    /// The Kafka cluster whose brokers have the copies, for any thread.
    fn cluster(&self) -> Option<kafka::Guest> {
        None
    }

    /// Takes a short step in renewing what would expire, and removing what is of no more use. Asked
    /// often enough, it makes a round in each `period`.
    async fn keep_records(&self, _period: Duration, _is_copy: impl Fn(&TopicPartition) -> bool) {}

    /// Tries again to open the damaged logs of `partitions`. If `afresh`, it moves their files away
    /// first, and returns where to.
    async fn reopen(
        &self,
        _: Vec<TopicPartition>,
        _afresh: bool,
    ) -> Result<Vec<PathBuf>, LogError> {
        Ok(Vec::new())
    }

    /// Sets the files of a clone aside. The state must not change meanwhile.
    async fn take_snapshot(&self, _: TakeSnapshot) -> Result<TakenSnapshot, Refusal> {
        Err(Refusal(
            "this node has joined a Kafka cluster, whose brokers hold the copy, so it has nothing to clone. \
             For a drill, mirror that cluster to a standalone node and clone that one"
                .into(),
        ))
    }

    /// The topics as of now.
    fn catalog(&self) -> Arc<Catalog>;

    /// Writes `changes` to `__mirror_state`, all or none.
    async fn append_state(&self, changes: &[Change]) -> Result<(), LogError>;

    /// Makes all that has been written to `__mirror_state` durable.
    async fn sync_state(&self) -> Result<(), LogError>;

    /// Takes the wishes for all mirrors' topics. A new topic can get another ID than the one wished for.
    async fn hold_copies(&self, wishes: Vec<Wish>) -> Result<(), LogError>;

    /// Those of `partitions` whose logs can be read, as they are now.
    async fn outlines(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<HashMap<TopicPartition, Outline>, LogError>;

    /// What a cut of each partition would remove. It counts records in `budget` bytes of each.
    async fn measure_cuts(
        &self,
        cuts: Vec<(TopicPartition, Option<i64>)>,
        budget: usize,
    ) -> Result<Vec<Option<Loss>>, LogError>;

    /// Saves and cuts. It is asked again for each that is not done, and then told so by an empty list.
    async fn cut(&self, orders: Vec<(TopicPartition, CutOrder)>) -> Vec<Result<(), LogError>>;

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

    /// The groups for which a mirror has committed.
    fn mirrored_groups(&self) -> Vec<Arc<str>>;

    /// Lets go of what mirrors have committed for `groups` on `topics`.
    async fn forget_groups(
        &self,
        groups: Vec<Arc<str>>,
        topics: HashSet<Arc<str>>,
    ) -> Result<(), LogError>;

    /// The ACLs as of now.
    fn acls(&self) -> Arc<Acls>;

    /// Makes (`true`) and gives up (`false`) claims, all or none, and writes only differences.
    async fn change_acls(&self, changes: Vec<(Claim, bool)>) -> Result<(), LogError>;

    /// Waits until `logs` are as safe as this destination can make them, and says how that went for each.
    async fn wait_for_replicas(&self, logs: Vec<Arc<Log>>) -> Vec<Result<(), String>>;

    /// Lets producers write to `logs`, and returns how that went for each.
    async fn open_for_writes(&self, logs: Vec<Arc<Log>>) -> Vec<Result<(), LogError>>;

    /// Refuses producers, and waits for the writes that are under way.
    async fn close_for_writes(&self, partitions: &[TopicPartition]);

    /// Frees whatever has been kept back for a failover, and makes safe what has been copied.
    async fn prepare_failover(&self);

    /// A producer ID that has never been handed out, and that no log holds.
    async fn next_producer_id(&mut self) -> Result<i64, LogError>;
}
