//! The node as a broker: registration, heartbeats, cordoning, shutdown.

use std::cell::Cell;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::broker_registration_request::{Feature, Listener};
use kafka_protocol::messages::{
    ApiVersionsRequest, BrokerHeartbeatRequest, BrokerRegistrationRequest, UnregisterBrokerRequest,
};
use kafka_protocol::protocol::Request;

use super::Joined;
use super::brokers::check;
use super::image::{Broker, Image, directory_of};
use crate::client::Connection;
use crate::config::Address;
use crate::id::Id;
use crate::protocol::string;

/// From this metadata version on (4.3), a broker can keep new partitions away.
const CORDONING: i16 = 30;
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a node that is stopped gives to each of: its followers, the controller, the other nodes.
const LEAVING_STEP: Duration = Duration::from_secs(3);

/// One of the cluster's listeners, as this node has it.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub name: String,
    pub address: Address,
    pub security_protocol: i16,
}

pub struct Membership {
    /// New at each start, so that the controller never takes an empty node for one that has its tail.
    incarnation: Id,
    endpoints: Vec<Endpoint>,
    pub broker_epoch: Cell<Option<i64>>,
    takes_partitions: Cell<bool>,
    is_leaving: Cell<bool>,
    /// Keeps heartbeats in order, so that an old one does not undo a newer.
    beating: tokio::sync::Mutex<()>,
}

impl Membership {
    pub fn new(endpoints: Vec<Endpoint>) -> Self {
        Self {
            incarnation: Id::random(),
            endpoints,
            broker_epoch: Cell::default(),
            takes_partitions: Cell::default(),
            is_leaving: Cell::default(),
            beating: Default::default(),
        }
    }
}

impl Joined {
    /// Sends `request` to the active controller.
    pub(super) async fn control<R: Request>(&self, request: &R) -> Result<R::Response, String> {
        self.with_controller(async |connection| connection.call(request).await).await
    }

    pub(super) async fn with_controller<T>(
        &self,
        exchange: impl AsyncFn(&mut Connection) -> Result<T, crate::client::ClientError>,
    ) -> Result<T, String> {
        let address =
            self.observed.controller.borrow().clone().ok_or_else(|| self.observed.trouble())?;
        self.controllers
            .with(&address, exchange)
            .await
            .map_err(|error| format!("the controller at {error}"))
    }

