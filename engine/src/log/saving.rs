//! Counts and keeps the batches that a cut removes.

use std::fs::{self, File};
use std::io::Write;
use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};

use kmirror_io::disk;

use super::error::{Context, LogError};
use super::{Loss, files};
use crate::batch::Header;
use crate::id::Id;

/// The directory, beside those of the partitions, that keeps what was cut.
const SAVED: &str = "saved";
const SEGMENT_BYTES: usize = 1 << 30;

/// Where a cut of the log in `directory` is saved. Each cut has an epoch of its own.
pub fn saved_directory(directory: &Path, topic_id: Id, leader_epoch: i32) -> PathBuf {
    let name = directory.file_name().expect("a log's directory has a name");
    directory.with_file_name(SAVED).join(name).join(format!("{topic_id}-epoch-{leader_epoch}"))
}

/// Makes the files in a [`saved_directory`] durably part of the data directory. It waits for the disk.
pub(super) fn sync_saved(saved: &Path) -> Result<(), LogError> {
    saved
        .ancestors()
        .take(4)
        .try_for_each(|directory| disk::sync(directory).context("sync", directory))
}

/// Counts the records at some offsets, as far as a budget of bytes allows.
pub struct Tally {
    offsets: Range<i64>,
    budget: usize,
    records: i64,
    scanned: usize,
    /// The offset at which the budget ran out.
    uncounted_from: Option<i64>,
}

impl Tally {
    pub fn new(offsets: Range<i64>, budget: usize) -> Self {
        Self { offsets, budget, records: 0, scanned: 0, uncounted_from: None }
    }

    /// Takes the next batch, and says whether to go on.
    pub fn add(&mut self, header: &Header) -> ControlFlow<()> {
        if self.scanned > self.budget {
            self.uncounted_from = Some(header.base_offset);
            return ControlFlow::Break(());
        }
        self.scanned += header.size;
        if !header.is_control() {
            self.records +=
                (header.next_offset() - self.offsets.start).min(header.record_count.into());
        }
        ControlFlow::Continue(())
    }

    /// The batches from `offset` on cannot be read.
    pub fn give_up_at(&mut self, offset: i64) {
        self.uncounted_from = Some(offset.max(self.offsets.start));
    }

    /// The size of all batches, if the rest is like what was seen.
    pub fn estimated_bytes(&self) -> u64 {
        let Range { start, end } = self.offsets;
        let share = self
            .uncounted_from
            .map_or(1.0, |from| (from - start).max(1) as f64 / (end - start) as f64);
        (self.scanned as f64 / share) as u64
    }

    pub fn loss(&self, end: Option<i64>, bytes: u64, saved_in: PathBuf) -> Loss {
        let uncounted = self.uncounted_from.map(|from| self.offsets.end - from);
        Loss {
            end,
            first_offset: self.offsets.start,
            records: (self.records + uncounted.unwrap_or(0)).max(0) as u64,
            estimated: uncounted.is_some(),
            bytes,
            saved_in,
        }
    }
}

/// Writes batches from elsewhere to segments in a [`saved_directory`]. Every method waits for the disk.
pub struct Saver {
    directory: PathBuf,
    segment: Option<(PathBuf, File, usize)>,
}

impl Saver {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, segment: None }
    }

    /// Appends whole batches, of which the first starts at `base_offset`.
    pub fn append(mut self, base_offset: i64, bytes: &[u8]) -> Result<Self, LogError> {
        if self.segment.as_ref().is_none_or(|(.., size)| *size > SEGMENT_BYTES) {
            self.seal()?;
            fs::create_dir_all(&self.directory).context("create", &self.directory)?;
            let path = files::segment_file(&self.directory, base_offset, files::LOG);
            self.segment = Some((path.clone(), File::create(&path).context("create", &path)?, 0));
        }
        let (path, file, size) = self.segment.as_mut().expect("it has just been made");
        *size += bytes.len();
        file.write_all(bytes).context("write", path).map(|()| self)
    }

    fn seal(&self) -> Result<(), LogError> {
        self.segment
            .as_ref()
            .map_or(Ok(()), |(path, file, _)| disk::sync_file(file).context("sync", path))
    }

    pub fn finish(self) -> Result<(), LogError> {
        self.seal().and_then(|()| sync_saved(&self.directory))
    }
}
