//! What can be asked of a node, and what it answers.

use std::fmt;
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::{
    AdminCall, DescribeNode, MirrorSummary, NodeReport, SummarizeMirrors, TakeSnapshot,
    TakenSnapshot,
};
use crate::config::{Pattern, Properties};
use crate::state::{AbortedTransaction, LostRange, PartitionState, StartFrom};

/// Gives each call its key and its response, in the order of the keys.
macro_rules! calls {
    ($($key:literal $call:ident -> $response:ty;)*) => {
        $(impl AdminCall for $call {
            const KEY: i16 = $key;
            type Response = $response;
        })*

        /// The API keys of the admin calls.
        pub(crate) const KEYS: &[i16] = &[$($key),*];
    };
}

calls! {
    12_790 DescribeMirrors -> Vec<Description>;
    12_791 ListMirrors -> Vec<Listing>;
    12_792 CreateMirror -> Outcome;
    12_793 AlterMirror -> Outcome;
    12_794 DeleteMirror -> Outcome;
    12_795 AddTopicsToMirror -> Outcome;
    12_796 RemoveTopicsFromMirror -> Outcome;
    12_797 PauseMirror -> Outcome;
    12_798 RecoverMirror -> Outcome;
    12_799 LastMirroredOffsets -> Vec<TopicLineage>;
    12_800 ReportShare -> Vec<Share>;
    12_801 Forward -> String;
    12_802 VerifyMirror -> Verification;
    12_803 FollowVerification -> Verification;
    12_804 SummarizeMirrors -> Vec<MirrorSummary>;
    12_805 TakeSnapshot -> TakenSnapshot;
    12_806 DescribeNode -> NodeReport;
}

/// Asks another node of the same cluster about the partitions that it copies.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReportShare {}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Share {
    pub(crate) row: Description,
    /// Where the copy starts, once that is known.
    pub(crate) start: Option<i64>,
    pub(crate) was_complete: bool,
}

/// Hands a call to the node that takes the cluster's commands. The answer is that call's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Forward {
    pub(crate) key: i16,
    pub(crate) body: String,
}

/// Reports on every mirrored partition.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DescribeMirrors {
    /// Only this mirror.
    pub mirror: Option<String>,
}

/// One partition of a mirror, or a problem of the mirror that no partition shows. What is unknown is
/// `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    /// The mirror's name.
    pub mirror: String,
    /// The topic's name.
    pub topic: Option<String>,
    /// The partition's number.
    pub partition: Option<i32>,
    /// The source's high watermark.
    pub source_offset: Option<i64>,
    /// The end of the copy.
    pub destination_offset: Option<i64>,
    /// How many offsets the copy lacks.
    pub lag: Option<i64>,
    /// Where the partition is in the life of a mirror.
    pub state: PartitionState,
    /// What keeps it from being copied.
    pub error_message: Option<String>,
    /// Whether the copy is known to be damaged, or to differ from the source. The error says how.
    #[serde(default)]
    pub damaged: bool,
    /// What an operator should know, and is not an error.
    pub note: Option<String>,
    /// Offsets that the source deleted before they were copied.
    pub lost_ranges: Vec<LostRange>,
    /// The copy has everything that the source had this long ago.
    pub recovery_point_age_ms: Option<u64>,
    /// How long ago the source last answered for the partition.
    pub last_contact_age_ms: Option<u64>,
    /// After a failover, the offset that follows the last mirrored record.
    pub last_mirrored_offset: Option<i64>,
    /// The state of its mirror's metadata sync.
    #[serde(flatten)]
    pub sync: SyncStatus,
}

/// How old a mirror's metadata is. What has never been synced is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SyncStatus {
    /// The list of topics and partitions.
    pub topics_sync_age_ms: Option<u64>,
    /// The topics' settings.
    pub config_sync_age_ms: Option<u64>,
    /// The groups' offsets.
    pub offset_sync_age_ms: Option<u64>,
    /// What keeps one of them from being synced.
    pub sync_error: Option<String>,
    /// The partition that newer offsets have been waiting for.
    pub offsets_held_back_by: Option<String>,
    /// The ACLs.
    pub acl_sync_age_ms: Option<u64>,
    /// What keeps the ACLs from being synced. It holds up nothing else.
    pub acl_sync_error: Option<String>,
}

