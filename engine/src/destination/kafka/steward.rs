//! Carries out the plans, through the controller's own APIs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, CreatePartitionsRequest, CreateTopicsRequest,
    ElectLeadersRequest, IncrementalAlterConfigsRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};

use super::Joined;
use super::acls::write_denial;
use super::brokers::{check, group};
use super::image::{Image, Place};
use super::leading::PARTITIONS_PER_REQUEST;
use super::plan::{Edits, NewTopic, Plan, Situation, plan};
use super::replicas::Ask;
use super::store::Key;
use crate::acl::Resource;
use crate::client::by_topic;
use crate::config::FENCE;
use crate::id::TopicPartition;
use crate::protocol::{LATEST, RESOURCE_TOPIC, string};

const TIMEOUT_MS: i32 = 4000;
/// How soon a plan is made again while there is something to wait for, after an error, and otherwise.
const BUSY_INTERVAL: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const IDLE_INTERVAL: Duration = Duration::from_secs(5);
/// Each partition and each setting is a record, of which the controller takes 10,000 at a time.
const TOPICS_PER_REQUEST: usize = 200;

/// What has gone wrong.
#[derive(Default)]
pub(super) struct Troubles {
    pub(super) by_topic: HashMap<Arc<str>, String>,
    /// The topics that are known not to have been created.
    pub(super) refused: HashSet<Arc<str>>,
}

impl Troubles {
    /// Notes the answer about one topic. A step that was done already has not failed.
    fn note(&mut self, action: &str, topic: &str, code: i16, message: &Option<StrBytes>) {
        let is_done = [ResponseError::TopicAlreadyExists, ResponseError::ElectionNotNeeded]
            .iter()
            .any(|done| done.code() == code);
        self.note_all(action, [topic], check(if is_done { 0 } else { code }, message.as_ref()));
    }

    fn note_all<T>(
        &mut self,
        action: &str,
        topics: impl IntoIterator<Item = impl AsRef<str>>,
        outcome: Result<T, String>,
    ) -> Option<T> {
        let note = |error: String| {
            self.by_topic.extend(
                topics
                    .into_iter()
                    .map(|topic| (topic.as_ref().into(), format!("cannot {action}: {error}"))),
            )
        };
        outcome.map_err(note).ok()
    }
}

fn ids(replicas: &[i32]) -> Vec<BrokerId> {
    replicas.iter().map(|&id| id.into()).collect()
}

impl Joined {
    /// Sends a step of the last plan to the controller.
    async fn act<R: Request>(&self, request: &R) -> Result<R::Response, String> {
        self.check_stint(self.planned_in.get())?;
        self.control(request).await
    }

    fn plan(&self, image: &Image) -> Plan {
        self.planned_in.set(self.stint());
        let (tables, acls) = (self.store.tables.borrow(), Arc::clone(&self.cluster_acls.borrow()));
        plan(&Situation {
            image,
            node: self.id,
            is_live: self.registration(image).is_some_and(|own| own.is_live()),
            wishes: &self.wishes.borrow(),
            homes: &tables.homes,
            replication_factor: self.defaults.replication_factor,
            is_denied: &|topic| tables.is_claimed(&write_denial(topic)),
            is_restricted: &|topic| acls.covering(Resource::Topic, topic).next().is_some(),
            is_yielding: &|partition| self.is_yielding(partition),
            is_drained: &|place| self.seat(place).is_some_and(|seat| seat.check_drained().is_ok()),
        })
    }

