//! Reads the logs of stock replicas, whether they lead or follow.

use std::collections::HashMap;
use std::ops::ControlFlow;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ReplicaState};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::{
    DescribeProducersRequest, FetchRequest, describe_producers_request,
};

use super::brokers::{Brokers, check, group};
use super::guard::Replica;
use super::image::{Image, Place};
use crate::batch::{self, Batch};
use crate::client::{Connection, Leader};
use crate::id::Id;
use crate::log::{OpenTransaction, Outline};
use crate::protocol::{EARLIEST, LATEST, string};

/// With this replica ID, ListOffsets is answered by a follower too, and with its log end.
const DEBUGGING_REPLICA: i32 = -2;
/// With this one, Fetch is answered by a follower too, and past its high watermark.
const UNCOMMITTED_READER: i32 = -3;
/// The first version that carries a broker epoch.
const FETCH_VERSION: i16 = 15;
const READ_BYTES_MAX: usize = 16 << 20;
const LEFT_OUT: &str = "a broker of the destination leaves the partition out of its answer";

/// An answer for each partition, or why there is none.
pub type ByPlace<T> = HashMap<Place, Result<T, String>>;

/// What to fetch of one partition.
#[derive(Clone, Copy, Debug)]
pub struct Ask {
    pub place: Place,
    pub offset: i64,
    pub last_epoch: Option<i32>,
    pub max_bytes: usize,
}

/// The replicas on one stock broker. It answers only once it is in the leader epochs of `image`, and so
/// has stopped following any earlier leader.
pub struct Replicas<'a> {
    pub brokers: &'a Brokers,
    pub image: &'a Image,
    pub id: i32,
}

/// The leader epochs of a replica, found from the last one down.
pub struct Walk {
    replica: Replica,
    pub asking: i32,
    /// Each epoch with its end offset.
    ends: Vec<(i32, i64)>,
}

impl Walk {
    /// Of a replica with these offsets. One that ends at 0 has nothing to be asked.
    pub fn new(start: i64, end: i64, leader_epoch: i32) -> Self {
        // Until it says otherwise, all that it has may be committed.
        let replica =
            Replica { outline: Outline { start, end, ..Outline::default() }, high_watermark: end };
        Self { replica, asking: leader_epoch, ends: Vec::new() }
    }

    /// Takes the answer about `asking`, and says whether there is more to ask.
    pub fn handle(&mut self, answer: &PartitionData) -> Result<bool, String> {
        // It has no epoch that high.
        if answer.error_code == ResponseError::OffsetOutOfRange.code() {
            self.asking -= 1;
            return Ok(self.asking >= 0 && self.ends.is_empty());
        }
        check(answer.error_code, None)?;
        self.replica.high_watermark = answer.high_watermark;
        let (epoch, end) = (answer.diverging_epoch.epoch, answer.diverging_epoch.end_offset);
        // Below its first epoch, a replica makes one up that ends where the first one starts.
        if self.ends.last().is_some_and(|&(_, known)| known == end) && self.ends.len() > 1 {
            return Ok(false);
        }
        self.ends.push((epoch, end));
        self.asking = epoch - 1;
        Ok(self.asking >= 0 && (end > self.replica.outline.start || self.ends.len() == 1))
    }

    pub fn finish(mut self) -> Replica {
        let outline = &mut self.replica.outline;
        let mut start = outline.start;
        for (epoch, end) in self.ends.into_iter().rev() {
            outline.epochs.assign(epoch, start);
            start = end.max(start);
        }
        self.replica
    }
}

