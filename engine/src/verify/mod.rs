//! Compares copies with their source, and repairs them, while mirroring goes on.
//!
//! A [`Run`] has threads and connections of its own, so no shard waits for it. Each thread takes one
//! partition at a time.
//!
//! - `compare` walks two logs side by side. `pair` judges two batches, and `ledger` the records that
//!   compaction has left on one side only. None of them does I/O.
//! - `remote` reads the source and the stock replicas, and `local` the node's own files.
//! - `verdict` and `repair` are what is done with one partition.

mod compare;
mod ledger;
mod local;
mod pair;
mod remote;
mod repair;
mod run;
mod verdict;

use std::sync::Arc;

use bytes::Bytes;
use kmirror_io::Pool;
pub use repair::{Repair, Unrepaired};
pub use run::Run;
pub use verdict::Checked;

use crate::batch::ProducerIdMap;
use crate::client::ClientSettings;
use crate::config::Address;
use crate::destination::kafka::Guest;
use crate::id::{Id, TopicPartition};
use crate::log::Log;

/// What a run works on, as the state had it at the start.
pub struct Plan {
    pub bootstrap: Vec<Address>,
    pub settings: ClientSettings,
    pub source_cluster_id: String,
    pub producer_ids: ProducerIdMap,
    /// On a joined node, the cluster whose brokers have the copies.
    pub cluster: Option<Guest>,
    pub pool: Pool,
    /// Bytes a second, for each side.
    pub rate: Option<u64>,
    /// For the keys of compacted topics, over all threads.
    pub memory: usize,
    pub targets: Vec<Target>,
}

/// One partition.
#[derive(Clone)]
pub struct Target {
    pub partition: TopicPartition,
    pub topic_id: Id,
    pub source_topic_id: Option<Id>,
    pub home: Home,
    /// After a failover, where the copy ends and the destination's own records begin.
    pub last_mirrored_offset: Option<i64>,
    pub is_compacted: bool,
    /// Whether the source can have records that it has mirrored from here.
    pub has_failed_back: bool,
}

/// Where a partition's copy is.
#[derive(Clone)]
pub enum Home {
    Local(Arc<Log>),
    Replicas,
    /// Why there is none to compare.
    Nowhere(Finding),
}

/// Why a copy is not known to be the same as its source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Differs {
        offset: i64,
        what: String,
    },
    /// The copy is, whatever the source has.
    Damaged {
        offset: Option<i64>,
        what: String,
    },
    Unknown(String),
}

/// One answer of a [`Side`].
#[derive(Debug, Default)]
struct Chunk {
    /// The log's start and end at that time.
    start: i64,
    end: i64,
    /// Whole batches whose CRCs are right. There are none if the offset asked for is below the start, or
    /// if the log has none from there on.
    batches: Bytes,
}

/// A log that is compared.
trait Side {
    /// Batches that lead up to `offset`, or go on from it.
    async fn read(&mut self, offset: i64) -> Result<Chunk, Finding>;
}

/// The two sides, in the order in which arrays have them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Which {
    Source,
    Copy,
}

impl Which {
    const BOTH: [Self; 2] = [Self::Source, Self::Copy];

    fn other(self) -> Self {
        Self::BOTH[1 - self as usize]
    }

    fn name(self) -> &'static str {
        ["the source", "the copy"][self as usize]
    }
}

#[cfg(test)]
mod tests;
