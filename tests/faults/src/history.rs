//! What the clients have done and seen, and what the failovers have reported. There is no I/O.
//!
//! Each failover starts a new *log*, numbered from 0: the old one up to the last mirrored offset, and then
//! what the other site takes. While that site is still the copy, it counts as the beginning of the new
//! log, since nothing that its readers see may be taken back.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::PARTITIONS;

/// One for each partition.
pub type Offsets = [i64; PARTITIONS];

/// What a writer knows of its write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    /// It may be there or not.
    #[default]
    Unknown,
    /// It is acknowledged and, if it is in a transaction, committed.
    Acknowledged,
    /// Its transaction will never be committed.
    Aborted,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Write {
    pub log: usize,
    /// `None` for the one that tries to write to the copy.
    pub writer: Option<usize>,
    pub partition: usize,
    pub offset: Option<i64>,
    /// The first offset of its transaction in this partition.
    pub transaction: Option<i64>,
    pub outcome: Outcome,
}

/// What the `read_committed` reader of one log has got from one partition.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// The offsets that it has passed.
    pub span: Range<i64>,
    /// Offsets and values, as they came.
    pub records: Vec<(i64, u64)>,
    /// It has been given time, without faults, to get this far.
    pub owed: i64,
}

/// What ended a log.
#[derive(Clone, Debug, Default)]
pub struct Failover {
    pub last_mirrored: Offsets,
    /// The partition and first offset of each transaction that it has aborted.
    pub aborted: Vec<(usize, i64)>,
    pub is_promotion: bool,
}

/// A group offset on a copy.
#[derive(Clone, Debug, Default)]
pub struct Sighting {
    /// In partition 0.
    pub commit: i64,
    /// How far writes had been acknowledged before it was committed, if the copy has to have them.
    pub outputs: Offsets,
    /// Where the copy ended afterwards.
    pub ends: Offsets,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    /// By value. No value is written twice.
    pub writes: BTreeMap<u64, Write>,
    /// By log and partition.
    pub readings: BTreeMap<(usize, usize), Reading>,
    /// One for each log but the last.
    pub failovers: Vec<Failover>,
    pub sightings: Vec<Sighting>,
    /// What has ended a reader: an exception, or a record that is nobody's.
    pub reader_errors: Vec<String>,
}

impl History {
    /// The log in which an offset of `log` was first written.
    pub fn origin(&self, mut log: usize, partition: usize, offset: i64) -> usize {
        let is_copied = |failover: &Failover| offset < failover.last_mirrored[partition];
        while log > 0 && self.failovers.get(log - 1).is_none_or(is_copied) {
            log -= 1;
        }
        log
    }

    /// Whether a failover between its own log and `log` has reported the abort of `write`.
    pub fn is_revoked(&self, write: &Write, log: usize) -> bool {
        let mut between = self.failovers.iter().take(log).skip(write.log);
        write.transaction.is_some_and(|first| {
            between.any(|failover| failover.aborted.contains(&(write.partition, first)))
        })
    }

    /// Whether `write`, if it has taken effect at `offset`, is a record of `log`.
    pub fn survives(&self, write: &Write, offset: i64, log: usize) -> bool {
        self.origin(log, write.partition, offset) == write.log && !self.is_revoked(write, log)
    }

    /// The acknowledged writes of `log` that the next log does not have.
    pub fn left_behind(&self, log: usize) -> impl Iterator<Item = (&u64, &Write)> {
        self.writes.iter().filter(move |(_, write)| {
            (write.log, write.outcome) == (log, Outcome::Acknowledged)
                && write.offset.is_some_and(|offset| !self.survives(write, offset, log + 1))
        })
    }

    /// Each record that was read, as its reader's log, its partition, its offset and its value.
    pub fn reads(&self) -> impl Iterator<Item = (usize, usize, i64, u64)> {
        self.readings.iter().flat_map(|(&(log, partition), reading)| {
            reading.records.iter().map(move |&(offset, value)| (log, partition, offset, value))
        })
    }

    /// Forgets what is older than `log`, which has written all that lies from `floor` on.
    pub fn forget_before(&mut self, log: usize, floor: Offsets) {
        self.writes.retain(|_, write| write.log >= log);
        self.readings.retain(|&(read, _), _| read >= log);
        for (&(_, partition), reading) in &mut self.readings {
            reading.span.start = reading.span.start.max(floor[partition]);
            reading.records.retain(|&(offset, _)| offset >= floor[partition]);
        }
        self.sightings.clear();
    }
}
