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

    /// Makes each secret in `properties` durable here, and puts a reference in its place.
    pub fn seal(&self, properties: &Properties) -> io::Result<Properties> {
        let seal = |(key, value): (_, &str)| {
            if is_secret(key, value) && !value.is_empty() && stored_name(value).is_none() {
                Ok((key, format!("${{stored:{}}}", self.store(value)?)))
            } else {
                Ok((key, value.to_owned()))
            }
        };
        properties.iter().map(seal).collect()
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

fn stored_name(value: &str) -> Option<&str> {
    match Reference::all(value).next()? {
        (spelling, Reference::Stored(name)) if spelling.len() == value.len() => Some(name),
        _ => None,
    }
}
