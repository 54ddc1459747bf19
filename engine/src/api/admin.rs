//! The admin calls, to a node in this process or in another.

use kmirror_io::mailbox::Sender;

use super::remote::Remote;
use crate::client::{ClientError, Connection};
use crate::config::{Address, ClientSecurity};
use crate::protocol::admin::{AdminCall, Json, Refusal, to_json};
use crate::server::Request;

/// Why a call gave no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The node was not reached, or its answer was lost. The call may have taken effect.
    #[error("cannot talk to the kmirror node at {0}")]
    Connection(String),
    /// The node has refused the call.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The node in this process has stopped. The call may have taken effect.
    #[error("the node has stopped")]
    Stopped,
}

impl From<ClientError> for CallError {
    fn from(error: ClientError) -> Self {
        Self::Connection(error.to_string())
    }
}

/// Makes the calls of [`admin`](crate::admin), several at once if need be.
///
/// [`Node::admin`](crate::Node::admin) gives one for a node in this process. One for another node
/// connects again when it finds its connection closed.
#[derive(Clone)]
pub struct AdminClient(Route);

#[derive(Clone)]
enum Route {
    Local(Sender<Request>),
    Remote(Remote),
}

impl AdminClient {
    pub(crate) fn local(coordinator: Sender<Request>) -> Self {
        Self(Route::Local(coordinator))
    }

    /// Connects to the node that listens on `address`, without TLS or SASL.
    pub async fn connect(address: &Address) -> Result<Self, CallError> {
        Self::connect_with(address, &ClientSecurity::default()).await
    }

    /// Connects to the node that listens on `address`.
    pub async fn connect_with(
        address: &Address,
        security: &ClientSecurity,
    ) -> Result<Self, CallError> {
        Ok(Self(Route::Remote(Remote::connect(address, security).await?)))
    }

    /// Makes one call, and waits for as long as the node works on it.
    ///
    /// Dropping the future is like interrupting the command: a promotion that still waits is called
    /// off, and what the node has begun to change is finished.
    pub async fn call<C: AdminCall>(&self, call: &C) -> Result<C::Response, CallError> {
        let body = to_json(call);
        let answer = match &self.0 {
            Route::Local(coordinator) => {
                let asked = coordinator.ask(|reply| Request::Admin { key: C::KEY, body, reply });
                let answer = asked.await.map_err(|_| CallError::Stopped)?;
                serde_json::from_slice(&answer).map_err(|cause| {
                    Refusal(format!("the answer does not fit the call: {cause}"))
                })?
            }
            Route::Remote(remote) => {
                let ask = async |node: &mut Connection| {
                    node.call_admin_at::<C>(body, node.version::<Json<C>>()?).await
                };
                remote.with_connection(ask).await?
            }
        };
        Ok(answer?)
    }
}
