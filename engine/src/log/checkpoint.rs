//! The record of how much of a log is durable.
//!
//! Two files are overwritten in turn, so a torn write leaves the other one. Each is one line: a
//! CRC-32C in hexadecimal, a space, and JSON.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::contents::{Contents, Summary};
use super::error::{Context, LogError};
use super::files::Unsynced;
use crate::id::Id;

/// Padding keeps the file's size from changing, which makes its sync cheaper.
const SIZE_STEP: usize = 1024;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Checkpoint {
    pub(super) sequence: u64,
    pub(super) topic_id: String,
    /// How many sealed segments the log needs, so that a missing one is not taken for a gap.
    pub(super) sealed_count: usize,
    /// How many of them have a transaction index, without which aborted records would show.
    pub(super) aborted_count: usize,
    /// The base offset of the first of them, which a hidden one could otherwise stand in for.
    pub(super) first_sealed: Option<i64>,
    pub(super) summary: Summary,
}

fn path(directory: &Path, sequence: u64) -> PathBuf {
    directory.join(format!("kmirror-checkpoint.{}", sequence % 2))
}

impl Checkpoint {
    pub(super) fn of(contents: &Contents, topic_id: Id, sequence: u64) -> Self {
        let (sealed_count, aborted_count) = contents.needed_counts();
        Self {
            sequence,
            topic_id: topic_id.to_string(),
            sealed_count,
            aborted_count,
            first_sealed: contents.first_needed(),
            summary: contents.summary.clone(),
        }
    }

    /// The newest checkpoint that is whole.
    pub(super) fn read(directory: &Path) -> Result<Option<Self>, LogError> {
        let mut found = Vec::new();
        for path in [0, 1].map(|slot| path(directory, slot)) {
            match std::fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                other => found.extend(Self::decode(&other.context("read", &path)?)),
            }
        }
        match found.into_iter().max_by_key(|checkpoint| checkpoint.sequence) {
            Some(newest) if !newest.is_possible() => {
                Err(LogError::damaged(directory, "its checkpoint describes no possible log"))
            }
            newest => Ok(newest),
        }
    }

    /// The CRC shows only that the line is as it was written. The log's arithmetic relies on more.
    fn is_possible(&self) -> bool {
        let Summary { start_offset, end_offset, active, cleaned, .. } = &self.summary;
        let counts =
            [active.offsets.stored_count, active.times.stored_count, active.aborted.stored_count];
        self.sequence < i64::MAX as u64
            && (0..=*end_offset).contains(start_offset)
            && self.summary.open_transactions.iter().all(|open| open.first_offset < *end_offset)
            && active.base_offset >= 0
            && counts.iter().all(|&count| count <= u32::MAX.into())
            && cleaned.swapping.as_ref().is_none_or(|offsets| !offsets.is_empty())
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (crc, json) =
            str::from_utf8(bytes.split(|&byte| byte == b'\n').next()?).ok()?.split_once(' ')?;
        (u32::from_str_radix(crc, 16) == Ok(crc32c::crc32c(json.as_bytes()))).then_some(())?;
        serde_json::from_str(json).ok()
    }

    /// Overwrites the checkpoint before the last. The last must be durable.
    pub(super) fn write(&self, directory: &Path, unsynced: &mut Unsynced) -> Result<(), LogError> {
        let json = serde_json::to_string(self).expect("a checkpoint is plain data");
        let mut line = format!("{:08x} {json}\n", crc32c::crc32c(json.as_bytes())).into_bytes();
        line.resize(line.len().next_multiple_of(SIZE_STEP), b' ');
        // Both files get their blocks at the start, so that the disk may be full later.
        if self.sequence == 1 {
            unsynced.write(&path(directory, 0), 0, &[b' '; SIZE_STEP])?;
        }
        unsynced.write(&path(directory, self.sequence), 0, &line)
    }
}
