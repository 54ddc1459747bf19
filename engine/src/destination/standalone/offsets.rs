//! Group offsets, in `__consumer_offsets` and in Kafka's own record format.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::{Buf, BufMut, Bytes};
use uuid::Uuid;

use super::table::Table;
use crate::batch::NewRecord;
use crate::clock;
use crate::destination::{Commit, Held, OffsetKey};
use crate::id::{Id, TopicPartition};
use crate::log::{DataDirectory, Log, LogError};
use crate::protocol::OFFSETS_TOPIC;

pub(super) const ID: Id = Id(Uuid::from_bytes(*b"kmirror: offsets"));
const KEY_VERSION: i16 = 1;
const VALUE_VERSION: i16 = 3;
/// Roughly what a commit takes besides its strings.
const BATCH_OVERHEAD: usize = 128;
/// The record header that marks a mirror's commit. Kafka ignores it.
const MIRRORED_HEADER: &str = "kmirror.mirrored";

/// Every group's offsets, as of now.
#[derive(Default)]
pub struct Committed {
    groups: BTreeMap<Arc<str>, BTreeMap<TopicPartition, Commit>>,
    live: HashSet<Arc<str>>,
}

impl Committed {
    /// The groups that have offsets.
    pub fn groups(&self) -> impl Iterator<Item = &Arc<str>> {
        self.groups.keys()
    }

    pub fn of(&self, group: &str) -> Option<&BTreeMap<TopicPartition, Commit>> {
        self.groups.get(group)
    }

    pub fn held(&self, key: &OffsetKey) -> Held {
        Held {
            commit: self.of(&key.group).and_then(|offsets| offsets.get(&key.partition)).cloned(),
            live: self.live.contains(&key.group),
            ..Held::default()
        }
    }

    pub(super) fn mirrored_groups(&self) -> Vec<Arc<str>> {
        let all = self.groups.iter();
        let mirrored = all.filter(|(_, offsets)| offsets.values().any(|commit| commit.mirrored));
        mirrored.map(|(group, _)| Arc::clone(group)).collect()
    }

    /// Removes the commits on `topics` of those `groups` that no client has used here.
    pub(super) fn removals(
        &self,
        groups: &[Arc<str>],
        topics: &HashSet<Arc<str>>,
    ) -> Vec<(OffsetKey, Option<Commit>)> {
        let unused =
            groups.iter().filter(|group| !self.live.contains(*group)).filter_map(|group| {
                Some((
                    group,
                    self.of(group).filter(|all| all.values().all(|commit| commit.mirrored))?,
                ))
            });
        let removals = unused.flat_map(|(group, offsets)| {
            offsets.keys().filter(|partition| topics.contains(&partition.topic)).map(|partition| {
                (OffsetKey { group: Arc::clone(group), partition: partition.clone() }, None)
            })
        });
        removals.collect()
    }

    /// The changes that `decide` wants, out of all commits.
    pub fn revise(
        &self,
        decide: impl Fn(&TopicPartition, &Commit) -> Option<Option<Commit>>,
    ) -> Vec<(OffsetKey, Option<Commit>)> {
        let all = self.groups.iter().flat_map(|(group, offsets)| {
            offsets.iter().map(move |(partition, commit)| (group, partition, commit))
        });
        let change = |(group, partition, commit): (&Arc<str>, &TopicPartition, _)| {
            decide(partition, commit).map(|commit| {
                (OffsetKey { group: Arc::clone(group), partition: partition.clone() }, commit)
            })
        };
        all.filter_map(change).collect()
    }

    /// The commits of `group` as records for Kafka. It lets a commit expire by its time, so they are
    /// dated `now_ms`. They have no leader epoch, which could only stall a consumer.
    pub fn to_records(&self, group: &Arc<str>, now_ms: i64) -> Vec<NewRecord> {
        let record = |(partition, commit): (&TopicPartition, &Commit)| {
            let key = OffsetKey { group: Arc::clone(group), partition: partition.clone() };
            let commit = Commit { leader_epoch: -1, mirrored: false, ..commit.clone() };
            encode(&key, Some(&commit), now_ms)
        };
        self.of(group).into_iter().flatten().map(record).collect()
    }

    /// Notes whether `group` has members.
    pub fn set_live(&mut self, group: &Arc<str>, live: bool) {
        if live {
            self.live.insert(Arc::clone(group))
        } else {
            self.live.remove(group)
        };
    }

