//! What can go wrong with a log's files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A failure of the disk, or of what is on it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LogError {
    /// It passes by itself once there is space.
    #[error("the disk is full at {}; free some space, and kmirror goes on by itself", .0.display())]
    DiskFull(PathBuf),
    /// A call failed and changed nothing, so it can be tried again.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: Arc<io::Error> },
    /// The kernel may have thrown the unwritten pages away, and a second sync would not say so.
    #[error("the disk failed to write {}: {cause}; check it and restart kmirror", path.display())]
    WriteLost { path: PathBuf, cause: Arc<io::Error> },
    /// A file does not hold what it should.
    #[error(
        "{} is damaged: {what}; stop kmirror and move the partition's directory away, and it starts anew",
        path.display()
    )]
    Damaged { path: PathBuf, what: String },
    /// A part of a log is lost, and the rest can be used.
    #[error("{} is damaged from offset {offset}: {what}", path.display())]
    Corrupt { path: PathBuf, offset: i64, what: String },
    /// The Kafka cluster that holds the log is in the way, or has yet to do its part.
    #[error("{0}")]
    Cluster(String),
    /// A broker or another node leads the partition, or this node has yet to learn its log.
    #[error("this node does not lead it")]
    Elsewhere,
}

impl LogError {
    pub(super) fn damaged(path: &Path, what: impl ToString) -> Self {
        Self::Damaged { path: path.into(), what: what.to_string() }
    }

    pub(super) fn write_lost(path: &Path, cause: io::Error) -> Self {
        Self::WriteLost { path: path.into(), cause: cause.into() }
    }
}

/// Says what was being done to which file.
pub(super) trait Context<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, LogError>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, LogError> {
        self.map_err(|cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                LogError::DiskFull(path.into())
            }
            _ => LogError::Io { action, path: path.into(), cause: cause.into() },
        })
    }
}
