//! Opens a log, after a clean stop or a crash.
//!
//! The checkpoint says how much of the active segment is durable. From there on, the log goes as far
//! as the batches are whole: a kill can cut off the last write, and a machine crash can leave holes.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kmirror_io::{Appender, Frozen, disk};

use super::checkpoint::Checkpoint;
use super::cleaner::finish_swap;
use super::contents::{Appended, Contents, SealedSegment, Summary};
use super::cut::cut_files;
use super::error::{Context, LogError};
use super::files::Listed;
use super::index;
use super::salvage::{salvage, was_filled};
use super::sync::Durable;
use super::writer::fits;
use super::{Log, LogSettings, files};
use crate::batch::{Batch, HEADER_SIZE, Header};
use crate::clock;
use crate::id::Id;

const READ_AHEAD_BYTES: usize = 2 << 20;

impl Log {
    /// Opens or creates the log in `directory`. It waits for the disk.
    ///
    /// A log may need a sync before its first append. The append sees to that, but many logs are
    /// much faster synced together.
    pub fn open(
        directory: PathBuf,
        topic_id: Id,
        settings: Arc<LogSettings>,
    ) -> Result<Arc<Self>, LogError> {
        match Self::recover(directory.clone(), topic_id, Arc::clone(&settings)) {
            Err(LogError::Damaged { .. }) if salvage(&directory, topic_id)? => {
                Self::recover(directory, topic_id, settings)
            }
            opened => opened,
        }
    }

    fn recover(
        directory: PathBuf,
        topic_id: Id,
        settings: Arc<LogSettings>,
    ) -> Result<Arc<Self>, LogError> {
        fs::create_dir_all(&directory).context("create", &directory)?;
        let mut checkpoint = Checkpoint::read(&directory)?.unwrap_or_else(|| Checkpoint {
            topic_id: topic_id.to_string(),
            ..Checkpoint::default()
        });
        if checkpoint.topic_id != topic_id.to_string() {
            let what =
                format!("it belongs to the topic with ID {}, not {topic_id}", checkpoint.topic_id);
            return Err(LogError::damaged(&directory, what));
        }
        let mut contents = Contents::default();
        contents.next_generation();
        if std::mem::take(&mut checkpoint.summary.cutting) {
            cut_files(&directory, &checkpoint.summary.active, false)?;
            contents.require_checkpoint();
        }
        let swapping = checkpoint.summary.cleaned.swapping.take();
        finish_swap(&directory, swapping.as_ref())?;
        if swapping.is_some() {
            contents.require_checkpoint();
        }
        contents.sealed = find_sealed(&directory, &checkpoint)?;
        contents.summary = checkpoint.summary;
        if contents.needed_counts() != (checkpoint.sealed_count, checkpoint.aborted_count)
            || checkpoint.first_sealed.is_some_and(|first| contents.first_needed() != Some(first))
        {
            return Err(LogError::damaged(
                &directory,
                "one of its segments or transaction indexes is missing",
            ));
        }

        let active = &contents.summary.active;
        let (base, synced_size) = (active.base_offset, active.size);
        active.trim_indexes(&directory)?;
        let path = files::segment_file(&directory, base, files::LOG);
        // What is erased must stay erased, or a later crash could join it to newer batches.
        // The checkpoint that names a new segment may be only in the page cache, and must not stay so.
        if replay(&path, &mut contents.summary)?
            || checkpoint.sequence == 0
            || (synced_size == 0 && base > 0)
        {
            contents.require_checkpoint();
        }
        let file =
            Appender::open(path.clone(), contents.summary.active.size).context("open", &path)?;
        contents.active_bytes = file.frozen().clone();

        let durable = Durable {
            sequence: checkpoint.sequence,
            segment: (contents.revision == 0).then_some((base, synced_size)),
            epochs: None,
        };
        let log = Self::new(directory, topic_id, settings, contents, file);
        *log.durable() = durable;
        Ok(log)
    }
}

