//! A node's listeners, under a broker's keys, and the limits on its clients.

use std::time::Duration;

use super::properties::{Reader, list};
use super::{Address, ClientSecurity, ConfigError, NodeConfig, Properties};
use crate::security::principal::MappingRules;
use crate::security::scram::Hash;
use crate::security::{ClientAuth, TlsSettings};

/// In the order of Kafka's numbers for them.
pub(super) const PROTOCOLS: [&str; 4] = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];
const MAP: &str = "listener.security.protocol.map";
const CLIENT_AUTH: &str = "ssl.client.auth";
const MAPPING_RULES: &str = "ssl.principal.mapping.rules";
pub(super) const MECHANISMS: &str = "sasl.enabled.mechanisms";
/// A store's contents show its type, so the last two have no effect.
const KEYS: [&str; 5] =
    [CLIENT_AUTH, MAPPING_RULES, MECHANISMS, "ssl.keystore.type", "ssl.truststore.type"];

/// A way to log in with a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoginMechanism {
    Plain,
    Scram(Hash),
}

impl LoginMechanism {
    pub(super) const ALL: [Self; 3] =
        [Self::Scram(Hash::Sha256), Self::Scram(Hash::Sha512), Self::Plain];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(hash) => hash.mechanism(),
        }
    }
}

/// One entry of `listeners`.
#[derive(Clone, Debug)]
pub struct ListenerConfig {
    pub name: String,
    pub address: Address,
    pub advertised: Option<Address>,
    pub tls: Option<TlsSettings>,
    pub client_auth: ClientAuth,
    pub mapping_rules: MappingRules,
    /// Empty without SASL.
    pub mechanisms: Vec<LoginMechanism>,
    /// There if it is one of a joined cluster's.
    pub relay: Option<Relay>,
}

/// How a listener's clients are passed on to the stock brokers.
#[derive(Clone, Debug)]
pub struct Relay {
    pub security: ClientSecurity,
    pub is_inter_broker: bool,
}

impl ListenerConfig {
    /// Whether every client has to prove who it is.
    pub fn authenticates(&self) -> bool {
        !self.mechanisms.is_empty() || self.client_auth == ClientAuth::Required
    }

    /// Whether some can.
    pub fn identifies(&self) -> bool {
        self.authenticates() || self.client_auth == ClientAuth::Requested
    }

    /// Whether `key` is one of its settings, with or without its prefix.
    pub(super) fn knows(&self, key: &str) -> bool {
        let key = key.strip_prefix(&prefix(&self.name)).unwrap_or(key);
        KEYS.contains(&key) || TlsSettings::KEYS.contains(&key)
    }

    fn new(
        (name, address): (String, Address),
        advertised: Option<Address>,
        protocol: &str,
        node: &Properties,
    ) -> Result<Self, ConfigError> {
        let (has_tls, has_sasl) = (protocol.ends_with("SSL"), protocol.starts_with("SASL"));
        let mut node = node.clone();
        // As on a broker, a SASL listener asks for certificates only under its own prefix.
        node.extend(has_sasl.then_some((CLIENT_AUTH, "none")));
        let properties = scoped(&node, &name);
        let mut read = Reader::new(&properties);
        let choices = [
            ("none", ClientAuth::None),
            ("requested", ClientAuth::Requested),
            ("required", ClientAuth::Required),
        ];
        let mechanisms = match has_sasl {
            false => Vec::new(),
            // PLAIN shows the password to the network, so without TLS it has to be asked for.
            true => read.parse(MECHANISMS, mechanisms)?.unwrap_or_else(|| {
                let is_safe = |mechanism: &_| has_tls || *mechanism != LoginMechanism::Plain;
                LoginMechanism::ALL.into_iter().filter(is_safe).collect()
            }),
        };
        Ok(Self {
            name,
            address,
            advertised,
            tls: has_tls.then(|| TlsSettings::new(|key| properties.get(key))),
            client_auth: read
                .choice(CLIENT_AUTH, &choices)?
                .filter(|_| has_tls)
                .unwrap_or(ClientAuth::None),
            mapping_rules: read.parse(MAPPING_RULES, str::parse)?.unwrap_or_default(),
            mechanisms,
            relay: None,
        })
    }
}

fn prefix(listener: &str) -> String {
    format!("listener.name.{}.", listener.to_lowercase())
}

/// `node`, with what it sets for one listener in place of the general keys.
pub(super) fn scoped(node: &Properties, listener: &str) -> Properties {
    let prefix = prefix(listener);
    let own = node.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, value)));
    node.iter().chain(own).collect()
}

