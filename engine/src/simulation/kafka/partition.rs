//! One partition of the model of Kafka: a log with epochs, transactions, a start and a cleaner.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::batch::Outcome;
use crate::simulation::batches::{Batch, Kind, Record, Snapshot};

/// What is wrong with a partition for as long as the simulation lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    Storage,
    Corruption,
    NoLeader,
}

#[derive(Default)]
pub struct Partition {
    /// With those below the log start.
    pub batches: Vec<Batch>,
    pub start: i64,
    pub stable: i64,
    pub end: i64,
    pub leader: usize,
    /// Each with its first offset. The last is the leader's.
    pub epochs: Vec<(i32, i64)>,
    pub defect: Option<Defect>,
    /// When the cleaner has run, and up to which offset.
    cleanings: Vec<(Instant, i64)>,
    /// Every replica has what lies below.
    replicated: i64,
    pub past: Past,
}

/// What the checkers need to know about a partition. It outlasts the topic.
#[derive(Default)]
pub struct Past {
    ends: Vec<(Instant, i64)>,
    pub greatest_start: i64,
    /// No offset from here on has been sent to anyone.
    pub served_until: i64,
    /// Whether it has lost records other than by its log start or its cleaner.
    pub has_forked: bool,
    pub was_corrupt: bool,
}

impl Past {
    /// The least that the log end has been from `time` on.
    pub fn least_end_since(&self, time: Instant) -> i64 {
        let later = self.ends.partition_point(|&(at, _)| at <= time);
        let then = self.ends[..later].last().map_or(0, |&(_, end)| end);
        self.ends[later..].iter().map(|&(_, end)| end).fold(then, i64::min)
    }
}

/// Where `asked` ends among `epochs`, as Kafka's `LeaderEpochFileCache.endOffsetFor` says.
pub fn end_of_epoch(epochs: &[(i32, i64)], asked: i32, log_end: i64) -> Option<(i32, i64)> {
    if epochs.last()?.0 == asked {
        return Some((asked, log_end));
    }
    let &(_, end) = epochs.iter().find(|&&(epoch, _)| epoch > asked)?;
    let floor = epochs.iter().rfind(|&&(epoch, _)| epoch <= asked);
    Some((floor.map_or(asked, |&(epoch, _)| epoch), end))
}

impl Partition {
    pub fn new(leader: usize) -> Self {
        Self { leader, epochs: vec![(0, 0)], ..Self::default() }
    }

    pub fn epoch(&self) -> i32 {
        self.epochs.last().map_or(0, |&(epoch, _)| epoch)
    }

    /// Each batch with the outcome of its transaction, if it has one yet. The last batch comes first.
    fn outcomes(&self) -> impl Iterator<Item = (&Batch, Option<Outcome>)> {
        let mut markers = BTreeMap::new();
        self.batches.iter().rev().map(move |batch| match batch.kind {
            Kind::Plain => (batch, Some(Outcome::Commit)),
            Kind::Transactional => (batch, markers.get(&batch.producer).copied().flatten()),
            Kind::Marker(outcome) => {
                markers.insert(batch.producer, outcome);
                (batch, outcome)
            }
        })
    }

    /// The batches of open transactions, the last one first.
    pub fn unfinished(&self) -> impl Iterator<Item = &Batch> {
        self.outcomes().filter(|(_, outcome)| outcome.is_none()).map(|(batch, _)| batch)
    }

    fn committed(&self) -> Vec<Record> {
        let batches = self.outcomes().filter(|&(_, outcome)| outcome == Some(Outcome::Commit));
        let mut all: Vec<_> = batches.flat_map(|(batch, _)| batch.records.clone()).collect();
        all.retain(|record| (self.start..self.stable).contains(&record.offset));
        all.sort_by_key(|record| record.offset);
        all
    }

    pub fn snapshot(&self) -> Snapshot {
        let Self { start, stable, end, .. } = *self;
        Snapshot { start, stable, end, batches: self.batches.clone(), committed: self.committed() }
    }

    fn settle(&mut self) {
        self.end = self.batches.last().map_or(0, |batch| batch.last + 1);
        self.stable = self.unfinished().last().map_or(self.end, |batch| batch.base).max(self.start);
        self.past.ends.push((Instant::now(), self.end));
    }

    pub fn append(&mut self, batch: Batch) {
        self.batches.push(Batch { epoch: self.epoch(), ..batch });
        self.settle();
    }

    pub fn elect(&mut self, leader: usize) {
        let epoch = self.epoch() + 1;
        self.epochs.retain(|&(_, start)| start < self.end);
        self.epochs.push((epoch, self.end));
        self.leader = leader;
    }

    /// Elects a replica that lacks up to `count` of the last batches.
    pub fn elect_uncleanly(&mut self, leader: usize, count: usize) {
        for _ in 0..count {
            let lost = self.batches.pop_if(|batch| batch.base >= self.start.max(self.replicated));
            self.past.has_forked |= lost.is_some();
        }
        self.settle();
        self.elect(leader);
    }

    pub fn delete_before(&mut self, start: i64) {
        let hidden = self.epochs.iter().filter(|&&(_, first)| first <= start).count();
        self.epochs.drain(..hidden - 1);
        (self.epochs[0].1, self.start) = (start, start);
        self.past.greatest_start = self.past.greatest_start.max(start);
        self.settle();
    }

    /// Leaves the partition as that of a new topic.
    pub fn erase(&mut self) {
        let past = Past { has_forked: true, ..std::mem::take(&mut self.past) };
        *self = Self { past, defect: self.defect, ..Self::new(self.leader) };
        self.settle();
    }

    /// Cleans as Kafka does. Tombstones and markers last for `life` after their first cleaning, and those
    /// from `kept_from` on for longer.
    pub fn compact(&mut self, life: Duration, kept_from: i64) {
        let (now, committed) = (Instant::now(), self.committed());
        let until = self.stable.min(self.batches.last().map_or(0, |batch| batch.base));
        let expired = self.cleanings.iter().filter(|&&(at, _)| now > at + life);
        let expired = expired.map(|&(_, until)| until).max().unwrap_or(0).min(kept_from);
        let cleanable = committed.iter().filter(|record| record.offset < until);
        let latest: BTreeMap<_, _> = cleanable.map(|record| (record.key, record)).collect();
        let mut with_data = BTreeSet::new();
        self.batches.retain_mut(|batch| {
            if batch.base >= until {
                return true;
            }
            batch.records.retain(|record| {
                latest.get(&record.key) == Some(&record)
                    && !(record.is_tombstone && record.offset < expired)
            });
            // The last batch of a pass stays, if only empty.
            let stays = batch.last + 1 == until || !batch.records.is_empty();
            if let Kind::Marker(_) = batch.kind {
                return with_data.remove(&batch.producer) || stays || batch.base >= expired;
            }
            with_data.extend(stays.then_some(batch.producer));
            stays
        });
        self.cleanings.push((now, until));
        self.replicated = self.end;
    }
}