/// Lists the mirrors.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ListMirrors {}

/// One mirror.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    /// Its name.
    pub mirror: String,
    /// How many topics belong to it, those that are failed over included.
    pub topics: usize,
    /// Unknown until the source has answered.
    pub source_cluster_id: Option<String>,
    /// Its `bootstrap.servers`.
    pub source_bootstrap: String,
}

/// Creates a mirror that has no topics yet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CreateMirror {
    /// Its name.
    pub mirror: String,
    /// Its settings.
    pub config: Properties,
    /// Only say what would happen.
    pub dry_run: bool,
}

/// Changes a mirror's settings while it runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AlterMirror {
    /// The mirror. Without one, the settings are the node's own.
    pub mirror: Option<String>,
    /// The mirror's topics, for `mirror.replication.throttled.replicas`.
    pub topics: Option<Pattern>,
    /// Keys to set.
    pub set: Properties,
    /// Keys to put back to their defaults.
    pub delete: Vec<String>,
    /// Only say what would happen.
    pub dry_run: bool,
}

/// Forgets a mirror whose topics are all stopped. Their data and last mirrored offsets stay.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeleteMirror {
    /// The mirror.
    pub mirror: String,
    /// Only say what would happen.
    pub dry_run: bool,
}

/// Mirrors the source's topics that match, now and whenever it gets more. This is also failback.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AddTopicsToMirror {
    /// The mirror.
    pub mirror: String,
    /// The topics.
    pub topics: Pattern,
    /// Topics to leave out.
    pub exclude: Option<Pattern>,
    /// Where the copies start, of the topics that exist now.
    pub from: StartFrom,
    /// Allows local records to be cut. They are saved first.
    pub truncate: bool,
    /// Only say what would happen.
    pub dry_run: bool,
}

impl AddTopicsToMirror {
    /// Copies `topics` from their first records, and cuts nothing.
    pub fn new(mirror: &str, topics: Pattern) -> Self {
        let (mirror, from) = (mirror.into(), StartFrom::Earliest);
        Self { mirror, topics, exclude: None, from, truncate: false, dry_run: false }
    }
}

/// Stops mirroring topics and opens them for writes. It returns when they take writes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RemoveTopicsFromMirror {
    /// The mirror.
    pub mirror: String,
    /// Without a pattern, all its topics, and the mirror looks for no new ones.
    pub topics: Option<Pattern>,
    /// Makes this a promotion. Without it, it is a failover, which needs no source.
    pub promote: Option<Promotion>,
    /// Commits the group offsets last read, even where they are ahead of the copy of other topics.
    pub latest_offsets: bool,
    /// Only say what would happen.
    pub dry_run: bool,
}

/// The conditions of a failover that loses nothing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Promotion {
    /// For how long the source must have taken no writes.
    pub quiet_period_ms: u64,
    /// After how long to give up, with nothing changed.
    pub timeout_ms: u64,
}

/// Pauses or resumes the copying. Paused topics stay read-only.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PauseMirror {
    /// The mirror.
    pub mirror: String,
    /// Without a pattern, all its topics and those that it finds later.
    pub topics: Option<Pattern>,
    /// False resumes.
    pub paused: bool,
    /// Only say what would happen.
    pub dry_run: bool,
}

/// Starts failed partitions again, and repairs damaged ones.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecoverMirror {
    /// The mirror.
    pub mirror: String,
    /// Without a pattern, all its topics.
    pub topics: Option<Pattern>,
    /// Allows local records to be cut. They are saved first.
    pub truncate: bool,
    /// Only say what would happen.
    pub dry_run: bool,
}

/// Starts to compare copies with their source. The node stops if [`FollowVerification`] is not called
/// within five seconds of each answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VerifyMirror {
    /// The mirror.
    pub mirror: String,
    /// Without a pattern, all its topics.
    pub topics: Option<Pattern>,
    /// How many bytes a second are read from each side. Without it, the node's throttled rate.
    pub rate: Option<NonZeroU64>,
}

/// Waits a moment for the end of a verification.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FollowVerification {
    /// From the last answer.
    pub id: String,
}

