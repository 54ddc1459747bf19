//! Reads `__mirror_state` from a source that is stock Kafka, and so has no call for last mirrored offsets.

use crate::batch::records::Records;
use crate::batch::{self, BatchError};
use crate::client::{Cluster, ClusterView};
use crate::id::{Id, TopicPartition};
use crate::state::{Change, STATE_TOPIC, State};

/// The state of the mirrors into a source, as far as it has been read.
#[derive(Default)]
pub struct PeerState {
    topic_id: Option<Id>,
    offset: i64,
    pub state: State,
}

impl PeerState {
    /// Reads on to the end. A source that does not list the topic has no state.
    pub async fn catch_up(&mut self, cluster: &Cluster, view: &ClusterView) -> Result<(), String> {
        let topic = view.topics.get(STATE_TOPIC);
        let topic_id = topic.and_then(|topic| topic.id);
        if topic_id != self.topic_id {
            *self = Self { topic_id, ..Self::default() };
        }
        if topic.is_none() {
            return Ok(());
        }
        let (leader, _) =
            view.leader(&TopicPartition { topic: STATE_TOPIC.into(), partition: 0 })?;
        let read = async {
            let mut connection =
                cluster.connect(&view.brokers[&leader.id]).await?.checked(&view.cluster_id).await?;
            connection.read_to_end(STATE_TOPIC, leader, self.offset).await
        };
        let pieces = read.await.map_err(|error| error.to_string())?;
        pieces.iter().try_for_each(|piece| self.apply(piece)).map_err(|error| error.to_string())
    }

    fn apply(&mut self, piece: &[u8]) -> Result<(), BatchError> {
        for batch in batch::batches(piece) {
            let batch = batch?;
            batch.header.verify(batch.bytes)?;
            for record in Records::of(batch)?.iter() {
                let record = record?;
                // A joined node has records of its own there.
                let change = Change::decode(record.key.unwrap_or_default(), record.value);
                change.into_iter().for_each(|change| self.state.apply(change));
            }
            self.offset = batch.header.next_offset();
        }
        Ok(())
    }
}
