//! Follows the states of a node's partitions.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::watch;

use crate::coordinator::{Shown, States};
use crate::id::TopicPartition;
use crate::state::PartitionState;

/// A partition's new state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateChange {
    /// The mirror's name.
    pub mirror: String,
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: i32,
    /// As `describe` shows it, or `Unknown` once the partition has left the mirror.
    pub state: PartitionState,
    /// Why it has failed, and what to do.
    pub failure: Option<String>,
}

impl StateChange {
    fn new(partition: &TopicPartition, shown: &Shown) -> Self {
        Self {
            mirror: shown.mirror.to_string(),
            topic: partition.topic.to_string(),
            partition: partition.partition,
            state: shown.state,
            failure: shown.failure.clone(),
        }
    }
}

/// Tells the state of each mirrored partition, and from then on each change.
///
/// The node never waits for a watcher. So a state that is over by the time that it asks is left out,
/// as PREPARING and STOPPING usually are.
///
/// ```no_run
/// # use kmirror_engine::{Node, PartitionState, Wait};
/// # fn alert(node: &Node) {
/// let mut states = node.watch_states();
/// while let Some(change) = states.changed().wait() {
///     if change.state == PartitionState::Failed {
///         eprintln!("{}-{}: {:?}", change.topic, change.partition, change.failure);
///     }
/// }
/// # }
/// ```
pub struct StateWatcher {
    published: watch::Receiver<Arc<States>>,
    seen: Arc<States>,
    untold: VecDeque<StateChange>,
}

impl StateWatcher {
    pub(crate) fn new(mut published: watch::Receiver<Arc<States>>) -> Self {
        published.mark_changed();
        Self { published, seen: Arc::default(), untold: VecDeque::new() }
    }

    /// Waits for the next change, or returns `None` once the node has stopped. Cancel safe.
    pub async fn changed(&mut self) -> Option<StateChange> {
        while self.untold.is_empty() {
            self.published.changed().await.ok()?;
            let now = Arc::clone(&self.published.borrow_and_update());
            let gone = self.seen.iter().filter(|(partition, _)| !now.contains_key(partition));
            self.untold.extend(gone.map(|(partition, shown)| StateChange {
                state: PartitionState::Unknown,
                failure: None,
                ..StateChange::new(partition, shown)
            }));
            let new = now.iter().filter(|&(it, shown)| self.seen.get(it) != Some(shown));
            self.untold.extend(new.map(|(partition, shown)| StateChange::new(partition, shown)));
            self.seen = now;
        }
        self.untold.pop_front()
    }
}
