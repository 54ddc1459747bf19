//! Compares two models of a log, which cleaners work on between any two reads.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use futures_util::FutureExt;
use proptest::collection::vec;
use proptest::prelude::*;

use super::compare::{Comparison, Coverage};
use super::pair::Rules;
use super::*;
use crate::batch::fixtures::{Sample, marker, plain, transactional};
use crate::batch::records::Records;
use crate::batch::{Batch, Outcome, rebuild};

fn ids() -> ProducerIdMap {
    ProducerIdMap::between("east", "west")
}

#[derive(Clone, Debug)]
struct Stored {
    sample: Sample,
    /// The offsets of the records that are left.
    kept: Vec<i64>,
    /// For a transaction's data: how it ends, and the number of its marker's batch.
    ending: Option<(Outcome, usize)>,
}

impl Stored {
    fn key(&self, offset: i64) -> i64 {
        i64::from(self.sample.key) + offset - self.sample.base_offset
    }

    fn bytes(&self, side: Which) -> Vec<u8> {
        let whole = self.sample.bytes();
        let batch = Batch::parse(&whole).unwrap().unwrap();
        let records = Records::of(batch).unwrap();
        let kept = records.iter().map(Result::unwrap).filter(|it| self.kept.contains(&it.offset));
        let mut bytes = rebuild(batch, &kept.collect::<Vec<_>>(), None).unwrap();
        if side == Which::Copy {
            let mut header = Batch::parse(&bytes).unwrap().unwrap().header;
            ids().rewrite(&mut header, &mut bytes).unwrap();
            header.set_leader_epoch(&mut bytes, 1000);
        }
        bytes
    }
}

/// For each batch: its kind, its producer, its first key, how many records, and whether tombstones.
type History = Vec<(u8, i64, u8, i64, bool)>;

fn history() -> impl Strategy<Value = History> {
    vec((0u8..8, 0i64..3, 0u8..8, 1i64..4, prop::bool::weighted(0.25)), 1..30)
}

/// Every transaction ends.
fn write(history: History) -> Vec<Stored> {
    let (mut log, mut offset) = (Vec::<Stored>::new(), 0);
    let last_markers = (0..3).map(|producer| (producer as u8 % 2, producer, 0, 1, false));
    for (kind, producer, key, count, tombstones) in history.into_iter().chain(last_markers) {
        let sample = match kind {
            0 => marker(offset, producer, Outcome::Abort),
            1 => marker(offset, producer, Outcome::Commit),
            2..5 => Sample { key, tombstones, ..transactional(offset, count, producer) },
            _ => Sample { key, tombstones, producer_id: producer + 10, ..plain(offset, count) },
        };
        let number = log.len();
        for data in log.iter_mut().filter(|it| it.sample.producer_id == sample.producer_id) {
            let is_open = data.sample.outcome.is_none() && data.ending.is_none();
            data.ending = data.ending.or(sample.outcome.filter(|_| is_open).map(|it| (it, number)));
        }
        log.push(Stored { sample, kept: (offset..offset + sample.count).collect(), ending: None });
        offset += sample.count;
    }
    log
}

/// Cleans the first `count` batches as Kafka does, and lets tombstones and markers expire in `expired`.
fn clean(log: &mut [Stored], count: usize, expired: usize) {
    let len = log.len();
    let stable = log.iter().position(|it| it.ending.is_some_and(|(_, marker)| marker >= len));
    let log = &mut log[..count.min(stable.unwrap_or(len))];
    let mut latest = HashMap::new();
    for batch in log.iter_mut().filter(|it| it.sample.outcome.is_none()) {
        batch.kept.retain(|_| !matches!(batch.ending, Some((Outcome::Abort, _))));
        latest.extend(batch.kept.iter().map(|&offset| (batch.key(offset), offset)));
    }
    for number in 0..log.len() {
        let has_data =
            log.iter().any(|it| it.ending.is_some_and(|it| it.1 == number) && !it.kept.is_empty());
        let (before, has_expired) = (log[number].clone(), number < expired);
        log[number].kept.retain(|&offset| match before.sample.outcome {
            Some(_) => has_data || !has_expired,
            None => {
                latest[&before.key(offset)] == offset && !(before.sample.tombstones && has_expired)
            }
        });
    }
}

