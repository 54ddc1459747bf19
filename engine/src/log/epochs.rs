//! Which leader epoch each range of offsets was written in. Follows Kafka's `LeaderEpochFileCache`.

use std::fmt::Write;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The greatest known epoch that is not above the one asked for, and the offset that follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpochEnd {
    pub epoch: i32,
    pub end_offset: i64,
}

/// Epochs with their first offsets. In a log's own history the epochs rise too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochHistory(Vec<(i32, i64)>);

impl EpochHistory {
    pub fn latest(&self) -> Option<i32> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    /// The latest epoch, with its first offset.
    pub(super) fn last(&self) -> Option<(i32, i64)> {
        self.0.last().copied()
    }

    /// Each epoch with its offsets, in a log that ends at `end_offset`.
    pub fn ranges(&self, end_offset: i64) -> impl DoubleEndedIterator<Item = (i32, Range<i64>)> {
        let end = move |at: usize| self.0.get(at + 1).map_or(end_offset, |&(_, start)| start);
        self.0.iter().enumerate().map(move |(at, &(epoch, start))| (epoch, start..end(at)))
    }

    /// The offsets of `epoch`, if there are any.
    pub fn range_of(&self, epoch: i32, end_offset: i64) -> Option<Range<i64>> {
        let found = self.ranges(end_offset).rfind(|&(known, _)| known == epoch);
        found.map(|(_, range)| range).filter(|range| !range.is_empty())
    }

    /// The first offset in an epoch above `epoch`.
    pub fn start_after(&self, epoch: Option<i32>) -> Option<i64> {
        self.0.iter().find(|&&(known, _)| Some(known) > epoch).map(|&(_, start)| start)
    }

    /// Notes that `offset` and all after it is written in `epoch`.
    pub fn assign(&mut self, epoch: i32, offset: i64) {
        if self.latest() != Some(epoch) {
            while self.0.pop_if(|&mut (_, start)| start >= offset).is_some() {}
            self.0.push((epoch, offset));
        }
    }

    pub(super) fn at(&self, offset: i64) -> Option<i32> {
        self.0[..self.0.partition_point(|&(_, start)| start <= offset)]
            .last()
            .map(|&(epoch, _)| epoch)
    }

    /// Where `epoch` ends in a log that is now in epoch `current` and ends at `end_offset`.
    pub fn end_of(&self, epoch: i32, current: i32, end_offset: i64) -> Option<EpochEnd> {
        if !(0..=current).contains(&epoch) {
            return None;
        }
        let (earlier, later) =
            self.0.split_at(self.0.partition_point(|&(known, _)| known <= epoch));
        Some(EpochEnd {
            epoch: earlier.last().filter(|_| epoch < current).map_or(epoch, |&(known, _)| known),
            end_offset: later.first().map_or(end_offset, |&(_, start)| start),
        })
    }

    /// Forgets the epochs that start at `offset` or later.
    pub fn forget_from(&mut self, offset: i64) {
        self.0.retain(|&(_, start)| start < offset);
    }

    /// The first offset that is known to be in an epoch above `epoch`, if anything before it is known
    /// not to be.
    pub(super) fn first_after(&self, epoch: i32, end_offset: i64) -> Option<i64> {
        let later = self.0.iter().position(|&(known, _)| known > epoch).unwrap_or(self.0.len());
        (later > 0).then(|| self.0.get(later).map_or(end_offset, |&(_, start)| start))
    }

    /// Forgets the epochs that ended before `offset`.
    pub(super) fn forget_before(&mut self, offset: i64) {
        self.0.drain(..self.0.partition_point(|&(_, start)| start < offset).saturating_sub(1));
    }

    /// The text of `leader-epoch-checkpoint`.
    pub(super) fn to_kafka_text(&self) -> String {
        self.0.iter().fold(format!("0\n{}\n", self.0.len()), |mut text, (epoch, start)| {
            let _ = writeln!(text, "{epoch} {start}");
            text
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn epochs_end_where_kafka_says() {
        let history = EpochHistory(vec![(2, 10), (5, 20)]);
        let end = |epoch| history.end_of(epoch, 9, 30).map(|end| (end.epoch, end.end_offset));
        let expected =
            [None, Some((1, 10)), Some((2, 20)), Some((2, 20)), Some((5, 30)), Some((9, 30)), None];
        assert_eq!([-1, 1, 2, 4, 7, 9, 10].map(end), expected);
    }

    #[test]
    fn the_epoch_of_the_last_hidden_record_is_kept() {
        let mut history = EpochHistory(vec![(1, 0), (2, 10), (5, 20)]);
        history.forget_before(20);
        assert_eq!([9, 19, 20].map(|offset| history.at(offset)), [None, Some(2), Some(5)]);
    }
}
