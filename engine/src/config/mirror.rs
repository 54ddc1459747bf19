//! The settings of one mirror. A Java client's file is a valid one.

use std::time::Duration;

use super::properties::{Reader, list};
use super::{Address, ClientSecurity, ConfigError, Pattern, Properties};
use crate::acl::Include;

const BYTES_MAX: usize = i32::MAX as usize;

/// Keys of Kafka's Java clients that mean nothing to a mirror. One that ends in a dot is a prefix.
const IGNORED: &str = "acks allow.auto.create.topics auto.commit.interval.ms auto.include.jmx.reporter \
    auto.offset.reset batch.size bootstrap.controllers buffer.memory check.crcs client.dns.lookup client.id \
    compression. config.providers config.providers. connections.max.idle.ms default.api.timeout.ms delivery.timeout.ms \
    enable.auto.commit enable.idempotence enable.metrics.push exclude.internal.topics fetch.min.bytes group. \
    heartbeat.interval.ms interceptor.classes key.deserializer key.serializer linger.ms max.block.ms \
    max.in.flight.requests.per.connection max.poll. max.request.size metadata. metric.reporters metrics. \
    partition.assignment.strategy partitioner. receive.buffer.bytes reconnect.backoff. retries retry.backoff. sasl. \
    security.providers send.buffer.bytes session.timeout.ms share. socket.connection.setup.timeout.max.ms ssl. \
    transaction. transactional.id value.deserializer value.serializer";

/// How to reach a source, and how to fetch from it.
#[derive(Clone, Debug, PartialEq)]
pub struct MirrorConfig {
    pub bootstrap: Vec<Address>,
    pub security: ClientSecurity,
    /// Lets the source choose a replica nearby.
    pub rack: Option<String>,
    pub source_cluster_id: Option<String>,
    pub read_committed: bool,
    pub request_timeout: Duration,
    pub connect_timeout: Duration,
    pub fetch_wait_max: Duration,
    pub fetch_bytes_max: usize,
    pub partition_fetch_bytes_max: usize,
    /// How many connections a shard may have to one broker for partitions that are behind.
    pub backlog_lanes: usize,
    groups_include: Option<Pattern>,
    groups_exclude: Option<Pattern>,
    /// Topic settings that are not copied.
    pub properties_exclude: Option<Pattern>,
    /// The grants that are copied, if not all.
    pub acl_include: Option<Include>,
    /// The entries that these settings came from. Secrets are sealed before they are stored.
    pub properties: Properties,
    pub warnings: Vec<String>,
}

impl MirrorConfig {
    pub fn new(properties: &Properties) -> Result<Self, ConfigError> {
        let mut read = Reader::new(properties);
        let security = ClientSecurity::read(&mut read)?;
        let bootstrap = read.parse("bootstrap.servers", |text| {
            list(text).map(str::parse).collect::<Result<Vec<_>, _>>()
        })?;
        let missing = || ConfigError::Value {
            key: "bootstrap.servers",
            problem: "it is required; give HOST:PORT of a source broker".into(),
        };
        Ok(Self {
            bootstrap: bootstrap.filter(|addresses| !addresses.is_empty()).ok_or_else(missing)?,
            security,
            rack: read.parse("client.rack", |text| Ok(text.into()))?,
            source_cluster_id: read.parse("source.cluster.id", |text| Ok(text.into()))?,
            read_committed: read
                .choice(
                    "isolation.level",
                    &[("read_committed", true), ("read_uncommitted", false)],
                )?
                .unwrap_or(true),
            request_timeout: read.millis("request.timeout.ms", 30_000)?,
            connect_timeout: read.millis("socket.connection.setup.timeout.ms", 10_000)?,
            // With no wait at all, an idle mirror would keep a core of the source busy.
            fetch_wait_max: Duration::from_millis(
                read.number("fetch.max.wait.ms", 0..=60_000)?.unwrap_or(500).max(1),
            ),
            fetch_bytes_max: read.number("fetch.max.bytes", 1..=BYTES_MAX)?.unwrap_or(50 << 20),
            partition_fetch_bytes_max: read
                .number("max.partition.fetch.bytes", 1..=BYTES_MAX)?
                .unwrap_or(50 << 20),
            backlog_lanes: read.number("mirror.num.replica.fetchers", 1..=64)?.unwrap_or(8),
            groups_include: read.parse("mirror.groups.include", str::parse)?,
            groups_exclude: read.parse("mirror.groups.exclude", str::parse)?,
            acl_include: read.parse("mirror.acl.include", str::parse)?,
            properties_exclude: read.parse("mirror.topic.properties.exclude", str::parse)?,
            properties: read.used(),
            warnings: read.warnings(|key| {
                IGNORED.split(' ').any(|ignored| {
                    key == ignored || (ignored.ends_with('.') && key.starts_with(ignored))
                })
            }),
        })
    }

    /// Whether the offsets of `group` are copied.
    pub fn wants_group(&self, group: &str) -> bool {
        self.groups_include.as_ref().is_none_or(|include| include.matches(group))
            && !self.groups_exclude.as_ref().is_some_and(|exclude| exclude.matches(group))
    }

    #[cfg(test)]
    pub fn for_tests() -> Self {
        Self::new(&[("bootstrap.servers", "127.0.0.1:9092")].into_iter().collect()).unwrap()
    }
}
