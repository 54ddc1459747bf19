//! Kafka's `ssl.*` keys, and the rustls configurations that they describe.

use std::path::Path;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion};

use super::store::{self, Contents, Purpose};
use super::verifier::AnyName;
use super::{Entries, Inputs, SettingError, certificate};

const KEYSTORE: &str = "ssl.keystore.location";
const KEYSTORE_PASSWORD: &str = "ssl.keystore.password";
const KEY: &str = "ssl.keystore.key";
const KEY_PASSWORD: &str = "ssl.key.password";
const CHAIN: &str = "ssl.keystore.certificate.chain";
const TRUSTSTORE: &str = "ssl.truststore.location";
const TRUSTSTORE_PASSWORD: &str = "ssl.truststore.password";
const TRUSTED: &str = "ssl.truststore.certificates";
const IDENTIFICATION: &str = "ssl.endpoint.identification.algorithm";
const PROTOCOLS: &str = "ssl.enabled.protocols";
const SUITES: &str = "ssl.cipher.suites";

/// The cryptography behind every TLS connection.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far quicker to build")]
pub fn crypto_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Whether a listener asks clients for a certificate: `ssl.client.auth`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAuth {
    /// It does not ask.
    None,
    /// It asks, and checks one that is shown.
    Requested,
    /// It lets nobody in without one.
    Required,
}

/// The `ssl.*` entries of a client or a listener. Any value may hold references.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsSettings(Entries);

impl TlsSettings {
    /// The key whose empty value turns off the check of host names.
    pub const IDENTIFICATION: &str = IDENTIFICATION;
    /// The keys that have an effect. The types of the stores have none: contents decide.
    pub const KEYS: [&str; 11] = [
        KEYSTORE,
        KEYSTORE_PASSWORD,
        KEY,
        KEY_PASSWORD,
        CHAIN,
        TRUSTSTORE,
        TRUSTSTORE_PASSWORD,
        TRUSTED,
        IDENTIFICATION,
        PROTOCOLS,
        SUITES,
    ];

