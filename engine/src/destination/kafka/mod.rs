//! The destination that is an unmodified Kafka cluster, which the node has joined as a broker.
//!
//! The node leads the mirror partitions, and stock brokers follow it. Their replicas are the truth: the
//! node has only a tail of each log, and can be replaced by an empty one.

mod acls;
mod brokers;
mod cuts;
pub mod guard;
mod image;
mod joining;
mod leading;
mod learning;
mod membership;
mod observer;
mod offsets;
mod placer;
mod plan;
mod replicas;
mod seat;
mod status;
mod steward;
#[cfg(test)]
pub mod stock_log;
mod store;
mod tenure;
mod upkeep;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use brokers::{Brokers, group};
pub use image::{Image, Place, TopicImage};
pub use joining::{Applicant, Prospect};
use kmirror_io::Pool;
pub use membership::Endpoint;
pub use replicas::{Ask, Replicas};
pub use seat::{Seat, Seats};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::{Catalog, Commit, Destination, Held, OffsetKey, TopicSpec, Wish};
use crate::acl::{Acls, Claim};
use crate::client::{ClientSettings, Connection, Links};
use crate::config::JoinConfig;
use crate::id::TopicPartition;
use crate::log::{Log, LogError, Loss, Outline, Tails};
use crate::protocol::admin::{AdminCall, Refusal, to_json};
use crate::state::{Change, CutOrder};

/// The decisions that the simulation drives.
#[cfg(test)]
pub mod decisions {
    pub use super::cuts::CutStep;
    pub use super::image::{MIN_ISR, directory_of};
    pub use super::learning::conclude;
    pub use super::placer::owner;
    pub use super::plan::{Plan, Situation, plan};
    pub use super::replicas::Walk;
    pub use super::store::Mark;
    pub use super::tenure::{Legacy, Members};
}

/// How long a cutover's step waits for the followers before it is put off.
const REPLICA_WAIT: Duration = Duration::from_secs(1);
const REPLICA_POLL: Duration = Duration::from_millis(2);
/// How often the state is read for what other nodes have written.
const NEWS_INTERVAL: Duration = Duration::from_millis(100);
/// How long a change to the state waits for a controller.
const CONTROLLER_WAIT: Duration = Duration::from_secs(15);

/// What a shard knows of the cluster.
#[derive(Clone)]
pub struct Guest {
    config: Arc<JoinConfig>,
    pub image: watch::Receiver<Arc<Image>>,
    pub seats: watch::Receiver<Arc<Seats>>,
    has_authorizer: Arc<AtomicBool>,
    pub super_users: Vec<String>,
    pub broker_settings: ClientSettings,
}

impl Guest {
    pub fn has_authorizer(&self) -> bool {
        self.has_authorizer.load(Ordering::Relaxed)
    }

    pub fn lag_time_max(&self) -> Duration {
        self.config.lag_time_max
    }

    /// Connections for one thread.
    pub fn brokers(&self) -> Brokers {
        let cluster_id = self.image.borrow().cluster_id.clone();
        Brokers::new(
            self.broker_settings.clone(),
            self.config.inter_broker_listener.clone(),
            cluster_id,
        )
    }
}

/// The cluster, on the coordinator's thread.
pub struct Joined {
    id: i32,
    config: Arc<JoinConfig>,
    directory: PathBuf,
    pool: Pool,
    defaults: joining::Defaults,
    has_authorizer: Arc<AtomicBool>,
    observed: Rc<observer::Observed>,
    controllers: Links,
    brokers: Brokers,
    nodes: Links,
    broker_settings: ClientSettings,
    membership: membership::Membership,
    store: store::Store,
    groups: offsets::Groups,
    cuts: cuts::Cuts,
    upkeep: upkeep::Upkeep,
    tails: Tails,
    wishes: RefCell<plan::Wishes>,
    seats: watch::Sender<Arc<Seats>>,
    /// The partitions that the node leads and does not serve yet, and why. A task is at work on each.
    unseated: RefCell<HashMap<Place, String>>,
    /// What ended seats have left for the next.
    legacies: RefCell<HashMap<Place, tenure::Legacy>>,
    troubles: RefCell<steward::Troubles>,
    mark_error: RefCell<Option<String>>,
    cluster_acls: watch::Sender<Arc<Acls>>,
    catalog: RefCell<Option<Arc<Catalog>>>,
    /// [`Joined::stint`] as of the coordinator's last look at the news.
    stint: Cell<Option<(i64, u32)>>,
    /// The same as of the steward's last plan.
    planned_in: Cell<Option<(i64, u32)>>,
    jobs: RefCell<JoinSet<()>>,
    /// These wake the task that keeps the seats, the steward, and the coordinator.
    attention: Arc<Notify>,
    work: Notify,
    changes: Notify,
}

