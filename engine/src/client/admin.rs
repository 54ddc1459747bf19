//! A client for a node's admin calls.

use std::time::Duration;

use kafka_protocol::protocol::Request;
use kmirror_io::Pool;

use super::{Cause, ClientError, ClientSettings, Connection, Credentials};
use crate::config::{Address, ClientSecurity};
use crate::protocol::admin::{AdminCall, Json, Refusal, to_json};
use crate::protocol::frame::Malformed;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A promotion lasts as long as its caller allows.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// Why an admin call gave no result.
#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    /// The node was not reached, or its answer was lost.
    #[error("cannot talk to the kmirror node at {0}")]
    Connection(ClientError),
    /// The node has refused the call.
    #[error(transparent)]
    Refused(#[from] Refusal),
}

/// A connection to a kmirror node. It needs a Tokio runtime, and stays on the thread that made it.
pub struct AdminClient(Connection);

impl AdminClient {
    /// Connects to the node that listens on `address`, without TLS or SASL.
    pub async fn connect(address: &Address) -> Result<Self, AdminError> {
        Self::connect_with(address, &ClientSecurity::default()).await
    }

    /// Connects to the node that listens on `address`.
    pub async fn connect_with(
        address: &Address,
        security: &ClientSecurity,
    ) -> Result<Self, AdminError> {
        let pool = Pool::new().map_err(|error| ClientError {
            address: address.clone(),
            cause: Cause::Network(error),
        })?;
        let settings = ClientSettings {
            credentials: Credentials::new(security, None, pool),
            client_id: "kmirror-admin".into(),
            connect_timeout: CONNECT_TIMEOUT,
            request_timeout: REQUEST_TIMEOUT,
        };
        Ok(Self(Connection::open(address, &settings).await?))
    }

    /// Sends one of Kafka's own requests, at the highest version that both sides have.
    pub async fn request<R: Request>(&mut self, request: &R) -> Result<R::Response, AdminError> {
        Ok(self.0.call(request).await?)
    }

    /// Makes one call. It waits for as long as the node works on it.
    pub async fn call<C: AdminCall>(&mut self, call: &C) -> Result<C::Response, AdminError> {
        Ok(self.0.call_admin(call).await??)
    }
}

impl Connection {
    /// Makes an admin call on a connection to a kmirror node.
    pub async fn call_admin<C: AdminCall>(
        &mut self,
        call: &C,
    ) -> Result<Result<C::Response, Refusal>, ClientError> {
        self.call_admin_at(call, self.version::<Json<C>>()?).await
    }

    /// As [`Connection::call_admin`], on a listener whose list of APIs is a stock broker's.
    pub async fn call_admin_at<C: AdminCall>(
        &mut self,
        call: &C,
        version: i16,
    ) -> Result<Result<C::Response, Refusal>, ClientError> {
        let answer = self.call_at(&Json::<C>::from(to_json(call)), version).await?;
        serde_json::from_slice(&answer.bytes)
            .map_err(|cause| self.error(Malformed::from_cause(cause)))
    }
}

impl From<ClientError> for AdminError {
    fn from(error: ClientError) -> Self {
        Self::Connection(error)
    }
}
