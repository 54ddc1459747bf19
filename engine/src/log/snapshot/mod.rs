//! A running node's files at one moment, for a clone. All of this waits for the disk.
//!
//! The node links them into a directory inside its own, which takes neither time nor space, and lists
//! them. Another process then takes that over, and makes the clone from it. Whoever works on a snapshot
//! has its directory locked.
//!
//! A link keeps what is listed of it. The writer of an active segment only appends, and every other
//! change to a file that has a second name is made on a copy ([`kmirror_io::disk::open_to_change`]).

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::contents::{Contents, SealedSegment};
use super::directory::GUARDED_FILE;
use super::error::{Context, LogError};
use super::files::{self, Unsynced};
use super::index::{self, Aborted, Entry, OffsetEntry, TimeEntry};
use super::{DataDirectory, Log, USERS_DIRECTORY};
use crate::clock;
use crate::id::Id;
use crate::protocol::admin::to_json;

pub(super) const DIRECTORY: &str = "kmirror.snapshots";
const MANIFEST_FILE: &str = "manifest.json";
/// How long a snapshot waits to be taken over. Its links keep deleted segments on the disk.
const WAIT_MS: i64 = 60_000;
/// What a small file takes of a disk.
const BLOCK_BYTES: u64 = 4096;

/// The sizes of some files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    /// Of those that never change, and so can be shared.
    pub sealed_bytes: u64,
    pub other_bytes: u64,
}

/// Its paths are relative, and the same as in a data directory.
#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    directories: Vec<PathBuf>,
    files: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    path: PathBuf,
    /// The file may have grown past this.
    size: u64,
    is_sealed: bool,
}

