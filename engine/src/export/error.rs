//! Why an export is refused, or has stopped.

use std::io;
use std::path::{Path, PathBuf};

use crate::config::{Address, ConfigError};
use crate::log::{DirectoryError, LogError};
use crate::server::{ListenError, UserError};

/// Why a directory has not been exported. It is safe to try again.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ExportError(#[from] Failure);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    User(#[from] UserError),
    #[error(transparent)]
    Directory(DirectoryError),
    #[error(transparent)]
    Log(LogError),
    #[error("a node is running on {}; fail its topics over, stop it, and export again", .0.display())]
    Running(PathBuf),
    #[error(
        "these topics have not been failed over: {topics}. Start the node, run `kmirror promote --mirror {mirror} \
         --all` or, if the source is lost, `kmirror failover --mirror {mirror} --all`, stop it, and export again"
    )]
    Mirroring { topics: String, mirror: String },
    #[error(
        "{} is damaged at byte {position}: {cause}. Kafka would drop the records from there on; restore the file, \
         or start the node and delete the records up to the end of that segment", path.display()
    )]
    Damaged { path: PathBuf, position: usize, cause: String },
    #[error("{} is not a standalone node's; what a joined node has copied is in its cluster already", .0.display())]
    Joined(PathBuf),
    #[error("{} is in the way of the export; move it elsewhere", .0.display())]
    InTheWay(PathBuf),
    #[error("the directory was exported before, but {} is not there any more; put it back, or start Kafka with the copy that you have", .0.display())]
    Gone(PathBuf),
    #[error("Kafka's log.dirs cannot name {}, which has a comma or is not UTF-8; rename it", .0.display())]
    Unnameable(PathBuf),
    #[error(
        "{} MiB of segments are shared with a clone or its node and have to be copied, but the disk can spare \
         only {} MiB; free some space, delete the clone, or move this directory to another disk",
        needed.div_ceil(1 << 20), spare >> 20
    )]
    Shared { needed: u64, spare: u64 },
    #[error("Kafka cannot listen on {0}: {1}")]
    Address(Address, &'static str),
    #[error("the export needs the listener name {0} for itself; give the node's another")]
    ListenerName(&'static str),
    #[error("a metadata record does not read back as it was written; this is a bug in kmirror")]
    Unreadable,
    #[error("cannot {action} {}: {cause}; put that right, and export again", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

impl From<DirectoryError> for Failure {
    fn from(error: DirectoryError) -> Self {
        match error {
            DirectoryError::InUse(path) => Self::Running(path),
            other => Self::Directory(other),
        }
    }
}

impl From<LogError> for Failure {
    fn from(error: LogError) -> Self {
        match error {
            // Unlike a node, an export does not go on by itself.
            LogError::DiskFull(path) => at("write", &path)(io::ErrorKind::StorageFull.into()),
            other => Self::Log(other),
        }
    }
}

/// Says what was being done to which file.
pub(super) fn at(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Failure {
    move |cause| Failure::Io { action, path: path.into(), cause }
}
