//! The names of a log's files, and writes that are made durable later.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use kmirror_io::disk;

use super::error::{Context, LogError};

pub(super) const LOG: &str = "log";
pub(super) const ABORTED: &str = "txnindex";
pub(super) const PARTITION_METADATA: &str = "partition.metadata";
pub(super) const LEADER_EPOCHS: &str = "leader-epoch-checkpoint";

pub(super) fn segment_file(directory: &Path, base_offset: i64, extension: &str) -> PathBuf {
    directory.join(format!("{base_offset:020}.{extension}"))
}

/// What a directory has of one segment.
#[derive(Clone, Copy, Default)]
pub(super) struct Listed {
    pub(super) size: usize,
    pub(super) has_aborted: bool,
}

/// The segments in `directory` by base offset. One that lacks its `.log` has the size 0.
pub(super) fn list_segments(directory: &Path) -> Result<BTreeMap<i64, Listed>, LogError> {
    let mut segments = BTreeMap::<_, Listed>::new();
    for entry in fs::read_dir(directory).context("list", directory)? {
        let entry = entry.context("list", directory)?;
        let name = entry.file_name();
        let Some((base, extension @ (LOG | ABORTED))) = name.to_str().and_then(parse_segment_file)
        else {
            continue;
        };
        let (size, listed) =
            (entry.metadata().context("list", directory)?.len(), segments.entry(base).or_default());
        if extension == LOG { listed.size = size as usize } else { listed.has_aborted = size > 0 }
    }
    Ok(segments)
}

/// The base offsets of the segments that have any file in `directory`, in order.
pub(super) fn list_bases(directory: &Path) -> Result<Vec<i64>, LogError> {
    let mut bases = BTreeSet::new();
    for entry in fs::read_dir(directory).context("list", directory)? {
        let name = entry.context("list", directory)?.file_name();
        bases.extend(name.to_str().and_then(parse_segment_file).map(|(base, _)| base));
    }
    Ok(Vec::from_iter(bases))
}

/// The base offset and extension of a segment's file.
fn parse_segment_file(name: &str) -> Option<(i64, &str)> {
    let (digits, extension) = name.split_once('.')?;
    Some((digits.parse().ok().filter(|_| digits.len() == 20)?, extension))
}

pub(super) fn remove(path: &Path) -> Result<(), LogError> {
    ignore_missing(fs::remove_file(path)).context("remove", path)
}

pub(super) fn remove_directory(path: &Path) -> Result<(), LogError> {
    ignore_missing(fs::remove_dir_all(path)).context("remove", path)
}

pub(super) fn ignore_missing(removed: std::io::Result<()>) -> std::io::Result<()> {
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Files and directories that have been changed and not yet synced.
#[derive(Default)]
pub(super) struct Unsynced(pub(super) BTreeSet<PathBuf>);

impl Unsynced {
    pub(super) fn add(&mut self, path: &Path) {
        self.0.insert(path.into());
    }

    /// Writes `bytes` at `position` and makes that the end of the file. Blocks that the file has
    /// are used again, so a small file can be rewritten on a full disk.
    pub(super) fn write(
        &mut self,
        path: &Path,
        position: u64,
        bytes: &[u8],
    ) -> Result<(), LogError> {
        let write = || {
            let (file, size) = disk::open_to_change(path)?;
            file.write_all_at(bytes, position)?;
            let end = position + bytes.len() as u64;
            if size > end {
                file.set_len(end)?;
            }
            Ok(size == 0)
        };
        if write().context("write", path)? {
            self.0.extend(path.parent().map(Path::to_owned));
        }
        self.add(path);
        Ok(())
    }
}
