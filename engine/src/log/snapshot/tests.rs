//! Clones a log, changes either side, and looks at the other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use proptest::collection::vec;
use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::batch::Outcome;
use crate::batch::fixtures::{Sample, concatenate, marker, plain, transactional};
use crate::config::Cleaning;
use crate::id::TopicPartition;
use crate::log::tests::{inspect, receive};
use crate::log::{Cursor, Pace, ReadRequest, Route, Thoroughness};

const SEGMENT_BYTES: usize = 12_000;
const POLICY: Cleaning =
    Cleaning { delete_retention_ms: 0, lag_ms_min: 0, lag_ms_max: i64::MAX, dirty_ratio: 0.0 };

struct Site {
    directory: DataDirectory,
    log: Arc<Log>,
    _scratch: TempDir,
}

fn open_log(directory: &DataDirectory) -> Arc<Log> {
    let partition = TopicPartition { topic: "orders".into(), partition: 0 };
    directory.open_log(&partition, Id(uuid::Uuid::from_u128(7))).unwrap()
}

impl Site {
    fn with(prepare: impl FnOnce(&Path)) -> Self {
        let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
        let directory = DataDirectory::begin_clone(scratch.path(), Id::random(), SEGMENT_BYTES);
        prepare(scratch.path());
        let directory = directory.unwrap();
        Self { log: open_log(&directory), directory, _scratch: scratch }
    }

    fn append(&self, samples: &[Sample]) {
        receive(&self.log, &mut concatenate(samples), Route::Cached).unwrap();
    }

    /// Transactions that are aborted, in batches that are large enough to be indexed.
    fn grow(&self, count: usize) {
        for _ in 0..count {
            let end = self.log.bounds().end;
            let data = Sample { value_size: 2500, ..transactional(end, 2, 1) };
            self.append(&[data, marker(end + 2, 1, Outcome::Abort)]);
        }
    }

    fn offer(&self) -> Id {
        let mut snapshot = Snapshot::begin(&self.directory).unwrap();
        snapshot.add_log(&self.log, true).unwrap();
        snapshot.offer().unwrap()
    }

    fn take_over(&self, id: Id) -> Self {
        let snapshot = Snapshot::take_over(self.directory.path(), id).unwrap();
        Self::with(|path| snapshot.place_in(path, true).unwrap())
    }

    /// The bytes that a reader gets, and the first offsets of the aborted transactions.
    fn served(&self) -> (Vec<u8>, Vec<i64>) {
        let (bounds, mut bytes, mut aborted) = (self.log.bounds(), Vec::new(), Vec::new());
        let mut offset = bounds.start;
        while offset < bounds.stable {
            let request =
                ReadRequest { offset, max_bytes: 1 << 20, at_least_one: true, committed: true };
            let read = self.log.read(request, &mut Cursor::default(), Pace::Patient).unwrap();
            bytes.extend(&read.records);
            aborted.extend(read.aborted.iter().map(|it| it.first_offset));
            offset = read.next_offset;
        }
        aborted.sort_unstable();
        aborted.dedup();
        (bytes, aborted)
    }

    fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = list(&self.log.directory).unwrap().into_iter();
        paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
    }

    fn change(&mut self, (kind, amount): (u8, i64)) {
        let bounds = self.log.bounds();
        let offset = (bounds.end - amount).max(bounds.start);
        match kind {
            0 => self.log.blocking_writer().cut(Some(offset)).unwrap(),
            1 => self.log.sync(Thoroughness::Complete).unwrap(),
            2 => {
                self.log.sync(Thoroughness::Routine).unwrap();
                self.log = open_log(&self.directory);
            }
            3 => self.log.clean(POLICY, 1 << 16, 0, &AtomicBool::new(false)).unwrap(),
            _ => self.grow(1 + amount as usize % 3),
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(128))]

    #[test]
    fn a_clone_and_its_node_never_change_each_other(
        [before, between, on_node, on_clone] in [(); 4].map(|()| vec((0..6u8, 0..16i64), 0..6)),
    ) {
        let mut node = Site::with(|_| ());
        node.grow(5);
        before.into_iter().for_each(|change| node.change(change));
        let (expected, id) = (node.served(), node.offer());
        between.into_iter().for_each(|change| node.change(change));
        let mut clone = node.take_over(id);
        prop_assert!(clone.served() == expected);
        prop_assert_eq!(inspect(&clone.log), [""; 0]);

        let files = clone.files();
        on_node.into_iter().for_each(|change| node.change(change));
        prop_assert!(clone.files() == files);
        let files = node.files();
        on_clone.into_iter().for_each(|change| clone.change(change));
        prop_assert!(node.files() == files);
    }
}

