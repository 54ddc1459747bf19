//! Runs the group offset sync: a reader for each source broker, and the writes to the destination.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kmirror_io::mailbox::Sender;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::Coordinator;
use super::source::{Interest, News, Observation};
use crate::client::{ClientSettings, ClusterView, Connection, backoff};
use crate::config::Address;
use crate::destination::Destination;
use crate::fetcher::Source;
use crate::id::TopicPartition;
use crate::protocol::OFFSETS_TOPIC;
use crate::state::PartitionState;
use crate::sync::groups::{self, GroupReader, Ledger, Reading};

/// Now and then everything is compared again, in case the destination has changed under the mirror.
const FULL_READING_INTERVAL: Duration = Duration::from_secs(300);

/// One round of a broker's reader.
pub(super) struct Round {
    broker: i32,
    reading: Option<Reading>,
    health: Health,
}

#[derive(Default)]
struct Health {
    complete_as_of: Option<Instant>,
    error: Option<String>,
    groups: Vec<Arc<str>>,
}

/// What a broker's reader needs.
#[derive(Clone)]
pub(super) struct ReaderSetup {
    pub(super) source: Arc<Source>,
    pub(super) settings: ClientSettings,
    pub(super) serial: u64,
    pub(super) interest: Rc<RefCell<Interest>>,
    pub(super) interval: Duration,
    pub(super) observations: Sender<Observation>,
}

struct Reader {
    address: Address,
    health: Health,
    /// Dropping it ends the task.
    _task: JoinSet<()>,
}

/// The offset sync of one mirror.
#[derive(Default)]
pub(super) struct GroupSync {
    readers: HashMap<i32, Reader>,
    ledger: Ledger,
    hurry: Rc<Notify>,
    /// The copied groups that the last review has not found on any source.
    missing: watch::Sender<Vec<Arc<str>>>,
    /// Whether some of the source's groups have no coordinator.
    has_orphans: bool,
    pub(super) write_error: Option<String>,
    /// The partition that is furthest behind, while offsets wait for it.
    pub(super) held_back_by: Option<TopicPartition>,
}

impl GroupSync {
    /// Keeps a reader for each broker of `view`.
    pub(super) fn follow(&mut self, view: &ClusterView, setup: &ReaderSetup) {
        let has_leader = |leader: &Option<crate::client::Leader>| {
            leader.is_some_and(|leader| view.brokers.contains_key(&leader.id))
        };
        self.has_orphans = view
            .topics
            .get(OFFSETS_TOPIC)
            .is_some_and(|topic| !topic.leaders.iter().all(has_leader));
        // The reader of a broker that is gone stays while its groups have no new one, so their age shows.
        self.readers.retain(|id, reader| {
            view.brokers.get(id).map_or(self.has_orphans, |address| *address == reader.address)
        });
        for (&broker, address) in &view.brokers {
            self.readers.entry(broker).or_insert_with(|| {
                let mut task = JoinSet::new();
                task.spawn_local(read_for_ever(
                    setup.clone(),
                    Rc::clone(&self.hurry),
                    self.missing.subscribe(),
                    broker,
                    address.clone(),
                    view.cluster_id.clone(),
                ));
                Reader { address: address.clone(), health: Health::default(), _task: task }
            });
        }
    }

    /// Has the readers that wait for their next round start it now.
    pub(super) fn hurry(&self) {
        self.hurry.notify_waiters();
    }

    pub(super) fn handle_round(&mut self, round: Round) {
        round.reading.into_iter().for_each(|reading| self.ledger.push(reading));
        if let Some(reader) = self.readers.get_mut(&round.broker) {
            reader.health = round.health;
        }
    }

    /// The destination has every commit that the source had at this time, as far as it may have them.
    pub(super) fn synced_as_of(&self) -> Option<Instant> {
        let is_blind =
            self.has_orphans && self.readers.values().all(|reader| reader.health.error.is_none());
        let read = self.readers.values().map(|reader| reader.health.complete_as_of);
        read.chain(self.ledger.held_since())
            .min()
            .flatten()
            .filter(|_| !is_blind && self.write_error.is_none())
    }

    /// Every group of the source, if each of its brokers has listed its own.
    fn groups(&self) -> Option<impl Iterator<Item = &Arc<str>>> {
        let all = self.readers.values().map(|reader| &reader.health);
        let is_read = all.clone().map(|health| health.complete_as_of).min().flatten().is_some();
        (is_read && self.error().is_none()).then(|| all.flat_map(|health| &health.groups))
    }

