//! The fuzz target for a partition's files: segments, indexes, open transactions and checkpoints.
//!
//! The input replaces one file of a small log. That is dumped, and the log is recovered and used.

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use uuid::Uuid;

use super::{Detail, dump};
use crate::batch::fixtures::{Sample, marker, plain, transactional};
use crate::batch::{self, Outcome};
use crate::fuzz::Target;
use crate::id::Id;
use crate::log::{Cursor, Log, LogError, LogSettings, Pace, ReadRequest, Thoroughness};

/// The number of a file, and its contents. A batch in it may decompress to 256 MiB.
pub const LOG_FILES: Target = Target { name: "log_files", run, seeds, memory_max: 320 << 20 };

const CHECKPOINT: &str = "kmirror-checkpoint";
const END: i64 = 17;

/// The names and contents of the files. Only the JSON of the newer checkpoint is among them.
static FILES: LazyLock<Vec<(String, Vec<u8>)>> = LazyLock::new(|| {
    let root = scratch();
    let directory = root.path().join("orders-0");
    let log = open(&directory).unwrap();
    let large = Sample { value_size: 2100, ..plain(0, 2) };
    let round =
        [transactional(0, 1, 7), large, marker(0, 8, Outcome::Abort), transactional(0, 1, 8)];
    let samples = round.iter().cycle().take(13).copied().chain([marker(0, 7, Outcome::Abort)]);
    for (sample, now_ms) in samples.zip(1000..) {
        let bytes = Sample { timestamp: Some(now_ms), ..sample }.bytes();
        log.blocking_writer().append_own(bytes, now_ms).unwrap();
    }
    log.sync(Thoroughness::Complete).unwrap();
    assert_eq!(log.bounds().end, END);

    let entries = fs::read_dir(&directory).unwrap().map(Result::unwrap);
    let read = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
    };
    let (checkpoints, mut files): (Vec<_>, Vec<_>) =
        entries.map(read).partition(|(name, _)| name.starts_with(CHECKPOINT));
    let jsons = checkpoints.iter().map(|(_, line)| line[9..].trim_ascii());
    let sequence = |json: &&[u8]| {
        serde_json::from_slice::<serde_json::Value>(json).unwrap()["sequence"].as_u64()
    };
    files.retain(|(name, _)| name.starts_with('0'));
    files.push((format!("{CHECKPOINT}.0"), jsons.max_by_key(sequence).unwrap().into()));
    files.sort();
    files
});

/// In memory, where a sync costs nothing.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

fn open(directory: &Path) -> Result<Arc<Log>, LogError> {
    let settings = LogSettings::new(9000).into();
    Log::open(directory.into(), Id(Uuid::from_u128(7)), settings)
}

fn seeds() -> Vec<Vec<u8>> {
    FILES.iter().zip(0..).map(|((_, bytes), number)| [&[number][..], bytes].concat()).collect()
}

fn run(input: &[u8]) {
    let Some((&number, contents)) = input.split_first() else { return };
    let Some((replaced, _)) = FILES.get(usize::from(number)) else { return };
    let root = scratch();
    let directory = root.path().join("orders-0");
    fs::create_dir(&directory).unwrap();
    for (name, bytes) in FILES.iter() {
        let mut bytes = if name == replaced { contents } else { bytes }.to_vec();
        if name.starts_with(CHECKPOINT) {
            bytes.splice(..0, format!("{:08x} ", crc32c::crc32c(&bytes)).into_bytes());
        } else if name == replaced && name.ends_with(".log") {
            batch::fuzz::mend(&mut bytes);
        }
        fs::write(directory.join(name), bytes).unwrap();
    }
    let print = |item: super::Item<'_>| {
        let _ = item.to_string();
        Ok(serde_json::to_writer(std::io::sink(), &item)?)
    };
    dump(&directory.join(replaced), Detail::MirrorState, print).unwrap();
    if let Ok(log) = open(&directory) {
        exercise(&log, input.len() as i64 % END);
    }
}

/// Any of this may fail. None of it may panic or hang, and what is served is whole batches.
fn exercise(log: &Arc<Log>, cut_at: i64) {
    let bounds = log.bounds();
    assert!((bounds.start..=bounds.end).contains(&bounds.stable), "{bounds:?}");
    let mut cursor = Cursor::default();
    for (offset, committed) in (0..END).step_by(2).zip([true, false].into_iter().cycle()) {
        let request = ReadRequest { offset, max_bytes: 500, at_least_one: true, committed };
        if let Ok(read) = log.read(request, &mut cursor, Pace::Patient) {
            let sizes = batch::batches(&read.records).map(|batch| batch.unwrap().header.size);
            assert_eq!(sizes.sum::<usize>(), read.records.len());
        }
    }
    let _ = (log.find_timestamp(1003), log.find_greatest_timestamp(), log.position());
    let _ = (log.mirrored_end(), log.measure_cut(Some(cut_at), usize::MAX));
    let mut writer = log.blocking_writer();
    let _ = writer.append_own(plain(0, 1).bytes(), 2000);
    let _ = writer.cut(Some(cut_at));
    let _ = (writer.abort_transactions(2000), log.sync(Thoroughness::Complete));
}
