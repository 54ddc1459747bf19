//! Which shard copies which partition.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use kmirror_io::mailbox::Sender;

use super::Coordinator;
use crate::destination::Destination;
use crate::fetcher::{Assignment, Command, Source, Status};
use crate::id::TopicPartition;
use crate::log::LogError;
use crate::protocol::EARLIEST;
use crate::state::PartitionState;

struct Placed {
    shard: usize,
    generation: u64,
    source: Arc<Source>,
}

/// A shard's mailbox closes only when the node stops, so a failed send needs no handling here.
pub(super) struct Placement {
    shards: Vec<Sender<Command>>,
    placed: HashMap<TopicPartition, Placed>,
    generations: u64,
}

impl Placement {
    pub(super) fn new(shards: Vec<Sender<Command>>) -> Self {
        Self { shards, placed: HashMap::new(), generations: 0 }
    }

    pub(super) fn is_current(&self, partition: &TopicPartition, generation: u64) -> bool {
        self.placed.get(partition).is_some_and(|placed| placed.generation == generation)
    }

    pub(super) async fn statuses(&self) -> HashMap<TopicPartition, Status> {
        let mut statuses = HashMap::with_capacity(self.placed.len());
        for shard in &self.shards {
            statuses.extend(shard.ask(Command::Status).await.unwrap_or_default());
        }
        statuses
    }

    /// Makes the shards copy `wanted`, which comes topic by topic, and nothing else.
    async fn converge(&mut self, wanted: Vec<(Arc<Source>, Assignment)>) {
        let sources: HashMap<_, _> =
            wanted.iter().map(|(source, assignment)| (&assignment.partition, source)).collect();
        let mut stops = vec![Vec::new(); self.shards.len()];
        let unwanted = |partition: &TopicPartition, placed: &mut Placed| {
            sources.get(partition).is_none_or(|source| !Arc::ptr_eq(source, &placed.source))
        };
        self.placed
            .extract_if(unwanted)
            .for_each(|(partition, placed)| stops[placed.shard].push(partition));
        for (shard, partitions) in
            self.shards.iter().zip(stops).filter(|(_, partitions)| !partitions.is_empty())
        {
            let _ = shard.ask(|reply| Command::Stop(partitions, reply)).await;
        }

        let mut loads = vec![0usize; self.shards.len()];
        self.placed.values().for_each(|placed| loads[placed.shard] += 1);
        let mut starts = BTreeMap::new();
        for (source, assignment) in wanted {
            if self.placed.contains_key(&assignment.partition) {
                continue;
            }
            // Taking turns spreads each topic over the shards, so a hot one does not sit on one core.
            let shard =
                (0..loads.len()).min_by_key(|&shard| loads[shard]).expect("there is a shard");
            loads[shard] += 1;
            self.generations += 1;
            let placed =
                Placed { shard, generation: self.generations, source: Arc::clone(&source) };
            self.placed.insert(assignment.partition.clone(), placed);
            let (_, assignments) =
                starts.entry((shard, Arc::clone(&source.mirror))).or_insert((source, Vec::new()));
            assignments.push(Assignment { generation: self.generations, ..assignment });
        }
        for ((shard, _), (source, assignments)) in starts {
            let _ = self.shards[shard].send(Command::Start(source, assignments)).await;
        }
    }
}

impl<D: Destination> Coordinator<D> {
    /// Gives every partition that is mirroring to a shard. Fails if one has no log yet.
    pub(super) async fn place_partitions(&mut self) -> Result<(), LogError> {
        let catalog = self.destination.catalog();
        let (mut wanted, mut outcome) = (Vec::new(), Ok(()));
        for (name, topic) in &self.state.topics {
            let Some(watched) = self.sources.get(&topic.mirror) else { continue };
            for (key, _) in self
                .state
                .partitions_of(topic)
                .filter(|(_, record)| record.state == PartitionState::Mirroring)
            {
                let partition =
                    TopicPartition { topic: Arc::clone(name), partition: key.partition };
                match catalog.partition(&partition) {
                    Some(Ok(log)) => {
                        let (log, source_topic_id) = (Arc::clone(log), topic.source_topic_id);
                        let assignment = Assignment {
                            partition,
                            generation: 0,
                            log,
                            source_topic_id,
                            start_from: EARLIEST,
                        };
                        wanted.push((Arc::clone(&watched.source), assignment));
                    }
                    None | Some(Err(LogError::Damaged { .. })) => {}
                    Some(Err(error)) => outcome = Err(error.clone()),
                }
            }
        }
        self.placement.converge(wanted).await;
        outcome
    }
}