/// The protocol that the listener `name` is mapped to, or is named after.
pub(super) fn protocol_of(
    read: &mut Reader<'_>,
    name: &str,
) -> Result<Option<&'static str>, ConfigError> {
    let mapped = read.parse(MAP, |text| list(text).map(mapping).collect::<Result<Vec<_>, _>>())?;
    Ok(find(&mapped.unwrap_or_default(), name).or_else(|| protocol(name)))
}

/// The listeners, of which there is at least one.
pub(super) fn read(
    read: &mut Reader<'_>,
    properties: &Properties,
) -> Result<Vec<ListenerConfig>, ConfigError> {
    const ADVERTISED: &str = "advertised.listeners";
    let listed = read.parse("listeners", entries)?;
    let listed =
        listed.unwrap_or_else(|| entries(NodeConfig::DEFAULT_LISTENER).expect("it is one"));
    let advertised = read.parse(ADVERTISED, entries)?.unwrap_or_default();
    if let Some((name, _)) = advertised.iter().find(|(name, _)| find(&listed, name).is_none()) {
        let problem = format!("`listeners` has none that is called {name}");
        return Err(ConfigError::Value { key: ADVERTISED, problem });
    }
    let listeners = listed.into_iter().map(|entry| {
        let protocol = protocol_of(read, &entry.0)?.ok_or_else(|| ConfigError::Value {
            key: MAP,
            problem: format!(
                "the listener {0} has no protocol; add an entry such as {0}:SASL_SSL",
                entry.0
            ),
        })?;
        let advertised = find(&advertised, &entry.0);
        ListenerConfig::new(entry, advertised, protocol, properties)
    });
    listeners.collect()
}

fn find<T: Clone>(entries: &[(String, T)], wanted: &str) -> Option<T> {
    entries.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.clone())
}

fn protocol(text: &str) -> Option<&'static str> {
    PROTOCOLS.into_iter().find(|known| known.eq_ignore_ascii_case(text.trim()))
}

fn mapping(item: &str) -> Result<(String, &'static str), String> {
    let pair = item.split_once(':');
    pair.and_then(|(name, text)| Some((name.trim().to_uppercase(), protocol(text)?))).ok_or_else(
        || format!("{item:?} is not NAME:PROTOCOL, with one of {}", PROTOCOLS.join(", ")),
    )
}

/// Reads a list of `NAME://HOST:PORT`. No name means PLAINTEXT, and no host every interface.
fn entries(text: &str) -> Result<Vec<(String, Address)>, String> {
    let mut entries = Vec::new();
    for item in list(text) {
        let (name, address) = item.split_once("://").unwrap_or(("PLAINTEXT", item));
        let name = name.to_uppercase();
        if find(&entries, &name).is_some() {
            return Err(format!("two listeners are called {name}"));
        }
        let address = match address.strip_prefix(':').and_then(|port| port.parse().ok()) {
            Some(port) => Address { host: "0.0.0.0".into(), port },
            None => address.parse()?,
        };
        entries.push((name, address));
    }
    if entries.is_empty() { Err("the list is empty".into()) } else { Ok(entries) }
}

fn mechanisms(text: &str) -> Result<Vec<LoginMechanism>, String> {
    let known = |item: &str| {
        LoginMechanism::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(item))
    };
    // With no mechanism at all, the listener would ask for no login.
    let listed = list(text).map(known).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
    listed.ok_or_else(|| {
        format!("{text:?} is not supported; list SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN")
    })
}

/// The limits on clients that an operator can change.
#[derive(Clone, Copy, Debug)]
pub struct ClientLimits {
    pub connections_max: usize,
    pub connections_per_address_max: usize,
    /// For all requests together, as received and as decoded.
    pub request_bytes_max: usize,
    pub idle_max: Duration,
    /// For the TLS handshake and the login together.
    pub login_time_max: Duration,
    /// For a request to arrive, not counting its wait for memory.
    pub receive_time_max: Duration,
}

impl ClientLimits {
    pub(super) fn read(read: &mut Reader<'_>) -> Result<Self, ConfigError> {
        let most = i32::MAX as usize;
        Ok(Self {
            connections_max: read.number("max.connections", 1..=most)?.unwrap_or(4096),
            connections_per_address_max: read
                .number("max.connections.per.ip", 1..=most)?
                .unwrap_or(most),
            request_bytes_max: read
                .number("queued.max.request.bytes", 1 << 20..=most)?
                .unwrap_or(128 << 20),
            idle_max: read.millis("connections.max.idle.ms", 600_000)?,
            login_time_max: read.millis("mirror.authentication.timeout.ms", 10_000)?,
            // A Java client gives up on a request after as long.
            receive_time_max: read.millis("mirror.request.receive.timeout.ms", 30_000)?,
        })
    }

    /// How long a client may stall within a request, or hold memory that others wait for.
    pub fn patience(&self) -> Duration {
        self.receive_time_max / 3
    }
}
