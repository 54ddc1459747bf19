//! A model of a stock broker's replica, for the guard's tests and the simulation. It does as it is told.

use super::guard::{Position, Replica};
use crate::log::Outline;

/// A record's epoch, and a number that tells it from others.
pub type Record = (i32, usize);

#[derive(Clone, Debug, Default)]
pub struct StockLog {
    /// By offset. Those below `start` mean nothing.
    pub records: Vec<Record>,
    pub start: usize,
    pub high_watermark: usize,
    /// The epoch in which it has led without writing.
    pub empty_epoch: Option<i32>,
}

impl StockLog {
    /// An empty log at `start`.
    pub fn starting_at(start: usize) -> Self {
        Self { records: vec![(-1, 0); start], start, high_watermark: start, empty_epoch: None }
    }

    pub fn outline(&self) -> Outline {
        let mut outline = Outline {
            start: self.start as i64,
            end: self.records.len() as i64,
            ..Outline::default()
        };
        let visible = (0..).zip(&self.records).skip(self.start);
        visible.for_each(|(offset, &(epoch, _))| outline.epochs.assign(epoch, offset));
        self.empty_epoch.inspect(|&epoch| outline.epochs.assign(epoch, outline.end));
        outline
    }

    pub fn replica(&self) -> Replica {
        Replica { outline: self.outline(), high_watermark: self.high_watermark as i64 }
    }

    /// Where it fetches from.
    pub fn position(&self) -> Position {
        let Outline { start, end, epochs } = self.outline();
        Position { start, offset: end, last_epoch: epochs.latest() }
    }

    pub fn cut(&mut self, end: usize) {
        self.records.truncate(end);
        (self.start, self.empty_epoch) = (self.start.min(end), None);
        self.high_watermark = self.high_watermark.min(end);
    }

    pub fn append(&mut self, records: &[Record]) {
        self.records.extend(records);
        self.empty_epoch = self.empty_epoch.filter(|_| records.is_empty());
    }

    /// Takes a leader's answer. Kafka's follower stops for good at a start above its high watermark.
    pub fn take(&mut self, records: &[Record], high_watermark: usize, start: usize) {
        self.append(records);
        self.high_watermark = high_watermark.min(self.records.len());
        assert!(start <= self.high_watermark, "a follower is told a log start that stops it");
        self.start = self.start.max(start);
    }

    /// Gets up to `count` records from a stock leader, after cutting what that lacks.
    pub fn follow(&mut self, leader: &Self, count: usize) {
        self.cut(self.common_end(leader));
        if self.start == self.records.len() {
            self.cut(self.start.min(leader.start));
        }
        let end = (self.records.len() + count).max(leader.start).min(leader.records.len());
        self.start = self.start.max(leader.start);
        self.records = leader.records[..end].to_vec();
    }

    pub fn common_end(&self, other: &Self) -> usize {
        let hidden = self.start.max(other.start).min(self.records.len()).min(other.records.len());
        let pairs = self.records.iter().zip(&other.records).skip(hidden);
        hidden + pairs.take_while(|(one, other)| one == other).count()
    }

    /// The records from the offset `from` on that were committed `before`, and are gone now.
    pub fn losses(&self, before: &Self, from: usize) -> Vec<(usize, Record)> {
        let committed = before.start.max(from)..before.high_watermark;
        let all = committed.map(|offset| (offset, before.records[offset]));
        all.filter(|(at, record)| *at < self.start || self.records.get(*at) != Some(record))
            .collect()
    }
}
