//! Writes a compacted segment, and puts it in the place of those that it was made from.
//!
//! The new files are made durable in a directory of their own. The swap takes effect with the
//! checkpoint that says `swapping`; they are moved afterwards, by recovery if need be.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kmirror_io::disk;

use super::Cleaned;
use crate::batch::Header;
use crate::crash;
use crate::log::contents::{ActiveSegment, SealedSegment};
use crate::log::error::{Context, LogError};
use crate::log::files::{self, Unsynced};
use crate::log::index::{self, Aborted, Entry, OffsetEntry, TimeEntry};
use crate::log::{Log, Thoroughness};

const WORK_DIRECTORY: &str = "cleaning";
const BUFFER_SIZE: usize = 1 << 20;

/// A compacted segment that is not part of the log yet. If it never gets to be, its files are removed.
pub(in crate::log) struct Rewrite {
    log: Arc<Log>,
    offsets: Range<i64>,
    directory: PathBuf,
    file: BufWriter<File>,
    segment: ActiveSegment,
    /// Set once a checkpoint may refer to the files.
    is_needed: bool,
}

impl Rewrite {
    /// There is none for a removed log, whose paths may belong to a new topic by now.
    pub(in crate::log) fn start(
        log: Arc<Log>,
        offsets: Range<i64>,
    ) -> Result<Option<Self>, LogError> {
        let _no_removal = log.blocking_writer();
        if log.is_removed() {
            return Ok(None);
        }
        let directory = log.directory.join(WORK_DIRECTORY);
        files::remove_directory(&directory)?;
        let file = fs::create_dir(&directory).and_then(|()| {
            File::create(files::segment_file(&directory, offsets.start, files::LOG))
        });
        let file = BufWriter::with_capacity(BUFFER_SIZE, file.context("create", &directory)?);
        let segment = ActiveSegment { base_offset: offsets.start, ..ActiveSegment::default() };
        Ok(Some(Self { log, offsets, directory, file, segment, is_needed: false }))
    }

    pub(in crate::log) fn is_empty(&self) -> bool {
        self.segment.size == 0
    }

    pub(in crate::log) fn push(
        &mut self,
        batch: &[u8],
        aborted: Option<Aborted>,
    ) -> Result<(), LogError> {
        if self.segment.size + batch.len() > i32::MAX as usize {
            return Err(std::io::Error::from(ErrorKind::FileTooLarge))
                .context("write", &self.directory);
        }
        self.log.claim_space(batch.len())?;
        self.file.write_all(batch).context("write", &self.directory)?;
        self.segment.add(
            &Header::parse(batch).ok().flatten().expect("the batch has been parsed or made here"),
        );
        self.segment.aborted.recent.extend(aborted);
        Ok(())
    }

    /// Writes the indexes, and makes everything durable.
    pub(in crate::log) fn finish(mut self) -> Result<Self, LogError> {
        let (directory, mut unsynced) = (&self.directory, Unsynced::default());
        self.file
            .flush()
            .and_then(|()| disk::sync_file(self.file.get_ref()))
            .context("write", directory)?;
        self.segment.store_indexes(directory, &mut unsynced)?;
        unsynced.add(&self.log.directory);
        unsynced.0.iter().try_for_each(|path| disk::sync(path).context("sync", path))?;
        Ok(self)
    }

    /// Replaces the old segments, unless the log has left `generation` or lost one of them meanwhile.
    /// Returns the new generation.
    pub(in crate::log) fn swap_in(
        mut self,
        generation: u64,
        progress: impl FnOnce(&mut Cleaned),
    ) -> Result<Option<u64>, LogError> {
        let log = Arc::clone(&self.log);
        let (_no_cut, _no_reads) = (log.blocking_writer(), log.change_files());
        let mut contents = log.contents();
        let position =
            |offset| contents.sealed.partition_point(|sealed| sealed.base_offset < offset);
        let replaced = position(self.offsets.start)..position(self.offsets.end);
        let is_there = contents
            .sealed
            .get(replaced.start)
            .is_some_and(|first| first.base_offset == self.offsets.start);
        if contents.generation != generation || contents.removed || !is_there {
            return Ok(None);
        }
        let has_aborted = self.segment.aborted.stored_count > 0;
        let merged =
            SealedSegment { base_offset: self.offsets.start, size: self.segment.size, has_aborted };
        let joined: Vec<_> =
            contents.sealed.splice(replaced, [merged]).skip(1).map(|old| old.base_offset).collect();
        contents.summary.cleaned.swapping = Some(self.offsets.clone());
        progress(&mut contents.summary.cleaned);
        contents.next_generation();
        contents.revision += 1;
        let generation = contents.generation;
        drop(contents);

        self.is_needed = true;
        crash::point();
        let swapped = log.sync(Thoroughness::Routine).inspect(|()| crash::point());
        if let Err(error) =
            swapped.and_then(|()| swap_files(&log.directory, self.offsets.start, joined))
        {
            // The files are not what the contents say, and only recovery can tell which they should be.
            log.note_failure(&LogError::write_lost(
                &log.directory,
                std::io::Error::other(error.clone()),
            ));
            return Err(error);
        }
        let mut contents = log.contents();
        contents.summary.cleaned.swapping = None;
        contents.revision += 1;
        drop(contents);
        log.sync(Thoroughness::Routine).map(|()| Some(generation))
    }
}

impl Drop for Rewrite {
    fn drop(&mut self) {
        if !self.is_needed && !self.log.is_removed() {
            let _ = fs::remove_dir_all(&self.directory);
        }
    }
}

/// Does what is left of the swap of `offsets`, if one is under way, and removes the work directory.
pub(in crate::log) fn finish_swap(
    directory: &Path,
    offsets: Option<&Range<i64>>,
) -> Result<(), LogError> {
    let Some(offsets) = offsets else {
        return files::remove_directory(&directory.join(WORK_DIRECTORY));
    };
    let listed = files::list_segments(directory)?;
    let joined = listed.into_keys().filter(|&base| base > offsets.start && base < offsets.end);
    swap_files(directory, offsets.start, joined.collect())
}

/// Moves the new segment at `base` into place, and removes those that have been `joined` to it.
fn swap_files(directory: &Path, base: i64, joined: Vec<i64>) -> Result<(), LogError> {
    let work = directory.join(WORK_DIRECTORY);
    for extension in [OffsetEntry::EXTENSION, TimeEntry::EXTENSION, Aborted::EXTENSION, files::LOG]
    {
        let [from, to] =
            [&*work, directory].map(|directory| files::segment_file(directory, base, extension));
        files::ignore_missing(fs::rename(from, &to)).context("replace", &to)?;
        crash::point();
    }
    joined.into_iter().try_for_each(|base| index::remove_segment(directory, base))?;
    disk::sync(directory).context("sync", directory)?;
    files::remove_directory(&work)
}
