//! The settings of a node.

use std::path::PathBuf;
use std::time::Duration;

use kmirror_io::Backend;

use super::properties::{Reader, list};
use super::throttle::{THROTTLED_RATE, parse_rate};
use super::topic::SEGMENT_BYTES_MIN;
use super::{Address, ConfigError, Properties};

/// A node's settings, checked. `docs/configuration.md` lists the keys.
#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub(crate) directory: PathBuf,
    pub(crate) listener: Address,
    pub(crate) advertised: Option<Address>,
    pub(crate) node_id: i32,
    pub(crate) shards: Option<usize>,
    /// `None` tries io_uring first.
    pub(crate) backend: Option<Backend>,
    pub(crate) metadata_refresh: Duration,
    pub(crate) flush_interval: Duration,
    pub(crate) segment_bytes: usize,
    pub(crate) groups_sync_interval: Duration,
    pub(crate) throttled_rate: Option<u64>,
    pub(crate) delete_delay: Duration,
    pub(crate) retention_check_interval: Duration,
    pub(crate) cleaner_backoff: Duration,
    pub(crate) dedupe_buffer_bytes: usize,
    pub(crate) initial_rebalance_delay: Duration,
    pub(crate) warnings: Vec<String>,
}

impl NodeConfig {
    /// Where a node listens unless it is told otherwise.
    pub const DEFAULT_LISTENER: &str = "127.0.0.1:9192";

    /// Checks `properties`, and fills in the defaults.
    pub fn new(properties: &Properties) -> Result<Self, ConfigError> {
        let mut read = Reader::new(properties);
        read.parse::<()>("controller.quorum.bootstrap.servers", |_| {
            Err("joining a Kafka cluster is not supported".into())
        })?;
        read.choice("mirror.topic.num.partitions", &[("1", ())])?;
        let backends =
            [("auto", None), ("io_uring", Some(Backend::IoUring)), ("epoll", Some(Backend::Epoll))];
        Ok(Self {
            directory: read.parse("log.dirs", only)?.unwrap_or("./kmirror-data").into(),
            listener: read
                .parse("listeners", listener)?
                .unwrap_or_else(|| listener(Self::DEFAULT_LISTENER).expect("it is an address")),
            advertised: read.parse("advertised.listeners", listener)?,
            node_id: read.number("node.id", 0..=i32::MAX)?.unwrap_or(1),
            shards: read.number("mirror.shards", 1..=1024)?,
            backend: read.choice("mirror.io.backend", &backends)?.flatten(),
            metadata_refresh: read.millis("mirror.metadata.refresh.interval.ms", 30_000)?,
            flush_interval: read.millis("log.flush.interval.ms", 1000)?,
            segment_bytes: read
                .number("log.segment.bytes", SEGMENT_BYTES_MIN..=i32::MAX as usize)?
                .unwrap_or(1 << 30),
            groups_sync_interval: read.millis("mirror.groups.sync.interval.ms", 1000)?,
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
            warnings: read.warnings(|_| false),
        })
    }
}

fn only(text: &str) -> Result<&str, String> {
    match list(text).collect::<Vec<_>>()[..] {
        [item] => Ok(item),
        _ => Err(format!("{text:?} must be exactly one entry")),
    }
}

fn listener(text: &str) -> Result<Address, String> {
    let entry = only(text)?;
    match entry.split_once("://") {
        Some((name, _)) if !name.eq_ignore_ascii_case("PLAINTEXT") => {
            Err(format!("the listener {name:?} is not supported; use PLAINTEXT"))
        }
        _ => entry.parse(),
    }
}
