//! Walks two logs side by side, while both are written to, compacted and deleted from.
//!
//! Batches with the same bytes are not decompressed. In a compacted topic, what only one side has goes
//! into a [`Ledger`]. If that fills up, the walk is made again from there. Before anything that is left in
//! it counts as a difference, both logs are read to their ends for later records of the same key, and the
//! evidence is read a second time: a cleaner may have been at work between two reads.

use std::collections::HashMap;
use std::ops::Range;

use bytes::{Buf, Bytes};

use super::ledger::{Doubts, Key, Ledger, Lone, Role, hash};
use super::pair::{Rules, each_record, merge_records, undecodable};
use super::{Finding, Side, Which};
use crate::batch::records::Record;
use crate::batch::{Batch, Header};

/// As an offset to read until: the end of the log, wherever that is by then.
const MOVING_END: i64 = i64::MAX;
/// How often the reading may arrive where a log has just ended, and find that it goes on.
const LAPS_MAX: u32 = 32;

/// How far a comparison has got.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Coverage {
    /// From the first offset that both sides had.
    pub(super) compared: Option<Range<i64>>,
    /// How many of those a log start passed before their turn came.
    pub(super) overtaken: i64,
    /// The source's offsets when it last answered.
    pub(super) source: Option<Range<i64>>,
    pub(super) has_lone_records: bool,
}

/// A position in one log.
struct Reader {
    rest: Bytes,
    /// Batches that end below it are skipped.
    next: i64,
    /// Those of the latest answer.
    start: i64,
    end: Option<i64>,
    /// Whether the log has said that it has nothing more.
    is_dry: bool,
    laps: u32,
    lap_end: i64,
}

impl Reader {
    fn at(next: i64) -> Self {
        Self {
            rest: Bytes::new(),
            next,
            start: 0,
            end: None,
            is_dry: false,
            laps: 0,
            lap_end: next,
        }
    }

    /// The header of the next batch that starts below `until`.
    async fn peek(&mut self, side: &mut impl Side, until: i64) -> Result<Option<Header>, Finding> {
        loop {
            if let Ok(Some(header)) = Header::parse(&self.rest) {
                if header.last_offset >= self.next {
                    return Ok((header.base_offset < until).then_some(header));
                }
                self.rest.advance(header.size);
                continue;
            }
            let limit = self.end.filter(|_| until == MOVING_END).unwrap_or(until);
            if self.is_dry || self.next >= limit {
                return Ok(None);
            }
            // It lets the side use its buffer again.
            self.rest = Bytes::new();
            let chunk = side.read(self.next).await?;
            if until == MOVING_END && self.next >= self.lap_end {
                (self.laps, self.lap_end) = (self.laps + 1, chunk.end);
            }
            if self.laps > LAPS_MAX {
                let why = "the partition is compacted, and grows about as fast as it is read; raise the throttle";
                return Err(Finding::Unknown(why.into()));
            }
            self.is_dry = chunk.batches.is_empty() && self.next >= chunk.start;
            self.next = self.next.max(chunk.start);
            (self.start, self.end, self.rest) = (chunk.start, Some(chunk.end), chunk.batches);
        }
    }

    /// Takes the batch that has been peeked at. It stays in `rest` until the next peek.
    fn take(&mut self, header: Header) -> Batch<'_> {
        self.next = header.next_offset();
        Batch { header, bytes: &self.rest[..header.size] }
    }

    /// The log's end, if it has turned out to be at or below `offset`.
    fn ends_by(&self, offset: i64) -> Option<i64> {
        self.end.filter(|&end| self.is_dry && end <= offset)
    }
}

/// What one walk makes of the batches that it meets.
struct Round {
    rules: Rules,
    ledger: Ledger,
    /// Records below it are hidden on one side.
    floor: i64,
    /// Where the ledger has filled up.
    resume_at: Option<i64>,
    has_lone_records: bool,
}

impl Round {
    fn follow(&mut self, readers: &[Reader; 2]) {
        self.floor = readers.iter().fold(self.floor, |floor, reader| floor.max(reader.start));
    }

