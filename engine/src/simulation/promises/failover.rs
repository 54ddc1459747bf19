//! Failover needs no source, works from every state, and can be repeated or interrupted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Event, Seen, Verdict, ensure};
use crate::protocol::admin::{Outcome, Refusal};
use crate::simulation::batches::Kind;
use crate::simulation::joined::cluster::{BROKERS, Cluster};
use crate::simulation::kafka::{Kafka, Place};
use crate::simulation::standalone::command::{Command, OF_KAFKA, Verb};
use crate::state::PartitionState::{self, Stopped, Stopping};

const PROMISE: &str = "promise 3, failover";

/// Less than any wait for a source.
const DURATION_MAX: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Checker {
    /// The mirror that each partition was last seen in, unless it may have changed since.
    mirrors: BTreeMap<(usize, Place), &'static str>,
    /// The partitions that have been failed over and not added again, with their last mirrored offsets.
    stopped: BTreeMap<(usize, Place), Option<i64>>,
    seen: BTreeSet<(usize, &'static str)>,
    /// The partitions whose end a `failover` may have settled. A `promote` then only finishes that.
    forced: BTreeSet<(usize, Place)>,
    /// The topics that may have been cut before. They have forgotten where their last batches began.
    cut: BTreeSet<(usize, &'static str)>,
}

impl Checker {
    pub fn check(&mut self, event: Event<'_>, kafka: &Kafka) -> Verdict {
        match event {
            Event::Ordered(command) if command.verb.may_cut() => {
                for target in command.targets() {
                    self.cut.extend(self.seen.get(&target));
                    self.stopped.retain(|&(node, place), _| (node, place.0) != target);
                    self.mirrors.retain(|&(node, place), _| (node, place.0) != target);
                }
            }
            Event::Ordered(command) if command.verb == Verb::Failover => {
                let is_target = |&(node, place): &(usize, Place)| {
                    command.targets().any(|target| target == (node, place.0))
                };
                self.forced.extend(self.mirrors.keys().copied().filter(is_target));
            }
            Event::Answered { command, sent_at, answer: Some(answer), can_save } => {
                if command.verb == Verb::Failover {
                    ensure!(sent_at.elapsed() < DURATION_MAX, "it took {:?}", sent_at.elapsed());
                }
                if command.verb == Verb::Failover
                    || (command.verb.ends_mirroring() && answer.is_ok())
                {
                    let promoted = (command.verb == Verb::Promote).then_some(sent_at);
                    self.check_answer(command, answer, can_save, promoted, kafka)?;
                }
            }
            Event::Produced { node, place, record: None } => {
                let is_stopped = self.stopped.contains_key(&(node, place));
                ensure!(!is_stopped, "{place:?} on node {node} refuses a write after it");
            }
            Event::Seen(seen) => self.check_seen(seen)?,
            _ => {}
        }
        Ok(())
    }

    fn check_answer(
        &mut self,
        command: Command,
        answer: &Result<Outcome, Refusal>,
        can_save: bool,
        promoted_at: Option<std::time::Instant>,
        kafka: &Kafka,
    ) -> Verdict {
        let due = self.mirrors.iter().filter(|&(&(node, place), &mirror)| {
            mirror == command.mirror && command.targets().any(|target| target == (node, place.0))
        });
        for (&(node, place), _) in due {
            let mut rows = answer.iter().flat_map(|outcome| &outcome.partitions);
            let row = rows.find(|row| (&*row.topic, row.partition as usize) == place);
            let Some(row) = row.filter(|row| row.state == Stopped) else {
                ensure!(!can_save && answer.is_ok(), "{place:?} is left out: {answer:?}");
                continue;
            };
            let (offset, past) = (row.last_mirrored_offset, &kafka.partition(place).past);
            let is_news =
                !self.stopped.contains_key(&(node, place)) && !self.forced.contains(&(node, place));
            if let Some(at) = promoted_at.filter(|_| is_news && command.mirror == OF_KAFKA) {
                let end = past.least_end_since(at);
                let is_whole = offset.unwrap_or(0) >= end || past.has_forked;
                ensure!(is_whole, "{place:?} is promoted at {offset:?}, and its source had {end}");
            }
        }
        Ok(())
    }

    fn check_seen(&mut self, seen: &Seen) -> Verdict {
        let (key, offset) = ((seen.node, seen.place), seen.row.last_mirrored_offset);
        self.mirrors.insert(key, seen.mirror());
        self.seen.insert(seen.target());
        if seen.row.state != Stopping {
            self.forced.remove(&key);
        }
        if let Some(&before) = self.stopped.get(&key) {
            ensure!(
                (seen.row.state, offset) == (Stopped, before),
                "{seen} was failed over at {before:?}, and now says {offset:?}"
            );
        }
        if seen.row.state != Stopped {
            return Ok(());
        }
        self.stopped.insert(key, offset);
        let log = &seen.log;
        ensure!(seen.is_writable, "{seen} takes no writes");
        ensure!(
            log.stable == log.end,
            "{seen} holds its readers at offset {} for ever",
            log.stable
        );
        // Unless they are all that the log has, the last batches of unfinished transactions are cut.
        let mirrored: Vec<_> = log.batches.iter().filter(|one| Some(one.last) < offset).collect();
        let unfinished = mirrored.iter().rev().take_while(|one| one.kind == Kind::Transactional);
        ensure!(
            [0, mirrored.len()].contains(&unfinished.count())
                || mirrored.last().map(|last| last.last + 1) != offset
                || self.cut.contains(&seen.target()),
            "{seen} is mirrored up to {offset:?}, which is in an unfinished transaction"
        );
        Ok(())
    }
}

/// Whether the joined nodes can be switched off.
pub fn is_handed_over(cluster: &Cluster, state: PartitionState) -> Verdict {
    let partition = cluster.partition();
    ensure!(
        state == Stopped
            && !cluster.topic().is_fenced()
            && cluster.stock_leader().is_some()
            && cluster.image.stock(&partition.isr) == partition.isr,
        "the partition is {state}, and not handed over: {partition:?}"
    );
    Ok(())
}

/// After a hand-over, with every broker up.
pub fn has_all_replicas(cluster: &Cluster) -> Verdict {
    let partition = cluster.partition();
    ensure!(
        partition.replicas.len() == BROKERS.len() && cluster.in_sync().count() == BROKERS.len(),
        "the partition does not get its replicas back: {partition:?}"
    );
    Ok(())
}
