//! Consumer groups. The node is the coordinator of them all, and any shard serves any group.
//!
//! Membership is not stored: after a restart, members are told that they are unknown and join again.

pub(super) mod inspect;
pub(super) mod join;
mod membership;
pub(super) mod offsets;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use membership::Group;

use super::Endpoint;
use crate::acl::Operation;
use crate::destination::GroupOffsets;
use crate::protocol::STRING_LEN_MAX;

const TICK: Duration = Duration::from_millis(100);

/// A handle to the node's groups.
#[derive(Clone)]
pub struct Groups {
    /// Only those that have members, or are about to.
    live: Arc<Mutex<HashMap<Arc<str>, Group>>>,
    offsets: GroupOffsets,
    initial_delay: Duration,
}

impl Groups {
    pub fn new(offsets: GroupOffsets, initial_delay: Duration) -> Self {
        Self { live: Arc::default(), offsets, initial_delay }
    }

    /// It comes before the lock of the offsets.
    fn lock(&self) -> MutexGuard<'_, HashMap<Arc<str>, Group>> {
        self.live.lock().expect("no thread panics under this lock")
    }

    /// Has `work` act on a group, which need not exist.
    fn with<T>(
        &self,
        name: &str,
        work: impl FnOnce(&mut Group, Instant) -> T,
    ) -> Result<T, ResponseError> {
        if name.is_empty() || name.len() > STRING_LEN_MAX {
            return Err(ResponseError::InvalidGroupId);
        }
        let (mut live, now) = (self.lock(), Instant::now());
        let (name, mut group) =
            live.remove_entry(name).unwrap_or_else(|| (name.into(), Group::default()));
        let was_live = group.is_live();
        let result = work(&mut group, now);
        group.handle_time(now);
        if group.is_live() != was_live {
            self.offsets.lock().set_live(&name, !was_live);
        }
        live.extend(group.is_live().then_some((name, group)));
        Ok(result)
    }

    /// Ends sessions and rebalances on time, for ever.
    pub async fn keep_time(self) {
        loop {
            tokio::time::sleep(TICK).await;
            let now = Instant::now();
            self.lock().retain(|name, group| {
                group.handle_time(now);
                if !group.is_live() {
                    self.offsets.lock().set_live(name, false);
                }
                group.is_live()
            });
        }
    }
}

/// As [`Groups::with`], for a client that must be allowed to take part in the group.
fn as_member<T>(
    endpoint: &Endpoint,
    name: &str,
    work: impl FnOnce(&mut Group, Instant) -> T,
) -> Result<T, ResponseError> {
    endpoint.rights().group(Operation::Read, name)?;
    endpoint.groups.with(name, work)
}

/// The code of a response.
fn code<T>(outcome: &Result<T, ResponseError>) -> i16 {
    outcome.as_ref().map_or_else(ResponseError::code, |_| 0)
}
