//! The node's own directory of secrets. Stored settings hold only the names of its files.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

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
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        fs::set_permissions(&self.0, Permissions::from_mode(0o700))?;
        let holds_it =
            |name: &String| fs::read(self.0.join(name)).is_ok_and(|held| held == value.as_bytes());
        let name = match self.names()?.into_iter().find(holds_it) {
            Some(name) => name,
            None => {
                let name = uuid::Uuid::new_v4().simple().to_string();
                let mut options = OpenOptions::new();
                let mut file =
                    options.write(true).create_new(true).mode(0o600).open(self.0.join(&name))?;
                file.write_all(value.as_bytes()).map(|()| name)?
            }
        };
        // The file, this directory, and the data directory that lists it.
        self.0.join(&name).ancestors().take(3).try_for_each(|path| File::open(path)?.sync_all())?;
        Ok(name)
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