/// The offset of each key's value, for a `read_committed` consumer.
fn table(log: &[Stored]) -> BTreeMap<i64, i64> {
    let mut table = BTreeMap::new();
    for (number, batch) in log.iter().enumerate().filter(|(_, it)| it.sample.outcome.is_none()) {
        let mut markers = log[number..]
            .iter()
            .filter(|it| it.sample.producer_id == batch.sample.producer_id && !it.kept.is_empty());
        let is_committed = !batch.sample.transactional
            || markers.find_map(|it| it.sample.outcome) == Some(Outcome::Commit);
        for &offset in batch.kept.iter().filter(|_| is_committed) {
            match batch.sample.tombstones {
                true => table.remove(&batch.key(offset)),
                false => table.insert(batch.key(offset), offset),
            };
        }
    }
    table
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Nothing,
    /// A side, how many batches, and in how many of them things expire.
    Clean(usize, usize, usize),
    /// So many more batches are mirrored.
    Copy(usize),
    /// A side's log start moves to this offset.
    Delete(usize, i64),
}

fn cleaning() -> impl Strategy<Value = Event> {
    (0usize..2, 0usize..40, 0usize..40).prop_map(|(side, all, old)| Event::Clean(side, all, old))
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        12 => Just(Event::Nothing),
        6 => cleaning(),
        3 => (1usize..8).prop_map(Event::Copy),
        1 => (0usize..2, 0i64..12).prop_map(|(side, offset)| Event::Delete(side, offset)),
    ]
}

struct World {
    logs: [Vec<Stored>; 2],
    starts: [i64; 2],
    /// One happens before each read, last first.
    events: Vec<Event>,
    /// How many batches one read gives.
    step: usize,
}

impl World {
    fn new(history: History, copied: usize, step: usize) -> Self {
        let mut world =
            Self { logs: [write(history), Vec::new()], starts: [0; 2], events: Vec::new(), step };
        world.apply(Event::Copy(copied));
        world
    }

    fn end(&self, side: usize) -> i64 {
        self.logs[side].last().map_or(0, |last| last.sample.base_offset + last.sample.count)
    }

    fn apply(&mut self, event: Event) {
        let copied = self.logs[1].len();
        match event {
            Event::Nothing => {}
            // A mirror that keeps up gets each tombstone and marker before it expires.
            Event::Clean(side, count, expired) => {
                clean(&mut self.logs[side], count, expired.min(copied))
            }
            Event::Copy(count) => {
                let more: Vec<_> = self.logs[0].iter().skip(copied).take(count).cloned().collect();
                self.logs[1].extend(more);
            }
            Event::Delete(side, offset) => {
                self.starts[side] = self.starts[side].max(offset.min(self.end(1)))
            }
        }
    }

    fn compare(self, is_compacted: bool, keys_max: usize) -> (Result<(), Finding>, Coverage) {
        let (offsets, world, mut coverage) =
            (self.starts[1]..self.end(1), RefCell::new(self), Coverage::default());
        let [mut source, mut copy] = Which::BOTH.map(|side| Model(&world, side));
        let rules = Rules { is_compacted, keys_max, ..RULES };
        let rules = Rules { producer_ids: Some(ids()), ..rules };
        let comparison =
            Comparison { source: &mut source, copy: &mut copy, rules, coverage: &mut coverage };
        (comparison.run(offsets).now_or_never().unwrap(), coverage)
    }
}

const RULES: Rules = Rules {
    producer_ids: None,
    has_failed_back: false,
    is_compacted: false,
    has_parted: false,
    keys_max: 1,
};

struct Model<'a>(&'a RefCell<World>, Which);

impl Side for Model<'_> {
    async fn read(&mut self, offset: i64) -> Result<Chunk, Finding> {
        let (world, side) = (&mut *self.0.borrow_mut(), self.1 as usize);
        world.events.pop().into_iter().for_each(|event| world.apply(event));
        let (start, end) = (world.starts[side], world.end(side));
        // A cleaner drops most of the batches that it has emptied.
        let batches = world.logs[side].iter().filter(|it| {
            let Sample { base_offset, count, .. } = it.sample;
            let is_there = !it.kept.is_empty() || base_offset % 3 == side as i64;
            offset >= start && base_offset + count > offset && is_there
        });
        let bytes: Vec<_> = batches.take(world.step).flat_map(|it| it.bytes(self.1)).collect();
        Ok(Chunk { start, end, batches: bytes.into() })
    }
}

/// Takes one record out of one side, and returns its offset.
fn lose(world: &mut World, side: usize, choice: usize) -> Option<i64> {
    let offsets: Vec<_> = world.logs[side].iter().flat_map(|it| it.kept.clone()).collect();
    let lost = *offsets.get(choice.checked_rem(offsets.len())?)?;
    world.logs[side].iter_mut().for_each(|it| it.kept.retain(|&offset| offset != lost));
    Some(lost)
}

