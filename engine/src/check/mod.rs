//! Tries what a mirror needs from its source, without a node: each broker, and each right.

mod joined;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use joined::check_joining;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{
    DescribeAclsRequest, DescribeConfigsRequest, FetchRequest, ListGroupsRequest,
    OffsetFetchRequest,
};
use kmirror_io::{Pool, run_apart};
use serde::Serialize;

use crate::acl::Filter;
use crate::client::{ClientError, ClientSettings, Cluster, ClusterView, Connection, Credentials};
use crate::clock;
use crate::config::{Address, ClientSecurity, MirrorConfig, Pattern, Properties};
use crate::protocol::{FETCH_TOPIC_IDS, RESOURCE_TOPIC, string};
use crate::security::certificate;
use crate::state::commands::some_of;

const THREAD: &str = "kmirror-check";
/// A group that nobody has a rule for. Only a right on all groups covers it.
const ANY_GROUP: &str = "kmirror-check";
/// The last version of OffsetFetch that asks about one group.
const SINGLE_GROUP: i16 = 7;

/// How a step has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// It works.
    Ok,
    /// Records would be copied, but something else needs attention.
    Warning,
    /// The mirror would not work.
    Failed,
}

/// One thing that was tried.
#[derive(Debug, Serialize)]
pub struct Step {
    /// How it has ended.
    pub verdict: Verdict,
    /// What was tried.
    pub subject: String,
    /// What was found, and what to do about it.
    pub detail: String,
}

/// Tries a mirror's `settings`, for `topics` or for all. It changes nothing on the source.
pub async fn check(settings: &Properties, topics: Option<&Pattern>) -> std::io::Result<Vec<Step>> {
    let (config, topics, pool) = (MirrorConfig::new(settings), topics.cloned(), Pool::new()?);
    let check = async move || {
        let mut steps = Steps::default();
        if let Some(config) = steps.passed("settings", config) {
            steps.source(&config, topics.as_ref(), pool).await;
        }
        steps.0
    };
    run_apart(THREAD, check).await
}

#[derive(Default)]
struct Steps(Vec<Step>);

impl Steps {
    fn add(&mut self, verdict: Verdict, subject: &str, detail: impl ToString) {
        self.0.push(Step { verdict, subject: subject.into(), detail: detail.to_string() });
    }

    fn passed<T>(&mut self, subject: &str, outcome: Result<T, impl ToString>) -> Option<T> {
        outcome.map_err(|error| self.add(Verdict::Failed, subject, error)).ok()
    }

    async fn source(&mut self, config: &MirrorConfig, topics: Option<&Pattern>, pool: Pool) {
        config.warnings.iter().for_each(|warning| self.add(Verdict::Warning, "settings", warning));
        let credentials = Credentials::new(&config.security, None, pool);
        let Some(()) = self.passed("settings", credentials.validate().await) else { return };
        let settings = ClientSettings::of(config, credentials, "kmirror-check".into());
        let mut cluster = Cluster::new(config.bootstrap.clone(), settings);
        // Only a topic that is asked for by name can be told to be forbidden.
        let named: Vec<Arc<str>> =
            topics.into_iter().flat_map(Pattern::names).map(Arc::from).collect();
        let Some(view) = self.passed("bootstrap", cluster.view(&named).await) else { return };

        let cluster_id = config.source_cluster_id.as_ref().unwrap_or(&view.cluster_id);
        let mut addresses: Vec<_> =
            view.brokers.iter().map(|(id, address)| (Some(id), address)).collect();
        addresses.sort_by_key(|&(id, _)| id);
        let others = config
            .bootstrap
            .iter()
            .filter(|address| !view.brokers.values().any(|known| known == *address));
        addresses.extend(others.map(|address| (None, address)));
        let mut connections = Vec::new();
        for (id, address) in addresses {
            let subject = id.map_or("bootstrap".into(), |id| format!("broker {id}"));
            let opened = async { cluster.connect(address).await?.checked(cluster_id).await };
            let Some(mut connection) = self.passed(&subject, opened.await) else { continue };
            self.connected(&subject, address, &config.security, &mut connection);
            connections.extend(id.map(|_| connection));
        }
        if !connections.is_empty() {
            let wanted = self.visible_topics(&view, topics);
            let outcome = self.rights(&mut connections, &wanted, config).await;
            self.passed("rights", outcome);
        }
    }

