//! Finds the topics and partitions to copy, and those whose source is no longer the same.

use std::collections::HashSet;
use std::sync::Arc;

use crate::client::ClusterView;
use crate::id::{Id, is_internal};
use crate::state::{Change, MirrorRecord, PartitionRecord, PartitionState, State, TopicRecord};

/// The most partitions that a node mirrors. Each needs a directory and a memory map.
pub const PARTITIONS_MAX: usize = 100_000;

/// What a view of the source calls for.
#[derive(Debug, Default)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// Why the view cannot be used at all.
    pub mismatch: Option<String>,
    /// Topics that match and are not copied, with the reason.
    pub skipped: Vec<(Arc<str>, String)>,
}

pub fn plan(state: &State, name: &Arc<str>, mirror: &MirrorRecord, view: &ClusterView) -> Plan {
    let mut plan = Plan::default();
    match &mirror.source_cluster_id {
        Some(expected) if *expected != view.cluster_id => {
            let reason = format!(
                "the source is now cluster {:?}, and the copy is of cluster {expected:?}",
                view.cluster_id
            );
            state.topics_of(name).for_each(|(_, topic)| plan.fail(state, topic, &reason));
            plan.mismatch = Some(reason);
            return plan;
        }
        Some(_) => {}
        None => {
            let learned =
                MirrorRecord { source_cluster_id: Some(view.cluster_id.clone()), ..mirror.clone() };
            plan.changes.push(Change::Mirror(Arc::clone(name), Some(learned)));
        }
    }

    let mut used_ids: HashSet<_> = state.topics.values().map(|topic| topic.topic_id).collect();
    let mut room = PARTITIONS_MAX.saturating_sub(state.partitions.len());
    for (topic, source) in view
        .topics
        .iter()
        .filter(|(_, source)| source.error.is_none() && !source.leaders.is_empty())
    {
        let subscribed = || {
            !is_internal(topic)
                && mirror.subscriptions.iter().any(|wanted| wanted.topics.matches(topic))
        };
        let known = match state.topics.get(topic) {
            Some(known) if known.mirror == *name => known.clone(),
            Some(other) if subscribed() => {
                plan.skipped.push((
                    Arc::clone(topic),
                    format!("the topic belongs to the mirror {}", other.mirror),
                ));
                continue;
            }
            None if subscribed() => {
                let topic_id =
                    source.id.filter(|&id| used_ids.insert(id)).unwrap_or_else(Id::random);
                TopicRecord {
                    mirror: Arc::clone(name),
                    topic_id,
                    source_topic_id: source.id,
                    partitions: 0,
                }
            }
            _ => continue,
        };
        if let Some((was, is)) = known.source_topic_id.zip(source.id).filter(|(was, is)| was != is)
        {
            plan.fail(state, &known, &format!("the topic was deleted and re-created on the source (its ID was {was} and is {is})"));
            continue;
        }
        let added = source.leaders.len().saturating_sub(known.partitions as usize);
        let Some(left) = room.checked_sub(added) else {
            plan.skipped.push((
                Arc::clone(topic),
                format!("a node mirrors at most {PARTITIONS_MAX} partitions"),
            ));
            continue;
        };
        room = left;
        // A source that is upgraded past 2.8 gives its topics IDs.
        let source_topic_id = known.source_topic_id.or(source.id);
        let record = TopicRecord {
            source_topic_id,
            partitions: known.partitions + added as i32,
            ..known.clone()
        };
        let fresh =
            PartitionRecord { state: PartitionState::Mirroring, error: None, lost: Vec::new() };
        let partitions = (known.partitions..record.partitions)
            .map(|index| Change::Partition(record.key(index), Some(fresh.clone())));
        plan.changes.extend(partitions);
        if record != known {
            plan.changes.push(Change::Topic(Arc::clone(topic), Some(record)));
        }
    }
    plan
}

impl Plan {
    fn fail(&mut self, state: &State, topic: &TopicRecord, reason: &str) {
        let running = state
            .partitions_of(topic)
            .filter(|(_, record)| record.state == PartitionState::Mirroring);
        self.changes.extend(running.map(|(key, record)| {
            Change::Partition(key.clone(), Some(record.failed(reason.into())))
        }));
    }
}
