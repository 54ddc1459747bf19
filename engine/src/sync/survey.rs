//! Reads what a source says about its topics.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;

use super::acls;
use super::peer::PeerState;
use crate::acl::Acl;
use crate::client::{Cause, ClientError, Cluster, ClusterView, Connection};
use crate::config::{Copied, FENCE, Pattern, Properties, TopicKey};
use crate::id::TopicPartition;
use crate::protocol::admin::{Json, LastMirroredOffsets, TopicLineage};
use crate::protocol::{CONFIG_SOURCE_TOPIC, LATEST, RESOURCE_TOPIC, error_name, string};
use crate::state::STATE_TOPIC;

/// A broker can lag behind the controller, so a topic must be missing for this long to count as deleted.
const DELETION_GRACE: Duration = Duration::from_secs(5);
const TOPICS_PER_REQUEST: usize = 500;

/// What a source says about one topic, besides its partitions.
#[derive(Clone, Debug)]
pub struct Details {
    /// The settings that are copied, or why they cannot be read.
    pub config: Result<Properties, String>,
    pub lineage: TopicLineage,
    /// Whether it is a mirror there, and nothing can be read about that.
    pub is_obscure: bool,
}

/// One look at a source.
#[derive(Clone, Debug)]
pub struct Survey {
    pub view: Arc<ClusterView>,
    pub details: BTreeMap<Arc<str>, Details>,
    /// Mirrored topics that every broker says are gone.
    pub deleted: Vec<Arc<str>>,
    /// `None` unless they were asked for.
    pub acls: Option<acls::Reading>,
    /// Why the lineages may be out of date.
    pub lineage_error: Option<String>,
}

pub struct Surveyor {
    cluster: Cluster,
    /// Topic settings that are not copied.
    excluded: Option<Pattern>,
    missing_since: HashMap<Arc<str>, Instant>,
    peer: PeerState,
}

impl Surveyor {
    pub fn new(cluster: Cluster, excluded: Option<Pattern>) -> Self {
        Self { cluster, excluded, missing_since: HashMap::new(), peer: PeerState::default() }
    }

    /// Whether a topic is missing, and another survey will soon tell whether it was deleted.
    pub fn suspects_deletion(&self) -> bool {
        !self.missing_since.is_empty()
    }

