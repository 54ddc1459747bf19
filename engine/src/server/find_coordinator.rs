//! FindCoordinator. It is the first call of a transactional producer, so it carries the explanation.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};

use super::Endpoint;
use crate::batch::validate::NO_TRANSACTIONS;
use crate::protocol::string;

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: FindCoordinatorRequest,
    version: i16,
) -> FindCoordinatorResponse {
    // Clients retry COORDINATOR_NOT_AVAILABLE for ever, and give up on this one.
    let refusal = |reason| {
        let nobody = Coordinator::default().with_node_id((-1).into()).with_port(-1);
        nobody
            .with_error_code(ResponseError::InvalidRequest.code())
            .with_error_message(Some(string(reason)))
    };
    let answer = match request.key_type {
        GROUP => Coordinator::default()
            .with_node_id(endpoint.node_id.into())
            .with_host(string(&endpoint.advertised.host))
            .with_port(endpoint.advertised.port.into())
            .with_error_message(None),
        TRANSACTION => refusal(NO_TRANSACTIONS),
        _ => refusal("a standalone kmirror node has no share groups"),
    };
    if version >= 4 {
        let keys = request.coordinator_keys.into_iter();
        return FindCoordinatorResponse::default()
            .with_coordinators(keys.map(|key| answer.clone().with_key(key)).collect());
    }
    FindCoordinatorResponse::default()
        .with_error_code(answer.error_code)
        .with_error_message(answer.error_message)
        .with_node_id(answer.node_id)
        .with_host(answer.host)
        .with_port(answer.port)
}
