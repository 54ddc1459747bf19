//! The listeners of the exported broker: the node's for clients, and the cluster's own.

use std::net::ToSocketAddrs;
use std::path::{self, Path};

use super::Options;
use super::error::Failure;
use crate::config::{Address, ConfigError, ListenerConfig, LoginMechanism, NodeConfig, Properties};
use crate::security::scram::Hash;
use crate::security::{ClientAuth, Inputs, Reference, Secret, TlsSettings};

pub(super) const CONTROLLER: &str = "CONTROLLER";
pub(super) const REPLICATION: &str = "REPLICATION";
const SCRAM: [LoginMechanism; 2] =
    [LoginMechanism::Scram(Hash::Sha256), LoginMechanism::Scram(Hash::Sha512)];
const MODULES: &str = "org.apache.kafka.common.security";

pub(super) struct Listener {
    pub(super) name: String,
    pub(super) address: Address,
    pub(super) advertised: Address,
    pub(super) protocol: &'static str,
    /// Without the listener's prefix.
    pub(super) settings: Properties,
}

/// How the brokers and the controller log in to each other. It is a super user.
pub(super) struct Login {
    pub(super) user: String,
    password: Secret,
}

impl Login {
    /// The name is random too, so that no user of the node can have it.
    pub(super) fn random() -> Self {
        let random = || uuid::Uuid::new_v4().simple().to_string();
        Self { user: format!("broker_{}", &random()[..8]), password: random().into() }
    }
}

impl Listener {
    /// One of the node's. With `add_login`, it asks for a password even if `config` does not.
    pub(super) fn for_clients(
        config: &ListenerConfig,
        node: &Properties,
        add_login: bool,
        notes: &mut Vec<String>,
    ) -> Result<Self, Failure> {
        let name = config.name.clone();
        if let Some(taken) = [CONTROLLER, REPLICATION].into_iter().find(|taken| *taken == name) {
            return Err(Failure::ListenerName(taken));
        }
        let mut settings = match config.tls {
            Some(_) => tls_settings(config, node)?,
            None => Properties::default(),
        };
        let has_sasl = add_login || !config.mechanisms.is_empty();
        if config.mechanisms.contains(&LoginMechanism::Plain) {
            notes.push(format!(
                "the listener {name} does not offer PLAIN, for which Kafka would need the passwords themselves; SCRAM takes the same ones"
            ));
        }
        if has_sasl {
            let mut offered = SCRAM.to_vec();
            if SCRAM.iter().any(|mechanism| config.mechanisms.contains(mechanism)) {
                offered.retain(|mechanism| config.mechanisms.contains(mechanism));
            }
            let names: Vec<_> = offered.into_iter().map(LoginMechanism::name).collect();
            settings.set("sasl.enabled.mechanisms", &names.join(","));
            let module = format!("{MODULES}.scram.ScramLoginModule required;");
            settings.extend(
                names
                    .iter()
                    .map(|name| (format!("{}.sasl.jaas.config", name.to_lowercase()), &module)),
            );
        }
        let protocol = match (has_sasl, config.tls.is_some()) {
            (false, false) => "PLAINTEXT",
            (false, true) => "SSL",
            (true, false) => "SASL_PLAINTEXT",
            (true, true) => "SASL_SSL",
        };
        let advertised = config.advertised.clone().unwrap_or_else(|| config.address.clone());
        Ok(Self { name, address: config.address.clone(), advertised, protocol, settings })
    }

