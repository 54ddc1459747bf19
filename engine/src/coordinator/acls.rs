//! Keeps the ACLs that each mirror has copied in line with its source's.

use std::sync::Arc;
use std::time::Instant;

use super::Coordinator;
use crate::acl::Acl;
use crate::client::ClusterView;
use crate::destination::{Destination, NO_AUTHORIZER};
use crate::sync::acls::{FORBIDDEN, Reading, Scope, is_topic_grant, plan};

/// Where one mirror's ACL sync stands.
#[derive(Default)]
pub(super) struct AclSync {
    /// The source's ACLs, and the view that came before them. A later topic may have a DENY that they lack.
    read: Option<(Arc<ClusterView>, Option<Vec<Acl>>)>,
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

    /// What a failover says of the ACLs that it freezes.
    pub(super) fn note(&self) -> Option<String> {
        Some(format!("the ACLs are not synced: {}", self.error()?))
    }

    /// What a promotion waits to be over, since it would freeze ACLs that are stale.
    pub(super) fn obstacle(&self) -> Option<String> {
        self.note().filter(|note| {
            ![FORBIDDEN, NO_AUTHORIZER].iter().any(|lasting| note.ends_with(lasting))
        })
    }

    /// A promotion's reading can overtake the watcher's, so only the newest counts.
    pub(super) fn handle_reading(
        &mut self,
        mirror: &str,
        view: &Arc<ClusterView>,
        reading: Reading,
    ) {
        match reading {
            _ if self.read.as_ref().is_some_and(|(known, _)| known.asked_at > view.asked_at) => {}
            Ok(acls) => {
                (self.read, self.stored_for, self.read_error) =
                    (Some((Arc::clone(view), acls)), None, None)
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
        let Some((view, source)) =
            sync.read.as_ref().filter(|_| sync.stored_for.as_ref() != Some(&mirrored))
        else {
            return;
        };
        let (held, catalog) = (self.destination.acls(), self.destination.catalog());
        // A mirror that was deleted and made again has forgotten its topics, but their grants remain.
        let granted = held
            .claims()
            .iter()
            .filter(|claim| claim.mirror.as_ref() == Some(mirror) && is_topic_grant(&claim.acl));
        let granted =
            granted.map(|claim| &claim.acl.name).filter(|topic| catalog.topic(topic).is_some());
        let topics = self.state.topics_of(mirror).map(|(topic, _)| topic).chain(granted);
        let mut failed_over: Vec<_> =
            topics.filter(|topic| mirrored.binary_search(topic).is_err()).cloned().collect();
        failed_over.sort();
        let known: Vec<_> =
            mirrored.iter().filter(|topic| view.topics.contains_key(&***topic)).cloned().collect();
        let include = watched.source.config.acl_include.as_ref();
        let scope = Scope { mirror, mirrored: &known, failed_over: &failed_over, include };
        let changes = source.as_ref().map(|source| plan(&scope, source, &held));
        let stored = self.destination.change_acls(changes.unwrap_or_default()).await;
        sync.store_error = stored.err().map(|error| error.to_string());
        if sync.store_error.is_none() {
            (sync.as_of, sync.stored_for) = (Some(view.asked_at), Some(mirrored));
        }
    }
}