impl Joined {
    fn image(&self) -> Arc<Image> {
        self.observed.image()
    }

    fn replicas<'a>(&'a self, image: &'a Image, id: i32) -> Replicas<'a> {
        Replicas { brokers: &self.brokers, image, id }
    }

    /// Whether no other node is.
    fn is_chief(&self) -> bool {
        placer::chief(&self.image()).is_none_or(|chief| chief == self.id)
    }

    fn note_change(&self) {
        self.catalog.take();
        self.work.notify_one();
        self.changes.notify_one();
    }

    /// It changes whenever the node has lost its session, and with it all that it led.
    fn stint(&self) -> Option<(i64, u32)> {
        self.registration(&self.image()).map(|own| (own.epoch, own.fencings))
    }

    /// Fails if what was decided during `stint` may be out of date, as it is after a freeze of the process.
    fn check_stint(&self, stint: Option<(i64, u32)>) -> Result<(), String> {
        if !self.observed.is_fresh() {
            Err(self.observed.trouble())
        } else if stint.is_some() && self.stint() != stint {
            Err("this node has been out of the cluster meanwhile; try again".into())
        } else {
            Ok(())
        }
    }

    /// The cluster's ACLs, for any thread.
    pub fn subscribe_acls(&self) -> watch::Receiver<Arc<Acls>> {
        self.cluster_acls.subscribe()
    }

    /// Plays the node's part in the cluster until `stop` is ready, and then leaves it. The coordinator
    /// must have stated its wishes.
    pub async fn run(self: &Rc<Self>, stop: impl Future<Output = ()>) {
        let work = async {
            tokio::join!(
                self.keep_acls(),
                self.watch_for_authorizer(),
                self.stay_registered(),
                self.keep_seats(),
                self.keep_marks(),
                self.keep_in_line(),
                self.keep_reading(),
            )
        };
        tokio::select! {
            _ = work => {}
            () = async { stop.await; self.leave().await } => {}
        }
        self.jobs.take().shutdown().await;
    }

    async fn keep_acls(&self) {
        let (mut images, mut known) = (self.observed.image.subscribe(), Arc::default());
        loop {
            let acls = Arc::clone(&images.borrow_and_update().acls);
            if !Arc::ptr_eq(&acls, &known) {
                let claims = acls.values().map(|acl| Claim { acl: acl.clone(), mirror: None });
                self.cluster_acls.send_replace(Acls::new(claims.collect()).into());
                self.work.notify_one();
                known = acls;
            }
            let _ = images.changed().await;
        }
    }

    /// A node that is alone hears only of a write whose answer it has lost.
    async fn keep_reading(&self) {
        loop {
            let is_alone = self.image().live_nodes().all(|id| id == self.id);
            let _ = self.catch_up().await;
            while self.jobs.borrow_mut().try_join_next().is_some() {}
            tokio::time::sleep(if is_alone { 10 * NEWS_INTERVAL } else { NEWS_INTERVAL }).await;
        }
    }
}

fn only_standalone<T>() -> Result<T, LogError> {
    Err(LogError::Cluster("on a joined node, the stock brokers do that".into()))
}

impl Destination for Rc<Joined> {
    const PATIENCE: Duration = Duration::from_secs(30);
    const TAKES_TRANSACTIONS: bool = true;
    const SHARES_STATE: bool = true;

