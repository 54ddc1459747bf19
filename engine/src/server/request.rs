//! Reads and decodes one request, within the limits.

use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use kafka_protocol::messages::{ProduceRequest, RequestHeader};
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Message, Request};
use kmirror_io::Stream;

use super::budget::{Account, Lease, Need, overdue};
use super::limits::{FREE_BYTES, HANDSHAKE, Shape};
use super::{Endpoint, Service, api_versions};
use crate::config::ClientLimits;
use crate::protocol::frame::{self, Malformed, SIZE_LEN};

/// The API key, the version and the correlation ID.
pub(super) const REQUEST_SIZE_MIN: usize = 8;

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
    pub(super) frame_lease: Lease,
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

/// Does `work`, which lasts as long as the client likes, unless that keeps others from memory.
/// After an error the connection must end.
pub(super) async fn while_holding<T>(
    leases: [&Lease; 2],
    limits: &ClientLimits,
    work: impl Future<Output = T>,
) -> Result<T, End> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = overdue(leases, limits.patience()) => Err(End::Refused(
            "it has held on to a part of queued.max.request.bytes that others wait for".into(),
        )),
    }
}

/// The time that a frame has to arrive.
struct Deadline {
    limits: ClientLimits,
    at: Instant,
}

impl Deadline {
    /// Waits until `len` bytes are buffered.
    async fn fill(&self, stream: &mut Stream, len: usize) -> Result<(), End> {
        while stream.buffered().len() < len {
            let left = self.at.saturating_duration_since(Instant::now());
            stream.set_timeout(left.min(self.limits.patience()).min(self.limits.idle_max));
            let filled = match left {
                Duration::ZERO => Err(std::io::ErrorKind::TimedOut.into()),
                _ => stream.fill(stream.buffered().len() + 1).await,
            };
            stream.set_timeout(self.limits.idle_max);
            filled.map_err(|error| match error.kind() {
                std::io::ErrorKind::TimedOut => End::Refused(
                    "its request arrives too slowly for mirror.request.receive.timeout.ms".into(),
                ),
                _ => End::Gone,
            })?;
        }
        Ok(())
    }
}

/// A request whose start is buffered.
pub(super) struct Announced {
    size: usize,
    fields_max: usize,
    limits: ClientLimits,
    time_left: Duration,
}

impl Announced {
    /// Waits for as much of the next request as is free, so that a bare announcement takes no memory.
    pub(super) async fn read(
        stream: &mut Stream,
        limits: ClientLimits,
        shape_of: fn(i16, i16) -> Option<Shape>,
    ) -> Result<Self, End> {
        stream.fill(1).await?;
        let deadline = Deadline { limits, at: Instant::now() + limits.receive_time_max };
        deadline.fill(stream, SIZE_LEN).await?;
        let largest = shape_of(ProduceRequest::KEY, ProduceRequest::VERSIONS.min)
            .map_or(0, |shape| shape.size_max);
        if announced_size(stream, largest)? < REQUEST_SIZE_MIN {
            return Err(Malformed("it is shorter than a header".into()).into());
        }
        deadline.fill(stream, SIZE_LEN + REQUEST_SIZE_MIN).await?;
        let (key, version, _) = start_of(&stream.buffered()[SIZE_LEN..]);
        let unserved = || End::Refused(format!("API {key}, version {version}, is not served"));
        let Shape { size_max, fields_max } = shape_of(key, version).ok_or_else(unserved)?;
        let size = announced_size(stream, size_max)?;
        stream.consume(SIZE_LEN);
        deadline.fill(stream, size.min(FREE_BYTES)).await?;
        let time_left = deadline.at.saturating_duration_since(Instant::now());
        Ok(Self { size, fields_max, limits, time_left })
    }

    pub(super) fn need(&self) -> Need {
        Need::Frame(self.size)
    }

