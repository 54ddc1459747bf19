//! One client's connection: reads each request, and sends the response before reading the next.

use std::net::TcpStream;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::{
    ApiVersionsRequest, FetchRequest, ListOffsetsRequest, MetadataRequest,
    OffsetForLeaderEpochRequest, ProduceRequest, RequestHeader,
};
use kafka_protocol::protocol::{Decodable, Request};
use kmirror_io::{Closer, Stream};

use super::{
    AdminRequest, Endpoint, api_versions, fetch, list_offsets, metadata, offset_for_leader_epoch,
    produce,
};
use crate::protocol::admin::{self, Json};
use crate::protocol::encode_fetch_response;
use crate::protocol::frame::{self, Malformed, SIZE_LEN};

/// The largest request. A Fetch for every partition that a node can have fits.
const REQUEST_SIZE_MAX: usize = 8 << 20;
/// The API key, the version and the correlation ID.
const REQUEST_SIZE_MIN: usize = 8;
/// Kafka's default `connections.max.idle.ms`.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// Why a connection ends.
enum End {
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

pub(super) async fn serve(endpoint: Rc<Endpoint>, socket: TcpStream) {
    let (Ok(peer), Ok(mut stream)) = (socket.peer_addr(), Stream::adopt(socket, IDLE_TIMEOUT))
    else {
        return;
    };
    let (mut reader, client) = (fetch::Reader::default(), stream.closer());
    let end = loop {
        let exchange = async {
            let request = read_request(&mut stream).await?;
            Ok(stream.send(respond(&endpoint, &client, &mut reader, request).await?).await?)
        };
        if let Err(end) = exchange.await {
            break end;
        }
    };
    if let End::Refused(reason) = end {
        tracing::warn!("closing the connection from {peer}: {reason}");
    }
}

/// A request whose header has not been decoded.
struct Raw {
    key: i16,
    version: i16,
    correlation_id: i32,
    frame: Bytes,
}

async fn read_request(stream: &mut Stream) -> Result<Raw, End> {
    stream.fill(SIZE_LEN).await?;
    let start = stream.buffered();
    let Some(size) = frame::size(start, REQUEST_SIZE_MAX).filter(|&size| size >= REQUEST_SIZE_MIN)
    else {
        return Err(End::Refused(match frame::foreign_protocol(start) {
            Some(protocol) => {
                format!("it speaks {protocol}, and this is a plaintext Kafka listener")
            }
            None => format!(
                "it is not Kafka's protocol, or its request is larger than {} MiB",
                REQUEST_SIZE_MAX >> 20
            ),
        }));
    };
    stream.consume(SIZE_LEN);
    let frame = stream.read_bytes(size).await?;
    let mut fields = &frame[..];
    Ok(Raw {
        key: fields.get_i16(),
        version: fields.get_i16(),
        correlation_id: fields.get_i32(),
        frame,
    })
}

impl Raw {
    fn body(&self, header_version: i16) -> Result<Bytes, Malformed> {
        let mut frame = self.frame.clone();
        RequestHeader::decode(&mut frame, header_version).map_err(Malformed::from_cause)?;
        Ok(frame)
    }

    fn decode<R: Request>(&self) -> Result<R, Malformed> {
        R::decode(&mut self.body(R::header_version(self.version))?, self.version)
            .map_err(Malformed::from_cause)
    }

    async fn answer<R: Request>(
        &self,
        handle: impl AsyncFnOnce(R) -> R::Response,
    ) -> Result<Vec<Bytes>, End> {
        Ok(vec![frame::response(self.correlation_id, &handle(self.decode()?).await, self.version)?])
    }
}

async fn respond(
    endpoint: &Endpoint,
    client: &Closer,
    reader: &mut fetch::Reader,
    raw: Raw,
) -> Result<Vec<Bytes>, End> {
    let Raw { key, version, correlation_id, .. } = raw;
    match key {
        ApiVersionsRequest::KEY => {
            let (response, version) = api_versions::handle(version);
            Ok(vec![frame::response(correlation_id, &response, version)?])
        }
        _ if !api_versions::serves(key, version) => {
            Err(End::Refused(format!("API {key}, version {version}, is not served")))
        }
        FetchRequest::KEY => {
            let response = reader.fetch(endpoint, client, raw.decode()?, version).await;
            Ok(encode_fetch_response(correlation_id, &response, version))
        }
        MetadataRequest::KEY => {
            raw.answer(async |request: MetadataRequest| {
                metadata::handle(endpoint, request, version)
            })
            .await
        }
        ListOffsetsRequest::KEY => {
            raw.answer(async |request: ListOffsetsRequest| {
                list_offsets::handle(endpoint, request, version).await
            })
            .await
        }
        OffsetForLeaderEpochRequest::KEY => {
            raw.answer(async |request: OffsetForLeaderEpochRequest| {
                offset_for_leader_epoch::handle(&endpoint.catalog(), request)
            })
            .await
        }
        ProduceRequest::KEY => match produce::handle(&endpoint.catalog(), raw.decode()?, version) {
            Some(response) => Ok(vec![frame::response(correlation_id, &response, version)?]),
            // Closing the connection is the only way to tell a producer that wants no answer.
            None => Err(End::Refused("it writes to a read-only topic with acks=0".into())),
        },
        _ => {
            assert!(admin::KEYS.contains(&key), "every API that is served has its arm");
            let body = raw.body(1)?;
            let answer = endpoint
                .coordinator
                .ask(|reply| AdminRequest { key, body, reply })
                .await
                .map_err(|_| End::Gone)?;
            Ok(vec![frame::response(correlation_id, &Json::<()>::from(answer), version)?])
        }
    }
}
