//! The settings of a node that joins a Kafka cluster. They are a broker's, so its file can be the start.

use std::time::Duration;

use super::listeners::{self, ListenerConfig, Relay};
use super::properties::{Reader, list};
use super::{Address, ClientSecurity, ConfigError, NodeConfig, Properties, sasl_keys};
use crate::security::ClientAuth;

/// Setting it joins a cluster.
pub(super) const CONTROLLERS: &str = "controller.quorum.bootstrap.servers";
/// The node's own listener, for admin calls.
pub(super) const ADMIN_LISTENER: &str = "mirror.admin.listener";
const INTER_BROKER_LISTENER: &str = "inter.broker.listener.name";
const CONTROLLER_LISTENERS: &str = "controller.listener.names";
const VOTERS: &str = "controller.quorum.voters";
const KERBEROS: &str = "GSSAPI";

#[derive(Clone, Debug)]
pub struct JoinConfig {
    pub controllers: Vec<Address>,
    pub controller_security: ClientSecurity,
    pub broker_security: ClientSecurity,
    pub inter_broker_listener: String,
    /// In place of the brokers' default.
    pub replication_factor: Option<usize>,
    pub lag_time_max: Duration,
    pub heartbeat_interval: Duration,
    pub start_timeout: Duration,
}

/// What a joined node has in place of a standalone one's listeners.
pub(super) struct Joining {
    pub(super) config: JoinConfig,
    /// Its own comes first.
    pub(super) listeners: Vec<ListenerConfig>,
    pub(super) warnings: Vec<String>,
}

/// Whether `key` can be about a connection to the controllers or the brokers.
pub(super) fn is_security_key(key: &str) -> bool {
    ["sasl.", "ssl.", "listener.name."].iter().any(|prefix| key.starts_with(prefix))
}

/// How a broker connects to the listener `name` of another, with the SASL `mechanism` if it needs one.
fn client_of(
    node: &Properties,
    name: &str,
    protocol: &str,
    mechanism: &str,
) -> Result<ClientSecurity, ConfigError> {
    let mut properties = listeners::scoped(node, name);
    let jaas = format!("{}.{}", mechanism.to_lowercase(), sasl_keys::JAAS);
    let own = properties.get(&jaas).map(str::to_owned);
    properties.extend(own.map(|login| (sasl_keys::JAAS, login)));
    properties.extend([("security.protocol", protocol), ("sasl.mechanism", mechanism)]);
    ClientSecurity::new(&properties)
}

/// How a client's frames get to a stock broker: with TLS if the listener has it, and as nobody. Beside
/// SASL, a certificate does not say who a client is.
fn anonymous(node: &Properties, listener: &ListenerConfig) -> Result<ClientSecurity, ConfigError> {
    let scoped = listeners::scoped(node, &listener.name);
    let mut properties: Properties = scoped
        .iter()
        .filter(|(key, _)| listener.has_sasl() || !key.starts_with("ssl.key"))
        .collect();
    properties.set("security.protocol", if listener.tls.is_some() { "SSL" } else { "PLAINTEXT" });
    ClientSecurity::new(&properties)
}

