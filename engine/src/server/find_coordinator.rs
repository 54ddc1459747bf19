//! FindCoordinator. It is the first call of a transactional producer, so it carries the explanation.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::{Denial, Endpoint};
use crate::acl::{Operation, Resource};
use crate::batch::validate::NO_TRANSACTIONS;
use crate::protocol::string;

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: FindCoordinatorRequest,
    version: i16,
) -> FindCoordinatorResponse {
    let rights = endpoint.rights();
    let check = |key: &str| -> Result<(), Denial> {
        // Clients retry COORDINATOR_NOT_AVAILABLE for ever, and give up on this one.
        let refusal = |reason: &str| Err((ResponseError::InvalidRequest, reason.into()));
        match request.key_type {
            GROUP => Ok(rights.group(Operation::Describe, key)?),
            TRANSACTION => {
                rights.check(Operation::Describe, Resource::TransactionalId, key)?;
                refusal(NO_TRANSACTIONS)
            }
            _ => refusal("a standalone kmirror node has no share groups"),
        }
    };
    let host: StrBytes = string(&endpoint.advertised.host);
    let find = |key: &str| match check(key) {
        Ok(()) => Coordinator::default()
            .with_node_id(endpoint.node_id.into())
            .with_host(host.clone())
            .with_port(endpoint.advertised.port.into())
            .with_error_message(None),
        Err((code, reason)) => Coordinator::default()
            .with_node_id((-1).into())
            .with_port(-1)
            .with_error_code(code.code())
            .with_error_message(Some(reason.into())),
    };
    if version >= 4 {
        let keys = request.coordinator_keys.iter();
        return FindCoordinatorResponse::default()
            .with_coordinators(keys.map(|key| find(key).with_key(key.clone())).collect());
    }
    let answer = find(&request.key);
    FindCoordinatorResponse::default()
        .with_error_code(answer.error_code)
        .with_error_message(answer.error_message)
        .with_node_id(answer.node_id)
        .with_host(answer.host)
        .with_port(answer.port)
}
