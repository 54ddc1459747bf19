//! Keeps records from taking the last of the disk. Indexes, checkpoints and the node's state need it.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use kmirror_io::disk;

use super::error::{Context, LogError};

const HEADROOM_BYTES: u64 = 32 << 20;
/// The disk is measured again after this much has been written.
const ALLOWANCE_MAX: u64 = 4 << 20;

/// What all logs of a node may still write before the disk is measured again.
#[derive(Debug, Default)]
pub struct Space(AtomicU64);

impl Space {
    /// Fails if `len` more bytes in the file at `path` would use the headroom.
    pub(super) fn claim(&self, len: usize, path: &Path) -> Result<(), LogError> {
        let len = len as u64;
        if self
            .0
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(len))
            .is_err()
        {
            let spare = disk::usage(path)
                .context("measure the disk of", path)?
                .free
                .checked_sub(HEADROOM_BYTES + len);
            self.0.store(spare.unwrap_or(0).min(ALLOWANCE_MAX), Ordering::Relaxed);
            spare.ok_or_else(|| LogError::DiskFull(path.into()))?;
        }
        Ok(())
    }
}