    fn catalog(&self) -> Arc<Catalog> {
        Arc::clone(self.catalog.borrow_mut().get_or_insert_with(|| self.build_catalog().into()))
    }

    fn cluster(&self) -> Option<Guest> {
        Some(self.guest(Vec::new()))
    }

    async fn changed(&self) {
        self.changes.notified().await;
    }

    fn take_news(&self) -> Vec<Change> {
        self.stint.set(self.stint());
        let news = std::mem::take(&mut self.store.tables.borrow_mut().news);
        self.store.is_digesting.update(|was| was || !news.is_empty());
        news.into_iter().map(|(_, change)| change).collect()
    }

    async fn refresh(&self) {
        // If this fails, so does the write that would rely on it.
        let _ = self.catch_up().await;
    }

    async fn append_state(&self, changes: &[Change]) -> Result<(), LogError> {
        let fresh = tokio::time::timeout(CONTROLLER_WAIT, self.observed.fresh_image()).await;
        fresh.map_err(|_| LogError::Cluster(self.observed.trouble()))?;
        let entries: Vec<_> = changes.iter().map(Change::encode).collect();
        let keys: HashSet<_> = entries.iter().map(|(key, _)| key).collect();
        let written = self.write(|tables| {
            self.check_stint(self.stint.get())?;
            // What is decided for a partition also rests on its topic and its mirror.
            let is_basis =
                |change: &Change| matches!(change, Change::Mirror(..) | Change::Topic(..));
            if tables.news.iter().any(|(key, change)| keys.contains(key) || is_basis(change)) {
                Err(super::CONFLICT.into())
            } else {
                Ok(entries.clone())
            }
        });
        written.await.map_err(LogError::Cluster)
    }

    async fn sync_state(&self) -> Result<(), LogError> {
        Ok(())
    }

    async fn hold_copies(&self, wishes: Vec<Wish>) -> Result<(), LogError> {
        let wishes = wishes.into_iter().map(|wish| (Arc::clone(&wish.spec.name), wish)).collect();
        if self.store.is_digesting.take() | (self.wishes.replace(wishes) != *self.wishes.borrow()) {
            self.catalog.take();
            self.work.notify_one();
        }
        Ok(())
    }

    fn delay(&self, partition: &TopicPartition) -> Option<String> {
        self.explain(partition)
    }

    fn has_no_copy(&self, partition: &TopicPartition, is_uncut: bool) -> bool {
        let (image, wishes) = (self.image(), self.wishes.borrow());
        let Some(wish) = wishes.get(&partition.topic) else { return false };
        match image.topic(&partition.topic) {
            None => self.troubles.borrow().refused.contains(&partition.topic),
            Some(topic) if !wish.is_for(topic) => true,
            Some(topic) => {
                !topic.is_fenced() && (is_uncut || topic.partition(partition.partition).is_none())
            }
        }
    }

    async fn ensure_topics(&self, _: Vec<TopicSpec>) -> Result<(), LogError> {
        only_standalone()
    }

    async fn delete_topics(&self, _: Vec<TopicSpec>) -> Result<(), LogError> {
        only_standalone()
    }

