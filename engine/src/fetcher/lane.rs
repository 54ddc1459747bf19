//! One connection to one source broker, and the partitions that are fetched over it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use tokio::sync::Notify;
use uuid::Uuid;

use super::doubts::Claim;
use super::progress::{Limiter, Progress, Role, Route};
use super::router::{Router, Slot};
use super::session::{Ask, Changes, Session};
use super::throttle::Account;
use crate::batch::ProducerIdMap;
use crate::client::{ClientError, Connection, Leader};
use crate::config::MirrorConfig;
use crate::id::{Id, TopicPartition};
use crate::log::Bounds;
use crate::protocol::{FETCH_FLEXIBLE, FETCH_TOPIC_IDS, string};

/// A lane without partitions keeps its connection for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A backlog lane polls briefly, since a partition that joins it is in a hurry.
const BACKLOG_WAIT_MAX: Duration = Duration::from_millis(100);
/// Answers on the live lane are small, so that a burst in one partition holds up no other for long.
const LIVE_FETCH_BYTES_MAX: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LaneKey {
    pub(super) broker: i32,
    pub(super) role: Role,
    pub(super) committed: bool,
    pub(super) throttled: bool,
    /// Zero for the live lane.
    pub(super) number: usize,
}

impl LaneKey {
    pub(super) fn is_backlog(self) -> bool {
        self.number > 0
    }

    /// Whether a partition with `route` belongs in `lane`.
    pub(super) fn serves(lane: Option<Self>, route: Option<Route>) -> bool {
        lane.map(|lane| (lane.broker, lane.role, lane.committed, lane.is_backlog()))
            == route.map(|route| (route.broker, route.role, route.committed, route.backlog))
    }
}

#[derive(Default)]
pub(super) struct Members {
    pub(super) slots: HashMap<TopicPartition, Rc<Slot>>,
    pub(super) session: Session,
    /// Those that cannot be fetched until the broker has said where its log starts and ends.
    pub(super) unplaced: HashMap<TopicPartition, Leader>,
    /// Those that have not been fetched from this leader yet.
    pub(super) unchecked: HashMap<TopicPartition, Ask>,
    pub(super) claims: Vec<Claim>,
    pub(super) names: HashMap<Uuid, Arc<str>>,
    /// Those that will move here before the next request.
    invited: HashMap<TopicPartition, Rc<Slot>>,
}

pub(super) struct Lane {
    pub(super) key: LaneKey,
    pub(super) members: RefCell<Members>,
    changed: Notify,
    polling: Cell<bool>,
    /// When the last whole answer was asked for, and when it came.
    answered: Cell<Option<(Instant, Instant)>>,
    throttled: Cell<Option<(Instant, Limiter)>>,
}

impl Lane {
    pub(super) fn start(key: LaneKey, router: Rc<Router>) -> Rc<Self> {
        let lane = Rc::new(Self {
            key,
            members: RefCell::default(),
            changed: Notify::new(),
            polling: Cell::new(false),
            answered: Cell::new(None),
            throttled: Cell::new(None),
        });
        tokio::task::spawn_local(Rc::clone(&lane).run(router));
        lane
    }

