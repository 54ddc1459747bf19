//! Assertions about a node that several subjects need.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::fs;
use std::path::Path;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use kafka_protocol::ResponseError;
use kmirror_harness::{
    Cut, Isolation, Node, RawBatch, Tool, Wire, files_with_extension, read_batches, run,
    run_briefly, wait_for, wait_until,
};

use crate::fixtures::BINARY;

/// The topics in `describe`, sorted.
pub fn mirrored_topics(node: &Node) -> Vec<String> {
    let topics = node.describe().into_iter().filter_map(|status| status.topic);
    BTreeSet::from_iter(topics).into_iter().collect()
}

/// What a `read_committed` consumer gets from partition 0.
pub fn committed_values(node: &Node, topic: &str) -> Vec<String> {
    let view = node.client().read(topic, 0, Isolation::Committed);
    view.values().into_iter().map(str::to_owned).collect()
}

/// Writes one record to partition 0 with no retry. Returns its offset, or the error code.
pub fn write_once(node: &Node, topic: &str, value: &str) -> Result<i64, i16> {
    let answer = Wire::connect(node.address()).produce(topic, 0, &RawBatch::of(&[value]).encode());
    if answer.error_code == 0 { Ok(answer.base_offset) } else { Err(answer.error_code) }
}

#[track_caller]
pub fn assert_read_only(node: &Node, topic: &str) {
    assert_eq!(write_once(node, topic, "refused"), Err(ResponseError::PolicyViolation.code()));
}

/// All that a command could change on a node whose sources are quiet.
fn snapshot(node: &Node) -> impl PartialEq + Debug + use<> {
    let rows = node.describe().into_iter().map(|row| {
        (row.mirror, row.topic, row.state, row.destination_offset, row.last_mirrored_offset)
    });
    let entries = fs::read_dir(node.data_dir()).unwrap().map(|entry| entry.unwrap().path());
    let logs = entries.filter(|path| path.is_dir()).map(|path| {
        let ends = read_batches(&path).into_iter().map(|batch| batch.last_offset);
        (path, Vec::from_iter(ends))
    });
    (node.list(), Vec::from_iter(rows), BTreeSet::from_iter(logs))
}

/// Asserts that `act` leaves the mirrors, the logs and the stored state as they are.
#[track_caller]
pub fn assert_unchanged_by<T>(node: &Node, act: impl FnOnce() -> T) -> T {
    let before = snapshot(node);
    let result = act();
    assert_eq!(before, snapshot(node));
    result
}

/// Asserts that a command line fails, names each of `causes` and changes nothing.
#[track_caller]
pub fn assert_refused(node: &Node, line: &str, causes: &[&str]) {
    let outcome = assert_unchanged_by(node, || node.ask(line));
    for cause in causes {
        outcome.assert_failure(1, cause);
    }
}

/// Runs a command line that has to cut `records` records off partition 0 of `topic`, from `offset`.
///
/// It must refuse and say so, then foretell the cut in a dry run, and only then cut and save.
#[track_caller]
pub fn cut_with_consent(node: &Node, line: &str, topic: &str, offset: i64, records: u64) -> Cut {
    let mut doomed = read_batches(&node.partition_dir(topic, 0));
    doomed.retain(|batch| batch.base_offset >= offset);
    let bytes = doomed.iter().map(|batch| batch.bytes as u64).sum();
    let amounts = [format!("{records} records"), format!("{bytes} bytes")];
    assert_refused(node, line, &[&amounts[0], &amounts[1], "--truncate"]);

    let foretold =
        assert_unchanged_by(node, || node.change(&format!("{line} --truncate --dry-run")));
    let done = node.change(&format!("{line} --truncate"));
    let [_, cut] = [foretold, done].map(|report| {
        let cut = report.of(topic, 0).cut.clone().unwrap_or_else(|| panic!("{report:#?}"));
        assert_eq!((cut.offset, cut.records, cut.bytes), (offset, records, bytes));
        cut
    });
    assert_eq!(read_batches(&cut.saved_in), doomed);
    cut
}

/// What `kmirror dump-log OPTION` prints for the segments in `directory`.
pub fn dump_log(directory: &Path, option: &str) -> String {
    let files = files_with_extension(directory, "log");
    run_briefly(Command::new(BINARY).args(["dump-log", option, "--files"]).args(files)).success()
}

