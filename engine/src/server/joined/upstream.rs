//! A peer's own connection to a stock broker. It carries the peer's login, and none of the node's.

use std::collections::HashSet;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, FetchRequest, MetadataRequest,
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::Request;
use tokio::sync::watch;

use super::Site;
use crate::acl::{Acl, Acls, Operation, Resource};
use crate::client::{ClientError, ClientSettings, Connection};
use crate::config::Address;
use crate::protocol::{FETCH_FLEXIBLE, frame, string};
use crate::security::scram::Greeting;
use crate::server::Service;
use crate::server::api_versions::{self, serves};
use crate::server::listener::Listener;
use crate::server::request::{End, Raw};
use crate::server::users::ANONYMOUS;

/// Every broker that a node can join has it.
const METADATA_VERSION: i16 = 9;

pub(super) struct Upstream {
    site: Rc<Site>,
    listener: String,
    own_address: Address,
    settings: ClientSettings,
    connection: Option<(i32, Connection)>,
    /// Spreads the peers over the stock brokers.
    pub(super) turn: usize,
    host: IpAddr,
    acls: watch::Receiver<Arc<Acls>>,
    /// Who the peer is, if that can be told.
    principal: Option<String>,
    /// The mechanism whose first token comes next.
    starting: Option<String>,
    /// Whether the node's certificate is shown for a peer that may do less.
    is_stand_in_for_less: bool,
}

fn lost(error: ClientError) -> End {
    tracing::debug!("a relayed connection has ended: {error}");
    End::Gone
}

impl Upstream {
    pub(super) fn new(
        site: Rc<Site>,
        listener: &Listener,
        service: &Service,
        host: IpAddr,
    ) -> Self {
        static TURNS: AtomicUsize = AtomicUsize::new(0);
        let credentials = listener.relay_credentials(&service.pool);
        Self {
            settings: ClientSettings { credentials, ..site.guest.broker_settings.clone() },
            site,
            listener: listener.config.name.clone(),
            own_address: listener.advertised(),
            connection: None,
            turn: TURNS.fetch_add(1, Ordering::Relaxed),
            host,
            acls: service.acls.clone(),
            is_stand_in_for_less: false,
            principal: Some(format!("User:{ANONYMOUS}")),
            starting: None,
        }
    }

    /// Shows the node's certificate in place of the peer's. That is the same only for a peer that may do
    /// anything.
    pub(super) fn stand_in(&mut self, principal: String, is_free: bool) {
        self.settings = self.site.guest.broker_settings.clone();
        (self.is_stand_in_for_less, self.principal) = (!is_free, Some(principal));
    }

    /// The stock broker's ID, and the connection. Its login ends with it, so it is never replaced.
    async fn open(&mut self) -> Result<(i32, &mut Connection), End> {
        if self.connection.is_none() {
            let image = self.site.image();
            let mut brokers: Vec<_> = image
                .live_stock()
                .filter_map(|(id, broker)| Some((id, broker.address(&self.listener)?)))
                .collect();
            // A broker that advertises `localhost` could otherwise have the node relay to itself.
            brokers.retain(|(_, address)| *address != self.own_address);
            let first = self.turn.checked_rem(brokers.len()).unwrap_or(0);
            brokers.rotate_left(first);
            let mut error = format!("no stock broker with the listener {} is up", self.listener);
            for (id, address) in brokers {
                match Connection::open_bare(&address, &self.settings).await {
                    Ok(connection) => self.connection = Some((id, connection)),
                    Err(cause) => error = format!("it cannot be relayed to {cause}"),
                }
                if self.connection.is_some() {
                    break;
                }
            }
            self.connection.as_ref().ok_or(End::Refused(error))?;
        }
        Ok(self.connection.as_mut().map(|(id, connection)| (*id, connection)).expect("it is open"))
    }

    /// As [`Upstream::open`], for a request whose answer depends on who asks.
    async fn as_peer(&mut self) -> Result<(i32, &mut Connection), End> {
        if self.is_stand_in_for_less {
            return Err(End::Refused(
                "its certificate cannot be relayed; give clients a listener of their own".into(),
            ));
        }
        let own = self.own_host().await?;
        // The stock broker sees the node's address. A client that is hung up on tries another broker.
        if self.by_host(|acl| acl.favours_host(own, self.host) || acl.favours_host(self.host, own))
        {
            return Err(End::Refused(
                "its ACLs tell its address from the node's, so it cannot be relayed".into(),
            ));
        }
        self.open().await
    }

    async fn own_host(&mut self) -> Result<IpAddr, End> {
        Ok(self.open().await?.1.stream().local_address()?.ip())
    }

    /// Whether an ACL that names a host, and can be about this peer, satisfies `test`.
    fn by_host(&self, test: impl Fn(&Acl) -> bool) -> bool {
        let is_about =
            |acl: &&Acl| self.principal.as_ref().is_none_or(|principal| acl.is_about(principal));
        self.acls.borrow().by_host().filter(is_about).any(test)
    }

    pub(super) async fn start_login(
        &mut self,
        request: &SaslHandshakeRequest,
        version: i16,
    ) -> Result<SaslHandshakeResponse, End> {
        self.starting = Some(request.mechanism.to_string());
        self.open().await?.1.call_at(request, version).await.map_err(lost)
    }

