//! Key stores and trust stores. The format is told from the contents, since Java opens JKS and
//! PKCS#12 under either name and so real files often state the wrong one.

use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};

use super::{Secret, jks, pem};

/// The tag of a DER sequence, which a PKCS#12 file is.
const SEQUENCE: u8 = 0x30;

pub(super) const WRONG_PASSWORD: &str =
    "the store's password is wrong or missing, or it is damaged";
pub(super) const WRONG_KEY_PASSWORD: &str = "the key cannot be decrypted; check ssl.key.password";

/// What a store is opened for.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    Trust,
    /// With the password of the key.
    Identity(Option<&'a Secret>),
}

/// For trust, every certificate. For an identity, the first key and its chain.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) key: Option<PrivateKeyDer<'static>>,
    pub(super) certificates: Vec<CertificateDer<'static>>,
}

pub(super) fn open(
    bytes: &[u8],
    password: Option<&Secret>,
    purpose: Purpose,
) -> Result<Contents, String> {
    match std::str::from_utf8(bytes) {
        Ok(text) if text.contains("-----BEGIN ") => pem::read(text, purpose),
        _ if bytes.starts_with(&jks::MAGIC) => jks::read(bytes, password, purpose),
        _ if bytes.starts_with(&[SEQUENCE]) => read_pkcs12(bytes, password, purpose),
        _ => Err("it is not in the PEM, PKCS#12 or JKS format".into()),
    }
}

fn read_pkcs12(
    bytes: &[u8],
    password: Option<&Secret>,
    purpose: Purpose,
) -> Result<Contents, String> {
    // OpenSSL does not mark certificates as trusted, and only the raw policy keeps those.
    let policy = match purpose {
        Purpose::Trust => Pkcs12ImportPolicy::Raw,
        Purpose::Identity(_) => Pkcs12ImportPolicy::Strict,
    };
    let store = KeyStore::from_pkcs12(bytes, password.map_or("", Secret::expose), policy);
    let store = store.map_err(|error| match error {
        p12_keystore::error::Error::MacError(_) => WRONG_PASSWORD.into(),
        other => format!("it cannot be read as PKCS#12 ({other})"),
    })?;
    let der = |certificate: &p12_keystore::Certificate| certificate.as_der().to_vec().into();
    Ok(match (purpose, store.private_key_chain()) {
        (Purpose::Identity(_), Some((_, chain))) => Contents {
            key: Some(PrivatePkcs8KeyDer::from(chain.key().as_der().to_vec()).into()),
            certificates: chain.certs().iter().map(der).collect(),
        },
        _ => {
            let certificates = store.entries().filter_map(|(_, entry)| match entry {
                KeyStoreEntry::Certificate(certificate) => Some(der(certificate)),
                _ => None,
            });
            Contents { key: None, certificates: certificates.collect() }
        }
    })
}
