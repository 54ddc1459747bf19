//! A partition as Kafka gets it: segments and the topic's ID, and nothing else.
//!
//! Kafka trusts a segment that has an index, and would then miss its transactions and producers. It
//! reads one that has none, and builds all of those itself.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use kmirror_io::{Frozen, disk};

use super::error::{Failure, at};
use crate::batch::{self, Batch, Header, NewRecord, ProducerIdMap};
use crate::id::{Id, TopicPartition};
use crate::log::Log;

pub(super) enum Segment {
    /// A file of the node's.
    Linked(PathBuf),
    Written(Vec<u8>),
}

/// The extremes of a partition's batches, which Kafka's settings have to allow for.
#[derive(Clone, Copy, Default)]
pub(super) struct Extremes {
    pub(super) batch_size: usize,
    pub(super) segment_size: usize,
    pub(super) batches_in_segment: usize,
}

impl Extremes {
    pub(super) fn join(self, other: Self) -> Self {
        Self {
            batch_size: self.batch_size.max(other.batch_size),
            segment_size: self.segment_size.max(other.segment_size),
            batches_in_segment: self.batches_in_segment.max(other.batches_in_segment),
        }
    }
}

pub(super) struct Partition {
    pub(super) name: TopicPartition,
    pub(super) topic_id: Id,
    /// By base offset.
    pub(super) segments: BTreeMap<i64, Segment>,
    pub(super) start_offset: i64,
    /// Above that of every batch, or a new follower would skip the batches and never catch up.
    pub(super) leader_epoch: i32,
    pub(super) bytes: u64,
    /// Of them, those in files that have another hard link.
    pub(super) shared_bytes: u64,
    pub(super) extremes: Extremes,
    /// Above every ID in its batches that Kafka could hand out.
    pub(super) next_producer_id: i64,
}

impl Partition {
    pub(super) fn empty(name: TopicPartition, topic_id: Id) -> Self {
        Self {
            name,
            topic_id,
            segments: BTreeMap::new(),
            start_offset: 0,
            leader_epoch: 1,
            bytes: 0,
            shared_bytes: 0,
            extremes: Extremes::default(),
            next_producer_id: 0,
        }
    }

    /// Reads all of `log` that is not hidden.
    pub(super) fn of(name: TopicPartition, topic_id: Id, log: &Log) -> Result<Self, Failure> {
        log.check_batches()?;
        let bounds = log.bounds();
        let mut partition = Self {
            start_offset: bounds.start,
            leader_epoch: bounds.leader_epoch.saturating_add(1),
            ..Self::empty(name, topic_id)
        };
        let mut active_end = None;
        let has_records = bounds.start < bounds.end;
        for (base, path) in log.visible_segments().into_iter().filter(|_| has_records) {
            active_end = partition.read(&path)?;
            partition.segments.extend(active_end.map(|_| (base, Segment::Linked(path))));
        }
        // Kafka takes both ends of a log from its files. Where one lies in a gap, an empty file keeps it.
        let empty = || Segment::Written(Vec::new());
        if active_end != Some(bounds.end) {
            partition.segments.insert(bounds.end, empty());
        }
        if partition.segments.range(..=bounds.start).next().is_none() {
            partition.segments.insert(bounds.start, empty());
        }
        Ok(partition)
    }

    /// Checks a segment, since Kafka would cut the log at the first bad batch without asking. Returns
    /// the offset after its last batch.
    fn read(&mut self, path: &Path) -> Result<Option<i64>, Failure> {
        let bytes = Frozen::open(path).map_err(at("open", path))?;
        let (mut position, mut end) = (0, None);
        let mut found = Extremes { segment_size: bytes.len(), ..Extremes::default() };
        // A failing disk is an error here, and would be SIGBUS below.
        bytes.load(0..bytes.len()).map_err(at("read", path))?;
        while position < bytes.len() {
            let damaged = |cause: &dyn ToString| Failure::Damaged {
                path: path.into(),
                position,
                cause: cause.to_string(),
            };
            let batch = Batch::parse(&bytes[position..]).map_err(|cause| damaged(&cause))?;
            let Batch { header, bytes } = batch.ok_or_else(|| damaged(&"a batch is cut off"))?;
            header.verify(bytes).map_err(|cause| damaged(&cause))?;
            if Some(header.base_offset) < end {
                return Err(damaged(&"a batch overlaps the one before it"));
            }
            if ProducerIdMap::is_untagged(header.producer_id) {
                self.next_producer_id = self.next_producer_id.max(header.producer_id + 1);
            }
            found.batch_size = found.batch_size.max(header.size);
            found.batches_in_segment += 1;
            (position, end) = (position + header.size, Some(header.next_offset()));
        }
        self.bytes += bytes.len() as u64;
        if path.metadata().map_err(at("open", path))?.nlink() > 1 {
            self.shared_bytes += bytes.len() as u64;
        }
        self.extremes = self.extremes.join(found);
        Ok(end)
    }

    /// Makes its directory in `parent`. Nothing is synced.
    pub(super) fn stage(&self, parent: &Path) -> Result<(), Failure> {
        let directory = parent.join(self.name.to_string());
        fs::create_dir(&directory).map_err(at("create", &directory))?;
        // Without it, Kafka sets the directory aside and serves the partition empty.
        let (path, id) = (directory.join("partition.metadata"), self.topic_id);
        fs::write(&path, format!("version: 0\ntopic_id: {id}")).map_err(at("write", &path))?;
        self.segments.iter().try_for_each(|(base, segment)| {
            let path = directory.join(format!("{base:020}.log"));
            match segment {
                // Kafka changes segments in place, so it must not get one that a clone shares.
                Segment::Linked(original) => {
                    disk::open_to_change(original).and_then(|_| fs::hard_link(original, &path))
                }
                Segment::Written(bytes) => fs::write(&path, bytes),
            }
            .map_err(at("create", &path))
        })
    }
}

/// The text of `log-start-offset-checkpoint`. Without it, what is deleted of a first segment would show.
pub(super) fn log_starts(partitions: &[Partition]) -> String {
    let line = |Partition { name, start_offset, .. }: &Partition| {
        format!("{} {} {start_offset}\n", name.topic, name.partition)
    };
    format!("0\n{}\n{}", partitions.len(), partitions.iter().map(line).collect::<String>())
}

/// `records` from offset 0 on, in batches of `batch_records`.
pub(super) fn batches(records: Vec<NewRecord>, batch_records: usize, now_ms: i64) -> Vec<u8> {
    let (offsets, mut rest) =
        ((0..records.len() as i64).step_by(batch_records), records.into_iter());
    let batch = |offset| {
        let mut bytes = batch::build(now_ms, rest.by_ref().take(batch_records));
        let mut header = Header::parse(&bytes).ok().flatten().expect("our own batch is whole");
        header.set_base_offset(&mut bytes, offset);
        bytes
    };
    offsets.flat_map(batch).collect()
}