    /// The name in a login counts for nothing unless the stock broker takes it, and then it is the peer's.
    pub(super) async fn authenticate(
        &mut self,
        request: &SaslAuthenticateRequest,
        version: i16,
    ) -> Result<SaslAuthenticateResponse, End> {
        if let Some(mechanism) = self.starting.take() {
            let token = String::from_utf8_lossy(&request.auth_bytes);
            let user = match &*mechanism {
                "PLAIN" => token.split('\0').nth(1).map(Into::into),
                _ if mechanism.starts_with("SCRAM") && !token.contains("tokenauth") => {
                    Greeting::parse(&request.auth_bytes).ok().map(|greeting| greeting.user)
                }
                _ => None,
            };
            self.principal = user.map(|user| format!("User:{user}"));
        }
        self.open().await?.1.call_at(request, version).await.map_err(lost)
    }

    pub(super) async fn broker_id(&mut self) -> Result<i32, End> {
        Ok(self.as_peer().await?.0)
    }

    pub(super) async fn call<R: Request>(
        &mut self,
        request: &R,
        version: i16,
    ) -> Result<R::Response, End> {
        self.as_peer().await?.1.call_at(request, version).await.map_err(lost)
    }

    pub(super) async fn relay(&mut self, raw: &Raw) -> Result<Vec<Bytes>, End> {
        self.as_peer().await?.1.relay(raw.frame(), raw.correlation_id).await.map_err(lost)
    }

    /// The stock broker's versions, but none that the node could not decode where it has to.
    pub(super) async fn api_versions(&mut self, raw: &Raw) -> Result<Vec<Bytes>, End> {
        // A later version names the broker that the client expects. Told this, it asks again with an earlier.
        if !serves(raw.key, raw.version) {
            let mut own = api_versions::handle(raw.version).0;
            own.api_keys.retain(|api| api.api_key == ApiVersionsRequest::KEY);
            return Ok(vec![frame::response(raw.correlation_id, &own, 0)?]);
        }
        let request = raw.parse::<ApiVersionsRequest>()?.0;
        let mut response: ApiVersionsResponse =
            self.open().await?.1.call_at(&request, raw.version).await.map_err(lost)?;
        for api in &mut response.api_keys {
            api.max_version = api.max_version.min(decodable(api.api_key).unwrap_or(i16::MAX));
        }
        raw.reply(&response)
    }

    /// Those of `topics` that the peer may describe. The stock broker hangs up on one that has not logged in.
    pub(super) async fn visible<'a>(
        &mut self,
        topics: impl IntoIterator<Item = &'a str>,
    ) -> Result<HashSet<String>, End> {
        let topics = topics
            .into_iter()
            .map(|name| MetadataRequestTopic::default().with_name(Some(string(name))));
        let request = MetadataRequest::default()
            .with_topics(Some(topics.collect()))
            .with_allow_auto_topic_creation(false);
        let response = self.call(&request, METADATA_VERSION).await?;
        if response.brokers.is_empty() {
            return Err(End::Refused("it has not logged in".into()));
        }
        let allowed = [0, ResponseError::UnknownTopicOrPartition.code()];
        let topics =
            response.topics.into_iter().filter(|topic| allowed.contains(&topic.error_code));
        Ok(topics.filter_map(|topic| Some(topic.name?.to_string())).collect())
    }

    /// Whether the stock broker would let the peer fetch as a replica. It checks that before it looks for
    /// the topic, which here cannot exist.
    pub(super) async fn may_act_as_broker(&mut self, node_id: i32) -> Result<bool, End> {
        let topic = FetchTopic::default()
            .with_topic(string("(kmirror)"))
            .with_partitions(vec![FetchPartition::default()]);
        let request =
            FetchRequest::default().with_replica_id(node_id.into()).with_topics(vec![topic]);
        let response =
            self.open().await?.1.call_at(&request, FETCH_FLEXIBLE).await.map_err(lost)?;
        let mut codes = response
            .responses
            .iter()
            .flat_map(|topic| &topic.partitions)
            .map(|answer| answer.error_code);
        let (code, own, host) = (
            codes.next().and_then(ResponseError::try_from_code),
            self.own_host().await?,
            self.host,
        );
        let has_logged_in = matches!(
            code,
            Some(ResponseError::UnknownTopicOrPartition | ResponseError::TopicAuthorizationFailed)
        );
        let is_by_host = self.by_host(|acl| {
            acl.resource == Resource::Cluster
                && (acl.favours_host(own, host) || acl.favours_host(host, own))
        });
        Ok(match self.principal.clone().filter(|_| is_by_host) {
            // The stock broker has answered for the node's address.
            Some(principal) => {
                has_logged_in
                    && self
                        .site
                        .rights_of(&self.acls.borrow(), principal, host)
                        .cluster(Operation::ClusterAction)
                        .is_ok()
            }
            None => !is_by_host && code == Some(ResponseError::UnknownTopicOrPartition),
        })
    }
}

/// The last version of an API that the node has to read, or `None` if it only relays it.
fn decodable(key: i16) -> Option<i16> {
    use kafka_protocol::messages::*;
    const fn of<R: Request>() -> (i16, i16) {
        (R::KEY, R::VERSIONS.max)
    }
    const READ: &[(i16, i16)] = &[
        of::<IncrementalAlterConfigsRequest>(),
        of::<ProduceRequest>(),
        of::<FetchRequest>(),
        of::<ListOffsetsRequest>(),
        of::<OffsetForLeaderEpochRequest>(),
        of::<DeleteRecordsRequest>(),
        of::<WriteTxnMarkersRequest>(),
        of::<DescribeConfigsRequest>(),
        of::<ListGroupsRequest>(),
        of::<ListTransactionsRequest>(),
        of::<DescribeLogDirsRequest>(),
        of::<SaslHandshakeRequest>(),
        of::<SaslAuthenticateRequest>(),
    ];
    READ.iter().find(|&&(known, _)| known == key).map(|&(_, version)| version)
}
