//! One client's connection: reads its requests, and sends the responses in their order.

use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request};
use kmirror_io::Stream;

use super::groups::join::Caller;
use super::groups::{inspect, join, offsets};
use super::{
    Endpoint, alter_configs, api_versions, delete_records, describe_configs, fetch,
    find_coordinator, init_producer_id, list_offsets, metadata, offset_for_leader_epoch, produce,
    topics,
};
use crate::protocol::admin::{self, Json};
use crate::protocol::encode_fetch_response;
use crate::protocol::frame::{self, Malformed, SIZE_LEN};

/// The largest request. A Fetch for every partition that a node can have fits.
const REQUEST_SIZE_MAX: usize = 8 << 20;
/// The largest Produce request.
const PRODUCE_SIZE_MAX: usize = 32 << 20;
/// How many Produce requests of one connection can share a sync.
const PENDING_WRITES_MAX: usize = 32;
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
    let (Ok(peer), Ok(stream)) = (socket.peer_addr(), Stream::adopt(socket, IDLE_TIMEOUT)) else {
        return;
    };
    let mut client =
        Client { endpoint, stream, peer, reader: fetch::Reader::default(), writes: Vec::new() };
    let end = loop {
        if let Err(end) = client.exchange().await {
            break end;
        }
    };
    if let End::Refused(reason) = end {
        tracing::warn!("closing the connection from {peer}: {reason}");
    }
}

struct Client {
    endpoint: Rc<Endpoint>,
    stream: Stream,
    peer: SocketAddr,
    reader: fetch::Reader,
    /// Produce requests whose batches are appended, with their correlation IDs and versions.
    writes: Vec<(i32, i16, produce::Appended)>,
}

impl Client {
    async fn exchange(&mut self) -> Result<(), End> {
        let raw = read_request(&mut self.stream).await?;
        if raw.key != ApiVersionsRequest::KEY && !api_versions::serves(raw.key, raw.version) {
            return Err(End::Refused(format!(
                "API {}, version {}, is not served",
                raw.key, raw.version
            )));
        } else if raw.key != ProduceRequest::KEY {
            self.acknowledge_writes().await?;
            let response = respond(self, raw).await?;
            return Ok(self.stream.send(response).await?);
        }
        let appended = produce::append(&self.endpoint, raw.decode()?, raw.version).await;
        // A producer has several requests in flight. Those that are here already share the sync.
        let may_wait = appended.needs_sync()
            && self.writes.len() < PENDING_WRITES_MAX
            && self.stream.has_input();
        self.writes.push((raw.correlation_id, raw.version, appended));
        if may_wait { Ok(()) } else { self.acknowledge_writes().await }
    }

