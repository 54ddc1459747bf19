//! Keeps the ACLs that each mirror has copied in line with its source's.

use std::sync::Arc;
use std::time::Instant;

use super::Coordinator;
use crate::acl::Acl;
use crate::destination::Destination;
use crate::sync::acls::{Reading, Scope, plan};

/// Where one mirror's ACL sync stands.
#[derive(Default)]
pub(super) struct AclSync {
    /// The source's ACLs, and when they were asked for. New topics get theirs from here at once.
    read: Option<(Instant, Option<Vec<Acl>>)>,
    /// The topics for which they have been stored.
    stored_for: Option<Vec<Arc<str>>>,
    pub(super) as_of: Option<Instant>,
    read_error: Option<String>,
    store_error: Option<String>,
}

impl AclSync {
    pub(super) fn error(&self) -> Option<String> {
        self.read_error.clone().or_else(|| self.store_error.clone())
    }

    /// A promotion's reading can overtake the watcher's, so only the newest counts.
    pub(super) fn handle_reading(&mut self, mirror: &str, asked_at: Instant, reading: Reading) {
        match reading {
            _ if self.read.as_ref().is_some_and(|(known, _)| *known > asked_at) => {}
            Ok(acls) => {
                (self.read, self.stored_for, self.read_error) = (Some((asked_at, acls)), None, None)
            }
            Err(error) => {
                if self.read_error.as_ref() != Some(&error) {
                    tracing::warn!("mirror {mirror}: cannot read the ACLs: {error}");
                }
                self.read_error = Some(error);
            }
        }
    }
}

impl<D: Destination> Coordinator<D> {
    pub(super) async fn sync_acls(&mut self, mirror: &Arc<str>) {
        let mirrored = self.interest(mirror).mirrored;
        let Some(watched) = self.sources.get_mut(mirror) else { return };
        let sync = &mut watched.acls;
        let Some((asked_at, source)) =
            sync.read.as_ref().filter(|_| sync.stored_for.as_ref() != Some(&mirrored))
        else {
            return;
        };
        let topics = self.state.topics_of(mirror).map(|(topic, _)| Arc::clone(topic));
        let failed_over: Vec<_> =
            topics.filter(|topic| mirrored.binary_search(topic).is_err()).collect();
        let include = watched.source.config.acl_include.as_ref();
        let scope = Scope { mirror, mirrored: &mirrored, failed_over: &failed_over, include };
        let changes = source.as_ref().map(|source| plan(&scope, source, &self.destination.acls()));
        let stored = self.destination.change_acls(changes.unwrap_or_default()).await;
        sync.store_error = stored.err().map(|error| error.to_string());
        if sync.store_error.is_none() {
            (sync.as_of, sync.stored_for) = (Some(*asked_at), Some(mirrored));
        }
    }
}
