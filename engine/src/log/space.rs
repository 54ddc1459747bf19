//! Meters the records that a node writes. They must not take the last of the disk, which indexes,
//! checkpoints and the node's state need, nor get far ahead of the checkpoints.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use kmirror_io::disk;
use tokio::sync::Notify;

use super::error::{Context, LogError};

const HEADROOM_BYTES: u64 = 32 << 20;
/// The disk is measured again after this much has been written.
const ALLOWANCE_MAX: u64 = 4 << 20;

/// Recovery reads what has not been synced, so this keeps it short.
const SYNC_STEP_BYTES: u64 = 256 << 20;

/// It is shared by all logs of a node.
#[derive(Debug, Default)]
pub struct Space {
    /// What may still be written before the disk is measured again.
    allowance: AtomicU64,
    written: AtomicU64,
    sync_due: Notify,
}

impl Space {
    pub(super) async fn sync_due(&self) {
        self.sync_due.notified().await;
    }

    pub(super) fn hurry_sync(&self) {
        self.sync_due.notify_one();
    }

    /// Fails if `len` more bytes in the file at `path` would use the headroom.
    pub(super) fn claim(&self, len: usize, path: &Path) -> Result<(), LogError> {
        let before = self.written.fetch_add(len as u64, Ordering::Relaxed);
        if before % SYNC_STEP_BYTES + len as u64 >= SYNC_STEP_BYTES {
            self.hurry_sync();
        }
        self.set_aside(len, path)
    }

    /// As [`Space::claim`], for bytes that recovery does not have to read.
    pub(super) fn set_aside(&self, len: usize, path: &Path) -> Result<(), LogError> {
        let len = len as u64;
        if self
            .allowance
            .try_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(len))
            .is_err()
        {
            let spare = disk::usage(path)
                .context("measure the disk of", path)?
                .free
                .checked_sub(HEADROOM_BYTES + len);
            self.allowance.store(spare.unwrap_or(0).min(ALLOWANCE_MAX), Ordering::Relaxed);
            spare.ok_or_else(|| LogError::DiskFull(path.into()))?;
        }
        Ok(())
    }
}
