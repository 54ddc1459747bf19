//! The one thread that owns the mirrors' state. No record passes through it.
//!
//! Every event takes the same course: decide on changes, store them, apply them, and then bring the
//! topics and shards in line with the state. That last step can be repeated, and is after a restart.

mod describe;
mod placement;
mod source;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kmirror_io::mailbox::{self, Receiver, Sender};
use placement::Placement;
use source::{Observation, Watched};

use crate::config::{MirrorConfig, Pattern};
use crate::destination::{Destination, TopicSpec};
use crate::fetcher::{Command, Finding, Report};
use crate::log::LogError;
use crate::protocol::admin::{AdminCall, DescribeMirrors, Refusal, to_json};
use crate::server::AdminRequest;
use crate::state::{Change, PartitionState, Seed, State, Subscription};
use crate::sync::topics;

/// The mirror that a node is started with.
pub const DEFAULT_MIRROR: &str = "default";
/// How soon a step that has failed is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// What the coordinator hears from the shards.
pub struct Inputs {
    pub reports: Receiver<Report>,
    pub requests: Receiver<AdminRequest>,
}

pub struct Coordinator<D> {
    node_id: i32,
    refresh_interval: Duration,
    destination: D,
    state: State,
    sources: BTreeMap<Arc<str>, Watched>,
    observations: (Sender<Observation>, Receiver<Observation>),
    placement: Placement,
    /// Why the topics and shards are not in line with the state.
    unsettled: Option<String>,
}

impl<D: Destination> Coordinator<D> {
    pub fn new(
        node_id: i32,
        refresh_interval: Duration,
        destination: D,
        state: State,
        shards: Vec<Sender<Command>>,
    ) -> Self {
        Self {
            node_id,
            refresh_interval,
            destination,
            state,
            sources: BTreeMap::new(),
            observations: mailbox::bounded(16),
            placement: Placement::new(shards),
            unsettled: None,
        }
    }

    /// Creates the default mirror. If it exists, takes over only what differs from the last start,
    /// so that a corrected address counts and a plain restart undoes nothing.
    pub async fn seed(&mut self, seed: Seed) -> Result<(), LogError> {
        let mut mirror = self.state.mirrors.get(DEFAULT_MIRROR).cloned().unwrap_or_default();
        let last = mirror.seed.replace(seed.clone());
        if last.as_ref() == Some(&seed) {
            return Ok(());
        }
        if last.as_ref().is_none_or(|last| last.config != seed.config) {
            let pinned =
                MirrorConfig::new(&seed.config).ok().and_then(|config| config.source_cluster_id);
            let has_copy = self.state.topics_of(DEFAULT_MIRROR).next().is_some();
            mirror.source_cluster_id = mirror.source_cluster_id.filter(|_| has_copy).or(pinned);
            mirror.config = seed.config;
        }
        match (seed.topics, last) {
            (None, None) => mirror.subscriptions = vec![Subscription { topics: Pattern::all() }],
            (Some(topics), last)
                if last.as_ref().and_then(|last| last.topics.as_ref()) != Some(&topics) =>
            {
                mirror.subscriptions = vec![Subscription { topics }];
            }
            _ => {}
        }
        self.commit(vec![Change::Mirror(DEFAULT_MIRROR.into(), Some(mirror))]).await
    }

    /// Works until `stop` is ready. The step that is under way is finished first.
    pub async fn run(&mut self, mut inputs: Inputs, stop: impl Future<Output = ()>) {
        let mut stop = std::pin::pin!(stop);
        let mut retries = tokio::time::interval(RETRY_INTERVAL);
        retries.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        self.settle().await;
        loop {
            tokio::select! {
                () = &mut stop => return,
                observation = self.observations.1.receive() => self.handle_observation(observation).await,
                first = inputs.reports.receive() => {
                    // One sync serves all that have come together.
                    let reports = std::iter::once(first).chain(std::iter::from_fn(|| inputs.reports.try_receive()));
                    self.handle_reports(reports.collect()).await;
                }
                request = inputs.requests.receive() => request.reply.send(self.handle_request(request.key, &request.body).await),
                _ = retries.tick(), if self.unsettled.is_some() => self.settle().await,
            }
        }
    }

