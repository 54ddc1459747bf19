//! The node's ACLs: a table on the disk, and a snapshot for the shards.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tokio::sync::watch;
use uuid::Uuid;

use super::table::Table;
use crate::acl::{Acls, Claim};
use crate::id::Id;
use crate::log::{DataDirectory, Log, LogError};
use crate::protocol::admin::to_json;

/// Clients do not see this log.
const NAME: &str = "__kmirror_acls";
const ID: Id = Id(Uuid::from_bytes(*b"kmirror:its ACLs"));

#[derive(Clone)]
pub(super) struct AclStore {
    table: Table,
    pub(super) published: watch::Sender<Arc<Acls>>,
    changing: Arc<Mutex<()>>,
}

impl AclStore {
    pub(super) fn open(directory: &DataDirectory) -> Result<Self, LogError> {
        let (table, mut claims) = (Table::open(directory, NAME, ID)?, BTreeSet::new());
        table.replay(|key, value| {
            serde_json::from_slice(key).map(|claim| put(&mut claims, claim, value.is_some()))
        })?;
        let published = watch::Sender::new(Arc::new(Acls::new(claims)));
        Ok(Self { table, published, changing: Arc::default() })
    }

    pub(super) fn log(&self) -> &Arc<Log> {
        &self.table.log
    }

    /// See [`Destination::change_acls`](crate::destination::Destination::change_acls). It waits for
    /// the disk.
    pub(super) fn change(&self, changes: Vec<(Claim, bool)>) -> Result<(), LogError> {
        let _only = self.changing.lock().expect("no thread panics under this lock");
        let mut claims = self.published.borrow().claims().clone();
        let entries: Vec<_> = (changes.iter())
            .filter(|(claim, holds)| claims.contains(claim) != *holds)
            .map(|(claim, holds)| {
                (to_json(claim), holds.then(|| Bytes::from_static(b"true"))).into()
            })
            .collect();
        if !entries.is_empty() {
            Table::append(&mut self.table.log.blocking_writer(), entries)?;
            // From here on a restart may find them, so they count even if the sync fails.
            changes.into_iter().for_each(|(claim, holds)| put(&mut claims, claim, holds));
            self.published.send_replace(Arc::new(Acls::new(claims)));
        }
        self.table.flush()
    }
}

fn put(claims: &mut BTreeSet<Claim>, claim: Claim, holds: bool) {
    if holds {
        claims.insert(claim);
    } else {
        claims.remove(&claim);
    }
}
