//! IncrementalAlterConfigs, for topics. The coordinator decides; this is its form on the wire.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::incremental_alter_configs_request::AlterConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse};

use super::topics::{change, on_the_wire};
use super::{Denial, Endpoint, TopicChange};
use crate::acl::Operation;
use crate::config::Edit;
use crate::protocol::RESOURCE_TOPIC;

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: IncrementalAlterConfigsRequest,
    _: i16,
) -> IncrementalAlterConfigsResponse {
    let rights = endpoint.rights();
    let asked = request.resources.iter().map(|resource| {
        rights.settings(
            Operation::AlterConfigs,
            resource.resource_type,
            &resource.resource_name,
        )?;
        edits(resource)
    });
    let outcomes = change(endpoint, asked, request.validate_only).await;
    let responses = request.resources.iter().zip(outcomes).map(|(resource, outcome)| {
        let (error_code, error_message) = on_the_wire(&outcome);
        AlterConfigsResourceResponse::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name.clone())
            .with_error_code(error_code)
            .with_error_message(error_message)
    });
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}

fn edits(resource: &AlterConfigsResource) -> Result<(Arc<str>, TopicChange), Denial> {
    if resource.resource_type != RESOURCE_TOPIC {
        return Err((
            ResponseError::InvalidRequest,
            "only topics have settings here; `kmirror alter` changes the node's".into(),
        ));
    }
    let edits = resource.configs.iter().map(|entry| {
        let edit = match (entry.config_operation, entry.value.as_deref().map(String::from)) {
            (0, Some(value)) => Edit::Set(value),
            (1, _) => Edit::Delete,
            (2, Some(value)) => Edit::Append(value),
            (3, Some(value)) => Edit::Subtract(value),
            _ => {
                return Err((
                    ResponseError::InvalidRequest,
                    "the operation is unknown, or its value is null".into(),
                ));
            }
        };
        Ok((entry.name.to_string(), edit))
    });
    Ok((
        resource.resource_name.as_str().into(),
        TopicChange::Configure(edits.collect::<Result<_, _>>()?),
    ))
}
