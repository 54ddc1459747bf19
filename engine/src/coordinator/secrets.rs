//! Keeps mirrors' secrets out of the state, and checks the settings that arrive over the network.

use super::Coordinator;
use crate::client::Credentials;
use crate::config::{self, MirrorConfig, Properties};
use crate::destination::Destination;
use crate::log::LogError;
use crate::protocol::admin::Refusal;
use crate::security::Vault;
use crate::state::Change;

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
        let (sent, allowed) = (sent.clone(), self.config.secrets_directory.clone());
        self.pool.run(move || config::admit(&sent, allowed.as_deref())).await.map_err(Refusal)?;
        let config = MirrorConfig::new(result).map_err(|error| Refusal(error.to_string()))?;
        let loaded = self.credentials(&config).validate().await;
        loaded.map_err(|error| Refusal(format!("on the node, {error}")))
    }

    /// Moves the secrets of `properties` to the vault.
    pub(super) async fn seal(&self, properties: &mut Properties) -> Result<(), LogError> {
        let (vault, open) = (self.vault(), properties.clone());
        let sealed = self.pool.run(move || vault.seal(&open)).await;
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
                Change::Mirror(_, record) => record.as_mut().map(|record| &mut record.config),
                Change::Seed(seed) => seed.as_mut().map(|seed| &mut seed.config),
                _ => continue,
            };
            any = true;
            if let Some(settings) = settings {
                self.seal(settings).await?;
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
