//! SCRAM (RFC 5802) for both roles, as Kafka has it: no SASLprep and no channel binding.
//!
//! Bytes go in and bytes come out. [`Credential::derive`] and [`Client::prove`] run PBKDF2, so keep
//! them off the shards.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

use super::Secret;

/// Kafka's own limits. Fewer would make a proof easy to crack, and more would let a peer burn CPU.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;

/// Why an exchange has failed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScramError {
    /// A message does not follow the RFC.
    #[error("the SCRAM message is malformed")]
    Malformed,
    /// The count is outside [`ITERATIONS`].
    #[error("SCRAM takes from 4096 to 16384 iterations, not {0}")]
    Iterations(u32),
    /// The peer does not know the password.
    #[error("the peer has not proved that it knows the password")]
    Unproven,
}

/// Which SCRAM mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Hash {
    /// SCRAM-SHA-256.
    Sha256,
    /// SCRAM-SHA-512.
    Sha512,
}

impl Hash {
    /// The name of the mechanism.
    pub fn mechanism(self) -> &'static str {
        match self {
            Self::Sha256 => "SCRAM-SHA-256",
            Self::Sha512 => "SCRAM-SHA-512",
        }
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    fn sign(self, key: &[u8], text: &str) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), text.as_bytes()).as_ref().to_vec()
    }

    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes).as_ref().to_vec()
    }

    fn salt(self, password: &Secret, salt: &[u8], iterations: u32) -> Result<Vec<u8>, ScramError> {
        let rounds = NonZeroU32::new(iterations).filter(|_| ITERATIONS.contains(&iterations));
        let rounds = rounds.ok_or(ScramError::Iterations(iterations))?;
        let (mac, algorithm) = self.algorithms();
        let mut salted = vec![0; mac.digest_algorithm().output_len()];
        pbkdf2::derive(algorithm, rounds, salt, password.expose().as_bytes(), &mut salted);
        Ok(salted)
    }
}

/// What a server keeps in place of a password. It has no `Debug`, since it helps to guess one.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    /// The salt.
    pub salt: Vec<u8>,
    /// How often PBKDF2 went round.
    pub iterations: u32,
    /// It checks a client's proof.
    pub stored_key: Vec<u8>,
    /// It makes the server's proof.
    pub server_key: Vec<u8>,
}

impl Credential {
    /// The credential for `password`.
    pub fn derive(
        hash: Hash,
        password: &Secret,
        salt: Vec<u8>,
        iterations: u32,
    ) -> Result<Self, ScramError> {
        Ok(Self::from_salted(hash, &hash.salt(password, &salt, iterations)?, salt, iterations))
    }

    /// The credential for a password that has been through PBKDF2, as Kafka's admin client sends it.
    pub fn from_salted(hash: Hash, salted: &[u8], salt: Vec<u8>, iterations: u32) -> Self {
        let stored_key = hash.digest(&hash.sign(salted, "Client Key"));
        Self { salt, iterations, stored_key, server_key: hash.sign(salted, "Server Key") }
    }
}

/// Random text for a nonce or a salt.
pub fn nonce() -> String {
    format!("{}{}", uuid::Uuid::new_v4().simple(), uuid::Uuid::new_v4().simple())
}

/// The client's side, up to its proof.
pub struct Client {
    hash: Hash,
    nonce: String,
    first_bare: String,
}

/// The last message that a client expects.
pub struct ServerProof(Vec<u8>);

impl Client {
    /// Returns the first message too. `token` says that `user` is the ID of a delegation token.
    pub fn start(hash: Hash, user: &str, token: bool, nonce: String) -> (Self, Vec<u8>) {
        let name = user.replace('=', "=3D").replace(',', "=2C");
        let first_bare =
            format!("n={name},r={nonce}{}", if token { ",tokenauth=true" } else { "" });
        let first = format!("n,,{first_bare}").into_bytes();
        (Self { hash, nonce, first_bare }, first)
    }

    /// Answers the server's challenge.
    pub fn prove(
        self,
        password: &Secret,
        challenge: &[u8],
    ) -> Result<(ServerProof, Vec<u8>), ScramError> {
        let (hash, challenge) = (self.hash, text(challenge)?);
        let [nonce, salt, iterations] = attributes(challenge, ["r=", "s=", "i="])?;
        if !nonce.starts_with(&self.nonce) {
            return Err(ScramError::Unproven);
        }
        let (salt, iterations) =
            (decode(salt)?, iterations.parse().or(Err(ScramError::Malformed))?);
        let salted = hash.salt(password, &salt, iterations)?;
        let keys = Credential::from_salted(hash, &salted, salt, iterations);
        let last_bare = format!("c=biws,r={nonce}");
        let transcript = format!("{},{challenge},{last_bare}", self.first_bare);
        let proof =
            xor(&hash.sign(&salted, "Client Key"), &hash.sign(&keys.stored_key, &transcript));
        let last = format!("{last_bare},p={}", BASE64.encode(proof));
        Ok((ServerProof(hash.sign(&keys.server_key, &transcript)), last.into_bytes()))
    }
}

