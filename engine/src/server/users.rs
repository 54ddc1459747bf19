//! Who can log in with a password: one private file for each user, which is read at each login.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::{fs, io};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use kmirror_io::disk;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::config::NodeConfig;
use crate::log::USERS_DIRECTORY;
use crate::protocol::admin::to_json;
use crate::security::Secret;
use crate::security::scram::{self, Credential, Hash};

/// The user of a client that has not said who it is.
pub(super) const ANONYMOUS: &str = "ANONYMOUS";
/// In Base64, it still fits in a file name.
const NAME_LEN_MAX: usize = 128;
const PASSWORD_LEN_MAX: usize = 1024;
const ITERATIONS: u32 = 8192;

/// Why the users cannot be read or changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum UserError {
    /// The name is not allowed.
    #[error(
        "a user's name has 1 to {NAME_LEN_MAX} bytes and no control character, and is not * or {ANONYMOUS}"
    )]
    Name,
    /// The password is not allowed.
    #[error("a password has 1 to {PASSWORD_LEN_MAX} bytes and no control character")]
    Password,
    /// There is no such user.
    #[error("there is no user {0:?}")]
    Unknown(String),
    /// A file or the directory cannot be used.
    #[error("{}: {}", .0.display(), .1)]
    Disk(PathBuf, io::Error),
}

/// A credential on the disk, in Base64. A file has one for each mechanism.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    salt: String,
    iterations: u32,
    stored_key: String,
    server_key: String,
}

/// The users of a node, which may be running or not. Every method waits for the disk.
#[derive(Clone)]
pub struct Users {
    directory: PathBuf,
    decoys: RandomState,
}

fn at(path: &Path) -> impl Fn(io::Error) -> UserError {
    |cause| UserError::Disk(path.into(), cause)
}

fn is_plain(text: &str, len_max: usize) -> bool {
    (1..=len_max).contains(&text.len()) && !text.contains(char::is_control)
}

impl Users {
    /// Those of the node that has these settings.
    pub fn of(config: &NodeConfig) -> Self {
        Self { directory: config.directory.join(USERS_DIRECTORY), decoys: RandomState::new() }
    }

    fn path(&self, name: &str) -> Result<PathBuf, UserError> {
        let is_legal = is_plain(name, NAME_LEN_MAX) && !["*", ANONYMOUS].contains(&name);
        is_legal.then(|| self.directory.join(BASE64.encode(name))).ok_or(UserError::Name)
    }

    /// Adds a user, or gives one a new password. Returns whether the user is new.
    pub fn add(&self, name: &str, password: &Secret) -> Result<bool, UserError> {
        let path = self.path(name)?;
        if !is_plain(password.expose(), PASSWORD_LEN_MAX) {
            return Err(UserError::Password);
        }
        let stored = [Hash::Sha256, Hash::Sha512].map(|hash| {
            let keys = Credential::derive(hash, password, scram::nonce().into(), ITERATIONS);
            let keys = keys.expect("the count is one that SCRAM takes");
            let [salt, stored_key, server_key] =
                [keys.salt, keys.stored_key, keys.server_key].map(|bytes| BASE64.encode(bytes));
            (hash.mechanism(), Stored { salt, iterations: ITERATIONS, stored_key, server_key })
        });
        let is_new = !path.exists();
        disk::replace_private(&path, &to_json(&BTreeMap::from(stored))).map_err(at(&path))?;
        Ok(is_new)
    }

    /// Removes a user. Connections that are logged in stay.
    pub fn remove(&self, name: &str) -> Result<(), UserError> {
        let path = self.path(name)?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(UserError::Unknown(name.into()))
            }
            removed => removed.and_then(|()| disk::sync(&self.directory)).map_err(at(&path)),
        }
    }

    /// Their names, sorted.
    pub fn list(&self) -> Result<Vec<String>, UserError> {
        let entries = match fs::read_dir(&self.directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
        };
        let name = |entry: fs::DirEntry| {
            String::from_utf8(BASE64.decode(entry.file_name().to_str()?).ok()?).ok()
        };
        let mut names: Vec<_> =
            entries.map_err(at(&self.directory))?.into_iter().filter_map(name).collect();
        names.sort();
        Ok(names)
    }

    /// What is stored for a user.
    pub(crate) fn stored(&self, name: &str, hash: Hash) -> Result<Credential, UserError> {
        let path = self.path(name)?;
        Self::read(&path, hash).map_err(at(&path))
    }

    fn read(path: &Path, hash: Hash) -> io::Result<Credential> {
        let damaged = || io::Error::other("it is damaged; add the user again");
        let all: BTreeMap<String, Stored> =
            serde_json::from_slice(&fs::read(path)?).map_err(|_| damaged())?;
        let stored = all.get(hash.mechanism()).ok_or_else(damaged)?;
        let decode = |text| BASE64.decode(text).map_err(|_| damaged());
        Ok(Credential {
            salt: decode(&stored.salt)?,
            iterations: stored.iterations,
            stored_key: decode(&stored.stored_key)?,
            server_key: decode(&stored.server_key)?,
        })
    }

    /// For a name that is nobody's, it looks like any other and no password fits it.
    pub(super) fn credential(&self, name: &str, hash: Hash) -> Credential {
        let stored = self.path(name).ok().and_then(|path| {
            let report = |error: &io::Error| {
                if error.kind() != io::ErrorKind::NotFound {
                    tracing::error!("cannot read {}: {error}", path.display());
                }
            };
            Self::read(&path, hash).inspect_err(report).ok()
        });
        stored.unwrap_or_else(|| {
            let half = |part: u8| {
                let words =
                    [0, 1].map(|word| self.decoys.hash_one((name, hash, part, word)).to_le_bytes());
                let bytes = words.as_flattened().try_into().expect("two words are 16 bytes");
                uuid::Builder::from_random_bytes(bytes).into_uuid().simple().to_string()
            };
            Credential::from_salted(
                hash,
                scram::nonce().as_bytes(),
                (half(0) + &half(1)).into(),
                ITERATIONS,
            )
        })
    }

    pub(super) fn has_password(&self, name: &str, password: &Secret) -> bool {
        let known = self.credential(name, Hash::Sha512);
        Credential::derive(Hash::Sha512, password, known.salt, known.iterations)
            .is_ok_and(|given| given.stored_key.ct_eq(&known.stored_key).into())
    }
}
