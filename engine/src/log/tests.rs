//! Drives a log as the fetcher does, and compares what it serves with a plain list of its batches.

use std::fs;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use uuid::Uuid;

use super::*;
use crate::batch::fixtures::{Sample, concatenate, marker, plain, transactional};
use crate::batch::{self, Header, Outcome, ProducerIdMap};
use crate::id::Id;

pub(super) struct Rig {
    directory: tempfile::TempDir,
    segment_bytes: usize,
    pub(super) log: Arc<Log>,
}

fn open(directory: &tempfile::TempDir, segment_bytes: usize) -> Result<Arc<Log>, LogError> {
    let settings = LogSettings::new(segment_bytes).into();
    Log::open(directory.path().join("orders-0"), Id(Uuid::from_u128(7)), settings)
}

pub(super) fn producer_ids() -> ProducerIdMap {
    ProducerIdMap::between("east", "west")
}

/// Takes one record set, as the fetcher does.
pub(super) fn receive(
    log: &Arc<Log>,
    mut bytes: &mut [u8],
    route: Route,
) -> Result<(), AppendError> {
    while let Some(first) = Header::parse(bytes).unwrap() {
        let mut writer = log.blocking_writer();
        writer.check_continues(&first)?;
        if !writer.has_room(&first) {
            writer.make_room(&first)?;
        }
        let prepared = writer.prepare(&first, bytes, false, 0, |header, batch| {
            producer_ids().rewrite(header, batch)
        });
        let taken = writer.append(prepared, bytes, route)?;
        bytes = &mut bytes[taken..];
    }
    Ok(())
}

/// Reads the log as `verify` does, and returns all the damage that is known afterwards.
pub(super) fn inspect(log: &Arc<Log>) -> Vec<String> {
    let Bounds { start: mut offset, end, .. } = log.bounds();
    let mut inspector = Inspector::new(Arc::clone(log));
    while offset < end {
        offset = offset.max(inspector.read(offset, 2000).unwrap().unwrap().1.end().unwrap_or(end));
    }
    log.damage().iter().map(ToString::to_string).collect()
}

impl Rig {
    pub(super) fn new(segment_bytes: usize) -> Self {
        // In memory, since these tests sync thousands of times.
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        Self { log: open(&directory, segment_bytes).unwrap(), directory, segment_bytes }
    }

    fn file(&self, name: &str) -> std::path::PathBuf {
        self.log.directory.join(name)
    }

    fn receive(&self, bytes: &mut [u8]) -> Result<(), AppendError> {
        receive(&self.log, bytes, Route::Cached)
    }

    pub(super) fn append(&self, samples: &[Sample]) {
        self.receive(&mut concatenate(samples)).unwrap();
    }

    pub(super) fn restart(&mut self) {
        self.log = open(&self.directory, self.segment_bytes).unwrap();
    }

    /// Changes the first segment as a crash might, and starts again.
    fn crash(&mut self, damage: impl FnOnce(&mut Vec<u8>)) {
        let path = self.file("00000000000000000000.log");
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();
        self.restart();
    }

    fn open_error(&self) -> String {
        open(&self.directory, self.segment_bytes).err().unwrap().to_string()
    }

    pub(super) fn read(
        &self,
        offset: i64,
        max_bytes: usize,
        committed: bool,
        cursor: &mut Cursor,
    ) -> read::Read {
        let request = ReadRequest { offset, max_bytes, at_least_one: true, committed };
        self.log.read(request, cursor, Pace::Patient).unwrap()
    }

    pub(super) fn headers(&self) -> Vec<Header> {
        let mut headers = Vec::new();
        let visit = |batch: batch::Batch<'_>| {
            headers.push(batch.header);
            batch.header.verify(batch.bytes).map(std::ops::ControlFlow::<()>::Continue)
        };
        self.log.scan(0..i64::MAX, visit).unwrap();
        headers
    }

    fn base_offsets(&self) -> Vec<i64> {
        self.headers().iter().map(|header| header.base_offset).collect()
    }
}

#[test]
fn a_kill_keeps_every_whole_batch() {
    let mut rig = Rig::new(1 << 20);
    rig.append(&[0, 2, 4].map(|base_offset| Sample { producer_id: 5, ..plain(base_offset, 2) }));
    rig.crash(|bytes| bytes.truncate(bytes.len() - 1));
    assert_eq!(rig.headers().iter().map(|header| header.producer_id).collect::<Vec<_>>(), [-7, -7]);
}

