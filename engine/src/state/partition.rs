//! The life of one mirrored partition.
//!
//! ```text
//! UNKNOWN -> PREPARING -> MIRRORING <-> PAUSED        these three -> FAILED -> PREPARING
//! any of these -> STOPPING -> STOPPED -> PREPARING    only STOPPED takes writes
//! ```
//!
//! [`PartitionRecord::after`] is the one place that says which moves are legal. What a source does
//! that can pass, such as being down, is no event here: the partition stays MIRRORING.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::protocol::admin::Cut;

/// Past this many, the oldest lost ranges are joined into one.
const LOST_RANGES_MAX: usize = 100;

/// Where a partition is in the life of a mirror.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum PartitionState {
    /// There is no record of it.
    #[default]
    Unknown,
    /// Its log is being made ready, and cut if it has to be.
    Preparing,
    /// It is being copied, or retried after an error that can pass.
    Mirroring,
    /// An operator has paused it.
    Paused,
    /// It is being failed over.
    Stopping,
    /// It has been failed over, and takes writes.
    Stopped,
    /// It needs an operator. Its data is kept.
    Failed,
}

impl fmt::Display for PartitionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// Where a new copy starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StartFrom {
    /// At the source's log start.
    #[default]
    Earliest,
    /// At the source's log end.
    Latest,
    /// At the first record with this timestamp or a later one, in milliseconds since 1970.
    Time(u64),
}

/// A transaction that a failover has aborted. The source may have committed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AbortedTransaction {
    /// The producer's ID on the source.
    pub producer_id: i64,
    /// The offset of its first record in the partition.
    pub first_offset: i64,
}

/// Offsets that the source deleted before they were copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LostRange {
    /// The first lost offset.
    pub from: i64,
    /// The offset after the last lost one.
    pub to: i64,
}

/// What `recover` has to do about a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Remedy {
    Retry,
    CutAt(i64),
    CopyAfresh,
    /// The source is another cluster or topic. Retry if the old one is back, or else copy afresh.
    CheckSource,
}

impl Remedy {
    pub fn because(self, reason: impl ToString) -> Failure {
        Failure { reason: reason.to_string(), remedy: self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    pub remedy: Remedy,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = match self.remedy {
            Remedy::Retry => "`recover` tries again",
            Remedy::CutAt(_) => "`recover --truncate` saves the rest and goes on",
            Remedy::CopyAfresh | Remedy::CheckSource => {
                "`recover --truncate` saves the copy and makes a new one"
            }
        };
        write!(f, "{}; {advice}", self.reason)
    }
}

/// A cut that PREPARING has to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CutOrder {
    /// Where the log ends afterwards. `None` empties it.
    pub end: Option<i64>,
    /// The source's epoch of the last record that stays, unless the log knows it already.
    pub source_epoch: Option<i32>,
    /// Whether it was ordered without `--truncate`, and so fails the partition if it would take a record.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spares_records: bool,
}

impl CutOrder {
    pub const EVERYTHING: Self = Self::at(None);

    pub const fn at(end: Option<i64>) -> Self {
        Self { end, source_epoch: None, spares_records: false }
    }
}

/// What a failover has decided. It is stored once, before the log is touched.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Handover {
    pub last_mirrored_offset: Option<i64>,
    pub known_lag: Option<i64>,
    pub last_contact_age_ms: Option<u64>,
    pub aborted_transactions: Vec<AbortedTransaction>,
    pub cut: Option<Cut>,
}