    async fn run(self: Rc<Self>, router: Rc<Router>) {
        let drive = async {
            let connection = router.connect(self.key.broker).await?;
            let view = router.view().expect("a partition gets its leader from a view");
            let producer_ids = ProducerIdMap::between(&view.cluster_id, &router.shard.cluster_id);
            let driver = Driver {
                lane: &self,
                router: &router,
                connection,
                producer_ids,
                account: Account::default(),
                batch_size: 1,
            };
            driver.drive().await.map_err(|error| format!("broker {} at {error}", self.key.broker))
        };
        if let Err(error) = drive.await {
            let slots: Vec<_> = self.members.borrow().slots.values().cloned().collect();
            for slot in &slots {
                match self.key.role {
                    Role::Follower => router.leave_follower(slot),
                    _ => router.retry(slot, &error),
                }
            }
            router.retire(self.key);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.members.borrow().slots.len()
    }

    /// Adds `slot`, or brings what is asked for it up to date with its log.
    pub(super) fn update(&self, slot: &Rc<Slot>, leader: Leader, config: &MirrorConfig) {
        let partition = &slot.assignment.partition;
        let members = &mut *self.members.borrow_mut();
        if !members.slots.contains_key(partition) {
            members.slots.insert(partition.clone(), Rc::clone(slot));
            self.changed.notify_one();
        }
        if let Some(id) = slot.topic_id.get() {
            members.names.entry(id.0).or_insert_with(|| Arc::clone(&partition.topic));
        }
        let position =
            slot.assignment.log.position().filter(|_| !members.unplaced.contains_key(partition));
        let Some((offset, last_epoch)) = position else {
            members.unplaced.insert(partition.clone(), leader);
            return;
        };
        let size_max = slot.assignment.log.fetch_bytes_max();
        let max_bytes = slot.progress.borrow().fetch_size(config).min(size_max);
        let ask = Ask {
            topic_id: slot.topic_id.get(),
            offset,
            leader_epoch: leader.epoch,
            last_epoch,
            max_bytes,
        };
        if members
            .session
            .want(partition, ask)
            .is_none_or(|before| before.leader_epoch != leader.epoch)
            && self.key.role != Role::Follower
        {
            members.unchecked.insert(partition.clone(), ask);
        }
    }

    pub(super) fn remove(&self, partition: &TopicPartition) {
        let mut members = self.members.borrow_mut();
        members.slots.remove(partition);
        members.unplaced.remove(partition);
        members.unchecked.remove(partition);
        members.session.forget(partition);
    }

    /// If a request is pending, arranges for `slot` to be placed again before the next, and says so.
    pub(super) fn invite_later(&self, slot: &Rc<Slot>) -> bool {
        if self.polling.get() {
            self.members
                .borrow_mut()
                .invited
                .insert(slot.assignment.partition.clone(), Rc::clone(slot));
        }
        self.polling.get()
    }

    /// Tells `progress` what the latest answer means for its partition.
    pub(super) fn tell_contact(
        &self,
        partition: &TopicPartition,
        progress: &mut Progress,
        log: Bounds,
    ) {
        self.throttled.get().inspect(|&(until, by)| progress.handle_throttle(until, by));
        if let Some((sent_at, answered_at)) = self.answered.get()
            && self.key.role != Role::Follower
            && self.members.borrow().session.covered(partition, sent_at)
        {
            progress.handle_contact(sent_at, answered_at, log);
        }
    }
}

/// A lane with its connection.
pub(super) struct Driver<'a> {
    pub(super) lane: &'a Lane,
    pub(super) router: &'a Rc<Router>,
    pub(super) connection: Connection,
    pub(super) producer_ids: ProducerIdMap,
    account: Account,
    /// The size of a recent batch.
    pub(super) batch_size: usize,
}

