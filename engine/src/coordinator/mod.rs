//! The one thread that owns the mirrors' state. No record passes through it.
//!
//! Every event takes the same course: decide on changes, store them, apply them, and then settle,
//! which brings the topics, logs and shards in line with the state. Settling can be repeated, and is
//! after a restart, so no step depends on having seen the one before.
//!
//! Each request is a task, and holds the coordinator's lock except while it waits for a source. So a
//! source that is gone never holds up a failover.

mod acls;
mod add;
mod admin;
mod cutover;
mod cuts;
mod describe;
mod groups;
mod own_topics;
mod placement;
mod promote;
mod recover;
mod secrets;
mod source;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kmirror_io::Pool;
use kmirror_io::mailbox::{self, Receiver, Sender};
use placement::Placement;
use source::{Observation, Watched};
use tokio::sync::Mutex;

use crate::config::NodeConfig;
use crate::destination::{Destination, TopicSpec};
use crate::fetcher::{Command, Finding, Report, Throttle};
use crate::id::{TopicPartition, is_internal};
use crate::log::LogError;
use crate::protocol::admin::Refusal;
use crate::server::Request;
use crate::state::{Change, Event, PartitionState, Seed, State};
use crate::{clock, crash};

/// How soon a step that has failed is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// How often group offsets that wait for the copy are looked at.
const OFFSETS_INTERVAL: Duration = Duration::from_millis(250);

/// What the coordinator hears from the shards.
pub struct Inputs {
    pub reports: Receiver<Report>,
    pub requests: Receiver<Request>,
}

/// What the coordinator works with.
pub struct Surroundings {
    pub config: NodeConfig,
    pub throttle: Arc<Throttle>,
    pub pool: Pool,
    pub shards: Vec<Sender<Command>>,
}

struct Coordinator<D> {
    config: NodeConfig,
    throttle: Arc<Throttle>,
    /// Counts the rounds in which partitions were prepared, after which all group offsets are compared again.
    preparations: u64,
    /// Counts failovers, so that a command which has waited for a source can tell that there was one.
    failovers: u64,
    /// Whether the state has changes that may not be durable. Nothing is done about them until they are.
    unsynced: bool,
    pool: Pool,
    destination: D,
    state: State,
    sources: BTreeMap<Arc<str>, Watched>,
    observations: Sender<Observation>,
    placement: Placement,
    /// Why the last attempt to settle was cut short.
    unsettled: Option<String>,
    /// The partitions that it could not bring in line, and why.
    stuck: HashMap<TopicPartition, String>,
}

type Shared<D> = Rc<Mutex<Coordinator<D>>>;

impl From<LogError> for Refusal {
    fn from(error: LogError) -> Self {
        Self(error.to_string())
    }
}

/// A coordinator that has settled once, so that what should take writes does.
pub struct Started<D> {
    shared: Shared<D>,
    observations: Receiver<Observation>,
}

/// Goes on from `state`, with the default mirror as `seed` says.
pub async fn start<D: Destination>(
    around: Surroundings,
    destination: D,
    state: State,
    seed: Option<Seed>,
) -> Result<Started<D>, Refusal> {
    let (sender, observations) = mailbox::bounded(16);
    let mut coordinator = Coordinator {
        config: around.config,
        throttle: around.throttle,
        preparations: 0,
        failovers: 0,
        unsynced: false,
        pool: around.pool,
        destination,
        state,
        sources: BTreeMap::new(),
        observations: sender,
        placement: Placement::new(around.shards),
        unsettled: None,
        stuck: HashMap::new(),
    };
    if let Some(mut seed) = seed {
        // It is compared with the last one, which is sealed.
        coordinator.seal(&mut seed.config).await?;
        coordinator.commit(coordinator.state.plan_seed(seed)?).await?;
    }
    coordinator.settle().await;
    Ok(Started { shared: Rc::new(Mutex::new(coordinator)), observations })
}

impl<D: Destination> Started<D> {
    /// Works until `stop` is ready. The step that is under way is finished first.
    pub async fn run(mut self, mut inputs: Inputs, stop: impl Future<Output = ()>) {
        let mut stop = std::pin::pin!(stop);
        let mut requests = tokio::task::JoinSet::new();
        let [mut retries, mut offsets] = [RETRY_INTERVAL, OFFSETS_INTERVAL].map(clock::ticks);
        loop {
            tokio::select! {
                () = &mut stop => break,
                request = inputs.requests.receive() => {
                    requests.spawn_local(admin::handle(Rc::clone(&self.shared), request));
                }
                Some(_) = requests.join_next() => {}
                observation = self.observations.receive() => self.shared.lock().await.handle_observation(observation).await,
                first = inputs.reports.receive() => {
                    let mut coordinator = self.shared.lock().await;
                    // One sync serves all that have come together.
                    let reports = std::iter::once(first).chain(std::iter::from_fn(|| inputs.reports.try_receive()));
                    coordinator.handle_reports(reports.collect()).await;
                }
                _ = offsets.tick() => self.shared.lock().await.sync_offsets().await,
                _ = retries.tick() => {
                    let mut coordinator = self.shared.lock().await;
                    if coordinator.unsettled.is_some() || !coordinator.stuck.is_empty() {
                        coordinator.settle().await;
                    }
                }
            }
        }
        let _idle = self.shared.lock().await;
        requests.shutdown().await;
    }
}

