//! The settings of a node.

use std::path::PathBuf;
use std::time::Duration;

use kmirror_io::Backend;

use super::join::{self, JoinConfig};
use super::listeners::{self, ClientLimits, ListenerConfig};
use super::properties::{Reader, list};
use super::throttle::{THROTTLED_RATE, parse_rate};
use super::topic::SEGMENT_BYTES_MIN;
use super::{Address, ConfigError, Properties};

/// A node's settings, checked. `docs/configuration.md` lists the keys.
#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub(crate) directory: PathBuf,
    /// There is at least one, unless a host program has taken them away.
    pub(crate) listeners: Vec<ListenerConfig>,
    /// There if the node joins a Kafka cluster.
    pub(crate) join: Option<JoinConfig>,
    pub(crate) trusts_network: bool,
    pub(crate) super_users: Vec<String>,
    pub(crate) client_limits: ClientLimits,
    pub(crate) secrets_directory: Option<PathBuf>,
    pub(crate) node_id: i32,
    pub(crate) shards: Option<usize>,
    /// `None` tries io_uring first.
    pub(crate) backend: Option<Backend>,
    pub(crate) metadata_refresh: Duration,
    pub(crate) flush_interval: Duration,
    pub(crate) segment_bytes: usize,
    pub(crate) groups_sync_interval: Duration,
    pub(crate) groups_retention: Duration,
    pub(crate) throttled_rate: Option<u64>,
    pub(crate) delete_delay: Duration,
    pub(crate) retention_check_interval: Duration,
    pub(crate) cleaner_backoff: Duration,
    pub(crate) dedupe_buffer_bytes: usize,
    pub(crate) initial_rebalance_delay: Duration,
    pub(crate) stall_timeout: Duration,
    pub(crate) metrics_listener: Option<Address>,
    /// What the status page allows.
    pub(crate) max_rpo: Duration,
    pub(crate) warnings: Vec<String>,
}

impl NodeConfig {
    /// Where a node listens unless it is told otherwise.
    pub const DEFAULT_LISTENER: &str = "127.0.0.1:9192";

    /// Checks `properties`, and fills in the defaults.
    pub fn new(properties: &Properties) -> Result<Self, ConfigError> {
        let mut read = Reader::new(properties);
        let partitions = read.number("mirror.topic.num.partitions", 1..=i32::MAX)?;
        let mut warnings = Vec::from_iter(partitions.filter(|&count| count > 1).map(|_| {
            "mirror.topic.num.partitions has no effect: __mirror_state has one partition, so that a change is stored whole or not at all".to_owned()
        }));
        let backends =
            [("auto", None), ("io_uring", Some(Backend::IoUring)), ("epoll", Some(Backend::Epoll))];
        let (join, listeners) = match join::read(&mut read, properties)? {
            Some(joining) => {
                warnings.extend(joining.warnings);
                (Some(joining.config), joining.listeners)
            }
            None => (None, listeners::read(&mut read, properties)?),
        };
        let is_known = |key: &str| {
            listeners.iter().any(|listener| listener.knows(key))
                || (join.is_some() && join::is_security_key(key))
        };
        Ok(Self {
            directory: read.parse("log.dirs", only)?.unwrap_or("./kmirror-data").into(),

            trusts_network: read
                .choice("mirror.network.trusted", &[("true", true), ("false", false)])?
                .unwrap_or(false),
            super_users: read.parse("super.users", super_users)?.unwrap_or_default(),
            client_limits: ClientLimits::read(&mut read)?,
            node_id: read.number("node.id", 0..=i32::MAX)?.unwrap_or(1),
            secrets_directory: read.parse("mirror.secrets.dir", |text| Ok(text.into()))?,
            shards: read.number("mirror.shards", 1..=1024)?,
            backend: read.choice("mirror.io.backend", &backends)?.flatten(),
            metadata_refresh: read.millis("mirror.metadata.refresh.interval.ms", 30_000)?,
            flush_interval: read.millis("log.flush.interval.ms", 1000)?,
            segment_bytes: read
                .number("log.segment.bytes", SEGMENT_BYTES_MIN..=i32::MAX as usize)?
                .unwrap_or(1 << 30),
            groups_sync_interval: read.millis("mirror.groups.sync.interval.ms", 1000)?,
            groups_retention: read.millis("mirror.groups.retention.ms", 7 * 24 * 3600 * 1000)?,
            throttled_rate: read.parse(THROTTLED_RATE, parse_rate)?,
            delete_delay: Duration::from_millis(
                read.number("mirror.delete.delay.ms", 0..=i64::MAX as u64)?
                    .unwrap_or(24 * 3600 * 1000),
            ),
            retention_check_interval: read.millis("log.retention.check.interval.ms", 10_000)?,
            cleaner_backoff: read.millis("log.cleaner.backoff.ms", 15_000)?,
            dedupe_buffer_bytes: read
                .number("log.cleaner.dedupe.buffer.size", 1024..=usize::MAX)?
                .unwrap_or(128 << 20),
            initial_rebalance_delay: Duration::from_millis(
                read.number("group.initial.rebalance.delay.ms", 0..=60_000)?.unwrap_or(3000),
            ),
            stall_timeout: read.millis("mirror.stall.timeout.ms", 30_000)?,
            metrics_listener: read.parse("metrics.listen", str::parse)?,
            max_rpo: read.millis("metrics.max.rpo.ms", 30_000)?,
            warnings: [warnings, read.warnings(is_known)].concat(),
            join,
            listeners,
        })
    }

    /// Takes away the node's own listeners, so that only this process can reach it. A joined node
    /// keeps the cluster's, on which the brokers follow it.
    pub fn without_listeners(mut self) -> Self {
        self.listeners.retain(|listener| listener.relay.is_some());
        self
    }

    /// The key of the listener that takes admin calls, in a node with these `properties`.
    pub fn own_listener_key(properties: &Properties) -> &'static str {
        properties.get(join::CONTROLLERS).map_or("listeners", |_| join::ADMIN_LISTENER)
    }

    /// A client that is relayed to a stock broker takes two.
    pub(crate) fn client_sockets_max(&self) -> usize {
        let each = self.listeners.iter().map(|listener| 1 + usize::from(listener.relay.is_some()));
        self.client_limits.connections_max * each.max().unwrap_or(0)
    }

    /// The addresses in `advertised.listeners`.
    pub(crate) fn advertised(&self) -> Vec<String> {
        self.listeners.iter().flat_map(|it| &it.advertised).map(ToString::to_string).collect()
    }

    /// As soon as one of the node's own listeners tells its clients apart, the ACLs hold on all of them.
    pub(crate) fn enforces_acls(&self) -> bool {
        self.listeners.iter().any(|listener| listener.relay.is_none() && listener.identifies())
    }
}

fn only(text: &str) -> Result<&str, String> {
    match list(text).collect::<Vec<_>>()[..] {
        [item] => Ok(item),
        _ => Err(format!("{text:?} must be exactly one entry")),
    }
}

/// A certificate's name has commas, so these are separated by semicolons.
fn super_users(text: &str) -> Result<Vec<String>, String> {
    let principals = text.split(';').map(str::trim).filter(|item| !item.is_empty());
    principals
        .map(|item| match item.starts_with("User:") {
            true => Ok(item.into()),
            false => Err(format!("{item:?} has no type; write User:NAME")),
        })
        .collect()
}