    /// Never returns.
    pub(super) async fn keep_in_line(&self) {
        loop {
            let image = self.observed.fresh_image().await;
            let (mut plan, mut troubles) = (self.plan(&image), Troubles::default());
            let evictions = std::mem::take(&mut plan.evict);
            let is_idle = plan == Plan::default() && evictions.is_empty();
            self.assign(&evictions, &mut troubles).await;
            if plan != Plan::default() {
                // Another node may have failed a topic over, and it must not be taken back on an old wish.
                let caught_up = self.catch_up().await;
                let is_current =
                    self.store.tables.borrow().news.is_empty() && !self.store.is_digesting.get();
                let names: Vec<_> = self.wishes.borrow().keys().cloned().collect();
                if troubles.note_all("go on", names, caught_up).is_some()
                    && is_current
                    && self.observed.is_fresh()
                {
                    let image = self.image();
                    self.carry_out(&image, self.plan(&image), &mut troubles).await;
                }
            }
            let wait = match () {
                () if !troubles.by_topic.is_empty() => RETRY_INTERVAL,
                () if is_idle && !self.is_releasing(&image) => IDLE_INTERVAL,
                () => BUSY_INTERVAL,
            };
            let before = self.troubles.replace(troubles);
            if let Some((topic, error)) = self
                .troubles
                .borrow()
                .by_topic
                .iter()
                .find(|(topic, _)| !before.by_topic.contains_key(*topic))
            {
                tracing::warn!("topic {topic}: {error} (retrying)");
            }
            let _ = tokio::time::timeout(wait, self.work.notified()).await;
        }
    }

    /// Whether the node leads a partition that it is to give up, once its followers have all of it.
    fn is_releasing(&self, image: &Image) -> bool {
        let seats = self.seats.borrow();
        seats
            .keys()
            .filter_map(|&place| image.at(place))
            .any(|(topic, partition)| !self.keeps(image, topic, partition))
    }

    async fn carry_out(&self, image: &Image, plan: Plan, troubles: &mut Troubles) {
        troubles.refused.extend(plan.troubles.iter().map(|(topic, _)| Arc::clone(topic)));
        troubles.by_topic.extend(plan.troubles);
        // Topics of many partitions go alone.
        let mut budget = 0;
        let fits = |_: &_, (_, replicas, _): &(_, Vec<_>, _)| {
            budget += replicas.len() + PARTITIONS_PER_REQUEST / TOPICS_PER_REQUEST;
            budget < PARTITIONS_PER_REQUEST || std::mem::take(&mut budget) == 0
        };
        for topics in plan.create.chunk_by(fits) {
            self.create(topics, troubles).await;
        }
        let denials = plan.deny.iter().map(|(topic, holds)| (write_denial(topic), *holds));
        let denied = async {
            self.check_stint(self.planned_in.get())?;
            self.change_claims(denials.collect()).await
        }
        .await;
        troubles.note_all(
            "change the ACL that denies writes",
            plan.deny.iter().map(|(topic, _)| topic),
            denied,
        );
        for topics in plan.configure.chunks(TOPICS_PER_REQUEST) {
            self.configure(topics, troubles).await;
            // No other setting may stand in the way of the fence.
            let fence = |(topic, edits): &(Arc<str>, Edits)| {
                let edit = edits
                    .iter()
                    .find(|(key, _)| *key == FENCE.0 && troubles.by_topic.contains_key(topic))?;
                Some((Arc::clone(topic), vec![edit.clone()]))
            };
            self.configure(&topics.iter().filter_map(fence).collect::<Vec<_>>(), troubles).await;
        }
        let homes = plan.homes.iter().map(|&((topic_id, partition), ref home)| {
            Key::Home { topic_id, partition }.with(home.as_ref())
        });
        let stored = self.write(|_| Ok(homes.clone().collect())).await;
        troubles.note_all(
            "hand it over",
            plan.homes.iter().filter_map(|(place, _)| Some(&image.at(*place)?.0.name)),
            stored,
        );

        let (taken, released): (Vec<_>, Vec<_>) =
            plan.assign.into_iter().partition(|(_, replicas)| replicas.contains(&self.id));
        self.assign(&released, troubles).await;
        if !(taken.is_empty() && plan.grow.is_empty()) {
            let work = async {
                self.grow(&plan.grow, troubles).await;
                self.assign(&taken, troubles).await;
                Ok(())
            };
            let outcome = self.uncordoned(work).await;
            let topics = taken
                .iter()
                .map(|(partition, _)| &partition.topic)
                .chain(plan.grow.iter().map(|(topic, _)| topic));
            troubles.note_all("take it", topics, outcome);
        }
        self.elect(&plan.elect).await;
        self.join(image, &plan.join, troubles).await;
    }

