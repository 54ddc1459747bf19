//! Makes logs durable: first their files, then the checkpoints that vouch for them.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, MutexGuard};

use kmirror_io::{disk, side_by_side};

use super::Log;
use super::checkpoint::Checkpoint;
use super::epochs::EpochHistory;
use super::error::{Context, LogError};
use super::files::{self, Unsynced};

/// The offset and time indexes are only hints, so they are stored once they have this many new
/// entries. A crash leaves a gap in them, which makes a few lookups read a little more.
const RECENT_ENTRIES_MAX: usize = 256;
/// Past this many files, one sync of the whole file system is faster than one for each.
const SINGLE_SYNCS_MAX: usize = 64;

/// How much of a log a sync writes out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thoroughness {
    /// All that recovery needs.
    Routine,
    /// Every index entry too, as when a segment is closed.
    Complete,
}

/// What is on the disk.
#[derive(Debug, Default)]
pub(super) struct Durable {
    /// Of the latest checkpoint, or zero.
    pub(super) sequence: u64,
    /// The base offset and size of the active segment in that checkpoint.
    pub(super) segment: Option<(i64, usize)>,
    /// What `leader-epoch-checkpoint` says, if that is known.
    pub(super) epochs: Option<EpochHistory>,
}

/// Syncs those of `logs` that have changed, and returns the errors of those that failed. All must be
/// on one file system, and none may be named twice. It waits for the disk.
pub fn sync(logs: &[Arc<Log>], thoroughness: Thoroughness) -> Vec<LogError> {
    let mut logs: Vec<_> = logs.iter().filter(|log| log.needs_sync(thoroughness)).collect();
    // Two syncs that overlap take their locks in the same order.
    logs.sort_by_key(|log| Arc::as_ptr(log));
    let mut jobs: Vec<_> = logs.into_iter().map(|log| Job::new(log, thoroughness)).collect();
    jobs.retain(|job| !job.log.contents().removed);
    jobs.iter_mut().for_each(|job| job.step(|job| job.write_files(thoroughness)));
    flush(&mut jobs);
    jobs.iter_mut().for_each(|job| {
        job.step(|job| job.checkpoint.write(&job.log.directory, &mut job.unsynced))
    });
    flush(&mut jobs);
    jobs.into_iter().filter_map(Job::finish).collect()
}

impl Log {
    fn needs_sync(&self, thoroughness: Thoroughness) -> bool {
        let mut contents = self.contents();
        let active = &mut contents.summary.active;
        let mut has_entries = false;
        if thoroughness == Thoroughness::Complete {
            active.index_latest();
            has_entries = !(active.offsets.recent.is_empty() && active.times.recent.is_empty());
        }
        contents.tail.is_none() && (has_entries || contents.revision > contents.synced_revision)
    }

    /// Names the log's present contents, for [`Log::flush`].
    pub fn revision(&self) -> u64 {
        self.contents().revision
    }

    /// Makes the batches up to `revision` durable, which is all that recovery needs to keep them.
    /// Callers that wait their turn here are mostly served by one sync. It waits for the disk.
    pub fn flush(&self, revision: u64) -> Result<(), LogError> {
        let _turn = self.flushing.lock().expect("no thread panics under this lock");
        let contents = self.contents();
        contents.check_writes()?;
        if contents.flushed_revision.max(contents.synced_revision) >= revision {
            return Ok(());
        }
        let (covered, path) = (
            contents.revision,
            files::segment_file(&self.directory, contents.summary.active.base_offset, files::LOG),
        );
        drop(contents);
        self.sync_segment(&path)?;
        let mut contents = self.contents();
        contents.flushed_revision = covered;
        contents.check_writes()
    }

    pub(super) fn sync_segment(&self, path: &Path) -> Result<(), LogError> {
        sync_file(path).inspect_err(|error| self.note_failure(error))
    }

    /// Syncs this log alone.
    pub fn sync(self: &Arc<Self>, thoroughness: Thoroughness) -> Result<(), LogError> {
        sync(std::slice::from_ref(self), thoroughness).pop().map_or(Ok(()), Err)
    }
}

struct Job<'a> {
    log: &'a Log,
    durable: MutexGuard<'a, Durable>,
    checkpoint: Checkpoint,
    revision: u64,
    unsynced: Unsynced,
    outcome: Result<(), LogError>,
}

impl<'a> Job<'a> {
    fn new(log: &'a Log, thoroughness: Thoroughness) -> Self {
        let durable = log.durable();
        let mut contents = log.contents();
        if thoroughness == Thoroughness::Complete {
            contents.summary.active.index_latest();
        }
        let checkpoint = Checkpoint::of(&contents, log.topic_id, durable.sequence + 1);
        let (revision, outcome) = (contents.revision, contents.check_writes());
        Self { log, durable, checkpoint, revision, unsynced: Unsynced::default(), outcome }
    }

