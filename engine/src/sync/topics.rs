//! Finds the topics and partitions to copy, changed settings, and sources that are no longer the same.

use std::collections::HashSet;
use std::sync::Arc;

use super::survey::{Details, Survey};
use crate::client::TopicView;
use crate::destination::Catalog;
use crate::id::Id;
use crate::state::{
    Change, Event, MirrorName, MirrorRecord, PartitionRecord, Remedy, State, TopicRecord,
};

/// The most partitions that a node holds. Each needs a directory and a memory map.
pub const PARTITIONS_MAX: usize = 100_000;

/// What a survey of the source calls for.
#[derive(Debug, Default)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// Why the survey cannot be used at all.
    pub mismatch: Option<String>,
    /// Topics that match and are not copied, with the reason.
    pub skipped: Vec<(Arc<str>, String)>,
}

/// Works out one mirror's changes, topic by topic.
pub struct Planner<'a> {
    state: &'a State,
    catalog: &'a Catalog,
    name: &'a Arc<str>,
    /// The mirror, as it will be.
    pub mirror: MirrorRecord,
    pub plan: Plan,
    used_ids: HashSet<Id>,
    room: usize,
}

/// Why a mirror cannot copy from the cluster with the ID `found`, if it cannot.
pub fn mismatch(catalog: &Catalog, mirror: &MirrorRecord, found: &str) -> Option<String> {
    if found == catalog.cluster_id {
        return Some("the source is this node's own cluster; a mirror needs another".into());
    }
    let expected = mirror.source_cluster_id.as_ref().filter(|&expected| expected != found)?;
    Some(format!("the source is now cluster {found:?}, and the mirror is of cluster {expected:?}"))
}

pub fn plan(state: &State, catalog: &Catalog, name: &Arc<str>, survey: &Survey) -> Plan {
    let mut planner = Planner::new(state, catalog, name, &survey.view.cluster_id);
    if let Some(reason) = planner.plan.mismatch.clone() {
        state.active_topics_of(name).for_each(|(topic, _)| planner.fail(topic, &reason));
        return planner.plan;
    }
    for (topic, source) in survey.view.topics.iter().filter(|(_, source)| source.exists()) {
        if let Err(reason) = planner.consider(topic, source, survey.details.get(topic)) {
            planner.plan.skipped.push((Arc::clone(topic), reason));
        }
    }
    let is_ours = |topic: &&Arc<str>| {
        state.topics.get(*topic).is_some_and(|record| record.mirror.name == *name)
    };
    let deleted: Vec<_> = survey.deleted.iter().filter(is_ours).cloned().collect();
    planner.plan.changes.extend(state.plan_stop(&mut planner.mirror, &deleted));
    planner.finish()
}

impl<'a> Planner<'a> {
    /// `name` must be a mirror's. Look at the plan's `mismatch` before going on.
    pub fn new(
        state: &'a State,
        catalog: &'a Catalog,
        name: &'a Arc<str>,
        cluster_id: &str,
    ) -> Self {
        let known = &state.mirrors[name];
        let held: usize = catalog.topics().map(|topic| topic.partitions.len()).sum();
        Self {
            state,
            catalog,
            name,
            mirror: MirrorRecord { source_cluster_id: Some(cluster_id.into()), ..known.clone() },
            plan: Plan { mismatch: mismatch(catalog, known, cluster_id), ..Plan::default() },
            used_ids: state.topics.values().map(|topic| topic.topic_id).collect(),
            room: PARTITIONS_MAX.saturating_sub(held.max(state.partitions.len())),
        }
    }

    pub fn finish(mut self) -> Plan {
        if self.mirror != self.state.mirrors[self.name] {
            self.plan.changes.insert(0, Change::Mirror(Arc::clone(self.name), Some(self.mirror)));
        }
        self.plan
    }

    /// Follows a topic of the mirror, or takes up a new one. It never touches a topic that takes writes.
    fn consider(
        &mut self,
        topic: &Arc<str>,
        source: &TopicView,
        details: Option<&Details>,
    ) -> Result<(), String> {
        let known = self.state.topics.get(topic);
        let ours = known.filter(|known| known.mirror.name == *self.name);
        let replaced = ours
            .and_then(|known| known.source_topic_id.zip(source.id))
            .filter(|(was, is)| was != is);
        match (ours, replaced, details) {
            (Some(known), None, _) if !known.mirror.removed => {
                self.follow(topic, known, source, details)
            }
            (Some(known), Some((was, is)), _) if !known.mirror.removed => {
                self.fail(topic, &format!("the topic was deleted and re-created on the source (its ID was {was} and is {is})"));
                Ok(())
            }
            _ if !self.mirror.wants(topic) => Ok(()),
            (_, Some(_), _) => Err(
                "the source has a new topic of this name; `add --truncate` replaces the local one"
                    .into(),
            ),
            _ if self.mirror.detached.contains(topic) => Ok(()),
            _ if known.is_some_and(|known| !known.mirror.removed) => self.check_free(topic),
            // The source got it from us. That is how topics flow in both directions.
            (.., Some(details)) if self.is_loop(details) => Ok(()),
            _ if self.catalog.topic(topic).is_some() || known.is_some() => {
                Err("this node has a topic of that name; `add` says what mirroring would cut"
                    .into())
            }
            (.., Some(details)) => {
                let fresh = |_| Event::Add { start: None, cut: None, failovers: 0 };
                self.attach(topic, source, details, fresh)
            }
            (.., None) => Ok(()),
        }
    }