impl Driver<'_> {
    /// Fetches until the lane has been empty for a while, and then retires it.
    async fn drive(mut self) -> Result<(), ClientError> {
        let version_max = self.connection.version::<FetchRequest>()?;
        loop {
            self.confirm_starts().await?;
            let has_work = !self.lane.members.borrow().session.is_empty();
            let allowance = if self.lane.key.throttled && has_work {
                self.wait_for_turn().await
            } else {
                usize::MAX
            };
            let invited = std::mem::take(&mut self.lane.members.borrow_mut().invited);
            invited.values().for_each(|slot| self.router.place(slot, Instant::now()));
            self.place_logs().await?;
            while !self.check_newcomers(version_max).await? {}

            if !self.lane.members.borrow().session.is_empty() {
                // Partitions that have come since the turn was passed over wait for the next.
                if has_work || !self.lane.key.throttled {
                    self.fetch(version_max, allowance).await?;
                }
            } else if self.lane.len() == 0
                && tokio::time::timeout(IDLE_TIMEOUT, self.lane.changed.notified()).await.is_err()
                && self.lane.len() == 0
            {
                self.router.retire(self.lane.key);
                self.close_session(version_max).await;
                return Ok(());
            }
        }
    }

    /// Waits until the node's throttle lets the lane fetch, and returns how much.
    async fn wait_for_turn(&mut self) -> usize {
        loop {
            let now = Instant::now();
            match self.router.shard.throttle.ask(&mut self.account, self.lane.key.is_backlog(), now)
            {
                // An answer is cut off at the size asked for, and the piece of a batch is wasted.
                Ok(share) => {
                    return (share / self.batch_size).max(1) * self.batch_size
                        + self.batch_size / 8;
                }
                Err(wait) => self.hold_back(Limiter::Node, wait, now).await,
            }
        }
    }

    async fn hold_back(&self, by: Limiter, wait: Duration, now: Instant) {
        self.lane.throttled.set(Some((now + wait, by)));
        self.router.source.meter.add_wait(by, wait, now);
        tokio::time::sleep_until((now + wait).into()).await;
    }

    async fn fetch(&mut self, version_max: i16, allowance: usize) -> Result<(), ClientError> {
        let (key, config) = (self.lane.key, &self.router.source.config);
        let sent_at = Instant::now();
        let changes = self.lane.members.borrow_mut().session.next_request(sent_at);
        let version =
            if changes.by_id { version_max } else { version_max.min(FETCH_TOPIC_IDS - 1) };
        let (wait, max_bytes) = match key.is_backlog() {
            true => (config.fetch_wait_max.min(BACKLOG_WAIT_MAX), config.fetch_bytes_max),
            false => (config.fetch_wait_max, config.fetch_bytes_max.min(LIVE_FETCH_BYTES_MAX)),
        };
        // A newcomer's offsets are wanted now, not at the end of a long poll.
        let wait = if changes.has_new { Duration::ZERO } else { wait };
        let rack = config.rack.as_deref().filter(|_| key.role == Role::Referrer);
        let request = request(&changes, version)
            .with_rack_id(string(rack.unwrap_or_default()))
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(max_bytes.min(allowance) as i32)
            .with_isolation_level(key.committed.into());

        self.lane.polling.set(true);
        self.connection.send(&request, version, wait).await?;
        let answer = self.receive(version, changes.epoch != 0).await?;
        if key.throttled {
            self.router.shard.throttle.settle(
                &mut self.account,
                answer.size,
                if key.is_backlog() { self.lane.len() } else { 1 },
            );
        }
        if !answer.throttle.is_zero() {
            // The broker reads nothing from this connection until the time is up.
            self.hold_back(Limiter::Source, answer.throttle, Instant::now()).await;
        } else if answer.complete {
            self.lane.answered.set(Some((sent_at, Instant::now())));
        }
        self.lane.polling.set(false);
        Ok(())
    }

    /// A broker has few places for sessions. If this fails, it evicts ours in time.
    async fn close_session(&mut self, version_max: i16) {
        let id = self.lane.members.borrow().session.id();
        if let Some(id) = id {
            let request = FetchRequest::default().with_session_id(id).with_session_epoch(-1);
            let _ = self.connection.send(&request, version_max, Duration::ZERO).await;
            let _ = self.connection.start_response(usize::MAX).await;
        }
    }
}

pub(super) fn request(changes: &Changes, version: i16) -> FetchRequest {
    let wire_id = |id: Option<Id>| id.map_or(Uuid::nil(), |id| id.0);
    let partition = |(partition, ask): &(TopicPartition, Ask)| {
        FetchPartition::default()
            .with_partition(partition.partition)
            .with_current_leader_epoch(ask.leader_epoch)
            .with_fetch_offset(ask.offset)
            .with_last_fetched_epoch(
                ask.last_epoch.filter(|_| version >= FETCH_FLEXIBLE).unwrap_or(-1),
            )
            .with_partition_max_bytes(ask.max_bytes as i32)
    };
    let topics = changes.asks.chunk_by(|one, other| one.0.topic == other.0.topic).map(|asks| {
        FetchTopic::default()
            .with_topic(string(&asks[0].0.topic))
            .with_topic_id(wire_id(asks[0].1.topic_id))
            .with_partitions(asks.iter().map(partition).collect())
    });
    let forgotten = changes.forgotten.iter().map(|(partition, &id)| {
        ForgottenTopic::default()
            .with_topic(string(&partition.topic))
            .with_topic_id(wire_id(id))
            .with_partitions(vec![partition.partition])
    });
    FetchRequest::default()
        .with_session_id(changes.id)
        .with_session_epoch(changes.epoch)
        .with_topics(topics.collect())
        .with_forgotten_topics_data(forgotten.collect())
}
