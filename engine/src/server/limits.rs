//! Every limit on what clients can make a node spend. `docs/access.md` lists them.
//!
//! Those that an operator can change are in [`ClientLimits`].

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::{
    FetchRequest, ListOffsetsRequest, OffsetCommitRequest, OffsetForLeaderEpochRequest,
    ProduceRequest,
};
use kafka_protocol::protocol::Request;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config::ClientLimits;
use crate::protocol::admin;

/// The largest request before a client has logged in.
pub(super) const HANDSHAKE: Shape = Shape { size_max: 8 << 10, fields_max: 256 };
/// What one decoded field, and its part of the response, is taken to cost in memory.
pub(super) const FIELD_BYTES: usize = 96;
/// A lease has this much outside the budget, so that small requests are served whatever else is.
const FREE_BYTES: usize = 16 << 10;
/// How many Produce requests of one connection can share a sync.
pub(super) const PENDING_WRITES_MAX: usize = 32;

/// A produced batch that decompresses to more than this is checked off the shard.
pub(super) const SHARD_DECOMPRESSED_MAX: usize = 2 << 20;
/// The most that a produced batch may decompress to.
pub(super) const PRODUCE_DECOMPRESSED_MAX: usize = 64 << 20;
const DECOMPRESSIONS_MAX: usize = 2;
/// A search by time decompresses stored batches, which can be larger than produced ones.
const SEARCHES_MAX: usize = 1;
/// Passwords that are checked at a time. Logins must leave cores and pool threads to the mirrors.
const HASHINGS_MAX: usize = 2;
/// How long a client waits to hear that its login has failed. It slows down guessing.
pub(super) const FAILED_LOGIN_DELAY: Duration = Duration::from_millis(100);

/// How large a request may be.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) size_max: usize,
    /// Numbers and strings. A byte on the wire can become a hundred in memory.
    pub(super) fields_max: usize,
}

impl Shape {
    /// For the API `key`, from a client that has logged in or need not.
    pub(super) fn of(key: i16) -> Self {
        let (size_max, fields_max) = match key {
            ProduceRequest::KEY => (32 << 20, 1 << 18),
            // Each can name every partition that a node can have.
            FetchRequest::KEY
            | ListOffsetsRequest::KEY
            | OffsetCommitRequest::KEY
            | OffsetForLeaderEpochRequest::KEY => (8 << 20, 1 << 20),
            _ if admin::KEYS.contains(&key) => (1 << 20, HANDSHAKE.fields_max),
            _ => (8 << 20, 1 << 18),
        };
        Self { size_max, fields_max }
    }
}

/// What all connections of a node share.
pub struct Budget {
    pub(super) limits: ClientLimits,
    pub(super) connections: Arc<Semaphore>,
    request_bytes: Arc<Semaphore>,
    pub(super) decompressions: Semaphore,
    pub(super) searches: Semaphore,
    pub(super) hashings: Semaphore,
}

impl Budget {
    pub fn new(limits: ClientLimits) -> Self {
        Self {
            limits,
            connections: Semaphore::new(limits.connections_max).into(),
            request_bytes: Semaphore::new(limits.request_bytes_max).into(),
            decompressions: Semaphore::new(DECOMPRESSIONS_MAX),
            searches: Semaphore::new(SEARCHES_MAX),
            hashings: Semaphore::new(HASHINGS_MAX),
        }
    }

    pub(super) fn lease(&self) -> Lease {
        let nothing = Arc::clone(&self.request_bytes).try_acquire_many_owned(0);
        Lease { held: nothing.expect("the semaphore is never closed"), bytes: 0 }
    }
}

/// The memory of a request's bytes, or of its fields, until it is dropped.
pub(super) struct Lease {
    held: OwnedSemaphorePermit,
    bytes: usize,
}

impl Lease {
    /// Whether the budget has `bytes` more. Requests that waited for each other's could wait for ever.
    pub(super) fn grow(&mut self, bytes: usize) -> bool {
        self.bytes += bytes;
        let missing = self.bytes.saturating_sub(FREE_BYTES + self.held.num_permits());
        let more = Arc::clone(self.held.semaphore())
            .try_acquire_many_owned(missing.try_into().unwrap_or(u32::MAX));
        more.map(|more| self.held.merge(more)).is_ok()
    }
}
