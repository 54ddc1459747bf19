//! kmirror's admin calls. Each is defined here once, for the node and for its clients.
//!
//! They travel on the Kafka listener, in a Kafka frame whose body is JSON. Kafka has assigned them
//! no API keys, so they use a private range.

use std::marker::PhantomData;
use std::ops::RangeInclusive;

use bytes::Bytes;
use kafka_protocol::protocol::buf::{ByteBuf, ByteBufMut};
use kafka_protocol::protocol::{
    Decodable, Encodable, HeaderVersion, Message, Request, VersionRange,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::state::{LostRange, PartitionState};

/// The API keys of the admin calls.
pub(crate) const KEYS: RangeInclusive<i16> = 12_790..=DescribeMirrors::KEY;

/// A request to a node's coordinator.
pub trait AdminCall: Serialize + DeserializeOwned {
    /// Its API key.
    const KEY: i16;
    /// What it returns.
    type Response: Serialize + DeserializeOwned;
}

/// The node has refused a call, for the reason given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// Reports on every mirrored partition.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DescribeMirrors {
    /// Only this mirror.
    pub mirror: Option<String>,
}

impl AdminCall for DescribeMirrors {
    const KEY: i16 = 12_790;
    type Response = Vec<Description>;
}

/// One partition of a mirror, or a problem of the mirror that no partition shows. What is unknown is
/// `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    /// The mirror's name.
    pub mirror: String,
    /// The topic's name.
    pub topic: Option<String>,
    /// The partition's number.
    pub partition: Option<i32>,
    /// The source's high watermark.
    pub source_offset: Option<i64>,
    /// The end of the copy.
    pub destination_offset: Option<i64>,
    /// How many offsets the copy lacks.
    pub lag: Option<i64>,
    /// Where the partition is in the life of a mirror.
    pub state: PartitionState,
    /// What keeps it from being copied.
    pub error_message: Option<String>,
    /// Why it lags, when that is not an error.
    pub note: Option<String>,
    /// Offsets that the source deleted before they were copied.
    pub lost_ranges: Vec<LostRange>,
    /// The copy has everything that the source had this long ago.
    pub recovery_point_age_ms: Option<u64>,
    /// How long ago the source last answered for the partition.
    pub last_contact_age_ms: Option<u64>,
}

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