/// How far a verification is.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verification {
    /// What [`FollowVerification`] needs.
    pub id: String,
    /// How many partitions it covers.
    pub partitions: usize,
    /// How many of them have their verdicts.
    pub partitions_done: usize,
    /// An estimate, from 0 to 1.
    pub share_done: f64,
    /// How much the source has sent for it.
    pub source_bytes: u64,
    /// There once it is over.
    pub verdicts: Option<Vec<PartitionVerdict>>,
}

/// What a verification says of a partition. The worst comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Verdict {
    /// The copy's files are damaged.
    Damaged,
    /// The copy is sound, and is not what the source has.
    Different,
    /// It could not be compared, or not to the end.
    #[default]
    Unverified,
    /// The offsets that were compared are the same.
    Same,
    /// The copy has no records, and lacks none.
    Empty,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// One partition of a verification, or a topic that is not mirrored. What is unknown is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PartitionVerdict {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: Option<i32>,
    /// Where the partition is in the life of a mirror.
    pub state: PartitionState,
    /// The result.
    pub verdict: Verdict,
    /// The first offset that was compared.
    pub compared_from: Option<i64>,
    /// The offset that follows the last one.
    pub compared_until: Option<i64>,
    /// The source's high watermark.
    pub source_offset: Option<i64>,
    /// Where the first difference or damage is.
    pub offset: Option<i64>,
    /// What it is, or why there is no result.
    pub message: Option<String>,
    /// What to do about it.
    pub advice: Option<String>,
    /// Whether some records are on one side only, so that the latest values of keys were compared.
    pub compacted_differently: bool,
    /// On a joined node, the stock brokers that were read.
    pub replicas: Vec<i32>,
    /// Which other offsets were not compared, and why.
    pub notes: Vec<String>,
}

/// What a call has done or, in a dry run, would do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    /// Whether nothing was changed.
    pub dry_run: bool,
    /// The partitions that the call concerns.
    pub partitions: Vec<PartitionOutcome>,
    /// What an operator should know besides.
    pub notes: Vec<String>,
}

/// What a call does to one partition. What is unknown or does not apply is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PartitionOutcome {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: i32,
    /// Its state afterwards.
    pub state: PartitionState,
    /// Why it has not reached the state that was asked for. The node keeps trying.
    pub error_message: Option<String>,
    /// The local records that are cut.
    pub cut: Option<Cut>,
    /// At failover, the offset that follows the last mirrored record.
    pub last_mirrored_offset: Option<i64>,
    /// At failover, how many offsets are known to be missing. The source may have had more.
    pub known_lag: Option<i64>,
    /// At failover, how old the knowledge behind `known_lag` is.
    pub last_contact_age_ms: Option<u64>,
    /// At failover, the transactions whose marker had not been copied.
    pub aborted_transactions: Vec<AbortedTransaction>,
}

/// The end of a log that is cut off.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cut {
    /// The first offset that is cut.
    pub offset: i64,
    /// How many records that is.
    pub records: u64,
    /// Whether `records` is only an upper bound, since there are too many to count.
    pub estimated: bool,
    /// Their size.
    pub bytes: u64,
    /// The directory on the node in which they are saved, as `.log` files.
    pub saved_in: String,
}

/// Asks what a node's topics have been mirrored from, and up to where.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LastMirroredOffsets {
    /// The topics' names.
    pub topics: Vec<String>,
}

/// Where one topic's records have come from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopicLineage {
    /// The topic's name.
    pub topic: String,
    /// The IDs of the clusters that it is still a mirror of, nearest first.
    pub upstream: Vec<String>,
    /// The last failover of each partition from each cluster.
    pub offsets: Vec<LastMirroredOffset>,
}

/// Up to `offset`, a partition is a copy of the same partition in another cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LastMirroredOffset {
    /// The partition's number.
    pub partition: i32,
    /// The other cluster.
    pub source_cluster_id: String,
    /// The topic's ID there.
    pub source_topic_id: Option<String>,
    /// The offset that follows the last mirrored record.
    pub offset: i64,
    /// That record's leader epoch in the other cluster.
    pub source_epoch: Option<i32>,
    /// That record's leader epoch on this node.
    pub leader_epoch: Option<i32>,
    /// Counts the failovers between the two, so that the later one is known without a clock.
    pub failover: u32,
}
