//! Files and references behind settings, and values that are made anew when those files change.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use regex::Regex;

use super::{Secret, SettingError};
use crate::config::Properties;

/// The JDK's whole trust store has a fiftieth of this.
const FILE_SIZE_MAX: u64 = 8 << 20;

static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\{(file|env|stored):([^}]*)\}").expect("it is a valid pattern")
});

/// A part of a value that stands for text kept elsewhere.
#[derive(Debug, PartialEq, Eq)]
pub enum Reference<'a> {
    /// `${file:PATH:KEY}`: an entry of a `.properties` file.
    File(&'a Path, &'a str),
    /// `${env:NAME}`.
    Environment(&'a str),
    /// `${stored:NAME}`: a whole value that the node has put in its own directory of secrets.
    Stored(&'a str),
}

impl<'a> Reference<'a> {
    /// The references in `text`, each with its own spelling.
    pub fn all(text: &'a str) -> impl Iterator<Item = (regex::Match<'a>, Self)> {
        // Few values have any. The others need no search, whose cache all threads share.
        let search = text.contains("${").then(|| REFERENCE.captures_iter(text));
        search.into_iter().flatten().map(|found| {
            let (_, [provider, rest]) = found.extract();
            let (path, key) = rest.rsplit_once(':').unwrap_or((rest, ""));
            let reference = match provider {
                "file" => Self::File(Path::new(path), key),
                "env" => Self::Environment(rest),
                _ => Self::Stored(rest),
            };
            (found.get_match(), reference)
        })
    }
}

/// Enough of a file's metadata to notice a rewrite, a rename over it, or a new target of a link.
type Stamp = Option<(u64, u64, i64, i64)>;

fn stamp(path: &Path) -> Stamp {
    let found = path.metadata().ok()?;
    Some((found.ino(), found.len(), found.ctime(), found.ctime_nsec()))
}

/// Reads what settings point to, and remembers which files that took. It waits for the disk.
#[derive(Debug, Default)]
pub struct Inputs {
    stored: Option<PathBuf>,
    files: Vec<(PathBuf, Stamp)>,
}

impl Inputs {
    /// `stored` is the directory behind [`Reference::Stored`].
    pub fn new(stored: Option<PathBuf>) -> Self {
        Self { stored, files: Vec::new() }
    }

    /// The contents of the file that `key` names.
    pub fn read(&mut self, key: &'static str, path: &Path) -> Result<Vec<u8>, SettingError> {
        self.files.push((path.into(), stamp(path)));
        let read = || {
            // Opening a pipe could wait for ever.
            let found = path.metadata()?;
            if !found.is_file() || found.len() > FILE_SIZE_MAX {
                return Err(io::Error::other("it is not a regular file of at most 8 MiB"));
            }
            let mut contents = Vec::new();
            File::open(path)?.take(FILE_SIZE_MAX).read_to_end(&mut contents).map(|_| contents)
        };
        read().map_err(|error| {
            SettingError::new(key, format!("cannot read {}: {error}", path.display()))
        })
    }

    /// The value of `key`, with each reference replaced by what it stands for.
    pub fn resolve(&mut self, key: &'static str, value: &Secret) -> Result<Secret, SettingError> {
        let (text, mut resolved, mut done) = (value.expose(), String::new(), 0);
        for (spelling, reference) in Reference::all(text) {
            resolved += &text[done..spelling.start()];
            resolved += self.look_up(key, &reference)?.expose();
            done = spelling.end();
        }
        Ok((resolved + &text[done..]).into())
    }

    fn look_up(&mut self, key: &'static str, what: &Reference) -> Result<Secret, SettingError> {
        let failed = |problem: String| SettingError::new(key, problem);
        match *what {
            Reference::Environment(name) => std::env::var(name)
                .map(Secret::from)
                .map_err(|_| failed(format!("the environment variable {name:?} is not set"))),
            Reference::File(_, "") => Err(failed("write ${file:PATH:KEY}".into())),
            Reference::File(path, entry) => {
                let entries = Properties::parse(&String::from_utf8_lossy(&self.read(key, path)?))
                    .map_err(|cause| failed(format!("{}: {cause}", path.display())))?;
                let value = entries.get(entry).map(Secret::from);
                value.ok_or_else(|| failed(format!("{} has no key {entry:?}", path.display())))
            }
            Reference::Stored(name) => {
                if !name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                    return Err(failed("that is not the name of a stored secret".into()));
                }
                // What is stored may have references of the other kinds, and so cannot loop.
                let directory = self.stored.take();
                let directory =
                    directory.ok_or_else(|| failed("no secret is stored here".into()))?;
                let advice = |error: SettingError| {
                    failed(format!("{}; give this node the secret again", error.problem))
                };
                let value =
                    self.read(key, &directory.join(name)).map_err(advice).and_then(|contents| {
                        self.resolve(key, &String::from_utf8_lossy(&contents).into())
                    });
                self.stored = Some(directory);
                value
            }
        }
    }

    fn have_changed(&self) -> bool {
        self.files.iter().any(|(path, before)| stamp(path) != *before)
    }
}

/// Values as they were written. Any may be a secret, and any may hold references.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entries(BTreeMap<&'static str, Secret>);

impl Entries {
    /// Asks `value` for each of `keys`.
    pub fn new<'a>(
        keys: &[&'static str],
        mut value: impl FnMut(&'static str) -> Option<&'a str>,
    ) -> Self {
        Self(keys.iter().filter_map(|&key| Some((key, value(key)?.into()))).collect())
    }

    /// Whether `key` is there with an empty value.
    pub fn is_blank(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| value.expose().is_empty())
    }

    /// The value of `key`, resolved. An empty one counts as none.
    pub fn get(
        &self,
        inputs: &mut Inputs,
        key: &'static str,
    ) -> Result<Option<Secret>, SettingError> {
        let value = self.0.get(key).filter(|_| !self.is_blank(key));
        value.map(|value| inputs.resolve(key, value)).transpose()
    }
}

type Build<T> = Box<dyn Fn(&mut Inputs) -> Result<T, SettingError> + Send + Sync>;

/// A value that is built from files, and built again when one of them has changed.
pub struct Reloading<T> {
    build: Build<T>,
    inputs: Mutex<Inputs>,
    /// It has a lock of its own, which is never held while the disk is waited for.
    current: Mutex<Arc<T>>,
}

impl<T> Reloading<T> {
    /// Builds the first value. It waits for the disk.
    pub fn new(
        mut inputs: Inputs,
        build: impl Fn(&mut Inputs) -> Result<T, SettingError> + Send + Sync + 'static,
    ) -> Result<Self, SettingError> {
        let current = Mutex::new(Arc::new(build(&mut inputs)?));
        Ok(Self { build: Box::new(build), inputs: Mutex::new(inputs), current })
    }

    /// The latest good value. It does not wait.
    pub fn current(&self) -> Arc<T> {
        Arc::clone(&lock(&self.current))
    }

    /// Looks at the files, and returns the latest good value. It waits for the disk.
    ///
    /// A file may be caught half written, so a failure is logged and leaves the old value in force.
    pub fn refresh(&self) -> Arc<T> {
        let mut inputs = lock(&self.inputs);
        if inputs.have_changed() {
            inputs.files.clear();
            match (self.build)(&mut inputs) {
                Ok(value) => *lock(&self.current) = Arc::new(value),
                Err(error) => tracing::warn!("{error}; what was loaded before stays in use"),
            }
        }
        self.current()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
