//! What must hold for every history. Each check is a pure function that names the first violation.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use crate::history::{History, Outcome, Write};

type Verdict = Result<(), String>;
type Check = fn(&History) -> Verdict;

const CHECKS: [(&str, Check); 9] = [
    ("one value for each offset", one_value_for_each_offset),
    ("one offset for each value", one_offset_for_each_value),
    ("no write missing", no_write_missing),
    ("no aborted read", no_aborted_read),
    ("no needless abort", no_needless_abort),
    ("promote loses nothing", promote_loses_nothing),
    ("no hung reader", no_hung_reader),
    ("no write to a mirror", no_write_to_a_mirror),
    ("no group offset ahead", no_group_offset_ahead),
];

/// The name of each check that fails, with what it has found.
pub fn violations(history: &History) -> Vec<(&'static str, String)> {
    CHECKS.iter().filter_map(|&(name, check)| Some((name, check(history).err()?))).collect()
}

fn verdict(violation: Option<String>) -> Verdict {
    violation.map_or(Ok(()), Err)
}

/// Where writers and readers have seen each value: the log that it stems from, a partition and an offset.
fn places(history: &History) -> impl Iterator<Item = (u64, (usize, usize, i64))> {
    let writes = history.writes.iter();
    let written = writes
        .filter_map(|(&value, write)| Some((write.log, write.partition, write.offset?, value)));
    written.chain(history.reads()).map(|(log, partition, offset, value)| {
        (value, (history.origin(log, partition, offset), partition, offset))
    })
}

fn one_value_for_each_offset(history: &History) -> Verdict {
    let mut values = BTreeMap::new();
    verdict(places(history).find_map(|(value, place)| {
        let other = values.insert(place, value).filter(|&other| other != value)?;
        Some(format!("(log, partition, offset) {place:?} holds both {other} and {value}"))
    }))
}

/// This also finds a record that a failback should have cut, since it is then in two logs.
fn one_offset_for_each_value(history: &History) -> Verdict {
    let mut known = BTreeMap::new();
    let twice = places(history).find_map(|(value, place @ (log, partition, _))| {
        let write = history.writes.get(&value);
        if write.is_none_or(|write| (write.log, write.partition) != (log, partition)) {
            return Some(format!("{value} is at {place:?}, and was written as {write:?}"));
        }
        let other = known.insert(value, place).filter(|&other| other != place)?;
        Some(format!("{value} is at (log, partition, offset) {other:?} and {place:?}"))
    });
    let backward = history.readings.iter().find_map(|(reader, reading)| {
        let pair = reading.records.windows(2).find(|pair| pair[0].0 >= pair[1].0)?;
        Some(format!("the reader {reader:?} has gone from offset {} to {}", pair[0].0, pair[1].0))
    });
    verdict(twice.or(backward))
}

/// What was acknowledged, or read by anybody, is read by each reader that passes its offset. Only a
/// failover's report excuses that: with its last mirrored offset, or with an aborted transaction.
fn no_write_missing(history: &History) -> Verdict {
    let acknowledged = history.writes.iter().filter_map(|(&value, write)| {
        (write.outcome == Outcome::Acknowledged).then_some((value, write.offset?))
    });
    let read = history.reads().map(|(_, _, offset, value)| (value, offset));
    let certain: BTreeSet<_> = acknowledged.chain(read).collect();
    verdict(history.readings.iter().find_map(|(&(log, partition), reading)| {
        let got: BTreeSet<_> = reading.records.iter().map(|&(_, value)| value).collect();
        certain.iter().find_map(|&(value, offset)| {
            let write = history.writes.get(&value)?;
            let is_due = write.partition == partition
                && reading.span.contains(&offset)
                && history.survives(write, offset, log);
            (is_due && !got.contains(&value))
                .then(|| format!("the reader of log {log} has passed over {value}, {write:?}"))
        })
    }))
}

fn no_aborted_read(history: &History) -> Verdict {
    verdict(history.reads().find_map(|(log, _, _, value)| {
        let write = history.writes.get(&value)?;
        (write.outcome == Outcome::Aborted || history.is_revoked(write, log))
            .then(|| format!("the reader of log {log} has got {value}, {write:?}"))
    }))
}

/// A transaction's marker comes before its writer's next one, so a copy that has that has the marker.
fn no_needless_abort(history: &History) -> Verdict {
    verdict(history.failovers.iter().enumerate().find_map(|(log, failover)| {
        failover.aborted.iter().find_map(|&(partition, first)| {
            let is_here = |write: &&Write| (write.log, write.partition) == (log, partition);
            let mut writes = history.writes.values().filter(is_here);
            let aborted = writes.find(|write| write.transaction == Some(first))?;
            let copied = first + 1..failover.last_mirrored[partition];
            let next = writes.find(|write| {
                write.writer == aborted.writer
                    && write.transaction.is_some_and(|start| copied.contains(&start))
            })?;
            Some(format!("the failover has aborted {aborted:?}, though it had copied {next:?}"))
        })
    }))
}

fn promote_loses_nothing(history: &History) -> Verdict {
    let mut promotions = history.failovers.iter().enumerate().filter(|(_, one)| one.is_promotion);
    verdict(promotions.find_map(|(log, failover)| {
        let (value, write) = history.left_behind(log).next()?;
        Some(format!("{failover:?} has left behind {value}, {write:?}"))
    }))
}

fn no_hung_reader(history: &History) -> Verdict {
    let stuck = history.readings.iter().find(|(_, reading)| reading.span.end < reading.owed);
    verdict(history.reader_errors.first().cloned().or(stuck.map(|((log, partition), reading)| {
        let (at, owed) = (reading.span.end, reading.owed);
        format!(
            "the reader of log {log} is stuck at offset {at} of {owed} in partition {partition}"
        )
    })))
}

/// One that is taken without an answer shows up in the wrong log.
fn no_write_to_a_mirror(history: &History) -> Verdict {
    let is_taken =
        |write: &&Write| write.writer.is_none() && write.outcome == Outcome::Acknowledged;
    verdict(history.writes.values().find(is_taken).map(|write| format!("it has taken {write:?}")))
}

fn no_group_offset_ahead(history: &History) -> Verdict {
    let ahead = history.sightings.iter().find(|seen| {
        seen.commit > seen.ends[0]
            || seen.outputs.iter().zip(seen.ends).any(|(&due, end)| due > end)
    });
    verdict(ahead.map(|seen| format!("{seen:?}")))
}
