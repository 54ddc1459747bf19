//! Counts what the simulations reach, and says what they have to.

use std::collections::BTreeMap;

use super::history::{Counts, count, count_if};
use super::kafka::{Kafka, Place};
use super::promises::{Event, Seen};
use super::standalone::command::{Command, OF_KAFKA, OF_PEER, Verb};
use crate::protocol::admin::Outcome;
use crate::state::PartitionState::{self, *};

/// What a run must reach once it has this many seeds.
const DUE: &[(u64, &[&str])] = &[
    (
        100,
        &[
            "crashes",
            "crashes in a command",
            "crashes in recovery",
            "failovers",
            "failovers of MIRRORING",
            "failovers of STOPPED",
            "failovers that abort a transaction",
            "cuts",
            "writes refused",
            "writes taken",
            "refusals without --truncate",
            "commits compared with their outputs",
            "joined: failovers",
            "joined: failbacks",
            "joined: cuts of committed records",
            "joined: followers restarted",
            "joined: records relayed",
            "joined: hand-overs without a replica",
        ],
    ),
    (
        5000,
        &[
            "failovers of PREPARING",
            "failovers of PAUSED",
            "failovers of FAILED",
            "failovers of STOPPING",
            "failovers that cut unfinished transactions",
            "failovers after a deletion",
            "promotions",
            "failbacks",
            "failbacks that keep a part",
            "FAILED: a lost tail",
            "FAILED: corruption",
            "FAILED: a compaction gap",
            "FAILED: a new topic",
            "lost ranges",
            "commits copied beside a bad group",
            "joined: new epochs for a cut",
            "joined: waits for a replica",
            "joined: ISRs refused",
            "joined: reassignments called off",
            "joined: logs learned again",
            "joined: followers held",
        ],
    ),
];

pub fn missing(counts: &Counts, seeds: u64) -> Vec<&'static str> {
    let due = DUE.iter().filter(|&&(from, _)| seeds >= from).flat_map(|&(_, names)| names);
    due.copied().filter(|name| !counts.contains_key(name)).collect()
}

/// Watches standalone nodes.
#[derive(Default)]
pub struct Coverage {
    /// The last state of each partition, and whether it had lost a range.
    last: BTreeMap<(usize, Place), (PartitionState, bool)>,
}

impl Coverage {
    pub fn note(&mut self, event: Event<'_>, kafka: &Kafka) {
        match event {
            Event::Answered { answer: None, .. } => count("crashes in a command"),
            Event::Answered { answer: Some(Err(refusal)), .. } => {
                count_if(refusal.0.contains("pass --truncate"), "refusals without --truncate")
            }
            Event::Answered { command, answer: Some(Ok(outcome)), .. } => {
                self.note_outcome(command, outcome)
            }
            Event::Produced { record: Some(_), .. } => count("writes taken"),
            Event::Produced { record: None, .. } => count("writes refused"),
            Event::Seen(seen) => self.note_seen(seen, kafka),
            Event::Ordered(_) | Event::Restarted(_) => {}
        }
    }

    fn note_outcome(&self, command: Command, outcome: &Outcome) {
        for row in &outcome.partitions {
            let is_it = |&(node, place): &(usize, Place)| {
                (node, place) == (command.node, (&*row.topic, row.partition as usize))
            };
            let before = self.last.iter().find(|(key, _)| is_it(key)).map(|(_, last)| last.0);
            let cut =
                row.cut.as_ref().filter(|_| before != Some(Stopped) || command.verb.may_cut());
            count_if(cut.is_some(), "cuts");
            match (command.verb, before) {
                (Verb::Failover, Some(before)) => {
                    count_if(before != Stopped, "failovers");
                    count_if(cut.is_some(), "failovers that cut unfinished transactions");
                    let aborts = before != Stopped && !row.aborted_transactions.is_empty();
                    count_if(aborts, "failovers that abort a transaction");
                    count(match before {
                        Unknown | Preparing => "failovers of PREPARING",
                        Mirroring => "failovers of MIRRORING",
                        Paused => "failovers of PAUSED",
                        Failed => "failovers of FAILED",
                        Stopping => "failovers of STOPPING",
                        Stopped => "failovers of STOPPED",
                    });
                }
                (Verb::Promote, Some(Mirroring)) => count("promotions"),
                (Verb::Add { .. }, Some(Stopped)) => {
                    let is_failback = (command.node, command.mirror) == (0, OF_PEER);
                    count(if is_failback {
                        "failbacks"
                    } else {
                        "additions in the same direction"
                    });
                    let keeps_part = cut.is_some_and(|cut| cut.offset > 0);
                    count_if(is_failback && keeps_part, "failbacks that keep a part");
                }
                _ => {}
            }
        }
    }

    fn note_seen(&mut self, seen: &Seen, kafka: &Kafka) {
        let now = (seen.row.state, !seen.row.lost_ranges.is_empty());
        let before = self.last.insert((seen.node, seen.place), now).unwrap_or_default();
        count_if(now.1 && !before.1, "lost ranges");
        let is_deleted = seen.mirror() == OF_KAFKA && kafka.topics[seen.place.0].id.is_none();
        count_if(
            is_deleted && (before.0, now.0) == (Mirroring, Stopped),
            "failovers after a deletion",
        );
        let reasons = [
            ("lost its tail", "FAILED: a lost tail"),
            ("CRC", "FAILED: corruption"),
            ("has compacted", "FAILED: a compaction gap"),
            ("re-created", "FAILED: a new topic"),
            ("has no marker", "FAILED: a missing marker"),
        ];
        let error = seen.row.error_message.as_deref().unwrap_or_default();
        for (words, name) in reasons {
            count_if(now.0 == Failed && before.0 != Failed && error.contains(words), name);
        }
    }
}
