//! Reads a log from the disk itself, checks all that can be checked, and goes on past damage.
//!
//! It uses no map and leaves the page cache alone. All of this waits for the disk.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use kmirror_io::Uncached;

use super::audit::{Audit, Indexes};
use super::contents::Contents;
use super::damage::{self, Damage, Flaw};
use super::epochs::EpochHistory;
use super::error::{Context, LogError};
use super::write_behind::KEPT_BYTES_MAX;
use super::{Bounds, Log, files};
use crate::batch::{self, Batch, HEADER_SIZE};

/// One read keeps the disk from the mirror for about a millisecond.
pub(super) const STEP_BYTES_MAX: usize = 1 << 20;
/// A greater length gets its memory only if the index does not contradict it.
const BATCH_BYTES_TRUSTED: usize = 64 << 20;

/// The part of a segment between two sound batches.
#[derive(Clone, Debug)]
pub struct Hole {
    pub offsets: Range<i64>,
    pub(super) bytes: usize,
    pub error: LogError,
}

pub enum Piece {
    /// Whole and sound.
    Batches(Bytes),
    Hole(Hole),
}

impl Piece {
    /// The offset that follows it, unless it is empty.
    pub fn end(&self) -> Option<i64> {
        match self {
            Self::Batches(bytes) => Some(batch::batches(bytes).last()?.ok()?.header.next_offset()),
            Self::Hole(hole) => Some(hole.offsets.end),
        }
    }
}

/// One segment, from its first byte on.
pub(super) struct Walk {
    log: Arc<Log>,
    pub(super) offsets: Range<i64>,
    size: usize,
    epochs: EpochHistory,
    /// Every cut raises it, and what is found after one means nothing.
    epoch_floor: Option<i32>,
    file: Option<Uncached>,
    pub(super) indexes: Indexes,
    /// With the position at which it ends. There is none after a hole.
    audit: Option<(Audit, usize)>,
    position: usize,
    next_offset: i64,
    /// Set while a bad sector lies ahead, which each large read would run into.
    is_wary: bool,
}

fn uncut_floor(contents: &Contents) -> Option<i32> {
    (!contents.summary.cutting && !contents.removed).then_some(contents.summary.epoch_floor)
}

