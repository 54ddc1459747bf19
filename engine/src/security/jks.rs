//! Java's own store format. The `jks` crate cannot open a trust store without its password, as
//! Kafka can, and mishandles passwords beyond ASCII.

use bytes::Buf;
use pkcs8::der::Decode;
use pkcs12::pbe_params::EncryptedPrivateKeyInfo;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use sha1::{Digest, Sha1};

use super::Secret;
use super::store::{Contents, Purpose, WRONG_KEY_PASSWORD, WRONG_PASSWORD};

/// With the version, 2.
pub(super) const MAGIC: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const KEY_ENTRY: u32 = 1;
const DIGEST_LEN: usize = 20;
/// The format mixes these words into the digest of the file.
const DIGEST_WORDS: &[u8] = b"Mighty Aphrodite";

struct Entry<'a> {
    protected_key: Option<&'a [u8]>,
    certificates: Vec<CertificateDer<'static>>,
}

pub(super) fn read(
    bytes: &[u8],
    password: Option<&Secret>,
    purpose: Purpose,
) -> Result<Contents, String> {
    let damaged = "the JKS file is damaged";
    let (body, digest) = bytes.split_last_chunk::<DIGEST_LEN>().ok_or(damaged)?;
    if password.is_some_and(|password| hash(password, &[DIGEST_WORDS, body]) != *digest) {
        return Err(WRONG_PASSWORD.into());
    }
    let mut entries = entries(body).ok_or(damaged)?.into_iter();
    let Purpose::Identity(key_password) = purpose else {
        // Of a key's chain, Java trusts the first certificate.
        let firsts = entries.filter_map(|entry| entry.certificates.into_iter().next());
        return Ok(Contents { key: None, certificates: firsts.collect() });
    };
    let found = entries.find_map(|entry| Some((entry.protected_key?, entry.certificates)));
    let Some((protected, certificates)) = found else { return Ok(Contents::default()) };
    let key = key_password.or(password).and_then(|password| unprotect(protected, password));
    let key = PrivatePkcs8KeyDer::from(key.ok_or(WRONG_KEY_PASSWORD)?);
    Ok(Contents { key: Some(key.into()), certificates })
}

fn entries(body: &[u8]) -> Option<Vec<Entry<'_>>> {
    let rest = &mut body.get(MAGIC.len()..)?;
    let mut entries = Vec::new();
    for _ in 0..rest.try_get_u32().ok()? {
        let has_key = rest.try_get_u32().ok()? == KEY_ENTRY;
        let (_alias, _created) = (field(rest, 2)?, rest.try_get_u64().ok()?);
        let (protected_key, count) =
            if has_key { (Some(field(rest, 4)?), rest.try_get_u32().ok()?) } else { (None, 1) };
        let certificates = (0..count).map(|_| {
            let _kind = field(rest, 2)?;
            Some(field(rest, 4)?.to_vec().into())
        });
        entries.push(Entry { protected_key, certificates: certificates.collect::<Option<_>>()? });
    }
    Some(entries)
}

/// Bytes that follow their length, which takes `width` bytes.
fn field<'a>(rest: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let len = rest.try_get_uint(width).ok()?;
    rest.split_off(..len as usize)
}

/// A key is a salt, then the key XOR a chain of hashes that starts at the salt, then a check.
fn unprotect(protected: &[u8], password: &Secret) -> Option<Vec<u8>> {
    let info = EncryptedPrivateKeyInfo::from_der(protected).ok()?;
    let (salt, rest) = info.encrypted_data.as_bytes().split_first_chunk::<DIGEST_LEN>()?;
    let (encrypted, check) = rest.split_last_chunk::<DIGEST_LEN>()?;
    let pads = std::iter::successors(Some(*salt), |last| Some(hash(password, &[last]))).skip(1);
    let key: Vec<u8> = encrypted.iter().zip(pads.flatten()).map(|(byte, pad)| byte ^ pad).collect();
    (hash(password, &[&key]) == *check).then_some(key)
}

fn hash(password: &Secret, parts: &[&[u8]]) -> [u8; DIGEST_LEN] {
    let mut hasher = Sha1::new();
    password.expose().encode_utf16().for_each(|unit| hasher.update(unit.to_be_bytes()));
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize().into()
}
