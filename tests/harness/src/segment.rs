//! A reader of Kafka's `.log` files that shares no code with kmirror, and so none of its mistakes.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Buf;

/// The base offset and the length, which the length does not count.
const PREFIX_BYTES: usize = 12;
const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;

/// A v2 record batch whose CRC was found to be right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    /// The first offset that it covers.
    pub base_offset: i64,
    /// The last offset that it covers, whether or not that record is still there.
    pub last_offset: i64,
    /// Its size on disk.
    pub bytes: usize,
    /// The epoch of the leader that appended it.
    pub leader_epoch: i32,
    /// Codec, timestamp type and flags.
    pub attributes: i16,
    /// The base and the greatest timestamp.
    pub timestamps: (i64, i64),
    /// The producer's ID, or -1.
    pub producer_id: i64,
    /// The producer's epoch.
    pub producer_epoch: i16,
    /// The sequence number of the first record.
    pub base_sequence: i32,
    /// How many records it holds.
    pub record_count: i32,
    /// A checksum of the records as stored, without the header.
    pub records_checksum: u32,
}

impl Batch {
    /// 0 for none, then gzip, snappy, lz4 and zstd.
    pub fn codec(&self) -> i16 {
        self.attributes & 0x07
    }

    /// Whether it is part of a transaction or ends one.
    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    /// Whether it is a transaction marker.
    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    fn parse(mut rest: &[u8]) -> Self {
        let bytes = rest.len();
        let base_offset = rest.get_i64();
        rest.advance(size_of::<i32>());
        let leader_epoch = rest.get_i32();
        assert_eq!(rest.get_i8(), 2, "the format of the batch at offset {base_offset}");
        let crc = rest.get_u32();
        assert_eq!(crc, crc32c::crc32c(rest), "the CRC of the batch at offset {base_offset}");
        // Fields are evaluated in the order written, which is their order on disk.
        Self {
            base_offset,
            bytes,
            leader_epoch,
            attributes: rest.get_i16(),
            last_offset: base_offset + i64::from(rest.get_i32()),
            timestamps: (rest.get_i64(), rest.get_i64()),
            producer_id: rest.get_i64(),
            producer_epoch: rest.get_i16(),
            base_sequence: rest.get_i32(),
            record_count: rest.get_i32(),
            records_checksum: crc32c::crc32c(rest),
        }
    }
}

/// The files in `directory` that end in `.extension`, sorted by name.
pub fn files_with_extension(directory: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory)
        .unwrap_or_else(|error| panic!("list {}: {error}", directory.display()));
    let mut paths: Vec<_> = entries.map(|entry| entry.expect("list a file").path()).collect();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    paths
}

/// Lets `change` at the stored bytes of the batch that has `offset`, in place. Returns the batch's base
/// offset and its file.
pub fn change_batch(
    directory: &Path,
    offset: i64,
    change: impl FnOnce(&mut [u8]),
) -> (i64, PathBuf) {
    const LAST_OFFSET_DELTA_AT: usize = 23;
    for path in files_with_extension(directory, "log") {
        let (mut contents, mut position) = (fs::read(&path).expect("read a segment"), 0);
        while position < contents.len() {
            let mut fields = &contents[position..];
            let (base_offset, size) = (fields.get_i64(), PREFIX_BYTES + fields.get_u32() as usize);
            let delta = (&contents[position + LAST_OFFSET_DELTA_AT..]).get_i32();
            if offset <= base_offset + i64::from(delta) {
                let batch = &mut contents[position..position + size];
                change(batch);
                let file = fs::File::options().write(true).open(&path).expect("open a segment");
                file.write_all_at(batch, position as u64).expect("write a batch");
                return (base_offset, path);
            }
            position += size;
        }
    }
    panic!("{} has no batch from offset {offset} on", directory.display())
}

/// Every batch in a partition's directory, which must not be changing.
pub fn read_batches(directory: &Path) -> Vec<Batch> {
    let mut batches = Vec::new();
    for path in files_with_extension(directory, "log") {
        let contents = fs::read(&path).expect("read a segment");
        let mut rest = &contents[..];
        while rest.len() >= PREFIX_BYTES {
            let length = (&rest[size_of::<i64>()..]).get_u32() as usize;
            let split = rest.split_at_checked(PREFIX_BYTES + length);
            let (batch, after) = split.unwrap_or_else(|| panic!("{} is torn", path.display()));
            batches.push(Batch::parse(batch));
            rest = after;
        }
    }
    batches
}
