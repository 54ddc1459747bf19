//! The steps of PREPARING and STOPPING. Each can be run again after a crash.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use super::Coordinator;
use super::cuts::describe_loss;
use crate::batch::ProducerIdMap;
use crate::destination::Destination;
use crate::id::TopicPartition;
use crate::log::{Log, LogError, Loss, MirroredEnd, Writer};
use crate::state::{
    AbortedTransaction, Change, Entry, Event, Handover, LmoKey, LmoRecord, PartitionRecord,
    PartitionState, Remedy,
};
use crate::{clock, crash};

/// A commit is one batch, which a stock broker limits in size.
const DECISIONS_PER_COMMIT: usize = 10_000;

/// A partition on its way through a cutover.
#[derive(Clone)]
struct Work {
    partition: TopicPartition,
    log: Arc<Log>,
    record: PartitionRecord,
}

/// Where a failover would end a copy, and what it would cut.
pub(super) type Ending = Option<(MirroredEnd, Option<Loss>)>;

/// A partition that is stopped before its cut was made holds no copy of its source.
pub(super) fn find_ending(log: &Log, record: &PartitionRecord) -> Result<Ending, LogError> {
    let Some(end) = log.mirrored_end().filter(|_| record.cut.is_none()) else { return Ok(None) };
    let loss = if end.offset < log.bounds().end {
        match log.measure_cut(Some(end.offset), usize::MAX) {
            // Damage must not stop a failover, so nothing is cut.
            Err(LogError::Corrupt { .. }) => None,
            measured => measured?,
        }
    } else {
        None
    };
    Ok(Some((end, loss)))
}

impl<D: Destination> Coordinator<D> {
    /// The partitions in `state` whose logs are open.
    fn work_in(&mut self, state: PartitionState) -> Vec<Work> {
        let (catalog, mut all) = (self.destination.catalog(), Vec::new());
        for entry in self.state.entries_in(state) {
            match catalog.log(&entry.partition()) {
                Ok(log) => all.push(Work {
                    partition: entry.partition(),
                    log: Arc::clone(log),
                    record: entry.record.clone(),
                }),
                Err(error) => self.stuck.extend(self.fault(&catalog, entry.partition(), error)),
            }
        }
        all
    }

