//! The node's own directory of secrets. Stored settings hold only the names of its files.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use kmirror_io::disk;

use super::{Reference, is_secret};
use crate::config::Properties;

/// One file for each secret value of a mirror. Every method waits for the disk.
#[derive(Clone, Debug)]
pub struct Vault(PathBuf);

impl Vault {
    /// The vault of a data directory. It is made when the first secret comes.
    pub fn of(data_directory: &Path) -> Self {
        Self(data_directory.join("mirror-secrets"))
    }

    /// Where the files are.
    pub fn directory(&self) -> &Path {
        &self.0
    }

    /// The key of a value that [`Vault::seal`] would store.
    pub fn secret_in(properties: &Properties) -> Option<&str> {
        properties.iter().find(|(key, value)| holds_secret(key, value)).map(|(key, _)| key)
    }

    /// Makes each secret in `properties` durable here, and puts a reference in its place.
    pub fn seal(&self, properties: &Properties) -> io::Result<Properties> {
        let seal = |(key, value): (_, &str)| {
            if holds_secret(key, value) {
                Ok((key, format!("${{stored:{}}}", self.store(value)?)))
            } else {
                Ok((key, value.to_owned()))
            }
        };
        properties.iter().map(seal).collect()
    }

    /// As [`Vault::seal`], for settings that others can write to. A name then says whose secret it is and
    /// where it may be sent, and is the same on every node. An entry that `is_harmless` refuses is sealed too.
    pub fn seal_bound(
        &self,
        mirror: &str,
        properties: &Properties,
        is_harmless: impl Fn(&Properties) -> bool,
    ) -> io::Result<Properties> {
        let is_open = |&(key, value): &(&str, &str)| {
            stored_name(value).is_some()
                || (!holds_secret(key, value) && is_harmless(&[(key, value)].into_iter().collect()))
        };
        let (open, mut sealed): (Properties, _) =
            (properties.iter().filter(is_open).collect(), properties.clone());
        for (key, value) in properties.iter().filter(|entry| !is_open(entry)) {
            let name = bound_name(mirror, key, &open);
            if !fs::read(self.0.join(&name)).is_ok_and(|held| held == value.as_bytes()) {
                disk::replace_private(&self.0.join(&name), value.as_bytes())?;
            }
            sealed.set(key, &format!("${{stored:{name}}}"));
        }
        Ok(sealed)
    }

    /// `properties` without the entries that [`Vault::seal_bound`] has made for these very settings.
    pub fn without_bound(mirror: &str, properties: &Properties) -> Properties {
        let is_bound = |key, value| {
            stored_name(value).is_some_and(|name| name == bound_name(mirror, key, properties))
        };
        properties.iter().filter(|&(key, value)| !is_bound(key, value)).collect()
    }

    /// Deletes the files that none of `kept` refers to.
    pub fn sweep(&self, kept: &[Properties]) -> io::Result<()> {
        let values = kept.iter().flat_map(Properties::iter);
        let names: HashSet<_> = values.filter_map(|(_, value)| stored_name(value)).collect();
        let mut unused = self.names()?.into_iter().filter(|name| !names.contains(&**name));
        unused.try_for_each(|name| fs::remove_file(self.0.join(name)))
    }

    /// Names are random, since a hash would let a reader of the state test guesses. A known value
    /// keeps its name, so that settings which have not changed compare as equal.
    fn store(&self, value: &str) -> io::Result<String> {
        // What a crash has left of a write may not be durable. The next sweep deletes it.
        let holds_it = |name: &String| {
            !name.ends_with(".tmp")
                && fs::read(self.0.join(name)).is_ok_and(|held| held == value.as_bytes())
        };
        let name = match self.names()?.into_iter().find(holds_it) {
            // It is not written again, since a node must start on a full disk.
            Some(name) => disk::sync(&self.0).map(|()| name)?,
            None => {
                let name = uuid::Uuid::new_v4().simple().to_string();
                disk::replace_private(&self.0.join(&name), value.as_bytes()).map(|()| name)?
            }
        };
        fs::set_permissions(&self.0, Permissions::from_mode(0o700)).map(|()| name)
    }

    fn names(&self) -> io::Result<Vec<String>> {
        match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => {
                entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
            }
        }
    }
}

/// A login is sent to the servers that the settings name, and so is bound to them.
fn bound_name(mirror: &str, key: &str, properties: &Properties) -> String {
    let is_address = |key: &str| key == "bootstrap.servers" || key.ends_with(".url");
    let is_login = key.starts_with("sasl.") && !is_address(key);
    let addresses = properties
        .iter()
        .filter(|&(key, value)| is_login && is_address(key) && stored_name(value).is_none());
    let text = crate::protocol::admin::to_json(&(mirror, key, addresses.collect::<Vec<_>>()));
    let digest = ring::digest::digest(&ring::digest::SHA256, &text);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn holds_secret(key: &str, value: &str) -> bool {
    is_secret(key, value) && !value.is_empty() && sole_reference(value).is_none()
}

/// What `value` refers to, if it is nothing but a reference and so holds no secret itself.
fn sole_reference(value: &str) -> Option<Reference<'_>> {
    let (spelling, reference) = Reference::all(value).next()?;
    (spelling.len() == value.len()).then_some(reference)
}

fn stored_name(value: &str) -> Option<&str> {
    let Some(Reference::Stored(name)) = sole_reference(value) else { return None };
    Some(name)
}
