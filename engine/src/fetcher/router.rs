//! One mirror's partitions on one shard, and which lane each is in.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::doubts::Gaps;
use super::followers::watch_leader;
use super::lane::{Lane, LaneKey};
use super::progress::{Missing, Progress, Route, Status};
use super::{Assignment, Finding, Laggard, Report, Shard, Source};
use crate::client::{ClientSettings, ClusterView, Connection, Leader};
use crate::clock;
use crate::id::{Id, TopicPartition};
use crate::state::{Failure, Remedy};

/// How often back-offs and other waits are looked at.
pub(super) const TICK: Duration = Duration::from_millis(200);
/// Quiet partitions wait for nothing, and are looked at in one tick of so many.
const QUIET_TICKS: u32 = 5;
/// Thousands of partitions can fail for one reason. The log gets one of them; `describe` has all.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

const NO_MARKER: &str = "the copy has an open transaction for which the source has no marker; the source may have \
    lost its tail, and deleted the place where the two differ";

/// A partition that this shard copies.
pub(super) struct Slot {
    pub(super) assignment: Assignment,
    pub(super) progress: RefCell<Progress>,
    /// The ID under which the source lists the topic.
    pub(super) topic_id: Cell<Option<Id>>,
    pub(super) lane: Cell<Option<LaneKey>>,
    /// Whether its lane is in the middle of its answer.
    pub(super) receiving: Cell<bool>,
    /// Whether it was quiet at the last look, and has had no news since.
    is_quiet: Cell<bool>,
    pub(super) gaps: Gaps,
}

pub(super) struct Router {
    pub(super) source: Arc<Source>,
    pub(super) shard: Rc<Shard>,
    slots: RefCell<HashMap<TopicPartition, Rc<Slot>>>,
    lanes: RefCell<HashMap<LaneKey, Rc<Lane>>>,
    /// The leaders for which [`watch_leader`] runs.
    pub(super) watched_leaders: RefCell<HashSet<i32>>,
    logged_at: Cell<Option<Instant>>,
}

impl Router {
    /// Starts a router, which runs for as long as it has partitions. Add some at once.
    pub(super) fn start(source: Arc<Source>, shard: Rc<Shard>) -> Rc<Self> {
        let router = Rc::new(Self {
            source,
            shard,
            slots: RefCell::default(),
            lanes: RefCell::default(),
            watched_leaders: RefCell::default(),
            logged_at: Cell::new(None),
        });
        tokio::task::spawn_local(Rc::clone(&router).keep_time());
        router
    }