impl<D: Destination> Coordinator<D> {
    /// Stores `changes` and applies them.
    async fn commit(&mut self, mut changes: Vec<Change>) -> Result<(), LogError> {
        if !changes.is_empty() {
            let has_settings = self.seal_changes(&mut changes).await?;
            crash::point();
            self.destination.append_state(&changes).await?;
            // From here on a restart may find them, so they count even if the sync fails.
            changes.into_iter().for_each(|change| self.state.apply(change));
            self.unsynced = true;
            self.sync_state().await?;
            crash::point();
            if has_settings {
                self.sweep_secrets().await;
            }
        }
        Ok(())
    }

    async fn sync_state(&mut self) -> Result<(), LogError> {
        if self.unsynced {
            self.destination
                .sync_state()
                .await
                .inspect_err(|error| self.unsettled = Some(error.to_string()))?;
            self.unsynced = false;
        }
        Ok(())
    }

    /// Stores `changes` and acts on them.
    async fn carry_out(&mut self, changes: Vec<Change>) -> Result<(), LogError> {
        let stored = self.commit(changes).await;
        self.settle().await;
        stored
    }

    /// Each step goes on past the errors of the ones before, so that one bad partition stops no other.
    async fn settle(&mut self) {
        if self.sync_state().await.is_err() {
            return;
        }
        let was_stuck = std::mem::take(&mut self.stuck);
        self.watch_sources();
        let ensured = self.destination.ensure_topics(self.topic_specs()).await;
        self.place_partitions().await;
        let prepared = self.prepare_partitions().await;
        let stopped = self.stop_partitions().await;
        self.open_own_partitions().await;

        let unsettled = ensured.and(prepared).and(stopped).err().map(|error| error.to_string());
        if let Some(error) = unsettled.as_ref().filter(|_| self.unsettled.is_none()) {
            tracing::error!("{error}");
        }
        if let Some((partition, error)) =
            self.stuck.iter().find(|(partition, _)| !was_stuck.contains_key(partition))
        {
            tracing::error!("{partition}: {error}");
        }
        self.unsettled = unsettled;
    }

    /// The topics as the state wants them. Once a topic is failed over, its settings are its own.
    fn topic_specs(&self) -> Vec<TopicSpec> {
        let catalog = self.destination.catalog();
        let mirrored = self.state.topics.iter().map(|(name, topic)| {
            let own = catalog
                .topic(name)
                .filter(|_| self.state.is_own(name))
                .map(|local| local.config.overrides.clone());
            TopicSpec {
                name: Arc::clone(name),
                id: topic.topic_id,
                partitions: topic.partitions,
                config: own.unwrap_or_else(|| topic.local_config()),
                mirror_name: Some(topic.mirror.clone().into()),
            }
        });
        let others = catalog.topics().filter(|topic| {
            !is_internal(&topic.name) && !self.state.topics.contains_key(&topic.name)
        });
        mirrored
            .chain(others.map(|topic| TopicSpec { mirror_name: None, ..topic.spec() }))
            .collect()
    }

    async fn open_own_partitions(&mut self) {
        let catalog = self.destination.catalog();
        let (mut partitions, mut logs) = (Vec::new(), Vec::new());
        for topic in catalog.topics().filter(|topic| !is_internal(&topic.name)) {
            for (index, log) in (0..)
                .zip(&topic.partitions)
                .filter_map(|(index, log)| Some((index, log.as_ref().ok()?)))
            {
                let partition = TopicPartition { topic: Arc::clone(&topic.name), partition: index };
                if !log.is_writable()
                    && self
                        .state
                        .entry(&partition)
                        .is_none_or(|entry| entry.record.state == PartitionState::Stopped)
                {
                    partitions.push(partition);
                    logs.push(Arc::clone(log));
                }
            }
        }
        if !logs.is_empty() {
            let outcomes = partitions.into_iter().zip(self.destination.open_for_writes(logs).await);
            self.stuck.extend(
                outcomes.filter_map(|(partition, outcome)| {
                    Some((partition, outcome.err()?.to_string()))
                }),
            );
        }
    }

    async fn handle_reports(&mut self, reports: Vec<Report>) {
        let (mut changes, mut replies) = (Vec::new(), Vec::new());
        for Report { partition, generation, finding } in reports {
            let Some(entry) = self
                .state
                .entry(&partition)
                .filter(|_| self.placement.is_current(&partition, generation))
            else {
                continue;
            };
            let mirror = &entry.key.mirror;
            changes.extend(entry.after(match finding {
                Finding::Failed(failure) => {
                    tracing::error!("mirror {mirror}, {partition} has failed: {failure}");
                    Event::Fail(failure)
                }
                Finding::Overtaken(lost, reply) => {
                    let (from, to) = (lost.start, lost.end - 1);
                    tracing::warn!("mirror {mirror}, {partition}: the source deleted the offsets {from} to {to} before they were copied");
                    replies.push(reply);
                    Event::Overtaken(lost)
                }
            }));
        }
        // If this fails, the shard still shows why the partition stopped, and a restart finds it again.
        let stored = self.carry_out(changes).await.inspect_err(|error| tracing::error!("{error}"));
        replies.into_iter().for_each(|reply| reply.send(stored.is_ok()));
    }
}