    fn apply(&mut self, key: OffsetKey, commit: Option<Commit>) {
        let offsets = self.groups.entry(Arc::clone(&key.group)).or_default();
        match commit {
            Some(commit) => offsets.insert(key.partition, commit),
            None => offsets.remove(&key.partition),
        };
        if offsets.is_empty() {
            self.groups.remove(&key.group);
        }
    }
}

/// A handle to the node's group offsets.
#[derive(Clone)]
pub struct GroupOffsets {
    table: Table,
    committed: Arc<Mutex<Committed>>,
}

impl GroupOffsets {
    /// It waits for the disk.
    pub(super) fn open(directory: &DataDirectory) -> Result<Self, LogError> {
        let (table, mut committed) =
            (Table::open(directory, OFFSETS_TOPIC, ID)?, Committed::default());
        table.replay_records(|record| {
            let mirrored = record.headers().any(|(key, _)| key == MIRRORED_HEADER.as_bytes());
            let commit = match record.value {
                Some(value) => Some(decode_value(value, mirrored)?),
                None => None,
            };
            decode_key(record.key?).map(|key| committed.apply(key, commit))
        })?;
        Ok(Self { table, committed: Arc::new(Mutex::new(committed)) })
    }

    pub(super) fn log(&self) -> &Arc<Log> {
        &self.table.log
    }

    /// Fails if the disk is too full for clients to commit keys and metadata of `bytes`.
    pub fn claim_space(&self, bytes: usize) -> Result<(), LogError> {
        self.log().claim_space(bytes + BATCH_OVERHEAD)
    }

    /// It is never held across I/O, so shards may take it.
    pub fn lock(&self) -> MutexGuard<'_, Committed> {
        self.committed.lock().expect("no thread panics under this lock")
    }

    /// Makes the changes that `decide` wants, durably, with no other change in between. `None` removes
    /// a commit. It waits for the disk.
    pub fn update(
        &self,
        decide: impl FnOnce(&Committed) -> Vec<(OffsetKey, Option<Commit>)>,
    ) -> Result<(), LogError> {
        let mut writer = self.log().blocking_writer();
        let changes = decide(&self.lock());
        let now_ms = clock::now_ms();
        Table::append(
            &mut writer,
            changes.iter().map(|(key, commit)| encode(key, commit.as_ref(), now_ms)).collect(),
        )?;
        let mut committed = self.lock();
        changes.into_iter().for_each(|(key, commit)| committed.apply(key, commit));
        drop((committed, writer));
        self.table.flush()
    }
}

/// Strings have been checked to fit their 16-bit lengths.
pub(super) fn encode(key: &OffsetKey, commit: Option<&Commit>, now_ms: i64) -> NewRecord {
    fn put_string(out: &mut Vec<u8>, text: &str) {
        out.put_i16(text.len().try_into().expect("the text has been checked"));
        out.put_slice(text.as_bytes());
    }
    let mut encoded_key = KEY_VERSION.to_be_bytes().to_vec();
    put_string(&mut encoded_key, &key.group);
    put_string(&mut encoded_key, &key.partition.topic);
    encoded_key.put_i32(key.partition.partition);
    let value = commit.map(|commit| {
        let mut value = VALUE_VERSION.to_be_bytes().to_vec();
        value.put_i64(commit.offset);
        value.put_i32(commit.leader_epoch);
        put_string(&mut value, &commit.metadata);
        value.put_i64(now_ms);
        Bytes::from(value)
    });
    NewRecord {
        key: encoded_key.into(),
        value,
        header: commit.filter(|commit| commit.mirrored).map(|_| MIRRORED_HEADER),
    }
}

fn string<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    let len = usize::try_from(rest.try_get_i16().ok()?).ok()?;
    str::from_utf8(rest.split_off(..len)?).ok()
}

pub(super) fn decode_key(mut rest: &[u8]) -> Option<OffsetKey> {
    rest.try_get_i16().ok().filter(|&version| version == KEY_VERSION)?;
    let (group, topic) = (string(&mut rest)?.into(), string(&mut rest)?.into());
    Some(OffsetKey {
        group,
        partition: TopicPartition { topic, partition: rest.try_get_i32().ok()? },
    })
}

pub(super) fn decode_value(mut rest: &[u8], mirrored: bool) -> Option<Commit> {
    rest.try_get_i16().ok().filter(|&version| version == VALUE_VERSION)?;
    Some(Commit {
        offset: rest.try_get_i64().ok()?,
        leader_epoch: rest.try_get_i32().ok()?,
        metadata: string(&mut rest)?.into(),
        mirrored,
    })
}