    /// Lists the topics, with the details of those that are `wanted`.
    pub async fn survey(
        &mut self,
        mirrored: &[Arc<str>],
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Survey, ClientError> {
        let view = self.cluster.view(mirrored).await?;
        let listed =
            view.topics.iter().filter(|(name, topic)| topic.error.is_none() && wanted(name));
        let names: Vec<_> = listed.map(|(name, _)| Arc::clone(name)).collect();
        let (mut details, mut is_node) = (BTreeMap::new(), true);
        for names in names.chunks(TOPICS_PER_REQUEST) {
            let read = self.cluster.with_any(async |connection| {
                connection.check_cluster(&view.cluster_id).await?;
                let is_node = connection.version::<Json<LastMirroredOffsets>>().is_ok();
                Ok((read_details(connection, names, self.excluded.as_ref()).await?, is_node))
            });
            let found;
            (found, is_node) = read.await?;
            details.extend(names.iter().cloned().zip(found));
        }
        let lineage_error =
            if is_node { None } else { self.ask_peer(&view, &mut details).await.err() };
        let deleted = self.confirm_deletions(&view).await;
        Ok(Survey { view: Arc::new(view), details, deleted, acls: None, lineage_error })
    }

    /// Fills in what the mirrors into a stock source have on record.
    async fn ask_peer(
        &mut self,
        view: &ClusterView,
        details: &mut BTreeMap<Arc<str>, Details>,
    ) -> Result<(), String> {
        let read = self.peer.catch_up(&self.cluster, view).await;
        let state = &self.peer.state;
        for (name, details) in details {
            let Some(id) = view.topics[name].id else { continue };
            details.lineage = state.lineage((name, id), &view.cluster_id, |_, _| None);
            // A topic that is itself a mirror there has its fence in place of its size limit.
            if let Some(config) =
                details.config.as_mut().ok().filter(|config| config.get(FENCE.0) == Some(FENCE.1))
            {
                details.is_obscure = !state.topics.contains_key(name);
                let limit =
                    state.topics.get(name).and_then(|topic| topic.config.as_ref()?.get(FENCE.0));
                *config = config
                    .iter()
                    .filter(|&entry| entry != FENCE)
                    .chain(limit.map(|limit| (FENCE.0, limit)))
                    .collect();
            }
        }
        read.map_err(|error| format!("cannot read the source's {STATE_TOPIC}: {error}"))
    }

    /// Reads the ACLs of the cluster that `view` is of. A failure stops nothing else.
    pub async fn acls(&mut self, view: &ClusterView) -> acls::Reading {
        let read = self.cluster.with_any(async |connection| {
            connection.check_cluster(&view.cluster_id).await?;
            acls::read(connection).await
        });
        let mut acls = read.await.map_err(|error| error.to_string())??;
        // The fence of a mirror there is not the topic's own.
        let is_fence =
            |acl: &Acl| !self.peer.state.is_own(&acl.name) && *acl == Acl::write_denial(&acl.name);
        acls.iter_mut().for_each(|acls| acls.retain(|acl| !is_fence(acl)));
        Ok(acls)
    }

    /// The offsets that a `timestamp` of ListOffsets stands for right now, in `topics` of `view`.
    pub async fn offsets(
        &self,
        view: &ClusterView,
        topics: &[&Arc<str>],
        timestamp: i64,
    ) -> Result<HashMap<TopicPartition, i64>, String> {
        let (mut by_leader, mut offsets) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for (topic, index) in topics.iter().flat_map(|&topic| {
            (0..view.topics[topic].leaders.len()).map(move |index| (topic, index))
        }) {
            let partition = TopicPartition { topic: Arc::clone(topic), partition: index as i32 };
            let (leader, _) =
                view.leader(&partition).map_err(|error| format!("{partition}: {error}"))?;
            by_leader.entry(leader.id).or_default().push((partition, leader));
        }
        for (broker, partitions) in by_leader {
            // The end is asked for first, so that no record can come between the two answers unseen.
            let ask = async {
                let mut connection = self
                    .cluster
                    .connect(&view.brokers[&broker])
                    .await?
                    .checked(&view.cluster_id)
                    .await?;
                Ok::<_, ClientError>((
                    connection.list_offsets(&partitions, LATEST).await?,
                    connection.list_offsets(&partitions, timestamp).await?,
                ))
            };
            let (ends, found) = ask.await.map_err(|error| error.to_string())?;
            for (partition, _) in partitions {
                // No record is as late as a timestamp that gets -1.
                let offset = found
                    .get(&partition)
                    .and_then(|offset| if offset < 0 { ends.get(&partition) } else { Ok(offset) });
                offsets.insert(
                    partition.clone(),
                    offset.map_err(|error| format!("{partition}: {error}"))?,
                );
            }
        }
        Ok(offsets)
    }

    /// A deletion makes the copy writable, so it takes every broker's word.
    async fn confirm_deletions(&mut self, view: &ClusterView) -> Vec<Arc<str>> {
        let unknown = view
            .topics
            .iter()
            .filter(|(_, topic)| topic.error == Some(ResponseError::UnknownTopicOrPartition));
        let since = |name: &Arc<str>| {
            (Arc::clone(name), self.missing_since.get(name).copied().unwrap_or(view.asked_at))
        };
        self.missing_since = unknown.map(|(name, _)| since(name)).collect();
        let overdue = self.missing_since.iter().filter(|&(_, &since)| {
            view.asked_at >= since + DELETION_GRACE && !view.brokers.is_empty()
        });
        let mut deleted: Vec<_> = overdue.map(|(name, _)| Arc::clone(name)).collect();
        for address in view.brokers.values() {
            if deleted.is_empty() {
                break;
            }
            let names: Vec<_> = deleted.iter().map(|name| &**name).collect();
            let asked = async { self.cluster.connect(address).await?.metadata(Some(&names)).await };
            let answer = asked
                .await
                .ok()
                .filter(|answer| answer.cluster_id.as_deref() == Some(&view.cluster_id));
            let gone = answer
                .iter()
                .flat_map(|answer| &answer.topics)
                .filter(|topic| topic.error_code == ResponseError::UnknownTopicOrPartition.code());
            let gone: std::collections::HashSet<_> =
                gone.filter_map(|topic| Some(topic.name.as_ref()?.as_str())).collect();
            deleted.retain(|name| gone.contains(&**name));
        }
        deleted
    }
}

/// The details of `names`, in their order.
async fn read_details(
    connection: &mut Connection,
    names: &[Arc<str>],
    excluded: Option<&Pattern>,
) -> Result<Vec<Details>, ClientError> {
    let mut configs = HashMap::new();
    if connection.version::<DescribeConfigsRequest>().is_ok() {
        let resource = |name: &Arc<str>| {
            DescribeConfigsResource::default()
                .with_resource_type(RESOURCE_TOPIC)
                .with_resource_name(string(name))
                .with_configuration_keys(None)
        };
        let response = connection
            .call(
                &DescribeConfigsRequest::default()
                    .with_resources(names.iter().map(resource).collect()),
            )
            .await?;
        configs.extend(
            response
                .results
                .iter()
                .map(|result| (result.resource_name.to_string(), copied_config(result, excluded))),
        );
    }
    let mut lineages = HashMap::new();
    if connection.version::<Json<LastMirroredOffsets>>().is_ok() {
        let call = LastMirroredOffsets { topics: names.iter().map(ToString::to_string).collect() };
        let answer = connection
            .call_admin(&call)
            .await?
            .map_err(|refusal| connection.error(Cause::Declined(refusal.0)))?;
        lineages.extend(answer.into_iter().map(|lineage| (lineage.topic.clone(), lineage)));
    }
    let details = |name: &Arc<str>| Details {
        config: configs
            .remove(&**name)
            .unwrap_or_else(|| Err("the source does not describe them".into())),
        lineage: lineages.remove(&**name).unwrap_or_default(),
        is_obscure: false,
    };
    Ok(names.iter().map(details).collect())
}

fn copied_config(
    result: &DescribeConfigsResult,
    excluded: Option<&Pattern>,
) -> Result<Properties, String> {
    match result.error_code.err() {
        Some(ResponseError::TopicAuthorizationFailed) => {
            return Err("the mirror's principal needs DESCRIBE_CONFIGS on the topic".into());
        }
        Some(error) => return Err(format!("the source answers {}", error_name(error))),
        None => {}
    }
    let copied = result.configs.iter().filter_map(|entry| {
        let (key, value) = (TopicKey::find(&entry.name)?, entry.value.as_deref()?.trim());
        let is_set = entry.config_source == CONFIG_SOURCE_TOPIC;
        let copy = match key.copied {
            Copied::Always => is_set || value != key.default,
            Copied::Override => is_set,
            Copied::Never => false,
        };
        (copy
            && !excluded.is_some_and(|excluded| excluded.matches(key.name))
            && key.check(value).is_ok())
        .then_some((key.name, value))
    });
    Ok(copied.collect())
}