    /// Reads the frame, which `frame_lease` pays for.
    pub(super) async fn receive(self, stream: &mut Stream, frame_lease: Lease) -> Result<Raw, End> {
        let Self { size, fields_max, limits, time_left } = self;
        let deadline = Deadline { limits, at: Instant::now() + time_left };
        let mut frame = Vec::with_capacity(size);
        while frame.len() < size {
            deadline.fill(stream, 1).await?;
            let step = stream.buffered().len().min(size - frame.len());
            frame.extend_from_slice(&stream.buffered()[..step]);
            stream.consume(step);
        }
        Ok(Raw::new(frame.into(), fields_max, frame_lease))
    }
}

/// The API key, the version and the correlation ID.
fn start_of(mut frame: &[u8]) -> (i16, i16, i32) {
    (frame.get_i16(), frame.get_i16(), frame.get_i32())
}

impl Raw {
    /// `frame` has at least [`REQUEST_SIZE_MIN`] bytes.
    pub(super) fn new(frame: Bytes, fields_max: usize, frame_lease: Lease) -> Self {
        let ((key, version, correlation_id), fields_lease) = (start_of(&frame), Lease::default());
        Self { key, version, correlation_id, frame, fields_max, frame_lease, fields_lease }
    }

    /// Reads a request from a client that has not logged in. It is too small to need the budget.
    pub(super) async fn read_handshake(
        stream: &mut Stream,
        limits: ClientLimits,
    ) -> Result<Self, End> {
        let announced = Announced::read(stream, limits, |key, version| {
            Shape::if_served(key, version).and(Some(HANDSHAKE))
        })
        .await?;
        announced.receive(stream, Lease::default()).await
    }

    /// What `decode` makes of the frame, and the memory for that, which nothing pays for yet.
    fn metered<T>(
        &self,
        decode: impl FnOnce(&mut Metered) -> anyhow::Result<T>,
    ) -> Result<(T, Need), End> {
        let mut input = Metered { bytes: self.frame.clone(), fields_left: self.fields_max };
        let decoded =
            decode(&mut input).map_err(|cause| match input.fields_left < input.bytes.len() {
                true => End::Refused(format!(
                    "its request is malformed, or has more than {} fields",
                    self.fields_max
                )),
                false => Malformed::from_cause(cause).into(),
            })?;
        Ok((decoded, Need::Fields(self.fields_max - input.fields_left)))
    }

    /// All of it but its size.
    pub(super) fn frame(&self) -> Bytes {
        self.frame.clone()
    }

    /// The client ID and the body.
    pub(super) fn split(&self, header_version: i16) -> Result<(String, Bytes), End> {
        let split = self.metered(|input| {
            let client_id = RequestHeader::decode(input, header_version)?.client_id;
            Ok((client_id.unwrap_or_default().to_string(), input.bytes.clone()))
        });
        Ok(split?.0)
    }

    /// Decodes without paying.
    pub(super) fn parse<R: Request>(&self) -> Result<(R, Need), End> {
        self.metered(|input| {
            RequestHeader::decode(input, R::header_version(self.version))?;
            R::decode(input, self.version)
        })
    }

    /// The request if there is memory for it now, and otherwise what to [`Self::wait_for`].
    pub(super) fn try_decode<R: Request>(
        &mut self,
        account: &Account,
    ) -> Result<Result<R, Need>, End> {
        let (request, need) = self.parse()?;
        let paid = account.try_take(need).map(|lease| self.fields_lease = lease);
        Ok(paid.map(|()| request).ok_or(need))
    }

    /// Decodes anew after the wait, since requests that waited decoded could take any amount.
    pub(super) async fn wait_for<R: Request>(
        &mut self,
        account: &Account,
        need: Need,
    ) -> Result<R, End> {
        self.fields_lease = account.take(need).await;
        Ok(self.parse()?.0)
    }

    pub(super) async fn decode<R: Request>(&mut self, account: &Account) -> Result<R, End> {
        match self.try_decode(account)? {
            Ok(request) => Ok(request),
            Err(need) => self.wait_for(account, need).await,
        }
    }

    /// As [`while_holding`], with this request's memory.
    pub(super) async fn hold<T>(
        &self,
        service: &Service,
        work: impl Future<Output = T>,
    ) -> Result<T, End> {
        while_holding([&self.frame_lease, &self.fields_lease], &service.budget.limits, work).await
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
        let response = handle(endpoint, self.decode(&endpoint.account).await?, self.version).await;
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
