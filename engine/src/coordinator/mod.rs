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
mod clone;
mod cutover;
mod cuts;
mod describe;
mod groups;
mod node_report;
mod nodes;
mod own_topics;
mod placement;
mod promote;
mod recover;
mod secrets;
mod source;
mod states;
mod verify;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use clone::fail_over_clone;
use kmirror_io::Pool;
use kmirror_io::mailbox::{self, Receiver, Sender};
use placement::Placement;
use source::{Observation, Watched};
pub use states::{Shown, States};
use tokio::sync::{Mutex, watch};

use crate::config::NodeConfig;
use crate::destination::{CONFLICT, Catalog, Destination, TopicSpec, Wish};
use crate::fetcher::{Command, Finding, Meter, Report, Throttle};
use crate::id::{TopicPartition, is_internal};
use crate::log::LogError;
use crate::protocol::admin::Refusal;
use crate::server::Request;
use crate::state::commands::DEFAULT_MIRROR;
use crate::state::{Change, Event, Failure, PartitionState, Remedy, Seed, State};
use crate::sync::groups::{Absences, REVIEWS};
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
    /// Each mirror's. They outlast a change of its settings.
    meters: BTreeMap<Arc<str>, Arc<Meter>>,
    expiries: node_report::Expiries,
    observations: Sender<Observation>,
    placement: Placement,
    /// What the shards have given up, with its generation, until that is stored.
    failures: Vec<(TopicPartition, u64, Failure)>,
    others: nodes::Others,
    absences: Absences,
    /// Whether this node took the commands and synced the metadata when it last settled.
    is_chief: bool,
    /// Why the last attempt to settle was cut short.
    unsettled: Option<String>,
    /// The partitions that it could not bring in line, and why.
    stuck: HashMap<TopicPartition, String>,
    states: watch::Sender<Arc<States>>,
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
    /// They are published each time that it has settled.
    pub states: watch::Receiver<Arc<States>>,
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
        meters: BTreeMap::new(),
        expiries: Default::default(),
        observations: sender,
        placement: Placement::new(around.shards),
        failures: Vec::new(),
        others: nodes::Others::default(),
        absences: Absences::default(),
        is_chief: true,
        unsettled: None,
        stuck: HashMap::new(),
        states: watch::Sender::default(),
    };
    if let Some(mut seed) = seed {
        // It is compared with the last one, which is sealed.
        coordinator.seal(DEFAULT_MIRROR, &mut seed.config).await?;
        // Another node can be started with the same at the same moment.
        while let Err(error) = coordinator.commit(coordinator.state.plan_seed(seed.clone())?).await
        {
            if error.to_string() != CONFLICT {
                return Err(error.into());
            }
            coordinator.take_news();
        }
    }
    coordinator.settle().await;
    let states = coordinator.states.subscribe();
    Ok(Started { shared: Rc::new(Mutex::new(coordinator)), observations, states })
}

impl<D: Destination> Started<D> {
    /// Works until `stop` is ready. The step that is under way is finished first.
    pub async fn run(mut self, mut inputs: Inputs, stop: impl Future<Output = ()>) {
        let mut stop = std::pin::pin!(stop);
        let (mut requests, destination) =
            (tokio::task::JoinSet::new(), self.shared.lock().await.destination.clone());
        requests.spawn_local(nodes::keep_asking(Rc::clone(&self.shared), destination.clone()));
        let runs = verify::Runs::default();
        let review_interval = self.shared.lock().await.config.groups_retention / REVIEWS;
        let [mut retries, mut offsets, mut reviews] =
            [RETRY_INTERVAL, OFFSETS_INTERVAL, review_interval].map(clock::ticks);
        loop {
            tokio::select! {
                () = &mut stop => break,
                request = inputs.requests.receive() => {
                    requests.spawn_local(admin::handle(Rc::clone(&self.shared), destination.clone(), runs.clone(), request));
                }
                Some(_) = requests.join_next() => {}
                () = destination.changed() => self.shared.lock().await.settle().await,
                observation = self.observations.receive() => self.shared.lock().await.handle_observation(observation).await,
                first = inputs.reports.receive() => {
                    let mut coordinator = self.shared.lock().await;
                    // One sync serves all that have come together.
                    let reports = std::iter::once(first).chain(std::iter::from_fn(|| inputs.reports.try_receive()));
                    coordinator.handle_reports(reports.collect()).await;
                }
                _ = offsets.tick() => self.shared.lock().await.sync_offsets().await,
                _ = reviews.tick() => self.shared.lock().await.review_groups().await,
                _ = retries.tick() => {
                    runs.forget_abandoned();
                    let mut coordinator = self.shared.lock().await;
                    if coordinator.unsettled.is_some() || !coordinator.stuck.is_empty() {
                        coordinator.settle().await;
                    }
                    destination.keep_records(review_interval, |it| coordinator.holds_copy(it)).await;
                }
            }
        }
        let mut idle = self.shared.lock().await;
        requests.shutdown().await;
        idle.placement.converge(Vec::new()).await;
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
        self.take_news();
        self.watch_sources();
        let ensured = self.hold_copies().await.and(self.store_failures().await);
        self.place_partitions().await;
        let prepared = self.prepare_partitions().await;
        let is_stopping = self.state.entries_in(PartitionState::Stopping).next().is_some();
        let mut stopped = self.stop_partitions().await;
        if is_stopping {
            stopped = stopped.and(self.hold_copies().await);
        }
        self.open_own_partitions().await;

        let unsettled = ensured.and(prepared).and(stopped).err().map(|error| error.to_string());
        if let Some(error) = unsettled.as_ref().filter(|_| self.unsettled.is_none()) {
            tracing::error!("{error}");
        }
        if let Some((partition, error)) =
            self.stuck.iter().find(|(partition, _)| !was_stuck.contains_key(partition))
        {
            match D::PATIENCE.is_zero() {
                true => tracing::error!("{partition}: {error}"),
                false => tracing::info!("{partition}: {error}"),
            }
        }
        self.unsettled = unsettled;
        self.publish_states();
    }

