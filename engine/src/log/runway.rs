//! Lays zeros ahead of a stream of small appends, and takes them away when it ends.
//!
//! The page cache sizes its units by the write that first touches them, and then pays for each unit at
//! every write, write-back and eviction. With one large write first, small ones cost a third.

use super::error::Context;
use super::{Log, LogError, Writer};

/// A busy segment is padded to a multiple of this. The logs of the tests of power loss are small.
pub const RUNWAY_BYTES: usize = if cfg!(test) { 4 << 10 } else { 256 << 10 };
/// A log is busy while it fills a runway within this. A slower one would have its zeros synced.
const BUSY_MS: u64 = 1000;

#[derive(Default)]
pub(super) struct Runway {
    /// When an append last went past a multiple of the size.
    entered_ms: Option<i64>,
    /// Whether the segment has ever been padded.
    was_laid: bool,
}

impl Runway {
    fn is_busy(&self, now_ms: i64) -> bool {
        self.entered_ms.is_some_and(|at_ms| now_ms.abs_diff(at_ms) < BUSY_MS)
    }
}

impl Writer {
    /// Readies the segment for `len` bytes that go through the page cache.
    pub(super) fn lay_runway(&mut self, len: usize, now_ms: i64) {
        let tip = &mut *self.tip;
        let size = tip.file.frozen().len();
        let start = (size + len) / RUNWAY_BYTES * RUNWAY_BYTES;
        if start <= size {
            return;
        }
        let is_worth_it = tip.runway.is_busy(now_ms) && len < RUNWAY_BYTES / 2;
        tip.runway.entered_ms = Some(now_ms);
        if is_worth_it && self.log.settings.space.set_aside(RUNWAY_BYTES, tip.file.path()).is_ok() {
            tip.runway.was_laid = true;
            tip.file.pad(start..start + RUNWAY_BYTES);
        }
    }

    /// Makes the file end with its last batch, durably, as a sealed one must. It waits for the disk.
    pub fn clear_runway(&mut self) -> Result<(), LogError> {
        if self.tip.runway.was_laid {
            self.tip.file.trim().context("trim", self.tip.file.path())?;
            self.log.sync_segment(self.tip.file.path())?;
            self.tip.runway = Runway::default();
        }
        Ok(())
    }
}

impl Log {
    /// Trims the file of a log that is no longer busy. It waits for the disk.
    pub fn rest(&self, now_ms: i64) {
        if let Some(mut tip) = self.tip.try_lock().ok().filter(|tip| !tip.runway.is_busy(now_ms)) {
            // The next call tries again.
            let _ = tip.file.trim();
        }
    }
}
