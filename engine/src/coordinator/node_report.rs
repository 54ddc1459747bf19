//! What a node says about itself: its disk, certificates, users and traffic.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use kmirror_io::disk;

use super::{Coordinator, Shared};
use crate::acl::{Acls, Permission};
use crate::config::NodeConfig;
use crate::destination::Destination;
use crate::protocol::admin::{Certificate, Disk, NodeReport};
use crate::security::{ClientAuth, Inputs, Reloading, SettingError, TlsSettings, Vault};
use crate::server::Users;

/// When the certificates of key stores expire. Opening a store can take a while, so that is done again
/// only when its files have changed.
#[derive(Clone, Default)]
pub(super) struct Expiries(Vec<(TlsSettings, Arc<Reloading<Option<i64>>>)>);

impl Expiries {
    /// It waits for the disk.
    fn of(&mut self, settings: &TlsSettings, vault: &Path) -> Result<Option<i64>, SettingError> {
        if let Some((_, known)) = self.0.iter().find(|(known, _)| known == settings) {
            return Ok(*known.refresh());
        }
        let (inputs, own) = (Inputs::new(Some(vault.into())), settings.clone());
        let first = Reloading::new(inputs, move |inputs| own.expiry(inputs))?;
        let expiry = *first.current();
        self.0.push((settings.clone(), first.into()));
        Ok(expiry)
    }
}

/// The coordinator is free while the disk is read.
pub(super) async fn report<D: Destination>(shared: &Shared<D>) -> NodeReport {
    let mut coordinator = shared.lock().await;
    let (mut report, stores) = (coordinator.known_report(), coordinator.key_stores());
    coordinator.expiries.0.retain(|(known, _)| stores.iter().any(|(_, used)| used == known));
    let (config, acls) = (coordinator.config.clone(), coordinator.destination.acls());
    let mut expiries = coordinator.expiries.clone();
    let read = coordinator.pool.run(move || {
        match disk::usage(&config.directory) {
            Ok(it) => report.disk = Some(Disk { free_bytes: it.free, total_bytes: it.total }),
            Err(error) => report.errors.push(format!("cannot measure the disk: {error}")),
        }
        let vault = Vault::of(&config.directory);
        for (owner, settings) in stores {
            match expiries.of(&settings, vault.directory()) {
                Ok(None) => {}
                Ok(Some(expires_at)) => report.certificates.push(Certificate { owner, expires_at }),
                Err(error) => report.errors.push(format!("the key store of {owner}: {error}")),
            }
        }
        match (!report.joined).then(|| Users::of(&config).list()).transpose() {
            Ok(users) => {
                report.users_without_credentials = users.map(|it| locked_out(&config, &acls, &it))
            }
            Err(error) => report.errors.push(format!("cannot list the users: {error}")),
        }
        (report, expiries)
    });
    drop(coordinator);
    let (report, expiries) = read.await;
    shared.lock().await.expiries = expiries;
    report
}

/// The users whom `acls` allow something, and who have no way to log in. `stored` is sorted.
fn locked_out(config: &NodeConfig, acls: &Acls, stored: &[String]) -> Vec<String> {
    let listeners = || config.listeners.iter();
    let takes_passwords = listeners().any(|listener| !listener.mechanisms.is_empty());
    let takes_certificates = listeners().any(|listener| listener.client_auth != ClientAuth::None);
    // Nobody can tell which certificates exist. Beside passwords, only a subject is taken for one's.
    let may_log_in = |name: &str| {
        ["*", "ANONYMOUS"].contains(&name)
            || (takes_passwords && stored.binary_search_by(|user| (**user).cmp(name)).is_ok())
            || (takes_certificates && (!takes_passwords || name.contains('=')))
    };
    let grants = acls.iter().filter(|acl| acl.permission == Permission::Allow);
    let names: BTreeSet<_> = grants.filter_map(|acl| acl.principal.strip_prefix("User:")).collect();
    names.into_iter().filter(|name| !may_log_in(name)).map(String::from).collect()
}

impl<D: Destination> Coordinator<D> {
    /// The part of the report that needs no disk.
    fn known_report(&mut self) -> NodeReport {
        let now = Instant::now();
        let traffic = self.meters.iter().map(|(mirror, meter)| meter.read(mirror, now));
        let sources = self.sources.iter_mut().filter_map(|(mirror, watched)| {
            let (address, expires_at) = watched.first_expiry(now)?;
            let owner = format!("the source of the mirror {mirror} at {address}");
            Some(Certificate { owner, expires_at })
        });
        NodeReport {
            node_id: self.config.node_id,
            joined: self.config.join.is_some(),
            metadata_refresh_ms: self.config.metadata_refresh.as_millis() as u64,
            certificates: sources.collect(),
            traffic: traffic.collect(),
            ..NodeReport::default()
        }
    }

    /// The TLS settings with which the node may show a certificate, each with whose that is.
    fn key_stores(&self) -> Vec<(String, TlsSettings)> {
        let listeners = (self.config.listeners.iter())
            .map(|listener| (format!("the listener {}", listener.name), &listener.tls));
        let joined = self.config.join.iter().flat_map(|join| {
            [("controllers", &join.controller_security), ("brokers", &join.broker_security)]
                .map(|(peers, security)| (format!("the client of the {peers}"), &security.tls))
        });
        let mirrors = self.sources.iter().map(|(mirror, watched)| {
            (format!("the client of the mirror {mirror}"), &watched.source.config.security.tls)
        });
        let all = listeners.chain(joined).chain(mirrors);
        all.filter_map(|(owner, tls)| Some((owner, tls.clone()?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_needs_a_listener_and_a_password_or_a_name_that_a_certificate_could_have() {
        let users = ["ann", "bob", "CN=cy", "*", "ANONYMOUS"];
        let grants = users.map(|user| format!("ALLOW {user} READ TOPIC orders"));
        let mut lines: Vec<_> = grants.iter().map(String::as_str).collect();
        lines.push("DENY dee READ TOPIC orders");
        let cases: [(_, &[&str]); 4] = [
            ("PLAINTEXT://:1", &["CN=cy", "ann", "bob"]),
            ("SASL_PLAINTEXT://:1", &["CN=cy", "bob"]),
            ("SASL_PLAINTEXT://:1,SSL://:2", &["bob"]),
            ("SSL://:2", &[]),
        ];
        for (listeners, expected) in cases {
            let settings = [("listeners", listeners), ("ssl.client.auth", "required")];
            let config = NodeConfig::new(&settings.into_iter().collect()).unwrap();
            assert_eq!(locked_out(&config, &Acls::of(&lines), &["ann".into()]), expected);
        }
    }
}
