//! Reads a log as a `read_committed` consumer does, before and after compaction.

use std::collections::{BTreeMap, HashSet};

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::batch::fixtures::{Sample, marker, plain, transactional};
use crate::batch::records::Records;
use crate::batch::{self, Outcome};
use crate::log::Cursor;
use crate::log::tests::{Rig, inspect};

const POLICY: Cleaning =
    Cleaning { delete_retention_ms: 1000, lag_ms_min: 0, lag_ms_max: i64::MAX, dirty_ratio: 0.0 };
/// Long after the samples' timestamps, so that their producers have expired.
const LATER_MS: i64 = 1 << 40;

/// A record's offset, timestamp and key, and whether it has a value.
type Seen = (i64, i64, u8, bool);

/// Follows the Java consumer's `CompletedFetch`.
fn consume(rig: &Rig) -> Vec<Seen> {
    let (mut seen, mut offset, mut cursor) =
        (Vec::new(), rig.log.bounds().start, Cursor::default());
    while offset < rig.log.bounds().stable {
        let read = rig.read(offset, 700, true, &mut cursor);
        if read.records.is_empty() {
            break;
        }
        let (mut listed, mut aborting) = (read.aborted, HashSet::new());
        for batch in batch::batches(&read.records).map(Result::unwrap) {
            let header = batch.header;
            aborting.extend(
                listed
                    .extract_if(.., |entry| entry.first_offset <= header.last_offset)
                    .map(|entry| entry.producer_id),
            );
            if batch.outcome().unwrap() == Some(Outcome::Abort) {
                aborting.remove(&header.producer_id);
            } else if !(header.is_control()
                || header.is_transactional() && aborting.contains(&header.producer_id))
            {
                let records = Records::of(batch).unwrap();
                seen.extend(records.iter().map(Result::unwrap).map(|record| {
                    (
                        record.offset,
                        record.timestamp,
                        record.key.unwrap()[3],
                        record.value.is_some(),
                    )
                }));
            }
        }
        offset = read.next_offset;
    }
    seen
}

fn latest_values(seen: &[Seen]) -> Vec<Seen> {
    let latest: BTreeMap<_, _> = seen.iter().map(|&record| (record.2, record)).collect();
    latest.into_values().filter(|record| record.3).collect()
}

fn clean(rig: &Rig, memory: usize, now_ms: i64) {
    rig.log.clean(POLICY, memory, now_ms, &AtomicBool::new(false)).unwrap();
}

fn sealed(samples: &[Sample]) -> Rig {
    let rig = Rig::new(1 << 20);
    rig.append(samples);
    rig.log.blocking_writer().roll_now().unwrap();
    rig
}

/// The base offset and record count of each batch.
fn batches(rig: &Rig) -> Vec<(i64, i32)> {
    rig.headers().iter().map(|header| (header.base_offset, header.record_count)).collect()
}

#[test]
fn a_tombstone_outlasts_its_key_by_the_delete_retention() {
    let rig = sealed(&[
        plain(0, 2),
        Sample { tombstones: true, ..plain(2, 1) },
        Sample { key: 5, ..plain(3, 1) },
    ]);
    for now_ms in [LATER_MS, LATER_MS + 999] {
        clean(&rig, 1 << 20, now_ms);
        assert_eq!(consume(&rig), [(1, 1001, 1, true), (2, 1002, 0, false), (3, 1003, 5, true)]);
    }
    clean(&rig, 1 << 20, LATER_MS + 1000);
    assert_eq!(batches(&rig), [(0, 1), (3, 1)]);
}

#[test]
fn a_marker_outlasts_its_data_by_the_delete_retention() {
    let rig = sealed(&[
        plain(0, 1),
        transactional(1, 1, 7),
        marker(2, 7, Outcome::Abort),
        Sample { key: 5, ..plain(3, 1) },
    ]);
    clean(&rig, 1 << 20, LATER_MS);
    assert_eq!(batches(&rig), [(0, 1), (2, 1), (3, 1)]);
    rig.append(&[Sample { key: 6, ..plain(4, 1) }]);
    rig.log.blocking_writer().roll_now().unwrap();
    clean(&rig, 1 << 20, LATER_MS + 5000);
    assert_eq!(batches(&rig)[1], (2, 1));
    clean(&rig, 1 << 20, LATER_MS + 6000);
    assert_eq!(batches(&rig), [(0, 1), (3, 1), (4, 1)]);
}

#[test]
fn a_live_producers_last_batch_stays_even_if_it_is_empty() {
    let rig = sealed(&[
        transactional(0, 1, 7),
        transactional(1, 1, 7),
        marker(2, 7, Outcome::Commit),
        plain(3, 1),
    ]);
    clean(&rig, 1 << 20, 2000);
    assert_eq!(batches(&rig), [(1, 0), (2, 1), (3, 1)]);
}

