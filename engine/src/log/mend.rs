//! Writes a damaged segment anew: its sound batches as they are, others in its holes, and new indexes.
//!
//! The result takes the old one's place as a compacted segment does. All of this waits for the disk.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::cleaner::Rewrite;
use super::damage::Damage;
use super::index::Aborted;
use super::inspect::{Hole, Piece, STEP_BYTES_MAX, Walk};
use super::transactions::OpenTransactions;
use super::{Log, LogError, Thoroughness, files};
use crate::batch::{self, Batch, Header, ProducerIdMap};
use crate::crash;

const UNPROVEN: &str = "it has been fetched again from a source that compacts on its own, and not been compared with that yet";

/// Where the entries of the new transaction index come from.
enum Aborts {
    /// By the offset of their marker.
    Kept(HashMap<i64, Aborted>),
    Replayed(OpenTransactions),
}

/// What a hole has been given so far.
struct Filling {
    hole: Hole,
    bytes: usize,
    next_offset: i64,
    /// Whether no offset has been left out.
    is_dense: bool,
}

/// Why a repair cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum MendError {
    #[error("the source has other records at offset {0} than the copy had")]
    Diverged(i64),
    #[error("the source has compacted the offsets {} to {} differently", .0.start, .0.end - 1)]
    Inexact(Range<i64>),
    #[error("the log has changed meanwhile; try again")]
    Overtaken,
    #[error(transparent)]
    Log(#[from] LogError),
}

/// What comes next in a repair.
pub enum Need {
    /// Another call of [`Mending::advance`].
    Time,
    /// The source's batches at these offsets, through [`Mending::fill`].
    Batches(Range<i64>),
    Finish,
}

/// A repair of one segment. Dropping it changes nothing.
pub struct Mending {
    log: Arc<Log>,
    walk: Walk,
    rewrite: Rewrite,
    aborts: Aborts,
    filling: Option<Filling>,
    /// Whether a hole may get other batches than it had.
    is_lenient: bool,
    inexact_from: Option<i64>,
    generation: u64,
    /// Last, so that the files of `rewrite` are gone when the cleaner's turn comes.
    _turn: OwnedMutexGuard<()>,
}

impl Log {
    /// Starts on the segment at `base`. In a log that `is_compacted`, a hole can get the source's batches
    /// although they differ; its damage then stays on record until [`Log::accept_repairs`].
    pub fn mend(self: &Arc<Self>, base: i64, is_compacted: bool) -> Result<Mending, MendError> {
        let turn = Arc::clone(&self.contents().rewriting);
        let turn = turn.blocking_lock_owned();
        let mut writer = self.blocking_writer();
        if self.contents().summary.active.base_offset == base && !self.is_removed() {
            writer.roll_now()?;
        }
        drop(writer);
        // The files of an earlier swap may be written over only once a checkpoint says that it is over.
        self.sync(Thoroughness::Routine)?;
        let (generation, has_markers, loses_aborts) = {
            let contents = self.contents();
            let mut damage = contents.summary.damage.iter();
            let loses_aborts =
                damage.any(|it| it.segment == base && it.extension == files::ABORTED);
            (contents.generation, contents.summary.has_markers, loses_aborts)
        };
        let walk = Walk::open(self, base)?.without_audit();
        let rewrite = Rewrite::start(Arc::clone(self), walk.offsets.clone())?;
        let rewrite = rewrite.filter(|_| walk.offsets.start == base).ok_or(MendError::Overtaken)?;
        let aborts = match loses_aborts {
            true => Aborts::Replayed(self.find_open_transactions(base)?),
            false => {
                Aborts::Kept(walk.indexes.aborted.iter().map(|it| (it.last_offset, *it)).collect())
            }
        };
        Ok(Mending {
            log: Arc::clone(self),
            // Aborted records could come back without their entries in a later segment's index.
            is_lenient: is_compacted && !has_markers,
            inexact_from: None,
            filling: None,
            _turn: turn,
            walk,
            rewrite,
            aborts,
            generation,
        })
    }

    /// Those that are open where a segment starts. The file that lists them may be what is damaged, so they
    /// are learned from the segment before, and stored again.
    fn find_open_transactions(&self, base: i64) -> Result<OpenTransactions, LogError> {
        let before = self.contents().segment_around(base - 1);
        if before.start >= base || base <= self.bounds().start {
            return OpenTransactions::load(&self.directory, base);
        }
        let open = self.open_after(before)?;
        open.store(&self.directory, base).map(|()| open)
    }
}

