//! What a file system may do with all that has not been synced. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::sync::Arc;

use fastrand::Rng;

/// A disk writes this much whole, or not at all.
const SECTOR_BYTES: usize = 512;

pub(super) type Inode = u64;
pub(super) const ROOT: Inode = 0;

/// A directory, and a name in it.
type Name = (Inode, Arc<OsStr>);
pub(super) type Names = BTreeMap<Name, Inode>;

/// A creation, a removal, or the two halves of a rename.
type Change = Vec<(Name, Option<Inode>)>;

/// A tree of files at one moment, and how much of it was durable. The default one is empty.
#[derive(Clone, Default)]
pub struct Snapshot {
    names: Names,
    durable_names: Names,
    /// What leads from `durable_names` to `names`, oldest first.
    changes: Vec<Change>,
    directories: BTreeSet<Inode>,
    /// Each file as it was last synced, and then as it has been seen since.
    versions: HashMap<Inode, Vec<Arc<[u8]>>>,
}

impl Snapshot {
    /// One of the trees that a power loss can leave.
    ///
    /// Each creation, rename and removal since its directory's last sync has happened or not, whatever
    /// became of the others. Each file has a length that it had since its last sync, or one in between,
    /// and each of its sectors is from any such time.
    pub fn after_power_loss(&self, rng: &mut Rng) -> Self {
        let mut names = self.durable_names.clone();
        let share = random_share(rng);
        self.changes.iter().filter(|_| rng.f32() < share).for_each(|kept| apply(&mut names, kept));
        self.durable(&names, |versions| mix(versions, rng))
    }

    /// The tree that has only what was synced.
    pub fn only_synced(&self) -> Self {
        self.durable(&self.durable_names, |versions| Arc::clone(&versions[0]))
    }

    /// The tree that `names` reach, all of it durable.
    fn durable(&self, names: &Names, mut choose: impl FnMut(&[Arc<[u8]>]) -> Arc<[u8]>) -> Self {
        let (mut tree, mut directories) = (Self::default(), vec![ROOT]);
        while let Some(directory) = directories.pop() {
            for (name, &inode) in entries(names, directory) {
                tree.names.insert(name.clone(), inode);
                if self.directories.contains(&inode) {
                    tree.directories.insert(inode);
                    directories.push(inode);
                } else if let Some(versions) = self.versions.get(&inode) {
                    tree.versions.insert(inode, vec![choose(versions)]);
                }
            }
        }
        Self { durable_names: tree.names.clone(), ..tree }
    }

    /// The bytes of a file. A directory has none.
    pub(super) fn contents(&self, inode: Inode) -> Option<&[u8]> {
        let latest = self.versions.get(&inode).and_then(|versions| versions.last());
        (inode != ROOT && !self.directories.contains(&inode))
            .then(|| latest.map_or(&[][..], |bytes| bytes))
    }

    pub(super) fn entries(&self, directory: Inode) -> impl Iterator<Item = (&OsStr, Inode)> {
        entries(&self.names, directory).map(|((_, name), &inode)| (&**name, inode))
    }

    pub(super) fn see_contents(&mut self, inode: Inode, bytes: Vec<u8>) {
        let versions = self.versions.entry(inode).or_insert_with(|| vec![Arc::default()]);
        if versions.last().is_none_or(|latest| **latest != *bytes) {
            versions.push(bytes.into());
        }
    }

    /// An inode that has lost one name and gained another has been renamed.
    pub(super) fn see_names(&mut self, names: Names, directories: Vec<Inode>) {
        let differences = |one: &Names, other: &Names| -> Vec<_> {
            let differing = one.iter().filter(|(name, inode)| other.get(name) != Some(inode));
            differing.map(|(name, &inode)| (name.clone(), inode)).collect()
        };
        let (mut lost, mut creations) = (differences(&self.names, &names), Vec::new());
        for (name, inode) in differences(&names, &self.names) {
            let gained = (name, Some(inode));
            match lost.iter().position(|&(_, known)| known == inode) {
                Some(at) => self.changes.push(vec![(lost.remove(at).0, None), gained]),
                None => creations.push(vec![gained]),
            }
        }
        lost.retain(|(name, _)| !names.contains_key(name));
        self.changes.extend(lost.into_iter().map(|(name, _)| vec![(name, None)]).chain(creations));
        self.directories.extend(directories);
        self.names = names;
    }

    pub(super) fn sync_contents(&mut self, inode: Inode) {
        self.versions.get_mut(&inode).into_iter().for_each(keep_latest);
    }

    pub(super) fn sync_directory(&mut self, directory: Inode) {
        let is_in_it = |change: &mut Change| change.iter().any(|(name, _)| name.0 == directory);
        for change in self.changes.extract_if(.., is_in_it) {
            apply(&mut self.durable_names, &change);
        }
    }

    pub(super) fn sync_all(&mut self) {
        self.versions.values_mut().for_each(keep_latest);
        self.durable_names = self.names.clone();
        self.changes.clear();
    }
}

fn entries(names: &Names, directory: Inode) -> impl Iterator<Item = (&Name, &Inode)> {
    let first: Name = (directory, OsStr::new("").into());
    names.range(first..).take_while(move |(name, _)| name.0 == directory)
}

fn apply(names: &mut Names, change: &Change) {
    for (name, inode) in change {
        match *inode {
            Some(inode) => names.insert(name.clone(), inode),
            None => names.remove(name),
        };
    }
}

fn keep_latest(versions: &mut Vec<Arc<[u8]>>) {
    versions.drain(..versions.len() - 1);
}

/// How much has reached the disk. With an even chance for everything, no long run ever would.
fn random_share(rng: &mut Rng) -> f32 {
    [0.0, 0.5, 0.5, 0.9, 1.0][rng.usize(..5)]
}

fn mix(versions: &[Arc<[u8]>], rng: &mut Rng) -> Arc<[u8]> {
    let [.., _, latest] = versions else { return Arc::clone(&versions[0]) };
    let any = |rng: &mut Rng| &versions[rng.usize(..versions.len())];
    let other_len = any(rng).len();
    let len = match rng.u8(..4) {
        0 => other_len,
        1 => rng.usize(other_len.min(latest.len())..=other_len.max(latest.len())),
        _ => latest.len(),
    };
    let (mut bytes, share) = (vec![0; len], random_share(rng));
    for (sector, start) in bytes.chunks_mut(SECTOR_BYTES).zip((0..).step_by(SECTOR_BYTES)) {
        let version = if rng.f32() < share { latest } else { any(rng) };
        let held = version.get(start..).unwrap_or_default();
        let len = sector.len().min(held.len());
        sector[..len].copy_from_slice(&held[..len]);
    }
    bytes.into()
}
