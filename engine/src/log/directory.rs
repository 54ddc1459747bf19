//! The data directory: its lock, its format version, its cluster ID, its start as a clone and its
//! end in an export.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kmirror_io::disk;
use serde::{Deserialize, Serialize};

use super::error::{Context, LogError};
use super::{Log, LogSettings, files, index, saving, snapshot};
use crate::id::{Id, TopicPartition};

const FORMAT_VERSION: u32 = 1;
const IDENTITY_FILE: &str = "kmirror.json";
/// `kmirror user add` can make it before the first start.
pub const USERS_DIRECTORY: &str = "users";
const LOCK_FILE: &str = ".lock";
/// The root of a file system has it.
const LOST_AND_FOUND: &str = "lost+found";
/// It is there if the node enforced its ACLs when it last ran. Being empty, it fits on a full disk.
pub(super) const GUARDED_FILE: &str = "kmirror.guarded";
/// In a clone, the addresses that its node advertises, one on each line.
const ORIGINAL_FILE: &str = "kmirror.original";
/// Where an export builds Kafka's directory.
const STAGING_DIRECTORY: &str = "kmirror.exporting";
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
    #[error("{} is not a kmirror data directory, for it has no {IDENTITY_FILE}; name the node's with --data-dir", .0.display())]
    Missing(PathBuf),
    #[error(
        "{} has been exported, and its topics are Kafka's now; `kmirror export` on it finishes what may be left \
         and says how to start Kafka. A node needs another directory", .0.display()
    )]
    Exported(PathBuf),
    #[error("{} is a clone that was interrupted; run `kmirror clone` to it again, or delete it", .0.display())]
    Unfinished(PathBuf),
    #[error("{} is not empty (it holds {entry:?}); a clone needs a new or an empty directory", path.display())]
    Occupied { path: PathBuf, entry: String },
    #[error(
        "this is a clone, and advertised.listeners would send its clients to its node at {address}; override \
         that key or, if the clone is to replace the node, delete {}", path.display()
    )]
    Original { path: PathBuf, address: String },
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
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    exported: bool,
    /// A clone that has not been failed over yet would go on mirroring.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    unfinished: bool,
}

impl Identity {
    fn new(cluster_id: Id) -> Self {
        Self { format_version: FORMAT_VERSION, cluster_id, exported: false, unfinished: false }
    }

    /// That of `directory`, if it has one.
    fn read(directory: &Path) -> Result<Option<Self>, DirectoryError> {
        let path = directory.join(IDENTITY_FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => parse_identity(&path, &other.context("read", &path)?).map(Some),
        }
    }

    fn write(self, directory: &Path) -> Result<Self, LogError> {
        let path = directory.join(IDENTITY_FILE);
        let json = serde_json::to_string_pretty(&self).expect("the identity is plain data");
        disk::replace(&path, format!("{json}\n").as_bytes()).context("write", &path)?;
        // The directory itself may be new.
        disk::sync_file_system(&path).context("sync", &path).map(|()| self)
    }
}

/// A data directory, locked for as long as a handle to it lives.
#[derive(Clone, Debug)]
pub struct DataDirectory {
    path: PathBuf,
    cluster_id: Id,
    exported: bool,
    settings: Arc<LogSettings>,
    lock: Arc<Lock>,
}

#[derive(Debug)]
struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would leave it locked for a child process that is just being started.
        let _ = self.0.unlock();
    }
}

impl DataDirectory {
    /// Locks `path`, and sets it up if it is new. It waits for the disk.
    pub fn open(path: &Path, segment_bytes: usize) -> Result<Self, DirectoryError> {
        fs::create_dir_all(path).context("create", path)?;
        let directory = Self::lock(path, segment_bytes)?;
        if directory.exported {
            return Err(DirectoryError::Exported(directory.path));
        }
        // The links of an interrupted export would keep deleted segments on the disk.
        directory.clear_staging()?;
        // A node on a disk that is already full is better started without it than not at all.
        if disk::usage(path).is_ok_and(|usage| usage.free > 2 * RESERVE_BYTES) {
            let _ = disk::allocate(&path.join(RESERVE_FILE), RESERVE_BYTES);
        }
        Ok(directory)
    }

