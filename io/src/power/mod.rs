//! For tests: a directory that knows what a power loss would leave of it. A normal build has none of
//! this.
//!
//! The code under test uses real files. Its own calls of [`disk`](crate::disk) decide what is durable,
//! and [`Snapshot`] says what can become of the rest. Whatever goes wrong here panics.

mod snapshot;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
pub use snapshot::Snapshot;
use snapshot::{Inode, Names, ROOT};
use tempfile::TempDir;

/// A tmpfs: syncs cost nothing there, and it never gives an inode's number to another.
const MEMORY: &str = "/dev/shm";

static MOUNTED: Mutex<Vec<(PathBuf, Arc<Mutex<Watch>>)>> = Mutex::new(Vec::new());

/// The seeds that `KMIRROR_POWER_SEEDS` names as `FIRST..END`, or else the first `count`.
pub fn seeds(count: u64) -> Range<u64> {
    let Ok(text) = std::env::var("KMIRROR_POWER_SEEDS") else { return 0..count };
    let parse = |(first, end): (&str, &str)| Some(first.parse().ok()?..end.parse().ok()?);
    text.split_once("..").and_then(parse).expect("KMIRROR_POWER_SEEDS has the form 0..1000")
}

/// A temporary directory whose syncs are watched.
pub struct Disk {
    root: TempDir,
    watch: Arc<Mutex<Watch>>,
}

impl Disk {
    /// Has the files as they were at `snapshot`. What was not durable then is not now, as after a kill.
    pub fn mount(snapshot: &Snapshot) -> Self {
        let root = tempfile::tempdir_in(MEMORY).expect("make a directory in memory");
        let mut watch = Watch {
            root: root.path().into(),
            state: snapshot.clone(),
            copies: HashMap::new(),
            sampling: None,
            samples: Vec::new(),
        };
        watch.write_out(ROOT, root.path(), &mut HashMap::new()).expect("write the files");
        let watch = Arc::new(Mutex::new(watch));
        lock(&MOUNTED).push((root.path().into(), Arc::clone(&watch)));
        Self { root, watch }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.root.path()
    }

    /// The files as of now.
    pub fn snapshot(&self) -> Snapshot {
        lock(&self.watch).snapshot()
    }

    /// From now on, takes a snapshot just before one sync in every `period`, on average.
    pub fn sample(&self, period: u32, rng: Rng) {
        lock(&self.watch).sampling = Some((period, rng));
    }

