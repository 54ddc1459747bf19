//! `__mirror_state` as a replicated topic that every node reads and writes.
//!
//! A topic has no conditional write, but an idempotent producer's sequence numbers make one. All nodes
//! write under one producer ID, and number a batch after the last that they have read. The broker takes
//! it only if that was the last, so nobody writes without having seen all that came before.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use serde::{Deserialize, Serialize};

use super::Joined;
use super::brokers::check;
use super::guard::Order;
use super::image::Place;
use crate::acl::Acl;
use crate::batch::records::Records;
use crate::batch::{self, Batch, Header};
use crate::client::{Connection, Leader, backoff};
use crate::clock;
use crate::id::Id;
use crate::log::Origin;
use crate::protocol::admin::to_json;
use crate::protocol::string;
use crate::state::{Change, STATE_TOPIC};

/// Far above what Kafka hands out.
const PRODUCER_ID: i64 = 1279 << 50;
/// The last version that names the topic.
const PRODUCE_VERSION: i16 = 12;
const REPLICATION_TIMEOUT_MS: i32 = 4000;
/// A write is tried for this long, which outlasts the fencing of a dead broker.
const WRITE_PATIENCE: Duration = Duration::from_secs(20);
/// A write is one batch, which a broker limits in size.
pub(super) const MARKS_PER_WRITE: usize = 5000;

pub type Entry = (Bytes, Option<Bytes>);

/// The keys that only a joined node has.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Key {
    Mark { topic_id: Id, partition: i32 },
    Home { topic_id: Id, partition: i32 },
    Acl(Acl),
    Group { group: Arc<str> },
}

impl Key {
    pub fn with(self, value: Option<&impl Serialize>) -> Entry {
        (to_json(&self), value.map(to_json))
    }
}

/// What a partition's leader leaves for the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Mark {
    /// The writer's. A leader of an earlier epoch does not overwrite it.
    pub leader_epoch: i32,
    pub origin: Origin,
    /// The cuts that some replica may not have made.
    pub orders: Vec<Order>,
}

/// Who wants an ACL.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claimants {
    pub mirrors: BTreeSet<Arc<str>>,
    /// Whether kmirror has created it, and so may delete it.
    pub created: bool,
}

/// The latest value of each key, as far as the topic has been read.
#[derive(Default)]
pub struct Tables {
    pub marks: HashMap<Place, Mark>,
    /// The stock replicas that a partition gets back, after a hand-over without some of them.
    pub homes: HashMap<Place, Vec<i32>>,
    pub acls: BTreeMap<Acl, Claimants>,
    /// The groups for which a mirror has committed.
    pub groups: HashSet<Arc<str>>,
    /// The changes that the coordinator has neither made nor taken, with their keys.
    pub news: Vec<(Bytes, Change)>,
}