    /// Locks a directory that a node has set up, exported or not. It waits for the disk.
    pub fn open_to_export(path: &Path, segment_bytes: usize) -> Result<Self, DirectoryError> {
        match path.join(IDENTITY_FILE).try_exists().context("open", path)? {
            true => Self::lock(path, segment_bytes),
            false => Err(DirectoryError::Missing(path.into())),
        }
    }

    fn lock(path: &Path, segment_bytes: usize) -> Result<Self, DirectoryError> {
        let path = path.canonicalize().context("open", path)?;
        if !path.join(IDENTITY_FILE).exists() {
            check_unused(&path)?;
        }
        let lock = take_lock(&path)?;
        // A process that was killed has left changes in the page cache. Recovery finds them and acts
        // on them, so a power loss must not take them back. The error may be another program's.
        if let Err(error) = disk::sync_file_system(&path) {
            tracing::warn!("cannot sync the file system of {}: {error}", path.display());
        }
        let identity = match Identity::read(&path)? {
            Some(identity) if identity.unfinished => return Err(DirectoryError::Unfinished(path)),
            Some(identity) => identity,
            None => Identity::new(Id::random()).write(&path)?,
        };
        // With their links, the active segments would have to be copied before they are appended to.
        files::remove_directory(&path.join(snapshot::DIRECTORY))?;
        Ok(Self::new(path, &identity, lock, segment_bytes))
    }

    fn new(path: PathBuf, identity: &Identity, lock: File, segment_bytes: usize) -> Self {
        let is_in_memory = disk::is_in_memory(&path);
        Self {
            path,
            cluster_id: identity.cluster_id,
            exported: identity.exported,
            settings: LogSettings { is_in_memory, ..LogSettings::new(segment_bytes) }.into(),
            lock: Arc::new(Lock(lock)),
        }
    }

