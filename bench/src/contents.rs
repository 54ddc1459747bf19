//! What a data directory really holds of a topic, found without asking the program that wrote it.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kmirror_harness::{files_with_extension, read_batches};

/// A digest of some partitions. An exact copy has the same as its source.
#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    pub bytes: u64,
    pub records: u64,
    pub batches: u64,
    /// Of each batch's offset and records. Producer IDs stay out, because a mirror rewrites them.
    fingerprint: u64,
}

impl Contents {
    /// Reads every segment in full, which also leaves it in the page cache.
    pub fn read(partition_dirs: &[PathBuf]) -> Self {
        let (mut contents, mut hasher) = (Self::default(), DefaultHasher::new());
        for batch in partition_dirs.iter().flat_map(|dir| read_batches(dir)) {
            contents.bytes += batch.bytes as u64;
            contents.records += batch.record_count as u64;
            contents.batches += 1;
            (batch.base_offset, batch.records_checksum).hash(&mut hasher);
        }
        Self { fingerprint: hasher.finish(), ..contents }
    }
}

/// Writes out whatever is pending on the file system that holds `dir`.
pub fn sync(dir: &Path) -> Result<()> {
    rustix::fs::syncfs(File::open(dir)?).context("flushing writes")
}

/// Leaves no earlier write for a run to wait behind, and these partitions in memory.
pub fn level_the_field(partition_dirs: &[PathBuf]) -> Result<()> {
    for same in partition_dirs.chunk_by(PathBuf::eq) {
        for path in files_with_extension(&same[0], "log") {
            io::copy(&mut BufReader::with_capacity(1 << 20, File::open(path)?), &mut io::sink())?;
        }
    }
    sync(&partition_dirs[0])
}
