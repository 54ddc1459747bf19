//! The size and header around every message.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Encodable, HeaderVersion};

/// The size field that starts every frame.
pub const SIZE_LEN: usize = 4;

/// Bytes that do not follow the protocol, or a message that does not fit its version.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

impl Malformed {
    /// Keeps the words of a codec's error.
    pub fn from_cause(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string().escape_debug().to_string())
    }
}

/// What a peer speaks, if its first bytes give it away. As a size, each is over 300 MiB.
pub fn foreign_protocol(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x15 | 0x16, 0x03, ..] => Some("TLS"),
        _ if start.starts_with(b"SSH-") => Some("SSH"),
        _ if [b"HTTP", b"GET ", b"POST", b"HEAD", b"<!DO", b"<htm"]
            .iter()
            .any(|word| start.starts_with(*word)) =>
        {
            Some("HTTP")
        }
        _ => None,
    }
}

/// The size that `start` announces, if it is within `limit`.
pub fn size(start: &[u8], limit: usize) -> Option<usize> {
    usize::try_from(i32::from_be_bytes(*start.first_chunk()?)).ok().filter(|&size| size <= limit)
}

/// The frame around `contents`.
pub fn sized(contents: Bytes) -> Vec<Bytes> {
    vec![Bytes::copy_from_slice(&(contents.len() as u32).to_be_bytes()), contents]
}

fn framed<E: std::fmt::Display>(
    write: impl FnOnce(&mut BytesMut) -> Result<(), E>,
) -> Result<Bytes, Malformed> {
    let mut bytes = BytesMut::with_capacity(256);
    bytes.put_u32(0);
    write(&mut bytes).map_err(Malformed::from_cause)?;
    let size = i32::try_from(bytes.len() - SIZE_LEN).map_err(Malformed::from_cause)?;
    bytes[..SIZE_LEN].copy_from_slice(&size.to_be_bytes());
    Ok(bytes.freeze())
}

/// The frame of a request.
pub fn request<M: Encodable + HeaderVersion>(
    header: &RequestHeader,
    body: &M,
) -> Result<Bytes, Malformed> {
    let version = header.request_api_version;
    framed(|bytes| {
        header.encode(bytes, M::header_version(version)).and_then(|()| body.encode(bytes, version))
    })
}

/// The frame of a response.
pub fn response<M: Encodable + HeaderVersion>(
    correlation_id: i32,
    body: &M,
    version: i16,
) -> Result<Bytes, Malformed> {
    let header = ResponseHeader::default().with_correlation_id(correlation_id);
    framed(|bytes| {
        header.encode(bytes, M::header_version(version)).and_then(|()| body.encode(bytes, version))
    })
}