    fn producer(&self, header: &Header, holder: Which) -> Option<i64> {
        (header.is_transactional() && header.producer_id >= 0)
            .then(|| self.rules.producer_of(header, holder))
    }

    fn add_record(
        &mut self,
        record: &Record<'_>,
        producer: Option<i64>,
        holder: Option<Which>,
    ) -> Result<(), Finding> {
        match holder {
            _ if record.offset < self.floor => {}
            None => self.ledger.add(record, producer, Role::Successor),
            Some(holder) if self.rules.is_compacted => {
                self.has_lone_records = true;
                self.ledger.add(record, producer, Role::Lone(holder));
            }
            Some(holder) => {
                let what = format!("only {} has a record there", holder.name());
                return Err(Finding::Differs { offset: record.offset, what });
            }
        }
        Ok(())
    }

    /// Takes the batches that the two sides have at one range of offsets.
    fn add(&mut self, batches: [Option<Batch<'_>>; 2]) -> Result<(), Finding> {
        let is_same = match batches {
            [Some(source), Some(copy)] => {
                self.rules.check_headers(&source.header, &copy.header)?;
                source.has_contents_of(&copy)
            }
            _ => false,
        };
        if is_same && !self.rules.is_compacted {
            return Ok(());
        }
        let filled = batches.map(|batch| batch.filter(|batch| batch.header.record_count > 0));
        let mut holders = Which::BOTH.into_iter().filter_map(|it| Some((it, filled[it as usize]?)));
        let Some((holder, batch)) = holders.next() else { return Ok(()) };
        let (header, other) = (batch.header, holders.next().map(|(_, batch)| batch));
        let (offset, producer) = (header.base_offset, self.producer(&header, holder));
        if self.resume_at.is_none() && self.ledger.len() >= self.rules.keys_max.max(1) {
            (self.resume_at, self.ledger.is_full) = (Some(offset), true);
        }
        // A marker's key is its outcome, and supersedes nothing.
        let is_marker = header.is_control() && self.rules.is_compacted;
        if is_same {
            self.add_successors(batch, producer, Role::Successor)?;
        } else {
            merge_records(filled, |record, holder| match is_marker {
                true => Ok(()),
                false => self.add_record(record, producer, holder),
            })?;
        }
        if other.is_some() && !self.rules.is_compacted {
            let what = "the batches have the same records in different bytes".into();
            return Err(Finding::Differs { offset, what });
        }
        let Some(producer) = producer else { return Ok(()) };
        if header.is_control() {
            return self.add_marker(batch, producer, other.is_none().then(|| holder.other()));
        }
        for side in Which::BOTH.into_iter().filter(|&side| filled[side as usize].is_some()) {
            self.ledger.add_batch(producer, side, offset);
        }
        Ok(())
    }

    fn add_successors(
        &mut self,
        batch: Batch<'_>,
        producer: Option<i64>,
        role: Role,
    ) -> Result<(), Finding> {
        if batch.header.is_control() || !self.ledger.is_watching() {
            return Ok(());
        }
        each_record(batch, |record| self.ledger.add(record, producer, role))
    }

    fn add_marker(
        &mut self,
        batch: Batch<'_>,
        producer: i64,
        lacking: Option<Which>,
    ) -> Result<(), Finding> {
        let outcome = batch.outcome().map_err(|cause| undecodable(&batch.header, &cause))?;
        let offset = batch.header.base_offset;
        outcome.into_iter().for_each(|it| self.ledger.add_marker(producer, offset, it, lacking));
        Ok(())
    }
}

/// Two logs, and what is known of them.
pub(super) struct Comparison<'a, S, C> {
    pub(super) source: &'a mut S,
    pub(super) copy: &'a mut C,
    pub(super) rules: Rules,
    pub(super) coverage: &'a mut Coverage,
}

