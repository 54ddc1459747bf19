//! One client's connection: reads its requests, and sends the responses in their order.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{HeaderVersion, Request};
use kmirror_io::{Closer, Stream};

use super::groups::join::Caller;
use super::groups::{inspect, join, offsets};
use super::limits::{Lease, PENDING_WRITES_MAX, Shape};
use super::request::{End, Raw};
use super::{
    Accepted, Endpoint, Service, acls, alter_configs, delete_records, describe_configs, fetch,
    find_coordinator, init_producer_id, list_offsets, login, metadata, offset_for_leader_epoch,
    produce, topics,
};
use crate::acl::Requester;
use crate::protocol::admin::{self, Json, to_json};
use crate::protocol::{encode_fetch_response, frame};

pub(super) async fn serve(service: Rc<Service>, accepted: Accepted) {
    let Accepted { socket, peer, listener, place: _place } = accepted;
    let conversation = async {
        let mut stream = Stream::adopt(socket, service.budget.limits.idle_max)?;
        let principal = login::identify(&service, &listener, &mut stream).await?;
        let is_free = service.super_users.as_ref().is_none_or(|users| users.contains(&principal));
        let requester = (!is_free).then(|| Arc::new(Requester { principal, host: peer.ip() }));
        let endpoint = Endpoint { service, advertised: listener.advertised(), requester };
        let mut client =
            Client { endpoint, stream, peer, reader: fetch::Reader::default(), writes: Vec::new() };
        // A connection that never logs in does not pay for the room that the handlers take.
        Box::pin(async {
            loop {
                client.exchange().await?
            }
        })
        .await
    };
    if let Err::<(), _>(End::Refused(reason)) = conversation.await {
        tracing::warn!("closing the connection from {peer}: {reason}");
    }
}

struct Client {
    endpoint: Endpoint,
    stream: Stream,
    peer: SocketAddr,
    reader: fetch::Reader,
    /// Produce requests whose batches are appended, with their correlation IDs and versions.
    writes: Vec<(i32, i16, Lease, produce::Appended)>,
}

impl Client {
    async fn exchange(&mut self) -> Result<(), End> {
        let mut raw = Raw::read(&mut self.stream, &self.endpoint.budget, Shape::of).await?;
        if raw.key != ProduceRequest::KEY {
            self.acknowledge_writes().await?;
            let response = respond(self, &mut raw).await?;
            return Ok(self.stream.send(response).await?);
        }
        let appended = produce::append(&self.endpoint, raw.decode()?, raw.version).await;
        // A producer has several requests in flight. Those that are here already share the sync.
        let may_wait = appended.needs_sync()
            && self.writes.len() < PENDING_WRITES_MAX
            && self.stream.has_input();
        self.writes.push((raw.correlation_id, raw.version, raw.into_lease(), appended));
        if may_wait { Ok(()) } else { self.acknowledge_writes().await }
    }

    async fn acknowledge_writes(&mut self) -> Result<(), End> {
        let writes = std::mem::take(&mut self.writes);
        let synced =
            produce::sync(&self.endpoint.pool, writes.iter().map(|(.., appended)| appended)).await;
        let mut frames = Vec::new();
        for (correlation_id, version, _lease, appended) in writes {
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

async fn respond(connection: &mut Client, raw: &mut Raw) -> Result<Vec<Bytes>, End> {
    let (endpoint, client, reader) =
        (&connection.endpoint, &connection.stream.closer(), &mut connection.reader);
    let Raw { key, version, correlation_id, .. } = *raw;
    match key {
        ApiVersionsRequest::KEY => raw.answer_versions(),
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
        DescribeAclsRequest::KEY => raw.answer(endpoint, acls::describe).await,
        CreateAclsRequest::KEY => raw.answer(endpoint, acls::create).await,
        DeleteAclsRequest::KEY => raw.answer(endpoint, acls::delete).await,
        SaslHandshakeRequest::KEY | SaslAuthenticateRequest::KEY => login::out_of_turn(raw),
        _ => call_admin(endpoint, client, raw).await,
    }
}

async fn call_admin(
    endpoint: &Endpoint,
    client: &Closer,
    raw: &mut Raw,
) -> Result<Vec<Bytes>, End> {
    let (key, body) = (raw.key, raw.split(1)?.1);
    assert!(admin::KEYS.contains(&key), "every API that is served has its arm");
    let answer = match endpoint.rights().admin_call(key, &body) {
        Err(refusal) => Some(to_json(&Err::<(), _>(refusal))),
        // A promotion is called off when its caller hangs up.
        Ok(()) => tokio::select! {
            answer = endpoint.coordinator.ask(|reply| super::Request::Admin { key, body, reply }) => answer.ok(),
            () = client.closed() => None,
        },
    };
    raw.reply(&Json::<()>::from(answer.ok_or(End::Gone)?))
}
