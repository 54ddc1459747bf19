//! The model's Fetch: incremental sessions, long polls, and the check for divergence.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{
    EpochEndOffset, FetchableTopicResponse, LeaderIdAndEpoch, PartitionData,
};
use kafka_protocol::messages::{BrokerId, FetchRequest, FetchResponse};
use uuid::Uuid;

use super::{Defect, Health, Kafka, Partition, end_of_epoch};
use crate::simulation::history::{chance, count};

/// The high watermark, the last stable offset and the log start.
type Offsets = [i64; 3];

/// The session of one connection: what is asked of each partition, and what it was last told.
#[derive(Default)]
pub struct Session(BTreeMap<(Uuid, i32), (FetchPartition, Option<Offsets>)>);

fn offsets(answer: &PartitionData) -> Offsets {
    [answer.high_watermark, answer.last_stable_offset, answer.log_start_offset]
}

fn is_urgent(answer: &PartitionData) -> bool {
    answer.error_code != 0
        || answer.diverging_epoch.end_offset >= 0
        || answer.records.as_ref().is_some_and(|records| !records.is_empty())
}

impl Session {
    pub async fn fetch(
        &mut self,
        kafka: &RefCell<Kafka>,
        broker: usize,
        request: FetchRequest,
    ) -> FetchResponse {
        if request.session_epoch <= 0 {
            self.0.clear();
        } else if chance(2) {
            let evicted = ResponseError::FetchSessionIdNotFound;
            return FetchResponse::default().with_error_code(evicted.code());
        }
        for topic in &request.forgotten_topics_data {
            topic.partitions.iter().for_each(|&index| _ = self.0.remove(&(topic.topic_id, index)));
        }
        for topic in request.topics {
            for asked in topic.partitions {
                let entry = self.0.entry((topic.topic_id, asked.partition)).or_default();
                entry.0 = asked;
            }
        }
        let changed = Rc::clone(&kafka.borrow().changed);
        let read = || -> Vec<_> {
            let (mut kafka, committed) = (kafka.borrow_mut(), request.isolation_level == 1);
            let all = self.0.iter();
            all.map(|(&(id, _), (asked, _))| kafka.read(broker, id, asked, committed)).collect()
        };
        let poll = async {
            loop {
                let answers = read();
                if answers.iter().any(is_urgent) || kafka.borrow().brokers[broker] != Health::Up {
                    return answers;
                }
                changed.notified().await;
            }
        };
        let wait = Duration::from_millis(request.max_wait_ms as u64);
        let answers = tokio::time::timeout(wait, poll).await.unwrap_or_else(|_| read());
        let news = self.0.iter_mut().zip(answers).filter_map(|((&(id, index), entry), answer)| {
            let is_news = entry.1.replace(offsets(&answer)) != entry.1 || is_urgent(&answer);
            let topic = FetchableTopicResponse::default().with_topic_id(id);
            is_news.then(|| topic.with_partitions(vec![answer.with_partition_index(index)]))
        });
        FetchResponse::default().with_session_id(1).with_responses(news.collect())
    }
}

impl Kafka {
    fn read(
        &mut self,
        broker: usize,
        id: Uuid,
        asked: &FetchPartition,
        committed: bool,
    ) -> PartitionData {
        let refusal = |error: ResponseError| {
            PartitionData::default().with_error_code(error.code()).with_high_watermark(-1)
        };
        let Some(topic) = self.topics.values_mut().find(|topic| topic.id == Some(id)) else {
            return refusal(ResponseError::UnknownTopicId);
        };
        let log = &mut topic.partitions[asked.partition as usize];
        if let Err(error) = log.check_leader(broker, asked.current_leader_epoch) {
            let leader = LeaderIdAndEpoch::default().with_leader_id(BrokerId(log.leader as i32));
            let leader = chance(50).then(|| leader.with_leader_epoch(log.epoch()));
            return refusal(error).with_current_leader(leader.unwrap_or_default());
        }
        let is_corrupt = log.defect == Some(Defect::Corruption) || chance(self.corruption);
        log.read(asked, committed, is_corrupt).unwrap_or_else(refusal)
    }
}

impl Partition {
    /// Follows Kafka's `Partition.readRecords`.
    fn read(
        &mut self,
        asked: &FetchPartition,
        committed: bool,
        is_corrupt: bool,
    ) -> Result<PartitionData, ResponseError> {
        let (offset, last_epoch) = (asked.fetch_offset, asked.last_fetched_epoch);
        let answer = PartitionData::default()
            .with_high_watermark(self.end)
            .with_last_stable_offset(self.stable)
            .with_log_start_offset(self.start);
        if last_epoch >= 0 && offset >= self.start {
            let (epoch, end) = end_of_epoch(&self.epochs, last_epoch, self.end)
                .ok_or(ResponseError::OffsetOutOfRange)?;
            if epoch < last_epoch || end < offset {
                let diverging = EpochEndOffset::default().with_epoch(epoch).with_end_offset(end);
                return Ok(answer.with_diverging_epoch(diverging));
            }
        }
        if !(self.start..=self.end).contains(&offset) {
            return Err(ResponseError::OffsetOutOfRange);
        }
        let limit = if committed { self.stable } else { self.end };
        let due = self.batches.iter().filter(|one| one.last >= offset && one.base < limit);
        let (mut due, mut bytes) = (due.filter(|_| offset < limit), Vec::new());
        for batch in due.by_ref().take(if chance(70) { usize::MAX } else { fastrand::usize(1..4) })
        {
            bytes.extend(batch.encode());
            self.past.served_until = self.past.served_until.max(batch.last + 1);
        }
        if let Some(last) = bytes.last_mut().filter(|_| is_corrupt) {
            count("corrupt answers");
            self.past.was_corrupt = true;
            *last ^= 1;
        }
        if let Some(cut_off) = due.next().map(|batch| batch.encode()) {
            bytes.extend(&cut_off[..fastrand::usize(..cut_off.len())]);
        }
        Ok(answer.with_records(Some(bytes.into())))
    }
}
