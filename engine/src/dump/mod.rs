//! Reads the files of a partition as `kafka-dump-log` does, and says where they are damaged.
//!
//! It holds one batch at a time. It maps and locks nothing, so a running node's files can be read.

#[cfg(any(test, feature = "internals"))]
pub(crate) mod fuzz;
mod index;
mod item;
mod segment;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

pub use item::{BatchLine, Damage, Item, RecordLine};

/// How much is told of a `.log` file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Each batch's header, and whether its CRC is right.
    Batches,
    /// Also each record, with its key and value.
    Records,
    /// Also each record, as the JSON of `__mirror_state`.
    MirrorState,
}

/// Hands `visit` what a `.log`, `.index`, `.timeindex` or `.txnindex` file holds, in order.
///
/// Whatever is wrong with the file, even that it is missing, is an [`Item::Damage`]. Only an error
/// from `visit` is returned, and it ends the dump.
pub fn dump(
    path: &Path,
    detail: Detail,
    mut visit: impl FnMut(Item<'_>) -> io::Result<()>,
) -> io::Result<()> {
    visit(Item::File { path: &path.to_string_lossy() })?;
    let mut sink = Sink(&mut visit);
    let ended = match path.extension().and_then(OsStr::to_str) {
        Some("log") => segment::dump(path, detail, &mut sink),
        Some("index") => index::dump_offsets(path, &mut sink),
        Some("timeindex") => index::dump_times(path, &mut sink),
        Some("txnindex") => index::dump_aborted(path, &mut sink),
        _ => Err(Damage::whole("it is not a .log, .index, .timeindex or .txnindex file").into()),
    };
    match ended {
        Ok(()) => Ok(()),
        Err(Stop::Damage(damage)) => visit(Item::Damage(damage)),
        Err(Stop::Visitor(error)) => Err(error),
    }
}

/// Why a dump ends before its file does.
enum Stop {
    Damage(Damage),
    Visitor(io::Error),
}

impl From<Damage> for Stop {
    fn from(damage: Damage) -> Self {
        Self::Damage(damage)
    }
}

struct Sink<'a>(&'a mut dyn FnMut(Item<'_>) -> io::Result<()>);

impl Sink<'_> {
    fn put(&mut self, item: Item<'_>) -> Result<(), Stop> {
        (self.0)(item).map_err(Stop::Visitor)
    }
}

/// Opens a file, and tells its size now. What a node appends later is not read.
fn open(path: &Path) -> Result<(BufReader<File>, u64), Damage> {
    let open = || {
        // Opening a pipe would wait for a writer.
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok((BufReader::new(File::open(path)?), metadata.len()))
    };
    open().map_err(|error| Damage::unreadable(None, &error))
}

/// The offset that a segment's files are named after.
fn base_offset(path: &Path) -> Option<i64> {
    path.file_name()?.to_str()?.split('.').next()?.parse().ok().filter(|&offset| offset >= 0)
}
