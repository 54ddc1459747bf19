//! DescribeConfigs. A topic shows every key, and `mirror.name` if it has one. A broker shows none.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};

use super::Endpoint;
use crate::acl::Operation;
use crate::config::{Kind, TOPIC_KEYS, TopicConfig};
use crate::destination::TopicSpec;
use crate::protocol::{CONFIG_SOURCE_TOPIC, RESOURCE_TOPIC, string};

const CONFIG_SOURCE_DEFAULT: i8 = 5;
const TYPE_STRING: i8 = 2;

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: DescribeConfigsRequest,
    _: i16,
) -> DescribeConfigsResponse {
    let (catalog, rights) = (endpoint.catalog(), endpoint.rights());
    let mut seen = std::collections::HashSet::new();
    let describe = |asked: DescribeConfigsResource| {
        let result = DescribeConfigsResult::default()
            .with_resource_type(asked.resource_type)
            .with_error_message(None);
        if let Err(forbidden) =
            rights.settings(Operation::DescribeConfigs, asked.resource_type, &asked.resource_name)
        {
            return result
                .with_error_code(forbidden.code())
                .with_resource_name(asked.resource_name);
        }
        let keys = asked.configuration_keys.unwrap_or_default();
        let result = match catalog.topic(&asked.resource_name) {
            _ if asked.resource_type != RESOURCE_TOPIC => result,
            None => result.with_error_code(ResponseError::UnknownTopicOrPartition.code()),
            Some(topic) => {
                let spec = topic.spec();
                let wanted =
                    settings(&spec).filter(|entry| keys.is_empty() || keys.contains(&entry.name));
                result.with_configs(
                    wanted
                        .map(
                            |entry| {
                                if request.include_synonyms { with_synonym(entry) } else { entry }
                            },
                        )
                        .collect(),
                )
            }
        };
        result.with_resource_name(asked.resource_name)
    };
    let distinct = request
        .resources
        .into_iter()
        .filter(|asked| seen.insert((asked.resource_type, asked.resource_name.clone())));
    DescribeConfigsResponse::default().with_results(distinct.map(describe).collect())
}

/// Every setting of a topic.
pub(super) fn settings(spec: &TopicSpec) -> impl Iterator<Item = DescribeConfigsResourceResult> {
    let entry = |name, value, is_set, config_type| {
        DescribeConfigsResourceResult::default()
            .with_name(string(name))
            .with_value(Some(string(value)))
            .with_config_source(if is_set { CONFIG_SOURCE_TOPIC } else { CONFIG_SOURCE_DEFAULT })
            .with_config_type(config_type)
            .with_documentation(None)
    };
    let known = TOPIC_KEYS.iter().map(move |key| {
        // The numbers of Kafka's `DescribeConfigsResponse.ConfigType`.
        let config_type = match key.kind {
            Kind::Boolean => 1,
            Kind::Choice(_) => TYPE_STRING,
            Kind::Int(_) => 3,
            Kind::Long(_) => 5,
            Kind::Ratio => 6,
            Kind::Choices(_) => 7,
        };
        entry(
            key.name,
            TopicConfig::value(&spec.config, key),
            spec.config.iter().any(|(name, _)| name == key.name),
            config_type,
        )
    });
    known.chain(
        spec.mirror_name
            .as_deref()
            .map(|mirror| entry("mirror.name", mirror, true, TYPE_STRING).with_read_only(true)),
    )
}

fn with_synonym(entry: DescribeConfigsResourceResult) -> DescribeConfigsResourceResult {
    let synonym = DescribeConfigsSynonym::default()
        .with_name(entry.name.clone())
        .with_value(entry.value.clone());
    let source = entry.config_source;
    entry.with_synonyms(vec![synonym.with_source(source)])
}