/// The history in `__mirror_state`, as `dump-log` decodes it.
pub fn stored_state(node: &Node) -> String {
    dump_log(&node.partition_dir("__mirror_state", 0), "--mirror-state-decoder")
}

/// Every file below `directory`, by its path from there.
pub fn tree(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), PathBuf::from(entry.file_name()));
        match path.is_dir() {
            true => {
                files.extend(tree(&path).into_iter().map(|(rest, bytes)| (name.join(rest), bytes)))
            }
            false => _ = files.insert(name, fs::read(path).unwrap()),
        }
    }
    files
}

/// Whether some segment under `directory` holds `value`.
pub fn is_on_disk(directory: &Path, value: &str) -> bool {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).any(|path| {
        if path.is_dir() {
            return is_on_disk(&path, value);
        }
        path.extension().is_some_and(|extension| extension == "log")
            && String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(value)
    })
}

/// What `kafka-dump-log` prints for `files`. It reports a bad index on standard error only.
pub fn stock_dump_log(files: &[PathBuf], options: &[&str]) -> String {
    let files: Vec<_> = files.iter().map(|path| path.to_str().unwrap()).collect();
    let outcome = run(Tool::DumpLog.command().args(options).args(["--files", &files.join(",")]));
    // The tool remarks on each gap that a cleaner leaves, and on each segment that does not start
    // at 0, in the broker's own logs too.
    let is_noise = |line: &&str| match line.trim().split_once(" is followed by ") {
        Some((before, after)) => before.parse::<i64>().unwrap() < after.parse().unwrap(),
        None => line.starts_with("Non-consecutive"),
    };
    assert_eq!(outcome.stderr.lines().find(|line| !is_noise(line)), None);
    outcome.success()
}

/// Asserts that `kafka-dump-log` finds no fault in the segments and indexes of stopped partitions.
pub fn assert_stock_accepts_files(directories: &[PathBuf]) {
    let files = |extension| -> Vec<_> {
        directories.iter().flat_map(|path| files_with_extension(path, extension)).collect()
    };
    let logs = stock_dump_log(&files("log"), &["--deep-iteration"]);
    let batch_count: usize = directories.iter().map(|path| read_batches(path).len()).sum();
    assert_eq!(logs.matches("isvalid: true").count(), batch_count, "{logs}");
    assert!(!logs.contains("invalid bytes"), "{logs}");

    let indexes = [files("index"), files("timeindex")].concat();
    let has_bytes = |path: &&PathBuf| path.metadata().unwrap().len() > 0;
    // A segment that was just begun has no indexes yet.
    let segments = files("log").iter().filter(has_bytes).count();
    assert_eq!(indexes.len(), 2 * segments, "{indexes:#?}");
    let checked = stock_dump_log(&indexes, &["--index-sanity-check"]);
    // A segment of under 4 KiB has no entry in its offset index, and nothing to check.
    let filled = indexes.iter().filter(has_bytes).count();
    assert!(filled > segments);
    assert_eq!(checked.matches("passed sanity check").count(), filled, "{checked}");
    let entries = stock_dump_log(&indexes, &[]);
    assert!(entries.contains("\noffset: ") && entries.contains("\ntimestamp: "), "{entries}");
}

/// The sizes of the segments of partition 0 but for the last, which may be longer than its contents.
pub fn sealed_segments(node: &Node, topic: &str) -> Vec<u64> {
    let mut files = files_with_extension(&node.partition_dir(topic, 0), "log");
    files.pop();
    // A file may be deleted while we look.
    files.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).collect()
}

/// Waits until topics, configs and offsets have each been synced in a round that began after now.
#[track_caller]
pub fn wait_for_syncs(node: &Node, topic: &str) {
    // The first to end may have begun earlier.
    for _ in 0..2 {
        let mark = Instant::now();
        let probe =
            || (mark.elapsed().as_millis() as u64, node.wait_for_state(topic, 0, "MIRRORING"));
        wait_for("a round of each sync", probe, |(elapsed_ms, row)| {
            row.sync_ages_ms().iter().all(|age| age.is_some_and(|age| age < *elapsed_ms))
        });
    }
}

/// Waits until a sync of the ACLs has ended after now.
pub fn wait_for_acl_sync(node: &Node) {
    let start = Instant::now();
    wait_until("an ACL sync", || {
        let elapsed = start.elapsed().as_millis() as u64;
        node.describe()[0].acl_sync_age_ms.is_some_and(|age| age < elapsed)
    });
}
