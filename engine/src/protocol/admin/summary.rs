//! The calls that monitoring repeats. Their answers stay small however many partitions there are.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Description, SyncStatus};
use crate::state::PartitionState;
use crate::state::commands::some_of;

/// A summary has the totals of this many topics.
const TOPICS_MAX: usize = 500;
/// It has this many remarks of each kind.
const REMARKS_MAX: usize = 3;
/// Even a copy that keeps up is a few polls old.
const KEEPING_UP_MS: u64 = 5000;

/// Sums up each mirror.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SummarizeMirrors {}

/// Reports on the node that is asked, also where several share the mirrors.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DescribeNode {}

/// Some partitions together. Offsets and ages leave out those that are STOPPED, and are unknown if any
/// other's is, or if there is no other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    /// How many partitions are in each state that has any.
    pub states: BTreeMap<PartitionState, usize>,
    /// How many have an error.
    pub with_errors: usize,
    /// How many are damaged.
    pub damaged: usize,
    /// How many offsets the source deleted before they were copied.
    pub lost_offsets: i64,
    /// The sum of the ends of the copies.
    pub destination_offset: Option<i64>,
    /// How many offsets the copies lack.
    pub lag: Option<i64>,
    /// The oldest recovery point.
    pub recovery_point_age_ms: Option<u64>,
    /// The longest silence of the source.
    pub last_contact_age_ms: Option<u64>,
}

impl Totals {
    /// Those of the partitions among `rows`.
    pub fn of(rows: &[Description]) -> Self {
        let partitions = || rows.iter().filter(|row| row.partition.is_some());
        let copies = || rows.iter().filter(|row| row.is_copy());
        let sum = |value: fn(&Description) -> Option<i64>| {
            copies().map(value).reduce(|one, other| Some(one?.saturating_add(other?))).flatten()
        };
        let oldest = |age: fn(&Description) -> Option<u64>| {
            copies().map(age).reduce(|one, other| Some(one?.max(other?))).flatten()
        };
        let mut states = BTreeMap::new();
        partitions().for_each(|row| *states.entry(row.state).or_default() += 1);
        let lost = partitions().flat_map(|row| &row.lost_ranges);
        Self {
            states,
            with_errors: partitions().filter(|row| row.error_message.is_some()).count(),
            damaged: partitions().filter(|row| row.damaged).count(),
            lost_offsets: lost.fold(0, |sum, it| sum.saturating_add(it.to.saturating_sub(it.from))),
            destination_offset: sum(|row| row.destination_offset),
            lag: sum(|row| row.lag),
            recovery_point_age_ms: oldest(|row| row.recovery_point_age_ms),
            last_contact_age_ms: oldest(|row| row.last_contact_age_ms),
        }
    }

    /// How many partitions there are.
    pub fn partitions(&self) -> usize {
        self.states.values().sum()
    }

    /// How many are in `state`.
    pub fn count(&self, state: PartitionState) -> usize {
        self.states.get(&state).copied().unwrap_or(0)
    }

    /// Whether there are partitions, and all take writes.
    pub fn is_failed_over(&self) -> bool {
        self.states.keys().eq([&PartitionState::Stopped])
    }

    /// Whether each is known to follow its source closely.
    pub fn keeps_up(&self) -> bool {
        self.with_errors == 0
            && self.lag.is_some()
            && self.recovery_point_age_ms.is_some_and(|ms| ms <= KEEPING_UP_MS)
    }

    /// The states in words: `MIRRORING`, or `7 MIRRORING, 1 FAILED`.
    pub fn state_names(&self) -> String {
        let name = |(state, count): (&PartitionState, _)| match self.states.len() {
            1 => state.to_string(),
            _ => format!("{count} {state}"),
        };
        self.states.iter().map(name).collect::<Vec<_>>().join(", ")
    }
}

/// What a remark is about. The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RemarkKind {
    /// Partitions that are FAILED or damaged.
    Failure,
    /// Topics that match and are not mirrored.
    Skipped,
    /// An error that can pass.
    Error,
    /// Offsets that were not copied in time.
    Lost,
    /// Anything else that an operator should know.
    Note,
}

impl Description {
    /// Whether it is about a partition that is not failed over.
    fn is_copy(&self) -> bool {
        self.partition.is_some() && self.state != PartitionState::Stopped
    }

    /// Its partition or topic, unless it is about the whole mirror.
    pub fn name(&self) -> Option<String> {
        let topic = self.topic.as_ref()?;
        Some(self.partition.map_or(topic.clone(), |partition| format!("{topic}-{partition}")))
    }

    /// Its error, its note and its losses.
    pub fn remarks(&self) -> impl Iterator<Item = (RemarkKind, String)> {
        let kind = match (&self.topic, self.partition) {
            (Some(_), None) => RemarkKind::Skipped,
            _ if self.damaged || self.state == PartitionState::Failed => RemarkKind::Failure,
            _ => RemarkKind::Error,
        };
        let lost = self.lost_ranges.iter().map(|lost| {
            let (from, to) = (lost.from, lost.to - 1);
            format!("the source deleted the offsets {from} to {to} before they were copied")
        });
        (self.error_message.iter().map(move |error| (kind, error.clone())))
            .chain(self.note.iter().map(|note| (RemarkKind::Note, note.clone())))
            .chain(lost.map(|lost| (RemarkKind::Lost, lost)))
    }
}

