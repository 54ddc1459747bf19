//! A consumer sees the same records at the same offsets on both sides, at either isolation level.

use std::collections::BTreeMap;

use super::{Event, Seen, Verdict, ensure};
use crate::destination::kafka::stock_log::StockLog;
use crate::log::Log;
use crate::simulation::batches::{Record, Snapshot};
use crate::simulation::joined::cluster::Cluster;
use crate::simulation::kafka::Kafka;

const PROMISE: &str = "promise 1, the same records";

/// Where Kafka hands out producer IDs.
const KAFKAS_IDS: std::ops::Range<i64> = 0..1 << 31;

#[derive(Default)]
pub struct Checker {
    /// The offset of each record that was written to a node, and the record before it once that is seen.
    written: BTreeMap<usize, (i64, Option<usize>)>,
}

impl Checker {
    pub fn check(&mut self, event: Event<'_>, kafka: &Kafka) -> Verdict {
        let Event::Seen(seen) = event else { return Ok(()) };
        for record in &seen.log.committed {
            ensure!(
                kafka.ledger[record.serial].is_committed,
                "{seen} shows {record:?} to read_committed consumers, and it was never committed"
            );
        }
        for batch in &seen.log.batches {
            // Kafka would drop that producer's first write to this log as a duplicate.
            ensure!(
                !KAFKAS_IDS.contains(&batch.producer),
                "{seen} has the producer ID {}, which a cluster that takes the log over hands out too",
                batch.producer
            );
        }
        self.check_order(seen, kafka)
    }

    /// Each record is where it was written, after the one that was there. So no log joins two histories.
    fn check_order(&mut self, seen: &Seen, kafka: &Kafka) -> Verdict {
        let has_gaps = kafka.topics[seen.place.0].tombstone_life.is_some();
        let deleted_until = kafka.partition(seen.place).past.greatest_start;
        let mut last: Option<&Record> = None;
        for record in seen.log.records() {
            let written = &kafka.ledger[record.serial];
            let before =
                last.replace(record).filter(|one| !has_gaps && one.offset >= deleted_until);
            let before = before.map(|before| before.serial);
            let (offset, parent) = written.in_kafka.unwrap_or_else(|| {
                let known = self.written.entry(record.serial).or_insert((record.offset, None));
                known.1 = known.1.or(before);
                *known
            });
            ensure!(
                (written.place, written.key, offset) == (seen.place, record.key, record.offset),
                "{seen} has {record:?}, which was written to {:?} at {offset}",
                written.place
            );
            ensure!(
                before.is_none() || before == parent,
                "{seen} has {record:?} after {before:?}, and it was written after {parent:?}"
            );
        }
        Ok(())
    }
}

/// For a copy that has caught up.
pub fn is_like(copy: &Seen, source: &Snapshot, is_compacted: bool) -> Verdict {
    let (log, start) = (&*copy.log, copy.log.start);
    ensure!(
        start >= source.start && log.stable >= source.stable && log.end <= source.end,
        "{copy} has the offsets {:?}, and its source {:?}",
        (start, log.stable, log.end),
        (source.start, source.stable, source.end)
    );
    let committed = |of: &Snapshot| -> Vec<Record> {
        let shared = of.committed.iter().filter(|one| (start..source.stable).contains(&one.offset));
        if !is_compacted {
            return shared.copied().collect();
        }
        let latest: BTreeMap<_, _> = shared.map(|record| (record.key, *record)).collect();
        latest.into_values().filter(|record| !record.is_tombstone).collect()
    };
    let all = |of: &Snapshot| -> Vec<Record> {
        let shared = of.records().filter(|one| (start..log.end).contains(&one.offset));
        shared.filter(|_| !is_compacted).copied().collect()
    };
    for (ours, theirs) in [(committed(log), committed(source)), (all(log), all(source))] {
        let differ = (0..=ours.len()).find(|&at| ours.get(at) != theirs.get(at)).unwrap_or(0);
        ensure!(
            ours == theirs,
            "{copy} shows {:?} where its source shows {:?}",
            ours.get(differ),
            theirs.get(differ)
        );
    }
    Ok(())
}

/// While a joined node mirrors.
pub fn on_replicas(cluster: &Cluster, source: &StockLog) -> Verdict {
    for (&offset, &(_, ours)) in cluster.committed.range(source.start..) {
        let theirs = source.records.get(offset).map(|&(_, number)| number);
        ensure!(
            Some(ours) == theirs,
            "offset {offset} has record {ours}, and the source {theirs:?}"
        );
    }
    Ok(())
}

/// Nobody gets past the fence, so a joined node must know all of its copy for its own.
pub fn has_no_foreign_records(log: &Log) -> Verdict {
    let from = log.foreign_from();
    ensure!(from.is_none(), "the copy is taken for somebody else's from {from:?} on");
    Ok(())
}