#[test]
fn only_a_busy_active_segment_has_zeros_at_its_end() {
    let mut rig = Rig::new(7 * RUNWAY_BYTES);
    let excess = |rig: &Rig| {
        let sizes: Vec<_> = rig.log.contents().segments().collect();
        let path = |base| files::segment_file(&rig.log.directory, base, files::LOG);
        let excess = |(base, size)| path(base).metadata().unwrap().len() as usize - size;
        sizes.into_iter().map(excess).collect::<Vec<_>>()
    };
    let stream = |rig: &Rig| {
        (0..30).for_each(|_| {
            rig.append(&[Sample {
                value_size: RUNWAY_BYTES / 10,
                ..plain(rig.log.bounds().end, 1)
            }])
        })
    };
    stream(&rig);
    rig.log.rest(999);
    assert!(matches!(excess(&rig)[..], [1..=RUNWAY_BYTES]));
    rig.log.rest(1000);
    assert_eq!(excess(&rig), [0]);
    (0..2).for_each(|_| stream(&rig));
    assert!(matches!(excess(&rig)[..], [0, 1..=RUNWAY_BYTES]), "{:?}", excess(&rig));
    rig.restart();
    assert_eq!((excess(&rig), rig.base_offsets()), (vec![0; 2], (0..90).collect()));
}

#[test]
fn a_node_has_an_audience_for_a_second_after_a_record_has_found_a_reader_waiting() {
    let (rig, reader) = (Rig::new(1 << 20), Arc::new(tokio::sync::Notify::new()));
    let append = |now_ms| {
        let marker = batch::abort_marker(now_ms, 1, 0);
        rig.log.blocking_writer().append_own(marker, now_ms).unwrap();
        [0, 999, 1000].map(|later| rig.log.node_has_audience(now_ms + later))
    };
    assert_eq!(append(5000), [false; 3]);
    rig.log.watch(&reader);
    assert_eq!([append(5000), append(9000)], [[true, true, false], [false; 3]]);
}

#[test]
fn a_machine_crash_keeps_nothing_behind_a_hole() {
    let size = plain(0, 2).bytes().len();
    // The CRC does not cover the first of these ranges.
    for hole in [size..size + 8, size + 8..size + 12, 2 * size - 30..2 * size] {
        let mut rig = Rig::new(1 << 20);
        rig.append(&[plain(0, 2), plain(2, 2), plain(4, 2)]);
        rig.crash(|bytes| bytes[hole].fill(0));
        assert_eq!(rig.base_offsets(), [0]);
        rig.append(&[plain(2, 2)]);
        rig.restart();
        assert_eq!(rig.base_offsets(), [0, 2]);
    }
}

#[test]
fn the_batches_before_a_corrupt_one_are_kept() {
    let rig = Rig::new(1 << 20);
    let mut bytes = concatenate(&[plain(0, 2), plain(2, 2)]);
    *bytes.last_mut().unwrap() ^= 1;
    let error = rig.receive(&mut bytes).unwrap_err().to_string();
    assert!(error.contains("follows offset 1") && error.contains("CRC"), "{error}");
    assert_eq!(rig.base_offsets(), [0]);
}

#[test]
fn a_batch_that_overlaps_the_copy_is_refused_unless_it_holds_the_log_start() {
    let mut rig = Rig::new(1 << 20);
    rig.append(&[transactional(0, 5, 1)]);
    assert!(matches!(
        rig.receive(&mut plain(3, 5).bytes()),
        Err(AppendError::Overlap { end_offset: 5, .. })
    ));

    rig.log.blocking_writer().start_at(13).unwrap();
    rig.append(&[plain(10, 10)]);
    rig.restart();
    let bounds = rig.log.bounds();
    assert_eq!(
        (bounds.start, bounds.stable, bounds.end, rig.base_offsets()),
        (13, 20, 20, vec![10])
    );
    assert_eq!(rig.log.find_timestamp(0).unwrap(), Some(Found { offset: 13, timestamp: 1013 }));
}

#[test]
fn a_gap_that_the_indexes_cannot_express_starts_a_segment() {
    let rig = Rig::new(1 << 20);
    rig.append(&[plain(0, 1), plain(1 << 33, 1)]);
    assert_eq!(rig.base_offsets(), [0, 1 << 33]);
    assert!(rig.file("00000000008589934592.log").exists());
}

