//! What a log has promised to keep, and whether a recovered one has.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, ensure};

use crate::batch::Outcome;
use crate::batch::fixtures::Sample;
use crate::batch::records::Records;
use crate::log::{Bounds, Found, Log, Pace};

/// A sample with this epoch was written on this node.
pub(super) const LOCAL: i32 = -1;

#[derive(Clone, Default)]
pub(super) struct Promise {
    /// All that was appended since the log last started anew, with its source's epochs.
    pub(super) batches: Vec<Sample>,
    pub(super) bounds: Bounds,
    /// The start and the end may go back as far as these.
    pub(super) synced_start: i64,
    pub(super) synced_end: i64,
    pub(super) own: bool,
    pub(super) cleaned: bool,
    /// What cuts have saved, by its path in the data directory.
    pub(super) saved: Vec<(PathBuf, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Record {
    timestamp: i64,
    /// A marker has none.
    key: Option<u8>,
    aborted: bool,
}

type ByOffset = BTreeMap<i64, Record>;

fn next_offset(sample: &Sample) -> i64 {
    sample.base_offset + sample.count
}

impl Promise {
    pub(super) fn note_sync(&mut self) {
        (self.synced_start, self.synced_end) = (self.bounds.start, self.bounds.end);
    }

    /// Takes the log as it is now, which is all that a live or a checked one can have changed.
    pub(super) fn follow(&mut self, log: &Log) {
        (self.bounds, self.own) = (log.bounds(), log.is_own());
        self.batches.retain(|sample| sample.base_offset < self.bounds.end);
    }

    pub(super) fn check(&self, log: &Log) -> anyhow::Result<()> {
        let Bounds { start, stable, end, epoch_floor, .. } = log.bounds();
        ensure!(end >= self.synced_end, "it ends at {end}, and was synced to {}", self.synced_end);
        ensure!(
            end == self.synced_end || self.batches.iter().any(|sample| next_offset(sample) == end),
            "it ends at {end}, where no appended batch does"
        );
        let starts = self.synced_start..=self.bounds.start;
        ensure!(starts.contains(&start), "it starts at {start}, outside {starts:?}");
        ensure!(epoch_floor >= self.bounds.epoch_floor, "its epoch is back at {epoch_floor}");
        ensure!(log.is_own() == self.own, "it has changed between a copy and the node's own");

        let kept = &self.batches[..self.batches.partition_point(|sample| sample.base_offset < end)];
        let (expected, first_open) = expected_records(kept, start);
        let found = read_records(log)?;
        self.compare(&expected, &found)?;
        ensure!(stable == first_open.unwrap_or(end).max(start), "it is stable up to {stable}");
        if let Some(last) =
            kept.last().filter(|last| last.epoch != LOCAL && next_offset(last) == end)
        {
            let position = log.position();
            ensure!(position == Some((end, Some(last.epoch))), "it goes on from {position:?}");
        }
        check_search(log, &found)?;
        for (path, bytes) in &self.saved {
            let found = std::fs::read(log.directory.with_file_name(path)).unwrap_or_default();
            ensure!(found == *bytes, "{} has not kept what was cut", path.display());
        }
        Ok(())
    }

    fn compare(&self, expected: &ByOffset, found: &ByOffset) -> anyhow::Result<()> {
        for (offset, record) in found {
            let written = expected.get(offset);
            ensure!(written == Some(record), "offset {offset} has {record:?}, not {written:?}");
        }
        for (offset, record) in expected.iter().filter(|(offset, _)| !found.contains_key(offset)) {
            let supersedes = |later: &Record| later.key == record.key && !later.aborted;
            let is_obsolete = record.key.is_some()
                && (record.aborted || found.range(offset..).any(|(_, later)| supersedes(later)));
            ensure!(self.cleaned && is_obsolete, "offset {offset} has lost {record:?}");
        }
        Ok(())
    }
}

/// The records of the batches that reach `start`, and where the oldest open transaction begins.
fn expected_records(batches: &[Sample], start: i64) -> (ByOffset, Option<i64>) {
    let (mut records, mut outcomes, mut first_open) = (ByOffset::new(), HashMap::new(), None);
    for sample in batches.iter().rev() {
        let is_data = sample.outcome.is_none();
        outcomes.extend(sample.outcome.map(|outcome| (sample.producer_id, outcome)));
        let outcome = outcomes.get(&sample.producer_id);
        if sample.transactional && outcome.is_none() {
            first_open = Some(sample.base_offset);
        }
        for index in (0..sample.count).filter(|_| next_offset(sample) > start) {
            let record = Record {
                timestamp: sample.timestamp.expect("each sample has its own"),
                key: is_data.then_some(sample.key + index as u8),
                aborted: is_data && outcome == Some(&Outcome::Abort),
            };
            records.insert(sample.base_offset + index, record);
        }
    }
    (records, first_open)
}

fn read_records(log: &Log) -> anyhow::Result<ByOffset> {
    let bounds = log.bounds();
    let aborted = log.aborted_between(bounds.start, bounds.end, Pace::Patient)?;
    let (mut records, mut unknown_epoch) = (ByOffset::new(), None);
    let scanned = log.scan::<()>(0..i64::MAX, |batch| {
        let header = batch.header;
        header.verify(batch.bytes)?;
        if log.epoch_at(header.last_offset) != Some(header.leader_epoch) {
            unknown_epoch = Some(header.last_offset);
        }
        let aborted = aborted.iter().any(|entry| {
            entry.producer_id == header.producer_id
                && (entry.first_offset..entry.last_offset).contains(&header.last_offset)
        });
        for record in Records::of(batch)?.iter() {
            let record = record?;
            let key = record.key.filter(|_| !header.is_control()).map(|key| key[3]);
            records.insert(record.offset, Record { timestamp: record.timestamp, key, aborted });
        }
        Ok(ControlFlow::Continue(()))
    });
    scanned.context("it serves a damaged batch")?;
    ensure!(unknown_epoch.is_none(), "it has the wrong epoch for {unknown_epoch:?}");
    Ok(records)
}

/// A search by time goes through both the time and the offset index.
fn check_search(log: &Log, records: &ByOffset) -> anyhow::Result<()> {
    let visible = || records.range(log.bounds().start..);
    for (_, &Record { timestamp, .. }) in visible().step_by(records.len() / 4 + 1) {
        let expected = visible()
            .find(|(_, record)| record.timestamp >= timestamp)
            .map(|(&offset, record)| Found { offset, timestamp: record.timestamp });
        let found = log.find_timestamp(timestamp)?;
        ensure!(found == expected, "a search by time finds {found:?}, not {expected:?}");
    }
    Ok(())
}