    /// Whether there are other handles to it.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.lock) > 1
    }

    /// The ID that this node gives as its cluster's.
    pub fn cluster_id(&self) -> Id {
        self.cluster_id
    }

    /// It is absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Notes whether the node enforces its ACLs, so that an export knows. It waits for the disk.
    pub fn set_guarded(&self, guarded: bool) -> Result<(), LogError> {
        let path = self.path.join(GUARDED_FILE);
        match (self.was_guarded(), guarded) {
            (false, true) => File::create(&path).map(drop).context("create", &path)?,
            (true, false) => files::remove(&path)?,
            _ => return Ok(()),
        }
        disk::sync(&self.path).context("sync", &self.path)
    }

    /// Whether the node enforced its ACLs when it last ran. It waits for the disk.
    pub fn was_guarded(&self) -> bool {
        self.path.join(GUARDED_FILE).exists()
    }

    /// Whether the disk is so full that hidden segments should go early. It waits for the disk.
    pub fn is_short(&self) -> bool {
        disk::usage(&self.path).is_ok_and(|usage| usage.free < Self::short_below(&usage))
    }

    /// With less than this free, a disk [is short](Self::is_short).
    pub fn short_below(usage: &disk::Usage) -> u64 {
        (usage.total / 20).clamp(SHORT_BYTES_MIN, SHORT_BYTES_MAX)
    }

    /// Gives up the space that was set aside, if the disk is nearly full. It waits for the disk.
    pub fn release_reserve(&self) {
        if disk::usage(&self.path).is_ok_and(|usage| usage.free < RESERVE_BYTES) {
            let _ = self.remove_reserve();
        }
    }

    /// Waits until a sync should not wait for its time.
    pub async fn sync_due(&self) {
        self.settings.space.sync_due().await;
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

    /// Moves the directory of a log that cannot be opened among what has been cut, and says where to. It
    /// waits for the disk.
    pub fn save_log(&self, partition: &TopicPartition, topic_id: Id) -> Result<PathBuf, LogError> {
        let path = self.log_path(partition);
        let name = format!("{topic_id}-damaged-{}", crate::clock::now_ms());
        let saved = saving::saved_directory(&path, topic_id, 0).with_file_name(name);
        let moved = fs::create_dir_all(&saved).and_then(|()| fs::rename(&path, &saved));
        moved.context("move", &path).and_then(|()| saving::sync_saved(&saved)).map(|()| saved)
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

/// The steps of a clone. Each waits for the disk.
impl DataDirectory {
    /// The cluster ID of the node whose directory is at `path`, if any. It takes no lock.
    pub fn cluster_at(path: &Path) -> Result<Option<Id>, DirectoryError> {
        Ok(Identity::read(path)?.map(|identity| identity.cluster_id))
    }

    /// Refuses a directory that holds anything but an interrupted clone.
    pub fn check_vacant(path: &Path) -> Result<(), DirectoryError> {
        let entry = match Identity::read(path)? {
            Some(identity) => (!identity.unfinished).then(|| IDENTITY_FILE.into()),
            None if !path.exists() => None,
            None => list_contents(path)?.first().map(|it| it.file_name().to_string_lossy().into()),
        };
        entry.map_or(Ok(()), |entry| Err(DirectoryError::Occupied { path: path.into(), entry }))
    }

    /// Locks and empties a directory that is vacant. No node starts in it until [`Self::finish_clone`].
    pub fn begin_clone(
        path: &Path,
        cluster_id: Id,
        segment_bytes: usize,
    ) -> Result<Self, DirectoryError> {
        let lock = take_lock(path)?;
        Self::check_vacant(path)?;
        remove_contents(path)?;
        let identity = Identity { unfinished: true, ..Identity::new(cluster_id) }.write(path)?;
        Ok(Self::new(path.into(), &identity, lock, segment_bytes))
    }

    /// Notes the addresses that the clone's node advertises.
    pub fn note_original(&self, advertised: &[String]) -> Result<(), LogError> {
        let path = self.path.join(ORIGINAL_FILE);
        match advertised {
            [] => Ok(()),
            _ => fs::write(&path, advertised.join("\n")).context("write", &path),
        }
    }

    /// Refuses an address of a clone's node. A drill's groups would commit there, past records that the
    /// real ones have not read.
    pub fn check_advertised(&self, advertised: Vec<String>) -> Result<(), DirectoryError> {
        let path = self.path.join(ORIGINAL_FILE);
        let taken = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            other => other.context("read", &path)?,
        };
        let address = advertised.into_iter().find(|it| taken.lines().any(|line| line == it));
        address.map_or(Ok(()), |address| Err(DirectoryError::Original { path, address }))
    }

    /// Makes all of a clone durable, and then lets a node start in it.
    pub fn finish_clone(&self) -> Result<(), LogError> {
        disk::sync_file_system(&self.path).context("sync", &self.path)?;
        Identity::new(self.cluster_id).write(&self.path).map(drop)
    }

    /// Empties the directory of a clone that has failed.
    pub fn abandon_clone(&self) -> Result<(), LogError> {
        remove_contents(&self.path)?;
        [IDENTITY_FILE, LOCK_FILE].iter().try_for_each(|name| files::remove(&self.path.join(name)))
    }
}

/// The steps of an export. Each waits for the disk.
impl DataDirectory {
    pub fn is_exported(&self) -> bool {
        self.exported
    }

    /// Where an export builds Kafka's directory. A node removes it, up to [`Self::mark_exported`].
    pub fn staging(&self) -> PathBuf {
        self.path.join(STAGING_DIRECTORY)
    }

    pub fn clear_staging(&self) -> Result<(), LogError> {
        files::remove_directory(&self.staging())
    }

    /// From here on, no node starts in this directory.
    pub fn mark_exported(&mut self) -> Result<(), LogError> {
        Identity { exported: true, ..Identity::new(self.cluster_id) }.write(&self.path)?;
        self.exported = true;
        Ok(())
    }

    /// Removes the node's names for the segments that are linked in `staged`, or Kafka could never
    /// free their space. The partition's directory goes too, unless it has other records.
    pub fn release_segments(&self, staged: &Path) -> Result<(), LogError> {
        let own = staged.file_name().map(|name| self.path.join(name));
        let Some(own) = own.filter(|own| own.exists()) else { return Ok(()) };
        let mut has_others = false;
        for (base, listed) in files::list_segments(&own)? {
            let [one, other] = [&own, staged].map(|directory| {
                let found = files::segment_file(directory, base, files::LOG).metadata();
                found.ok().map(|found| (found.dev(), found.ino()))
            });
            match one.is_some() && one == other {
                true => index::remove_segment(&own, base)?,
                false => has_others |= listed.size > 0,
            }
        }
        if has_others { Ok(()) } else { files::remove_directory(&own) }
    }

    /// Gives up the space that was set aside.
    pub fn remove_reserve(&self) -> Result<(), LogError> {
        files::remove(&self.path.join(RESERVE_FILE))
    }
}

impl Log {
    /// The base offsets and files of the segments that are not wholly hidden. The last is the active one.
    pub fn visible_segments(&self) -> Vec<(i64, PathBuf)> {
        let contents = self.contents();
        let sealed = contents.sealed_from(contents.summary.start_offset).iter();
        (sealed.map(|sealed| sealed.base_offset).chain([contents.summary.active.base_offset]))
            .map(|base| (base, files::segment_file(&self.directory, base, files::LOG)))
            .collect()
    }
}

/// Refuses to write among somebody else's files, such as a Kafka broker's.
fn check_unused(path: &Path) -> Result<(), DirectoryError> {
    for entry in fs::read_dir(path).context("list", path)? {
        let entry = entry.context("list", path)?.file_name().to_string_lossy().into_owned();
        if !([LOCK_FILE, USERS_DIRECTORY, LOST_AND_FOUND].contains(&&*entry)
            || entry.starts_with(IDENTITY_FILE))
        {
            return Err(DirectoryError::Foreign { path: path.into(), entry });
        }
    }
    Ok(())
}

fn take_lock(directory: &Path) -> Result<File, DirectoryError> {
    let path = directory.join(LOCK_FILE);
    let lock = OpenOptions::new().append(true).create(true).open(&path).context("open", &path)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return Err(DirectoryError::InUse(directory.into())),
        other => other.map_err(Into::into).context("lock", &path)?,
    }
    Ok(lock)
}

/// What `directory` holds besides its lock and its identity.
fn list_contents(directory: &Path) -> Result<Vec<fs::DirEntry>, LogError> {
    let entries = fs::read_dir(directory).and_then(Iterator::collect);
    let mut entries: Vec<_> = entries.context("list", directory)?;
    let own = [LOCK_FILE, LOST_AND_FOUND, IDENTITY_FILE, &format!("{IDENTITY_FILE}.tmp")];
    entries.retain(|entry| own.iter().all(|name| entry.file_name() != **name));
    Ok(entries)
}

fn remove_contents(directory: &Path) -> Result<(), LogError> {
    list_contents(directory)?.iter().try_for_each(|entry| match entry.path() {
        path if path.is_dir() => files::remove_directory(&path),
        path => files::remove(&path),
    })
}

fn parse_identity(path: &Path, json: &[u8]) -> Result<Identity, DirectoryError> {
    let damaged = |cause| DirectoryError::Damaged { path: path.into(), cause };
    let version = serde_json::from_slice::<Versioned>(json).map_err(damaged)?.format_version;
    if version > FORMAT_VERSION {
        return Err(DirectoryError::Newer { path: path.into(), version });
    }
    serde_json::from_slice(json).map_err(damaged)
}