#[test]
fn the_end_of_a_first_copy_is_shown_only_once_it_would_survive_a_kill() {
    for is_synced in [false, true] {
        let mut rig = Rig::new(1 << 20);
        rig.append(&[plain(0, 1)]);
        rig.log.note_complete(0, 1, i64::MAX);
        is_synced.then(|| rig.log.sync(Thoroughness::Routine).unwrap());
        let is_shown = rig.log.stays_complete();
        rig.restart();
        assert_eq!([is_shown, rig.log.was_complete()], [is_synced; 2]);
    }
}

#[test]
fn a_source_epoch_below_the_stamp_survives_a_kill() {
    let mut rig = Rig::new(1 << 20);
    rig.append(&[Sample { epoch: 7, ..plain(0, 1) }, Sample { epoch: 2, ..plain(1, 1) }]);
    rig.restart();
    assert_eq!((rig.log.position(), rig.headers()[1].leader_epoch), (Some((2, Some(2))), 7));
}

#[test]
fn a_read_that_needs_the_disk_is_not_made_on_a_shard() {
    let rig = Rig::new(1024);
    (0..3).for_each(|batch| rig.append(&[plain(batch * 9, 9)]));
    let read = |offset| {
        let request = ReadRequest { offset, max_bytes: 1, at_least_one: true, committed: true };
        rig.log.read(request, &mut Cursor::default(), Pace::Instant)
    };
    assert!(matches!(read(0), Err(ReadError::Cold)));
    assert_eq!(read(18).unwrap().next_offset, 27);
}

#[test]
fn missing_files_are_named_and_nothing_is_deleted() {
    let rig = Rig::new(1024);
    (0..3).for_each(|batch| rig.append(&[plain(batch * 9, 9)]));
    index::remove_segment(&rig.log.directory, 9).unwrap();
    assert!(rig.open_error().contains("one of its segments"));
    ["kmirror-checkpoint.0", "kmirror-checkpoint.1"]
        .iter()
        .for_each(|name| fs::write(rig.file(name), "x").unwrap());
    assert!(rig.open_error().contains("checkpoint is missing"));
    assert_eq!(
        fs::metadata(rig.file("00000000000000000000.log")).unwrap().len(),
        plain(0, 9).bytes().len() as u64
    );
}

#[test]
fn a_torn_checkpoint_leaves_the_one_before() {
    let mut rig = Rig::new(1 << 20);
    for offset in 0..2 {
        rig.append(&[plain(offset, 1)]);
        rig.log.sync(Thoroughness::Routine).unwrap();
    }
    let newest = rig.file(&format!("kmirror-checkpoint.{}", rig.log.durable().sequence % 2));
    fs::write(&newest, &fs::read(&newest).unwrap()[..100]).unwrap();
    rig.restart();
    assert_eq!(rig.base_offsets(), [0, 1]);
}

#[test]
fn a_checkpoint_with_a_right_crc_and_impossible_offsets_is_damage() {
    let rig = Rig::new(1 << 20);
    rig.append(&[plain(0, 1)]);
    rig.log.contents().summary.start_offset = 2;
    rig.log.sync(Thoroughness::Routine).unwrap();
    assert!(rig.open_error().contains("no possible log"));
}

#[test]
fn a_part_of_an_index_entry_is_erased_and_not_taken_for_an_aborted_transaction() {
    let mut rig = Rig::new(1024);
    rig.append(&[plain(0, 9)]);
    fs::write(rig.file("00000000000000000000.txnindex"), [0; 20]).unwrap();
    rig.restart();
    rig.append(&[plain(9, 9)]);
    rig.restart();
    assert_eq!(rig.base_offsets(), [0, 9]);
}

#[test]
fn a_reader_keeps_its_bytes_through_a_cut() {
    let rig = Rig::new(1 << 20);
    rig.append(&[plain(0, 50), plain(50, 50)]);
    let before = rig.read(50, 1, false, &mut Cursor::default()).records;
    rig.log.blocking_writer().cut(Some(70)).unwrap();
    rig.append(&[Sample { value_size: 7, ..plain(50, 1) }]);
    assert_eq!(before, plain(50, 50).bytes());
    assert_eq!((rig.base_offsets(), rig.log.bounds().leader_epoch), (vec![0, 50], 1000));
}