    pub(super) fn error(&self) -> Option<String> {
        let orphans = self.has_orphans.then(|| "a group coordinator of the source is down".into());
        let unread = self.readers.values().filter_map(|reader| reader.health.error.clone()).min();
        self.write_error.clone().or(orphans).or(unread)
    }
}

async fn read_for_ever(
    setup: ReaderSetup,
    hurry: Rc<Notify>,
    mut missing: watch::Receiver<Vec<Arc<str>>>,
    broker: i32,
    address: Address,
    cluster_id: String,
) {
    let (mut reader, mut connection, mut failures) = (GroupReader::default(), None, 0);
    let (mut scope, mut full_at) = (None, Instant::now());
    loop {
        let started = Instant::now();
        let (topics, preparations) =
            (setup.interest.borrow().mirrored.clone(), setup.interest.borrow().preparations);
        let present = Some((topics.clone(), preparations));
        if scope != present || started >= full_at + FULL_READING_INTERVAL {
            (scope, full_at) = (present, started);
            reader.forget();
        }
        let attempt = async {
            let mut open = match connection.take() {
                Some(open) => open,
                None => {
                    Connection::open(&address, &setup.settings).await?.checked(&cluster_id).await?
                }
            };
            if missing.has_changed().unwrap_or(false) {
                let groups = missing.borrow_and_update().clone();
                reader.ask_about(&mut open, &setup.source.config, &groups).await?;
            }
            reader
                .read(&mut open, &setup.source.config, &topics)
                .await
                .inspect(|_| connection = Some(open))
        };
        let reading = attempt.await.map_err(|error| format!("broker {broker} at {error}"));
        let error = reading.as_ref().err().or(reader.error.as_ref()).cloned();
        failures = if reading.is_ok() { 0 } else { u32::saturating_add(failures, 1) };
        if error.is_some() || reader.has_lost_groups {
            setup.source.refresh.notify_one();
        }
        let round = Round {
            broker,
            reading: reading.ok(),
            health: Health {
                complete_as_of: reader.complete_as_of,
                error,
                groups: reader.groups(),
            },
        };
        let _ = setup
            .observations
            .send(Observation {
                mirror: Arc::clone(&setup.source.mirror),
                serial: setup.serial,
                news: News::Offsets(round),
            })
            .await;
        tokio::time::sleep(backoff(failures)).await;
        let _ = tokio::time::timeout_at((started + setup.interval).into(), hurry.notified()).await;
    }
}

impl<D: Destination> Coordinator<D> {
    /// Writes the offsets that the copy has caught up with.
    pub(super) async fn sync_offsets(&mut self) {
        let busy: Vec<_> = self
            .sources
            .iter()
            .filter(|(_, watched)| self.is_chief && !watched.groups.ledger.is_empty())
            .map(|(name, _)| Arc::clone(name))
            .collect();
        if busy.is_empty() {
            return;
        }
        let now = Instant::now();
        let mut running = [self.placement.laggards().await, self.laggards_elsewhere(now)].concat();
        // Only the oldest of each mirror matters.
        running.sort_by_key(|laggard| (Arc::clone(&laggard.mirror), laggard.complete_at));
        running.dedup_by(|later, oldest| later.mirror == oldest.mirror);
        // A partition that is paused, failed or failed over holds offsets back until the source is seen to
        // be alive since. Otherwise, failing over topic by topic would release what the first ones lack.
        self.placement.halted.retain(|_, (halted, since)| {
            let others = running
                .iter()
                .filter(|laggard| self.state.share_source(&laggard.mirror, &halted.mirror));
            self.state.mirrors.contains_key(&halted.mirror)
                && others.map(|laggard| laggard.complete_at).min().flatten() < Some(*since)
        });
        for mirror in busy {
            let laggards =
                running.iter().chain(self.placement.halted.values().map(|(halted, _)| halted));
            // An application's output can be in another mirror of the same cluster.
            let oldest = laggards
                .filter(|laggard| self.state.share_source(&laggard.mirror, &mirror))
                .min_by_key(|laggard| laggard.complete_at);
            let sync =
                &mut self.sources.get_mut(&mirror).expect("it was there a moment ago").groups;
            oldest
                .map_or(Some(now), |oldest| oldest.complete_at)
                .into_iter()
                .for_each(|complete_at| sync.ledger.release(complete_at));
            sync.held_back_by = oldest
                .filter(|_| sync.ledger.held_since().is_some())
                .map(|oldest| oldest.partition.clone());
            self.write_due_offsets(&mirror).await;
        }
    }