    pub fn is_loop(&self, details: &Details) -> bool {
        details.lineage.upstream.contains(&self.catalog.cluster_id)
    }

    /// Fails if a mirror is still at work on `topic`.
    pub fn check_free(&self, topic: &str) -> Result<(), String> {
        match self.state.topics.get(topic).filter(|_| !self.state.is_own(topic)) {
            Some(known) if known.mirror.removed => Err("it is still being failed over".into()),
            Some(known) => Err(format!("it belongs to the mirror {}", known.mirror.name)),
            None => Ok(()),
        }
    }

    /// Makes `topic` this mirror's. `event` says how each partition starts.
    pub fn attach(
        &mut self,
        topic: &Arc<str>,
        source: &TopicView,
        details: &Details,
        event: impl Fn(i32) -> Event,
    ) -> Result<(), String> {
        if details.is_obscure {
            return Err("it has max.message.bytes=0, as a mirror has; to tell, the mirror's principal needs READ on the source's __mirror_state".into());
        }
        let local = self.catalog.topic(topic);
        let (count, local_count) =
            (source.leaders.len(), local.map_or(0, |local| local.partitions.len()));
        if local_count > count {
            return Err(format!(
                "it has {local_count} partitions here and {count} on the source; delete it here, or add partitions there"
            ));
        }
        self.take_room(count - local_count)?;
        let kept_id = || {
            source
                .id
                .filter(|&id| !self.catalog.has_used(id) && self.used_ids.insert(id))
                .unwrap_or_else(Id::random)
        };
        let record = TopicRecord {
            mirror: MirrorName { name: Arc::clone(self.name), removed: false },
            topic_id: local.map(|local| local.id).unwrap_or_else(kept_id),
            source_topic_id: source.id,
            partitions: count as i32,
            config: details.config.clone().ok(),
            upstream: details.lineage.upstream.clone(),
            throttled: Default::default(),
        };
        if self.state.topics.get(topic).is_some_and(|known| known.key(0) != record.key(0)) {
            self.plan.changes.extend(self.state.forget_topic(topic));
        }
        self.mirror.detached.remove(topic);
        self.plan.changes.push(Change::Topic(Arc::clone(topic), Some(record.clone())));
        self.add_partitions(&record, 0, event);
        Ok(())
    }

    fn follow(
        &mut self,
        topic: &Arc<str>,
        known: &TopicRecord,
        source: &TopicView,
        details: Option<&Details>,
    ) -> Result<(), String> {
        let added = source.leaders.len().saturating_sub(known.partitions as usize);
        self.take_room(added)?;
        let record = TopicRecord {
            // A source that is upgraded past 2.8 gives its topics IDs.
            source_topic_id: known.source_topic_id.or(source.id),
            partitions: known.partitions + added as i32,
            config: details
                .and_then(|details| details.config.clone().ok())
                .or_else(|| known.config.clone()),
            upstream: details.map_or(&known.upstream, |details| &details.lineage.upstream).clone(),
            ..known.clone()
        };
        if record != *known {
            self.plan.changes.push(Change::Topic(Arc::clone(topic), Some(record.clone())));
            self.add_partitions(&record, known.partitions, |_| Event::Add {
                start: None,
                cut: None,
                failovers: 0,
            });
        }
        Ok(())
    }

    fn add_partitions(&mut self, topic: &TopicRecord, first: i32, event: impl Fn(i32) -> Event) {
        let added = |index| {
            Change::Partition(topic.key(index), PartitionRecord::default().after(event(index)))
        };
        self.plan.changes.extend((first..topic.partitions).map(added));
    }

    fn take_room(&mut self, partitions: usize) -> Result<(), String> {
        self.room = self
            .room
            .checked_sub(partitions)
            .ok_or_else(|| format!("a node holds at most {PARTITIONS_MAX} partitions"))?;
        Ok(())
    }

    fn fail(&mut self, topic: &str, reason: &str) {
        let failed = self
            .state
            .entries_of(topic)
            .filter_map(|entry| entry.after(Event::Fail(Remedy::CheckSource.because(reason))));
        self.plan.changes.extend(failed);
    }
}
