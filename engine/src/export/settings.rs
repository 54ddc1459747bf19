//! `server.properties`, for a broker that lets nobody do more than the node did.

use std::fmt::Write;
use std::path::Path;

use super::error::Failure;
use super::listeners::{CONTROLLER, Listener, Login, REPLICATION};
use super::{Options, groups};
use crate::config::NodeConfig;
use crate::security::Reference;
use crate::server;

const ANONYMOUS: &str = "User:ANONYMOUS";
/// Kafka resolves `${file:…}` and `${env:…}` as a node does, once it is asked to.
const PROVIDERS: [(&str, &str); 3] = [
    ("config.providers", "file,env"),
    ("config.providers.file.class", "org.apache.kafka.common.config.provider.FileConfigProvider"),
    ("config.providers.env.class", "org.apache.kafka.common.config.provider.EnvVarConfigProvider"),
];
/// With Kafka's defaults, transactions and share groups would wait for three brokers.
const ONE_BROKER: [&str; 5] = [
    "offsets.topic.replication.factor",
    "transaction.state.log.replication.factor",
    "transaction.state.log.min.isr",
    "share.coordinator.state.topic.replication.factor",
    "share.coordinator.state.topic.min.isr",
];

/// What the directory says about the node, whichever settings the export has been given.
#[derive(Clone, Copy)]
pub(super) struct Protected {
    /// The node has users, or told its clients apart when it last ran.
    pub(super) by_login: bool,
    pub(super) has_acls: bool,
}

pub(super) struct Settings {
    pub(super) text: String,
    /// Each as `NAME://HOST:PORT`.
    pub(super) listeners: Vec<String>,
}

pub(super) fn build(
    options: &Options,
    config: &NodeConfig,
    log_dir: &Path,
    protected: Protected,
    notes: &mut Vec<String>,
) -> Result<Settings, Failure> {
    let named = log_dir.to_str().filter(|path| !path.contains(','));
    let log_dir = named.ok_or_else(|| Failure::Unnameable(log_dir.into()))?;
    // What would be unsafe for a node is unsafe for Kafka.
    server::check(config)?;
    let add_login = protected.by_login && !config.enforces_acls();
    let enforces = add_login || config.enforces_acls();
    let mut listeners = (config.listeners.iter())
        .map(|listener| Listener::for_clients(listener, &options.node, add_login, notes))
        .collect::<Result<Vec<_>, _>>()?;
    if add_login {
        notes.push(
            "the node has users or asked for logins, and these settings do not, so Kafka asks for \
             SCRAM; to keep the node's own listeners, export with its --config"
                .into(),
        );
    }
    // An open controller would let any local process act as a broker, and so get round the ACLs.
    let login = (enforces || listeners[0].protocol != "PLAINTEXT").then(Login::random);
    let own: &[_] = if login.is_some() { &[CONTROLLER, REPLICATION] } else { &[CONTROLLER] };
    for name in own {
        listeners.push(Listener::for_brokers(name, options, config, &listeners, login.as_ref())?);
    }
    if let Some(listener) = listeners.iter().find(|listener| listener.address.port == 0) {
        return Err(Failure::Address(listener.address.clone(), "it needs a fixed port"));
    }

    let mut file = File::default();
    file.comment(
        "Written by `kmirror export`. This process is the one controller and the first broker.",
    );
    file.set("process.roles", "broker,controller");
    file.set("node.id", config.node_id);
    file.set("log.dirs", log_dir);
    write_listeners(&mut file, &listeners, config.node_id, login.is_some());
    if enforces || protected.has_acls {
        let mut super_users = config.super_users.clone();
        if !enforces {
            notes.push(format!(
                "the node did not enforce its ACLs, so {ANONYMOUS} is a super user of Kafka's"
            ));
            super_users.push(ANONYMOUS.into());
        } else if super_users.is_empty() {
            notes.push(
                "no client is a super user; name one under super.users in server.properties".into(),
            );
        }
        super_users.extend(login.map(|login| format!("User:{}", login.user)));
        file.comment("What no ACL allows is denied.");
        file.set(
            "authorizer.class.name",
            "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        );
        file.set("super.users", super_users.join(";"));
    }
    file.comment("As on the node.");
    file.set("auto.create.topics.enable", false);
    file.set("group.initial.rebalance.delay.ms", config.initial_rebalance_delay.as_millis());
    file.comment("For a cluster of one broker.");
    file.set("offsets.topic.num.partitions", groups::PARTITIONS);
    ONE_BROKER.into_iter().for_each(|key| file.set(key, 1));
    let listeners =
        listeners.iter().map(|listener| format!("{}://{}", listener.name, listener.address));
    Ok(Settings { text: file.0, listeners: listeners.collect() })
}

fn write_listeners(file: &mut File, listeners: &[Listener], node_id: i32, has_login: bool) {
    let list = |item: fn(&Listener) -> Option<String>| {
        listeners.iter().filter_map(item).collect::<Vec<_>>().join(",")
    };
    file.set("listeners", list(|one| Some(format!("{}://{}", one.name, one.address))));
    let advertised = |one: &Listener| {
        (one.name != CONTROLLER).then(|| format!("{}://{}", one.name, one.advertised))
    };
    file.set("advertised.listeners", list(advertised));
    file.set(
        "listener.security.protocol.map",
        list(|one| Some(format!("{}:{}", one.name, one.protocol))),
    );
    file.set("controller.listener.names", CONTROLLER);
    // A quorum that is found through controller.quorum.bootstrap.servers does not start on these files.
    let controller = list(|one| (one.name == CONTROLLER).then(|| one.address.to_string()));
    file.set("controller.quorum.voters", format!("{node_id}@{controller}"));
    file.set(
        "inter.broker.listener.name",
        if has_login { REPLICATION } else { &listeners[0].name },
    );
    if has_login {
        file.set("sasl.mechanism.controller.protocol", "PLAIN");
        file.set("sasl.mechanism.inter.broker.protocol", "PLAIN");
    }
    let mut has_references = false;
    for listener in listeners {
        for (key, value) in listener.settings.iter() {
            file.set(&format!("listener.name.{}.{key}", listener.name.to_lowercase()), value);
            has_references |= Reference::all(value).next().is_some();
        }
    }
    if has_references {
        PROVIDERS.into_iter().for_each(|(key, value)| file.set(key, value));
    }
}

/// The text of a Java `.properties` file.
#[derive(Default)]
struct File(String);

impl File {
    fn comment(&mut self, text: &str) {
        self.0 += &format!("{}# {text}\n", if self.0.is_empty() { "" } else { "\n" });
    }

    fn set(&mut self, key: &str, value: impl ToString) {
        self.escape(key, " =:\\");
        self.0.push('=');
        self.escape(&value.to_string(), "\\");
        self.0.push('\n');
    }

    /// Java reads the file as ISO 8859-1.
    fn escape(&mut self, text: &str, special: &str) {
        for unit in text.encode_utf16() {
            let _ = match u8::try_from(unit).map(char::from) {
                Ok(letter) if special.contains(letter) => write!(self.0, "\\{letter}"),
                Ok(letter @ ' '..='~') => write!(self.0, "{letter}"),
                _ => write!(self.0, "\\u{unit:04x}"),
            };
        }
    }
}