    /// Asks `value` for each of [`TlsSettings::KEYS`]. It reads no file.
    pub fn new<'a>(value: impl FnMut(&'static str) -> Option<&'a str>) -> Self {
        Self(Entries::new(&Self::KEYS, value))
    }

    /// The configuration of a client. Without a trust store, it trusts what the system does.
    pub fn client(&self, inputs: &mut Inputs) -> Result<ClientConfig, SettingError> {
        let provider = self.provider(inputs)?;
        let roots = roots(self.trusted(inputs)?)?;
        let full = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
        let full = full.build().map_err(|error| SettingError::new(TRUSTSTORE, error))?;
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&self.versions(inputs)?)
            .map_err(|error| SettingError::new(SUITES, error))?;
        // Only a value that is there and empty turns the check off, as in Java.
        let builder = if self.0.is_blank(IDENTIFICATION) {
            let algorithms = provider.signature_verification_algorithms;
            let verifier = Arc::new(AnyName { full, roots, algorithms });
            builder.dangerous().with_custom_certificate_verifier(verifier)
        } else {
            builder.with_webpki_verifier(full)
        };
        Ok(match self.identity(inputs, &provider)? {
            Some(identity) => builder.with_client_cert_resolver(identity),
            None => builder.with_no_client_auth(),
        })
    }

    /// The configuration of a listener.
    pub fn server(
        &self,
        inputs: &mut Inputs,
        client_auth: ClientAuth,
    ) -> Result<ServerConfig, SettingError> {
        let provider = self.provider(inputs)?;
        let identity = self.identity(inputs, &provider)?;
        let identity =
            identity.ok_or_else(|| SettingError::new(KEYSTORE, "a TLS listener needs it"))?;
        let verifier = if client_auth == ClientAuth::None {
            WebPkiClientVerifier::no_client_auth()
        } else {
            // With the system's roots, anyone who owns a domain could get in.
            let missing = || SettingError::new(TRUSTSTORE, "ssl.client.auth needs it");
            let roots = roots(self.trust_store(inputs)?.ok_or_else(missing)?)?;
            let mut builder = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
            if client_auth == ClientAuth::Requested {
                builder = builder.allow_unauthenticated();
            }
            builder.build().map_err(|error| SettingError::new(TRUSTSTORE, error))?
        };
        Ok(ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&self.versions(inputs)?)
            .map_err(|error| SettingError::new(SUITES, error))?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(identity))
    }

    /// The certificates that a client trusts: those of the trust store, or else the system's.
    pub fn trusted(
        &self,
        inputs: &mut Inputs,
    ) -> Result<Vec<CertificateDer<'static>>, SettingError> {
        let system = || rustls_native_certs::load_native_certs().certs;
        Ok(self.trust_store(inputs)?.unwrap_or_else(system))
    }

    /// Those of `all` that the list under `key` has the `name` of. Without a list, all.
    fn narrow<T>(
        &self,
        inputs: &mut Inputs,
        key: &'static str,
        mut all: Vec<T>,
        name: impl Fn(&T) -> String,
    ) -> Result<Vec<T>, SettingError> {
        let Some(list) = self.0.get(inputs, key)? else { return Ok(all) };
        let names: Vec<_> = all.iter().map(&name).collect();
        all.retain(|item| list.expose().split(',').any(|listed| listed.trim() == name(item)));
        if all.is_empty() {
            return Err(SettingError::new(key, format!("list one of {}", names.join(", "))));
        }
        Ok(all)
    }

    fn versions(
        &self,
        inputs: &mut Inputs,
    ) -> Result<Vec<&'static SupportedProtocolVersion>, SettingError> {
        let name =
            |known: &&SupportedProtocolVersion| format!("{:?}", known.version).replace('_', ".");
        self.narrow(inputs, PROTOCOLS, vec![&TLS13, &TLS12], name)
    }

    fn provider(&self, inputs: &mut Inputs) -> Result<Arc<CryptoProvider>, SettingError> {
        let mut provider = crypto_provider();
        provider.cipher_suites = self.narrow(inputs, SUITES, provider.cipher_suites, |suite| {
            format!("{:?}", suite.suite()).replace("TLS13_", "TLS_")
        })?;
        Ok(Arc::new(provider))
    }

    /// Opens the PEM text under the `inline` keys, or else the file under `location`.
    fn open(
        &self,
        inputs: &mut Inputs,
        inline: &[&'static str],
        [location, password]: [&'static str; 2],
        purpose: Purpose,
    ) -> Result<Option<(&'static str, Contents)>, SettingError> {
        let mut text = String::new();
        for key in inline {
            text += self.0.get(inputs, key)?.unwrap_or_default().expose();
        }
        let (key, bytes) = match self.0.get(inputs, location)? {
            None if text.is_empty() => return Ok(None),
            None => (inline[0], text.into_bytes()),
            Some(path) if text.is_empty() => {
                (location, inputs.read(location, Path::new(path.expose()))?)
            }
            Some(_) => {
                return Err(SettingError::new(
                    location,
                    format!("set it or {}, not both", inline[0]),
                ));
            }
        };
        let contents = store::open(&bytes, self.0.get(inputs, password)?.as_ref(), purpose);
        Ok(Some((key, contents.map_err(|problem| SettingError::new(key, problem))?)))
    }

    fn trust_store(
        &self,
        inputs: &mut Inputs,
    ) -> Result<Option<Vec<CertificateDer<'static>>>, SettingError> {
        let opened =
            self.open(inputs, &[TRUSTED], [TRUSTSTORE, TRUSTSTORE_PASSWORD], Purpose::Trust)?;
        Ok(opened.map(|(_, contents)| contents.certificates))
    }

    fn key_store(
        &self,
        inputs: &mut Inputs,
    ) -> Result<Option<(&'static str, Contents)>, SettingError> {
        let password = self.0.get(inputs, KEY_PASSWORD)?;
        let purpose = Purpose::Identity(password.as_ref());
        self.open(inputs, &[KEY, CHAIN], [KEYSTORE, KEYSTORE_PASSWORD], purpose)
    }

    /// When the first certificate of the key store's chain expires, if there is a key store.
    pub fn expiry(&self, inputs: &mut Inputs) -> Result<Option<i64>, SettingError> {
        let chain = self.key_store(inputs)?.into_iter().flat_map(|(_, it)| it.certificates);
        Ok(chain.filter_map(|der| certificate::expiry(&der)).min())
    }

    fn identity(
        &self,
        inputs: &mut Inputs,
        provider: &CryptoProvider,
    ) -> Result<Option<Arc<SingleCertAndKey>>, SettingError> {
        let Some((key, contents)) = self.key_store(inputs)? else { return Ok(None) };
        let private =
            contents.key.ok_or_else(|| SettingError::new(key, "it holds no private key"))?;
        let identity = CertifiedKey::from_der(contents.certificates, private, provider);
        let identity = identity.map_err(|error| SettingError::new(key, match error {
            rustls::Error::NoCertificatesPresented => "the key has no certificate with it".into(),
            rustls::Error::InconsistentKeys(_) => "the first certificate is not that of the key".into(),
            other => format!("{other}; use an RSA key of 2048 bits or more, or a P-256, P-384 or Ed25519 key, with an X.509 version 3 certificate"),
        }))?;
        Ok(Some(Arc::new(identity.into())))
    }
}

fn roots(certificates: Vec<CertificateDer>) -> Result<Arc<RootCertStore>, SettingError> {
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates) {
        (0, _) => Err(SettingError::new(
            TRUSTSTORE,
            "no CA is trusted; give a store with a CA's certificate",
        )),
        _ => Ok(Arc::new(roots)),
    }
}