    /// The snapshots that [`Disk::sample`] has taken since the last call.
    pub fn take_samples(&self) -> Vec<Snapshot> {
        std::mem::take(&mut lock(&self.watch).samples)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        lock(&MOUNTED).retain(|(root, _)| root != self.root.path());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A path that leads to `file` whatever has become of its name.
fn handle(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Has `apply` note a sync, if `file` is on a [`Disk`].
fn note(file: &File, apply: impl FnOnce(&mut Watch)) {
    let find = |(root, watch): &(PathBuf, _)| {
        fs::read_link(handle(file)).ok()?.starts_with(root).then(|| Arc::clone(watch))
    };
    let Some(watch) = lock(&MOUNTED).iter().find_map(find) else { return };
    let mut watch = lock(&watch);
    if watch.sampling.as_mut().is_some_and(|(period, rng)| rng.u32(..*period) == 0) {
        let sample = watch.snapshot();
        watch.samples.push(sample);
    }
    apply(&mut watch);
}

pub(crate) fn note_sync(file: &File) {
    note(file, |watch| {
        let metadata = file.metadata().expect("an open file has metadata");
        let inode = watch.inode(metadata.ino());
        if metadata.is_dir() {
            watch.look(false);
            watch.state.sync_directory(inode);
        } else {
            watch.state.see_contents(inode, fs::read(handle(file)).expect("read an open file"));
            watch.state.sync_contents(inode);
        }
    });
}

pub(crate) fn note_file_system_sync(file: &File) {
    note(file, |watch| {
        watch.look(true);
        watch.state.sync_all();
    });
}

struct Watch {
    root: PathBuf,
    state: Snapshot,
    /// For the number of each inode that the mount has made, the one that it is a copy of.
    copies: HashMap<u64, Inode>,
    sampling: Option<(u32, Rng)>,
    samples: Vec<Snapshot>,
}

/// The names in a tree, and a path to each inode.
#[derive(Default, PartialEq)]
struct Listing {
    names: Names,
    files: Vec<(Inode, PathBuf)>,
    directories: Vec<Inode>,
}

impl Watch {
    fn inode(&self, number: u64) -> Inode {
        self.copies.get(&number).copied().unwrap_or(number)
    }

    fn write_out(
        &mut self,
        inode: Inode,
        path: &Path,
        written: &mut HashMap<Inode, PathBuf>,
    ) -> io::Result<()> {
        if let Some(first) = written.insert(inode, path.into()) {
            return fs::hard_link(first, path);
        }
        match self.state.contents(inode) {
            Some(bytes) => fs::write(path, bytes)?,
            None => fs::create_dir_all(path)?,
        }
        self.copies.insert(path.metadata()?.ino(), inode);
        let entries: Vec<_> =
            self.state.entries(inode).map(|(name, child)| (path.join(name), child)).collect();
        entries.iter().try_for_each(|(path, child)| self.write_out(*child, path, written))
    }

    fn snapshot(&mut self) -> Snapshot {
        self.look(true);
        self.state.clone()
    }

    /// Brings the state up to date. Other threads can change names meanwhile, but only up to their
    /// next sync, so it tries until it has seen the same ones twice.
    fn look(&mut self, reads_files: bool) {
        loop {
            match self.try_to_look(reads_files) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && self.root.exists() => {}
                Err(error) => panic!("cannot look at the files: {error}"),
                Ok(false) => {}
                Ok(true) => return,
            }
        }
    }

    fn try_to_look(&mut self, reads_files: bool) -> io::Result<bool> {
        let (mut first, mut second) = Default::default();
        self.list(ROOT, &self.root, &mut first)?;
        for (_, path) in first.files.iter().filter(|_| reads_files) {
            let (mut file, mut bytes) = (File::open(path)?, Vec::new());
            file.read_to_end(&mut bytes)?;
            self.state.see_contents(self.inode(file.metadata()?.ino()), bytes);
        }
        self.list(ROOT, &self.root, &mut second)?;
        let is_still = first == second;
        if is_still {
            self.state.see_names(first.names, first.directories);
        }
        Ok(is_still)
    }

    fn list(&self, directory: Inode, path: &Path, listing: &mut Listing) -> io::Result<()> {
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let inode = self.inode(entry.ino());
            listing.names.insert((directory, entry.file_name().as_os_str().into()), inode);
            if entry.file_type()?.is_dir() {
                listing.directories.push(inode);
                self.list(inode, &entry.path(), listing)?;
            } else {
                listing.files.push((inode, entry.path()));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::disk;

    /// What can be in the files `old` and `new` if the power is lost now.
    fn outcomes(disk: &Disk) -> BTreeSet<[Option<Vec<u8>>; 2]> {
        let (snapshot, mut rng) = (disk.snapshot(), Rng::with_seed(0));
        let outcome = |_| {
            let disk = Disk::mount(&snapshot.after_power_loss(&mut rng));
            ["old", "new"].map(|name| fs::read(disk.path().join(name)).ok())
        };
        (0..200).map(outcome).collect()
    }

    #[test]
    fn contents_and_names_each_need_their_own_sync_and_a_rename_is_whole() {
        let disk = Disk::mount(&Snapshot::default());
        let [old, new] = ["old", "new"].map(|name| disk.path().join(name));
        let only_old = |bytes: &[u8]| [Some(bytes.to_vec()), None];
        fs::write(&old, [1]).unwrap();
        let unsynced = [[None, None], only_old(&[]), only_old(&[0]), only_old(&[1])];
        assert_eq!(outcomes(&disk), unsynced.into());
        disk::sync(&old).unwrap();
        assert_eq!(outcomes(&disk), [[None, None], only_old(&[1])].into());
        disk::sync(disk.path()).unwrap();
        fs::rename(old, new).unwrap();
        let killed = Disk::mount(&disk.snapshot());
        assert_eq!(outcomes(&killed), [only_old(&[1]), [None, Some(vec![1])]].into());
        disk::sync_file_system(killed.path()).unwrap();
        assert_eq!(outcomes(&killed), [[None, Some(vec![1])]].into());
    }
}
