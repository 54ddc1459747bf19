//! Nothing that a `read_committed` consumer could have read is cut without `--truncate`, and what is cut
//! is saved first. A deletion on the source only hides it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::{Event, Seen, Verdict, ensure};
use crate::destination::kafka::stock_log::StockLog;
use crate::simulation::batches::{Batch, Record};
use crate::simulation::joined::cluster::Cluster;
use crate::simulation::kafka::{Kafka, Place};
use crate::simulation::standalone::SET_ASIDE;
use crate::state::PartitionState::{Mirroring, Paused, Stopped};

const PROMISE: &str = "promise 4, nothing lost";

#[derive(Default)]
pub struct Checker {
    /// What each log has shown or acknowledged, and had at the last look. By serial number.
    readable: BTreeMap<(usize, Place), BTreeMap<usize, Record>>,
    /// The partitions with a `--truncate` whose cut may be yet to come.
    truncating: BTreeSet<(usize, Place)>,
}

/// Adds the serial numbers of all records in the segments below `path`.
fn collect(path: &Path, found: &mut BTreeSet<usize>) -> Verdict {
    if path.extension().is_some_and(|extension| extension == "log") {
        let batches = Batch::decode_all(&std::fs::read(path).unwrap())?;
        found.extend(batches.iter().flat_map(|batch| &batch.records).map(|record| record.serial));
        return Ok(());
    }
    let mut entries = path.read_dir().into_iter().flatten().flatten();
    entries.try_for_each(|entry| collect(&entry.path(), found))
}

fn is_superseded(record: &Record, place: Place, kafka: &Kafka) -> bool {
    let mut later = kafka.ledger[record.serial + 1..].iter();
    kafka.topics[place.0].tombstone_life.is_some()
        && (record.is_tombstone
            || later.any(|one| (one.place, one.key) == (place, record.key) && one.is_committed))
}

impl Checker {
    pub fn check(&mut self, event: Event<'_>, kafka: &Kafka) -> Verdict {
        match event {
            Event::Ordered(command) if command.verb.truncates() => {
                for (node, topic) in command.targets() {
                    let count = kafka.topics[topic].partitions.len();
                    self.truncating.extend((0..count).map(|index| (node, (topic, index))));
                }
            }
            Event::Produced { node, place, record: Some(record) } => {
                self.readable.entry((node, place)).or_default().insert(record.serial, record);
            }
            Event::Seen(seen) => self.check_seen(seen, kafka)?,
            _ => {}
        }
        Ok(())
    }

    fn check_seen(&mut self, seen: &Seen, kafka: &Kafka) -> Verdict {
        let (key, log) = ((seen.node, seen.place), &seen.log);
        let readable = self.readable.entry(key).or_default();
        let present: BTreeSet<_> = log.records().map(|record| record.serial).collect();
        let gone = readable.extract_if(.., |serial, _| !present.contains(serial));
        let gone: Vec<_> = gone.filter(|(_, one)| !is_superseded(one, seen.place, kafka)).collect();
        // A cut that takes a marker opens its transaction again, and the source may abort it this time.
        if self.truncating.contains(&key) {
            readable.clear();
        }
        readable.extend(log.committed.iter().map(|record| (record.serial, *record)));

        let (name, mut stored) = (format!("{}-{}", seen.place.0, seen.place.1), BTreeSet::new());
        for directory in ["", "saved", SET_ASIDE].into_iter().filter(|_| !gone.is_empty()) {
            collect(&seen.directory.join(directory).join(&name), &mut stored)?;
        }
        let deleted_until = kafka.partition(seen.place).past.greatest_start;
        for (serial, record) in gone {
            ensure!(
                record.offset < deleted_until || self.truncating.contains(&key),
                "{seen} has lost {record:?} without --truncate"
            );
            ensure!(stored.contains(&serial), "{seen} has lost {record:?}, and it is not saved");
        }
        if matches!(seen.row.state, Mirroring | Paused | Stopped) {
            self.truncating.remove(&key);
        }
        Ok(())
    }
}

/// A follower has obeyed a joined node whose log starts at `start`.
pub fn after_answer(
    cluster: &Cluster,
    before: &StockLog,
    after: &StockLog,
    start: usize,
) -> Verdict {
    for (offset, record) in after.losses(before, start) {
        ensure!(
            cluster.is_void(offset, record),
            "a follower is made to cut the committed offset {offset}"
        );
    }
    Ok(())
}

/// Any member of the ISR can be elected, so each must have all that is committed.
pub fn on_replicas(cluster: &Cluster) -> Verdict {
    for (id, log) in cluster.in_sync() {
        for (&offset, record) in &cluster.committed {
            ensure!(
                offset >= log.start && log.records.get(offset) == Some(record),
                "broker {id} is in sync, and lacks the committed offset {offset}"
            );
        }
    }
    Ok(())
}
