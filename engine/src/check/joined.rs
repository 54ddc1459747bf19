//! Tries what a node needs from the cluster that it is to join. It registers nothing and changes nothing.

use kafka_protocol::ResponseError::{GroupAuthorizationFailed, TopicAuthorizationFailed};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::incremental_alter_configs_request::AlterConfigsResource;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, IncrementalAlterConfigsRequest,
    OffsetCommitRequest, ProduceRequest,
};
use kmirror_io::{Pool, run_apart};

use super::{Step, Steps, THREAD, Verdict, unreadable};
use crate::batch;
use crate::client::{ClientError, Connection};
use crate::config::{JoinConfig, NodeConfig, Properties};
use crate::destination::kafka::{Applicant, Prospect};
use crate::protocol::{RESOURCE_TOPIC, string};
use crate::server;
use crate::state::STATE_TOPIC;

/// A topic and a group that nobody has a rule for. Only a right on all covers them.
const ANY: &str = "kmirror-check";
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(5);
/// Of Produce and OffsetCommit, a version that names the topic.
const BY_NAME: i16 = 8;

/// Tries the settings of a `node` that joins a cluster.
pub async fn check_joining(node: &Properties) -> std::io::Result<Vec<Step>> {
    let (node, pool) = (node.clone(), Pool::new()?);
    run_apart(THREAD, async move || try_joining(&node, pool).await).await
}

async fn try_joining(node: &Properties, pool: Pool) -> Vec<Step> {
    let mut steps = Steps::default();
    if let Some(config) = steps.passed("settings", NodeConfig::new(node)) {
        config.warnings.iter().for_each(|warning| steps.add(Verdict::Warning, "settings", warning));
        if let Some(listeners) = steps.passed("listeners", server::check(&config)) {
            let all: Vec<_> = listeners
                .iter()
                .map(|one| format!("{} at {}", one.config.name, one.advertised()))
                .collect();
            steps.add(Verdict::Ok, "listeners", all.join(", "));
        }
        if let Some(join) = config.join.clone() {
            let join = JoinConfig { start_timeout: PATIENCE, ..join };
            steps.destination(&config, join, pool).await;
        }
    }
    steps.0
}

impl Steps {
    async fn destination(&mut self, config: &NodeConfig, join: JoinConfig, pool: Pool) {
        let (security, inter_broker) =
            (join.broker_security.clone(), join.inter_broker_listener.clone());
        let applicant = Applicant {
            node_id: config.node_id,
            config: join,
            directory: config.directory.clone(),
            endpoints: Vec::new(),
            pool,
        };
        let Some(Prospect { image, brokers, replication_factor }) =
            self.passed("joining", applicant.inspect().await)
        else {
            return;
        };
        let found = format!(
            "cluster {:?} lets this node read its metadata; a mirror topic gets {replication_factor} stock replicas",
            image.cluster_id
        );
        self.add(Verdict::Ok, "joining", found);

        let mut rights = None;
        for (id, broker) in image.live_stock() {
            let subject = format!("broker {id}");
            let relayed = config.listeners.iter().filter(|listener| listener.relay.is_some());
            for listener in relayed.filter(|listener| {
                broker.protocol_id(&listener.name) != Some(listener.protocol_id() as i16)
            }) {
                let advice = "`listeners` and listener.security.protocol.map must have the brokers' names and protocols";
                self.add(
                    Verdict::Failed,
                    &subject,
                    format!("it has no listener like {}; {advice}", listener.name),
                );
            }
            let Some(mut connection) = self.passed(&subject, brokers.connect(&image, id).await)
            else {
                continue;
            };
            self.connected(
                &subject,
                &broker.address(&inter_broker).expect("it has been connected to"),
                &security,
                &mut connection,
            );
            rights = Some(connection);
        }
        let Some(mut broker) = rights else { return };
        for (is_denied, operation, kind, name) in
            self.passed("rights", denials(&mut broker).await).into_iter().flatten()
        {
            let flag = operation.replace('_', "");
            let fix = format!(
                "kafka-acls --add --allow-principal PRINCIPAL --operation {flag} --{kind} {name}"
            );
            match is_denied {
                true => self.add(
                    Verdict::Failed,
                    &format!("{kind}s"),
                    format!("{operation} is denied on {kind}s {name}; grant it: {fix}"),
                ),
                false => {
                    self.add(Verdict::Ok, &format!("{kind}s"), format!("{operation} on {name}"))
                }
            }
        }
    }
}

/// Each right with whether it is denied. A broker checks a right before it looks for the partition, and
/// none of these has one to find.
async fn denials(
    broker: &mut Connection,
) -> Result<[(bool, &'static str, &'static str, &'static str); 6], ClientError> {
    let topic = CreatableTopic::default()
        .with_name(string(ANY))
        .with_num_partitions(1)
        .with_replication_factor(1);
    let create = broker
        .call(&CreateTopicsRequest::default().with_topics(vec![topic]).with_validate_only(true))
        .await?;
    let topic = CreatePartitionsTopic::default().with_name(string(ANY));
    let grow = broker
        .call(&CreatePartitionsRequest::default().with_topics(vec![topic]).with_validate_only(true))
        .await?;
    let topic = AlterConfigsResource::default()
        .with_resource_type(RESOURCE_TOPIC)
        .with_resource_name(string(ANY));
    let alter = broker
        .call(
            &IncrementalAlterConfigsRequest::default()
                .with_resources(vec![topic])
                .with_validate_only(true),
        )
        .await?;

    let records = batch::build(0, [(ANY.into(), None)]);
    let partition =
        PartitionProduceData::default().with_index(i32::MAX).with_records(Some(records.into()));
    let topic = TopicProduceData::default()
        .with_name(string(STATE_TOPIC))
        .with_partition_data(vec![partition]);
    let write = broker
        .call_at(&ProduceRequest::default().with_acks(1).with_topic_data(vec![topic]), BY_NAME)
        .await?;
    let partition = OffsetCommitRequestPartition::default().with_partition_index(i32::MAX);
    let topic =
        OffsetCommitRequestTopic::default().with_name(string(ANY)).with_partitions(vec![partition]);
    let commit = broker
        .call_at(
            &OffsetCommitRequest::default().with_group_id(string(ANY)).with_topics(vec![topic]),
            BY_NAME,
        )
        .await?;

    let (no, all) = (TopicAuthorizationFailed.code(), "'*'");
    Ok([
        (create.topics.iter().any(|one| one.error_code == no), "CREATE", "topic", all),
        (grow.results.iter().any(|one| one.error_code == no), "ALTER", "topic", all),
        (alter.responses.iter().any(|one| one.error_code == no), "ALTER_CONFIGS", "topic", all),
        (!unreadable(broker, &[ANY.into()]).await?.is_empty(), "READ", "topic", all),
        (
            write
                .responses
                .iter()
                .flat_map(|one| &one.partition_responses)
                .any(|one| one.error_code == no),
            "WRITE",
            "topic",
            STATE_TOPIC,
        ),
        (
            commit
                .topics
                .iter()
                .flat_map(|one| &one.partitions)
                .any(|one| one.error_code == GroupAuthorizationFailed.code()),
            "READ",
            "group",
            all,
        ),
    ])
}
