//! Each check fails on a sound history with one thing wrong in it.

use super::*;
use crate::history::{Failover, Reading, Sighting};

/// Partition 0 of log 0, of which the copy has got the offsets up to 5:
///
/// | Offset | Value | |
/// |---|---|---|
/// | 0 | 10 | committed, with its marker at 1 |
/// | 2 | 11 | aborted, with its marker at 3 |
/// | 4 | 12 | plain, and its writer has had no answer |
/// | 5 | 13 | committed, with its marker at 6 |
/// | 7 | 14 | plain |
///
/// Log 1 has the failover's abort marker at 6, and the plain value 15 at 7.
fn sound() -> History {
    let write = |log, offset, transaction, outcome| Write {
        log,
        writer: Some(0),
        partition: 0,
        offset,
        transaction,
        outcome,
    };
    let writes = [
        (10, write(0, Some(0), Some(0), Outcome::Acknowledged)),
        (11, write(0, Some(2), Some(2), Outcome::Aborted)),
        (12, write(0, None, None, Outcome::Unknown)),
        (13, write(0, Some(5), Some(5), Outcome::Acknowledged)),
        (14, write(0, Some(7), None, Outcome::Acknowledged)),
        (15, write(1, Some(7), None, Outcome::Acknowledged)),
        (16, Write { log: 1, ..Write::default() }),
    ];
    let reading = |records: &[_]| Reading { span: 0..8, records: records.into(), owed: 8 };
    let readings = [
        ((0, 0), reading(&[(0, 10), (4, 12), (5, 13), (7, 14)])),
        ((1, 0), reading(&[(0, 10), (4, 12), (7, 15)])),
    ];
    let failover =
        Failover { last_mirrored: [6, 0, 0], aborted: vec![(0, 5)], is_promotion: false };
    History {
        writes: writes.into(),
        readings: readings.into(),
        failovers: vec![failover],
        sightings: vec![Sighting { commit: 5, outputs: [5, 2, 0], ends: [5, 2, 0] }],
        reader_errors: Vec::new(),
    }
}

/// What the reader of log 1 has got.
fn copy(history: &mut History) -> &mut Reading {
    history.readings.get_mut(&(1, 0)).unwrap()
}

#[track_caller]
fn assert_caught(by: &str, spoil: impl FnOnce(&mut History)) {
    let mut history = sound();
    spoil(&mut history);
    let found = violations(&history);
    assert!(found.iter().any(|(name, _)| *name == by), "{found:#?}");
}

#[test]
fn a_history_that_loses_only_what_the_failover_reports_is_sound_and_stays_so_as_it_is_forgotten() {
    let mut history = sound();
    assert_eq!(violations(&history), []);
    assert_eq!(history.left_behind(0).map(|(&value, _)| value).collect::<Vec<_>>(), [13, 14]);
    history.forget_before(1, [7, 0, 0]);
    assert_eq!((violations(&history), history.reads().count()), (Vec::new(), 1));
}

#[test]
fn two_values_at_one_offset_are_caught() {
    assert_caught("one value for each offset", |history| copy(history).records[0] = (0, 12));
    assert_caught("one value for each offset", |history| history.failovers[0].last_mirrored[0] = 8);
}

#[test]
fn a_value_that_is_duplicated_invented_reordered_or_back_from_a_cut_is_caught() {
    let check = "one offset for each value";
    assert_caught(check, |history| copy(history).records.push((8, 15)));
    assert_caught(check, |history| copy(history).records.push((8, 99)));
    assert_caught(check, |history| copy(history).records.swap(0, 1));
    assert_caught(check, |history| copy(history).records[2] = (7, 14));
}

#[test]
fn a_missing_write_is_caught_whether_it_was_acknowledged_or_only_read() {
    for index in 0..3 {
        assert_caught("no write missing", |history| _ = copy(history).records.remove(index));
    }
    assert_caught("no write missing", |history| history.failovers[0].aborted.clear());
}

#[test]
fn an_aborted_read_is_caught_whoever_has_aborted() {
    assert_caught("no aborted read", |history| copy(history).records.insert(1, (2, 11)));
    assert_caught("no aborted read", |history| copy(history).records.insert(2, (5, 13)));
}

#[test]
fn a_failover_that_aborts_a_transaction_whose_marker_it_has_is_caught() {
    assert_caught("no needless abort", |history| history.failovers[0].aborted.push((0, 0)));
}

#[test]
fn a_promotion_that_leaves_a_write_behind_is_caught() {
    assert_caught("promote loses nothing", |history| history.failovers[0].is_promotion = true);
}

#[test]
fn a_reader_that_is_stuck_or_has_failed_is_caught() {
    assert_caught("no hung reader", |history| copy(history).owed = 9);
    assert_caught("no hung reader", |history| history.reader_errors.push("out of range".into()));
}

#[test]
fn a_write_that_a_mirror_takes_is_caught_with_or_without_an_answer() {
    let acknowledge = |write: &mut Write| write.outcome = Outcome::Acknowledged;
    assert_caught("no write to a mirror", |history| {
        _ = history.writes.entry(16).and_modify(acknowledge)
    });
    assert_caught("one offset for each value", |history| copy(history).records.insert(1, (3, 16)));
}

#[test]
fn a_group_offset_ahead_of_its_partition_or_of_an_output_is_caught() {
    assert_caught("no group offset ahead", |history| history.sightings[0].commit = 6);
    assert_caught("no group offset ahead", |history| history.sightings[0].ends[1] = 1);
}