    /// [`CONTROLLER`] or [`REPLICATION`], beside `others`. Without a `login`, it is open to all.
    pub(super) fn for_brokers(
        name: &'static str,
        options: &Options,
        config: &NodeConfig,
        others: &[Self],
        login: Option<&Login>,
    ) -> Result<Self, Failure> {
        let (given, no_default) = match name {
            CONTROLLER => {
                (&options.controller_listen, "no port follows it; pass --controller-listen")
            }
            _ => (&options.replication_listen, "no port follows it; pass --replication-listen"),
        };
        let is_free = |port: &u16| others.iter().all(|other| other.address.port != *port);
        let first = &others[0].address;
        let next = (first.port..=u16::MAX).find(is_free);
        let address = given.clone().or(next.map(|port| Address { host: "127.0.0.1".into(), port }));
        let address = address.ok_or_else(|| Failure::Address(first.clone(), no_default))?;
        let found = (address.host.as_str(), address.port).to_socket_addrs();
        let problem = match found.ok().and_then(|mut all| all.next()).map(|found| found.ip()) {
            _ if !is_free(&address.port) => Some("another of its listeners has that port"),
            None => Some("the host is not known"),
            Some(ip) if !ip.is_loopback() && !config.trusts_network => Some(
                "brokers talk there without TLS; use a loopback address, or pass --override \
                 mirror.network.trusted=true if all who can reach it are trusted",
            ),
            Some(ip) if ip.is_unspecified() => {
                Some("other brokers cannot be sent there; name the host")
            }
            Some(_) => None,
        };
        if let Some(problem) = problem {
            return Err(Failure::Address(address, problem));
        }
        let mut settings = Properties::default();
        if let Some(Login { user, password }) = login {
            let password = password.expose();
            let module = format!(
                r#"{MODULES}.plain.PlainLoginModule required username="{user}" password="{password}" user_{user}="{password}";"#
            );
            settings.extend([
                ("sasl.enabled.mechanisms", "PLAIN"),
                ("plain.sasl.jaas.config", &module),
            ]);
        }
        let protocol = if login.is_some() { "SASL_PLAINTEXT" } else { "PLAINTEXT" };
        Ok(Self { name: name.into(), advertised: address.clone(), address, protocol, settings })
    }
}

/// The `ssl.*` keys as the node reads them for a listener. References stay references.
fn tls_settings(config: &ListenerConfig, node: &Properties) -> Result<Properties, ConfigError> {
    let prefix = format!("listener.name.{}.", config.name.to_lowercase());
    let value = |key: &str| {
        node.raw(&format!("{prefix}{key}")).or(node.raw(key)).filter(|value| !value.is_empty())
    };
    let keys = TlsSettings::KEYS.into_iter().chain(["ssl.principal.mapping.rules"]);
    let mut settings: Properties = keys.filter_map(|key| Some((key, value(key)?))).collect();
    let client_auth = match config.client_auth {
        ClientAuth::None => "none",
        ClientAuth::Requested => "requested",
        ClientAuth::Required => "required",
    };
    settings.set("ssl.client.auth", client_auth);
    let stores = [
        ["ssl.keystore.location", "ssl.keystore.key", "ssl.keystore.type", "ssl.keystore.password"],
        [
            "ssl.truststore.location",
            "ssl.truststore.certificates",
            "ssl.truststore.type",
            "ssl.truststore.password",
        ],
    ];
    // A node tells the format of a store from its contents, and Kafka has to be told.
    for [location, inline, format, password] in stores {
        let is_pem = match value(location) {
            Some(written) => {
                let mut inputs = Inputs::default();
                let resolved = inputs.resolve(location, &written.into())?;
                let path = Path::new(resolved.expose());
                // Kafka will be started from another directory.
                if let (None, Ok(absolute)) = (Reference::all(written).next(), path::absolute(path))
                {
                    settings.set(location, &absolute.to_string_lossy());
                }
                str::from_utf8(&inputs.read(location, path)?).is_ok()
            }
            None if value(inline).is_some() => true,
            None => continue,
        };
        // Java opens JKS and PKCS#12 under either name, and refuses a store's password with PEM.
        settings.set(format, if is_pem { "PEM" } else { "PKCS12" });
        settings = settings.iter().filter(|&(key, _)| !is_pem || key != password).collect();
    }
    Ok(settings)
}
