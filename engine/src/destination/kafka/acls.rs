//! The cluster's ACLs. Kafka does not know who wants one, so that is kept in `__mirror_state`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest};

use super::Joined;
use super::brokers::{check, group};
use super::store::{Claimants, Key, Tables};
use crate::acl::{Acl, Acls, Claim, Permission};
use crate::destination::NO_AUTHORIZER;
use crate::protocol::string;

/// The claimant of the ACLs that deny writes. No mirror can have this name.
const FENCE_CLAIMANT: &str = "(fence)";
const ACLS_PER_REQUEST: usize = 1000;

/// It fails a producer more kindly than the size limit, which can send Java's into a loop.
pub(super) fn write_denial(topic: &str) -> Claim {
    Claim { acl: Acl::write_denial(topic), mirror: Some(FENCE_CLAIMANT.into()) }
}

impl Tables {
    pub(super) fn is_claimed(&self, claim: &Claim) -> bool {
        let claimants = self.acls.get(&claim.acl).zip(claim.mirror.as_ref());
        claimants.is_some_and(|(claimants, mirror)| claimants.mirrors.contains(mirror))
    }
}

impl Joined {
    /// The claims on the ACLs that exist. One that somebody has deleted is so made again.
    pub(super) fn claims(&self) -> Acls {
        let (image, tables) = (self.image(), self.store.tables.borrow());
        let claims = image.acls.values().flat_map(|acl| {
            let mirrors = tables.acls.get(acl).into_iter().flat_map(|claimants| &claimants.mirrors);
            mirrors.map(|mirror| Claim { acl: acl.clone(), mirror: Some(Arc::clone(mirror)) })
        });
        Acls::new(claims.collect())
    }

    /// A claim is stored before its ACL is created, and dropped after that is deleted.
    pub(super) async fn change_claims(&self, changes: Vec<(Claim, bool)>) -> Result<(), String> {
        if changes.is_empty() {
            return Ok(());
        } else if !self.has_authorizer.load(Ordering::Relaxed) {
            return Err(NO_AUTHORIZER.into());
        }
        let image = self.image();
        let existing: BTreeSet<_> = image.acls.values().collect();
        let mut after = BTreeMap::<&Acl, Claimants>::new();
        for (Claim { acl, mirror }, holds) in &changes {
            let known = || self.store.tables.borrow().acls.get(acl).cloned().unwrap_or_default();
            let claimants = after.entry(acl).or_insert_with(known);
            claimants.created |= !existing.contains(acl);
            claimants.mirrors.retain(|known| Some(known) != mirror.as_ref());
            claimants.mirrors.extend(mirror.clone().filter(|_| *holds));
        }
        let parts = group(
            after
                .into_iter()
                .map(|entry| ((entry.0.permission, entry.1.mirrors.is_empty()), entry)),
        );
        let chunks = |permission, is_unwanted| {
            parts
                .get(&(permission, is_unwanted))
                .into_iter()
                .flat_map(|part| part.chunks(ACLS_PER_REQUEST))
        };
        // Whatever fails, no more is allowed than either side allows.
        let revoked = async {
            for acls in chunks(Permission::Allow, true) {
                self.give_up(acls).await?;
            }
            Ok::<_, String>(())
        };
        let revoked = revoked.await;
        for acls in chunks(Permission::Deny, false).chain(chunks(Permission::Allow, false)) {
            let entries = acls
                .iter()
                .map(|&(acl, ref claimants)| Key::Acl(acl.clone()).with(Some(claimants)));
            self.write(|_| Ok(entries.clone().collect())).await?;
            self.create_acls(
                acls.iter().map(|&(acl, _)| acl).filter(|acl| !existing.contains(acl)),
            )
            .await?;
        }
        revoked?;
        for acls in chunks(Permission::Deny, true) {
            self.give_up(acls).await?;
        }
        Ok(())
    }

    async fn give_up(&self, acls: &[(&Acl, Claimants)]) -> Result<(), String> {
        self.delete_acls(
            acls.iter().filter(|(_, claimants)| claimants.created).map(|&(acl, _)| acl),
        )
        .await?;
        self.write(|_| {
            Ok(acls.iter().map(|&(acl, _)| Key::Acl(acl.clone()).with(None::<&()>)).collect())
        })
        .await
    }

    async fn create_acls(&self, acls: impl Iterator<Item = &Acl>) -> Result<(), String> {
        let creations = acls.map(|acl| {
            AclCreation::default()
                .with_resource_type(acl.resource as i8)
                .with_resource_name(string(&acl.name))
                .with_resource_pattern_type(acl.matching as i8)
                .with_principal(string(&acl.principal))
                .with_host(string(&acl.host))
                .with_operation(acl.operation as i8)
                .with_permission_type(acl.permission as i8)
        });
        let response =
            self.control(&CreateAclsRequest::default().with_creations(creations.collect())).await?;
        response
            .results
            .iter()
            .try_for_each(|answer| check(answer.error_code, answer.error_message.as_ref()))
    }

    async fn delete_acls(&self, acls: impl Iterator<Item = &Acl>) -> Result<(), String> {
        let filters = acls.map(|acl| {
            DeleteAclsFilter::default()
                .with_resource_type_filter(acl.resource as i8)
                .with_resource_name_filter(Some(string(&acl.name)))
                .with_pattern_type_filter(acl.matching as i8)
                .with_principal_filter(Some(string(&acl.principal)))
                .with_host_filter(Some(string(&acl.host)))
                .with_operation(acl.operation as i8)
                .with_permission_type(acl.permission as i8)
        });
        let response =
            self.control(&DeleteAclsRequest::default().with_filters(filters.collect())).await?;
        response
            .filter_results
            .iter()
            .try_for_each(|answer| check(answer.error_code, answer.error_message.as_ref()))
    }
}