/// One mirror in brief.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MirrorSummary {
    /// Its name.
    pub mirror: String,
    /// All its partitions.
    pub totals: Totals,
    /// The state of its metadata sync.
    pub sync: SyncStatus,
    /// The partition with the oldest recovery point, or one that has none.
    pub oldest_partition: Option<String>,
    /// How many topics it has.
    pub topic_count: usize,
    /// How many of them are not failed over.
    pub copied_topics: usize,
    /// The first few that are.
    pub stopped_topics: Option<String>,
    /// Up to 500 topics: first those that do not keep up, and then by name.
    pub topics: Vec<(String, Totals)>,
    /// How many topics match and are not mirrored.
    pub skipped_topics: usize,
    /// The first few copies that hold transactions, if the destination would take none after a failover.
    pub transactional_topics: Option<String>,
    /// The most widespread of each kind, with the first few partitions that have them.
    pub remarks: Vec<(RemarkKind, String)>,
}

impl MirrorSummary {
    /// `rows` are one mirror's, topic by topic. There is at least one.
    pub(crate) fn of(rows: &[Description]) -> Self {
        let by_topic = rows.chunk_by(|one, other| one.topic == other.topic);
        let mut topics: Vec<_> = by_topic
            .filter(|rows| rows[0].partition.is_some())
            .filter_map(|rows| Some((rows[0].topic.clone()?, Totals::of(rows))))
            .collect();
        // An order by age would change at each scrape, and so would the series that are exported.
        topics.sort_by_key(|(_, totals)| (totals.is_failed_over(), totals.keeps_up()));
        let topic_count = topics.len();
        let copied_topics = topics.partition_point(|(_, totals)| !totals.is_failed_over());
        let stopped: Vec<_> = topics[copied_topics..].iter().map(|(name, _)| name).collect();
        let stopped_topics = (!stopped.is_empty()).then(|| some_of(stopped));
        topics.truncate(TOPICS_MAX);
        let copies = || rows.iter().filter(|row| row.is_copy());
        let oldest =
            copies().min_by_key(|row| Reverse(row.recovery_point_age_ms.unwrap_or(u64::MAX)));
        let is_skipped = |row: &&Description| row.topic.is_some() && row.partition.is_none();
        Self {
            mirror: rows[0].mirror.clone(),
            totals: Totals::of(rows),
            sync: copies().next().unwrap_or(&rows[0]).sync.clone(),
            oldest_partition: oldest.and_then(Description::name),
            topic_count,
            copied_topics,
            stopped_topics,
            topics,
            skipped_topics: rows.iter().filter(is_skipped).count(),
            transactional_topics: None,
            remarks: widespread_remarks(rows),
        }
    }
}

fn widespread_remarks(rows: &[Description]) -> Vec<(RemarkKind, String)> {
    let mut all: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for row in rows {
        row.remarks().for_each(|remark| all.entry(remark).or_default().extend(row.name()));
    }
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|((kind, _), names)| (*kind, !names.is_empty(), Reverse(names.len())));
    let mut remarks = Vec::new();
    for alike in all.chunk_by(|one, other| one.0.0 == other.0.0) {
        let (kind, rest) = (alike[0].0.0, alike.len().saturating_sub(REMARKS_MAX));
        let shown = alike.iter().take(REMARKS_MAX).map(|((_, text), names)| match names[..] {
            [] => text.clone(),
            _ => format!("{}: {text}", some_of(names)),
        });
        let more = (rest > 0).then(|| format!("and {rest} more; `kmirror describe` has them"));
        remarks.extend(shown.chain(more).map(|text| (kind, text)));
    }
    remarks
}

/// What is one node's own. What is unknown is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    /// Its `node.id`.
    pub node_id: i32,
    /// Whether it has joined a Kafka cluster.
    pub joined: bool,
    /// How often it looks for new topics and partitions.
    pub metadata_refresh_ms: u64,
    /// The file system of its data directory.
    pub disk: Option<Disk>,
    /// Its own certificates, and for each mirror that of the source's brokers which expires first.
    pub certificates: Vec<Certificate>,
    /// On a standalone node, the users whom an ACL allows something and who cannot log in.
    pub users_without_credentials: Option<Vec<String>>,
    /// What it has fetched for each mirror since it was started.
    pub traffic: Vec<Traffic>,
    /// Why any of this is missing.
    pub errors: Vec<String>,
}

/// The size of a file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    /// What the node can still allocate.
    pub free_bytes: u64,
    /// All of it.
    pub total_bytes: u64,
}

/// A certificate that a mirror or its clients depend on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Certificate {
    /// Who shows it.
    pub owner: String,
    /// In seconds since 1970.
    pub expires_at: i64,
}

/// One node's counts for one mirror.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    /// The mirror's name.
    pub mirror: String,
    /// The size of the batches that it has copied.
    pub bytes: u64,
    /// For how long a quota on the source has held any of its connections back.
    pub source_throttled_ms: u64,
    /// For how long the node's own throttle has.
    pub destination_throttled_ms: u64,
}