#[test]
fn a_cut_at_the_log_start_empties_the_log_and_saves_all_of_it() {
    let mut rig = Rig::new(1024);
    (0..3).for_each(|batch| rig.append(&[plain(batch * 9, 9)]));
    rig.log.advance_start(10);
    let loss = rig.log.measure_cut(Some(12), usize::MAX).unwrap().unwrap();
    assert_eq!((loss.end, loss.records), (None, 17));
    rig.log.blocking_writer().cut(Some(12)).unwrap();
    rig.restart();
    assert_eq!((rig.log.position(), rig.log.bounds().end), (None, 0));
    assert_eq!(
        fs::read(loss.saved_in.join("00000000000000000000.log")).unwrap(),
        plain(0, 9).bytes()
    );
}

#[test]
fn a_failover_goes_back_only_over_unfinished_transactions_and_aborts_the_rest() {
    let rig = Rig::new(1 << 20);
    rig.append(&[
        transactional(0, 2, 1),
        plain(2, 2),
        transactional(4, 2, 2),
        transactional(6, 2, 1),
    ]);
    let end = rig.log.mirrored_end().unwrap();
    assert_eq!((end.offset, end.open_transactions.len()), (4, 2));
    let mut writer = rig.log.blocking_writer();
    assert!(writer.open_for_writes().is_err());
    writer.cut(Some(end.offset)).unwrap();
    writer.end_mirroring();
    writer.abort_transactions(0).unwrap();
    let read = rig.read(0, 1 << 20, true, &mut Cursor::default());
    assert_eq!((read.bounds.stable, read.aborted.len(), read.aborted[0].first_offset), (5, 1, 0));
}

#[test]
fn what_the_source_has_deleted_stays_for_the_delay_even_after_a_failover() {
    let mut rig = Rig::new(1024);
    (0..4).for_each(|batch| rig.append(&[plain(batch * 9, 9)]));
    let retention = crate::config::Retention { ms: Some(0), bytes: None, segment_ms: i64::MAX };
    let segments = |rig: &Rig, now_ms| {
        rig.log.apply_retention(retention, 5000, now_ms).unwrap();
        files::list_segments(&rig.log.directory).unwrap().into_keys().collect::<Vec<_>>()
    };
    rig.log.advance_start(10);
    assert_eq!((segments(&rig, 10_000), rig.log.bounds().start), (vec![0, 9, 18, 27], 10));

    rig.log.blocking_writer().end_mirroring();
    rig.log.blocking_writer().open_for_writes().unwrap();
    assert_eq!((segments(&rig, 11_000), rig.log.bounds().start), (vec![0, 9, 36], 36));
    rig.restart();
    assert_eq!((segments(&rig, 14_999), segments(&rig, 15_000)), (vec![0, 9, 36], vec![9, 36]));
    assert_eq!(segments(&rig, 16_000), [36]);
}

#[derive(Clone, Debug)]
enum Step {
    /// For each batch: the gap before it, its producer, its kind, its timestamp and its size.
    Append(Vec<(i64, i64, u8, i64, usize)>),
    NewEpoch,
    Sync(Thoroughness),
    Restart,
    /// At this share of the log, in percent.
    Cut(i64),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let size = prop_oneof![20 => 0usize..3000, 1 => 100_000usize..300_000];
    let step = prop_oneof![
        6 => vec((0i64..3, 0i64..3, 0u8..6, 0i64..500, size), 1..8).prop_map(Step::Append),
        1 => Just(Step::NewEpoch),
        1 => Just(Step::Sync(Thoroughness::Routine)),
        1 => Just(Step::Sync(Thoroughness::Complete)),
        1 => Just(Step::Restart),
        1 => (40i64..110).prop_map(Step::Cut),
    ];
    vec(step, 1..25)
}