    /// Stores `changes` and applies them.
    async fn commit(&mut self, changes: Vec<Change>) -> Result<(), LogError> {
        self.destination.store(&changes).await?;
        changes.into_iter().for_each(|change| self.state.apply(change));
        Ok(())
    }

    /// Brings the sources, topics and shards in line with the state.
    async fn settle(&mut self) {
        self.watch_sources();
        let specs = self.state.topics.iter().map(|(name, topic)| TopicSpec {
            name: Arc::clone(name),
            id: topic.topic_id,
            partitions: topic.partitions,
        });
        let created = self.destination.ensure_topics(specs.collect()).await;
        let placed = self.place_partitions().await;
        let unsettled = created.and(placed).err().map(|error| error.to_string());
        if let Some(error) = unsettled.as_ref().filter(|_| self.unsettled.is_none()) {
            tracing::error!("{error}");
        }
        self.unsettled = unsettled;
    }

    async fn handle_observation(&mut self, Observation { mirror, serial, view }: Observation) {
        let Some(watched) =
            self.sources.get_mut(&mirror).filter(|watched| watched.serial == serial)
        else {
            return;
        };
        let view = match view {
            Ok(view) => view,
            Err(error) => {
                return watched.set_error(Some(format!("cannot reach the source at {error}")));
            }
        };
        let plan = topics::plan(&self.state, &mirror, &self.state.mirrors[&mirror], &view);
        let changed = !plan.changes.is_empty();
        let stored = if changed { self.commit(plan.changes).await } else { Ok(()) };
        let watched = self.sources.get_mut(&mirror).expect("it was there a moment ago");
        watched.skipped = plan.skipped;
        // A topic that cannot be added yet must not stop the others, but nothing is fetched from a
        // cluster whose ID is not on record.
        if self.state.mirrors[&mirror].source_cluster_id.as_ref() == Some(&view.cluster_id) {
            watched.publish(view);
        }
        watched.set_error(plan.mismatch.or(stored.as_ref().err().map(ToString::to_string)));
        if stored.is_err() {
            watched.source.refresh.notify_one();
        } else if changed {
            self.settle().await;
        }
    }

    async fn handle_reports(&mut self, reports: Vec<Report>) {
        let (mut records, mut replies) = (HashMap::new(), Vec::new());
        for Report { partition, generation, finding } in reports {
            let known = self
                .state
                .partition(&partition)
                .filter(|(_, record)| record.state == PartitionState::Mirroring);
            let Some((key, record)) =
                known.filter(|_| self.placement.is_current(&partition, generation))
            else {
                continue;
            };
            let record = match finding {
                Finding::Failed(reason) => {
                    tracing::error!("mirror {}, {partition} has failed: {reason}", key.mirror);
                    record.failed(reason)
                }
                Finding::Overtaken(lost, reply) => {
                    tracing::warn!(
                        "mirror {}, {partition}: the source deleted the offsets {} to {} before they were copied",
                        key.mirror,
                        lost.start,
                        lost.end - 1
                    );
                    replies.push(reply);
                    record.with_loss(lost)
                }
            };
            records.insert(partition, Change::Partition(key.clone(), Some(record)));
        }
        // If this fails, the shard still shows why the partition stopped, and a restart finds it again.
        let stored = self
            .commit(records.into_values().collect())
            .await
            .inspect_err(|error| tracing::error!("{error}"));
        replies.into_iter().for_each(|reply| reply.send(stored.is_ok()));
        self.settle().await;
    }

    async fn handle_request(&mut self, key: i16, body: &[u8]) -> Bytes {
        match key {
            DescribeMirrors::KEY => {
                serve(body, async |call: DescribeMirrors| self.describe(call).await).await
            }
            _ => to_json(&Err::<(), _>(Refusal(format!(
                "this node does not know the admin call {key}"
            )))),
        }
    }
}

async fn serve<C: AdminCall>(
    body: &[u8],
    handle: impl AsyncFnOnce(C) -> Result<C::Response, Refusal>,
) -> Bytes {
    to_json(&match serde_json::from_slice(body) {
        Ok(call) => handle(call).await,
        Err(error) => Err(Refusal(format!("the request is malformed: {error}"))),
    })
}