    /// Runs `step` on each log and makes the outcome safe. Returns those for which all went well.
    async fn step<T: Send + 'static>(
        &mut self,
        all: Vec<Work>,
        step: impl Fn(&Work, &mut Writer) -> Result<T, LogError> + Send + Sync + 'static,
    ) -> Vec<(Work, T)> {
        if all.is_empty() {
            return Vec::new();
        }
        let logs = all.iter().map(|work| Arc::clone(&work.log)).collect();
        let outcomes = self
            .pool
            .map(all, move |work| (step(&work, &mut work.log.blocking_writer()), work))
            .await;
        crash::point();
        let (safe, mut done) = (self.destination.wait_for_replicas(logs).await, Vec::new());
        for ((outcome, work), safe) in outcomes.into_iter().zip(safe) {
            match outcome
                .map_err(|error| error.to_string())
                .and_then(|result| safe.map(|()| result))
            {
                Ok(result) => done.push((work, result)),
                Err(error) => _ = self.stuck.insert(work.partition, error),
            }
        }
        done
    }

    fn changes_for<T>(&self, done: &[(Work, T)], event: Event) -> Vec<Change> {
        done.iter()
            .filter_map(|(work, _)| self.state.entry(&work.partition)?.after(event.clone()))
            .collect()
    }

    /// Fails the partitions whose cut was ordered as harmless, and would by now take records.
    async fn spare_records(&mut self, all: &[Work]) -> Result<(), LogError> {
        let harmless = all.iter().filter_map(|work| {
            let order = work.record.cut.filter(|order| {
                order.spares_records && order.end.unwrap_or(0) < work.log.bounds().end
            })?;
            Some((work.partition.clone(), order))
        });
        let measured = self.measure(harmless.collect()).await?;
        let failures = measured.iter().filter_map(|measured| {
            let reason = format!(
                "records have been written from offset {} on since it was added",
                measured.loss()?.offset
            );
            let remedy = measured.order.end.map_or(Remedy::CopyAfresh, Remedy::CutAt);
            self.state.entry(&measured.partition)?.after(Event::Fail(remedy.because(reason)))
        });
        self.commit(failures.collect()).await
    }

    /// The partitions that are PREPARING and need no cut, or have had it.
    async fn make_cuts(&mut self) -> Vec<Work> {
        let partitions: Vec<_> = self
            .state
            .entries_in(PartitionState::Preparing)
            .map(|entry| entry.partition())
            .collect();
        self.destination.close_for_writes(&partitions).await;
        let mut all = self.work_in(PartitionState::Preparing);
        let spared = self.spare_records(&all).await;
        all.retain(|work| {
            self.state
                .entry(&work.partition)
                .is_some_and(|entry| entry.record.state == PartitionState::Preparing)
        });
        let orders: Vec<_> = all
            .iter()
            .filter_map(|work| Some((work.partition.clone(), work.record.cut?)))
            .collect();
        let ends =
            orders.iter().map(|(partition, order)| (partition.clone(), order.end.unwrap_or(0)));
        let outcomes = match async {
            spared?;
            self.destination.lower_offsets(ends.collect()).await
        }
        .await
        {
            Ok(()) => self.destination.cut(orders.clone()).await,
            Err(error) => vec![Err(error); orders.len()],
        };
        for (outcome, (partition, _)) in outcomes.into_iter().zip(orders) {
            self.stuck.extend(outcome.err().map(|error| (partition, error.to_string())));
        }
        // Compaction since a cut was ordered makes it empty the log.
        let deeper = all.iter().filter(|work| !work.log.is_tail()).filter_map(|work| {
            let end = work.log.bounds().end;
            (end < work.record.cut?.end?).then(|| (work.partition.clone(), end))
        });
        let deeper: HashMap<_, _> = deeper.collect();
        if let Err(error) = self.destination.lower_offsets(deeper.clone()).await {
            self.stuck.extend(deeper.into_keys().map(|partition| (partition, error.to_string())));
        }
        all.retain(|work| !self.stuck.contains_key(&work.partition));
        all
    }

    pub(super) async fn prepare_partitions(&mut self) -> Result<(), LogError> {
        let all = self.make_cuts().await;
        if all.is_empty() {
            return Ok(());
        }
        let prepared = self.step(all, |work, writer| {
            writer
                .begin_mirroring(work.record.cut.and_then(|cut| cut.source_epoch), clock::now_ms());
            work.record
                .start
                .filter(|_| work.log.position().is_none())
                .map_or(Ok(()), |start| writer.start_at(start))
        });
        let prepared = prepared.await;

        // What joins a paused mirror or topic is paused too.
        let paused_topics: HashSet<_> =
            self.state.entries_in(PartitionState::Paused).map(|entry| entry.name).collect();
        let mut changes = Vec::new();
        for entry in prepared.iter().filter_map(|(work, ())| self.state.entry(&work.partition)) {
            let mirroring = entry.record.after(Event::Prepared);
            let pauses =
                self.state.mirrors[&entry.key.mirror].paused || paused_topics.contains(entry.name);
            let paused =
                mirroring.as_ref().filter(|_| pauses).and_then(|record| record.after(Event::Pause));
            changes.extend(
                mirroring
                    .into_iter()
                    .chain(paused)
                    .map(|record| Change::Partition(entry.key.clone(), Some(record))),
            );
        }
        self.commit(changes).await?;
        self.preparations += u64::from(!prepared.is_empty());
        self.watch_sources();
        self.place_partitions().await;
        Ok(())
    }

    /// Ends the failover of partitions that the mirror has never got hold of.
    async fn stop_without_copies(&mut self) -> Result<(), LogError> {
        let stopped = self.state.entries_in(PartitionState::Stopping).filter_map(|entry| {
            (self.is_chief
                && self.destination.has_no_copy(&entry.partition(), entry.record.cut.is_some()))
            .then_some(())?;
            let decided = entry
                .record
                .after(Event::Decided(Handover::default()))
                .unwrap_or(entry.record.clone());
            Some(Change::Partition(entry.key.clone(), decided.after(Event::Stopped)))
        });
        self.commit(stopped.collect()).await
    }

    /// Fails over the partitions that are STOPPING. No shard fetches them any more.
    pub(super) async fn stop_partitions(&mut self) -> Result<(), LogError> {
        self.stop_without_copies().await?;
        let mut undecided = self.work_in(PartitionState::Stopping);
        undecided.retain(|work| work.record.handover.is_none());
        let endings = self.step(undecided, |work, _| find_ending(&work.log, &work.record)).await;
        let now = Instant::now();
        let decisions = endings.into_iter().filter_map(|(work, ending)| {
            Some(self.decide(self.state.entry(&work.partition)?, ending, now))
        });
        for decisions in decisions.collect::<Vec<_>>().chunks(DECISIONS_PER_COMMIT) {
            self.commit(decisions.concat()).await?;
        }

        let mut decided = self.work_in(PartitionState::Stopping);
        decided.retain(|work| work.record.handover.is_some());
        // A tail is not cut, so no commit can be above its end.
        let ends = decided.iter().filter(|work| !work.log.is_tail()).filter_map(|work| {
            Some((work.partition.clone(), work.record.handover.as_ref()?.last_mirrored_offset?))
        });
        self.destination.lower_offsets(ends.collect()).await?;
        let ended = self.step(decided, |work, writer| {
            let cut = work.record.handover.as_ref().and_then(|handover| handover.cut.as_ref());
            match cut
                .filter(|_| !work.log.is_own())
                .map_or(Ok(()), |cut| writer.cut(Some(cut.offset)))
            {
                // With damage, or no room to save them, the batches stay. Their transactions are aborted anyway.
                Ok(()) | Err(LogError::DiskFull(_) | LogError::Corrupt { .. }) => {
                    writer.end_mirroring()
                }
                Err(error) => return Err(error),
            }
            Ok(())
        });
        let ended = ended.await.into_iter().map(|(work, ())| work).collect();
        let aborted =
            self.step(ended, |_, writer| writer.abort_transactions(clock::now_ms())).await;
        self.commit(self.changes_for(&aborted, Event::Stopped)).await
    }

    /// What a failover of `entry` comes to.
    pub(super) fn handover(&self, entry: Entry<'_>, ending: &Ending, now: Instant) -> Handover {
        let Some((end, loss)) = ending else { return Handover::default() };
        let status = self.placement.last_status(&entry.partition());
        let source_cluster =
            self.state.mirrors[&entry.key.mirror].source_cluster_id.as_deref().unwrap_or_default();
        let producer_ids =
            ProducerIdMap::between(source_cluster, &self.destination.catalog().cluster_id);
        let aborted = end.open_transactions.iter().map(|open| AbortedTransaction {
            producer_id: producer_ids.map_transactional(open.producer_id),
            first_offset: open.first_offset,
        });
        Handover {
            last_mirrored_offset: Some(end.offset),
            known_lag: status
                .and_then(|status| status.source_offset)
                .map(|source| (source - end.offset).max(0)),
            last_contact_age_ms: status
                .and_then(|status| status.contact_at)
                .map(|at| now.saturating_duration_since(at).as_millis() as u64),
            aborted_transactions: aborted.collect(),
            cut: loss.clone().and_then(describe_loss),
        }
    }

    /// The records that settle a partition's last mirrored offset.
    fn decide(&self, entry: Entry<'_>, ending: Ending, now: Instant) -> Vec<Change> {
        let mut changes =
            Vec::from_iter(entry.after(Event::Decided(self.handover(entry, &ending, now))));
        let source_cluster_id = self.state.mirrors[&entry.key.mirror].source_cluster_id.clone();
        if let Some(((end, _), source_cluster_id)) = ending.zip(source_cluster_id) {
            let (topic_id, partition) = (entry.key.topic_id, entry.key.partition);
            changes.extend(self.state.lower_lmos(topic_id, partition, Some(end.offset)));
            let record = LmoRecord {
                offset: end.offset,
                source_epoch: end.source_epoch,
                source_topic_id: entry.topic.source_topic_id,
                failover: entry.record.failovers.saturating_add(1),
            };
            changes
                .push(Change::Lmo(LmoKey { topic_id, partition, source_cluster_id }, Some(record)));
        }
        changes
    }
}