#[test]
fn undeleting_across_a_lost_range_shows_no_transaction_whose_marker_was_lost() {
    let node = Site::with(|_| ());
    node.append(&[plain(0, 2), transactional(2, 2, 1), transactional(4, 1, 2)]);
    node.log.blocking_writer().start_at(20).unwrap();
    node.append(&[transactional(20, 1, 1), marker(21, 1, Outcome::Commit)]);

    let mut clone = node.take_over(node.offer());
    assert_eq!(clone.log.blocking_writer().undelete(0).unwrap(), 0..20);
    clone.change((2, 0));
    let (bytes, aborted) = clone.served();
    let offsets = crate::batch::batches(&bytes).map(|batch| batch.unwrap().header.base_offset);
    assert_eq!((Vec::from_iter(offsets), aborted), (vec![0, 2, 4, 5, 6, 20, 21], vec![2, 4]));
    assert_eq!(inspect(&clone.log), [""; 0]);
}

#[test]
fn undeleting_stops_at_a_gap_that_has_no_room_for_the_markers() {
    let node = Site::with(|_| ());
    node.append(&[transactional(0, 1, 1), transactional(1, 1, 2)]);
    node.log.blocking_writer().start_at(3).unwrap();
    node.append(&[plain(3, 2)]);
    node.log.advance_start(5);
    let clone = node.take_over(node.offer());
    assert_eq!(clone.log.blocking_writer().undelete(0).unwrap(), 3..5);
}

#[test]
fn undeleting_stops_where_a_transaction_was_forgotten_without_a_gap() {
    let node = Site::with(|_| ());
    node.append(&[transactional(0, 2, 1)]);
    node.log.blocking_writer().start_at(4).unwrap();
    node.append(&[plain(2, 4), marker(6, 1, Outcome::Abort)]);
    let clone = node.take_over(node.offer());
    assert_eq!(clone.log.blocking_writer().undelete(0).unwrap(), 2..4);
}

#[test]
fn compaction_keeps_the_marker_of_a_transaction_that_can_be_undeleted() {
    let mut node = Site::with(|_| ());
    for samples in
        [[plain(0, 1), transactional(1, 2, 1)], [marker(3, 1, Outcome::Abort), plain(4, 1)]]
    {
        node.append(&samples);
        node.log.blocking_writer().roll_now().unwrap();
    }
    node.log.advance_start(3);
    (0..2).for_each(|_| node.change((3, 0)));
    let clone = node.take_over(node.offer());
    assert_eq!(clone.log.blocking_writer().undelete(0).unwrap(), 0..3);
    assert_eq!(clone.served().1, [1]);
}

#[test]
fn a_snapshot_is_swept_once_it_has_waited_in_vain_and_never_while_it_is_used() {
    let node = Site::with(|_| ());
    let (_, used, now_ms) = (node.offer(), node.offer(), clock::now_ms());
    let used = Snapshot::take_over(node.directory.path(), used).unwrap();
    let sweep = |now_ms| Snapshot::sweep(&node.directory, now_ms).unwrap();
    assert_eq!([now_ms, now_ms + 2 * WAIT_MS].map(sweep), [2, 1]);
    assert!(used.path.exists());
}