pub(super) fn read(
    read: &mut Reader<'_>,
    node: &Properties,
) -> Result<Option<Joining>, ConfigError> {
    let controllers = read.parse(CONTROLLERS, |text| {
        // `controller.quorum.voters` has the same addresses, each after an ID.
        let addresses = list(text).map(|item| item.rsplit('@').next().unwrap_or(item).parse());
        Some(addresses.collect::<Result<Vec<_>, _>>()?)
            .filter(|all| !all.is_empty())
            .ok_or("the list is empty".into())
    })?;
    let missing = |key, problem: &str| ConfigError::Value { key, problem: problem.into() };
    let Some(controllers) = controllers else {
        let advice =
            "to join that cluster, give the same value as controller.quorum.bootstrap.servers";
        return node.get(VOTERS).map_or(Ok(None), |_| Err(missing(VOTERS, advice)));
    };
    node.get("node.id").ok_or(missing(
        "node.id",
        "a node that joins a cluster needs an ID that no broker or controller has",
    ))?;
    node.get("listeners").ok_or(missing(
        "listeners",
        "a node that joins a cluster needs the brokers' listener, under their name for it",
    ))?;

    // The stock brokers check the logins, whatever their mechanisms.
    let is_mechanisms = |key: &str| key.ends_with(listeners::MECHANISMS);
    let mut cluster =
        listeners::read(read, &node.iter().filter(|(key, _)| !is_mechanisms(key)).collect())?;
    let name = |text: &str| Ok(list(text).next().unwrap_or_default().to_uppercase());
    let by_protocol = read.parse("security.inter.broker.protocol", name)?;
    let inter_broker =
        read.parse(INTER_BROKER_LISTENER, name)?.or(by_protocol).unwrap_or("PLAINTEXT".into());
    let own = cluster.iter().find(|listener| listener.name == inter_broker);
    let protocol = own
        .ok_or_else(|| {
            missing(
                INTER_BROKER_LISTENER,
                &format!("`listeners` has none that is called {inter_broker}"),
            )
        })?
        .protocol();
    let mut mechanism =
        |key| Ok::<_, ConfigError>(read.parse(key, name)?.unwrap_or(KERBEROS.into()));
    let (broker_mechanism, controller_mechanism) = (
        mechanism("sasl.mechanism.inter.broker.protocol")?,
        mechanism("sasl.mechanism.controller.protocol")?,
    );
    if protocol.starts_with("SASL") && broker_mechanism == KERBEROS {
        let problem = "a follower's Kerberos login cannot be checked; brokers need PLAIN, SCRAM, OAUTHBEARER or certificates";
        return Err(missing("sasl.mechanism.inter.broker.protocol", problem));
    }
    let controller = read.parse(CONTROLLER_LISTENERS, name)?.unwrap_or("CONTROLLER".into());
    let controller_protocol = listeners::protocol_of(read, &controller)?.unwrap_or("PLAINTEXT");
    let config = JoinConfig {
        controllers,
        controller_security: client_of(
            node,
            &controller,
            controller_protocol,
            &controller_mechanism,
        )?,
        broker_security: client_of(node, &inter_broker, protocol, &broker_mechanism)?,
        inter_broker_listener: inter_broker,
        replication_factor: read.number("default.replication.factor", 1..=i16::MAX as usize)?,
        lag_time_max: read.millis("replica.lag.time.max.ms", 30_000)?,
        heartbeat_interval: read.millis("broker.heartbeat.interval.ms", 1000)?,
        start_timeout: read.millis("initial.broker.registration.timeout.ms", 60_000)?,
    };

    let mut warnings = Vec::new();
    cluster.retain(|listener| {
        let mechanisms = listeners::scoped(node, &listener.name).get(listeners::MECHANISMS).unwrap_or_default().to_uppercase();
        let is_bound = listener.by_certificate() || (listener.has_sasl() && list(&mechanisms).any(|one| one == KERBEROS));
        let is_hidden = is_bound && listener.name != config.inter_broker_listener;
        warnings.extend(is_hidden.then(|| {
            format!("certificates and Kerberos cannot be relayed, so clients of the listener {} can read mirror topics only after a failover", listener.name)
        }));
        warnings.extend((is_bound && !is_hidden && !listener.has_sasl()).then(|| {
            format!("certificates cannot be relayed, so with an authorizer the node serves only brokers and super users on the listener {}", listener.name)
        }));
        !is_hidden && listener.name != controller
    });
    for listener in &mut cluster {
        let is_inter_broker = listener.name == config.inter_broker_listener;
        listener.relay = Some(Relay { security: anonymous(node, listener)?, is_inter_broker });
    }
    let admin = read.parse(ADMIN_LISTENER, Ok)?.unwrap_or(NodeConfig::DEFAULT_LISTENER);
    let mut own: Properties =
        node.iter().filter(|(key, _)| *key != "advertised.listeners").collect();
    own.set("listeners", admin);
    let listeners = [listeners::read(&mut Reader::new(&own), &own)?, cluster].concat();
    Ok(Some(Joining { config, listeners, warnings }))
}

impl ListenerConfig {
    fn has_sasl(&self) -> bool {
        !self.mechanisms.is_empty()
    }

    /// Whether a client's certificate says who it is, or is needed beside its login.
    fn by_certificate(&self) -> bool {
        self.client_auth == ClientAuth::Required
            || (self.client_auth == ClientAuth::Requested && !self.has_sasl())
    }

    /// Kafka's number for its protocol.
    pub fn protocol_id(&self) -> usize {
        2 * usize::from(self.has_sasl()) + usize::from(self.tls.is_some())
    }

    fn protocol(&self) -> &'static str {
        listeners::PROTOCOLS[self.protocol_id()]
    }
}
