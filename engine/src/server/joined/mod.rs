//! A joined node's connections on the cluster's listeners.
//!
//! To the cluster's clients the node is one more broker, and they send it anything. It relays their
//! frames, logins included, to a stock broker. That broker so also tells what a client may see, and
//! whether it is a follower.

mod clients;
mod followers;
mod session;
mod upstream;

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use kmirror_io::Stream;
use upstream::Upstream;

use super::budget::Account;
use super::connection::call_admin;
use super::limits::{RELAYED_HANDSHAKE, Shape};
use super::listener::Listener;
use super::request::{Announced, End, Raw};
use super::rights::Rights;
use super::{Service, login};
use crate::acl::{Acls, Operation, Requester};
use crate::destination::kafka::{Brokers, Guest, Image, Place, Seat};
use crate::protocol::admin::{AdminCall, Forward, ReportShare};
use crate::protocol::encode_fetch_response;

/// The cluster, for the connections of one shard.
pub(super) struct Site {
    guest: Guest,
    brokers: Brokers,
}

impl Site {
    pub(super) fn new(guest: Guest) -> Self {
        Self { brokers: guest.brokers(), guest }
    }

    fn image(&self) -> Arc<Image> {
        Arc::clone(&self.guest.image.borrow())
    }

    /// What the cluster's ACLs allow.
    fn rights_of(&self, acls: &Arc<Acls>, principal: String, host: IpAddr) -> Rights {
        let is_free = !self.guest.has_authorizer() || self.guest.super_users.contains(&principal);
        Rights {
            acls: Arc::clone(acls),
            requester: (!is_free).then(|| Arc::new(Requester { principal, host })),
        }
    }

    /// The seat of a partition, for a peer that believes `current_epoch` to be its leader epoch.
    fn seat(&self, place: Place, current_epoch: i32) -> Result<Arc<Seat>, ResponseError> {
        let seat = self.guest.seats.borrow().get(&place).filter(|seat| seat.is_valid()).cloned();
        match seat.ok_or(ResponseError::NotLeaderOrFollower)? {
            seat if current_epoch > seat.leader_epoch => Err(ResponseError::UnknownLeaderEpoch),
            seat if (0..seat.leader_epoch).contains(&current_epoch) => {
                Err(ResponseError::FencedLeaderEpoch)
            }
            seat => Ok(seat),
        }
    }
}

struct Peer {
    service: Rc<Service>,
    site: Rc<Site>,
    listener: Arc<Listener>,
    account: Account,
    stream: Stream,
    upstream: Upstream,
    /// How many more of its SASL tokens have to be taken before it gets a client's limits.
    tokens_due: usize,
    /// Whether it may act as a broker, once that is known.
    is_broker: Option<bool>,
    reader: followers::Reader,
}

pub(super) async fn serve(
    (service, site): (Rc<Service>, Rc<Site>),
    listener: Arc<Listener>,
    (account, host): (Account, IpAddr),
    mut stream: Stream,
) -> Result<(), End> {
    stream.set_timeout(service.budget.limits.login_time_max);
    login::start_tls(&listener, &mut stream).await?;
    let (config, mut is_broker) = (&listener.config, None);
    let relay = config.relay.as_ref().expect("it is one of the cluster's listeners");
    let mut upstream = Upstream::new(Rc::clone(&site), &listener, &service, host);
    if !relay.is_inter_broker {
        is_broker = Some(false);
    } else if config.mechanisms.is_empty() && !site.guest.has_authorizer() {
        // Whoever gets in may do anything on a stock broker too.
        is_broker = Some(true);
    }
    if config.mechanisms.is_empty() && stream.peer_certificate().is_some() {
        let principal = format!("User:{}", login::certified_user(&listener, &stream)?);
        let rights = site.rights_of(&service.acls.borrow(), principal.clone(), host);
        is_broker = Some(rights.cluster(Operation::ClusterAction).is_ok());
        upstream.stand_in(principal, rights.requester.is_none());
    }
    let tokens_due = usize::from(!config.mechanisms.is_empty());
    let mut peer = Peer {
        service,
        site,
        listener,
        account,
        stream,
        upstream,
        tokens_due,
        is_broker,
        reader: Default::default(),
    };
    Box::pin(async {
        loop {
            peer.exchange().await?
        }
    })
    .await
}

impl Peer {
    async fn exchange(&mut self) -> Result<(), End> {
        let mut limits = self.service.budget.limits;
        let mut shape_of: fn(i16, i16) -> Option<Shape> = |key, _| Some(Shape::of(key));
        if self.tokens_due > 0 {
            (limits.idle_max, shape_of) = (limits.login_time_max, |_, _| Some(RELAYED_HANDSHAKE));
        }
        self.stream.set_timeout(limits.idle_max);
        let announced = Announced::read(&mut self.stream, limits, shape_of).await?;
        let lease = self.account.take(announced.need()).await;
        let mut raw = announced.receive(&mut self.stream, lease).await?;
        let response = self.respond(&mut raw).await?;
        Ok(raw.hold(&self.service, self.stream.send(response)).await??)
    }