/// What can happen to a partition.
#[derive(Clone, Debug)]
pub enum Event {
    /// It joins a mirror. `failovers` have been between the two clusters so far.
    Add {
        start: Option<i64>,
        cut: Option<CutOrder>,
        failovers: u32,
    },
    Prepared,
    Pause,
    Resume,
    /// The source's retention has passed the end of the copy.
    Overtaken(Range<i64>),
    Fail(Failure),
    Recover(Option<CutOrder>),
    /// A failover, or the deletion of the source's topic.
    Stop,
    Decided(Handover),
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PartitionRecord {
    pub state: PartitionState,
    /// Where the copy starts, if not at the source's log start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<i64>,
    pub failovers: u32,
    /// A cut that has been ordered and may not have been made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut: Option<CutOrder>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// What the last verification has found wrong with the copy. It stops nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub difference: Option<Failure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handover: Option<Handover>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<LostRange>,
}

impl PartitionRecord {
    /// The record after `event`, or `None` if the event means nothing in this state.
    pub fn after(&self, event: Event) -> Option<Self> {
        use PartitionState::{Failed, Mirroring, Paused, Preparing, Stopped, Stopping, Unknown};
        let to = |state| Self { state, failure: None, ..self.clone() };
        Some(match (self.state, event) {
            (Unknown | Stopped, Event::Add { start, cut, failovers }) => {
                Self { state: Preparing, start, failovers, cut, ..Self::default() }
            }
            (Preparing, Event::Prepared) => Self { cut: None, ..to(Mirroring) },
            (Mirroring, Event::Pause) => to(Paused),
            (Paused, Event::Resume) => to(Mirroring),
            (Mirroring, Event::Overtaken(offsets)) => self.clone().with_loss(offsets),
            (Preparing | Mirroring | Paused, Event::Fail(failure)) => {
                Self { failure: Some(failure), ..to(Failed) }
            }
            (Failed, Event::Recover(Some(CutOrder::EVERYTHING))) => Self {
                state: Preparing,
                failovers: self.failovers,
                cut: Some(CutOrder::EVERYTHING),
                ..Self::default()
            },
            (Failed, Event::Recover(cut)) => {
                let allowed = self.cut.map(|own| CutOrder {
                    spares_records: own.spares_records && cut.is_none(),
                    ..own
                });
                Self { cut: allowed.or(cut), ..to(Preparing) }
            }
            (Unknown | Preparing | Mirroring | Paused | Failed, Event::Stop) => to(Stopping),
            (Stopping, Event::Decided(handover)) if self.handover.is_none() => {
                Self { handover: Some(handover), ..self.clone() }
            }
            (Stopping, Event::Stopped) if self.handover.is_some() => {
                Self { cut: None, ..to(Stopped) }
            }
            _ => return None,
        })
    }

    /// A loss that is reported again after a crash is not counted twice.
    fn with_loss(mut self, offsets: Range<i64>) -> Self {
        match self.lost.last_mut() {
            Some(last) if (last.from..=last.to).contains(&offsets.start) => {
                last.to = last.to.max(offsets.end)
            }
            _ => self.lost.push(LostRange { from: offsets.start, to: offsets.end }),
        }
        if self.lost.len() > LOST_RANGES_MAX {
            self.lost[0].from = self.lost.remove(0).from;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::PartitionState::*;
    use super::*;

    const STATES: [PartitionState; 7] =
        [Unknown, Preparing, Mirroring, Paused, Stopping, Stopped, Failed];

    fn moves(event: Event) -> Vec<(PartitionState, PartitionState)> {
        let after = |state| {
            Some((
                state,
                PartitionRecord { state, ..Default::default() }.after(event.clone())?.state,
            ))
        };
        STATES.into_iter().filter_map(after).collect()
    }

    #[test]
    fn only_the_moves_of_the_diagram_are_legal() {
        let add = Event::Add { start: None, cut: None, failovers: 0 };
        assert_eq!(moves(add), [(Unknown, Preparing), (Stopped, Preparing)]);
        assert_eq!(moves(Event::Prepared), [(Preparing, Mirroring)]);
        assert_eq!(
            (moves(Event::Pause), moves(Event::Resume)),
            (vec![(Mirroring, Paused)], vec![(Paused, Mirroring)])
        );
        assert_eq!(moves(Event::Overtaken(1..2)), [(Mirroring, Mirroring)]);
        assert_eq!(
            moves(Event::Fail(Remedy::Retry.because(""))),
            [Preparing, Mirroring, Paused].map(|from| (from, Failed))
        );
        assert_eq!(moves(Event::Recover(None)), [(Failed, Preparing)]);
        assert_eq!(
            moves(Event::Stop),
            [Unknown, Preparing, Mirroring, Paused, Failed].map(|from| (from, Stopping))
        );
    }

    #[test]
    fn a_failover_decides_once_and_before_it_ends() {
        let stopping = PartitionRecord::default().after(Event::Stop).unwrap();
        assert_eq!(stopping.after(Event::Stopped), None);
        let decided = stopping.after(Event::Decided(Handover::default())).unwrap();
        assert_eq!(decided.after(Event::Decided(Handover::default())), None);
        assert_eq!(decided.after(Event::Stopped).unwrap().state, Stopped);
    }

    #[test]
    fn a_loss_that_is_reported_twice_counts_once() {
        let record = [5..9, 5..12, 20..21]
            .into_iter()
            .fold(PartitionRecord::default(), PartitionRecord::with_loss);
        assert_eq!(record.lost, [LostRange { from: 5, to: 12 }, LostRange { from: 20, to: 21 }]);
    }
}