impl Replicas<'_> {
    fn leader_epoch(&self, place: Place) -> i32 {
        self.image.at(place).map_or(-1, |(_, partition)| partition.leader_epoch)
    }

    fn place_of(&self, topic: &str, index: i32) -> Option<Place> {
        Some((self.image.topic(topic)?.id, index))
    }

    /// What `timestamp` of ListOffsets stands for in each of `places`. The latest is the log end.
    pub async fn list_offsets(
        &self,
        places: &[Place],
        timestamp: i64,
    ) -> Result<HashMap<Place, ListOffsetsPartitionResponse>, String> {
        let found = places.iter().filter_map(|&place| self.image.at(place));
        let asked: Vec<_> = found
            .map(|(topic, partition)| {
                (topic.name_of(partition), Leader { id: self.id, epoch: partition.leader_epoch })
            })
            .collect();
        let ask = async |connection: &mut Connection| {
            connection.list_offsets_as(DEBUGGING_REPLICA, &asked, timestamp).await
        };
        let topics = self.brokers.with(self.image, self.id, ask).await?.topics;
        let answers = topics.into_iter().flat_map(|topic| {
            topic.partitions.into_iter().filter_map(move |answer| {
                Some((self.place_of(&topic.name, answer.partition_index)?, answer))
            })
        });
        Ok(answers.collect())
    }

    /// As [`Replicas::list_offsets`], for the offsets alone.
    pub async fn offsets(&self, places: &[Place], timestamp: i64) -> Result<ByPlace<i64>, String> {
        let answers = self.list_offsets(places, timestamp).await?;
        let offset = |place| {
            let answer = answers.get(place).ok_or(LEFT_OUT)?;
            check(answer.error_code, None).map(|()| answer.offset)
        };
        Ok(places.iter().map(|place| (*place, offset(place))).collect())
    }

    /// Reads up to the log end, without a wait.
    pub async fn read(&self, asks: &[Ask]) -> Result<HashMap<Place, PartitionData>, String> {
        self.fetch((UNCOMMITTED_READER, -1), asks).await
    }

    /// Fetches as the replica with this broker ID and epoch.
    pub async fn fetch(
        &self,
        (replica_id, broker_epoch): (i32, i64),
        asks: &[Ask],
    ) -> Result<HashMap<Place, PartitionData>, String> {
        let partitions = asks.iter().map(|ask| {
            let partition = FetchPartition::default()
                .with_partition(ask.place.1)
                .with_current_leader_epoch(self.leader_epoch(ask.place))
                .with_fetch_offset(ask.offset)
                .with_last_fetched_epoch(ask.last_epoch.unwrap_or(-1))
                .with_partition_max_bytes(ask.max_bytes.min(READ_BYTES_MAX) as i32);
            (ask.place.0, partition)
        });
        let topics = group(partitions).into_iter().map(|(id, partitions)| {
            FetchTopic::default().with_topic_id(id.0).with_partitions(partitions)
        });
        let replica = ReplicaState::default()
            .with_replica_id(replica_id.into())
            .with_replica_epoch(broker_epoch);
        let request = FetchRequest::default()
            .with_replica_state(replica)
            .with_max_bytes(READ_BYTES_MAX as i32)
            .with_topics(topics.collect());
        let response = self.brokers.call(self.image, self.id, &request, FETCH_VERSION).await?;
        check(response.error_code, None)?;
        let answers = response.responses.into_iter().flat_map(|topic| {
            let id = Id(topic.topic_id);
            topic.partitions.into_iter().map(move |answer| ((id, answer.partition_index), answer))
        });
        Ok(answers.collect())
    }

    /// Shows `visit` the batches that have an offset in `offsets`, one answer's worth at a time.
    pub async fn scan(
        &self,
        place: Place,
        mut offsets: std::ops::Range<i64>,
        max_bytes: usize,
        mut visit: impl AsyncFnMut(&[Batch<'_>]) -> Result<ControlFlow<()>, String>,
    ) -> Result<(), String> {
        while !offsets.is_empty() {
            let ask = Ask { place, offset: offsets.start, last_epoch: None, max_bytes };
            let answer = self.read(&[ask]).await?.remove(&place).ok_or(LEFT_OUT)?;
            check(answer.error_code, None)?;
            let batches = batch::batches(answer.records.as_deref().unwrap_or_default());
            let verified = batches.map(|batch| {
                batch.and_then(|batch| batch.header.verify(batch.bytes).map(|()| batch))
            });
            let batches: Vec<_> = verified.collect::<Result<_, _>>().map_err(|cause| {
                format!(
                    "broker {} has a damaged batch from offset {} on: {cause}",
                    self.id, offsets.start
                )
            })?;
            let last = batches
                .last()
                .ok_or_else(|| format!("broker {} lacks offset {}", self.id, offsets.start))?;
            offsets.start = last.header.next_offset();
            if visit(&batches).await?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// The offsets and leader epochs of each of `places`.
    pub async fn survey(&self, places: &[Place]) -> ByPlace<Replica> {
        let mut found = HashMap::new();
        if let Err(error) = self.walk(places, &mut found).await {
            places
                .iter()
                .for_each(|&place| _ = found.entry(place).or_insert_with(|| Err(error.clone())));
        }
        found
    }

    async fn walk(&self, places: &[Place], found: &mut ByPlace<Replica>) -> Result<(), String> {
        let starts = self.offsets(places, EARLIEST).await?;
        let mut walks = HashMap::new();
        for (place, end) in self.offsets(places, LATEST).await? {
            let start = starts[&place].clone();
            match start.and_then(|start| Ok(Walk::new(start, end?, self.leader_epoch(place)))) {
                Ok(walk) if walk.replica.outline.end > 0 => _ = walks.insert(place, walk),
                settled => _ = found.insert(place, settled.map(Walk::finish)),
            }
        }
        while !walks.is_empty() {
            // A fetch from beyond the end is answered with where the epoch ends.
            let ask = |(&place, walk): (_, &Walk)| Ask {
                place,
                offset: i64::MAX,
                last_epoch: Some(walk.asking),
                max_bytes: 0,
            };
            let answers = self.read(&walks.iter().map(ask).collect::<Vec<_>>()).await?;
            for (place, mut walk) in std::mem::take(&mut walks) {
                match answers
                    .get(&place)
                    .ok_or(LEFT_OUT.into())
                    .and_then(|answer| walk.handle(answer))
                {
                    Ok(true) => _ = walks.insert(place, walk),
                    outcome => _ = found.insert(place, outcome.map(|_| walk.finish())),
                }
            }
        }
        Ok(())
    }

    /// The transactions that are open at the log end of each of `places` for which there is an answer.
    pub async fn open_transactions(
        &self,
        places: &[Place],
    ) -> Result<ByPlace<Vec<OpenTransaction>>, String> {
        let named = places
            .iter()
            .filter_map(|&(id, index)| Some((&self.image.topic_by_id(id)?.name, index)));
        let topics = group(named).into_iter().map(|(name, indexes)| {
            describe_producers_request::TopicRequest::default()
                .with_name(string(name))
                .with_partition_indexes(indexes)
        });
        let request = DescribeProducersRequest::default().with_topics(topics.collect());
        let response = self.brokers.call(self.image, self.id, &request, 0).await?;
        let answers = response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().filter_map(|answer| {
                let open = answer
                    .active_producers
                    .iter()
                    .filter(|state| state.current_txn_start_offset >= 0);
                let open = open.map(|state| OpenTransaction {
                    producer_id: state.producer_id.0,
                    producer_epoch: state.producer_epoch as i16,
                    first_offset: state.current_txn_start_offset,
                });
                let open = check(answer.error_code, answer.error_message.as_ref())
                    .map(|()| open.collect());
                Some((self.place_of(&topic.name, answer.partition_index)?, open))
            })
        });
        Ok(answers.collect())
    }
}