#[test]
fn a_cut_into_what_has_been_compacted_empties_the_log() {
    let rig = sealed(&[plain(0, 2), plain(2, 1), Sample { key: 9, ..plain(3, 1) }]);
    assert_eq!(rig.log.measure_cut(Some(2), 0).unwrap().unwrap().end, Some(2));
    clean(&rig, 1 << 20, LATER_MS);
    assert_eq!(rig.log.measure_cut(Some(2), 0).unwrap().unwrap().end, None);
}

#[test]
fn a_cut_of_a_marker_that_compaction_has_relied_on_empties_the_log() {
    let rig = sealed(&[plain(0, 1), transactional(1, 1, 7)]);
    rig.append(&[marker(2, 7, Outcome::Commit), transactional(3, 1, 7)]);
    clean(&rig, 1 << 20, LATER_MS);
    let end = |offset| rig.log.measure_cut(Some(offset), 0).unwrap().unwrap().end;
    assert_eq!([2, 3].map(end), [None, Some(3)]);
}

#[test]
fn after_a_swap_that_failed_nothing_is_skipped_and_a_restart_mends_it() {
    let mut rig = Rig::new(1 << 20);
    for offset in 0..3 {
        rig.append(&[Sample { key: offset as u8, ..plain(offset, 1) }]);
        rig.log.blocking_writer().roll_now().unwrap();
    }
    let (all, slot) = (consume(&rig), (rig.log.durable().sequence + 1) % 2);
    let blocked = rig.log.directory.join(format!("kmirror-checkpoint.{slot}"));
    std::fs::remove_file(&blocked).unwrap();
    std::fs::create_dir(&blocked).unwrap();
    for _ in 0..2 {
        assert!(rig.log.clean(POLICY, 1 << 20, LATER_MS, &AtomicBool::new(false)).is_err());
    }
    assert!(rig.log.locate(1).is_err());
    std::fs::remove_dir(&blocked).unwrap();
    rig.restart();
    assert_eq!(consume(&rig), all);
}

#[test]
fn upkeep_of_a_removed_log_leaves_its_successor_alone() {
    let mut rig = sealed(&[plain(0, 2)]);
    let old = Arc::clone(&rig.log);
    old.blocking_writer().retire();
    std::fs::remove_dir_all(&old.directory).unwrap();
    rig.restart();
    rig.append(&[plain(0, 1)]);
    let retention = crate::config::Retention { ms: None, bytes: None, segment_ms: i64::MAX };
    old.apply_retention(retention, 0, LATER_MS).unwrap();
    assert!(Rewrite::start(old, 0..2).unwrap().is_none());
    rig.restart();
    assert_eq!(batches(&rig), [(0, 1)]);
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    /// Each round appends batches, as a producer, a kind, a key and a count, and then compacts.
    #[test]
    fn the_latest_committed_value_of_each_key_survives(
        rounds in vec((vec((0i64..3, 0u8..8, 0u8..12, 1i64..4), 0..25), 0i64..1500, any::<bool>()), 1..8),
        memory in prop_oneof![Just(1 << 20), 100usize..1000],
    ) {
        let (mut rig, untouched) = (Rig::new(1500), Rig::new(1 << 20));
        let mut now_ms = 2000;
        for (batches, pause_ms, restart) in rounds {
            for (producer, kind, key, count) in batches {
                let offset = rig.log.bounds().end;
                let sample = match kind {
                    0 => marker(offset, producer, Outcome::Abort),
                    1 | 2 => marker(offset, producer, Outcome::Commit),
                    3 | 4 => Sample { key, tombstones: kind == 3, ..plain(offset, count) },
                    _ => Sample { key, tombstones: kind == 5, ..transactional(offset, count, producer) },
                };
                [&rig, &untouched].iter().for_each(|rig| rig.append(&[sample]));
            }
            now_ms += if pause_ms > 1400 { LATER_MS } else { pause_ms };
            clean(&rig, memory, now_ms);
            if restart {
                rig.restart();
            }
            let (kept, all) = (consume(&rig), consume(&untouched));
            prop_assert_eq!(latest_values(&kept), latest_values(&all));
            prop_assert!(kept.iter().all(|record| all.contains(record)));
            prop_assert_eq!(rig.log.bounds(), untouched.log.bounds());
            prop_assert_eq!(inspect(&rig.log), [""; 0]);

            let until = rig.log.contents().summary.cleaned.until;
            let keys: Vec<_> = kept.iter().filter(|record| record.0 < until).map(|record| record.2).collect();
            prop_assert_eq!(keys.len(), keys.iter().collect::<HashSet<_>>().len());
        }
    }
}
