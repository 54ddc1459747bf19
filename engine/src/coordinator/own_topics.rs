//! What clients may do to topics: anything to the node's own, and nothing to a mirror's.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::Coordinator;
use crate::config::{Edit, Properties, TopicConfig};
use crate::destination::{Destination, TopicSpec};
use crate::id::{Id, is_internal, is_legal_name};
use crate::log::LogError;
use crate::server::{Denial, TopicChange, TopicChanges, read_only, storage};
use crate::state::Change;
use crate::sync::topics::PARTITIONS_MAX;

impl<D: Destination> Coordinator<D> {
    /// Returns each topic as it is afterwards, or was before it was deleted.
    pub(super) async fn change_topics(
        &mut self,
        request: TopicChanges,
    ) -> Vec<Result<TopicSpec, Denial>> {
        let held: usize =
            self.destination.catalog().topics().map(|topic| topic.partitions.len()).sum();
        let mut room = PARTITIONS_MAX.saturating_sub(held);
        let (mut planned, mut outcomes) = (BTreeMap::new(), Vec::new());
        // A request has one kind of change.
        let deletes = matches!(request.topics.first(), Some((_, TopicChange::Delete)));
        for (name, change) in request.topics {
            let outcome = match change {
                _ if planned.contains_key(&name) => {
                    Err((ResponseError::InvalidRequest, "the request names the topic twice".into()))
                }
                TopicChange::Delete => self.own_topic(&name),
                TopicChange::Grow(partitions) => self.plan_growth(&name, partitions, &mut room),
                TopicChange::Configure(edits) => self.plan_edits(&name, &edits),
                TopicChange::Create { partitions, config } => {
                    self.plan_creation(&name, partitions, config, &mut room)
                }
            };
            planned.extend(outcome.as_ref().ok().map(|spec| (name, spec.clone())));
            outcomes.push(outcome);
        }
        let specs = planned.into_values().collect();
        let done = match (request.validate_only, deletes) {
            (true, _) => Ok(()),
            (false, true) => self.delete_topics(specs).await,
            (false, false) => self.destination.ensure_topics(specs).await,
        };
        if let Err(error) = done {
            outcomes
                .iter_mut()
                .filter(|outcome| outcome.is_ok())
                .for_each(|outcome| *outcome = Err(storage(&error)));
        }
        self.open_own_partitions().await;
        outcomes
    }

    fn plan_creation(
        &self,
        name: &Arc<str>,
        partitions: i32,
        config: Properties,
        room: &mut usize,
    ) -> Result<TopicSpec, Denial> {
        if !is_legal_name(name) || is_internal(name) {
            let rule = "a topic's name has 1 to 249 of A-Z a-z 0-9 . _ - and does not start with two underscores";
            return Err((ResponseError::InvalidTopicException, rule.into()));
        } else if self.destination.catalog().topic(name).is_some()
            || self.state.topics.contains_key(name)
        {
            return Err((
                ResponseError::TopicAlreadyExists,
                format!("Topic '{name}' already exists."),
            ));
        }
        TopicConfig::check(&config).map_err(|problem| (ResponseError::InvalidConfig, problem))?;
        take_room(room, partitions)?;
        Ok(TopicSpec {
            name: Arc::clone(name),
            id: Id::random(),
            partitions,
            config,
            mirror_name: None,
        })
    }

    fn plan_growth(
        &self,
        name: &str,
        partitions: i32,
        room: &mut usize,
    ) -> Result<TopicSpec, Denial> {
        let spec = self.own_topic(name)?;
        if partitions <= spec.partitions {
            return Err((
                ResponseError::InvalidPartitions,
                format!("the topic has {} partitions already", spec.partitions),
            ));
        }
        take_room(room, partitions - spec.partitions).map(|()| TopicSpec { partitions, ..spec })
    }

    fn plan_edits(&self, name: &str, edits: &[(String, Edit)]) -> Result<TopicSpec, Denial> {
        let spec = self.own_topic(name)?;
        if edits.iter().any(|(key, _)| key.starts_with("mirror.")) {
            return Err((
                ResponseError::PolicyViolation,
                "the mirror.* keys are changed with `kmirror add`, `failover` and `alter`".into(),
            ));
        }
        let config = TopicConfig::edit(spec.config.clone(), edits)
            .map_err(|problem| (ResponseError::InvalidConfig, problem))?;
        Ok(TopicSpec { config, ..spec })
    }

    /// The topic, if a client may change it.
    fn own_topic(&self, name: &str) -> Result<TopicSpec, Denial> {
        let catalog = self.destination.catalog();
        let topic = catalog
            .topic(name)
            .ok_or((ResponseError::UnknownTopicOrPartition, "there is no such topic".into()))?;
        if is_internal(name) || !self.state.is_own(name) {
            Err(read_only(topic))
        } else {
            Ok(topic.spec())
        }
    }

    async fn delete_topics(&mut self, specs: Vec<TopicSpec>) -> Result<(), LogError> {
        // The state goes first, since it would bring the topics back.
        let forgotten = specs.iter().flat_map(|spec| {
            let lmos = self
                .state
                .lmos_of(spec.id, 0..i32::MAX)
                .map(|(key, _)| Change::Lmo(key.clone(), None));
            self.state.forget_topic(&spec.name).chain(lmos)
        });
        self.commit(forgotten.collect()).await?;
        self.publish_states();
        self.destination.delete_topics(specs).await
    }
}

fn take_room(room: &mut usize, partitions: i32) -> Result<(), Denial> {
    let left = usize::try_from(partitions)
        .ok()
        .filter(|&count| count > 0)
        .and_then(|count| room.checked_sub(count));
    *room = left.ok_or_else(|| {
        (
            ResponseError::InvalidPartitions,
            format!("a topic has at least 1 partition, and a node at most {PARTITIONS_MAX}"),
        )
    })?;
    Ok(())
}