/// Lists the sealed segments, and removes the empty ones that an interrupted roll has left.
fn find_sealed(directory: &Path, checkpoint: &Checkpoint) -> Result<Vec<SealedSegment>, LogError> {
    let mut listed = files::list_segments(directory)?;
    let active = &checkpoint.summary.active;
    let active_size = listed.remove(&active.base_offset).unwrap_or_default().size;
    let unknown = listed.range(active.base_offset..).any(|(_, segment)| segment.size > 0);
    if unknown || (checkpoint.sequence == 0 && active_size > 0) {
        return Err(LogError::damaged(
            directory,
            "its checkpoint is missing or older than its segments",
        ));
    } else if active_size < active.size {
        return Err(LogError::damaged(
            directory,
            "its last segment is missing or shorter than what was synced",
        ));
    }
    let mut sealed = Vec::new();
    for (base_offset, Listed { size, has_aborted }) in listed {
        match size {
            // Its index is all that shows which segment is lost.
            0 if base_offset < active.base_offset && was_filled(directory, base_offset) => {}
            0 => index::remove_segment(directory, base_offset)?,
            _ => sealed.push(SealedSegment { base_offset, size, has_aborted }),
        }
    }
    Ok(sealed)
}

/// Adds the batches that were appended after the checkpoint, and says whether the file went on there.
fn replay(path: &Path, summary: &mut Summary) -> Result<bool, LogError> {
    let synced_size = summary.active.size;
    let Some(metadata) =
        fs::metadata(path).ok().filter(|metadata| metadata.len() > synced_size as u64)
    else {
        return Ok(false);
    };
    let at_ms = clock::to_ms(metadata.modified().context("open", path)?);
    let bytes = Frozen::open(path).context("open", path)?;
    let (file, mut loaded_end) = (File::open(path).context("open", path)?, synced_size);
    // Batch by batch, each small read would wait for the one before.
    let mut load = |Range { start, end }: Range<usize>| {
        if end.min(bytes.len()) <= loaded_end {
            return Ok(());
        }
        let range = loaded_end..bytes.len().min(end + READ_AHEAD_BYTES);
        // Pages that are used again are much cheaper than fresh ones.
        let passed = synced_size..start - start % READ_AHEAD_BYTES;
        let _ = bytes.unmap(passed.clone()).and_then(|()| disk::evict(&file, passed));
        loaded_end = range.end;
        bytes.load(range)
    };
    while let Some(batch) = next_intact(&bytes, &mut load, summary, at_ms).context("read", path)? {
        summary.add(&batch);
    }
    Ok(true)
}

fn next_intact(
    bytes: &Frozen,
    mut load: impl FnMut(Range<usize>) -> std::io::Result<()>,
    summary: &Summary,
    at_ms: i64,
) -> std::io::Result<Option<Appended>> {
    let position = summary.active.size;
    load(position..position + HEADER_SIZE)?;
    let Ok(Some(header)) = Header::parse(&bytes[position..]) else { return Ok(None) };
    load(position..position + header.size)?;
    let intact = || {
        let batch = Batch { header, bytes: bytes.get(position..position + header.size)? };
        // Only a segment's first batch can hold the log start. The CRC does not cover the offset.
        let first_new = if position == 0 { header.last_offset } else { header.base_offset };
        let continues =
            first_new >= summary.end_offset && fits(summary.active.base_offset, &header);
        header.verify(batch.bytes).ok().filter(|()| continues)?;
        // A source epoch that its stamp does not show was put in a checkpoint beforehand.
        let shown = summary.stamp_shows(header.leader_epoch).then_some(header.leader_epoch);
        let source_epoch = shown.or(summary.source_epochs.latest()).filter(|_| !summary.own);
        Some(Appended { header, outcome: batch.outcome().ok()?, source_epoch, at_ms })
    };
    Ok(intact())
}