impl Walk {
    /// Opens the segment that has `offset`.
    pub(super) fn open(log: &Arc<Log>, offset: i64) -> Result<Self, LogError> {
        let (_files, contents) = (log.read_files(), log.contents());
        contents.check_writes()?;
        let (offsets, epochs) = (contents.segment_around(offset), contents.summary.epochs.clone());
        let sealed = contents.sealed_from(offset).first();
        let size = sealed.map_or(contents.summary.active.size, |sealed| sealed.size);
        let (base, epoch_floor) = (offsets.start, uncut_floor(&contents));
        let indexes = Indexes::read(log, contents, base);
        let path = files::segment_file(&log.directory, base, files::LOG);
        let file = match Uncached::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other.context("open", &path)?),
        };
        Ok(Self {
            log: Arc::clone(log),
            audit: Some((Audit::new(log, base, &indexes), size)),
            position: 0,
            next_offset: base,
            is_wary: false,
            offsets,
            size,
            epochs,
            epoch_floor,
            file,
            indexes,
        })
    }

    pub(super) fn without_audit(self) -> Self {
        Self { audit: None, ..self }
    }

    /// Takes in what has been appended since it was opened.
    fn extend(&mut self) {
        let contents = self.log.contents();
        let summary = &contents.summary;
        if summary.active.base_offset == self.offsets.start
            && summary.active.size > self.size
            && uncut_floor(&contents) == self.epoch_floor
        {
            (self.offsets.end, self.size) = (summary.end_offset, summary.active.size);
            self.epochs = summary.epochs.clone();
            self.file.iter_mut().for_each(Uncached::spare_writer);
        }
    }

    /// About `step` bytes of batches, or the hole that comes first. There is none at the end.
    pub(super) fn next(&mut self, step: usize) -> Option<Piece> {
        if self.position == self.size {
            return self.lost_end().map(Piece::Hole);
        }
        let mut sound = self.read_sound(self.position, if self.is_wary { 0 } else { step });
        if matches!(sound, Err(Flaw::Unreadable(_))) && !std::mem::replace(&mut self.is_wary, true)
        {
            sound = self.read_sound(self.position, 0);
        }
        let bytes = match sound {
            Ok(bytes) => bytes,
            Err(flaw) => return Some(Piece::Hole(self.skip(&flaw))),
        };
        for batch in batch::batches(&bytes).map_while(Result::ok) {
            let audit = self.audit.as_mut().filter(|(_, end)| self.position < *end);
            audit.into_iter().for_each(|(audit, _)| audit.add(self.position, batch));
            self.position += batch.header.size;
            self.next_offset = batch.header.next_offset();
        }
        let is_whole = self.position < self.size || !self.has_lost_end();
        if let Some((audit, _)) = self.audit.take_if(|(_, end)| self.position >= *end && is_whole) {
            for extension in audit.finish() {
                self.note(extension, self.offsets.clone(), damage::WRONG_INDEX);
            }
        }
        Some(Piece::Batches(bytes))
    }

    fn note(&self, extension: &str, offsets: Range<i64>, what: impl ToString) -> LogError {
        let damage = Damage::new(self.offsets.start, extension, offsets, what);
        let is_uncut = uncut_floor(&self.log.contents()) == self.epoch_floor;
        match is_uncut && self.epoch_floor.is_some() {
            true => self.log.note_damage(damage),
            false => self.log.error_of(&damage),
        }
    }

    fn read(&mut self, position: usize, len: usize) -> Result<Bytes, Flaw> {
        let file = self.file.as_mut().ok_or_else(|| Flaw::Unreadable("it is missing".into()))?;
        // Consumers that keep up are served from the last pages.
        let range = position..self.size.min(position + len);
        let bytes = file.read(range, self.size.saturating_sub(KEPT_BYTES_MAX));
        bytes.map_err(|error| Flaw::Unreadable(error.to_string()))
    }

    /// The sound batches from `position` on, of which there is at least one.
    fn read_sound(&mut self, position: usize, step: usize) -> Result<Bytes, Flaw> {
        let (left, end) = (self.size - position, self.offsets.end);
        let mut bytes = self.read(position, step.clamp(HEADER_SIZE, STEP_BYTES_MAX))?;
        let first = damage::frame(&bytes, left, self.next_offset..end)?;
        let inside = position + 1..position + first.size;
        if first.size > BATCH_BYTES_TRUSTED
            && self.indexes.offsets.iter().any(|entry| inside.contains(&entry.position))
        {
            return Err(Flaw::NoBatch);
        } else if bytes.len() < left.min(first.size + HEADER_SIZE) {
            drop(bytes);
            bytes = self.read(position, first.size + HEADER_SIZE)?;
        }
        let check = |at: usize, next_offset: i64| {
            let header = damage::frame(&bytes[at..], left - at, next_offset..end)?;
            let (batch, rest) = bytes[at..].split_at_checked(header.size).ok_or(Flaw::CutOff)?;
            if header.base_offset > next_offset {
                // The next read has the header that follows.
                let is_known = at == 0 || rest.len() >= HEADER_SIZE.min(left - at - header.size);
                is_known.then_some(()).ok_or(Flaw::CutOff)?;
                damage::check_gap(&header, rest)?;
            }
            damage::check_contents(Batch { header, bytes: batch }, &self.epochs).map(|()| header)
        };
        let (mut last, mut len) = (check(0, self.next_offset)?, first.size);
        while let Ok(header) = check(len, last.next_offset()) {
            (last, len) = (header, len + header.size);
        }
        Ok(bytes.slice(..len))
    }

    /// Goes on to the next sound batch that the damaged one's length or the index leads to.
    fn skip(&mut self, flaw: &Flaw) -> Hole {
        let bytes = self.read(self.position, HEADER_SIZE).unwrap_or_default();
        let by_length = batch::size_of(&bytes).map(|size| self.position + size);
        let is_one_batch = !matches!(flaw, Flaw::Overlap);
        let after = if is_one_batch { self.position } else { by_length.unwrap_or(self.position) };
        let indexed = self.indexes.offsets.iter().map(|entry| entry.position);
        let candidates: Vec<_> = by_length.into_iter().chain(indexed).collect();
        let sound = candidates.into_iter().find_map(|position| {
            (after + 1..self.size).contains(&position).then_some(())?;
            let bytes = self.read_sound(position, 0).ok()?;
            Some((position, Batch::parse(&bytes).ok()??.header.base_offset))
        });
        let (position, offset) = sound.unwrap_or((self.size, self.offsets.end));
        self.pass_hole(position, offset, flaw)
    }

    /// A file that was cut off between two batches has only its index to show for it.
    fn has_lost_end(&self) -> bool {
        self.indexes.offsets.last().is_some_and(|last| {
            last.position >= self.size
                && (self.next_offset..self.offsets.end).contains(&last.offset)
        })
    }

    fn lost_end(&mut self) -> Option<Hole> {
        self.has_lost_end().then(|| self.pass_hole(self.size, self.offsets.end, &Flaw::CutOff))
    }

    fn pass_hole(&mut self, position: usize, offset: i64, flaw: &Flaw) -> Hole {
        let (offsets, bytes) = (self.next_offset..offset, position - self.position);
        let what = format!("at byte {}, {flaw}", self.position);
        (self.position, self.next_offset) = (position, offset);
        (self.audit, self.is_wary) = (None, false);
        Hole { error: self.note(files::LOG, offsets.clone(), what), offsets, bytes }
    }
}

/// Reads a log that goes on growing and being compacted. The damage that it finds is put on record.
pub struct Inspector {
    log: Arc<Log>,
    epoch_floor: Option<i32>,
    walk: Option<Walk>,
}

impl Inspector {
    pub fn new(log: Arc<Log>) -> Self {
        let epoch_floor = uncut_floor(&log.contents());
        Self { log, epoch_floor, walk: None }
    }

    /// The log's bounds, and about `step` bytes that lead up to `offset` or go on from it. They are empty
    /// if the log has no batch there or later. There is no answer once the log has been cut.
    pub fn read(&mut self, offset: i64, step: usize) -> Result<Option<(Bounds, Piece)>, LogError> {
        let bounds = self.log.bounds();
        let piece = self.next(offset, bounds, step)?.unwrap_or(Piece::Batches(Bytes::new()));
        let floor = uncut_floor(&self.log.contents());
        Ok((floor.is_some() && floor == self.epoch_floor).then_some((bounds, piece)))
    }

    fn next(
        &mut self,
        mut offset: i64,
        bounds: Bounds,
        step: usize,
    ) -> Result<Option<Piece>, LogError> {
        while (bounds.start..bounds.end).contains(&offset) {
            self.walk.iter_mut().for_each(Walk::extend);
            let known = self
                .walk
                .take()
                .filter(|walk| (walk.next_offset..walk.offsets.end).contains(&offset));
            let walk = self.walk.insert(known.map_or_else(|| Walk::open(&self.log, offset), Ok)?);
            match walk.next(step) {
                Some(Piece::Hole(hole)) if hole.offsets.end <= offset => {}
                None if walk.offsets.end > offset => offset = walk.offsets.end,
                piece => return Ok(piece),
            }
        }
        Ok(None)
    }
}
