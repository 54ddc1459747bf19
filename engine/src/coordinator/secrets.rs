//! Keeps mirrors' secrets out of the state, and checks the settings that arrive over the network.

use super::Coordinator;
use crate::client::Credentials;
use crate::config::{self, MirrorConfig, Properties};
use crate::destination::Destination;
use crate::log::LogError;
use crate::protocol::admin::Refusal;
use crate::security::Vault;
use crate::state::Change;
use crate::state::commands::{DEFAULT_MIRROR, refuse};

impl<D: Destination> Coordinator<D> {
    fn vault(&self) -> Vault {
        Vault::of(&self.config.directory)
    }

    pub(super) fn credentials(&self, config: &MirrorConfig) -> Credentials {
        Credentials::new(&config.security, Some(self.vault().directory().into()), self.pool.clone())
    }

    /// Checks what a caller has `sent`, and that the settings which result from it can be loaded.
    pub(super) async fn admit(
        &self,
        sent: &Properties,
        result: &Properties,
    ) -> Result<(), Refusal> {
        if let Some(key) =
            Vault::secret_in(sent).filter(|_| !self.destination.other_nodes().is_empty())
        {
            refuse!(
                "{key}: a secret stays on the node that gets it, and the cluster has several; make the whole value a \
                 ${{file:PATH:KEY}} that each of them can read"
            );
        }
        let (sent, allowed) = (sent.clone(), self.config.secrets_directory.clone());
        self.pool.run(move || config::admit(&sent, allowed.as_deref())).await.map_err(Refusal)?;
        let config = MirrorConfig::new(result).map_err(|error| Refusal(error.to_string()))?;
        let loaded = self.credentials(&config).validate().await;
        loaded.map_err(|error| Refusal(format!("on the node, {error}")))
    }

    /// Refuses stored settings that would have the node send a secret to somebody who has only written
    /// them to `__mirror_state`.
    pub(super) fn trust(&self, mirror: &str, stored: &Properties) -> Result<(), String> {
        let unbound = || Vault::without_bound(mirror, stored);
        if D::SHARES_STATE {
            config::admit(&unbound(), self.config.secrets_directory.as_deref())
        } else {
            Ok(())
        }
    }

    /// Moves the secrets of `properties` to the vault.
    pub(super) async fn seal(
        &self,
        mirror: &str,
        properties: &mut Properties,
    ) -> Result<(), LogError> {
        let (vault, open, mirror) = (self.vault(), properties.clone(), mirror.to_owned());
        let allowed = self.config.secrets_directory.clone();
        let seal = move || match D::SHARES_STATE {
            true => vault.seal_bound(&mirror, &open, |entry| {
                config::admit(entry, allowed.as_deref()).is_ok()
            }),
            false => vault.seal(&open),
        };
        let sealed = self.pool.run(seal).await;
        *properties = sealed.map_err(|cause| LogError::Io {
            action: "store a secret in",
            path: self.vault().directory().into(),
            cause: cause.into(),
        })?;
        Ok(())
    }

    /// Seals the settings in `changes`, and says whether any are replaced or dropped.
    pub(super) async fn seal_changes(&self, changes: &mut [Change]) -> Result<bool, LogError> {
        let mut any = false;
        for change in changes {
            let settings = match change {
                Change::Mirror(name, record) => {
                    record.as_mut().map(|record| (&**name, &mut record.config))
                }
                Change::Seed(seed) => seed.as_mut().map(|seed| (DEFAULT_MIRROR, &mut seed.config)),
                _ => continue,
            };
            any = true;
            if let Some((mirror, settings)) = settings {
                self.seal(mirror, settings).await?;
            }
        }
        Ok(any)
    }

    /// Deletes the secrets that the state, which must be durable, no longer refers to.
    pub(super) async fn sweep_secrets(&self) {
        let mirrors = self.state.mirrors.values().map(|mirror| mirror.config.clone());
        let kept: Vec<_> =
            mirrors.chain(self.state.seed.iter().map(|seed| seed.config.clone())).collect();
        let vault = self.vault();
        if let Err(error) = self.pool.run(move || vault.sweep(&kept)).await {
            tracing::warn!("cannot delete a secret that is no longer used: {error}");
        }
    }
}
