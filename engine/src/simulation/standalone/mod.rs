//! The workload of standalone nodes: traffic, faults and commands at random, and then a calm in which
//! everything has to come right.
//!
//! The first node mirrors the model of Kafka. If there is a second, the two mirror each other in turn.

pub mod command;
mod host;
mod scenarios;
mod world;

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use command::{Command, OF_KAFKA, OF_PEER, Verb};
pub use world::SET_ASIDE;
use world::World;

use super::batches::Kind;
use super::history::{chance, count, note, pause, pick};
use super::kafka::{Defect, Health, Kafka, ORDERS, Partition, Place, SHORT_LIFE, TABLE, TOPICS};
use super::promises::{Seen, Verdict, isolation, same_records};
use crate::destination::Destination;
use crate::log::TombstoneRisk;
use crate::state::PartitionState;

/// How long the copies get to catch up once the faults are over.
const CALM: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Election,
    UncleanElection,
    DeleteRecords,
    Compaction,
    DeleteTopic,
    NewPartition,
    Outage,
    Corruption,
    Kill,
    CrashSoon,
    NoSaving,
}

/// Each simulation has only some kinds of faults, since one kind can hide what another would show.
fn choose_faults() -> Vec<Fault> {
    use Fault::*;
    let kinds = [
        (Election, 60),
        (UncleanElection, 50),
        (DeleteRecords, 50),
        (Compaction, 70),
        (DeleteTopic, 15),
        (NewPartition, 15),
        (Outage, 50),
        (Corruption, 15),
        (Kill, 50),
        (CrashSoon, 40),
        (NoSaving, 20),
    ];
    let chosen = kinds.into_iter().filter(|&(_, percent)| chance(percent));
    chosen.map(|(kind, _)| kind).collect()
}

fn new_kafka(nodes: usize) -> Kafka {
    let mut kafka =
        Kafka { has_bad_group: chance(10), has_small_segments: chance(50), ..Kafka::default() };
    kafka.topic_mut(ORDERS).partitions = (0..fastrand::usize(1..=2)).map(Partition::new).collect();
    let (table, day) = (kafka.topic_mut(TABLE), Duration::from_secs(86_400));
    table.partitions = vec![Partition::new(1)];
    // Only one copy can be asked what it would miss.
    table.tombstone_life =
        pick(&[None, Some(day), Some(if nodes == 1 { SHORT_LIFE } else { day })]);
    kafka.create(ORDERS);
    if chance(70) {
        kafka.create(TABLE);
    }
    (0..fastrand::usize(..12)).for_each(|_| kafka.take_traffic());
    kafka
}

pub async fn run(root: &Path) -> Verdict {
    count("seeds with standalone nodes");
    let (nodes, faults) = (pick(&[1, 1, 1, 2, 2]), choose_faults());
    let world = World::start(new_kafka(nodes), nodes, root).await?;
    for (node, mirror) in [(0, OF_KAFKA), (1, OF_PEER)].into_iter().take(nodes) {
        let verb = Verb::Add { truncate: false };
        world.order(Command { node, verb, mirror, topic: None }).await?;
    }
    // A client that never says more than hello.
    let _mute = world.hosts[0].connect().await;
    for _ in 0..fastrand::usize(4..28) {
        count("steps");
        world.look().await?;
        world.step(&faults).await?;
        pause(if chance(88) { 0..=200 } else { 500..=3000 }).await;
    }
    world.calm_down().await?;
    if chance(40) { world.lose_kafka().await } else { Ok(()) }
}

impl World {
    async fn step(&self, faults: &[Fault]) -> Verdict {
        for host in self.hosts.iter().filter(|host| !host.is_up() && chance(75)) {
            host.steps_left.set(chance(25).then(|| fastrand::u32(..8)));
            self.restart(host).await?;
            self.look().await?;
        }
        let node = fastrand::usize(..self.hosts.len());
        match fastrand::u32(..100) {
            ..15 => self.take_traffic(1..8),
            // Faults also come together, before a node has seen the first.
            15..50 => {
                for _ in 0..pick(&[1, 1, 2, 4]) {
                    fastrand::choice(faults).into_iter().for_each(|&kind| self.strike(kind, node));
                    self.take_traffic(0..4);
                }
            }
            _ if !self.hosts[node].is_up() => {}
            50..58 => self.meddle(node).await?,
            _ => {
                let command = self.choose_command(node);
                self.hosts[command.node].steps_left.set(chance(25).then(|| fastrand::u32(..24)));
                let (ordered, meddled) =
                    tokio::join!(biased; self.order(command), self.meddle(command.node));
                ordered.and(meddled)?;
            }
        }
        Ok(())
    }