impl Tables {
    fn apply(&mut self, key: &[u8], value: Option<&[u8]>, is_own: bool) -> serde_json::Result<()> {
        match (serde_json::from_slice(key), value) {
            (Ok(Key::Mark { topic_id, partition }), Some(value)) => {
                self.marks.insert((topic_id, partition), serde_json::from_slice(value)?);
            }
            (Ok(Key::Mark { topic_id, partition }), None) => {
                _ = self.marks.remove(&(topic_id, partition))
            }
            (Ok(Key::Home { topic_id, partition }), Some(value)) => {
                self.homes.insert((topic_id, partition), serde_json::from_slice(value)?);
            }
            (Ok(Key::Home { topic_id, partition }), None) => {
                _ = self.homes.remove(&(topic_id, partition))
            }
            (Ok(Key::Acl(acl)), Some(value)) => {
                _ = self.acls.insert(acl, serde_json::from_slice(value)?)
            }
            (Ok(Key::Acl(acl)), None) => _ = self.acls.remove(&acl),
            (Ok(Key::Group { group }), Some(_)) => _ = self.groups.insert(group),
            (Ok(Key::Group { group }), None) => _ = self.groups.remove(&group),
            (Err(_), _) if is_own => {}
            // Somebody has tried the topic with a console producer.
            (Err(error), _) if !error.is_data() => {}
            (Err(_), _) => {
                self.news.push((Bytes::copy_from_slice(key), Change::decode(key, value)?))
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Cursor {
    topic_id: Option<Id>,
    offset: i64,
    sequence: i32,
    /// The CRC of the batch that this node is writing, until it has been read back.
    awaited: Option<u32>,
}

#[derive(Default)]
pub struct Store {
    cursor: tokio::sync::Mutex<Cursor>,
    pub tables: RefCell<Tables>,
    /// Whether the coordinator has taken news that its wishes do not show yet.
    pub is_digesting: Cell<bool>,
}

impl Store {
    fn apply(&self, cursor: &mut Cursor, batch: Batch<'_>) -> Result<(), String> {
        let header = batch.header;
        let is_own = cursor.awaited == Some(header.crc);
        if !header.is_control() {
            for record in Records::of(batch).map_err(|cause| cause.to_string())?.iter() {
                let record = record.map_err(|cause| cause.to_string())?;
                let applied = self.tables.borrow_mut().apply(
                    record.key.unwrap_or_default(),
                    record.value,
                    is_own,
                );
                applied.map_err(|cause| format!("{cause}; a newer kmirror may have written it"))?;
            }
        }
        if header.producer_id == PRODUCER_ID {
            cursor.sequence = header.sequence_at(header.next_offset());
        }
        cursor.offset = header.next_offset();
        cursor.awaited.take_if(|_| is_own);
        Ok(())
    }
}

impl Joined {
    fn state_leader(&self, cursor: &mut Cursor) -> Result<Leader, String> {
        let image = self.image();
        let topic = image.topic(STATE_TOPIC).ok_or("it does not exist")?;
        if *cursor.topic_id.get_or_insert(topic.id) != topic.id {
            return Err("it has been deleted and created again; restart kmirror".into());
        }
        let partition = topic.partition(0).filter(|partition| image.is_stock(partition.leader));
        partition
            .map(|one| Leader { id: one.leader, epoch: one.leader_epoch })
            .ok_or("it has no leader".into())
    }

    async fn read_state(&self, cursor: &mut Cursor) -> Result<(), String> {
        let (leader, from) = (self.state_leader(cursor)?, cursor.offset);
        let read = async |connection: &mut Connection| {
            connection.read_to_end(STATE_TOPIC, leader, from).await
        };
        for records in self.brokers.with(&self.image(), leader.id, read).await? {
            for batch in batch::batches(&records) {
                let applied = batch
                    .map_err(|cause| cause.to_string())
                    .and_then(|batch| self.store.apply(cursor, batch));
                applied
                    .map_err(|cause| format!("the record at offset {}: {cause}", cursor.offset))?;
            }
        }
        if !self.store.tables.borrow().news.is_empty() {
            self.changes.notify_one();
        }
        Ok(())
    }

    /// Reads all that has been written so far.
    pub(super) async fn catch_up(&self) -> Result<(), String> {
        let read = self.read_state(&mut *self.store.cursor.lock().await).await;
        read.map_err(|error| format!("cannot read {STATE_TOPIC}: {error}"))
    }

    /// Stores what `make` returns, all or none. It is called again whenever another node has got in
    /// first. After an error the entries may still arrive, and then count as another node's.
    pub(super) async fn write(
        &self,
        make: impl Fn(&Tables) -> Result<Vec<Entry>, String>,
    ) -> Result<(), String> {
        let cursor = &mut *self.store.cursor.lock().await;
        let deadline = Instant::now() + WRITE_PATIENCE;
        let (mut failures, mut sent) = (0, None::<(i32, Bytes)>);
        let written = loop {
            // Sending the same batch again is harmless, so it is kept for as long as it could be the next.
            let batch = match sent.take().filter(|(sequence, _)| *sequence == cursor.sequence) {
                Some((_, batch)) => batch,
                None => match make(&self.store.tables.borrow()) {
                    Ok(entries) if !entries.is_empty() => batch::build_sequenced(
                        clock::now_ms(),
                        (PRODUCER_ID, cursor.sequence),
                        entries,
                    )
                    .into(),
                    nothing => break nothing.map(drop),
                },
            };
            cursor.awaited = Header::parse(&batch).ok().flatten().map(|header| header.crc);
            sent = Some((cursor.sequence, batch.clone()));
            // Even a success can be the answer to another node's batch, so only reading tells.
            let produced = self.produce(cursor, batch).await;
            match produced.and(self.read_state(cursor).await) {
                _ if cursor.awaited.is_none() => break Ok(()),
                outcome if Instant::now() >= deadline => {
                    let error =
                        outcome.err().unwrap_or_else(|| "other nodes keep getting in first".into());
                    break Err(format!("cannot write to {STATE_TOPIC}: {error}"));
                }
                Ok(()) => {}
                Err(_) => {
                    failures += 1;
                    tokio::time::sleep(backoff(failures) / 8).await;
                }
            }
        };
        cursor.awaited = None;
        written
    }

    async fn produce(&self, cursor: &mut Cursor, batch: Bytes) -> Result<(), String> {
        let partition = PartitionProduceData::default().with_records(Some(batch));
        let topic = TopicProduceData::default()
            .with_name(string(STATE_TOPIC))
            .with_partition_data(vec![partition]);
        let request = ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(REPLICATION_TIMEOUT_MS)
            .with_topic_data(vec![topic]);
        let leader = self.state_leader(cursor)?;
        let response =
            self.brokers.call(&self.image(), leader.id, &request, PRODUCE_VERSION).await?;
        let answers = response.responses.iter().flat_map(|topic| &topic.partition_responses);
        answers
            .filter(|answer| answer.error_code != ResponseError::OutOfOrderSequenceNumber.code())
            .try_for_each(|answer| check(answer.error_code, answer.error_message.as_ref()))
    }

    /// Changes the marks of partitions that this node leads in the given epochs, if it still does.
    pub(super) async fn write_marks<T>(
        &self,
        items: &[(Place, i32, T)],
        change: impl Fn(&mut Mark, &T),
    ) -> Result<(), String> {
        let entries = |items: &[(Place, i32, T)], tables: &Tables| {
            let (image, mut entries) = (self.image(), Vec::new());
            for &(place @ (topic_id, partition), leader_epoch, ref item) in items {
                self.check_stint(None)?;
                let mut mark = tables.marks.get(&place).cloned().unwrap_or_default();
                let is_current =
                    image.at(place).is_some_and(|(_, now)| now.leader_epoch == leader_epoch);
                if is_current && mark.leader_epoch <= leader_epoch {
                    mark.leader_epoch = leader_epoch;
                    change(&mut mark, item);
                    entries.push(Key::Mark { topic_id, partition }.with(Some(&mark)));
                }
            }
            Ok(entries)
        };
        for items in items.chunks(MARKS_PER_WRITE) {
            self.write(|tables| entries(items, tables)).await?;
        }
        Ok(())
    }

    pub(super) fn mark(&self, place: Place) -> Mark {
        self.store.tables.borrow().marks.get(&place).cloned().unwrap_or_default()
    }
}
