//! A model of a Kafka cluster of two brokers, and what its users do to it.

mod broker;
mod fetch;
mod partition;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub use broker::{BOOTSTRAP, serve};
pub use partition::{Defect, Partition, end_of_epoch};
use tokio::sync::Notify;
use uuid::Uuid;

use super::batches::{Batch, Kind, Record};
use super::history::{chance, note, pick};
use crate::batch::Outcome;

pub const GROUP: &str = "app";
pub const ORDERS: &str = "orders";
/// It can be compacted, and may not exist at first.
pub const TABLE: &str = "table";
pub const TOPICS: [&str; 2] = [ORDERS, TABLE];
/// Of a topic that is to lose its tombstones within a simulation.
pub const SHORT_LIFE: Duration = Duration::from_millis(1500);

/// A topic's name and a partition's number.
pub type Place = (&'static str, usize);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Up,
    Down,
    /// It takes requests and never answers.
    Silent,
}

#[derive(Default)]
pub struct Topic {
    /// `None` while it does not exist.
    pub id: Option<Uuid>,
    pub was_deleted: bool,
    /// There if it is compacted.
    pub tombstone_life: Option<Duration>,
    pub partitions: Vec<Partition>,
}

/// The truth about one record, wherever it was written.
pub struct Written {
    pub place: Place,
    pub key: u8,
    /// Whether it was outside a transaction, or its transaction has been committed.
    pub is_committed: bool,
    /// Its offset and the record before it, if it was written to Kafka.
    pub in_kafka: Option<(i64, Option<usize>)>,
}

/// One commit of the group. Its metadata is its number.
pub struct GroupCommit {
    pub at: Instant,
    pub place: Place,
    /// Where every partition ended, and so the group's output.
    pub ends: BTreeMap<Place, i64>,
}

#[derive(Default)]
pub struct Kafka {
    pub brokers: [Health; 2],
    pub topics: BTreeMap<&'static str, Topic>,
    pub commits: Vec<GroupCommit>,
    /// Whether there is also a group whose offsets cannot be read.
    pub has_bad_group: bool,
    pub has_small_segments: bool,
    /// How many of a hundred answers with records have a bit flipped.
    pub corruption: u32,
    /// By serial number.
    pub ledger: Vec<Written>,
    /// Wakes the fetches that wait.
    pub changed: Rc<Notify>,
}

impl Kafka {
    /// The partitions that exist.
    pub fn places(&self) -> Vec<Place> {
        let existing = self.topics.iter().filter(|(_, topic)| topic.id.is_some());
        let places = existing
            .flat_map(|(&name, topic)| (0..topic.partitions.len()).map(move |index| (name, index)));
        places.collect()
    }

    pub fn partition(&self, (topic, index): Place) -> &Partition {
        &self.topics[topic].partitions[index]
    }

    pub fn partition_mut(&mut self, (topic, index): Place) -> &mut Partition {
        &mut self.topic_mut(topic).partitions[index]
    }

    pub fn topic_mut(&mut self, name: &'static str) -> &mut Topic {
        self.changed.notify_waiters();
        self.topics.entry(name).or_default()
    }

    /// Whether a mirror could copy the partition now.
    pub fn is_available(&self, place: Place) -> bool {
        let partition = self.partition(place);
        self.topics[place.0].id.is_some()
            && partition.defect.is_none()
            && self.brokers[partition.leader] == Health::Up
    }

    pub fn create(&mut self, name: &'static str) {
        note!("kafka creates {name}");
        self.topic_mut(name).id = Some(Uuid::from_u128(fastrand::u128(1..)));
    }

    pub fn delete(&mut self, name: &'static str) {
        note!("kafka deletes {name}");
        let topic = self.topic_mut(name);
        (topic.id, topic.was_deleted) = (None, true);
        topic.partitions.iter_mut().for_each(Partition::erase);
    }

    /// A record that no other is like.
    pub fn fresh(&mut self, place: Place, offset: i64) -> Record {
        let (serial, key) = (self.ledger.len(), fastrand::u8(..4));
        self.ledger.push(Written { place, key, is_committed: true, in_kafka: None });
        Record { offset, serial, key, is_tombstone: chance(15) }
    }

    pub fn write(&mut self, place: Place, producer: i64, kind: Kind) {
        let log = self.partition(place);
        let offsets = log.end..log.end + fastrand::i64(1..4);
        note!("kafka {place:?}: {kind:?} of {producer} at {offsets:?}");
        let mut before =
            log.batches.iter().rev().find_map(|batch| Some(batch.records.last()?.serial));
        let records: Vec<_> = offsets.map(|offset| self.fresh(place, offset)).collect();
        for record in &records {
            let written = &mut self.ledger[record.serial];
            written.in_kafka = Some((record.offset, before.replace(record.serial)));
            written.is_committed = kind == Kind::Plain;
        }
        self.partition_mut(place).append(Batch::of(records, producer, kind));
    }

    pub fn end_transaction(&mut self, place: Place, producer: i64, outcome: Outcome) {
        let log = &self.topics[place.0].partitions[place.1];
        note!("kafka {place:?}: {outcome:?} of {producer} at {}", log.end);
        let own = log.unfinished().filter(|batch| batch.producer == producer);
        for record in own.flat_map(|batch| &batch.records) {
            self.ledger[record.serial].is_committed |= outcome == Outcome::Commit;
        }
        let (base, kind) = (log.end, Kind::Marker(Some(outcome)));
        let marker = Batch { base, last: base, epoch: 0, producer, kind, records: Vec::new() };
        self.partition_mut(place).append(marker);
    }

    /// The group says that it has read all of a partition, and written all that follows from that.
    pub fn commit(&mut self, place: Place) {
        note!("kafka {place:?}: commit number {}", self.commits.len());
        let ends = self.places().into_iter().map(|place| (place, self.partition(place).end));
        self.commits.push(GroupCommit { at: Instant::now(), place, ends: ends.collect() });
    }

    /// One step of the cluster's clients. Producer 0 is idempotent, and 1 and 2 are transactional.
    pub fn take_traffic(&mut self) {
        let Some(place) = fastrand::choice(self.places()) else { return };
        let open = fastrand::choice(
            self.partition(place).unfinished().map(|batch| batch.producer).collect::<Vec<_>>(),
        );
        let outcome = pick(&[Outcome::Commit, Outcome::Commit, Outcome::Abort]);
        match (fastrand::u32(..100), open) {
            (..45, Some(producer)) => self.end_transaction(place, producer, outcome),
            (..20, None) | (45..60, _) => self.write(place, pick(&[-1, 0]), Kind::Plain),
            // A coordinator can send a marker twice.
            (20..22, None) => self.end_transaction(place, 1, outcome),
            (..88, _) => self.write(place, pick(&[1, 2]), Kind::Transactional),
            _ => self.commit(place),
        }
    }
}
