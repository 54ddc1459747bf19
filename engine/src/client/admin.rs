//! Admin calls on a connection to a kmirror node.

use bytes::Bytes;

use super::{ClientError, Connection};
use crate::protocol::admin::{AdminCall, Json, Refusal, to_json};
use crate::protocol::frame::Malformed;

impl Connection {
    /// Makes an admin call on a connection to a kmirror node.
    pub async fn call_admin<C: AdminCall>(
        &mut self,
        call: &C,
    ) -> Result<Result<C::Response, Refusal>, ClientError> {
        self.call_admin_at::<C>(to_json(call), self.version::<Json<C>>()?).await
    }

    /// As [`Connection::call_admin`], for a call that is JSON already. The listener may have a stock
    /// broker's list of APIs.
    pub async fn call_admin_at<C: AdminCall>(
        &mut self,
        body: Bytes,
        version: i16,
    ) -> Result<Result<C::Response, Refusal>, ClientError> {
        let answer = self.call_at(&Json::<C>::from(body), version).await?;
        serde_json::from_slice(&answer.bytes)
            .map_err(|cause| self.error(Malformed::from_cause(cause)))
    }
}