    /// This node, once the image has this incarnation. Until then it may name an earlier one as a leader.
    pub(super) fn registration<'a>(&self, image: &'a Image) -> Option<&'a Broker> {
        image
            .brokers
            .get(&self.id)
            .filter(|broker| broker.incarnation == self.membership.incarnation)
    }

    /// A registration replaces whichever broker has the ID, if that is down.
    pub(super) fn check_id(&self, image: &Image) -> Result<(), String> {
        if image.is_stock(self.id) || self.observed.controller_ids.borrow().contains(&self.id) {
            return Err(format!(
                "node.id: {} is the ID of one of the cluster's own brokers or controllers; choose another",
                self.id
            ));
        }
        Ok(())
    }

    /// Never returns.
    pub(super) async fn stay_registered(&self) {
        let (mut images, mut reported) = (self.observed.image.subscribe(), None);
        loop {
            images.mark_unchanged();
            let outcome = match self.membership.broker_epoch.get() {
                Some(_) => self.beat().await.map(drop),
                None if self.membership.is_leaving.get() => Ok(()),
                None => self.register().await,
            };
            let error = outcome.err();
            if let Some(error) = error.as_ref().filter(|_| error != reported) {
                tracing::warn!("{error} (retrying)");
            }
            reported = error;
            if reported.is_none() && self.registration(&self.image()).is_some_and(|own| !own.fenced)
            {
                tokio::time::sleep(self.config.heartbeat_interval).await;
            } else {
                let _ = tokio::time::timeout(RETRY_INTERVAL, images.changed()).await;
            }
        }
    }

    async fn register(&self) -> Result<(), String> {
        let image = self.observed.fresh_image().await;
        self.check_id(&image)?;
        // The node has no feature of its own to be short of, so it supports what the controller does.
        let versions = ApiVersionsRequest::default()
            .with_client_software_name(string("kmirror"))
            .with_client_software_version(string(env!("CARGO_PKG_VERSION")));
        let features =
            self.control(&versions).await?.supported_features.into_iter().map(|feature| {
                Feature::default()
                    .with_name(feature.name)
                    .with_min_supported_version(feature.min_version)
                    .with_max_supported_version(feature.max_version)
            });
        let listeners = self.membership.endpoints.iter().map(|endpoint| {
            Listener::default()
                .with_name(string(&endpoint.name))
                .with_host(string(&endpoint.address.host))
                .with_port(endpoint.address.port)
                .with_security_protocol(endpoint.security_protocol)
        });
        // In a rack of its own, the node would be given a whole rack's share of new partitions.
        let rack = image.live_stock().find_map(|(_, broker)| broker.rack.as_deref());
        let request = BrokerRegistrationRequest::default()
            .with_broker_id(self.id.into())
            .with_cluster_id(string(&image.cluster_id))
            .with_incarnation_id(self.membership.incarnation.0)
            .with_listeners(listeners.collect())
            .with_features(features.collect())
            .with_rack(rack.map(string))
            .with_log_dirs(vec![directory_of(self.id).0]);
        let response = self.control(&request).await?;
        if response.error_code.err() == Some(ResponseError::DuplicateBrokerRegistration) {
            return Err(format!(
                "broker {} still has a session; that of an earlier run ends within seconds, and another node needs another node.id",
                self.id
            ));
        }
        check(response.error_code, None).map_err(|error| format!("cannot register: {error}"))?;
        tracing::info!("registered as broker {} of cluster {:?}", self.id, image.cluster_id);
        self.membership.broker_epoch.set(Some(response.broker_epoch));
        Ok(())
    }

    /// Returns whether the node may shut down.
    async fn beat(&self) -> Result<bool, String> {
        let Membership { broker_epoch, takes_partitions, is_leaving, beating, .. } =
            &self.membership;
        let _turn = beating.lock().await;
        let cordoned = Vec::from_iter((!takes_partitions.get()).then(|| directory_of(self.id).0));
        let request = BrokerHeartbeatRequest::default()
            .with_broker_id(self.id.into())
            .with_broker_epoch(broker_epoch.get().ok_or("the node is not registered")?)
            .with_current_metadata_offset(self.observed.offset.get())
            .with_want_shut_down(is_leaving.get())
            .with_cordoned_log_dirs(
                (self.image().metadata_version >= CORDONING).then_some(cordoned),
            );
        let response = self.control(&request).await?;
        if let Some(ResponseError::StaleBrokerEpoch | ResponseError::BrokerIdNotRegistered) =
            response.error_code.err()
        {
            broker_epoch.set(None);
        }
        check(response.error_code, None)
            .map_err(|error| format!("a heartbeat has failed: {error}"))?;
        Ok(response.should_shut_down)
    }

    /// The cordon also refuses the node's own assignments, so it is lifted for the time of `work`.
    pub(super) async fn uncordoned<T>(
        &self,
        work: impl Future<Output = Result<T, String>>,
    ) -> Result<T, String> {
        self.membership.takes_partitions.set(true);
        let outcome = async { self.beat().await.and(Ok(work))?.await }.await;
        self.membership.takes_partitions.set(false);
        // If this fails, the next regular one does it.
        let _ = self.beat().await;
        outcome
    }

    /// Gives up what the node leads, and unregisters the nodes that are down and hold nothing. Nothing
    /// may be appended any more. Whatever fails here, the end of the session makes up for.
    pub(super) async fn leave(&self) {
        let until = async |done: &dyn Fn() -> bool| {
            let wait = async {
                while !done() {
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
            };
            _ = tokio::time::timeout(LEAVING_STEP, wait).await
        };
        until(&|| self.seats.borrow().values().all(|seat| seat.check_drained().is_ok())).await;
        self.membership.is_leaving.set(true);
        if self.membership.broker_epoch.get().is_none() {
            return;
        }
        let shut_down = async {
            while self.beat().await != Ok(true) {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(LEAVING_STEP, shut_down).await;
        until(&|| {
            let image = self.image();
            let has_heir = image.live_nodes().next().is_some();
            !(image.is_live(self.id) || (has_heir && holds_partitions(&image, self.id)))
        })
        .await;
        let image = self.image();
        let down = image.brokers.iter().filter(|(_, broker)| broker.is_node && !broker.is_live());
        for (&id, _) in down.filter(|(id, _)| !holds_partitions(&image, **id)) {
            let response =
                self.control(&UnregisterBrokerRequest::default().with_broker_id(id.into())).await;
            match response
                .and_then(|response| check(response.error_code, response.error_message.as_ref()))
            {
                Ok(()) => tracing::info!("unregistered broker {id}"),
                Err(error) => tracing::warn!("cannot unregister broker {id}: {error}"),
            }
        }
    }
}

fn holds_partitions(image: &Image, id: i32) -> bool {
    image
        .topics()
        .flat_map(|topic| &topic.partitions)
        .any(|partition| partition.replicas.contains(&id))
}