impl<S: Side, C: Side> Comparison<'_, S, C> {
    /// Compares `offsets`, which the copy has had, as far as both sides still have them.
    pub(super) async fn run(mut self, offsets: Range<i64>) -> Result<(), Finding> {
        let (mut from, mut floor, mut is_first) = (offsets.start, offsets.start, true);
        loop {
            let mut round = Round {
                rules: self.rules,
                ledger: Ledger::default(),
                resume_at: None,
                has_lone_records: false,
                floor,
            };
            self.walk(&mut round, from..offsets.end, is_first).await?;
            self.coverage.has_lone_records |= round.has_lone_records;
            round.ledger.set_tombstones_aside();
            self.read_on(&mut round, offsets.end).await?;
            floor = round.floor;
            self.confirm(round.ledger.into_doubts(), floor).await.map_err(|it| self.weigh(it))?;
            let Some(next) = round.resume_at else { return Ok(()) };
            (from, is_first) = (next, false);
        }
    }

    fn weigh(&self, finding: Finding) -> Finding {
        match finding {
            Finding::Differs { offset, what } if self.rules.has_parted => {
                Finding::Unknown(format!(
                    "at offset {offset}, {what}; a tombstone from after the failover may be the reason"
                ))
            }
            other => other,
        }
    }

    async fn peek(
        &mut self,
        [source, copy]: &mut [Reader; 2],
        until: i64,
    ) -> Result<[Option<Header>; 2], Finding> {
        let first = source.peek(self.source, until).await?;
        self.coverage.source =
            source.end.map(|end| source.start..end).or(self.coverage.source.take());
        Ok([first, copy.peek(self.copy, until).await?])
    }

    /// Only the first walk has to reach the end. A later one is over when its keys are accounted for.
    async fn walk(
        &mut self,
        round: &mut Round,
        Range { start: mut position, end }: Range<i64>,
        is_first: bool,
    ) -> Result<(), Finding> {
        let mut readers = [position; 2].map(Reader::at);
        while position < end
            && (is_first || round.resume_at.is_none() || round.ledger.is_watching())
        {
            let mut heads = self.peek(&mut readers, end).await?;
            round.follow(&readers);
            if round.floor > position {
                let passed = round.floor.min(end) - position;
                self.coverage.overtaken +=
                    if is_first && self.coverage.compared.is_some() { passed } else { 0 };
                position = round.floor;
                readers.iter_mut().for_each(|reader| reader.next = reader.next.max(position));
                continue;
            }
            let [source, copy] = &mut readers;
            if copy.ends_by(end - 1).is_some() {
                return Err(Finding::Unknown("the copy has been cut meanwhile".into()));
            } else if let Some(offset) = heads[1].and_then(|head| source.ends_by(head.last_offset))
            {
                let what = "the source's log ends there, and the copy goes on".into();
                return Err(Finding::Differs { offset, what });
            }
            // A batch that ends before the other starts is on its own.
            let last = heads.iter().flatten().map(|head| head.last_offset).min().unwrap_or(end - 1);
            heads = heads.map(|head| head.filter(|head| head.base_offset <= last));
            round.add([heads[0].map(|it| source.take(it)), heads[1].map(|it| copy.take(it))])?;
            if is_first {
                self.coverage.compared.get_or_insert(position..position).end = end.min(last + 1);
            }
            position = last + 1;
        }
        Ok(())
    }

    /// Reads both logs past the common point, for as long as that can account for a lone record.
    async fn read_on(&mut self, round: &mut Round, from: i64) -> Result<(), Finding> {
        let mut readers = [from; 2].map(Reader::at);
        while round.ledger.is_watching() {
            let heads = self.peek(&mut readers, MOVING_END).await?;
            round.follow(&readers);
            let heads =
                Which::BOTH.into_iter().filter_map(|side| Some((side, heads[side as usize]?)));
            let Some((side, header)) = heads.min_by_key(|(_, head)| head.base_offset) else {
                break;
            };
            let is_copied = side == Which::Copy
                || (!self.rules.has_parted && readers[1].end > Some(header.last_offset));
            let (batch, producer) =
                (readers[side as usize].take(header), round.producer(&header, side));
            match producer.filter(|_| header.is_control()) {
                Some(producer) => round.add_marker(batch, producer, None)?,
                None if is_copied => round.add_successors(batch, producer, Role::Successor)?,
                None => round.add_successors(batch, producer, Role::Uncopied)?,
            }
        }
        Ok(())
    }

    /// The first thing that `find` sees in a record at `offsets`, which comes with its batch's header.
    async fn search<T>(
        &mut self,
        side: Which,
        offsets: Option<Range<i64>>,
        mut find: impl FnMut(&Header, &Record<'_>) -> Option<T>,
    ) -> Result<Option<T>, Finding> {
        let Some(offsets) = offsets else { return Ok(None) };
        let (mut reader, mut found) = (Reader::at(offsets.start), None);
        while found.is_none() {
            let head = match side {
                Which::Source => reader.peek(self.source, offsets.end).await?,
                Which::Copy => reader.peek(self.copy, offsets.end).await?,
            };
            let Some(header) = head else { break };
            let from = offsets.start.max(reader.start);
            each_record(reader.take(header), |record| {
                if found.is_none() && record.offset >= from && !header.is_control() {
                    found = find(&header, record);
                }
            })?;
        }
        Ok(found)
    }

    /// Fails with the first doubt whose evidence is still there.
    async fn confirm(&mut self, mut doubts: Doubts, floor: i64) -> Result<(), Finding> {
        // What would have accounted for them may have been skipped with the log start.
        doubts.lone.retain(|_, lone| lone.offset >= floor);
        doubts.unmarked.retain(|unmarked| unmarked.batch >= floor);
        let mut found = Vec::new();
        for side in Which::BOTH {
            found.extend(self.confirm_lone(side, &mut doubts.lone).await?);
            let unmarked = doubts.unmarked.iter().filter(|it| it.side == side);
            let markers: HashMap<_, _> = unmarked.map(|it| (it.batch, it.marker)).collect();
            let marker = self.search(side, span(markers.keys().copied()), |header, _| {
                let what = format!(
                    "{} lacks the marker there, and has its transaction's batch at offset {}",
                    side.name(),
                    header.base_offset
                );
                markers.get(&header.base_offset).map(|&offset| (offset, what))
            });
            found.extend(marker.await?);
        }
        for side in Which::BOTH {
            let is_lacked = |lone: &&Lone| lone.is_tombstone && lone.holder != side;
            let tombstones = doubts.lone.values().filter(is_lacked).map(|lone| lone.offset);
            let older = self.search(side, tombstones.max().map(|end| floor..end), |_, record| {
                let lone = doubts.lone.get(&hash(record.key?)).filter(is_lacked)?;
                (record.offset < lone.offset && record.value.is_some()).then(|| {
                    let (name, offset) = (side.name(), record.offset);
                    (lone.offset, format!("{name} lacks the tombstone there, and has its key's value at offset {offset}"))
                })
            });
            found.extend(older.await?);
        }
        found
            .into_iter()
            .min()
            .map_or(Ok(()), |(offset, what)| Err(Finding::Differs { offset, what }))
    }

    /// The first lone value that `side` still has. It forgets the tombstones of transactions that are gone
    /// by now, since those may have been aborted.
    async fn confirm_lone(
        &mut self,
        side: Which,
        lone: &mut HashMap<Key, Lone>,
    ) -> Result<Option<(i64, String)>, Finding> {
        let is_open = |it: &Lone| it.holder == side && (!it.is_tombstone || it.is_transactional);
        let offsets = span(lone.values().filter(|it| is_open(it)).map(|it| it.offset));
        let value = self.search(side, offsets, |_, record| {
            let known = lone.get_mut(&hash(record.key?))?;
            (is_open(known) && known.offset == record.offset).then_some(())?;
            known.is_transactional = false;
            (!known.is_tombstone).then_some(record.offset)
        });
        let value = value.await?;
        lone.retain(|_, it| !is_open(it));
        let what = format!(
            "only {} has the record there, and compaction does not account for that",
            side.name()
        );
        Ok(value.map(|offset| (offset, what)))
    }
}

/// The smallest range that has all of `offsets`.
fn span(offsets: impl Iterator<Item = i64>) -> Option<Range<i64>> {
    let ranges = offsets.map(|offset| offset..offset + 1);
    ranges.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
}
