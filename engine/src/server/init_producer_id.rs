//! InitProducerId, for idempotent producers. Like Kafka, it answers each with a new ID in epoch 0.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::{Endpoint, Request};

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: InitProducerIdRequest,
    _: i16,
) -> InitProducerIdResponse {
    let refusal = |error: ResponseError| {
        InitProducerIdResponse::default().with_error_code(error.code()).with_producer_epoch(-1)
    };
    if request.transactional_id.is_some() {
        return refusal(ResponseError::PolicyViolation);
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
