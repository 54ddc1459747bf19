//! The questions that come before a fetch: where a copy starts, and whether it still fits the source.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Instant;

use kafka_protocol::error::ParseResponseErrorCode;

use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{FetchRequest, OffsetForLeaderEpochRequest};

use super::Finding;
use super::doubts::list_starts;
use super::lane::{Driver, request};
use super::receive::lost_tail;
use super::router::{Router, Slot};
use super::session::{Ask, Changes};
use crate::batch::Header;
use crate::client::{Answers, ClientError, by_topic, explain};
use crate::id::TopicPartition;
use crate::protocol::{FETCH_FLEXIBLE, FETCH_TOPIC_IDS, LATEST, string};
use crate::state::Remedy;
use kafka_protocol::ResponseError;

const UNKNOWN_HISTORY: &str = "the source does not know the leader epoch in which the copy ends; it may have been \
    restored from a backup, or its topic created anew";

const OTHER_RECORDS: &str = "the source has other records where the copy ends; its topic may have been re-created, \
    or it may have lost its tail";
const CHECK_BYTES_MAX: i32 = 8 << 20;

impl Driver<'_> {
    /// Finds the source's offsets for the logs that are new, or whose end the source has refused.
    pub(super) async fn place_logs(&mut self) -> Result<(), ClientError> {
        let asked: Vec<_> = {
            let members = self.lane.members.borrow();
            members
                .unplaced
                .iter()
                .map(|(partition, &leader)| (Rc::clone(&members.slots[partition]), leader))
                .collect()
        };
        if asked.is_empty() {
            return Ok(());
        }
        let is_new = |slot: &Slot| slot.assignment.log.position().is_none();
        let partitions: Vec<_> = asked
            .iter()
            .map(|(slot, leader)| (slot.assignment.partition.clone(), *leader))
            .collect();
        let copy_ends = asked.iter().map(|(slot, _)| slot.assignment.log.bounds().end);
        let starts = list_starts(&mut self.connection, &partitions, copy_ends).await?;
        let ends = self.connection.list_offsets(&partitions, LATEST).await?;
        for (slot, leader) in asked {
            let partition = &slot.assignment.partition;
            let mut writer = slot.assignment.log.writer().await;
            if slot.lane.get() != Some(self.lane.key)
                || self.lane.members.borrow().unplaced.get(partition) != Some(&leader)
            {
                continue;
            }
            self.lane.members.borrow_mut().unplaced.remove(partition);
            let copy_end = slot.assignment.log.bounds().end;
            let range = starts.get(partition).and_then(|start| Ok((start, ends.get(partition)?)));
            match range {
                Err(error) => self.router.retry(&slot, error),
                Ok((start, end)) if !(0..=end).contains(&start) => {
                    self.router.retry(&slot, "the source's log ends before it starts")
                }
                Ok((start, _)) if start > copy_end => {
                    slot.progress.borrow_mut().handle_moving(true);
                    self.router.place(&slot, Instant::now());
                    tokio::task::spawn_local(move_log(Rc::clone(self.router), slot, start));
                }
                Ok((start, _)) if is_new(&slot) => {
                    writer.start_at(start).expect("a log that is already there needs no disk");
                    self.router.place(&slot, Instant::now());
                }
                // A broker that has just been elected may not know its whole log yet.
                Ok((_, end)) if end < copy_end => {
                    self.router.strike(&slot, lost_tail(&slot.assignment.log, None, end))
                }
                Ok(_) => self.router.strike(&slot, Remedy::CopyAfresh.because(UNKNOWN_HISTORY)),
            }
        }
        Ok(())
    }

    /// Makes the checks that an old broker's Fetch cannot. Returns false if more have come up meanwhile.
    pub(super) async fn check_newcomers(
        &mut self,
        fetch_version: i16,
    ) -> Result<bool, ClientError> {
        let asked = std::mem::take(&mut self.lane.members.borrow_mut().unchecked);
        if fetch_version < FETCH_FLEXIBLE {
            self.check_epochs(asked.clone()).await?;
        }
        let nameless: Vec<_> =
            asked.into_iter().filter(|(_, ask)| ask.topic_id.is_none()).collect();
        self.check_last_batches(nameless).await?;
        Ok(self.lane.members.borrow().unchecked.is_empty())
    }

    /// Without topic IDs, only its records tell a topic from a new one of the same name. This fetches
    /// the last batch of each copy again.
    async fn check_last_batches(
        &mut self,
        asked: Vec<(TopicPartition, Ask)>,
    ) -> Result<(), ClientError> {
        let with_last = |(partition, ask): (TopicPartition, Ask)| {
            let slot = self.lane.members.borrow().slots.get(&partition).cloned()?;
            let last = slot.assignment.log.last_batch()?;
            Some((
                partition,
                (
                    slot,
                    last,
                    Ask { offset: last.last_offset, last_epoch: None, max_bytes: last.size, ..ask },
                ),
            ))
        };
        let mut pending: BTreeMap<_, _> = asked.into_iter().filter_map(with_last).collect();
        let version = self.connection.version::<FetchRequest>()?.min(FETCH_TOPIC_IDS - 1);
        // An answer has the first batch whatever its size, so each round settles at least one.
        while let Some(first) = pending.keys().next().cloned() {
            let asks =
                pending.iter().map(|(partition, (.., ask))| (partition.clone(), *ask)).collect();
            let fetch = request(&Changes { epoch: -1, asks, ..Changes::default() }, version)
                .with_max_bytes(CHECK_BYTES_MAX);
            for topic in self.connection.call_at(&fetch, version).await?.responses {
                for answer in topic.partitions {
                    let partition = TopicPartition {
                        topic: topic.topic.as_str().into(),
                        partition: answer.partition_index,
                    };
                    let found =
                        Header::parse(answer.records.as_deref().unwrap_or_default()).ok().flatten();
                    let Some((slot, last, _)) = pending
                        .get(&partition)
                        .filter(|_| found.is_some() || answer.error_code != 0)
                        .cloned()
                    else {
                        continue;
                    };
                    pending.remove(&partition);
                    match answer.error_code.err() {
                        // The fetch that follows finds out whether the log starts later or ends earlier.
                        Some(ResponseError::OffsetOutOfRange) => {}
                        Some(code) => self.router.retry(&slot, explain(code)),
                        None if found.is_some_and(|found| last.is_contradicted_by(&found)) => {
                            self.router.fail(&slot, Remedy::CopyAfresh.because(OTHER_RECORDS))
                        }
                        None => {}
                    }
                }
            }
            pending.remove(&first);
        }
        Ok(())
    }

    /// Before Kafka 2.7 a Fetch cannot tell that the source has lost its tail. This asks each new leader
    /// instead, as consumers do (KIP-320).
    async fn check_epochs(
        &mut self,
        mut asked: HashMap<TopicPartition, Ask>,
    ) -> Result<(), ClientError> {
        asked.retain(|_, ask| ask.last_epoch.is_some() && ask.leader_epoch >= 0);
        if asked.is_empty() {
            return Ok(());
        }
        let partitions = asked.iter().map(|(partition, ask)| {
            let question = OffsetForLeaderPartition::default().with_partition(partition.partition);
            (
                partition,
                question
                    .with_current_leader_epoch(ask.leader_epoch)
                    .with_leader_epoch(ask.last_epoch.unwrap_or(-1)),
            )
        });
        let topics = by_topic(partitions).into_iter().map(|(name, asks)| {
            OffsetForLeaderTopic::default().with_topic(string(name)).with_partitions(asks)
        });
        let request = OffsetForLeaderEpochRequest::default()
            .with_replica_id((-1).into())
            .with_topics(topics.collect());
        let response = self.connection.call(&request).await?;
        let ends = Answers::collect(response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|answer| {
                (
                    topic.topic.as_str(),
                    answer.partition,
                    answer.error_code,
                    (answer.leader_epoch, answer.end_offset),
                )
            })
        }));
        for (partition, ask) in &asked {
            let Some(slot) = self.lane.members.borrow().slots.get(partition).cloned() else {
                continue;
            };
            match ends.get(partition) {
                Err(error) => self.router.retry(&slot, error),
                Ok((_, end)) if end < 0 => {
                    self.router.strike(&slot, Remedy::CopyAfresh.because(UNKNOWN_HISTORY))
                }
                Ok((epoch, end)) if end < ask.offset || Some(epoch) < ask.last_epoch => {
                    self.router.fail(&slot, lost_tail(&slot.assignment.log, Some(epoch), end));
                }
                Ok(_) => {}
            }
        }
        Ok(())
    }
}

/// Has the log go on at `start`. If that skips records, the loss is put on record first.
async fn move_log(router: Rc<Router>, slot: Rc<Slot>, start: i64) {
    let log = &slot.assignment.log;
    if let Some((end, _)) = log.position() {
        let recorded = router
            .shard
            .reports
            .ask(|reply| slot.report(Finding::Overtaken(end..start, reply)))
            .await;
        if recorded != Ok(true) {
            return router.retry(
                &slot,
                format!(
                    "the offsets {end} to {} are lost, and that cannot be stored yet",
                    start - 1
                ),
            );
        }
    }
    let mut writer = log.writer().await;
    if slot.progress.borrow().has_ended() {
        return;
    }
    match router.shard.pool.run(move || writer.start_at(start)).await {
        Ok(()) => {
            slot.progress.borrow_mut().handle_moving(false);
            router.place(&slot, Instant::now());
        }
        Err(error) => router.retry(&slot, error),
    }
}
