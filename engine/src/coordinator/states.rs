//! Publishes each partition's state, for those who wait for a change.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Coordinator;
use super::describe::{is_copy, is_unopened};
use crate::destination::{Catalog, Destination};
use crate::id::TopicPartition;
use crate::state::{Entry, PartitionState};

/// Every partition of every mirror.
pub type States = BTreeMap<TopicPartition, Shown>;

#[derive(Debug, PartialEq, Eq)]
pub struct Shown {
    pub mirror: Arc<str>,
    pub state: PartitionState,
    pub failure: Option<String>,
}

impl<D: Destination> Coordinator<D> {
    /// The stored state, unless that would look better than the truth.
    pub(super) fn shown_state(&self, entry: Entry<'_>, catalog: &Catalog) -> PartitionState {
        let partition = entry.partition();
        match entry.record.state {
            _ if is_unopened(catalog, &partition) && is_copy(entry) => PartitionState::Failed,
            // It takes no writes yet.
            PartitionState::Stopped if self.destination.delay(&partition).is_some() => {
                PartitionState::Stopping
            }
            state => state,
        }
    }

    pub(super) fn publish_states(&self) {
        let catalog = self.destination.catalog();
        let entries = self.state.topics.keys().flat_map(|topic| self.state.entries_of(topic));
        let states = entries.map(|entry| {
            let (partition, state) = (entry.partition(), self.shown_state(entry, &catalog));
            let reason = || {
                let stored = entry.record.failure.as_ref().map(ToString::to_string);
                stored.or_else(|| catalog.log(&partition).err())
            };
            let failure = (state == PartitionState::Failed).then(reason).flatten();
            (partition, Shown { mirror: Arc::clone(&entry.key.mirror), state, failure })
        });
        self.states.send_replace(Arc::new(states.collect()));
    }
}
