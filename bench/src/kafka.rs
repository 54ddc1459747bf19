//! Stock brokers, set up for speed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kmirror_harness::{
    Authority, Broker, Client, Cluster, ClusterBuilder, Relay, Release, Settings, wait_until,
};

use crate::link::Link;

/// The collector and heap limit of `kafka-server-start.sh`, with every compiler tier.
const BROKER_JVM: [&str; 4] =
    ["-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:InitiatingHeapOccupancyPercent=35"];

const BROKER_PROPERTIES: Settings = &[
    ("num.replica.fetchers", "2"),
    // A follower that hears of a partition before its leader does would sit out a whole second.
    ("replica.fetch.backoff.ms", "20"),
    // Free the disk for the next copy at once.
    ("log.initial.task.delay.ms", "0"),
    ("log.segment.delete.delay.ms", "500"),
    // Kafka's defaults. The harness's shorter ones would be charged to the brokers.
    ("broker.heartbeat.interval.ms", "2000"),
    ("broker.session.timeout.ms", "9000"),
    ("log.cleaner.backoff.ms", "15000"),
];

/// Every copier fetches through this listener. Producers use the plain one.
const COPY_LISTENER: &str = "COPY";
const CLIENT_FILE: &str = "client.properties";

/// How a copier reaches a source.
#[derive(Clone)]
pub struct Source {
    pub address: String,
    /// A Java client's settings, if it needs any.
    pub settings: Option<PathBuf>,
    /// Its process, if it runs on this machine.
    pub pid: Option<u32>,
}

impl Source {
    pub fn plain(address: &str) -> Self {
        Self { address: address.to_owned(), settings: None, pid: None }
    }
}

/// What lies between a source and its copiers.
#[derive(Clone, Copy, Default)]
pub struct Route {
    pub tls: bool,
    pub link: Option<Link>,
}

impl Route {
    /// The end of a table's title.
    pub fn describe(self) -> String {
        let link = self.link.map(|link| format!(", {link}")).unwrap_or_default();
        if self.tls { link + ", TLS" } else { link }
    }
}

/// A cluster of one broker, and a second once it is asked for.
pub struct Kafka {
    pub cluster: Cluster,
    pub route: Route,
    authority: Option<Authority>,
    relay: Option<Relay>,
}

impl Kafka {
    /// One without TLS or a link.
    pub fn plain(dir: &Path) -> Result<Self> {
        Self::start(dir, Route::default(), &[])
    }

    pub fn start(dir: &Path, route: Route, properties: Settings) -> Result<Self> {
        let mut builder = Cluster::builder(Release::LATEST).base_dir(dir).jvm_flags(&BROKER_JVM);
        for (key, value) in BROKER_PROPERTIES.iter().chain(properties) {
            builder = builder.property(key, value);
        }
        if route.tls || route.link.is_some() {
            builder = builder
                .listener(COPY_LISTENER, if route.tls { "SSL" } else { "PLAINTEXT" })
                .property("inter.broker.listener.name", COPY_LISTENER);
        }
        let authority = route.tls.then(Authority::create);
        if let Some(authority) = &authority {
            builder = certify(builder, authority)?;
        }
        let mut cluster = builder.start();
        let relay = route.link.map(|link| put_behind(link, cluster.broker_mut(1)));
        Ok(Self { cluster, route, authority, relay })
    }

    /// The first broker.
    pub fn broker(&self) -> &Broker {
        self.cluster.broker(1)
    }

    pub fn client(&self) -> Client {
        self.cluster.client()
    }

    pub fn source(&self) -> Source {
        let address = match &self.relay {
            Some(relay) => relay.address(),
            None if self.route.tls => self.broker().listener(COPY_LISTENER),
            None => self.broker().address(),
        };
        let settings = self.authority.as_ref().map(|authority| authority.path(CLIENT_FILE).into());
        Source { address: address.to_owned(), settings, pid: Some(self.broker().pid()) }
    }

    pub fn delete(&self, topic: &str) {
        self.client().delete_topic(topic);
        wait_for_deletion(self.broker(), topic);
    }
}

fn certify(builder: ClusterBuilder, authority: &Authority) -> Result<ClusterBuilder> {
    authority.issue("broker", "subjectAltName=IP:127.0.0.1", 30);
    let trusted = authority.path("ca.crt");
    let settings = "security.protocol=SSL\nssl.truststore.type=PEM\nssl.truststore.location=";
    fs::write(authority.path(CLIENT_FILE), format!("{settings}{trusted}\n"))?;
    Ok(builder
        .property("ssl.keystore.type", "PEM")
        .property("ssl.keystore.location", &authority.path("broker.pem"))
        .property("ssl.truststore.type", "PEM")
        .property("ssl.truststore.location", &trusted))
}

/// Has `broker` advertise the far end of a link. Its ports are known only once it has started.
fn put_behind(link: Link, broker: &mut Broker) -> Relay {
    let relay = broker.start_relay(COPY_LISTENER);
    relay.set_round_trip(link.round_trip);
    relay.set_window(link.window_bytes);
    broker.stop();
    broker.start();
    relay
}

/// Waits until `broker` has deleted its files of `topic`, so that the next run does not pay for it.
pub fn wait_for_deletion(broker: &Broker, topic: &str) {
    let prefix = format!("{topic}-");
    wait_until("a broker to delete its replicas", || {
        let entries = fs::read_dir(broker.data_dir()).expect("list a broker's directory");
        !entries.flatten().any(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
    });
}