/// Dropping it removes its files, unless it has been offered.
pub struct Snapshot {
    id: Id,
    path: PathBuf,
    manifest: Manifest,
    is_offered: bool,
    lock: File,
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if !self.is_offered {
            // What is left is swept.
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

impl Contents {
    fn sealed_for_snapshot(&self, with_hidden: bool) -> &[SealedSegment] {
        if with_hidden { &self.sealed } else { self.sealed_from(self.summary.start_offset) }
    }
}

impl Log {
    /// The size of the segments that a snapshot would have.
    pub fn extent(&self, with_hidden: bool) -> Extent {
        let contents = self.contents();
        let sealed = contents.sealed_for_snapshot(with_hidden).iter();
        Extent {
            sealed_bytes: sealed.map(|sealed| sealed.size as u64).sum(),
            other_bytes: contents.summary.active.size as u64,
        }
    }

    /// The offsets below the log start whose segments are still on the disk.
    pub fn hidden_offsets(&self) -> Range<i64> {
        let contents = self.contents();
        let start = contents.summary.start_offset;
        let first = contents.segments().find(|&(_, size)| size > 0);
        first.map_or(start, |(base, _)| base.min(start))..start
    }
}

/// The node's side.
impl Snapshot {
    /// Removes the snapshots that nobody is going to use, and says how many are left.
    pub fn sweep(node: &DataDirectory, now_ms: i64) -> Result<usize, LogError> {
        let mut left = 0;
        for path in list(&node.path().join(DIRECTORY))? {
            let Ok(lock) = File::open(&path) else { continue };
            let is_due = || {
                let changed = lock.metadata().and_then(|metadata| metadata.modified());
                changed.is_ok_and(|at| now_ms.abs_diff(clock::to_ms(at)) > WAIT_MS as u64)
            };
            match lock.try_lock().is_ok() && is_due() {
                true => files::remove_directory(&path)?,
                false => left += 1,
            }
        }
        Ok(left)
    }

    /// Starts one that has the node's users, and no log yet.
    pub fn begin(node: &DataDirectory) -> Result<Self, LogError> {
        let id = Id::random();
        let path = node.path().join(DIRECTORY).join(id.to_string());
        DirBuilder::new().recursive(true).mode(0o700).create(&path).context("create", &path)?;
        let mut snapshot = Self::lock(id, path)?;
        snapshot.link(&node.path().join(GUARDED_FILE), GUARDED_FILE.into(), None)?;
        let users = node.path().join(USERS_DIRECTORY);
        if users.exists() {
            let name = snapshot.add_directory(&users)?;
            // One with an extension is still being written.
            for user in list(&users)?.iter().filter(|user| user.extension().is_none()) {
                snapshot.link(user, name.join(last_part(user)), None)?;
            }
        }
        Ok(snapshot)
    }

    fn lock(id: Id, path: PathBuf) -> Result<Self, LogError> {
        let lock = File::open(&path).context("open", &path)?;
        lock.lock().context("lock", &path)?;
        Ok(Self { id, path, manifest: Manifest::default(), is_offered: false, lock })
    }

    fn add_directory(&mut self, original: &Path) -> Result<PathBuf, LogError> {
        let name = last_part(original).to_owned();
        create_like(original, &self.path.join(&name))?;
        self.manifest.directories.push(name.clone());
        Ok(name)
    }

    /// Links a file if it is there, and lists it as one to copy: its first `size` bytes, or all.
    fn link(
        &mut self,
        original: &Path,
        path: PathBuf,
        size: Option<u64>,
    ) -> Result<Option<&mut Listed>, LogError> {
        match fs::hard_link(original, self.path.join(&path)) {
            Err(error) if error.kind() == ErrorKind::NotFound && !original.exists() => Ok(None),
            linked => {
                linked.context("link", original).and_then(|()| self.note(path, size)).map(Some)
            }
        }
    }

    fn note(&mut self, path: PathBuf, size: Option<u64>) -> Result<&mut Listed, LogError> {
        let file = self.path.join(&path);
        let whole = file.metadata().context("open", &file)?.len();
        let size = size.map_or(whole, |size| size.min(whole));
        Ok(self.manifest.files.push_mut(Listed { path, size, is_sealed: false }))
    }

    /// Adds `log` as it is now. Its writer goes on meanwhile, unless it has to roll a segment.
    pub fn add_log(&mut self, log: &Log, with_hidden: bool) -> Result<(), LogError> {
        let name = self.add_directory(&log.directory)?;
        let paths = |base, extension| {
            [&log.directory, &name].map(|parent| files::segment_file(parent, base, extension))
        };
        let (_files, no_sync, contents) = (log.read_files(), log.durable(), log.contents());
        contents.check_writes()?;
        let mut checkpoint = Checkpoint::of(&contents, log.topic_id, 1);
        let sealed = contents.sealed_for_snapshot(with_hidden).to_vec();
        drop(contents);

        let active = &checkpoint.summary.active;
        for (extension, size) in [
            (files::LOG, Some(active.size as u64)),
            (OffsetEntry::EXTENSION, Some(active.offsets.stored_count * OffsetEntry::SIZE as u64)),
            (TimeEntry::EXTENSION, Some(active.times.stored_count * TimeEntry::SIZE as u64)),
            (Aborted::EXTENSION, Some(active.aborted.stored_count * Aborted::SIZE as u64)),
            (super::transactions::EXTENSION, None),
        ] {
            let [original, path] = paths(active.base_offset, extension);
            (size != Some(0)).then(|| self.link(&original, path, size)).transpose()?;
        }
        let metadata = files::PARTITION_METADATA;
        self.link(&log.directory.join(metadata), name.join(metadata), None)?;
        drop(no_sync);

        for SealedSegment { base_offset, .. } in sealed {
            for [original, path] in index::EXTENSIONS.map(|it| paths(base_offset, it)) {
                if let Some(listed) = self.link(&original, path, None)? {
                    listed.is_sealed = true;
                }
            }
        }
        log.claim_space(3 * BLOCK_BYTES as usize)?;
        self.add_checkpoint(&name, &mut checkpoint)
    }

    /// Writes what the log has only in memory. Of the indexes, only that of aborts is more than a hint.
    fn add_checkpoint(&mut self, name: &Path, checkpoint: &mut Checkpoint) -> Result<(), LogError> {
        let (directory, mut written) = (self.path.join(name), Unsynced::default());
        let summary = &mut checkpoint.summary;
        // Nothing that a cut has removed is listed.
        summary.cutting = false;
        summary.hidden_since.clear();
        let (base, aborted) = (summary.active.base_offset, &mut summary.active.aborted);
        if !aborted.recent.is_empty() {
            let path = files::segment_file(name, base, Aborted::EXTENSION);
            self.manifest.files.retain(|listed| listed.path != path);
            aborted.store(&directory, base, &mut written)?;
        }
        checkpoint.write(&directory, &mut written)?;
        let mut written = written.0.iter().filter(|path| **path != directory);
        written.try_for_each(|path| self.note(name.join(last_part(path)), None).map(drop))
    }

    /// Leaves it for another process to take over. Nothing is synced, since a start removes it.
    pub fn offer(mut self) -> Result<Id, LogError> {
        let path = self.path.join(MANIFEST_FILE);
        fs::write(&path, to_json(&self.manifest)).context("write", &path)?;
        self.is_offered = true;
        Ok(self.id)
    }
}

/// The side of the process that makes the clone.
impl Snapshot {
    /// Takes what the node in `directory` has offered. If this process dies, the node removes it.
    pub fn take_over(directory: &Path, id: Id) -> Result<Self, LogError> {
        let mut snapshot = Self::lock(id, directory.join(DIRECTORY).join(id.to_string()))?;
        let path = snapshot.path.join(MANIFEST_FILE);
        let manifest = || {
            snapshot.lock.set_modified(SystemTime::UNIX_EPOCH)?;
            let manifest: Manifest = serde_json::from_slice(&fs::read(&path)?)?;
            let paths = manifest.files.iter().map(|listed| &listed.path);
            let mut parts = paths.chain(&manifest.directories).flat_map(|path| path.components());
            match parts.all(|part| matches!(part, Component::Normal(_))) {
                true => Ok(manifest),
                false => Err(io::Error::other("it names a file outside its directory")),
            }
        };
        snapshot.manifest = manifest().context("read", &path)?;
        Ok(snapshot)
    }

    /// How much of a disk its files take.
    pub fn extent(&self) -> Extent {
        let sum = |is_sealed| {
            let listed = self.manifest.files.iter().filter(|it| it.is_sealed == is_sealed);
            listed.map(|listed| listed.size.next_multiple_of(BLOCK_BYTES)).sum()
        };
        Extent { sealed_bytes: sum(true), other_bytes: sum(false) }
    }

    /// Whether its files can be linked into `directory`. A bind mount of the same file system forbids it.
    pub fn can_link_into(&self, directory: &Path) -> bool {
        let probe = directory.join(MANIFEST_FILE);
        let linked = fs::hard_link(self.path.join(MANIFEST_FILE), &probe);
        linked.and_then(|()| fs::remove_file(probe)).is_ok()
    }

    /// Puts its files in `directory`, with their modes, and with `links` shares the sealed ones.
    pub fn place_in(self, directory: &Path, links: bool) -> Result<(), LogError> {
        for name in &self.manifest.directories {
            create_like(&self.path.join(name), &directory.join(name))?;
        }
        self.manifest.files.iter().try_for_each(|listed| {
            let [from, to] = [&*self.path, directory].map(|parent| parent.join(&listed.path));
            let metadata = from.symlink_metadata().context("open", &from)?;
            if !metadata.is_file() {
                Err(io::Error::other("it is not a regular file")).context("copy", &from)
            } else if links && listed.is_sealed {
                fs::hard_link(&from, &to).context("create", &to)
            } else {
                copy(&from, &metadata, &to, listed.size).context("create", &to)
            }
        })
    }
}

fn copy(from: &Path, metadata: &fs::Metadata, to: &Path, size: u64) -> io::Result<()> {
    let mut copy = File::options().write(true).create_new(true).mode(0o600).open(to)?;
    if io::copy(&mut File::open(from)?.take(size), &mut copy)? < size {
        return Err(io::Error::other(format!("{} has become shorter", from.display())));
    }
    copy.set_permissions(plain_mode(metadata))?;
    // Retention goes by it if the records have no timestamps.
    copy.set_modified(metadata.modified()?)
}

/// Without the setuid and setgid bits, which a hardened service may not set, and root must not copy.
fn plain_mode(metadata: &fs::Metadata) -> fs::Permissions {
    fs::Permissions::from_mode(metadata.permissions().mode() & 0o777)
}

/// Makes a directory with the mode of another.
fn create_like(original: &Path, path: &Path) -> Result<(), LogError> {
    let permissions = plain_mode(&original.metadata().context("open", original)?);
    fs::create_dir(path)
        .and_then(|()| fs::set_permissions(path, permissions))
        .context("create", path)
}

/// What is in a directory that need not exist.
fn list(directory: &Path) -> Result<Vec<PathBuf>, LogError> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => (entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()))
            .context("list", directory),
    }
}

fn last_part(path: &Path) -> &Path {
    path.file_name().expect("it is inside a data directory").as_ref()
}

#[cfg(test)]
mod tests;
