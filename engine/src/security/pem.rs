//! PEM, as Kafka takes it: in a `.properties` file a whole block is on one line.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockModeDecrypt, KeyIvInit};
use pkcs8::der::Decode;
use pkcs8::{EncryptedPrivateKeyInfoRef, ObjectIdentifier};
use pkcs12::kdf::{Pkcs12KeyType, derive_key_utf8};
use pkcs12::pbe_params::{EncryptedPrivateKeyInfo, Pkcs12PbeParams};
use regex::Regex;
use rustls::pki_types::PrivateKeyDer;

use super::Secret;
use super::store::{Contents, Purpose, WRONG_KEY_PASSWORD};

/// What `openssl pkcs8 -v1 PBE-SHA1-3DES` makes. Many JDKs read no newer scheme, so it is common.
const SHA1_3DES: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.12.1.3");
const ITERATIONS_MAX: i32 = 10_000_000;

static BLOCK: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END ").expect("it is a valid pattern")
});

pub(super) fn read(text: &str, purpose: Purpose) -> Result<Contents, String> {
    let mut contents = Contents::default();
    for (_, [label, body]) in BLOCK.captures_iter(text).map(|block| block.extract()) {
        let decode = || {
            let digits: String = body.split_whitespace().collect();
            BASE64_STANDARD.decode(digits).map_err(|_| format!("its {label} is not valid Base64"))
        };
        match purpose {
            _ if label == "CERTIFICATE" => contents.certificates.push(decode()?.into()),
            Purpose::Identity(password) if label.ends_with("PRIVATE KEY") => {
                if body.contains("Proc-Type:") {
                    return Err("its key is encrypted in OpenSSL's old format; convert it with `openssl pkcs8 -topk8`".into());
                }
                let key = match label {
                    "ENCRYPTED PRIVATE KEY" => decrypt(&decode()?, password)?,
                    _ => decode()?,
                };
                contents.key.get_or_insert(PrivateKeyDer::try_from(key)?);
            }
            _ => {}
        }
    }
    Ok(contents)
}

fn decrypt(der: &[u8], password: Option<&Secret>) -> Result<Vec<u8>, String> {
    let password = password.ok_or("its key is encrypted; set ssl.key.password")?.expose();
    let key = match EncryptedPrivateKeyInfo::from_der(der) {
        Ok(info) if info.encryption_algorithm.oid == SHA1_3DES => decrypt_3des(&info, password),
        _ => EncryptedPrivateKeyInfoRef::from_der(der)
            .map_err(|_| "its key is encrypted with an unknown scheme; convert it with `openssl pkcs8 -topk8 -v2 aes256`")?
            .decrypt(password)
            .ok()
            .map(|document| document.as_bytes().to_vec()),
    };
    key.ok_or_else(|| WRONG_KEY_PASSWORD.into())
}

fn decrypt_3des(info: &EncryptedPrivateKeyInfo, password: &str) -> Option<Vec<u8>> {
    let terms: Pkcs12PbeParams = info.encryption_algorithm.parameters.as_ref()?.decode_as().ok()?;
    let rounds = Some(terms.iterations).filter(|rounds| (1..=ITERATIONS_MAX).contains(rounds))?;
    let derive = |kind, len| {
        derive_key_utf8::<sha1::Sha1>(password, terms.salt.as_bytes(), kind, rounds, len).ok()
    };
    let (key, iv) = (derive(Pkcs12KeyType::EncryptionKey, 24)?, derive(Pkcs12KeyType::Iv, 8)?);
    let cipher = cbc::Decryptor::<des::TdesEde3>::new_from_slices(&key, &iv).ok()?;
    cipher.decrypt_padded_vec::<Pkcs7>(info.encrypted_data.as_bytes()).ok()
}
