//! Secrets, key stores, TLS settings and SCRAM: what clients and listeners share. No sockets.

pub mod certificate;
mod inputs;
pub(crate) mod jaas;
mod jks;
mod pem;
pub mod principal;
pub mod scram;
mod secret;
mod store;
mod tls;
mod vault;
mod verifier;

pub use inputs::{Entries, Inputs, Reference, Reloading};
pub use secret::{Secret, is_secret};
pub use tls::{ClientAuth, TlsSettings, crypto_provider};
pub use vault::Vault;

/// Why a key's value cannot be used. It never quotes a secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{key}: {problem}")]
pub struct SettingError {
    /// The key.
    pub key: &'static str,
    /// What is wrong, and what would be right.
    pub problem: String,
}

impl SettingError {
    /// An error about `key`.
    pub fn new(key: &'static str, problem: impl ToString) -> Self {
        Self { key, problem: problem.to_string() }
    }
}

#[cfg(any(test, feature = "internals"))]
pub(crate) mod fuzz;
#[cfg(test)]
mod tests;