    async fn keep_time(self: Rc<Self>) {
        let mut views = self.source.view.clone();
        let mut ticks = (0..QUIET_TICKS).cycle();
        while !self.is_empty() {
            self.tick(ticks.next() == Some(0), Instant::now());
            tokio::select! {
                Ok(()) = views.changed() => {
                    let view = views.borrow_and_update().clone();
                    view.inspect(|view| self.apply(view, Instant::now()));
                }
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    pub(super) fn view(&self) -> Option<Arc<ClusterView>> {
        self.source.view.borrow().clone()
    }

    /// A connection to a broker of the source.
    pub(super) async fn connect(&self, broker: i32) -> Result<Connection, String> {
        let view = self.view().expect("a partition gets its leader from a view");
        let address = view
            .brokers
            .get(&broker)
            .ok_or_else(|| format!("the source no longer lists broker {broker}"))?;
        let Source { mirror, config, credentials, .. } = &*self.source;
        let client_id =
            format!("broker-{}-fetcher-{}-mirror-{mirror}", self.shard.node_id, self.shard.index);
        let settings = ClientSettings::of(config, credentials.clone(), client_id);
        let open =
            async { Connection::open(address, &settings).await?.checked(&view.cluster_id).await };
        open.await.map_err(|error| format!("broker {broker} at {error}"))
    }

    /// Has `slot` fetched from `follower`, which its leader has named.
    pub(super) fn refer(self: &Rc<Self>, slot: &Rc<Slot>, leader: i32, follower: i32) {
        slot.progress.borrow_mut().handle_referral(follower, Instant::now());
        self.place(slot, Instant::now());
        if self.watched_leaders.borrow_mut().insert(leader) {
            tracing::info!(
                "mirror {}: fetching from followers of broker {leader}",
                self.source.mirror
            );
            tokio::task::spawn_local(watch_leader(Rc::clone(self), leader));
        }
    }

    pub(super) fn leave_follower(self: &Rc<Self>, slot: &Rc<Slot>) {
        slot.progress.borrow_mut().leave_follower(Instant::now());
        self.place(slot, Instant::now());
    }

    /// The partitions of `leader` that are fetched from a follower.
    pub(super) fn following(&self, leader: i32) -> Vec<(Rc<Slot>, Leader)> {
        let followed = |slot: &Rc<Slot>| {
            let known =
                slot.progress.borrow().followed_leader().filter(|known| known.id == leader)?;
            Some((Rc::clone(slot), known))
        };
        self.slots.borrow().values().filter_map(followed).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.borrow().is_empty()
    }

    pub(super) fn add(self: &Rc<Self>, assignments: Vec<Assignment>) {
        for assignment in assignments {
            let partition = assignment.partition.clone();
            self.remove(&partition);
            let progress = RefCell::new(Progress::new(Instant::now()));
            let slot = Slot {
                assignment,
                progress,
                topic_id: Cell::default(),
                lane: Cell::default(),
                receiving: Cell::default(),
                is_quiet: Cell::default(),
                gaps: Gaps::default(),
            };
            self.slots.borrow_mut().insert(partition, Rc::new(slot));
        }
        self.source.refresh.notify_one();
    }

    pub(super) fn remove(self: &Rc<Self>, partition: &TopicPartition) -> Option<Status> {
        let (slot, now) = (self.slots.borrow_mut().remove(partition)?, Instant::now());
        self.catch_up(&slot, now, clock::now_ms());
        let status = slot.progress.borrow().status(&self.source.config, now);
        slot.progress.borrow_mut().handle_end(None);
        self.place(&slot, now);
        Some(status)
    }

    pub(super) fn clear(self: &Rc<Self>) {
        let partitions: Vec<_> = self.slots.borrow().keys().cloned().collect();
        partitions.iter().for_each(|partition| _ = self.remove(partition));
    }

    pub(super) fn status(self: &Rc<Self>, now: Instant) -> Vec<(TopicPartition, Status)> {
        self.tick(true, now);
        let status = |slot: &Slot| {
            let mut status = slot.progress.borrow().status(&self.source.config, now);
            // A recovery point tells the operator that group offsets wait for this partition.
            status.complete_at.take_if(|_| !slot.assignment.log.stays_complete());
            status
        };
        self.slots
            .borrow()
            .iter()
            .map(|(partition, slot)| (partition.clone(), status(slot)))
            .collect()
    }

    pub(super) fn laggard(&self) -> Option<Laggard> {
        let (slots, now, now_ms) = (self.slots.borrow(), Instant::now(), clock::now_ms());
        let counted = slots.values().filter_map(|slot| {
            self.catch_up(slot, now, now_ms);
            let progress = slot.progress.borrow();
            slot.assignment
                .log
                .was_complete()
                .then(|| (progress.complete().map(|(at, _)| at), &slot.assignment.partition))
        });
        let (complete_at, partition) = counted.min_by_key(|&(complete_at, _)| complete_at)?;
        Some(Laggard {
            mirror: Arc::clone(&self.source.mirror),
            partition: partition.clone(),
            complete_at,
        })
    }

    fn tick(self: &Rc<Self>, with_quiet: bool, now: Instant) {
        let now_ms = clock::now_ms();
        for slot in self.slots.borrow().values().filter(|slot| with_quiet || !slot.is_quiet.get()) {
            let route = self.catch_up(slot, now, now_ms);
            if !LaneKey::serves(slot.lane.get(), route) {
                self.place(slot, now);
            }
            let bounds = slot.assignment.log.bounds();
            let missing = slot.progress.borrow_mut().check_markers(bounds);
            let is_live = slot.lane.get().is_some_and(|lane| !lane.is_backlog());
            slot.is_quiet.set(is_live && slot.progress.borrow().is_level(bounds));
            match missing {
                Some(Missing::Perhaps) => self.retry(slot, NO_MARKER),
                Some(Missing::Surely) => self.fail(slot, Remedy::CopyAfresh.because(NO_MARKER)),
                None => {}
            }
        }
    }

    /// Tells `slot` what time and its lane's answers have brought.
    fn catch_up(&self, slot: &Slot, now: Instant, now_ms: i64) -> Option<Route> {
        let Assignment { partition, log, tombstone_life_ms, .. } = &slot.assignment;
        let (bounds, mut progress) = (log.bounds(), slot.progress.borrow_mut());
        if let Some(lane) = self.lane_of(slot) {
            lane.tell_contact(partition, &mut progress, bounds);
        }
        progress.handle_time(bounds, now);
        if progress.wants_view() {
            self.source.refresh.notify_one();
        }
        if let Some((at, until)) = progress.complete() {
            let step_ms = tombstone_life_ms.map_or(i64::MAX, |life_ms| (life_ms / 4).max(1000));
            log.note_complete(
                now_ms - now.saturating_duration_since(at).as_millis() as i64,
                until,
                step_ms,
            );
        }
        progress.route(&self.source.config, now)
    }

    fn apply(self: &Rc<Self>, view: &ClusterView, now: Instant) {
        for (partition, slot) in self.slots.borrow().iter() {
            let leader = view.leader(partition).and_then(|(leader, topic_id)| {
                if slot
                    .assignment
                    .source_topic_id
                    .is_some_and(|known| topic_id.is_some_and(|id| id != known))
                {
                    return Err("the source has another topic of this name".into());
                }
                slot.topic_id.set(slot.assignment.source_topic_id.or(topic_id));
                Ok(leader)
            });
            let news = slot
                .progress
                .borrow_mut()
                .handle_view(leader, view.asked_at, now)
                .map(str::to_owned);
            news.inspect(|error| self.log(slot, error, now));
            self.place(slot, now);
        }
    }

    /// Takes `slot` out of its lane, to be tried again.
    pub(super) fn retry(self: &Rc<Self>, slot: &Rc<Slot>, error: impl ToString) {
        let now = Instant::now();
        let mut progress = slot.progress.borrow_mut();
        progress.handle_error(error.to_string(), now).inspect(|error| self.log(slot, error, now));
        if progress.wants_view() {
            self.source.refresh.notify_one();
        }
        drop(progress);
        self.place(slot, now);
    }

    /// Tries `slot` again, unless the source has sent something wrong for it too often.
    pub(super) fn strike(self: &Rc<Self>, slot: &Rc<Slot>, failure: Failure) {
        let is_final = slot.progress.borrow_mut().handle_strike();
        if is_final { self.fail(slot, failure) } else { self.retry(slot, failure.reason) }
    }

    /// Stops `slot` for good, and tells the coordinator.
    pub(super) fn fail(self: &Rc<Self>, slot: &Rc<Slot>, failure: Failure) {
        slot.progress.borrow_mut().handle_end(Some(failure.reason.clone()));
        self.place(slot, Instant::now());
        let (reports, report) = (self.shard.reports.clone(), slot.report(Finding::Failed(failure)));
        // The coordinator may be waiting for this shard, so the shard must not wait for it.
        tokio::task::spawn_local(async move { reports.send(report).await });
    }

    fn log(&self, slot: &Slot, error: &str, now: Instant) {
        if self.logged_at.get().is_none_or(|at| now >= at + LOG_INTERVAL) {
            self.logged_at.set(Some(now));
            tracing::warn!(
                "mirror {}, {}: {error} (retrying)",
                self.source.mirror,
                slot.assignment.partition
            );
        }
    }

    fn lane_of(&self, slot: &Slot) -> Option<Rc<Lane>> {
        self.lanes.borrow().get(&slot.lane.get()?).cloned()
    }

    /// Puts `slot` where its progress says, and brings that lane's request up to date.
    pub(super) fn place(self: &Rc<Self>, slot: &Rc<Slot>, now: Instant) {
        let route = slot.progress.borrow().route(&self.source.config, now);
        let current = slot.lane.get();
        slot.is_quiet.set(false);
        let same_broker =
            current.zip(route).is_some_and(|(lane, route)| lane.broker == route.broker);
        if slot.receiving.get() && same_broker {
            // The lane places it again when the answer is in.
            return;
        }
        slot.receiving.set(false);
        let mut target = if LaneKey::serves(current, route) {
            self.lane_of(slot)
        } else {
            route.map(|route| self.choose(route, slot.assignment.throttled))
        };
        // The live lane may be in a long poll. Until that is over, the old lane is the faster one.
        if same_broker
            && current.zip(route).is_some_and(|(lane, route)| {
                lane.committed == route.committed && lane.is_backlog() && !route.backlog
            })
            && target.as_ref().is_some_and(|live| live.invite_later(slot))
        {
            target = self.lane_of(slot);
        }
        let key = target.as_ref().map(|lane| lane.key);
        if key != current {
            self.lane_of(slot).inspect(|lane| lane.remove(&slot.assignment.partition));
            slot.lane.set(key);
        }
        if let Some((lane, route)) = target.zip(route) {
            lane.update(slot, route.leader, &self.source.config);
        }
    }

    /// The live lane, or the backlog lane that has the fewest partitions.
    fn choose(self: &Rc<Self>, route: Route, throttled: bool) -> Rc<Lane> {
        let mut lanes = self.lanes.borrow_mut();
        let key = |number| LaneKey {
            broker: route.broker,
            role: route.role,
            committed: route.committed,
            throttled,
            number,
        };
        let numbers = if route.backlog { 1..=self.source.config.backlog_lanes } else { 0..=0 };
        let key = numbers
            .map(key)
            .min_by_key(|key| lanes.get(key).map_or(0, |lane| lane.len()))
            .expect("there is a lane");
        Rc::clone(lanes.entry(key).or_insert_with(|| Lane::start(key, Rc::clone(self))))
    }

    /// Forgets a lane that has no partitions left.
    pub(super) fn retire(&self, key: LaneKey) {
        self.lanes.borrow_mut().remove(&key);
    }
}

impl Slot {
    pub(super) fn report(&self, finding: Finding) -> Report {
        Report {
            partition: self.assignment.partition.clone(),
            generation: self.assignment.generation,
            finding,
        }
    }
}
