//! One client's connection: reads its requests, and sends the responses in their order.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{HeaderVersion, Request};
use kmirror_io::{Closer, Stream};

use super::budget::{Account, Lease};
use super::groups::join::Caller;
use super::groups::{inspect, join, offsets};
use super::limits::{PENDING_WRITES_AGE_MAX, PENDING_WRITES_MAX, Shape};
use super::request::{Announced, End, Raw, while_holding};
use super::rights::Rights;
use super::{
    Accepted, Endpoint, Service, Site, Store, acls, alter_configs, delete_records,
    describe_configs, fetch, find_coordinator, init_producer_id, joined, list_offsets, login,
    metadata, offset_for_leader_epoch, produce, topics,
};
use crate::acl::Requester;
use crate::protocol::admin::{self, Json, to_json};
use crate::protocol::{encode_fetch_response, frame};

pub(super) async fn serve(service: Rc<Service>, site: Site, accepted: Accepted) {
    let Accepted { socket, peer, listener, account } = accepted;
    let conversation = async {
        let mut stream = Stream::adopt(socket, service.budget.limits.idle_max)?;
        if let (Site::Joined(site), Some(_)) = (&site, &listener.config.relay) {
            return joined::serve(
                (service, Rc::clone(site)),
                listener,
                (account, peer.ip()),
                stream,
            )
            .await;
        }
        let principal = login::identify(&service, &listener, &mut stream).await?;
        let is_free = service.super_users.as_ref().is_none_or(|users| users.contains(&principal));
        let requester = (!is_free).then(|| Arc::new(Requester { principal, host: peer.ip() }));
        let Site::Standalone(store) = site else {
            return Box::pin(serve_operator(&service, requester, account, stream)).await;
        };
        let Store { catalog, groups } = Store::clone(&store);
        let endpoint = Endpoint {
            service,
            catalog,
            groups,
            advertised: listener.advertised(),
            requester,
            account,
        };
        let mut client =
            Client { endpoint, stream, peer, reader: fetch::Reader::default(), pending: None };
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

/// A joined node's own listener takes only admin calls.
async fn serve_operator(
    service: &Service,
    requester: Option<Arc<Requester>>,
    account: Account,
    mut stream: Stream,
) -> Result<(), End> {
    loop {
        let announced =
            Announced::read(&mut stream, service.budget.limits, Shape::if_served).await?;
        let lease = account.take(announced.need()).await;
        let raw = announced.receive(&mut stream, lease).await?;
        let rights =
            Rights { acls: Arc::clone(&service.acls.borrow()), requester: requester.clone() };
        let response = match raw.key {
            ApiVersionsRequest::KEY => raw.answer_versions()?,
            key if admin::KEYS.contains(&key) => {
                call_admin(service, rights, &stream.closer(), &raw).await?
            }
            _ => {
                return Err(End::Refused(
                    "it is a Kafka client, and belongs on one of the cluster's listeners".into(),
                ));
            }
        };
        raw.hold(service, stream.send(response)).await??;
    }
}

struct Client {
    endpoint: Endpoint,
    stream: Stream,
    peer: SocketAddr,
    reader: fetch::Reader,
    pending: Option<Pending>,
}

/// Produce requests whose batches are appended, and which will share a sync.
struct Pending {
    since: Instant,
    /// With their correlation IDs and versions.
    writes: Vec<(i32, i16, produce::Appended)>,
    /// For their fields, so they are answered before the connection waits for memory.
    lease: Lease,
}

impl Client {
    async fn exchange(&mut self) -> Result<(), End> {
        let announced =
            Announced::read(&mut self.stream, self.endpoint.budget.limits, Shape::if_served)
                .await?;
        let lease = match self.endpoint.account.try_take(announced.need()) {
            Some(lease) => lease,
            None => {
                self.acknowledge_writes(&Lease::default()).await?;
                self.endpoint.account.take(announced.need()).await
            }
        };
        let mut raw = announced.receive(&mut self.stream, lease).await?;
        if raw.key == ProduceRequest::KEY {
            return self.produce(raw).await;
        }
        self.acknowledge_writes(&raw.frame_lease).await?;
        let response = respond(self, &mut raw).await?;
        Ok(raw.hold(&self.endpoint, self.stream.send(response)).await??)
    }

    async fn produce(&mut self, mut raw: Raw) -> Result<(), End> {
        let request = match raw.try_decode(&self.endpoint.account)? {
            Ok(request) => request,
            Err(need) => {
                self.acknowledge_writes(&raw.frame_lease).await?;
                raw.wait_for(&self.endpoint.account, need).await?
            }
        };
        let appended = produce::append(&self.endpoint, request, raw.version).await;
        let pending = self.pending.get_or_insert_with(|| Pending {
            since: Instant::now(),
            writes: Vec::new(),
            lease: Lease::default(),
        });
        // A producer has several requests in flight. Those that are here already share the sync.
        let may_wait = appended.needs_sync()
            && pending.writes.len() < PENDING_WRITES_MAX
            && pending.since.elapsed() < PENDING_WRITES_AGE_MAX
            && self.stream.has_input();
        pending.writes.push((raw.correlation_id, raw.version, appended));
        pending.lease.merge(raw.into_lease());
        if may_wait { Ok(()) } else { self.acknowledge_writes(&Lease::default()).await }
    }

    /// `next` is what the connection holds for the request that follows them.
    async fn acknowledge_writes(&mut self, next: &Lease) -> Result<(), End> {
        let Some(Pending { writes, lease, .. }) = self.pending.take() else { return Ok(()) };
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
        let limits = &self.endpoint.budget.limits;
        Ok(while_holding([&lease, next], limits, self.stream.send(frames)).await??)
    }
}

async fn respond(connection: &mut Client, raw: &mut Raw) -> Result<Vec<Bytes>, End> {
    let (endpoint, client, reader) =
        (&connection.endpoint, &connection.stream.closer(), &mut connection.reader);
    let Raw { key, version, correlation_id, .. } = *raw;
    match key {
        ApiVersionsRequest::KEY => raw.answer_versions(),
        FetchRequest::KEY => {
            if reader.is_mirror.is_none() {
                let client_id = raw.split(FetchRequest::header_version(version))?.0;
                reader.is_mirror = Some(client_id.starts_with("broker-"));
            }
            let request = raw.decode(&endpoint.account).await?;
            let response =
                raw.hold(endpoint, reader.fetch(endpoint, client, request, version)).await?;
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
            let client_id = raw.split(JoinGroupRequest::header_version(version))?.0;
            let caller = Caller { client_id, host: format!("/{}", connection.peer.ip()) };
            let request = raw.decode(&endpoint.account).await?;
            raw.reply(&raw.hold(endpoint, join::join(endpoint, request, version, caller)).await?)
        }
        SyncGroupRequest::KEY => {
            let request = raw.decode(&endpoint.account).await?;
            raw.reply(&raw.hold(endpoint, join::sync(endpoint, request, version)).await?)
        }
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
        _ => call_admin(endpoint, endpoint.rights(), client, raw).await,
    }
}

pub(super) async fn call_admin(
    service: &Service,
    rights: Rights,
    client: &Closer,
    raw: &Raw,
) -> Result<Vec<Bytes>, End> {
    let (key, body) = (raw.key, raw.split(1)?.1);
    assert!(admin::KEYS.contains(&key), "every API that is served has its arm");
    let answer = match rights.admin_call(key, &body) {
        Err(refusal) => Some(to_json(&Err::<(), _>(refusal))),
        // A promotion is called off when its caller hangs up.
        Ok(()) => tokio::select! {
            answer = service.coordinator.ask(|reply| super::Request::Admin { key, body, reply }) => answer.ok(),
            () = client.closed() => None,
        },
    };
    raw.reply(&Json::<()>::from(answer.ok_or(End::Gone)?))
}
