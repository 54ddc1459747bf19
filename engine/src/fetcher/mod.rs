//! The data path, from the source's brokers to the logs. Each shard runs one of these.
//!
//! - A `Router` holds one mirror's partitions on the shard, and puts each in the right lane.
//! - A `Lane` is one connection to one broker. Kafka answers one request at a time on a connection,
//!   so partitions with a backlog get lanes of their own and do not delay those that are live.
//! - `Progress` and `Session` decide, without I/O, where a partition belongs and what to ask for.

mod doubts;
mod followers;
mod lane;
mod lookup;
mod meter;
mod progress;
mod receive;
mod router;
mod session;
mod throttle;

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use kmirror_io::Pool;
use kmirror_io::mailbox::{Receiver, Reply, Sender};
pub use meter::Meter;
pub use progress::Status;
use router::Router;
pub use throttle::Throttle;
use tokio::sync::{Notify, watch};

use crate::client::{ClusterView, Credentials};
use crate::config::MirrorConfig;
use crate::id::{Id, TopicPartition};
use crate::log::Log;
use crate::state::Failure;

/// What the shards know of a mirror's source.
pub struct Source {
    pub mirror: Arc<str>,
    pub config: MirrorConfig,
    pub credentials: Credentials,
    /// The latest view, once its cluster ID has been checked and stored.
    pub view: watch::Receiver<Option<Arc<ClusterView>>>,
    /// Asks for a newer view.
    pub refresh: Arc<Notify>,
    pub meter: Arc<Meter>,
}

/// A partition for a shard to copy.
pub struct Assignment {
    pub partition: TopicPartition,
    /// Comes back in each report, so that one about an earlier assignment can be dropped.
    pub generation: u64,
    pub log: Arc<Log>,
    /// Nothing is copied from a topic that has the name and another ID.
    pub source_topic_id: Option<Id>,
    /// How long the source keeps tombstones, if it compacts the topic.
    pub tombstone_life_ms: Option<i64>,
    /// Whether the node's throttle applies.
    pub throttled: bool,
}

/// What the coordinator asks of a shard.
pub enum Command {
    /// Copies these partitions. A mirror has one `Source` until all its partitions are stopped.
    Start(Arc<Source>, Vec<Assignment>),
    /// Replies with how far each got. The next writer of each log finds nothing more appended to it.
    Stop(Vec<TopicPartition>, Reply<Vec<(TopicPartition, Status)>>),
    /// How far each partition is.
    Status(Reply<Vec<(TopicPartition, Status)>>),
    /// Which partition of each mirror is furthest behind.
    Laggards(Reply<Vec<Laggard>>),
    /// Stops every partition, and ends [`run`].
    Exit,
}

/// Of a mirror's partitions that are past their first copy, the one that was complete longest ago.
#[derive(Clone)]
pub struct Laggard {
    pub mirror: Arc<str>,
    pub partition: TopicPartition,
    /// It is unknown after a restart, until the partition has caught up.
    pub complete_at: Option<Instant>,
}

/// What a shard tells the coordinator.
pub struct Report {
    pub partition: TopicPartition,
    pub generation: u64,
    pub finding: Finding,
}

/// What a shard has found out about a partition.
pub enum Finding {
    /// It cannot go on without an operator.
    Failed(Failure),
    /// The source has deleted these offsets before they were copied. The shard skips them once the
    /// reply says that the loss is on record.
    Overtaken(Range<i64>, Reply<bool>),
}

/// What the fetchers of one shard share.
pub struct Shard {
    pub node_id: i32,
    /// The destination's.
    pub cluster_id: String,
    pub index: usize,
    pub pool: Pool,
    pub throttle: Arc<Throttle>,
    pub reports: Sender<Report>,
    /// Held by the one lane that may write a backlog while the node has live readers.
    pub backlog_turn: tokio::sync::Mutex<()>,
}

/// Serves the coordinator's commands until it says to exit.
pub async fn run(shard: Shard, mut commands: Receiver<Command>) {
    let shard = Rc::new(shard);
    let mut routers: HashMap<Arc<str>, Rc<Router>> = HashMap::new();
    loop {
        match commands.receive().await {
            Command::Start(source, assignments) => {
                let router = routers.entry(Arc::clone(&source.mirror));
                router.or_insert_with(|| Router::start(source, Rc::clone(&shard))).add(assignments);
            }
            Command::Stop(partitions, reply) => {
                let mut statuses = Vec::new();
                routers.retain(|_, router| {
                    statuses.extend(partitions.iter().filter_map(|partition| {
                        Some((partition.clone(), router.remove(partition)?))
                    }));
                    !router.is_empty()
                });
                reply.send(statuses);
            }
            Command::Status(reply) => reply
                .send(routers.values().flat_map(|router| router.status(Instant::now())).collect()),
            Command::Laggards(reply) => {
                reply.send(routers.values().filter_map(|router| router.laggard()).collect())
            }
            Command::Exit => return routers.values().for_each(|router| router.clear()),
        }
    }
}
