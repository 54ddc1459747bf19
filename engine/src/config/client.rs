//! How a client secures its connections: `security.protocol`, `ssl.*` and `sasl.*`.

use std::path::{Path, PathBuf};

use super::properties::Reader;
use super::{ConfigError, LoginMechanism, Properties};
use crate::security::{Entries, Reference, TlsSettings};

/// A SASL mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Password(LoginMechanism),
    OAuthBearer,
    Gssapi,
}

impl Mechanism {
    pub fn name(self) -> &'static str {
        match self {
            Self::Password(mechanism) => mechanism.name(),
            Self::OAuthBearer => "OAUTHBEARER",
            Self::Gssapi => "GSSAPI",
        }
    }
}

/// The `sasl.*` keys that have an effect.
pub mod sasl_keys {
    pub const JAAS: &str = "sasl.jaas.config";
    pub const KERBEROS_SERVICE: &str = "sasl.kerberos.service.name";
    pub const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";
    pub const CLIENT_ID: &str = "sasl.oauthbearer.client.credentials.client.id";
    pub const CLIENT_SECRET: &str = "sasl.oauthbearer.client.credentials.client.secret";
    pub const SCOPE: &str = "sasl.oauthbearer.scope";
    pub const URL_ENCODE: &str = "sasl.oauthbearer.header.urlencode";
    pub(super) const ALL: [&str; 7] =
        [JAAS, KERBEROS_SERVICE, TOKEN_URL, CLIENT_ID, CLIENT_SECRET, SCOPE, URL_ENCODE];
}

/// The settings as they were written. Files and references are read when a connection needs them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClientSecurity {
    pub(crate) tls: Option<TlsSettings>,
    pub(crate) sasl: Option<(Mechanism, Entries)>,
}

impl ClientSecurity {
    /// Takes the keys about security out of a Java client's settings.
    pub fn new(properties: &Properties) -> Result<Self, ConfigError> {
        Self::read(&mut Reader::new(properties))
    }

    pub(super) fn read(read: &mut Reader) -> Result<Self, ConfigError> {
        let protocols = [
            ("PLAINTEXT", (false, false)),
            ("SSL", (true, false)),
            ("SASL_PLAINTEXT", (false, true)),
            ("SASL_SSL", (true, true)),
        ];
        let (has_tls, has_sasl) = read.choice("security.protocol", &protocols)?.unwrap_or_default();
        let mechanisms = LoginMechanism::ALL.map(Mechanism::Password).into_iter();
        let mechanisms = mechanisms.chain([Mechanism::OAuthBearer, Mechanism::Gssapi]);
        let choices: Vec<_> = mechanisms.map(|known| (known.name(), known)).collect();
        let mechanism = read.choice("sasl.mechanism", &choices);
        let tls = TlsSettings::new(|key| read.raw(key));
        let entries = Entries::new(&sasl_keys::ALL, |key| read.raw(key));
        let sasl =
            if has_sasl { Some((mechanism?.unwrap_or(Mechanism::Gssapi), entries)) } else { None };
        Ok(Self { tls: has_tls.then_some(tls), sasl })
    }
}

/// The file that a token URL names, if it names one.
pub fn token_file(url: &str) -> Option<PathBuf> {
    let path = url.strip_prefix("file:")?;
    let path = percent_encoding::percent_decode_str(path.strip_prefix("//").unwrap_or(path));
    Some(path.decode_utf8_lossy().as_ref().into())
}

/// Refuses settings from the network that would have the node read a secret outside `allowed`,
/// since their sender also chooses the server that gets it. It waits for the disk.
pub fn admit(properties: &Properties, allowed: Option<&Path>) -> Result<(), String> {
    let allowed = allowed.and_then(|directory| directory.canonicalize().ok());
    let is_allowed = |path: &Path| {
        let found = path.canonicalize().ok().zip(allowed.as_ref());
        found.is_some_and(|(path, allowed)| path.starts_with(allowed))
    };
    for key in TlsSettings::KEYS.into_iter().chain(sasl_keys::ALL) {
        let value = properties.get(key).unwrap_or_default();
        let references: Vec<_> = Reference::all(value).map(|(_, reference)| reference).collect();
        let is_file =
            key == sasl_keys::TOKEN_URL && !value.is_empty() && !value.starts_with("http");
        let admitted = if is_file {
            references.is_empty() && token_file(value).is_some_and(|path| is_allowed(&path))
        } else {
            references
                .iter()
                .all(|found| matches!(found, Reference::File(path, _) if is_allowed(path)))
        };
        if !admitted {
            return Err(format!(
                "{key}: settings that arrive over the network may refer only to files that exist \
                 under the node's mirror.secrets.dir; put the secret there, or give its value"
            ));
        }
    }
    Ok(())
}
