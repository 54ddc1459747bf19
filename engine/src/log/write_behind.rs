//! Writes the active segment to the disk as it grows, and gives its pages back.
//!
//! Left alone, the kernel keeps the pages and hands out fresh ones, which can cost more CPU than the
//! copy itself. This also keeps a writer from running far ahead of the disk.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use kmirror_io::{Frozen, Pool, disk};

use super::{Log, LogError, Writer};

const STEP_BYTES: usize = 4 << 20;
/// Pages are kept for a reader that is at most this far behind.
pub(super) const KEPT_BYTES_MAX: usize = 64 << 20;

/// Positions in the active segment: `evicted <= written <= started`.
pub(super) struct WriteBehind {
    started: usize,
    written: usize,
    evicted: usize,
    job: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
}

impl WriteBehind {
    pub(super) fn new(size: usize) -> Self {
        let start = size - size % STEP_BYTES;
        Self { started: start, written: start, evicted: start, job: None }
    }
}

struct Step {
    log: Arc<Log>,
    path: PathBuf,
    bytes: Frozen,
    start: Range<usize>,
    finish: Range<usize>,
    evict: Range<usize>,
}

impl Step {
    /// Only a failed write matters here. The rest is advice, and a sync does what it leaves undone.
    fn run(self) {
        let Ok(file) = File::open(&self.path) else { return };
        let _ = disk::start_writeback(&file, self.start);
        if let Err(cause) = disk::finish_writeback(&file, self.finish) {
            return self.log.note_failure(&LogError::write_lost(&self.path, cause));
        }
        let _ = self.bytes.unmap(self.evict.clone());
        let _ = disk::evict(&file, self.evict);
    }
}

impl Writer {
    /// Hands each finished step of the segment to `pool`. It waits while the one before is not done.
    pub async fn write_behind(&mut self, pool: &Pool) {
        let size = self.tip.file.frozen().len();
        let end = size - size % STEP_BYTES;
        if end <= self.tip.behind.started {
            return;
        }
        if let Some(job) = self.tip.behind.job.take() {
            job.await;
        }
        let step = self.next_step(end);
        self.tip.behind.job = Some(Box::pin(pool.run(|| step.run())));
    }

    /// Gives back what is left of a segment that has been synced for the last time.
    pub(super) fn evict_sealed(&mut self) {
        let size = self.tip.file.frozen().len();
        if size >= STEP_BYTES {
            self.tip.behind.started = size;
            self.next_step(size).run();
        }
    }

    fn next_step(&mut self, end: usize) -> Step {
        let wanted_from = self.log.wanted_from.swap(usize::MAX, Ordering::Relaxed);
        let behind = &mut self.tip.behind;
        let (start, finish) = (behind.started..end, behind.written..behind.started);
        let unwanted =
            (wanted_from - wanted_from % STEP_BYTES).max(finish.end.saturating_sub(KEPT_BYTES_MAX));
        let evict = behind.evicted..unwanted.clamp(behind.evicted, finish.end);
        (behind.started, behind.written, behind.evicted) = (start.end, finish.end, evict.end);
        let file = &self.tip.file;
        Step {
            log: Arc::clone(&self.log),
            path: file.path().into(),
            bytes: file.frozen().clone(),
            start,
            finish,
            evict,
        }
    }
}