    fn step(&mut self, step: impl FnOnce(&mut Self) -> Result<(), LogError>) {
        if self.outcome.is_ok() {
            self.outcome = step(self);
        }
    }

    fn write_files(&mut self, thoroughness: Thoroughness) -> Result<(), LogError> {
        let (directory, unsynced) = (&self.log.directory, &mut self.unsynced);
        let summary = &mut self.checkpoint.summary;
        let active = &mut summary.active;
        let base = active.base_offset;
        if self.durable.sequence == 0 {
            let text = format!("version: 0\ntopic_id: {}", self.log.topic_id);
            unsynced.write(&directory.join(files::PARTITION_METADATA), 0, text.as_bytes())?;
            directory.parent().inspect(|parent| unsynced.add(parent));
        }
        if self.durable.segment.is_none_or(|(known, _)| known != base) {
            unsynced.add(directory);
        }
        if self.durable.segment != Some((base, active.size)) {
            unsynced.add(&files::segment_file(directory, base, files::LOG));
        }
        // Recovery can do without what is stored through this, so a full disk need not stop a checkpoint.
        let optional = |stored: Result<(), LogError>| match stored {
            Err(LogError::DiskFull(_)) if thoroughness == Thoroughness::Routine => Ok(false),
            other => other.map(|()| true),
        };
        let is_due = active.offsets.recent.len() >= RECENT_ENTRIES_MAX
            || (thoroughness == Thoroughness::Complete && active.size > 0);
        // A cut relies on the time index being at least as far as the offset index.
        if is_due && optional(active.times.store(directory, base, unsynced))? {
            optional(active.offsets.store(directory, base, unsynced))?;
        }
        if !active.aborted.recent.is_empty() {
            active.aborted.store(directory, base, unsynced)?;
        }
        // This file is for Kafka's tools. Recovery reads the checkpoint, so a torn write is harmless.
        if summary.epochs.latest().is_some()
            && self.durable.epochs.as_ref() != Some(&summary.epochs)
        {
            let text = summary.epochs.to_kafka_text();
            let written = optional(unsynced.write(
                &directory.join(files::LEADER_EPOCHS),
                0,
                text.as_bytes(),
            ))?;
            self.durable.epochs = written.then(|| summary.epochs.clone());
        }
        Ok(())
    }

    fn finish(mut self) -> Option<LogError> {
        if let Err(error) = self.outcome {
            self.log.note_failure(&error);
            return Some(error);
        }
        let Checkpoint { sequence, summary, .. } = self.checkpoint;
        let mut contents = self.log.contents();
        let active = &mut contents.summary.active;
        active.offsets.follow(&summary.active.offsets);
        active.times.follow(&summary.active.times);
        active.aborted.follow(&summary.active.aborted);
        contents.synced_revision = self.revision;
        contents.sync_error = contents.check_writes().err();
        self.durable.sequence = sequence;
        self.durable.segment = Some((summary.active.base_offset, summary.active.size));
        None
    }
}

fn sync_file(path: &Path) -> Result<(), LogError> {
    disk::sync_file(&File::open(path).context("open", path)?)
        .map_err(|cause| LogError::write_lost(path, cause))
}

fn flush(jobs: &mut [Job<'_>]) {
    // The kernel reports a lost write once, and a job that has failed would drop that report.
    let mut jobs: Vec<_> = jobs.iter_mut().filter(|job| job.outcome.is_ok()).collect();
    let files: Vec<_> = jobs.iter_mut().map(|job| std::mem::take(&mut job.unsynced).0).collect();
    let many = files.iter().map(|files| files.len()).sum::<usize>() > SINGLE_SYNCS_MAX;
    // If the whole file system fails, the single syncs find out which logs that concerns.
    if !many || disk::sync_file_system(&jobs[0].log.directory).is_err() {
        // One after another, each would wait behind the writes of a backlog, and all take seconds.
        let outcomes =
            side_by_side(&files, |files| files.iter().try_for_each(|path| sync_file(path)));
        jobs.iter_mut().zip(outcomes).for_each(|(job, outcome)| job.step(|_| outcome));
    }
}

impl Log {
    /// Holds appends back until a sync succeeds or, after a lost write, for good.
    pub(super) fn note_failure(&self, error: &LogError) {
        let mut contents = self.contents();
        if contents.check_writes().is_err() {
            return;
        }
        contents.sync_error = Some(error.clone());
        let (base, bytes) = (contents.summary.active.base_offset, contents.active_bytes.clone());
        drop(contents);
        // The page cache now shows bytes that the disk lacks, and the next start must not see them.
        if matches!(error, LogError::WriteLost { .. }) {
            let file = File::open(files::segment_file(&self.directory, base, files::LOG));
            let _ = bytes
                .unmap(0..bytes.len())
                .and(file)
                .and_then(|file| disk::evict(&file, 0..i32::MAX as usize));
        }
    }
}
