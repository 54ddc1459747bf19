//! Copies group offsets, and never lets them run ahead of the data.
//!
//! An application commits its input after it has written its output. If the commit were copied and the
//! output not, a failover would skip that work for good. So offsets that have been read wait in a
//! [`Ledger`] until every partition is complete as of a later time.

mod absences;
mod read;

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

pub use absences::{Absences, REVIEWS};
pub use read::GroupReader;

use crate::destination::{Commit, Held, OffsetKey};
use crate::log::Bounds;

/// Past this many, two readings are joined, where that leaves the smallest gap in time.
const PENDING_MAX: usize = 32;
/// The same past this many commits in all of them.
const PENDING_COMMITS_MAX: usize = 2_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceCommit {
    pub offset: i64,
    pub metadata: String,
}

/// The commits that one broker has taken since it was last asked.
#[derive(Debug)]
pub struct Reading {
    /// Every commit from before this time is in an earlier reading.
    pub since: Option<Instant>,
    /// No commit here was made after this time.
    pub finished: Instant,
    pub changes: HashMap<OffsetKey, SourceCommit>,
}

/// The source's commits that the destination does not have yet. There is no I/O.
#[derive(Default)]
pub struct Ledger {
    pending: VecDeque<Reading>,
    /// Those that may be written.
    pub due: HashMap<OffsetKey, SourceCommit>,
}

impl Ledger {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.due.is_empty()
    }

    pub fn push(&mut self, reading: Reading) {
        if reading.changes.is_empty() {
            return;
        }
        self.pending.insert(
            self.pending.partition_point(|known| known.finished <= reading.finished),
            reading,
        );
        let commits: usize = self.pending.iter().map(|reading| reading.changes.len()).sum();
        if self.pending.len() > if commits > PENDING_COMMITS_MAX { 2 } else { PENDING_MAX } {
            let gap = |at: &usize| self.pending[at + 1].finished - self.pending[at - 1].finished;
            // The oldest stays as it is, or a copy that always lags would never reach it.
            let at = (1..self.pending.len() - 1).min_by_key(gap).expect("there are many");
            let later = self.pending.remove(at + 1).expect("it has just been looked at");
            let earlier = &mut self.pending[at];
            earlier.changes.extend(later.changes);
            (earlier.since, earlier.finished) = (earlier.since.min(later.since), later.finished);
        }
    }

    /// Makes due what was read up to `complete_at`, when the copy last had everything.
    pub fn release(&mut self, complete_at: Instant) {
        while let Some(reading) =
            self.pending.pop_front_if(|reading| reading.finished <= complete_at)
        {
            self.due.extend(reading.changes);
        }
    }

    /// Makes the newest commits due for some keys, whatever the copy lacks.
    pub fn release_latest(&mut self, wanted: impl Fn(&OffsetKey) -> bool) {
        self.pending
            .iter_mut()
            .for_each(|reading| self.due.extend(reading.changes.extract_if(|key, _| wanted(key))));
    }

    /// If commits are held back: the time up to which none is, if there is such a time.
    pub fn held_since(&self) -> Option<Option<Instant>> {
        self.pending.iter().map(|reading| reading.since).min()
    }
}

/// What to do about one commit of the source.
#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    pub write: Option<Commit>,
    /// Whether it has to be looked at again.
    pub again: bool,
}

/// `log` is the partition's copy, if that has been started.
pub fn plan(source: &SourceCommit, held: &Held, log: Option<Bounds>) -> Step {
    let Some(log) = log.filter(|_| !held.live) else { return Step { write: None, again: true } };
    let commit = Commit::mirrored(source.offset.clamp(log.start, log.end), source.metadata.clone());
    let is_news = match &held.commit {
        Some(known) if held.expires && known.offset == commit.offset => true,
        Some(known) if known.mirrored => *known != commit,
        Some(known) => known.offset < commit.offset,
        None => true,
    };
    Step { write: is_news.then_some(commit), again: source.offset > log.end }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::id::TopicPartition;

    fn source(offset: i64) -> SourceCommit {
        SourceCommit { offset, metadata: String::new() }
    }

    fn step(offset: i64, known: Option<(i64, bool)>, live: bool) -> (Option<i64>, bool) {
        let commit = known.map(|(offset, mirrored)| Commit {
            mirrored,
            ..Commit::mirrored(offset, String::new())
        });
        let step = plan(
            &source(offset),
            &Held { commit, live, ..Held::default() },
            Some(Bounds { start: 10, end: 50, ..Bounds::default() }),
        );
        (step.write.map(|commit| commit.offset), step.again)
    }

    #[test]
    fn a_commit_is_clamped_and_again_as_the_copy_grows() {
        assert_eq!(
            [step(5, None, false), step(70, None, false), step(70, Some((50, true)), false)],
            [(Some(10), false), (Some(50), true), (None, true)]
        );
    }

    #[test]
    fn only_the_mirrors_own_commits_are_rewound_and_live_groups_are_left_alone() {
        assert_eq!(
            [
                step(20, Some((30, true)), false).0,
                step(20, Some((30, false)), false).0,
                step(40, Some((30, false)), false).0
            ],
            [Some(20), None, Some(40)]
        );
        assert_eq!(step(40, Some((30, true)), true), (None, true));
    }

    #[test]
    fn nothing_is_released_that_was_read_after_the_copy_was_complete() {
        let (mut ledger, start) = (Ledger::default(), Instant::now());
        let key = OffsetKey {
            group: "g".into(),
            partition: TopicPartition { topic: "t".into(), partition: 0 },
        };
        let at = |second: i64| start + Duration::from_secs(second as u64);
        (1..=1000).for_each(|second| {
            ledger.push(Reading {
                since: None,
                finished: at(second),
                changes: [(key.clone(), source(second))].into(),
            })
        });
        assert_eq!(ledger.pending.len(), PENDING_MAX);
        for second in [1, 400, 1000] {
            ledger.release(at(second));
            assert!((second - 100..=second).contains(&ledger.due[&key].offset));
        }
    }
}
