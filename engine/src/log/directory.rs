//! The data directory: its lock, its format version and its cluster ID.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kmirror_io::disk;
use serde::{Deserialize, Serialize};

use super::error::{Context, LogError};
use super::{Log, LogSettings};
use crate::id::{Id, TopicPartition};

const FORMAT_VERSION: u32 = 1;
const IDENTITY_FILE: &str = "kmirror.json";
/// `kmirror user add` can make it before the first start.
pub const USERS_DIRECTORY: &str = "users";
const LOCK_FILE: &str = ".lock";
/// Space that is set aside, so that a failover works even if another program has filled the disk.
const RESERVE_FILE: &str = "kmirror.reserve";
const RESERVE_BYTES: u64 = 8 << 20;
/// The disk is short when less than a twentieth is free, within these limits.
const SHORT_BYTES_MIN: u64 = 64 << 20;
const SHORT_BYTES_MAX: u64 = 50 << 30;

/// Why a data directory cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error("the data directory {} is in use by another kmirror; stop that one or choose another directory", .0.display())]
    InUse(PathBuf),
    #[error(
        "{} is not a kmirror data directory and is not empty (it holds {entry:?}); choose an empty directory",
        path.display()
    )]
    Foreign { path: PathBuf, entry: String },
    #[error("{} has format version {version}, and this kmirror reads up to {FORMAT_VERSION}; use a newer one", path.display())]
    Newer { path: PathBuf, version: u32 },
    #[error("{} is damaged ({cause}); restore it from a backup, or start in an empty directory", path.display())]
    Damaged { path: PathBuf, cause: serde_json::Error },
    #[error(transparent)]
    Disk(#[from] LogError),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Versioned {
    format_version: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    format_version: u32,
    cluster_id: Id,
}

/// A data directory, locked for as long as this lives.
#[derive(Debug)]
pub struct DataDirectory {
    path: PathBuf,
    cluster_id: Id,
    settings: Arc<LogSettings>,
    _lock: File,
}

impl DataDirectory {
    /// Locks `path`, and sets it up if it is new. It waits for the disk.
    pub fn open(path: &Path, segment_bytes: usize) -> Result<Self, DirectoryError> {
        fs::create_dir_all(path).context("create", path)?;
        let path = path.canonicalize().context("open", path)?;
        let identity_path = path.join(IDENTITY_FILE);
        if !identity_path.exists() {
            check_unused(&path)?;
        }
        let lock_path = path.join(LOCK_FILE);
        let lock = OpenOptions::new()
            .append(true)
            .create(true)
            .open(&lock_path)
            .context("open", &lock_path)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(DirectoryError::InUse(path)),
            other => other.map_err(Into::into).context("lock", &lock_path)?,
        }
        let cluster_id = match fs::read(&identity_path) {
            Err(error) if error.kind() == ErrorKind::NotFound => format(&identity_path)?,
            other => parse_identity(&identity_path, &other.context("read", &identity_path)?)?,
        };

        // A node on a disk that is already full is better started without it than not at all.
        if disk::usage(&path).is_ok_and(|usage| usage.free > 2 * RESERVE_BYTES) {
            let _ = disk::allocate(&path.join(RESERVE_FILE), RESERVE_BYTES);
        }
        Ok(Self {
            path,
            cluster_id,
            settings: Arc::new(LogSettings { segment_bytes, space: Default::default() }),
            _lock: lock,
        })
    }

    /// The ID that this node gives as its cluster's.
    pub fn cluster_id(&self) -> Id {
        self.cluster_id
    }

    /// Whether the disk is so full that hidden segments should go early. It waits for the disk.
    pub fn is_short(&self) -> bool {
        disk::usage(&self.path).is_ok_and(|usage| {
            usage.free < (usage.total / 20).clamp(SHORT_BYTES_MIN, SHORT_BYTES_MAX)
        })
    }

    /// Gives up the space that was set aside, if the disk is nearly full. It waits for the disk.
    pub fn release_reserve(&self) {
        if disk::usage(&self.path).is_ok_and(|usage| usage.free < RESERVE_BYTES) {
            let _ = fs::remove_file(self.path.join(RESERVE_FILE));
        }
    }

    /// Removes the files of partitions whose logs are retired or not open. It waits for the disk.
    pub fn remove_logs(
        &self,
        mut partitions: impl Iterator<Item = TopicPartition>,
    ) -> Result<(), LogError> {
        partitions
            .try_for_each(|partition| super::files::remove_directory(&self.log_path(&partition)))?;
        disk::sync(&self.path).context("sync", &self.path)
    }

    fn log_path(&self, partition: &TopicPartition) -> PathBuf {
        assert!(crate::id::is_legal_name(&partition.topic));
        self.path.join(partition.to_string())
    }

    /// Opens or creates a partition's log. The topic's name must be legal. It waits for the disk.
    pub fn open_log(&self, partition: &TopicPartition, topic_id: Id) -> Result<Arc<Log>, LogError> {
        Log::open(self.log_path(partition), topic_id, Arc::clone(&self.settings))
    }
}

/// Refuses to write among somebody else's files, such as a Kafka broker's.
fn check_unused(path: &Path) -> Result<(), DirectoryError> {
    for entry in fs::read_dir(path).context("list", path)? {
        let entry = entry.context("list", path)?.file_name().to_string_lossy().into_owned();
        if !([LOCK_FILE, USERS_DIRECTORY, "lost+found"].contains(&&*entry)
            || entry.starts_with(IDENTITY_FILE))
        {
            return Err(DirectoryError::Foreign { path: path.into(), entry });
        }
    }
    Ok(())
}

fn format(path: &Path) -> Result<Id, LogError> {
    let identity = Identity { format_version: FORMAT_VERSION, cluster_id: Id::random() };
    let json = serde_json::to_string_pretty(&identity).expect("the identity is plain data");
    disk::replace(path, format!("{json}\n").as_bytes()).context("write", path)?;
    // The directory itself may be new.
    disk::sync_file_system(path).context("sync", path)?;
    Ok(identity.cluster_id)
}

fn parse_identity(path: &Path, json: &[u8]) -> Result<Id, DirectoryError> {
    let damaged = |cause| DirectoryError::Damaged { path: path.into(), cause };
    let version = serde_json::from_slice::<Versioned>(json).map_err(damaged)?.format_version;
    if version > FORMAT_VERSION {
        return Err(DirectoryError::Newer { path: path.into(), version });
    }
    Ok(serde_json::from_slice::<Identity>(json).map_err(damaged)?.cluster_id)
}
