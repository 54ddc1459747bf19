//! kmirror's admin calls. Each is defined here once, for the node and for its clients.
//!
//! They travel on the Kafka listener, in a Kafka frame whose body is JSON. Kafka has assigned them
//! no API keys, so they use a private range.

mod calls;
mod snapshot;
mod summary;

use std::marker::PhantomData;

use bytes::Bytes;
pub use calls::*;
use kafka_protocol::protocol::buf::{ByteBuf, ByteBufMut};
use kafka_protocol::protocol::{
    Decodable, Encodable, HeaderVersion, Message, Request, VersionRange,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use snapshot::*;
pub use summary::*;

/// A request to a node's coordinator.
pub trait AdminCall: Serialize + DeserializeOwned + Sync + 'static {
    /// Its API key.
    const KEY: i16;
    /// What it returns.
    type Response: Serialize + DeserializeOwned + Send;
}

/// The node has refused a call, for the reason given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// The body of a request or response.
pub(crate) struct Json<T> {
    pub(crate) bytes: Bytes,
    message: PhantomData<T>,
}

impl<T> From<Bytes> for Json<T> {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, message: PhantomData }
    }
}

pub(crate) fn to_json(message: &impl Serialize) -> Bytes {
    serde_json::to_vec(message).expect("our messages are plain data").into()
}

impl<T> Message for Json<T> {
    const VERSIONS: VersionRange = VersionRange { min: 0, max: 0 };
    const DEPRECATED_VERSIONS: Option<VersionRange> = None;
}

impl<T> Encodable for Json<T> {
    fn encode<B: ByteBufMut>(&self, buffer: &mut B, _: i16) -> anyhow::Result<()> {
        buffer.put_slice(&self.bytes);
        Ok(())
    }

    fn compute_size(&self, _: i16) -> anyhow::Result<usize> {
        Ok(self.bytes.len())
    }
}

impl<T> Decodable for Json<T> {
    fn decode<B: ByteBuf>(buffer: &mut B, _: i16) -> anyhow::Result<Self> {
        Ok(buffer.copy_to_bytes(buffer.remaining()).into())
    }
}

impl<T> HeaderVersion for Json<T> {
    /// For a request, the last version without tagged fields. For a response, the first with them.
    fn header_version(_: i16) -> i16 {
        1
    }
}

impl<C: AdminCall> Request for Json<C> {
    const KEY: i16 = C::KEY;
    type Response = Json<()>;
}