impl Mending {
    /// Ends the hole that is being filled, and copies some more.
    pub fn advance(&mut self) -> Result<Need, MendError> {
        self.close_hole()?;
        match self.walk.next(STEP_BYTES_MAX) {
            None => return Ok(Need::Finish),
            Some(Piece::Batches(bytes)) => {
                batch::batches(&bytes).map_while(Result::ok).try_for_each(|it| self.push(it))?
            }
            Some(Piece::Hole(hole)) => {
                // What the log start hides is left out.
                let wanted = hole.offsets.start.max(self.log.bounds().start)..hole.offsets.end;
                if !wanted.is_empty() {
                    let next_offset = wanted.start;
                    self.filling = Some(Filling { hole, bytes: 0, next_offset, is_dense: true });
                    return Ok(Need::Batches(wanted));
                }
            }
        }
        Ok(Need::Time)
    }

    fn push(&mut self, batch: Batch<'_>) -> Result<(), LogError> {
        let aborted = match &mut self.aborts {
            Aborts::Kept(entries) => entries.remove(&batch.header.last_offset),
            Aborts::Replayed(open) => open.index(&batch.header, batch.outcome().ok().flatten()),
        };
        self.rewrite.push(batch.bytes, aborted)
    }

    /// Takes the source's next batches, whose CRCs are right, as far as they belong in the hole. Returns
    /// the offset that follows them.
    pub fn fill(&mut self, batches: &[u8], ids: ProducerIdMap) -> Result<i64, MendError> {
        let mut filling = self.filling.take().expect("batches have been asked for");
        let Range { start, end } = filling.hole.offsets;
        for Batch { mut header, bytes } in batch::batches(batches).map_while(Result::ok) {
            if header.last_offset < filling.next_offset {
                continue;
            } else if header.base_offset >= end {
                filling.is_dense &= filling.next_offset == end;
                filling.next_offset = end;
                break;
            }
            let from = if filling.bytes == 0 { start } else { filling.next_offset };
            let epoch = self.epoch_for(&header);
            let epoch = epoch.filter(|_| header.base_offset >= from && header.last_offset < end);
            let mut bytes = bytes.to_vec();
            header.set_leader_epoch(&mut bytes, epoch.ok_or(MendError::Diverged(from))?);
            header.set_producer_id(&mut bytes, ids.map(&header));
            self.push(Batch { header, bytes: &bytes })?;
            filling.is_dense &= header.base_offset <= filling.next_offset
                && header.next_offset() - header.base_offset == i64::from(header.record_count);
            (filling.bytes, filling.next_offset) =
                (filling.bytes + header.size, header.next_offset());
        }
        Ok(self.filling.insert(filling).next_offset)
    }

    /// The stamp of a source's batch, unless it was written in another epoch than the one that was copied.
    fn epoch_for(&self, header: &Header) -> Option<i32> {
        let summary = &self.log.contents().summary;
        let copied = summary.source_epochs.at(header.last_offset).filter(|&epoch| epoch >= 0);
        let stamp = summary.epochs.at(header.last_offset).unwrap_or(header.leader_epoch);
        copied.is_none_or(|epoch| epoch == header.leader_epoch).then_some(stamp)
    }

    fn close_hole(&mut self) -> Result<(), MendError> {
        let Some(Filling { hole, bytes, is_dense, .. }) = self.filling.take() else {
            return Ok(());
        };
        let is_uncleaned = hole.offsets.start >= self.log.contents().summary.cleaned.touched_until;
        if (bytes > 0 && bytes == hole.bytes) || (is_dense && is_uncleaned) {
            return Ok(());
        }
        self.inexact_from.get_or_insert(hole.offsets.start);
        self.is_lenient.then_some(()).ok_or(MendError::Inexact(hole.offsets))
    }

    /// Puts the new segment in place.
    pub fn finish(self) -> Result<(), MendError> {
        let Self { log, walk, rewrite, inexact_from, generation, _turn, .. } = self;
        let Range { start: base, end } = walk.offsets;
        if rewrite.is_empty() {
            return Err(MendError::Inexact(base..end));
        }
        let rewrite = rewrite.finish()?;
        if let Some(from) = inexact_from {
            let damage = &mut log.contents().summary.damage;
            let replaced = damage.iter_mut().filter(|it| it.segment == base);
            replaced.filter(|it| it.extension == files::LOG).for_each(|it| {
                *it = Damage {
                    is_unproven: true,
                    ..Damage::new(base, files::LOG, from..end, UNPROVEN)
                }
            });
        }
        // The source may still have records that have been superseded.
        let swapped = rewrite.swap_in(generation, |cleaned| {
            cleaned.until = cleaned.until.min(inexact_from.unwrap_or(i64::MAX))
        });
        swapped?.ok_or(MendError::Overtaken)?;
        crash::point();
        let mut contents = log.contents();
        contents.summary.damage.retain(|damage| damage.segment != base || damage.is_unproven);
        contents.revision += 1;
        drop(contents);
        Ok(log.sync(Thoroughness::Routine)?)
    }
}

#[cfg(test)]
mod tests;
