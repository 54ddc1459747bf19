//! Group offsets stay within their partition, and never run ahead of the group's output.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{Event, Verdict, ensure};
use crate::simulation::history::count;
use crate::simulation::kafka::{Kafka, Place};
use crate::simulation::standalone::command::OF_KAFKA;
use crate::state::PartitionState::Mirroring;

const PROMISE: &str = "the rule for group offsets";

#[derive(Default)]
pub struct Checker {
    /// Since when each copy of Kafka has been past its first copy, with no command or crash in between.
    steady: BTreeMap<Place, Instant>,
    /// The number of the newest commit that has been seen on the first node.
    newest: Option<usize>,
}

impl Checker {
    pub fn check(&mut self, event: Event<'_>, kafka: &Kafka) -> Verdict {
        let seen = match event {
            Event::Seen(seen) => seen,
            Event::Ordered(command) if command.node == 0 => {
                self.steady.retain(|place, _| command.topic.is_some_and(|topic| topic != place.0));
                return Ok(());
            }
            Event::Restarted(0) => {
                self.steady.clear();
                return Ok(());
            }
            _ => return Ok(()),
        };
        let commit = seen.commit.as_ref();
        ensure!(
            commit.is_none_or(|commit| commit.offset <= seen.log.end),
            "{seen} ends at {}, and has {commit:?}",
            seen.log.end
        );
        if seen.node != 0 {
            return Ok(());
        }
        let is_steady = seen.mirror() == OF_KAFKA
            && seen.row.state == Mirroring
            && seen.was_complete
            && !kafka.partition(seen.place).past.has_forked;
        self.newest = self.newest.max(commit.and_then(|commit| commit.metadata.parse().ok()));
        if !is_steady {
            self.steady.remove(&seen.place);
            return Ok(());
        }
        let since = *self.steady.entry(seen.place).or_insert_with(Instant::now);
        if let Some(newest) = self.newest.filter(|&number| kafka.commits[number].at > since) {
            count("commits compared with their outputs");
            let output_end = kafka.commits[newest].ends[&seen.place];
            ensure!(
                seen.log.stable >= output_end,
                "the commit number {newest} is there, and {seen} lacks its output up to {output_end}"
            );
        }
        Ok(())
    }
}
