//! One bad partition, topic, group, broker or client stops no other from being copied.

use super::{Event, Seen, Verdict, ensure};
use crate::destination::kafka::stock_log::StockLog;
use crate::simulation::batches::Snapshot;
use crate::simulation::history::count_if;
use crate::simulation::joined::cluster::Cluster;
use crate::simulation::kafka::{Health, Kafka, SHORT_LIFE};
use crate::simulation::standalone::command::OF_KAFKA;
use crate::state::PartitionState::{self, Failed, Mirroring};

const PROMISE: &str = "promise 6, isolation";

/// A partition fails only for what has happened to its own source.
pub fn check(event: Event<'_>, kafka: &Kafka) -> Verdict {
    let Event::Seen(seen) = event else { return Ok(()) };
    let has_cause = seen.mirror() != OF_KAFKA
        || kafka.partition(seen.place).past.has_forked
        || kafka.partition(seen.place).past.was_corrupt
        || kafka.topics[seen.place.0].was_deleted
        || kafka.topics[seen.place.0].tombstone_life == Some(SHORT_LIFE);
    ensure!(seen.row.state != Failed || has_cause, "{seen}: {:?}", seen.row.error_message);
    Ok(())
}

/// For a copy whose source is well, whatever else is not.
pub fn has_caught_up(copy: &Seen, source: &Snapshot) -> Verdict {
    ensure!(
        copy.row.state == Mirroring && copy.log.end >= source.stable,
        "{copy} stays at {}, and its source is at {}: {:?}",
        copy.log.end,
        source.stable,
        copy.row.error_message
    );
    Ok(())
}

/// The good group's commits arrive beside a bad group, unless a partition has to hold them back.
pub fn has_offsets<'a>(all: impl Iterator<Item = &'a Seen>, kafka: &Kafka) -> Verdict {
    let copies: Vec<_> =
        all.filter(|one| one.mirror() == OF_KAFKA && one.row.state == Mirroring).collect();
    let is_complete = |copy: &&Seen| {
        let source = kafka.partition(copy.place);
        kafka.is_available(copy.place) && source.stable == source.end
    };
    if kafka.brokers[0] != Health::Up || !copies.iter().all(is_complete) {
        return Ok(());
    }
    for copy in &copies {
        let due = kafka.commits.iter().rposition(|commit| commit.place == copy.place);
        let held = copy.commit.as_ref().and_then(|commit| commit.metadata.parse().ok());
        ensure!(held == due, "{copy} has the commit number {held:?}, and its source {due:?}");
    }
    count_if(kafka.has_bad_group && !copies.is_empty(), "commits copied beside a bad group");
    Ok(())
}

/// Every stock broker that is up gets the whole source, with or without the others.
pub fn on_replicas(cluster: &Cluster, source: &StockLog, state: PartitionState) -> Verdict {
    let end = source.records.len();
    for (id, _) in cluster.image.live_stock() {
        let log = &cluster.logs[id as usize];
        ensure!(
            state == Mirroring
                && (log.high_watermark, log.records.len()) == (end, end)
                && cluster.partition().isr.contains(&id),
            "the partition is {state}, its source ends at {end}, and broker {id} stays at {:?}",
            log.replica()
        );
    }
    Ok(())
}