proptest! {
    #![proptest_config(crate::seeded(600))]

    #[test]
    fn cleaners_and_log_starts_raise_no_false_alarm(
        history in history(),
        copied in 1usize..40,
        before in vec(event(), 0..6),
        events in vec(event(), 0..60),
        step in 1usize..5,
        keys_max in 1usize..12,
    ) {
        let mut world = World::new(history, copied, step);
        before.into_iter().for_each(|event| world.apply(event));
        let end = world.end(1);
        let (outcome, coverage) = World { events, ..world }.compare(true, keys_max);
        prop_assert_eq!(outcome, Ok(()));
        // No log start goes past 12.
        prop_assert!(end <= 12 || coverage.compared.unwrap().end == end);
    }

    #[test]
    fn a_loss_that_changes_the_latest_values_is_found(
        history in history(),
        before in vec(cleaning(), 0..4),
        side in 0usize..2,
        choice in 0usize..1000,
        step in 1usize..5,
        keys_max in 1usize..12,
    ) {
        let mut world = World::new(history, usize::MAX, step);
        before.into_iter().for_each(|event| world.apply(event));
        prop_assert_eq!(table(&world.logs[0]), table(&world.logs[1]));
        // Most records do not count any more, so it takes several tries.
        for choice in choice..choice + 8 {
            let mut world = World { logs: world.logs.clone(), events: Vec::new(), ..world };
            lose(&mut world, side, choice);
            if table(&world.logs[0]) != table(&world.logs[1]) {
                let outcome = world.compare(true, keys_max).0;
                prop_assert!(matches!(outcome, Err(Finding::Differs { .. })), "{choice}: {outcome:?}");
            }
        }
    }

    #[test]
    fn without_compaction_any_loss_is_named(
        history in history(),
        side in 0usize..2,
        choice in 0usize..1000,
        step in 1usize..5,
    ) {
        let mut world = World::new(history, usize::MAX, step);
        let lost = lose(&mut world, side, choice).unwrap();
        let what = format!("only {} has a record there", Which::BOTH[1 - side].name());
        prop_assert_eq!(world.compare(false, 1).0, Err(Finding::Differs { offset: lost, what }));
    }
}

fn difference(change: impl FnOnce(&mut [Vec<Stored>; 2]), is_compacted: bool) -> (i64, String) {
    let mut world = World::new(vec![(7, 0, 0, 2, false); 3], 3, 2);
    change(&mut world.logs);
    match world.compare(is_compacted, 10).0 {
        Err(Finding::Differs { offset, what }) => (offset, what),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_changed_batch_is_a_difference_even_if_its_keys_are_overwritten() {
    type Change = fn(&mut Sample);
    let changes: [(Change, _); 6] = [
        (|it| it.value_size = 5, "different values"),
        (|it| it.key = 1, "different keys"),
        (|it| it.timestamp = Some(1), "different timestamps"),
        (|it| it.producer_id = 11, "producer ID -13, where -12 belongs"),
        (|it| it.transactional = true, "different kinds"),
        (|it| it.count = 1, "2 to 3, and the copy's 2 to 2"),
    ];
    for ((change, expected), is_compacted) in
        changes.iter().flat_map(|it| [(it, false), (it, true)])
    {
        let (offset, what) = difference(|logs| change(&mut logs[1][1].sample), is_compacted);
        assert!(offset == 2 && what.contains(expected), "{offset}: {what}");
    }
    let (offset, what) = difference(|logs| logs[0].truncate(2), true);
    assert!(offset == 4 && what.contains("the source's log ends"), "{offset}: {what}");
}

#[test]
fn the_tombstone_of_a_transaction_that_never_ends_excuses_nothing() {
    let mut world = World::new(vec![(7, 0, 0, 1, false), (2, 1, 0, 1, true)], usize::MAX, 1);
    world.apply(Event::Clean(0, 5, 5));
    // The commit marker.
    world.logs[1][3].kept.clear();
    assert!(matches!(world.compare(true, 10).0, Err(Finding::Differs { offset: 0, .. })));
}

#[test]
fn a_log_start_that_skips_a_marker_leaves_no_doubt_about_its_transaction() {
    let mut world = World::new(vec![(2, 2, 0, 1, false)], usize::MAX, 1);
    world.apply(Event::Clean(1, 1, 0));
    world.events = vec![Event::Delete(1, 4), Event::Nothing, Event::Nothing];
    assert_eq!(world.compare(true, 1).0, Ok(()));
}

#[test]
fn only_after_a_failback_may_the_source_have_the_mapped_producer_id() {
    let stored = &write(vec![(7, 0, 0, 2, false)])[0];
    let [original, mapped] =
        Which::BOTH.map(|side| Batch::parse(&stored.bytes(side)).unwrap().unwrap().header);
    for has_failed_back in [false, true] {
        let rules = Rules { producer_ids: Some(ids()), has_failed_back, ..RULES };
        assert_eq!(rules.check_headers(&original, &mapped), Ok(()));
        assert_eq!(rules.check_headers(&mapped, &original).is_ok(), has_failed_back);
        assert!(rules.check_headers(&original, &original).is_err());
    }
}
