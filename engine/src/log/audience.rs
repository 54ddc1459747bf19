//! Whether anybody reads the node's records as they arrive.

use std::sync::atomic::{AtomicI64, Ordering};

use super::Log;

/// Readers count as present for this long after a record has found one waiting.
const PRESENCE_MS: u64 = 1000;

/// It is shared by all logs of a node.
#[derive(Debug, Default)]
pub struct Audience {
    seen_ms: AtomicI64,
}

impl Audience {
    pub(super) fn note(&self, now_ms: i64) {
        // Every shard comes here, and a store takes the cache line from all the others.
        if self.age_ms(now_ms) > PRESENCE_MS / 10 {
            self.seen_ms.store(now_ms, Ordering::Relaxed);
        }
    }

    fn age_ms(&self, now_ms: i64) -> u64 {
        now_ms.abs_diff(self.seen_ms.load(Ordering::Relaxed))
    }
}

impl Log {
    /// Whether a reader has lately been waiting for a record of any log on the node.
    pub fn node_has_audience(&self, now_ms: i64) -> bool {
        self.settings.audience.age_ms(now_ms) < PRESENCE_MS
    }
}
