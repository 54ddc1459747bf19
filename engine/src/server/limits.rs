//! Every limit on what clients can make a node spend. `docs/access.md` lists them.
//!
//! Those that an operator can change are in [`ClientLimits`](crate::config::ClientLimits).

use std::time::Duration;

use kafka_protocol::messages::{
    ApiVersionsRequest, FetchRequest, ListOffsetsRequest, OffsetCommitRequest,
    OffsetForLeaderEpochRequest, ProduceRequest,
};
use kafka_protocol::protocol::Request;

use super::api_versions::serves;
use crate::protocol::admin;

/// The largest request before a client has logged in.
pub(super) const HANDSHAKE: Shape = Shape { size_max: 8 << 10, fields_max: FREE_FIELDS };
/// The same where a stock broker checks the login, which can be a long token.
pub(super) const RELAYED_HANDSHAKE: Shape = Shape { size_max: FREE_BYTES, ..HANDSHAKE };
/// What one decoded field, and its part of the response, is taken to cost in memory.
pub(super) const FIELD_BYTES: usize = 96;
/// A frame up to this size is outside the budget, so that it is served whatever else is.
pub(super) const FREE_BYTES: usize = 16 << 10;
/// The same for fields.
pub(super) const FREE_FIELDS: usize = 256;
// Nobody draws on the budget without logging in.
const _: () = assert!(HANDSHAKE.size_max <= FREE_BYTES);
/// A need up to this size is small. Producers stop at 1 MiB unless told otherwise.
pub(super) const SMALL_BYTES_MAX: usize = 2 << 20;
/// How the budget is divided: small and large frames, then the fields of small and large requests.
pub(super) const SHARE_EIGHTHS: [usize; 4] = [1, 4, 1, 2];
/// Later Produce requests share the sync of one that is at most this old.
pub(super) const PENDING_WRITES_AGE_MAX: Duration = Duration::from_secs(1);
/// How many Produce requests of one connection can share a sync.
pub(super) const PENDING_WRITES_MAX: usize = 32;

/// A produced batch that decompresses to more than this is checked off the shard.
pub(super) const SHARD_DECOMPRESSED_MAX: usize = 2 << 20;
/// The most that a produced batch may decompress to.
pub(super) const PRODUCE_DECOMPRESSED_MAX: usize = 64 << 20;
pub(super) const DECOMPRESSIONS_MAX: usize = 2;
/// A search by time decompresses stored batches, which can be larger than produced ones.
pub(super) const SEARCHES_MAX: usize = 1;
/// Passwords that are checked at a time. Logins must leave cores and pool threads to the mirrors.
pub(super) const HASHINGS_MAX: usize = 2;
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
    /// As [`Shape::of`], if a standalone node serves the API. ApiVersions is answered in any version.
    pub(super) fn if_served(key: i16, version: i16) -> Option<Self> {
        (key == ApiVersionsRequest::KEY || serves(key, version)).then(|| Self::of(key))
    }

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