    async fn acknowledge_writes(&mut self) -> Result<(), End> {
        let writes = std::mem::take(&mut self.writes);
        let synced =
            produce::sync(&self.endpoint.pool, writes.iter().map(|(.., appended)| appended)).await;
        let mut frames = Vec::new();
        for (correlation_id, version, appended) in writes {
            // Closing the connection is the only way to tell a producer that wants no answer.
            let response = appended.into_response(&synced).map_err(|reason| {
                End::Refused(format!("its write with acks=0 has failed: {reason}"))
            })?;
            frames.extend(
                response
                    .map(|response| frame::response(correlation_id, &response, version))
                    .transpose()?,
            );
        }
        Ok(self.stream.send(frames).await?)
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
    let refusal = |start: &[u8], limit: usize| {
        End::Refused(match frame::foreign_protocol(start) {
            Some(protocol) => {
                format!("it speaks {protocol}, and this is a plaintext Kafka listener")
            }
            None => format!(
                "it is not Kafka's protocol, or its request is larger than {} MiB",
                limit >> 20
            ),
        })
    };
    let size =
        frame::size(stream.buffered(), PRODUCE_SIZE_MAX).filter(|&size| size >= REQUEST_SIZE_MIN);
    let size = size.ok_or_else(|| refusal(stream.buffered(), PRODUCE_SIZE_MAX))?;
    stream.fill(SIZE_LEN + REQUEST_SIZE_MIN).await?;
    if size > REQUEST_SIZE_MAX
        && !stream.buffered()[SIZE_LEN..].starts_with(&ProduceRequest::KEY.to_be_bytes())
    {
        return Err(refusal(stream.buffered(), REQUEST_SIZE_MAX));
    }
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
    /// The header and the body.
    fn split(&self, header_version: i16) -> Result<(RequestHeader, Bytes), Malformed> {
        let mut frame = self.frame.clone();
        Ok((
            RequestHeader::decode(&mut frame, header_version).map_err(Malformed::from_cause)?,
            frame,
        ))
    }

    fn decode<R: Request>(&self) -> Result<R, Malformed> {
        R::decode(&mut self.split(R::header_version(self.version))?.1, self.version)
            .map_err(Malformed::from_cause)
    }

    async fn answer<R: Request>(
        &self,
        endpoint: &Endpoint,
        handle: impl AsyncFnOnce(&Endpoint, R, i16) -> R::Response,
    ) -> Result<Vec<Bytes>, End> {
        let response = handle(endpoint, self.decode()?, self.version).await;
        Ok(vec![frame::response(self.correlation_id, &response, self.version)?])
    }
}

async fn respond(connection: &mut Client, raw: Raw) -> Result<Vec<Bytes>, End> {
    let (endpoint, client, reader) =
        (&*connection.endpoint, &connection.stream.closer(), &mut connection.reader);
    let Raw { key, version, correlation_id, .. } = raw;
    match key {
        ApiVersionsRequest::KEY => {
            let (response, version) = api_versions::handle(version);
            Ok(vec![frame::response(correlation_id, &response, version)?])
        }
        FetchRequest::KEY => {
            let response = reader.fetch(endpoint, client, raw.decode()?, version).await;
            Ok(encode_fetch_response(correlation_id, &response, version))
        }
        MetadataRequest::KEY => raw.answer(endpoint, metadata::handle).await,
        ListOffsetsRequest::KEY => raw.answer(endpoint, list_offsets::handle).await,
        OffsetForLeaderEpochRequest::KEY => {
            raw.answer(endpoint, offset_for_leader_epoch::handle).await
        }
        InitProducerIdRequest::KEY => raw.answer(endpoint, init_producer_id::handle).await,
        FindCoordinatorRequest::KEY => raw.answer(endpoint, find_coordinator::handle).await,
        CreateTopicsRequest::KEY => raw.answer(endpoint, topics::create).await,
        DeleteTopicsRequest::KEY => raw.answer(endpoint, topics::delete).await,
        DescribeConfigsRequest::KEY => raw.answer(endpoint, describe_configs::handle).await,
        IncrementalAlterConfigsRequest::KEY => raw.answer(endpoint, alter_configs::handle).await,
        CreatePartitionsRequest::KEY => raw.answer(endpoint, topics::grow).await,
        DeleteRecordsRequest::KEY => raw.answer(endpoint, delete_records::handle).await,
        DescribeClusterRequest::KEY => raw.answer(endpoint, metadata::describe_cluster).await,
        JoinGroupRequest::KEY => {
            let client_id = raw
                .split(JoinGroupRequest::header_version(version))?
                .0
                .client_id
                .unwrap_or_default()
                .to_string();
            let caller = Caller { client_id, host: format!("/{}", connection.peer.ip()) };
            raw.answer(endpoint, async |endpoint, request: JoinGroupRequest, version| {
                join::join(endpoint, request, version, caller).await
            })
            .await
        }
        SyncGroupRequest::KEY => raw.answer(endpoint, join::sync).await,
        HeartbeatRequest::KEY => raw.answer(endpoint, join::heartbeat).await,
        LeaveGroupRequest::KEY => raw.answer(endpoint, join::leave).await,
        OffsetCommitRequest::KEY => raw.answer(endpoint, offsets::commit).await,
        OffsetFetchRequest::KEY => raw.answer(endpoint, offsets::fetch).await,
        OffsetDeleteRequest::KEY => raw.answer(endpoint, offsets::delete).await,
        ListGroupsRequest::KEY => raw.answer(endpoint, inspect::list).await,
        DescribeGroupsRequest::KEY => raw.answer(endpoint, inspect::describe).await,
        DeleteGroupsRequest::KEY => raw.answer(endpoint, inspect::delete).await,
        _ => {
            assert!(admin::KEYS.contains(&key), "every API that is served has its arm");
            let body = raw.split(1)?.1;
            // A promotion is called off when its caller hangs up.
            let answer = tokio::select! {
                answer = endpoint.coordinator.ask(|reply| super::Request::Admin { key, body, reply }) => answer.ok(),
                () = client.closed() => None,
            };
            Ok(vec![frame::response(
                correlation_id,
                &Json::<()>::from(answer.ok_or(End::Gone)?),
                version,
            )?])
        }
    }
}
