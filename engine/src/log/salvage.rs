//! Makes a log open whose files are missing or too short, so that the rest of it is served.
//!
//! Zeroes stand in for what is gone. No reader takes them for a batch, and a repair finds them as a hole.

use std::path::Path;

use kmirror_io::disk;

use super::checkpoint::Checkpoint;
use super::damage::Damage;
use super::error::{Context, LogError};
use super::files::{self, Unsynced};
use super::index::{Aborted, Entry, Index, OffsetEntry, TimeEntry};
use crate::batch::HEADER_SIZE;
use crate::id::Id;

fn size_of(directory: &Path, base: i64, extension: &str) -> u64 {
    files::segment_file(directory, base, extension).metadata().map_or(0, |file| file.len())
}

/// Whether a segment has had batches. An interrupted roll leaves one that has not.
pub(super) fn was_filled(directory: &Path, base: i64) -> bool {
    size_of(directory, base, TimeEntry::EXTENSION) > 0
}

fn is_short<E: Entry>(directory: &Path, base: i64, index: &Index<E>) -> bool {
    size_of(directory, base, E::EXTENSION) < index.stored_count * E::SIZE as u64
}

/// The files that have lost bytes, each with the size that it needs.
fn find_losses(directory: &Path, checkpoint: &Checkpoint) -> Result<Vec<(Damage, u64)>, LogError> {
    let (summary, mut losses) = (&checkpoint.summary, Vec::new());
    let (active, base) = (&summary.active, summary.active.base_offset);
    let mut bases = files::list_bases(directory)?;
    bases.retain(|&other| other < base);
    for (&sealed, &end) in bases.iter().zip(bases.iter().skip(1).chain([&base])) {
        if size_of(directory, sealed, files::LOG) == 0 && was_filled(directory, sealed) {
            let damage = Damage::new(sealed, files::LOG, sealed..end, "the file has been lost");
            losses.push((damage, HEADER_SIZE as u64));
        }
    }
    let mut expect = |extension, size: u64| {
        let found = size_of(directory, base, extension);
        let what = format!("the file has been cut off after {found} of its {size} bytes");
        let damage = Damage::new(base, extension, base..summary.end_offset, what);
        losses.extend((found < size).then_some((damage, size)));
    };
    expect(files::LOG, active.size as u64);
    expect(files::ABORTED, active.aborted.stored_count * Aborted::SIZE as u64);
    Ok(losses)
}

/// Puts the losses in `directory` on record, and pads the files. Returns whether there were any.
pub(super) fn salvage(directory: &Path, topic_id: Id) -> Result<bool, LogError> {
    let checkpoint = Checkpoint::read(directory)?.filter(|it| it.topic_id == topic_id.to_string());
    let Some(mut checkpoint) = checkpoint else { return Ok(false) };
    let losses = find_losses(directory, &checkpoint)?;
    let active = &mut checkpoint.summary.active;
    if is_short::<OffsetEntry>(directory, active.base_offset, &active.offsets)
        || is_short::<TimeEntry>(directory, active.base_offset, &active.times)
    {
        // They are only hints, and lookups without them read a little more.
        tracing::warn!("{}: an index of the last segment is cut off", directory.display());
        (active.offsets, active.times) = Default::default();
    } else if losses.is_empty() {
        return Ok(false);
    }
    let mut unsynced = Unsynced::default();
    losses.iter().for_each(|(damage, _)| _ = checkpoint.summary.add_damage(damage.clone()));
    checkpoint.sequence += 1;
    checkpoint.write(directory, &mut unsynced)?;
    unsynced.0.iter().try_for_each(|path| disk::sync(path).context("sync", path))?;
    for (Damage { segment, extension, what, .. }, size) in losses {
        let path = files::segment_file(directory, segment, &extension);
        tracing::error!("{} is damaged: {what}", path.display());
        let padded = disk::open_to_change(&path).and_then(|(file, _)| file.set_len(size));
        padded.and(disk::sync(&path)).context("pad", &path)?;
    }
    disk::sync(directory).context("sync", directory).map(|()| true)
}
