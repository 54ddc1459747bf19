//! Which shard copies which partition.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use kmirror_io::mailbox::Sender;

use super::Coordinator;
use crate::destination::Destination;
use crate::fetcher::{Assignment, Command, Laggard, Source, Status};
use crate::id::TopicPartition;
use crate::log::Log;
use crate::state::{Entry, PartitionState};
use std::time::Instant;

struct Placed {
    shard: usize,
    generation: u64,
    source: Arc<Source>,
    log: Arc<Log>,
    /// The settings that it was started with.
    terms: (Option<i64>, bool),
}

fn terms(assignment: &Assignment) -> (Option<i64>, bool) {
    (assignment.tombstone_life_ms, assignment.throttled)
}

/// A shard's mailbox closes only when the node stops, so a failed send needs no handling here.
pub(super) struct Placement {
    shards: Vec<Sender<Command>>,
    placed: HashMap<TopicPartition, Placed>,
    generations: u64,
    /// What the shards last said, also of partitions that they have given up since.
    statuses: HashMap<TopicPartition, Status>,
    /// The partitions that were taken from the shards and still hold offsets back, each with when.
    pub(super) halted: HashMap<TopicPartition, (Laggard, Instant)>,
}

impl Placement {
    pub(super) fn new(shards: Vec<Sender<Command>>) -> Self {
        Self {
            shards,
            placed: HashMap::new(),
            generations: 0,
            statuses: HashMap::new(),
            halted: HashMap::new(),
        }
    }

    pub(super) fn is_current(&self, partition: &TopicPartition, generation: u64) -> bool {
        self.placed.get(partition).is_some_and(|placed| placed.generation == generation)
    }

    pub(super) async fn refresh_statuses(&mut self) {
        for shard in &self.shards {
            self.statuses.extend(shard.ask(Command::Status).await.unwrap_or_default());
        }
    }

    pub(super) async fn laggards(&self) -> Vec<Laggard> {
        let mut laggards = Vec::new();
        for shard in &self.shards {
            laggards.extend(shard.ask(Command::Laggards).await.unwrap_or_default());
        }
        laggards
    }

    pub(super) fn last_status(&self, partition: &TopicPartition) -> Option<&Status> {
        self.statuses.get(partition)
    }

    /// Makes the shards copy `wanted`, which comes topic by topic, and nothing else.
    pub(super) async fn converge(&mut self, wanted: Vec<(Arc<Source>, Assignment)>) {
        let sources: HashMap<_, _> = wanted
            .iter()
            .map(|(source, assignment)| (&assignment.partition, (source, assignment)))
            .collect();
        let mut stops = vec![Vec::new(); self.shards.len()];
        let unwanted = |partition: &TopicPartition, placed: &mut Placed| {
            sources.get(partition).is_none_or(|&(source, wanted)| {
                !Arc::ptr_eq(source, &placed.source)
                    || !Arc::ptr_eq(&wanted.log, &placed.log)
                    || terms(wanted) != placed.terms
            })
        };
        let taken: Vec<_> = self.placed.extract_if(unwanted).collect();
        taken.iter().for_each(|(partition, placed)| stops[placed.shard].push(partition.clone()));
        for (shard, partitions) in
            self.shards.iter().zip(stops).filter(|(_, partitions)| !partitions.is_empty())
        {
            self.statuses.extend(
                shard.ask(|reply| Command::Stop(partitions, reply)).await.unwrap_or_default(),
            );
        }

        for (partition, placed) in taken.into_iter().filter(|(_, placed)| placed.log.was_complete())
        {
            let complete_at = self.statuses.get(&partition).and_then(|status| status.complete_at);
            let laggard = Laggard {
                mirror: Arc::clone(&placed.source.mirror),
                partition: partition.clone(),
                complete_at,
            };
            self.halted.insert(partition, (laggard, Instant::now()));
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
            let placed = Placed {
                shard,
                generation: self.generations,
                source: Arc::clone(&source),
                log: Arc::clone(&assignment.log),
                terms: terms(&assignment),
            };
            self.statuses.remove(&assignment.partition);
            self.halted.remove(&assignment.partition);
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
    /// Gives every partition that is mirroring to a shard, and takes every other away.
    pub(super) async fn place_partitions(&mut self) {
        let rate = self.state.throttled_rate.or(self.config.throttled_rate);
        self.throttle.set_rate(rate);
        let (catalog, mut wanted) = (self.destination.catalog(), Vec::new());
        for (name, topic) in &self.state.topics {
            let Some(watched) = self.sources.get(&topic.mirror.name) else { continue };
            let (source_topic_id, tombstone_life_ms) =
                (topic.source_topic_id, topic.tombstone_life_ms());
            for entry in self
                .state
                .entries_of(name)
                .filter(|entry| entry.record.state == PartitionState::Mirroring)
            {
                let partition = entry.partition();
                let throttled = rate.is_some()
                    && topic.throttled.contains(partition.partition, self.config.node_id);
                match catalog.log(&partition).cloned() {
                    Ok(log) if log.foreign_from().is_some() => {}
                    Ok(log) => {
                        let assignment = Assignment {
                            partition,
                            generation: 0,
                            log,
                            source_topic_id,

                            tombstone_life_ms,
                            throttled,
                        };
                        wanted.push((Arc::clone(&watched.source), assignment));
                    }
                    Err(error) => self.stuck.extend(self.fault(&catalog, partition, error)),
                }
            }
        }
        self.placement.converge(wanted).await;
        let is_done = |entry: Entry<'_>| {
            matches!(entry.record.state, PartitionState::Stopped | PartitionState::Preparing)
        };
        self.placement.statuses.retain(|partition, _| {
            !self.state.entry(partition).is_none_or(is_done) && !catalog.is_elsewhere(partition)
        });
    }
}
