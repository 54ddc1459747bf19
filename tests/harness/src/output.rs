//! What the commands print with `--json`. It is spelled out again here, so that a renamed field
//! fails a test as it would fail a user's script.

use std::path::PathBuf;

use serde::Deserialize;

/// One row of `kmirror describe --json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// The mirror's name.
    pub mirror: String,
    /// `None` in the single row of a mirror that has no partitions yet.
    pub topic: Option<String>,
    /// `None` likewise.
    pub partition: Option<i32>,
    /// The source's high watermark.
    pub source_offset: Option<i64>,
    /// The end of the copy.
    pub destination_offset: Option<i64>,
    /// The difference between the two.
    pub lag: Option<i64>,
    /// `MIRRORING`, `FAILED` and so on.
    pub state: Option<String>,
    /// What is wrong.
    pub error_message: Option<String>,
    /// Whether the copy is known to be damaged, or to differ.
    pub damaged: bool,
    /// What holds the copy back without being wrong.
    pub note: Option<String>,
    /// What the source deleted before it was copied.
    #[serde(default)]
    pub lost_ranges: Vec<LostRange>,
    /// How old the copy may be.
    pub recovery_point_age_ms: Option<u64>,
    /// How long ago the source last answered.
    pub last_contact_age_ms: Option<u64>,
    /// After a failover, the offset that follows the last mirrored record.
    pub last_mirrored_offset: Option<i64>,
    /// How long ago the mirror last looked for topics and partitions.
    pub topics_sync_age_ms: Option<u64>,
    /// How long ago it last copied configs.
    pub config_sync_age_ms: Option<u64>,
    /// How long ago it last copied group offsets.
    pub offset_sync_age_ms: Option<u64>,
    /// What keeps one of the three from being copied.
    pub sync_error: Option<String>,
    /// The partition whose copy the group offsets wait for.
    pub offsets_held_back_by: Option<String>,
    /// How old the copy of the source's ACLs is.
    pub acl_sync_age_ms: Option<u64>,
    /// Why they cannot be synced.
    pub acl_sync_error: Option<String>,
}

/// Offsets that were never copied.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct LostRange {
    /// The first one lost.
    pub from: i64,
    /// Where the copy goes on.
    pub to: i64,
}

impl Status {
    /// The ages of topics, configs and group offsets.
    pub fn sync_ages_ms(&self) -> [Option<u64>; 3] {
        [self.topics_sync_age_ms, self.config_sync_age_ms, self.offset_sync_age_ms]
    }

    /// Whether the state is `state`.
    pub fn is(&self, state: &str) -> bool {
        self.state.as_deref() == Some(state)
    }

    /// Whether there is an error and it holds `text`.
    pub fn error_has(&self, text: &str) -> bool {
        self.error_message.as_ref().is_some_and(|error| error.contains(text))
    }

    /// Whether there is a note and it holds `text`.
    pub fn note_has(&self, text: &str) -> bool {
        self.note.as_ref().is_some_and(|note| note.contains(text))
    }
}

/// One row of `kmirror list --json`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    /// The mirror's name.
    pub mirror: String,
    /// How many topics it has.
    pub topics: usize,
    /// `None` until the source has answered.
    pub source_cluster_id: Option<String>,
    /// Its `bootstrap.servers`.
    pub source_bootstrap: String,
}

/// One row of `kmirror verify --json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: Option<i32>,
    /// `SAME`, `DAMAGED` and so on.
    pub verdict: String,
    /// The first offset that was compared.
    pub compared_from: Option<i64>,
    /// The offset after the last.
    pub compared_until: Option<i64>,
    /// Where the first difference is.
    pub offset: Option<i64>,
    /// What it is, or why there is no result.
    pub message: Option<String>,
    /// Whether the latest values of keys were compared.
    pub compacted_differently: bool,
    /// The stock brokers that were read.
    pub replicas: Vec<i32>,
    /// What was not compared.
    pub notes: Vec<String>,
}

impl Verdict {
    /// Asserts the verdict and its offset, and that the message holds `text`.
    #[track_caller]
    pub fn assert_is(&self, verdict: &str, offset: Option<i64>, text: &str) {
        assert_eq!((&*self.verdict, self.offset), (verdict, offset), "{self:#?}");
        assert!(self.message.as_deref().unwrap_or_default().contains(text), "{self:#?}");
    }

    /// Asserts that exactly these offsets were compared, and are the same.
    #[track_caller]
    pub fn assert_same(&self, offsets: std::ops::Range<i64>) {
        let found = (&*self.verdict, self.compared_from, self.compared_until);
        assert_eq!(found, ("SAME", Some(offsets.start), Some(offsets.end)), "{self:#?}");
    }
}

/// What a command that changes something has done, or would do.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// Whether it only looked.
    pub dry_run: bool,
    /// The partitions concerned.
    pub partitions: Vec<PartitionReport>,
    /// Remarks for the operator.
    pub notes: Vec<String>,
}

impl Report {
    /// The entry of a partition, which must have one.
    #[track_caller]
    pub fn of(&self, topic: &str, partition: i32) -> &PartitionReport {
        let mut entries = self.partitions.iter();
        let found = entries.find(|entry| entry.topic == topic && entry.partition == partition);
        found.unwrap_or_else(|| panic!("{topic}-{partition} is not in {self:#?}"))
    }
}

/// One partition of a [`Report`].
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PartitionReport {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: i32,
    /// Its state afterwards.
    pub state: String,
    /// What was taken off the end of its log.
    pub cut: Option<Cut>,
    /// The offset that follows the last mirrored record.
    pub last_mirrored_offset: Option<i64>,
    /// How many offsets the source is known to have had beyond that.
    pub known_lag: Option<i64>,
    /// How long ago the source last answered.
    pub last_contact_age_ms: Option<u64>,
    /// The transactions that a failover ended.
    pub aborted_transactions: Vec<AbortedTransaction>,
}

/// Records that were taken off the end of a log.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cut {
    /// The first one's offset.
    pub offset: i64,
    /// How many they are.
    pub records: u64,
    /// Their size.
    pub bytes: u64,
    /// The directory that has them now.
    pub saved_in: PathBuf,
}

/// A transaction whose marker a failover did not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AbortedTransaction {
    /// Its producer's ID on the source.
    pub producer_id: i64,
    /// Where it starts.
    pub first_offset: i64,
}