    async fn outlines(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<HashMap<TopicPartition, Outline>, LogError> {
        self.outline(partitions).await.map_err(LogError::Cluster)
    }

    async fn measure_cuts(
        &self,
        cuts: Vec<(TopicPartition, Option<i64>)>,
        budget: usize,
    ) -> Result<Vec<Option<Loss>>, LogError> {
        self.measure(&cuts, budget).await.map_err(LogError::Cluster)
    }

    async fn cut(&self, orders: Vec<(TopicPartition, CutOrder)>) -> Vec<Result<(), LogError>> {
        self.advance_cuts(&orders)
            .into_iter()
            .map(|outcome| outcome.map_err(LogError::Cluster))
            .collect()
    }

    async fn held_offsets(&self, keys: &[OffsetKey]) -> Vec<Held> {
        self.read_offsets(keys).await
    }

    async fn replace_offsets(
        &self,
        writes: Vec<(OffsetKey, Held, Commit)>,
    ) -> Result<(), LogError> {
        if !self.is_chief() {
            return Err(LogError::Cluster(
                "this node may no longer be the one that copies them".into(),
            ));
        }
        let writes = writes.into_iter().map(|(key, _, commit)| (key, commit));
        self.write_offsets(writes.collect()).await.map_err(LogError::Cluster)
    }

    async fn lower_offsets(&self, ends: HashMap<TopicPartition, i64>) -> Result<(), LogError> {
        self.lower_commits(ends)
            .await
            .map_err(|error| LogError::Cluster(format!("cannot lower the group offsets: {error}")))
    }

    async fn keep_records(&self, period: Duration, is_copy: impl Fn(&TopicPartition) -> bool) {
        self.keep_up(period, is_copy).await;
    }

    fn mirrored_groups(&self) -> Vec<Arc<str>> {
        self.store.tables.borrow().groups.iter().cloned().collect()
    }

    /// Kafka lets the commits themselves expire, since they are no longer renewed.
    async fn forget_groups(
        &self,
        groups: Vec<Arc<str>>,
        _: HashSet<Arc<str>>,
    ) -> Result<(), LogError> {
        self.disown_groups(&groups).await.map_err(LogError::Cluster)
    }

    fn acls(&self) -> Arc<Acls> {
        self.claims().into()
    }

    async fn change_acls(&self, changes: Vec<(Claim, bool)>) -> Result<(), LogError> {
        self.change_claims(changes).await.map_err(LogError::Cluster)
    }

    async fn wait_for_replicas(&self, logs: Vec<Arc<Log>>) -> Vec<Result<(), String>> {
        let deadline = Instant::now() + REPLICA_WAIT;
        let seats = Arc::clone(&self.seats.borrow());
        let seats: HashMap<_, _> =
            seats.values().map(|seat| (Arc::as_ptr(&seat.log), seat)).collect();
        let check = |log: &Arc<Log>| {
            let seat = seats
                .get(&Arc::as_ptr(log))
                .filter(|seat| seat.is_valid())
                .ok_or("this node has just lost the lead")?;
            if log.unrecorded_origin(i64::MAX).is_some() {
                self.tails.hurry();
                return Err(self
                    .mark_error
                    .borrow()
                    .clone()
                    .unwrap_or_else(|| "its epochs are being stored".into()));
            }
            seat.check_drained()
        };
        let mut outcomes = Vec::new();
        for log in &logs {
            while check(log).is_err() && Instant::now() < deadline {
                tokio::time::sleep(REPLICA_POLL).await;
            }
            outcomes.push(check(log));
        }
        outcomes
    }

    /// A tail never takes writes. Its topic's wish has it handed over.
    async fn open_for_writes(&self, logs: Vec<Arc<Log>>) -> Vec<Result<(), LogError>> {
        vec![Ok(()); logs.len()]
    }

    /// Producers are refused once the node leads, which it does before it cuts.
    async fn close_for_writes(&self, _: &[TopicPartition]) {}

    async fn prepare_failover(&self) {}

    async fn next_producer_id(&mut self) -> Result<i64, LogError> {
        only_standalone()
    }

    fn chief(&self) -> Option<i32> {
        placer::chief(&self.image()).filter(|&chief| chief != self.id)
    }

    fn other_nodes(&self) -> Vec<i32> {
        self.image().live_nodes().filter(|&id| id != self.id).collect()
    }

    async fn ask_node<C: AdminCall>(
        &self,
        id: i32,
        call: &C,
    ) -> Result<Result<C::Response, Refusal>, String> {
        let address = self.brokers.address(&self.image(), id)?;
        let ask = self.nodes.with(&address, async |connection: &mut Connection| {
            connection.call_admin_at::<C>(to_json(call), 0).await
        });
        let mut images = self.observed.image.subscribe();
        tokio::select! {
            answer = ask => answer.map_err(|error| format!("node {id} at {error}")),
            _ = images.wait_for(|image| !image.is_live(id)) => Err(format!("node {id} has left the cluster")),
        }
    }
}
