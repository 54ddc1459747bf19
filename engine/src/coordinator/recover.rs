//! `recover`: starts failed partitions again, after the cut that their failure calls for.

use std::collections::HashMap;
use std::sync::Arc;

use super::Coordinator;
use super::cuts::check_allowed;
use crate::client::ClusterView;
use crate::destination::Destination;
use crate::protocol::admin::{Outcome, RecoverMirror, Refusal};
use crate::state::commands::refuse;
use crate::state::{Change, CutOrder, Event, MirrorRecord, PartitionState, Remedy, TopicRecord};
use crate::sync::topics::mismatch;

impl<D: Destination> Coordinator<D> {
    pub(super) async fn recover(&mut self, call: RecoverMirror) -> Result<Outcome, Refusal> {
        let mut topics = self.state.select(&call.mirror, call.topics.as_ref())?;
        topics.retain(|topic| {
            self.state.entries_of(topic).any(|entry| entry.record.state == PartitionState::Failed)
        });
        let seen = self.sources.get(call.mirror.as_str()).and_then(|watched| watched.seen.clone());
        let (mut changes, replaced) = match &seen {
            Some(view) if !topics.is_empty() => self.adopt_source(&call.mirror, &topics, view)?,
            _ => Default::default(),
        };

        let failed = || {
            topics
                .iter()
                .flat_map(|topic| self.state.entries_of(topic))
                .filter(|entry| entry.record.state == PartitionState::Failed)
        };
        let orders = failed().filter_map(|entry| {
            let order = match entry.record.failure.as_ref()?.remedy {
                _ if replaced.binary_search(entry.name).is_ok() => CutOrder::EVERYTHING,
                Remedy::CopyAfresh => CutOrder::EVERYTHING,
                Remedy::CutAt(offset) => CutOrder::at(Some(offset)),
                Remedy::Retry | Remedy::CheckSource => return None,
            };
            Some((entry.partition(), order))
        });
        let cuts = self.measure(orders.collect()).await?;
        check_allowed(&cuts, call.truncate, &[])?;
        let orders: HashMap<_, _> =
            cuts.iter().map(|measured| (&measured.partition, measured.order)).collect();
        changes.extend(self.before_cuts(&cuts));
        changes.extend(failed().filter_map(|entry| {
            entry.after(Event::Recover(orders.get(&entry.partition()).copied()))
        }));

        if !call.dry_run && !replaced.is_empty() {
            // What the shards know of the source is about the one that is gone.
            self.sources.remove(call.mirror.as_str());
        }
        let notes = Vec::from_iter(topics.is_empty().then(|| "no partition has failed".to_owned()));
        Ok(Outcome { notes, ..self.conclude(changes, &topics, &cuts, call.dry_run).await? })
    }

    /// Takes what is now at the source's address for the source. Returns those of the sorted `topics`
    /// that it replaces.
    fn adopt_source(
        &self,
        mirror: &str,
        topics: &[Arc<str>],
        view: &ClusterView,
    ) -> Result<(Vec<Change>, Vec<Arc<str>>), Refusal> {
        let (name, record) = self.state.mirror(mirror)?;
        let other_cluster = record.source_cluster_id.as_ref() != Some(&view.cluster_id);
        let (mut changes, mut replaced) = (Vec::new(), Vec::new());
        if other_cluster {
            let pinned = MirrorRecord {
                source_cluster_id: self.config_of(mirror)?.source_cluster_id,
                ..record.clone()
            };
            if let Some(reason) = mismatch(&self.destination.catalog(), &pinned, &view.cluster_id) {
                return Err(Refusal(reason));
            }
            if self
                .state
                .active_topics_of(mirror)
                .any(|(topic, _)| topics.binary_search(topic).is_err())
            {
                refuse!(
                    "the source is another cluster now, so all topics of the mirror must be recovered together"
                );
            }
            changes.push(Change::Mirror(
                Arc::clone(name),
                Some(MirrorRecord {
                    source_cluster_id: Some(view.cluster_id.clone()),
                    ..record.clone()
                }),
            ));
        }
        for topic in topics {
            let (known, source) = (
                &self.state.topics[topic],
                view.topics.get(topic).filter(|source| source.exists()),
            );
            let other_topic = source
                .and_then(|source| source.id.zip(known.source_topic_id))
                .is_some_and(|(is, was)| is != was);
            if !other_cluster && !other_topic {
                continue;
            }
            let Some(source) =
                source.filter(|source| source.leaders.len() >= known.partitions as usize)
            else {
                refuse!(
                    "the source has no topic {topic} of at least {} partitions; fail it over instead",
                    known.partitions
                );
            };
            changes.push(Change::Topic(
                Arc::clone(topic),
                Some(TopicRecord { source_topic_id: source.id, ..known.clone() }),
            ));
            replaced.push(Arc::clone(topic));
        }
        Ok((changes, replaced))
    }
}
