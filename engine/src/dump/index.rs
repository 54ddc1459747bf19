//! Dumps the three index files. The offset and time indexes are checked against the `.log` file
//! beside them, if there is one.

use std::io::Read;
use std::path::Path;

use bytes::Buf;

use super::segment::Segment;
use super::{Damage, Item, Sink, Stop};
use crate::log::{Aborted, Entry, OffsetEntry, TimeEntry};

/// Decodes each entry of `SIZE` bytes, and asks `check` about it until one is wrong: the checks of
/// later entries would rest on that one. Returns how many entries the file has room for.
fn walk<const SIZE: usize, E: Copy>(
    path: &Path,
    sink: &mut Sink,
    decode: impl Fn(&[u8]) -> (E, Item<'static>),
    mut check: impl FnMut(E) -> Result<(), String>,
) -> Result<u64, Stop> {
    let (mut reader, size) = super::open(path)?;
    let whole = size - size % SIZE as u64;
    let (mut padded, mut sound) = (false, true);
    for position in (0..whole).step_by(SIZE) {
        let mut bytes = [0; SIZE];
        reader
            .read_exact(&mut bytes)
            .map_err(|error| Damage::unreadable(Some(position), &error))?;
        // A broker fills the indexes of its active segment with zeros. Its tool prints the first
        // entry even so.
        let is_padding = bytes == [0; SIZE];
        padded |= is_padding;
        if is_padding && position > 0 {
            continue;
        }
        let (entry, item) = decode(&bytes);
        sink.put(item)?;
        if is_padding || !sound {
            continue;
        }
        let checked = if padded { Err("an entry follows zeros".into()) } else { check(entry) };
        if let Err(problem) = checked {
            sound = false;
            sink.put(Item::Damage(Damage::at(position, problem)))?;
        }
    }
    if whole < size {
        return Err(Damage::at(whole, "the file ends inside an entry").into());
    }
    Ok(whole / SIZE as u64)
}

/// The base offset that an index counts from, and its segment.
fn context(path: &Path) -> Result<(i64, Option<Segment>), Damage> {
    let unnamed = || Damage::whole("its name is not the offset that its entries count from");
    Ok((
        super::base_offset(path).ok_or_else(unnamed)?,
        Segment::open(&path.with_extension("log")).ok(),
    ))
}

fn in_log(damage: Damage) -> String {
    format!("the entry cannot be found in the .log file ({damage})")
}

/// Checks that both numbers of `entry` are above those of the one before.
fn ascends(previous: &mut Option<(i64, i64)>, entry: (i64, i64)) -> Result<(), String> {
    match previous.replace(entry) {
        Some(before) if before.0 >= entry.0 || before.1 >= entry.1 => {
            Err("the entry is not above the one before it".into())
        }
        _ => Ok(()),
    }
}

pub(super) fn dump_offsets(path: &Path, sink: &mut Sink) -> Result<(), Stop> {
    let (base, mut segment) = context(path)?;
    let decode = |bytes: &[u8]| {
        let entry = OffsetEntry::decode(base, bytes);
        let (offset, position) = (entry.offset, entry.position as u32);
        ((offset, position), Item::OffsetEntry { offset, position })
    };
    let mut previous = None;
    let check = |(offset, position): (i64, u32)| {
        ascends(&mut previous, (offset, position.into()))?;
        let Some(segment) = &mut segment else { return Ok(()) };
        // A broker can make one entry for several batches that it appends together.
        match segment.seek_offset(&mut position.into(), offset).map_err(in_log)? {
            Some(header) if header.last_offset == offset => Ok(()),
            _ => Err(format!("no batch from position {position} on ends with offset {offset}")),
        }
    };
    if walk::<{ OffsetEntry::SIZE }, _>(path, sink, decode, check)? == 0 {
        sink.put(Item::EmptyIndex { path: &path.to_string_lossy() })?;
    }
    Ok(())
}

pub(super) fn dump_times(path: &Path, sink: &mut Sink) -> Result<(), Stop> {
    let (base, mut segment) = context(path)?;
    let decode = |bytes: &[u8]| {
        let TimeEntry { timestamp, offset } = TimeEntry::decode(base, bytes);
        ((timestamp, offset), Item::TimeEntry { timestamp, offset })
    };
    // The entries ascend, so one walk through the segment serves them all.
    let (mut previous, mut position) = (None, 0);
    let check = |(timestamp, offset)| {
        ascends(&mut previous, (timestamp, offset))?;
        let Some(segment) = &mut segment else { return Ok(()) };
        match segment.seek_offset(&mut position, offset).map_err(in_log)? {
            Some(header) if header.max_timestamp == timestamp => Ok(()),
            _ => Err(format!("no batch at offset {offset} has the timestamp {timestamp}")),
        }
    };
    walk::<{ TimeEntry::SIZE }, _>(path, sink, decode, check).map(drop)
}

pub(super) fn dump_aborted(path: &Path, sink: &mut Sink) -> Result<(), Stop> {
    let decode = |mut bytes: &[u8]| {
        let Aborted { producer_id, first_offset, last_offset, last_stable_offset } =
            Aborted::decode(0, bytes);
        let version = bytes.get_i16();
        let item = Item::AbortedTransaction {
            version,
            producer_id,
            first_offset,
            last_offset,
            last_stable_offset,
        };
        ((version, first_offset, last_offset), item)
    };
    let mut previous_marker = -1;
    let check = |(version, first_offset, marker)| {
        if version != 0 {
            Err(format!("the entry has the unknown version {version}"))
        } else if !(0..=marker).contains(&first_offset) || marker <= previous_marker {
            Err("the entry's offsets are out of order".into())
        } else {
            previous_marker = marker;
            Ok(())
        }
    };
    walk::<{ Aborted::SIZE }, _>(path, sink, decode, check).map(drop)
}
