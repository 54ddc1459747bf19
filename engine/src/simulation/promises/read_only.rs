//! A mirror topic refuses writes until it is failed over, whatever has crashed.

use std::collections::BTreeSet;

use super::{Event, Verdict, ensure};
use crate::simulation::kafka::Kafka;
use crate::state::PartitionState::{Stopped, Stopping};

const PROMISE: &str = "promise 2, read-only";

#[derive(Default)]
pub struct Checker {
    /// The topics for which a failover has been ordered since they were last seen to be mirrored.
    released: BTreeSet<(usize, &'static str)>,
}

impl Checker {
    pub fn check(&mut self, event: Event<'_>, kafka: &Kafka) -> Verdict {
        match event {
            Event::Ordered(command) if command.verb.ends_mirroring() => {
                self.released.extend(command.targets())
            }
            Event::Produced { node, place, record: Some(record) } => {
                ensure!(
                    self.is_released((node, place.0), kafka),
                    "{place:?} on node {node} has taken {record:?}"
                );
            }
            Event::Seen(seen) => {
                let is_mirrored = !matches!(seen.row.state, Stopping | Stopped);
                if is_mirrored {
                    self.released.remove(&seen.target());
                }
                ensure!(
                    (is_mirrored && !seen.is_writable) || self.is_released(seen.target(), kafka),
                    "{seen} is failed over or takes writes, and nobody has asked for that"
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// The deletion of its source fails a topic over too.
    fn is_released(&self, (node, topic): (usize, &'static str), kafka: &Kafka) -> bool {
        self.released.contains(&(node, topic)) || (node == 0 && kafka.topics[topic].was_deleted)
    }
}

/// A stock broker has taken a write.
pub fn on_stock_write(holds_copy: bool) -> Verdict {
    ensure!(!holds_copy, "a stock broker leads the copy, and it has no fence");
    Ok(())
}