    pub(super) async fn create(&self, topics: &[NewTopic], troubles: &mut Troubles) {
        let creatable = topics.iter().map(|(name, partitions, settings)| {
            let assignments = (0..).zip(partitions).map(|(index, replicas)| {
                CreatableReplicaAssignment::default()
                    .with_partition_index(index)
                    .with_broker_ids(ids(replicas))
            });
            let configs = settings.iter().filter_map(|(key, value)| {
                Some(
                    CreatableTopicConfig::default()
                        .with_name(string(key))
                        .with_value(Some(string(value.as_ref()?))),
                )
            });
            CreatableTopic::default()
                .with_name(string(name))
                .with_num_partitions(-1)
                .with_replication_factor(-1)
                .with_assignments(assignments.collect())
                .with_configs(configs.collect())
        });
        let response = self
            .act(
                &CreateTopicsRequest::default()
                    .with_topics(creatable.collect())
                    .with_timeout_ms(TIMEOUT_MS),
            )
            .await;
        let response =
            troubles.note_all("create the topic", topics.iter().map(|(name, ..)| name), response);
        for answer in response.iter().flat_map(|response| &response.topics) {
            troubles.note(
                "create the topic",
                &answer.name,
                answer.error_code,
                &answer.error_message,
            );
            let is_final = answer.error_code.err().is_some_and(|error| {
                !error.is_retriable() && error != ResponseError::TopicAlreadyExists
            });
            troubles.refused.extend(is_final.then(|| answer.name.as_str().into()));
        }
    }

    async fn grow(&self, topics: &[(Arc<str>, Vec<Vec<i32>>)], troubles: &mut Troubles) {
        for (name, added) in topics {
            let count =
                self.image().topic(name).map_or(0, |topic| topic.partitions.len()) + added.len();
            let assignments = added.iter().map(|replicas| {
                CreatePartitionsAssignment::default().with_broker_ids(ids(replicas))
            });
            let wanted = self.wishes.borrow().get(name).map(|wish| wish.spec.partitions);
            // The image may have moved on since the plan, and partitions can never be taken away.
            if wanted != Some(count as i32) {
                continue;
            }
            let topic = CreatePartitionsTopic::default()
                .with_name(string(name))
                .with_count(count as i32)
                .with_assignments(Some(assignments.collect()));
            let response = self
                .act(
                    &CreatePartitionsRequest::default()
                        .with_topics(vec![topic])
                        .with_timeout_ms(TIMEOUT_MS),
                )
                .await;
            for answer in troubles
                .note_all("add partitions", [name], response)
                .iter()
                .flat_map(|response| &response.results)
            {
                troubles.note("add partitions", name, answer.error_code, &answer.error_message);
            }
        }
    }

    async fn configure(&self, topics: &[(Arc<str>, Edits)], troubles: &mut Troubles) {
        if topics.is_empty() {
            return;
        }
        let resources = topics.iter().map(|(name, edits)| {
            let edits = edits.iter().map(|(key, value)| {
                // 0 sets, and 1 deletes.
                let edit = AlterableConfig::default()
                    .with_name(string(key))
                    .with_config_operation(value.is_none().into());
                edit.with_value(value.as_deref().map(string))
            });
            AlterConfigsResource::default()
                .with_resource_type(RESOURCE_TOPIC)
                .with_resource_name(string(name))
                .with_configs(edits.collect())
        });
        let response = self
            .act(&IncrementalAlterConfigsRequest::default().with_resources(resources.collect()))
            .await;
        let response =
            troubles.note_all("change its settings", topics.iter().map(|(name, _)| name), response);
        for answer in response.iter().flat_map(|response| &response.responses) {
            troubles.note(
                "change its settings",
                &answer.resource_name,
                answer.error_code,
                &answer.error_message,
            );
        }
    }