    fn take_traffic(&self, steps: Range<u32>) {
        (0..fastrand::u32(steps)).for_each(|_| self.kafka.borrow_mut().take_traffic());
    }

    /// Clients write to Kafka and to the node, whatever else goes on.
    async fn meddle(&self, node: usize) -> Verdict {
        for _ in 0..fastrand::u32(..4) {
            pause(0..=12).await;
            self.kafka.borrow_mut().take_traffic();
            if self.hosts[node].is_up() && chance(60) {
                self.produce(node, pick(&[(ORDERS, 0), (ORDERS, 1), (TABLE, 0)])).await?;
            }
        }
        Ok(())
    }

    fn choose_command(&self, node: usize) -> Command {
        let (topic, seen) = (pick(&[ORDERS, ORDERS, TABLE]), self.seen.borrow());
        let known = fastrand::choice(
            seen.values()
                .filter(|one| (one.node, one.place.0) == (node, topic))
                .collect::<Vec<_>>(),
        );
        let verb = Verb::choose(known.map_or(PartitionState::Unknown, |known| known.row.state));
        let is_peers_own = seen.get(&(1, (topic, 0))).is_some_and(|peer| peer.is_writable);
        let can_fail_over = node == 0 && self.hosts.get(1).is_some_and(|peer| peer.is_up());
        let mirror = match (verb, known) {
            // What a failback needs first.
            (Verb::Add { .. }, _) if can_fail_over && !is_peers_own && chance(60) => {
                return Command { node: 1, verb: Verb::Failover, mirror: OF_PEER, topic: None };
            }
            _ if node == 1 => OF_PEER,
            (Verb::Add { .. }, _) if is_peers_own && chance(80) => OF_PEER,
            (Verb::Add { .. }, _) | (_, None) => OF_KAFKA,
            (_, Some(known)) => known.mirror(),
        };
        Command { node, verb, mirror, topic: chance(70).then_some(topic) }
    }

    fn strike(&self, fault: Fault, node: usize) {
        let (kafka, host) = (&mut *self.kafka.borrow_mut(), &self.hosts[node]);
        let absent = TOPICS.into_iter().find(|name| kafka.topics[name].id.is_none());
        if let Some(name) = absent.filter(|_| chance(30) || kafka.places().is_empty()) {
            return kafka.create(name);
        }
        let (place, broker) = (pick(&kafka.places()), fastrand::usize(..2));
        note!("{fault:?}, with {place:?}, broker {broker} or node {node}");
        let is_compacted = kafka.topics[place.0].tombstone_life.is_some();
        match fault {
            Fault::Election => kafka.partition_mut(place).elect(broker),
            Fault::UncleanElection => {
                kafka.partition_mut(place).elect_uncleanly(broker, fastrand::usize(1..5))
            }
            Fault::DeleteRecords if !is_compacted => {
                let log = kafka.partition_mut(place);
                log.delete_before(fastrand::i64(log.start..=log.end));
                note!("its log starts at {}", log.start);
            }
            Fault::Compaction | Fault::DeleteRecords => self.compact(kafka),
            Fault::DeleteTopic => kafka.delete(place.0),
            Fault::NewPartition => {
                let partitions = &mut kafka.topic_mut(ORDERS).partitions;
                partitions.extend((partitions.len() < 3).then(|| Partition::new(broker)));
            }
            Fault::Outage => {
                let health = pick(&[Health::Up, Health::Up, Health::Down, Health::Silent]);
                (kafka.brokers[broker], kafka.brokers[fastrand::usize(..2)]) = (health, health);
                kafka.changed.notify_waiters();
                note!("the brokers are {:?}", kafka.brokers);
            }
            Fault::Corruption => kafka.corruption = pick(&[0, 20, 80]),
            _ if !host.is_up() => {}
            Fault::Kill => host.crash(),
            Fault::CrashSoon => host.steps_left.set(Some(fastrand::u32(..12))),
            Fault::NoSaving => self.toggle_saving(node),
        }
    }