    async fn require_broker(&mut self) -> Result<(), End> {
        if self.is_broker.is_none() {
            self.is_broker = Some(self.upstream.may_act_as_broker(self.service.node_id).await?);
        }
        self.is_broker.filter(|&is_broker| is_broker).map(drop).ok_or_else(|| {
            End::Refused(format!(
                "it acts as a broker, which takes CLUSTER_ACTION on the inter-broker listener; this is {}",
                self.listener.config.name
            ))
        })
    }

    async fn respond(&mut self, raw: &mut Raw) -> Result<Vec<Bytes>, End> {
        let (site, version) = (Rc::clone(&self.site), raw.version);
        match raw.key {
            ApiVersionsRequest::KEY => self.upstream.api_versions(raw).await,
            SaslHandshakeRequest::KEY => self.start_login(raw).await,
            SaslAuthenticateRequest::KEY => {
                let response = self
                    .upstream
                    .authenticate(&raw.parse::<SaslAuthenticateRequest>()?.0, version)
                    .await?;
                self.tokens_due =
                    self.tokens_due.saturating_sub(usize::from(response.error_code == 0));
                raw.reply(&response)
            }
            FetchRequest::KEY => {
                let request: FetchRequest = raw.decode(&self.account).await?;
                let response = if let Some(follower) = followers::identity(&request) {
                    self.require_broker().await?;
                    let fetch = self.reader.fetch(&site, self.stream.closer(), follower, &request);
                    raw.hold(&self.service, fetch).await?
                } else if request.session_epoch > 0 {
                    FetchResponse::default()
                        .with_error_code(ResponseError::FetchSessionIdNotFound.code())
                } else {
                    clients::redirect(&site, &mut self.upstream, request, version).await?
                };
                Ok(encode_fetch_response(raw.correlation_id, &response, version))
            }
            ListOffsetsRequest::KEY => {
                let request: ListOffsetsRequest = raw.decode(&self.account).await?;
                if request.replica_id.0 < 0 {
                    return raw.reply(
                        &clients::list_offsets(&site, &mut self.upstream, request, version).await?,
                    );
                }
                self.require_broker().await?;
                raw.reply(&followers::list_offsets(&site, request))
            }
            OffsetForLeaderEpochRequest::KEY => {
                let request = raw.decode(&self.account).await?;
                raw.reply(&clients::end_epochs(&site, &mut self.upstream, request).await?)
            }
            ProduceRequest::KEY => {
                let request = raw.decode(&self.account).await?;
                raw.reply(&clients::refuse_writes(&site, &mut self.upstream, request).await?)
            }
            DeleteRecordsRequest::KEY => {
                let request = raw.decode(&self.account).await?;
                raw.reply(&clients::refuse_deletion(&site, &mut self.upstream, request).await?)
            }
            WriteTxnMarkersRequest::KEY => {
                self.require_broker().await?;
                let request = raw.decode(&self.account).await?;
                raw.reply(&followers::drop_markers(&site, request).await)
            }
            DescribeConfigsRequest::KEY => {
                let request = raw.decode(&self.account).await?;
                raw.reply(
                    &clients::describe_configs(
                        self.service.node_id,
                        &mut self.upstream,
                        request,
                        version,
                    )
                    .await?,
                )
            }
            // Clients ask every broker for these, and the node has none.
            ListGroupsRequest::KEY => self.answer_with_none::<ListGroupsRequest>(raw).await,
            ListTransactionsRequest::KEY => {
                self.answer_with_none::<ListTransactionsRequest>(raw).await
            }
            DescribeLogDirsRequest::KEY => {
                // Java takes an empty list for a refusal.
                let directory = describe_log_dirs_response::DescribeLogDirsResult::default()
                    .with_log_dir("/kmirror".into());
                self.upstream.visible([]).await?;
                raw.reply(&DescribeLogDirsResponse::default().with_results(vec![directory]))
            }
            IncrementalAlterConfigsRequest::KEY => {
                let request = raw.decode(&self.account).await?;
                raw.reply(
                    &clients::alter_configs(
                        self.service.node_id,
                        &mut self.upstream,
                        request,
                        version,
                    )
                    .await?,
                )
            }
            ReportShare::KEY | Forward::KEY if site.image().live_nodes().count() > 1 => {
                self.require_broker().await?;
                let rights = Rights { acls: Arc::default(), requester: None };
                call_admin(&self.service, rights, &self.stream.closer(), raw).await
            }
            _ => raw.hold(&self.service, self.upstream.relay(raw)).await?,
        }
    }

    async fn start_login(&mut self, raw: &Raw) -> Result<Vec<Bytes>, End> {
        if raw.version == 0 {
            return Err(End::Refused(
                "its SASL handshake is from before Kafka 1.0, and cannot be relayed".into(),
            ));
        }
        let request = raw.parse::<SaslHandshakeRequest>()?.0;
        if self.tokens_due > 0 {
            self.tokens_due = if request.mechanism.starts_with("SCRAM") { 2 } else { 1 };
        }
        raw.reply(&self.upstream.start_login(&request, raw.version).await?)
    }

    async fn answer_with_none<R: Request<Response: Default>>(
        &mut self,
        raw: &Raw,
    ) -> Result<Vec<Bytes>, End> {
        self.upstream.visible([]).await?;
        raw.reply(&R::Response::default())
    }
}