    async fn assign(&self, all: &[(TopicPartition, Vec<i32>)], troubles: &mut Troubles) {
        for assignments in all.chunks(PARTITIONS_PER_REQUEST) {
            let partitions = assignments.iter().map(|(partition, replicas)| {
                (
                    partition,
                    ReassignablePartition::default()
                        .with_partition_index(partition.partition)
                        .with_replicas(Some(ids(replicas)).filter(|ids| !ids.is_empty())),
                )
            });
            let topics = by_topic(partitions).into_iter().map(|(name, partitions)| {
                ReassignableTopic::default().with_name(string(name)).with_partitions(partitions)
            });
            let request = AlterPartitionReassignmentsRequest::default()
                .with_topics(topics.collect())
                .with_timeout_ms(TIMEOUT_MS);
            let response = self.act(&request).await;
            let response = response.and_then(|response| {
                check(response.error_code, response.error_message.as_ref()).map(|()| response)
            });
            let response = troubles.note_all(
                "reassign it",
                assignments.iter().map(|(partition, _)| &partition.topic),
                response,
            );
            for topic in response.iter().flat_map(|response| &response.responses) {
                topic.partitions.iter().for_each(|answer| {
                    troubles.note(
                        "reassign it",
                        &topic.name,
                        answer.error_code,
                        &answer.error_message,
                    )
                });
            }
        }
    }

    /// If it fails, the next plan has it again.
    async fn elect(&self, all: &[TopicPartition]) {
        for partitions in all.chunks(PARTITIONS_PER_REQUEST) {
            let topics =
                by_topic(partitions.iter().map(|partition| (partition, partition.partition)));
            let topics = topics.into_iter().map(|(name, indexes)| {
                TopicPartitions::default().with_topic(string(name)).with_partitions(indexes)
            });
            let _ = self
                .act(
                    &ElectLeadersRequest::default()
                        .with_topic_partitions(Some(topics.collect()))
                        .with_timeout_ms(TIMEOUT_MS),
                )
                .await;
        }
    }

    /// A leader believes the offset that a follower fetches at, so nothing has to be copied.
    async fn join(&self, image: &Image, places: &[Place], troubles: &mut Troubles) {
        let Some(broker_epoch) = self.membership.broker_epoch.get() else { return };
        let by_leader =
            group(places.iter().filter_map(|&place| Some((image.at(place)?.1.leader, place))));
        let join = async |(leader, places): (i32, Vec<Place>)| {
            let replicas = self.replicas(image, leader);
            let fetch = async {
                let ends = replicas.offsets(&places, LATEST).await?.into_iter();
                let asks = ends.filter_map(|(place, end)| {
                    Some(Ask { place, offset: end.ok()?, last_epoch: None, max_bytes: 0 })
                });
                replicas.fetch((self.id, broker_epoch), &asks.collect::<Vec<_>>()).await
            };
            (fetch.await, places)
        };
        for (answers, places) in
            futures_util::future::join_all(by_leader.into_iter().map(join)).await
        {
            let names = places.iter().filter_map(|&place| Some(&image.at(place)?.0.name));
            // Other errors only say that the leader has not seen the assignment yet.
            let refusal = ResponseError::TopicAuthorizationFailed.code();
            let outcome = answers.and_then(|answers| {
                check(
                    answers
                        .values()
                        .map(|answer| answer.error_code)
                        .find(|&code| code == refusal)
                        .unwrap_or(0),
                    None,
                )
            });
            troubles.note_all("follow its leader", names, outcome);
        }
    }
}
