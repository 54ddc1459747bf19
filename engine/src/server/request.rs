//! Reads and decodes one request, within the limits.

use bytes::{Buf, Bytes};
use kafka_protocol::messages::{ApiVersionsRequest, ProduceRequest, RequestHeader};
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use kmirror_io::Stream;

use super::limits::{Budget, FIELD_BYTES, Lease, Shape};
use super::{Endpoint, api_versions};
use crate::protocol::frame::{self, Malformed, SIZE_LEN};

/// The API key, the version and the correlation ID.
const REQUEST_SIZE_MIN: usize = 8;

/// Why a connection ends.
pub(super) enum End {
    /// It is closed, idle or broken, which is an everyday event.
    Gone,
    Refused(String),
}

impl From<std::io::Error> for End {
    fn from(_: std::io::Error) -> Self {
        Self::Gone
    }
}

impl From<Malformed> for End {
    fn from(cause: Malformed) -> Self {
        Self::Refused(format!("its request is not Kafka's protocol: {cause}"))
    }
}

/// A request whose header has not been decoded.
pub(super) struct Raw {
    pub(super) key: i16,
    pub(super) version: i16,
    pub(super) correlation_id: i32,
    frame: Bytes,
    fields_max: usize,
    _frame_lease: Lease,
    fields_lease: Lease,
}

/// The size that the next frame announces, if it is within `limit`.
pub(super) fn announced_size(stream: &Stream, limit: usize) -> Result<usize, End> {
    frame::size(stream.buffered(), limit).ok_or_else(|| {
        End::Refused(match frame::foreign_protocol(stream.buffered()) {
            Some(protocol) => format!("it speaks {protocol}, which this listener does not"),
            None => {
                format!("it is not Kafka's protocol, or its request is larger than {limit} bytes")
            }
        })
    })
}

fn charge(lease: &mut Lease, bytes: usize) -> Result<(), End> {
    let exhausted = || End::Refused("the requests under way fill queued.max.request.bytes".into());
    lease.grow(bytes).then_some(()).ok_or_else(exhausted)
}

impl Raw {
    /// Reads the next request. Memory is taken for what arrives, not for what is announced.
    pub(super) async fn read(
        stream: &mut Stream,
        budget: &Budget,
        shape_of: fn(i16) -> Shape,
    ) -> Result<Self, End> {
        stream.fill(SIZE_LEN).await?;
        if announced_size(stream, shape_of(ProduceRequest::KEY).size_max)? < REQUEST_SIZE_MIN {
            return Err(Malformed("it is shorter than a header".into()).into());
        }
        stream.fill(SIZE_LEN + REQUEST_SIZE_MIN).await?;
        let mut fields = &stream.buffered()[SIZE_LEN..];
        let (key, version, correlation_id) = (fields.get_i16(), fields.get_i16(), fields.get_i32());
        if key != ApiVersionsRequest::KEY && !api_versions::serves(key, version) {
            return Err(End::Refused(format!("API {key}, version {version}, is not served")));
        }
        let Shape { size_max, fields_max } = shape_of(key);
        let size = announced_size(stream, size_max)?;
        stream.consume(SIZE_LEN);

        let (mut frame, mut lease) = (Vec::new(), budget.lease());
        while frame.len() < size {
            stream.fill(1).await?;
            let step = stream.buffered().len().min(size - frame.len());
            if frame.len() + step > frame.capacity() {
                let capacity = size.min(4 * (frame.len() + step));
                charge(&mut lease, capacity - frame.capacity())?;
                frame.reserve_exact(capacity - frame.len());
            }
            frame.extend_from_slice(&stream.buffered()[..step]);
            stream.consume(step);
        }
        Ok(Self {
            key,
            version,
            correlation_id,
            frame: frame.into(),
            fields_max,
            _frame_lease: lease,
            fields_lease: budget.lease(),
        })
    }

    fn metered<T>(
        &mut self,
        decode: impl FnOnce(&mut Metered) -> anyhow::Result<T>,
    ) -> Result<T, End> {
        let mut input = Metered { bytes: self.frame.clone(), fields_left: self.fields_max };
        let decoded =
            decode(&mut input).map_err(|cause| match input.fields_left < input.bytes.len() {
                true => End::Refused(format!(
                    "its request is malformed, or has more than {} fields",
                    self.fields_max
                )),
                false => Malformed::from_cause(cause).into(),
            })?;
        charge(&mut self.fields_lease, (self.fields_max - input.fields_left) * FIELD_BYTES)?;
        Ok(decoded)
    }

    /// The header and the body.
    pub(super) fn split(&mut self, header_version: i16) -> Result<(RequestHeader, Bytes), End> {
        self.metered(|input| {
            Ok((RequestHeader::decode(input, header_version)?, input.bytes.clone()))
        })
    }

    pub(super) fn decode<R: Request>(&mut self) -> Result<R, End> {
        let version = self.version;
        self.metered(|input| {
            RequestHeader::decode(input, R::header_version(version))?;
            R::decode(input, version)
        })
    }

    pub(super) fn reply(
        &self,
        response: &(impl Encodable + HeaderVersion),
    ) -> Result<Vec<Bytes>, End> {
        Ok(vec![frame::response(self.correlation_id, response, self.version)?])
    }

    pub(super) async fn answer<R: Request>(
        &mut self,
        endpoint: &Endpoint,
        handle: impl AsyncFnOnce(&Endpoint, R, i16) -> R::Response,
    ) -> Result<Vec<Bytes>, End> {
        let response = handle(endpoint, self.decode()?, self.version).await;
        self.reply(&response)
    }

    /// ApiVersions is answered in any version, and without a look at its body.
    pub(super) fn answer_versions(&self) -> Result<Vec<Bytes>, End> {
        let (response, version) = api_versions::handle(self.version);
        Ok(vec![frame::response(self.correlation_id, &response, version)?])
    }

    /// Gives up the bytes, and keeps what pays for the response.
    pub(super) fn into_lease(self) -> Lease {
        self.fields_lease
    }
}

/// Bytes that seem to end after so many fields. kafka-protocol reserves room for an array of any
/// length up to [`Buf::remaining`], so this bounds what it allocates. Strings and records are slices
/// of the frame, and may have any length.
struct Metered {
    bytes: Bytes,
    fields_left: usize,
}

impl Buf for Metered {
    fn remaining(&self) -> usize {
        self.bytes.len().min(self.fields_left)
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[..self.remaining()]
    }

    fn advance(&mut self, count: usize) {
        self.fields_left = self.fields_left.saturating_sub(1);
        self.bytes.advance(count);
    }
}

impl ByteBuf for Metered {
    fn peek_bytes(&mut self, range: std::ops::Range<usize>) -> Bytes {
        self.bytes.peek_bytes(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.bytes.get_bytes(size)
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        self.bytes.try_get_bytes(size)
    }
}