    /// Forgets the copied groups that the sources have long been without.
    pub(super) async fn review_groups(&mut self) {
        let copies = self.state.topics.iter().filter(|(_, topic)| !topic.mirror.removed);
        let mirrors: HashSet<_> = copies.clone().map(|(_, topic)| &topic.mirror.name).collect();
        let listings: Option<Vec<_>> =
            mirrors.into_iter().map(|mirror| self.sources.get(mirror)?.groups.groups()).collect();
        let Some(listings) = listings.filter(|all| self.is_chief && !all.is_empty()) else {
            return;
        };
        let listed: HashSet<_> = listings.into_iter().flatten().collect();
        let copied = self.destination.mirrored_groups().into_iter();
        let missing: Vec<_> = copied.filter(|group| !listed.contains(group)).collect();
        self.sources.values().for_each(|it| _ = it.groups.missing.send_replace(missing.clone()));
        let gone = self.absences.review(missing.into_iter());
        if gone.is_empty() {
            return;
        }
        // The copy of a topic that has failed may be the only one left.
        let is_well = |name: &&Arc<str>| {
            self.state.entries_of(name).all(|it| it.record.state != PartitionState::Failed)
        };
        let topics = copies.map(|(name, _)| name).filter(is_well).cloned().collect();
        if let Err(error) = self.destination.forget_groups(gone, topics).await {
            tracing::warn!("cannot forget the groups that the source no longer has: {error}");
        }
    }

    /// Whether a partition is a mirror's, and no cutover is moving its commits.
    pub(super) fn holds_copy(&self, partition: &TopicPartition) -> bool {
        use PartitionState::{Failed, Mirroring, Paused};
        let state = self.state.entry(partition).map(|entry| entry.record.state);
        matches!(state, Some(Mirroring | Paused | Failed))
    }

    /// Has the newest offsets that were read for `topics` written, whatever the copy lacks.
    pub(super) fn release_latest_offsets(&mut self, mirror: &str, topics: &[Arc<str>]) {
        if let Some(watched) = self.sources.get_mut(mirror) {
            watched
                .groups
                .ledger
                .release_latest(|key| topics.binary_search(&key.partition.topic).is_ok());
        }
    }

    async fn write_due_offsets(&mut self, mirror: &Arc<str>) {
        let sync = &mut self.sources.get_mut(mirror).expect("the caller has found it").groups;
        let due = &mut sync.ledger.due;
        due.retain(|key, _| {
            self.state
                .topics
                .get(&key.partition.topic)
                .is_some_and(|topic| topic.mirror.name == *mirror && !topic.mirror.removed)
        });
        let keys: Vec<_> = due.keys().cloned().collect();
        let (catalog, mut writes, mut done) = (self.destination.catalog(), Vec::new(), Vec::new());
        let mut unread = None;
        for (held, key) in self.destination.held_offsets(&keys).await.into_iter().zip(keys) {
            // The source of a failed partition may have other records at these offsets.
            let is_copy = self.state.entry(&key.partition).is_some_and(|entry| {
                matches!(entry.record.state, PartitionState::Mirroring | PartitionState::Paused)
            });
            unread = unread.or(held.error.clone());
            let step = groups::plan(
                &due[&key],
                &held,
                self.others.bounds(&catalog, &key.partition).filter(|_| is_copy),
            );
            match step.write {
                // It is looked at again, since the write is dropped if a client gets in first.
                Some(commit) => writes.push((key, held, commit)),
                None if step.again => {}
                None => done.push(key),
            }
        }
        done.iter().for_each(|key| _ = due.remove(key));
        sync.write_error = unread;
        if writes.is_empty() {
            return;
        }
        // After a power loss, no commit may be there whose output is not. A tail counts as complete
        // only once its replicas are.
        let copies = self.state.topics.iter().filter(|(_, topic)| {
            !topic.mirror.removed && self.state.share_source(&topic.mirror.name, mirror)
        });
        let logs = copies.filter_map(|(name, _)| catalog.topic(name)).flat_map(|topic| {
            topic.partitions.iter().flatten().filter(|log| !log.is_tail()).cloned()
        });
        self.destination.wait_for_replicas(logs.collect()).await;
        let written = self.destination.replace_offsets(writes).await;
        sync.write_error = written.err().map(|error| error.to_string()).or(sync.write_error.take());
    }
}