fn play(rig: &mut Rig, steps: Vec<Step>) -> Vec<Sample> {
    let (mut all, mut epoch) = (Vec::<Sample>::new(), 0);
    for step in steps {
        match step {
            Step::Append(batches) => {
                let first = all.len();
                for (gap, producer, kind, timestamp, value_size) in batches {
                    let offset = all.last().map_or(0, |last| last.base_offset + last.count) + gap;
                    let sample = match kind {
                        0 => marker(offset, producer, Outcome::Abort),
                        1 => marker(offset, producer, Outcome::Commit),
                        2 => Sample { value_size, ..plain(offset, 2) },
                        _ => Sample { value_size, ..transactional(offset, 2, producer) },
                    };
                    all.push(Sample { epoch, timestamp: Some(timestamp), ..sample });
                }
                rig.append(&all[first..]);
            }
            Step::NewEpoch => epoch += 2,
            Step::Sync(thoroughness) => rig.log.sync(thoroughness).unwrap(),
            Step::Restart => rig.restart(),
            Step::Cut(percent) => {
                // A cut inside a gap would end the log where no batch does.
                let Some(first) =
                    all.get(all.len() * percent as usize / 100).filter(|_| all.len() > 2)
                else {
                    continue;
                };
                let kept =
                    all.iter().take_while(|sample| sample.base_offset < first.base_offset).count();
                let offset = all[kept - 1].base_offset + all[kept - 1].count;
                let loss = rig.log.measure_cut(Some(offset), usize::MAX).unwrap().unwrap();
                rig.log.blocking_writer().cut(Some(offset)).unwrap();
                let saved: u64 = fs::read_dir(&loss.saved_in)
                    .unwrap()
                    .map(|file| file.unwrap().metadata().unwrap().len())
                    .sum();
                let gone = all.split_off(kept);
                let records: i64 = gone
                    .iter()
                    .filter(|sample| sample.outcome.is_none())
                    .map(|sample| sample.count)
                    .sum();
                assert_eq!(
                    (loss.bytes, saved, loss.records),
                    (concatenate(&gone).len() as u64, loss.bytes, records as u64)
                );
                epoch = epoch.max(rig.log.bounds().leader_epoch);
            }
        }
    }
    all
}

/// The first and last offsets of the aborted transactions, and the last stable offset.
fn transactions(samples: &[Sample]) -> (Vec<(i64, i64)>, i64) {
    let (mut open, mut aborted) = (std::collections::HashMap::new(), Vec::new());
    for sample in samples.iter().filter(|sample| sample.transactional) {
        match sample.outcome {
            None => _ = open.entry(sample.producer_id).or_insert(sample.base_offset),
            Some(Outcome::Commit) => _ = open.remove(&sample.producer_id),
            Some(Outcome::Abort) => aborted
                .extend(open.remove(&sample.producer_id).map(|first| (first, sample.base_offset))),
        }
    }
    (
        aborted,
        open.into_values()
            .min()
            .unwrap_or(samples.last().map_or(0, |last| last.base_offset + last.count)),
    )
}

fn check(rig: &Rig, samples: &[Sample]) {
    assert_eq!(
        rig.base_offsets(),
        samples.iter().map(|sample| sample.base_offset).collect::<Vec<_>>()
    );
    let (aborted, stable) = transactions(samples);
    assert_eq!(rig.log.bounds().stable, stable);
    let mut cursor = Cursor::default();
    for offset in 0..stable {
        let read = rig.read(offset, 4000, true, &mut cursor);
        let expected = samples
            .iter()
            .find(|sample| sample.base_offset + sample.count > offset)
            .filter(|sample| sample.base_offset < stable);
        let first = batch::batches(&read.records).next().map(|batch| batch.unwrap().header);
        assert_eq!(
            first.map(|first| (first.base_offset, first.leader_epoch)),
            expected.map(|sample| (sample.base_offset, sample.epoch))
        );
        let overlapping = aborted
            .iter()
            .filter(|(from, to)| first.is_some() && *to >= offset && *from < read.next_offset);
        assert!(
            read.aborted
                .iter()
                .map(|aborted| aborted.first_offset)
                .eq(overlapping.map(|(from, _)| *from))
        );
        assert!(read.next_offset <= stable);
    }
    let found = |sample: &Sample| Found {
        offset: sample.base_offset,
        timestamp: sample.timestamp.unwrap(),
    };
    for timestamp in (0..520).step_by(13) {
        assert_eq!(
            rig.log.find_timestamp(timestamp).unwrap(),
            samples.iter().map(found).find(|found| found.timestamp >= timestamp)
        );
    }
    assert_eq!(
        rig.log.find_greatest_timestamp().unwrap(),
        samples.iter().map(found).min_by_key(|found| -found.timestamp)
    );
}

proptest! {
    #![proptest_config(crate::seeded(100))]

    #[test]
    fn any_history_reads_back_at_every_offset_and_time(steps in steps(), segment_kib in 4usize..400) {
        let mut rig = Rig::new(segment_kib << 10);
        let samples = play(&mut rig, steps);
        check(&rig, &samples);
        assert_eq!(inspect(&rig.log), [""; 0]);
    }
}