    fn connected(
        &mut self,
        subject: &str,
        address: &Address,
        security: &ClientSecurity,
        connection: &mut Connection,
    ) {
        let mut layers = vec!["DNS", "TCP"];
        layers.extend(security.tls.as_ref().map(|_| "TLS"));
        layers.extend(security.sasl.as_ref().map(|(mechanism, _)| mechanism.name()));
        self.add(Verdict::Ok, subject, format!("{address}: {}", layers.join(", ")));
        let expiry =
            connection.stream().peer_certificate().and_then(|der| certificate::expiry(der));
        if let Some(expiry) =
            expiry.filter(|expiry| *expiry < clock::now_ms() / 1000 + certificate::WARNING_SECONDS)
        {
            self.add(
                Verdict::Warning,
                subject,
                format!("its certificate expires on {}; renew it", certificate::date(expiry)),
            );
        }
    }

    fn visible_topics(&mut self, view: &ClusterView, pattern: Option<&Pattern>) -> Vec<Arc<str>> {
        let with_error = |error: Option<ResponseError>| -> Vec<_> {
            let wanted = |name: &str| {
                pattern.map_or(!name.starts_with("__"), |pattern| pattern.matches(name))
            };
            let found =
                view.topics.iter().filter(|(name, topic)| topic.error == error && wanted(name));
            found.map(|(name, _)| Arc::clone(name)).collect()
        };
        let (visible, hidden) = (with_error(None), with_error(Some(TopicAuthorizationFailed)));
        if !hidden.is_empty() {
            self.right("DESCRIBE", "topic", &hidden, 0);
        } else if visible.is_empty() {
            self.add(
                Verdict::Failed,
                "topics",
                "none is listed; if they exist, grant READ and DESCRIBE_CONFIGS on them",
            );
        }
        visible
    }

    /// Reports on one operation, which was tried on `count` resources.
    fn right(&mut self, operation: &str, kind: &str, denied: &[Arc<str>], count: usize) {
        let subject = format!("{kind}s");
        let Some(first) = denied.first() else {
            return self.add(Verdict::Ok, &subject, format!("{operation} on {count}"));
        };
        let (names, flag) = (some_of(denied), operation.replace('_', ""));
        let fix = format!(
            "kafka-acls --add --allow-principal PRINCIPAL --operation {flag} --{kind} {first}"
        );
        self.add(
            Verdict::Failed,
            &subject,
            format!("{operation} is denied on {names}; grant it: {fix}"),
        );
    }

    async fn rights(
        &mut self,
        brokers: &mut [Connection],
        topics: &[Arc<str>],
        config: &MirrorConfig,
    ) -> Result<(), ClientError> {
        // Each broker has its own copy of the rules, and lists only its own groups.
        let mut denied: [BTreeSet<Arc<str>>; 3] = Default::default();
        let mut group_count = 0;
        for broker in brokers.iter_mut() {
            denied[0].extend(unreadable(broker, topics).await?);
            denied[1].extend(undescribable(broker, topics).await?);
            let listed = broker.call(&ListGroupsRequest::default()).await?.groups;
            let groups = listed.iter().map(|group| group.group_id.as_str());
            let groups: Vec<_> = groups.filter(|group| config.wants_group(group)).collect();
            group_count += groups.len();
            denied[2].extend(forbidden_groups(broker, &groups).await?);
        }
        let [unreadable, undescribable, groups] = denied.map(Vec::from_iter);
        if !topics.is_empty() {
            self.right("READ", "topic", &unreadable, topics.len());
            self.right("DESCRIBE_CONFIGS", "topic", &undescribable, topics.len());
        }
        self.right("DESCRIBE", "group", &groups, group_count);
        if config.wants_group(ANY_GROUP)
            && !forbidden_groups(&mut brokers[0], &[ANY_GROUP]).await?.is_empty()
        {
            self.add(Verdict::Warning, "groups", "DESCRIBE is not granted on all groups, so the offsets of some may not be copied; grant it, or set mirror.groups.include");
        }
        self.acls(&mut brokers[0]).await
    }