    /// A first copy can miss a tombstone unawares for ten minutes, so none is taken from under one.
    fn compact(&self, kafka: &mut Kafka) {
        let Some(life) = kafka.topics[TABLE].tombstone_life else { return };
        if kafka.topics[TABLE].id.is_some() {
            (0..fastrand::u32(..4)).for_each(|_| kafka.write((TABLE, 0), -1, Kind::Plain));
        }
        let store = self.hosts[0].store.borrow();
        let copy = store.as_ref().and_then(|store| {
            store.catalog().topic(TABLE)?.partitions[0].clone().ok().filter(|log| !log.is_own())
        });
        let (life_ms, log) = (life.as_millis() as i64, kafka.partition_mut((TABLE, 0)));
        let kept_from =
            copy.map_or(0, |copy| match copy.tombstone_risk(life_ms, crate::clock::now_ms()) {
                TombstoneRisk::Real => i64::MAX,
                _ if log.past.has_forked => 0,
                _ => copy.bounds().end,
            });
        log.compact(life, kept_from);
    }

    /// Ends the faults but for one bad partition or broker, and writes once more.
    async fn heal(&self) -> Verdict {
        note!("the calm begins");
        for host in &self.hosts {
            host.steps_left.set(None);
            if !host.is_up() {
                self.restart(host).await?;
            }
            if !self.can_save(host.index) {
                self.toggle_saving(host.index);
            }
        }
        let kafka = &mut *self.kafka.borrow_mut();
        (kafka.brokers, kafka.corruption) = (Default::default(), 0);
        match (fastrand::u32(..100), fastrand::choice(kafka.places())) {
            (..10, _) => {
                kafka.brokers[fastrand::usize(..2)] = pick(&[Health::Down, Health::Silent])
            }
            (10..30, Some(place)) => {
                let defect = pick(&[Defect::Storage, Defect::Corruption, Defect::NoLeader]);
                note!("{place:?} stays bad: {defect:?}");
                kafka.partition_mut(place).defect = Some(defect);
            }
            _ => {}
        }
        note!("the brokers are {:?}", kafka.brokers);
        self.compact(kafka);
        kafka.places().into_iter().for_each(|place| kafka.write(place, -1, Kind::Plain));
        kafka.places().into_iter().for_each(|place| kafka.commit(place));
        Ok(())
    }

    /// An operator resumes and recovers what needs it, until every copy is like its source.
    async fn calm_down(&self) -> Verdict {
        self.heal().await?;
        let (deadline, mut wait) = (Instant::now() + CALM, Duration::from_millis(150));
        loop {
            tokio::time::sleep(wait).await;
            self.look().await?;
            let Some((verdict, remedy)) = self.find_laggard() else { return Ok(()) };
            if Instant::now() >= deadline {
                return verdict;
            }
            match remedy {
                Some(command) => self.order(command).await?,
                None => wait = (wait * 2).min(Duration::from_secs(2)),
            }
        }
    }

    /// What is wrong with a copy that should be like its source by now, and what an operator would do.
    fn find_laggard(&self) -> Option<(Verdict, Option<Command>)> {
        let (kafka, seen) = (self.kafka.borrow(), self.seen.borrow());
        let is_due = |copy: &&Seen| {
            copy.row.state != PartitionState::Stopped
                && (copy.mirror() == OF_PEER || kafka.is_available(copy.place))
        };
        let judge = |copy: &Seen| {
            let (place, life): (Place, _) = (copy.place, kafka.topics[copy.place.0].tombstone_life);
            let source = match copy.mirror() {
                OF_KAFKA => kafka.partition(place).snapshot().into(),
                _ => std::rc::Rc::clone(&seen.get(&(1 - copy.node, place))?.log),
            };
            let verdict = isolation::has_caught_up(copy, &source)
                .and_then(|()| same_records::is_like(copy, &source, life.is_some()));
            let verb = match copy.row.state {
                PartitionState::Paused => Some(Verb::Resume),
                PartitionState::Failed => Some(Verb::Recover { truncate: true }),
                _ => None,
            };
            let (node, mirror, topic) = (copy.node, copy.mirror(), Some(place.0));
            verdict
                .is_err()
                .then(|| (verdict, verb.map(|verb| Command { node, verb, mirror, topic })))
        };
        let laggards = seen.values().filter(is_due).filter_map(judge);
        laggards.min_by_key(|(_, remedy)| remedy.is_none()).or_else(|| {
            let verdict = isolation::has_offsets(seen.values(), &kafka);
            verdict.is_err().then_some((verdict, None))
        })
    }

    /// The disaster that it is all for.
    async fn lose_kafka(&self) -> Verdict {
        self.kafka.borrow_mut().brokers = [pick(&[Health::Down, Health::Silent]); 2];
        self.order(Command { node: 0, verb: Verb::Failover, mirror: OF_KAFKA, topic: None })
            .await?;
        self.produce(0, (ORDERS, 0)).await?;
        self.look().await
    }
}
