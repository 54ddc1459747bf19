//! What makes a stored batch sound, and a log's record of the damage that has been found in its files.
//!
//! The record is part of the checkpoint, so it outlasts a restart. Only a repair, a cut or the log start
//! takes an entry out of it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::contents::{Contents, Summary};
use super::epochs::EpochHistory;
use super::{Log, LogError, files};
use crate::batch::{Batch, BatchError, Header};

pub(super) const WRONG_INDEX: &str = "the index does not match its segment";

/// Why the bytes at some position are not the batch that belongs there.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Flaw {
    #[error("no batch starts there")]
    NoBatch,
    #[error("the file ends too early")]
    CutOff,
    #[error("the batch has offsets that do not belong there")]
    Misplaced,
    /// Which of the two is wrong cannot be told.
    #[error("the batch overlaps the next one")]
    Overlap,
    #[error("the batch has the wrong leader epoch")]
    Epoch,
    #[error("the batch is invalid: {0}")]
    Batch(#[from] BatchError),
    #[error("the file cannot be read: {0}")]
    Unreadable(String),
}

/// The header at the start of `bytes`, if its batch fits in the `left` bytes and the `offsets` that its
/// segment has from there on. The CRC covers neither a batch's length nor its base offset.
pub(super) fn frame(bytes: &[u8], left: usize, offsets: Range<i64>) -> Result<Header, Flaw> {
    let header = Header::parse(bytes).map_err(|_| Flaw::NoBatch)?.ok_or(Flaw::CutOff)?;
    if header.size > left {
        Err(Flaw::CutOff)
    } else if header.base_offset < offsets.start || header.last_offset >= offsets.end {
        Err(Flaw::Misplaced)
    } else {
        Ok(header)
    }
}

/// A base offset that has grown looks like a gap, until the batch that is `following` is seen.
pub(super) fn check_gap(header: &Header, following: &[u8]) -> Result<(), Flaw> {
    match Header::parse(following) {
        Ok(Some(next)) if next.base_offset <= header.last_offset => Err(Flaw::Overlap),
        _ => Ok(()),
    }
}

pub(super) fn check_contents(batch: Batch<'_>, epochs: &EpochHistory) -> Result<(), Flaw> {
    batch.header.verify(batch.bytes)?;
    let is_right = |epoch| epoch == batch.header.leader_epoch;
    epochs.at(batch.header.last_offset).is_none_or(is_right).then_some(()).ok_or(Flaw::Epoch)
}

/// The first thing that is wrong with one file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Damage {
    pub(super) segment: i64,
    pub(super) extension: String,
    /// It covers all that is known to be wrong with the file.
    pub(super) offsets: Range<i64>,
    pub(super) what: String,
    /// The segment has been written anew, with batches that may differ from those that it had.
    pub(super) is_unproven: bool,
}

impl Damage {
    pub(super) fn new(
        segment: i64,
        extension: &str,
        offsets: Range<i64>,
        what: impl ToString,
    ) -> Self {
        let (extension, what) = (extension.into(), what.to_string());
        Self { segment, extension, offsets, what, is_unproven: false }
    }
}

impl Summary {
    /// What the log start hides harms nobody.
    fn visible_damage(&self) -> impl Iterator<Item = &Damage> {
        self.damage.iter().filter(|damage| damage.offsets.end > self.start_offset)
    }

    /// Returns whether that is news.
    pub(super) fn add_damage(&mut self, mut damage: Damage) -> bool {
        let is_same = |known: &Damage| {
            (known.segment, &known.extension) == (damage.segment, &damage.extension)
        };
        if let Some(at) = self.damage.iter().position(is_same) {
            let known = &self.damage[at];
            let end = known.offsets.end.max(damage.offsets.end);
            if known.offsets.start <= damage.offsets.start {
                damage = known.clone();
            }
            (damage.offsets.end, damage.is_unproven) = (end, known.is_unproven);
            if damage == *known {
                return false;
            }
            self.damage.remove(at);
        }
        let start = self.start_offset;
        self.damage.push(damage);
        self.damage.retain(|damage| damage.offsets.end > start);
        self.damage.sort_by_key(|damage| damage.offsets.start);
        true
    }
}

impl Contents {
    /// The offsets that the segment which has `offset` covers.
    pub(super) fn segment_around(&self, offset: i64) -> Range<i64> {
        let sealed = self.sealed_from(offset).first();
        let base = sealed.map_or(self.summary.active.base_offset, |sealed| sealed.base_offset);
        base..self.segment_after(base).unwrap_or(self.summary.end_offset)
    }
}

impl Log {
    pub(super) fn error_of(&self, damage: &Damage) -> LogError {
        LogError::Corrupt {
            path: files::segment_file(&self.directory, damage.segment, &damage.extension),
            offset: damage.offsets.start,
            what: damage.what.clone(),
        }
    }

    /// Puts `damage` on record, unless its segment is gone or hidden by now, and returns it as an error.
    pub(super) fn note_damage(&self, damage: Damage) -> LogError {
        let (error, mut contents) = (self.error_of(&damage), self.contents());
        if contents.segment_around(damage.segment).start == damage.segment
            && damage.offsets.end > contents.summary.start_offset
            && contents.summary.add_damage(damage)
        {
            contents.revision += 1;
            drop(contents);
            tracing::error!("{error}");
        }
        error
    }

    /// For a batch that is framed well. One whose CRC is right is as its producer wrote it.
    pub(super) fn damaged_batch(&self, header: &Header, cause: &BatchError) -> LogError {
        if !matches!(cause, BatchError::Crc { .. }) {
            let what = format!("the batch at offset {}: {cause}", header.base_offset);
            return LogError::damaged(&self.directory, what);
        }
        let segment = self.contents().segment_around(header.base_offset).start;
        let offsets = header.base_offset..header.next_offset();
        self.note_damage(Damage::new(segment, files::LOG, offsets, Flaw::Batch(cause.clone())))
    }

    /// The first of each file that is known to be damaged, by offset.
    pub fn damage(&self) -> Vec<LogError> {
        self.contents().summary.visible_damage().map(|damage| self.error_of(damage)).collect()
    }

    /// Fails if some batches are known to be damaged, or unproven. Indexes do not count.
    pub fn check_batches(&self) -> Result<(), LogError> {
        let contents = self.contents();
        let found = contents.summary.visible_damage().find(|damage| damage.extension == files::LOG);
        found.map_or(Ok(()), |damage| Err(self.error_of(damage)))
    }

    /// The base offsets of the segments that need a repair.
    pub fn damaged_segments(&self) -> Vec<i64> {
        let contents = self.contents();
        let mut bases = Vec::from_iter(contents.summary.visible_damage().map(|it| it.segment));
        bases.dedup();
        bases
    }

    /// Notes that the repairs which were not exact have turned out to agree with the source.
    pub fn accept_repairs(&self) {
        let mut contents = self.contents();
        contents.summary.damage.retain(|damage| !damage.is_unproven);
        contents.revision += 1;
    }
}