    async fn acls(&mut self, broker: &mut Connection) -> Result<(), ClientError> {
        if broker.version::<DescribeAclsRequest>().is_err() {
            return Ok(());
        }
        let filter = DescribeAclsRequest::default()
            .with_resource_type_filter(Filter::ANY)
            .with_resource_name_filter(Some(string(ANY_GROUP)))
            .with_operation(Filter::ANY)
            .with_permission_type(Filter::ANY);
        match broker.call(&filter).await?.error_code.err() {
            Some(ClusterAuthorizationFailed) => self.add(Verdict::Warning, "cluster", "DESCRIBE is denied, so ACLs cannot be copied; grant it: kafka-acls --add --allow-principal PRINCIPAL --operation DESCRIBE --cluster"),
            _ => self.add(Verdict::Ok, "cluster", "DESCRIBE"),
        }
        Ok(())
    }
}

/// A broker checks the right before the leader and the offset, so no record has to travel.
async fn unreadable(
    broker: &mut Connection,
    topics: &[Arc<str>],
) -> Result<Vec<Arc<str>>, ClientError> {
    let topic = |name: &Arc<str>| {
        let beyond = FetchPartition::default().with_fetch_offset(i64::MAX);
        FetchTopic::default().with_topic(string(name)).with_partitions(vec![beyond])
    };
    let request = FetchRequest::default().with_topics(topics.iter().map(topic).collect());
    let version = broker.version::<FetchRequest>()?.min(FETCH_TOPIC_IDS - 1);
    let answers = broker.call_at(&request, version).await?.responses.into_iter();
    let denied = answers.filter(|topic| {
        topic.partitions.iter().any(|answer| answer.error_code == TopicAuthorizationFailed.code())
    });
    Ok(denied.map(|topic| topic.topic.as_str().into()).collect())
}

async fn undescribable(
    broker: &mut Connection,
    topics: &[Arc<str>],
) -> Result<Vec<Arc<str>>, ClientError> {
    let resource = |name: &Arc<str>| {
        let keys = Some(vec![string("cleanup.policy")]);
        DescribeConfigsResource::default()
            .with_configuration_keys(keys)
            .with_resource_type(RESOURCE_TOPIC)
            .with_resource_name(string(name))
    };
    let request =
        DescribeConfigsRequest::default().with_resources(topics.iter().map(resource).collect());
    let answers = broker.call(&request).await?.results.into_iter();
    let denied = answers.filter(|answer| answer.error_code == TopicAuthorizationFailed.code());
    Ok(denied.map(|answer| answer.resource_name.as_str().into()).collect())
}

async fn forbidden_groups(
    broker: &mut Connection,
    groups: &[&str],
) -> Result<Vec<Arc<str>>, ClientError> {
    let request = |group: &&str| OffsetFetchRequest::default().with_group_id(string(group));
    let requests: Vec<_> = groups.iter().map(request).collect();
    let version = broker.version::<OffsetFetchRequest>()?.min(SINGLE_GROUP);
    let answers = broker.call_all(&requests, version).await?.into_iter().zip(groups);
    let denied = answers.filter(|(answer, _)| answer.error_code == GroupAuthorizationFailed.code());
    Ok(denied.map(|(_, group)| Arc::from(*group)).collect())
}
