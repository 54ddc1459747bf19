//! The one place that decides whether a follower's log may be shortened. There is no I/O.
//!
//! A follower does as it is told, even below its high watermark. So a node that knows too little of a
//! partition could wipe every replica with one answer. Here, an answer that cuts is given only after a
//! look at the follower's own log, and only if all that it loses is uncommitted or void by an [`Order`].

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::log::Outline;

/// A stock replica's log, as it describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Replica {
    pub outline: Outline,
    pub high_watermark: i64,
}

/// A cut that an operator has allowed, and whose records are saved. It is stored before it is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    /// What lies from here on is void,
    pub end: i64,
    /// in a log that has nothing of this leader epoch or a later one.
    pub epoch: i32,
}

/// Where a follower asks to go on.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    /// Its log start.
    pub start: i64,
    pub offset: i64,
    pub last_epoch: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Its log is a prefix of ours.
    Serve,
    /// All that it has is below the log start, where it must start anew.
    Restart,
    /// It must cut its log at `end`. Naming its own last epoch makes it cut exactly there.
    Cut { epoch: i32, end: i64 },
    /// Ask again with a survey of its log.
    Survey,
    /// It has all of our log, and committed records beyond it.
    Relearn,
    /// It has committed records from this offset on that ours lacks. It gets no answer.
    Hold { from: i64 },
}

/// The epoch of a log's last record, and its end.
fn rank(log: &Outline) -> (Option<i32>, i64) {
    let last = log.epochs.ranges(log.end).rfind(|(_, offsets)| !offsets.is_empty());
    (last.map(|(epoch, _)| epoch).filter(|_| log.start < log.end), log.end)
}

/// `log` without what `orders` make void.
pub fn valid_part(log: &Outline, orders: &[Order]) -> Outline {
    // Retention leaves an empty log the epoch of its last record.
    let last_epoch = rank(log).0.or(log.epochs.latest());
    let binding = orders.iter().filter(|order| last_epoch < Some(order.epoch));
    let mut valid = log.clone();
    if let Some(end) = binding.map(|order| order.end).min().filter(|&end| end < log.end) {
        (valid.start, valid.end) = (log.start.min(end), end);
        valid.epochs.forget_from(end);
    }
    valid
}

/// Whether `log` has all that `other` has below `offset`, or has deleted it.
fn reaches(log: &Outline, other: &Outline, offset: i64) -> bool {
    let hidden = log.start.max(other.start);
    offset <= log.end && (offset <= hidden || common_end(log, other) >= Some(offset))
}

/// The replica to go on from, with its valid part. `replicas` must include all of `isr` or, if that is
/// empty, all that there are.
pub fn reference(
    replicas: &[(i32, Replica)],
    isr: &[i32],
    orders: &[Order],
) -> Option<(i32, Outline)> {
    struct Candidate {
        id: i32,
        log: Outline,
        committed: i64,
        is_whole: bool,
    }
    let candidate = |(id, replica): &(i32, Replica)| {
        let log = valid_part(&replica.outline, orders);
        Candidate {
            id: *id,
            committed: replica.high_watermark.min(log.end),
            is_whole: log == replica.outline,
            log,
        }
    };
    let all: Vec<_> = replicas.iter().map(candidate).collect();
    // Kafka commits records of an earlier epoch, so a deposed leader's last epoch can be the highest of all.
    let electable = all.iter().filter(|one| isr.is_empty() || isr.contains(&one.id));
    let surest = electable.clone().max_by_key(|one| one.committed)?;
    let complete = electable.filter(|one| reaches(&one.log, &surest.log, surest.committed));
    let best = complete.max_by_key(|one| (rank(&one.log), one.is_whole, -one.log.start))?;
    // A power cut can take from the whole ISR what another replica still has.
    let further = all
        .iter()
        .filter(|one| one.committed > best.log.end && reaches(&one.log, &best.log, best.log.end));
    let chosen = further.max_by_key(|one| one.committed).unwrap_or(best);
    Some((chosen.id, chosen.log.clone()))
}

/// The offset up to which two logs have the same records. One epoch has one leader, so logs that share
/// an epoch at an offset share all before it.
fn common_end(ours: &Outline, theirs: &Outline) -> Option<i64> {
    let mut epochs =
        theirs.epochs.ranges(theirs.end).rev().filter(|(_, offsets)| !offsets.is_empty());
    epochs.find_map(|(epoch, offsets)| Some(ours.end_of_epoch(epoch)?.min(offsets.end)))
}

/// What to tell a follower at `position`. `theirs` is its log, if that has been surveyed.
pub fn judge(
    ours: &Outline,
    orders: &[Order],
    position: Position,
    theirs: Option<&Replica>,
) -> Verdict {
    let Position { start, offset, last_epoch } = position;
    if offset < ours.start {
        return Verdict::Restart;
    }
    // An empty log fits anywhere.
    let epoch_end = if start == offset {
        Some(ours.end)
    } else {
        last_epoch.and_then(|epoch| ours.end_of_epoch(epoch))
    };
    let is_void = orders.iter().any(|order| last_epoch < Some(order.epoch) && offset > order.end);
    if (start, offset) == (ours.start, ours.start) || (Some(offset) <= epoch_end && !is_void) {
        return Verdict::Serve;
    }
    let Some(theirs) = theirs.filter(|theirs| theirs.outline.end == offset) else {
        return Verdict::Survey;
    };
    let valid = valid_part(&theirs.outline, orders);
    let end = common_end(ours, &valid).unwrap_or(if valid.start <= ours.end {
        valid.start
    } else {
        ours.start
    });
    let first_lost = end.max(valid.start).max(ours.start);
    let committed = theirs.high_watermark.min(valid.end);
    if first_lost >= committed {
        Verdict::Cut { epoch: last_epoch.unwrap_or(0), end }
    } else if committed > ours.end && reaches(&valid, ours, ours.end) {
        Verdict::Relearn
    } else {
        Verdict::Hold { from: first_lost }
    }
}

/// The log start to tell a follower that is served at `offset`. It deletes all below it, and stops for
/// good if that is above its high watermark or its end.
pub fn log_start(start: i64, high_watermark: i64, offset: i64) -> i64 {
    start.min(high_watermark).min(offset)
}

/// The start and end to tell a follower that asks ListOffsets. It cuts its log at a lower end, and
/// empties it for a higher start, so only one that [`judge`] has told to restart at `offset` is told.
pub fn restart_range(ours: &Outline, restarting_at: Option<i64>) -> Option<(i64, i64)> {
    restarting_at.filter(|&offset| offset < ours.start).map(|_| (ours.start, ours.end))
}
