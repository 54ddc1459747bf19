//! Calls that wait for the disk. Make them on a [`Pool`](crate::Pool), never on a shard.
//!
//! Every sync goes through [`sync_file`] or [`sync_file_system`]. To the tests of power loss, one
//! that does not has never happened.

use std::fs::{self, File};
use std::io::{self, Read};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

/// The size of a file system, in bytes.
pub struct Usage {
    /// All of it.
    pub total: u64,
    /// What an unprivileged process can still allocate.
    pub free: u64,
}

/// Measures the file system of `path`.
pub fn usage(path: &Path) -> io::Result<Usage> {
    let status = rustix::fs::statvfs(path)?;
    let [total, free] =
        [status.f_blocks, status.f_bavail].map(|blocks| blocks.saturating_mul(status.f_frsize));
    Ok(Usage { total, free })
}

/// Whether `path` is known to be on a tmpfs.
pub fn is_in_memory(path: &Path) -> bool {
    const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
    rustix::fs::statfs(path).is_ok_and(|status| status.f_type == TMPFS_MAGIC)
}

/// Makes a file's contents, or a directory's entries, durable.
pub fn sync(path: &Path) -> io::Result<()> {
    sync_file(&File::open(path)?)
}

/// As [`sync`], for a file or directory that is open.
pub fn sync_file(file: &File) -> io::Result<()> {
    #[cfg(feature = "power-loss")]
    crate::power::note_sync(file);
    file.sync_data()
}

/// Makes everything on the file system of `path` durable.
pub fn sync_file_system(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    #[cfg(feature = "power-loss")]
    crate::power::note_file_system_sync(&file);
    Ok(rustix::fs::syncfs(file)?)
}

/// Replaces a file durably. A crash leaves the old contents or the new.
pub fn replace(path: &Path, contents: impl Read) -> io::Result<()> {
    replace_with_mode(path, contents, 0o666)
}

/// As [`replace`], for a file that only its owner can read, in a directory that is made likewise.
pub fn replace_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    if let Some(directory) = path.parent().filter(|directory| !directory.exists()) {
        let outer = std::path::absolute(directory)?.parent().unwrap_or(directory).to_owned();
        fs::create_dir_all(&outer)?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        sync(&outer)?;
    }
    replace_with_mode(path, contents, 0o600)
}

fn replace_with_mode(path: &Path, mut contents: impl Read, mode: u32) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(mode).open(&temporary)?;
    let written = io::copy(&mut contents, &mut file).and_then(|_| sync_file(&file));
    // On a full disk, the part that was written would keep it full.
    written.inspect_err(|_| _ = fs::remove_file(&temporary))?;
    fs::rename(&temporary, path)?;
    path.parent().map_or(Ok(()), sync)
}

/// Opens or creates a file that is to be changed in place, and returns its size too. One that has other
/// hard links is first replaced by a copy, so that those keep what they have.
pub fn open_to_change(path: &Path) -> io::Result<(File, u64)> {
    let open = || File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = open()?;
    let metadata = file.metadata()?;
    if metadata.nlink() <= 1 {
        return Ok((file, metadata.len()));
    }
    replace_with_mode(path, file, metadata.mode() & 0o777)?;
    Ok((open()?, metadata.len()))
}

/// Makes a file of `len` bytes whose blocks are allocated.
pub fn allocate(path: &Path, len: u64) -> io::Result<()> {
    let file = File::options().append(true).create(true).open(path)?;
    Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len)?)
}

/// Starts writing a range to the disk, and does not wait.
pub fn start_writeback(file: &File, range: Range<usize>) -> io::Result<()> {
    sync_range(file, range, libc::SYNC_FILE_RANGE_WRITE)
}

/// Waits until a range has been written. That does not make it durable.
///
/// The kernel reports a failed write once, so an error here will not show again in [`sync`].
pub fn finish_writeback(file: &File, range: Range<usize>) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    sync_range(file, range, flags)
}

/// Drops the clean, unmapped pages of a range from the page cache.
pub fn evict(file: &File, range: Range<usize>) -> io::Result<()> {
    let Some(len) = NonZeroU64::new(range.len() as u64) else { return Ok(()) };
    Ok(rustix::fs::fadvise(file, range.start as u64, Some(len), rustix::fs::Advice::DontNeed)?)
}

fn sync_range(file: &File, range: Range<usize>, flags: libc::c_uint) -> io::Result<()> {
    // To the kernel, a length of zero means the rest of the file.
    if range.is_empty() {
        return Ok(());
    }
    // SAFETY: the call takes no pointer, and `file` keeps the descriptor open.
    match unsafe {
        libc::sync_file_range(file.as_raw_fd(), range.start as _, range.len() as _, flags)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