    /// Applies what other nodes have stored, and says whether there was anything.
    fn take_news(&mut self) -> bool {
        let news = self.destination.take_news();
        let is_chief = self.destination.chief().is_none();
        if std::mem::replace(&mut self.is_chief, is_chief) != is_chief {
            self.sources.values().for_each(|watched| watched.source.refresh.notify_one());
        }
        let any = !news.is_empty();
        self.preparations += u64::from(any);
        news.into_iter().for_each(|change| self.state.apply(change));
        any
    }

    /// The reason that a partition has no log here, if that is a fault and not the destination at work.
    fn fault(
        &self,
        catalog: &Catalog,
        partition: TopicPartition,
        error: String,
    ) -> Option<(TopicPartition, String)> {
        let is_due =
            catalog.is_elsewhere(&partition) || self.destination.delay(&partition).is_some();
        (!is_due).then_some((partition, error))
    }

    fn wishes(&self) -> Vec<Wish> {
        let excluded = |name: &Arc<str>| {
            (
                Arc::clone(name),
                self.config_of(name).ok().and_then(|config| config.properties_exclude),
            )
        };
        let excluded: HashMap<_, _> = self.state.mirrors.keys().map(excluded).collect();
        let wishes = self.state.topics.iter().map(|(name, topic)| Wish {
            spec: TopicSpec {
                name: Arc::clone(name),
                id: topic.topic_id,
                partitions: topic.partitions,
                config: topic.local_config(),
                mirror_name: Some(topic.mirror.clone().into()),
            },
            is_ending: topic.mirror.removed,
            failed_over: self.state.is_own(name),
            excluded: excluded.get(&topic.mirror.name).cloned().flatten(),
        });
        wishes.collect()
    }

    /// Has the destination keep the topics as the state wants them, under the IDs that it gives them.
    async fn hold_copies(&mut self) -> Result<(), LogError> {
        self.destination.hold_copies(self.wishes()).await?;
        let catalog = self.destination.catalog();
        let renamed = self.state.topics.iter().filter_map(|(name, topic)| {
            let made = catalog
                .topic(name)
                .filter(|made| made.mirror_name.is_some() && made.id != topic.topic_id)?;
            Some(self.state.change_topic_id(name, made.id))
        });
        let changes: Vec<_> = renamed.flatten().collect();
        if changes.is_empty() || !self.is_chief {
            return Ok(());
        }
        self.commit(changes).await?;
        self.destination.hold_copies(self.wishes()).await
    }

    /// Fails the partitions that the shards have given up, and those that somebody else has written to.
    async fn store_failures(&mut self) -> Result<(), LogError> {
        self.failures
            .retain(|(partition, generation, _)| self.placement.is_current(partition, *generation));
        let given_up = self.failures.iter().filter_map(|(partition, _, failure)| {
            self.state.entry(partition)?.after(Event::Fail(failure.clone()))
        });
        let catalog = self.destination.catalog();
        let failures = self.state.entries_in(PartitionState::Mirroring).filter_map(|entry| {
            let from = catalog.log(&entry.partition()).ok()?.foreign_from()?;
            let reason = format!(
                "somebody else has written to the copy from offset {from} on, while no node led it"
            );
            entry.after(Event::Fail(Remedy::CutAt(from).because(reason)))
        });
        self.commit(given_up.chain(failures).collect()).await.map(|()| self.failures.clear())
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
                Finding::Failed(mut failure) => {
                    // The source may lose more before the cut is made, and only its epoch would tell.
                    if let Remedy::CutAt(end) = failure.remedy
                        && let Ok(log) = self.destination.catalog().log(&partition)
                        && !log.can_compare_up_to(end)
                    {
                        failure.remedy = Remedy::CopyAfresh;
                    }
                    tracing::error!("mirror {mirror}, {partition} has failed: {failure}");
                    self.failures.push((partition.clone(), generation, failure));
                    continue;
                }
                Finding::Overtaken(lost, reply) => {
                    let (from, to) = (lost.start, lost.end - 1);
                    tracing::warn!("mirror {mirror}, {partition}: the source deleted the offsets {from} to {to} before they were copied");
                    replies.push(reply);
                    Event::Overtaken(lost)
                }
            }));
        }
        let stored = self.carry_out(changes).await.inspect_err(|error| tracing::error!("{error}"));
        replies.into_iter().for_each(|reply| reply.send(stored.is_ok()));
    }
}
