//! Shares out connections, and memory for requests, among the clients' addresses.
//!
//! A request takes memory twice, each time all at once and in order of arrival: for its frame, and
//! then for its decoded fields. Whoever holds memory for fields waits for none, so waits form no
//! cycle. Small and large amounts come from separate shares, and one address gets half of a share at
//! most, so neither large requests nor one client can keep the others waiting.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::limits::{
    DECOMPRESSIONS_MAX, FIELD_BYTES, FREE_BYTES, FREE_FIELDS, HASHINGS_MAX, SEARCHES_MAX,
    SHARE_EIGHTHS, SMALL_BYTES_MAX,
};
use crate::config::ClientLimits;

/// How often a lease that is overdue looks whether anyone waits.
const DEMAND_INTERVAL: Duration = Duration::from_millis(100);

/// What all connections of a node share.
pub struct Budget {
    pub(super) limits: ClientLimits,
    pub(super) door: Arc<Door>,
    pub(super) decompressions: Semaphore,
    pub(super) searches: Semaphore,
    pub(super) hashings: Semaphore,
}

impl Budget {
    pub fn new(limits: ClientLimits) -> Self {
        let node = Allowance::new(limits.connections_max, limits.request_bytes_max).into();
        Self {
            limits,
            door: Door { limits, node, addresses: Mutex::default() }.into(),
            decompressions: Semaphore::new(DECOMPRESSIONS_MAX),
            searches: Semaphore::new(SEARCHES_MAX),
            hashings: Semaphore::new(HASHINGS_MAX),
        }
    }
}

/// What the whole node, or one address, may use.
struct Allowance {
    connections: Arc<Semaphore>,
    /// In the order of [`SHARE_EIGHTHS`], each with its size.
    shares: [(Arc<Semaphore>, usize); 4],
}

impl Allowance {
    fn new(connections: usize, bytes: usize) -> Self {
        // The permit to spare is gone only if somebody waits, since a waiter takes what is left.
        let share = |size| (Semaphore::new(size + 1).into(), size);
        Self {
            connections: Semaphore::new(connections).into(),
            shares: SHARE_EIGHTHS.map(|eighths| share(bytes / 8 * eighths)),
        }
    }
}

/// Lets connections in.
pub(super) struct Door {
    limits: ClientLimits,
    node: Arc<Allowance>,
    addresses: Mutex<HashMap<IpAddr, Weak<Allowance>>>,
}

impl Door {
    /// The account of a new connection, or the key of the limit that it would exceed.
    pub(super) fn admit(&self, address: IpAddr) -> Result<Account, &'static str> {
        let place = |of: &Allowance| Arc::clone(&of.connections).try_acquire_owned();
        let first = place(&self.node).or(Err("max.connections"))?;
        let own = self.allowance_of(address.to_canonical());
        let second = place(&own).or(Err("max.connections.per.ip"))?;
        Ok(Account { allowances: [own, Arc::clone(&self.node)], _places: [first, second] })
    }

    fn allowance_of(&self, address: IpAddr) -> Arc<Allowance> {
        let mut addresses = self.addresses.lock().unwrap_or_else(PoisonError::into_inner);
        if addresses.len() == addresses.capacity() {
            addresses.retain(|_, allowance| allowance.strong_count() > 0);
        }
        let known = addresses.entry(address).or_default();
        known.upgrade().unwrap_or_else(|| {
            let ClientLimits { connections_per_address_max, request_bytes_max, .. } = self.limits;
            let new = Arc::new(Allowance::new(connections_per_address_max, request_bytes_max / 2));
            *known = Arc::downgrade(&new);
            new
        })
    }
}

/// What a request wants memory for.
#[derive(Clone, Copy)]
pub(super) enum Need {
    /// So many bytes.
    Frame(usize),
    /// So many of them.
    Fields(usize),
}

/// What one connection draws on.
pub(super) struct Account {
    /// Its address's comes first, so that no more than that waits in the node's queue.
    allowances: [Arc<Allowance>; 2],
    _places: [OwnedSemaphorePermit; 2],
}

impl Account {
    /// The permits that `need` takes. One that exceeds a share takes all of it, and so is served alone.
    fn charges(&self, need: Need) -> impl Iterator<Item = (Arc<Semaphore>, u32)> {
        let (first, bytes, is_free) = match need {
            Need::Frame(bytes) => (0, bytes, bytes <= FREE_BYTES),
            Need::Fields(count) => (2, count * FIELD_BYTES, count <= FREE_FIELDS),
        };
        self.allowances.iter().filter(move |_| !is_free).map(move |allowance| {
            let (share, size) = &allowance.shares[first + usize::from(bytes > SMALL_BYTES_MAX)];
            (Arc::clone(share), bytes.min(*size) as u32)
        })
    }

    /// The memory, if there is no need to wait for it.
    pub(super) fn try_take(&self, need: Need) -> Option<Lease> {
        let taken = self.charges(need).map(|(share, count)| share.try_acquire_many_owned(count));
        taken.collect::<Result<_, _>>().ok().map(Lease)
    }

    /// Waits for its turn. The caller must hold no memory for fields.
    pub(super) async fn take(&self, need: Need) -> Lease {
        let mut permits = Vec::new();
        for (share, count) in self.charges(need) {
            permits.push(share.acquire_many_owned(count).await.expect("it is never closed"));
        }
        Lease(permits)
    }
}

/// Memory, until it is dropped.
#[derive(Default)]
pub(super) struct Lease(Vec<OwnedSemaphorePermit>);

impl Lease {
    pub(super) fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

/// Ends once `patience` has passed and another request waits for memory that `leases` hold.
pub(super) async fn overdue(leases: [&Lease; 2], patience: Duration) {
    let permits = || leases.iter().flat_map(|lease| &lease.0);
    if permits().next().is_none() {
        return std::future::pending().await;
    }
    tokio::time::sleep(patience).await;
    while permits().all(|permit| permit.semaphore().available_permits() > 0) {
        tokio::time::sleep(DEMAND_INTERVAL).await;
    }
}
