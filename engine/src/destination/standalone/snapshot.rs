//! A snapshot of the whole node, and what a clone does to its own logs. All of this waits for the disk.

use std::sync::Arc;

use super::Standalone;
use crate::clock;
use crate::destination::{Destination, Topic};
use crate::id::is_internal;
use crate::log::{Log, LogError, Snapshot};
use crate::protocol::admin::{Refusal, TakeSnapshot, TakenSnapshot, Undeleted};
use crate::state::commands::refuse;

/// Each keeps deleted segments on the disk, and any caller with the right can ask for one.
const SNAPSHOTS_MAX: usize = 4;

fn undeleted(topic: &Topic, partition: i32, offsets: std::ops::Range<i64>) -> Option<Undeleted> {
    let (from, until) = (offsets.start, offsets.end);
    (from < until).then(|| Undeleted { topic: topic.name.to_string(), partition, from, until })
}

impl Standalone {
    pub(super) fn snapshot(&self, call: TakeSnapshot) -> Result<TakenSnapshot, Refusal> {
        let catalog = self.catalog();
        let mut taken = TakenSnapshot {
            cluster_id: catalog.cluster_id.clone(),
            directory: self.directory.path().display().to_string(),
            with_hidden: call.with_hidden,
            ..TakenSnapshot::default()
        };
        // The commits come first, so that none is ahead of the records that were copied before it.
        let tables = [self.offsets.log(), &self.state.log, self.registry.log(), self.acls.log()];
        let mut logs = Vec::from(tables.map(Arc::clone));
        for topic in catalog.topics().filter(|topic| !is_internal(&topic.name)) {
            (taken.topics, taken.partitions) =
                (taken.topics + 1, taken.partitions + topic.partitions.len());
            for (index, log) in (0..).zip(&topic.partitions) {
                let log = log.as_ref().map_err(|error| {
                    Refusal(format!("{}-{index} could not be failed over: {error}", topic.name))
                })?;
                let hidden = undeleted(topic, index, log.hidden_offsets());
                taken.hidden.extend(hidden.filter(|_| call.with_hidden));
                logs.push(Arc::clone(log));
            }
        }
        for extent in logs.iter().map(|log| log.extent(call.with_hidden)) {
            taken.sealed_bytes += extent.sealed_bytes;
            taken.active_bytes += extent.other_bytes;
        }
        if !call.dry_run {
            if Snapshot::sweep(&self.directory, clock::now_ms())? >= SNAPSHOTS_MAX {
                refuse!(
                    "{SNAPSHOTS_MAX} clones are being made, or have just failed; try again in a minute"
                );
            }
            let mut snapshot = Snapshot::begin(&self.directory)?;
            logs.iter().try_for_each(|log| snapshot.add_log(log, call.with_hidden))?;
            taken.id = Some(snapshot.offer()?);
        }
        Ok(taken)
    }

    /// Brings the hidden records of a clone back. Their topics get no retention, which may be what
    /// has deleted them.
    pub fn undelete(&self) -> Result<Vec<Undeleted>, LogError> {
        let (mut all, mut changed) = (Vec::new(), Vec::new());
        for topic in self.catalog().topics().filter(|topic| !is_internal(&topic.name)) {
            let before = all.len();
            for (index, log) in (0..).zip(&topic.partitions) {
                let log: Arc<Log> = log.clone()?;
                let offsets = log.blocking_writer().undelete(clock::now_ms())?;
                all.extend(undeleted(topic, index, offsets));
            }
            if all.len() > before {
                let mut spec = topic.spec();
                spec.config.extend([("retention.ms", "-1"), ("retention.bytes", "-1")]);
                changed.push(spec);
            }
        }
        self.registry.put(&changed).map(|()| self.open_topics(changed, false)).map(|()| all)
    }
}
