//! InitProducerId, for idempotent producers. Like Kafka, it answers each with a new ID in epoch 0.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::{Endpoint, Request};
use crate::acl::{Operation, Resource};

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: InitProducerIdRequest,
    _: i16,
) -> InitProducerIdResponse {
    let refusal = |error: ResponseError| {
        InitProducerIdResponse::default().with_error_code(error.code()).with_producer_epoch(-1)
    };
    let rights = endpoint.rights();
    if let Some(id) = &request.transactional_id {
        let allowed = rights.check(Operation::Write, Resource::TransactionalId, id);
        return refusal(allowed.map_or_else(Into::into, |()| ResponseError::PolicyViolation));
    } else if let Err(forbidden) = rights.producer_id() {
        return refusal(forbidden.into());
    }
    match endpoint.coordinator.ask(Request::ProducerId).await {
        Ok(Ok(id)) => InitProducerIdResponse::default().with_producer_id(id.into()),
        failed => {
            failed
                .into_iter()
                .filter_map(Result::err)
                .for_each(|error| tracing::error!("cannot hand out a producer ID: {error}"));
            refusal(ResponseError::CoordinatorLoadInProgress)
        }
    }
}