impl ServerProof {
    /// Makes sure that the server knows the password too.
    pub fn verify(&self, message: &[u8]) -> Result<(), ScramError> {
        let [signature] = attributes(text(message)?, ["v="])?;
        same(&decode(signature)?, &self.0)
    }
}

/// A client's first message, as a server reads it.
pub struct Greeting {
    /// Who the client claims to be.
    pub user: String,
    header: String,
    bare: String,
    nonce: String,
}

/// The server's side, once it has sent its challenge.
pub struct Server {
    hash: Hash,
    credential: Credential,
    header: String,
    nonce: String,
    transcript: String,
}

impl Greeting {
    /// Reads the message. As in Kafka, a client cannot ask to act as someone else.
    pub fn parse(message: &[u8]) -> Result<Self, ScramError> {
        let rest = text(message)?.strip_prefix("n,").and_then(|rest| rest.split_once(','));
        let (acting_as, bare) = rest.ok_or(ScramError::Malformed)?;
        let [name, nonce] = attributes(bare, ["n=", "r="])?;
        let stray_escape = name.replace("=2C", "").replace("=3D", "").contains('=');
        if stray_escape || !(acting_as.is_empty() || acting_as.strip_prefix("a=") == Some(name)) {
            return Err(ScramError::Malformed);
        }
        let user = name.replace("=2C", ",").replace("=3D", "=");
        Ok(Self { user, header: format!("n,{acting_as},"), bare: bare.into(), nonce: nonce.into() })
    }

    /// Returns the challenge too. `nonce` is the server's own part.
    pub fn challenge(self, hash: Hash, credential: Credential, nonce: &str) -> (Server, Vec<u8>) {
        let (nonce, salt) = (self.nonce + nonce, BASE64.encode(&credential.salt));
        let challenge = format!("r={nonce},s={salt},i={}", credential.iterations);
        let transcript = format!("{},{challenge}", self.bare);
        (
            Server { hash, credential, header: self.header, nonce, transcript },
            challenge.into_bytes(),
        )
    }
}

impl Server {
    /// Checks the client's proof, and returns the server's.
    pub fn finish(self, message: &[u8]) -> Result<Vec<u8>, ScramError> {
        let (last_bare, proof) = text(message)?.rsplit_once(",p=").ok_or(ScramError::Malformed)?;
        let [header, nonce] = attributes(last_bare, ["c=", "r="])?;
        // Older versions of librdkafka put their own nonce in front once more, and Kafka allows it.
        if !nonce.ends_with(&self.nonce) || decode(header)? != self.header.as_bytes() {
            return Err(ScramError::Unproven);
        }
        let (hash, keys) = (self.hash, self.credential);
        let transcript = format!("{},{last_bare}", self.transcript);
        let client_key = xor(&decode(proof)?, &hash.sign(&keys.stored_key, &transcript));
        same(&hash.digest(&client_key), &keys.stored_key)?;
        Ok(format!("v={}", BASE64.encode(hash.sign(&keys.server_key, &transcript))).into_bytes())
    }
}

/// The values of the first attributes, which have a fixed order. Extensions may follow.
fn attributes<'a, const N: usize>(
    message: &'a str,
    names: [&str; N],
) -> Result<[&'a str; N], ScramError> {
    let values = message.split(',').zip(names).filter_map(|(part, name)| part.strip_prefix(name));
    let values: Vec<_> = values.filter(|value| !value.is_empty()).collect();
    values.try_into().or(Err(ScramError::Malformed))
}

fn text(message: &[u8]) -> Result<&str, ScramError> {
    std::str::from_utf8(message).or(Err(ScramError::Malformed))
}

fn decode(text: &str) -> Result<Vec<u8>, ScramError> {
    BASE64.decode(text).or(Err(ScramError::Malformed))
}

fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(left, right)| left ^ right).collect()
}

fn same(found: &[u8], expected: &[u8]) -> Result<(), ScramError> {
    bool::from(found.ct_eq(expected)).then_some(()).ok_or(ScramError::Unproven)
}
