//! Makes a failed-over copy of a running standalone node, in another directory of the same machine.
//!
//! The node only takes a snapshot inside its own directory. The caller's process does the rest with its
//! own rights, so nobody can have a node write elsewhere, or get at records that they could not read
//! from the disk anyway.

use std::collections::HashMap;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use kmirror_io::{Pool, disk, off_runtime, run_apart};
use serde::Serialize;

use crate::api::Wait;
use crate::config::{NodeConfig, Properties};
use crate::destination::Standalone;
use crate::id::Id;
use crate::log::{DataDirectory, DirectoryError, Extent, LogError, Snapshot};
use crate::protocol::admin::{MirrorOutcome, Refusal, TakenSnapshot, Undeleted};
use crate::{coordinator, crash};

/// What stays free after the copying, for the failover and the clone's first writes.
const SPARE_BYTES: u64 = 64 << 20;

/// Why there is no clone.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct CloneError(#[from] Failure);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Directory(#[from] DirectoryError),
    #[error(transparent)]
    Log(LogError),
    #[error("cannot use {}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
    #[error(
        "cannot get at the node's files ({0}); run this on the node's machine, as the user that runs the node"
    )]
    OutOfReach(String),
    #[error("{} is inside the node's own directory; choose one beside it", .0.display())]
    Inside(PathBuf),
    #[error("the clone needs {} MiB at {}, and {} MiB {are}; free some space, or choose another place", needed.div_ceil(1 << 20), path.display(), free >> 20)]
    Space { path: PathBuf, needed: u64, free: u64, are: &'static str },
    #[error("the disk is full at {}; free some space, or choose another place", .0.display())]
    Full(PathBuf),
    #[error("cannot fail the clone over: {0}")]
    Failover(#[from] Refusal),
}

impl From<LogError> for Failure {
    fn from(error: LogError) -> Self {
        match error {
            // Its own text promises that the work goes on.
            LogError::DiskFull(path) => Self::Full(path),
            other => Self::Log(other),
        }
    }
}

fn at(path: &Path) -> impl Fn(io::Error) -> Failure {
    |cause| Failure::Io(path.into(), cause)
}

/// What a clone holds or, after a dry run, would.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CloneReport {
    /// Whether nothing was made.
    pub dry_run: bool,
    /// Its data directory, as an absolute path.
    pub directory: String,
    /// Its cluster's ID, which is the node's.
    pub cluster_id: String,
    /// Whether the node has logins or ACLs, which the clone has only with the node's settings.
    pub guarded: bool,
    /// How many topics, without the internal ones.
    pub topics: usize,
    /// How many partitions they have.
    pub partitions: usize,
    /// The size of the files that it shares with the node.
    pub linked_bytes: u64,
    /// The size of the others.
    pub copied_bytes: u64,
    /// The failover of each mirror.
    pub mirrors: Vec<MirrorOutcome>,
    /// What it has below the node's log starts.
    pub undeleted: Vec<Undeleted>,
}

/// A directory that can take a clone: a new one, an empty one, or one whose clone was interrupted.
#[derive(Debug)]
pub struct CloneTarget {
    /// It is absolute, and has no symbolic link.
    path: PathBuf,
    exists: bool,
}

impl CloneTarget {
    /// Checks `path`, whose parent must exist, and changes nothing.
    pub fn new(path: &Path) -> Result<Self, CloneError> {
        let absolute = std::path::absolute(path).map_err(at(path))?;
        let exists = absolute.symlink_metadata().is_ok();
        let path = match absolute.parent().zip(absolute.file_name()).filter(|_| !exists) {
            Some((parent, name)) => parent.canonicalize().map_err(at(parent))?.join(name),
            None => absolute.canonicalize().map_err(at(path))?,
        };
        if exists && !path.is_dir() {
            return Err(Failure::Io(path, io::ErrorKind::NotADirectory.into()).into());
        }
        DataDirectory::check_vacant(&path).map_err(Failure::from)?;
        Ok(Self { path, exists })
    }

    /// Makes the clone from a node's answer to [`TakeSnapshot`](crate::admin::TakeSnapshot), or checks it
    /// if that was a dry run. If the snapshot has the hidden segments, their records are brought back.
    /// It blocks until it is done.
    pub fn fill(self, taken: TakenSnapshot) -> Result<CloneReport, CloneError> {
        Ok(off_runtime(|| self.try_fill(taken))?)
    }

    fn try_fill(self, taken: TakenSnapshot) -> Result<CloneReport, Failure> {
        let node = Path::new(&taken.directory);
        let cluster_id = find_node(node, &taken.cluster_id)?;
        let snapshot = taken.id.map(|id| Snapshot::take_over(node, id)).transpose();
        let snapshot = snapshot.map_err(|error| Failure::OutOfReach(error.to_string()))?;
        if self.path.starts_with(node) {
            return Err(Failure::Inside(self.path));
        }
        let mut report = CloneReport {
            dry_run: snapshot.is_none(),
            directory: self.path.display().to_string(),
            cluster_id: taken.cluster_id,
            guarded: taken.guarded,
            topics: taken.topics,
            partitions: taken.partitions,
            linked_bytes: 0,
            copied_bytes: 0,
            mirrors: taken.failovers,
            undeleted: taken.hidden,
        };
        let Some(snapshot) = snapshot else {
            let extent =
                Extent { sealed_bytes: taken.sealed_bytes, other_bytes: taken.active_bytes };
            return self.count_space(&mut report, extent, node, true).map(|()| report);
        };

        let mut config = NodeConfig::new(&Properties::default()).expect("the defaults are valid");
        config.directory.clone_from(&self.path);
        if !self.exists {
            fs::DirBuilder::new().mode(0o700).create(&self.path).map_err(at(&self.path))?;
        }
        let directory = DataDirectory::begin_clone(&self.path, cluster_id, config.segment_bytes)?;
        let build = || {
            // Whoever may not read the node's records may not read these.
            let mode = |path: &Path| path.metadata().map(|it| it.mode()).map_err(at(path));
            let narrower = fs::Permissions::from_mode(mode(node)? & mode(&self.path)? & 0o777);
            fs::set_permissions(&self.path, narrower).map_err(at(&self.path))?;
            let links = snapshot.can_link_into(&self.path);
            self.count_space(&mut report, snapshot.extent(), node, links)?;
            crash::point();
            snapshot.place_in(&self.path, links)?;
            directory.note_original(&taken.advertised)?;
            crash::point();
            take_writes(&directory, config, taken.with_hidden, &mut report)?;
            crash::point();
            Ok::<_, Failure>(directory.finish_clone()?)
        };
        build().map(|()| report).inspect_err(|_| {
            let _ = directory.abandon_clone();
            let _ = (!self.exists).then(|| fs::remove_dir(&self.path));
        })
    }

    /// Notes how much is linked and how much copied, and refuses if that leaves too little.
    fn count_space(
        &self,
        report: &mut CloneReport,
        extent: Extent,
        node: &Path,
        may_link: bool,
    ) -> Result<(), Failure> {
        let place = self.path.ancestors().find(|path| path.exists()).unwrap_or(&self.path);
        let device = |path: &Path| path.metadata().map(|it| it.dev()).map_err(at(path));
        let is_beside = device(place)? == device(node)?;
        report.linked_bytes = if is_beside && may_link { extent.sealed_bytes } else { 0 };
        report.copied_bytes = extent.sealed_bytes + extent.other_bytes - report.linked_bytes;
        let usage = disk::usage(place).map_err(at(place))?;
        let short = DataDirectory::short_below(&usage);
        let (needed, free, are) = match usage.free.checked_sub(short).filter(|_| is_beside) {
            Some(free) => (
                report.copied_bytes,
                free,
                "can be used before the node deletes hidden segments early",
            ),
            None => (report.copied_bytes + SPARE_BYTES, usage.free, "are free"),
        };
        (needed <= free).then_some(()).ok_or(Failure::Space {
            path: place.into(),
            needed,
            free,
            are,
        })
    }
}

/// Checks that the node which has answered is the one at `directory` on this machine.
fn find_node(directory: &Path, cluster_id: &str) -> Result<Id, Failure> {
    let found = DataDirectory::cluster_at(directory);
    let found = found.map_err(|error| Failure::OutOfReach(error.to_string()))?;
    found.filter(|found| found.to_string() == cluster_id).ok_or_else(|| {
        Failure::OutOfReach(format!("{} is not its directory here", directory.display()))
    })
}

/// Fails the clone over, and puts what has come of that in place of what the node has foreseen.
fn take_writes(
    directory: &DataDirectory,
    config: NodeConfig,
    undelete: bool,
    report: &mut CloneReport,
) -> Result<(), Failure> {
    let pool = Pool::new().map_err(at(directory.path()))?;
    let (clone, state) = Standalone::open(directory.clone(), pool.clone())?;
    let destination = clone.clone();
    let fail_over =
        async move || coordinator::fail_over_clone(config, pool, destination, state).await;
    let mut done = run_apart("kmirror-clone", fail_over).wait().map_err(at(directory.path()))??;
    done.iter_mut().zip(&report.mirrors).for_each(|(done, foreseen)| add_source(done, foreseen));
    report.mirrors = done;
    report.undeleted = if undelete { clone.undelete()? } else { Vec::new() };
    Ok(clone.close()?)
}

/// Adds what only the node knows: how far the source was, and how old the groups' offsets are.
fn add_source(done: &mut MirrorOutcome, foreseen: &MirrorOutcome) {
    let rows = foreseen.outcome.partitions.iter();
    let rows: HashMap<_, _> = rows.map(|row| ((&*row.topic, row.partition), row)).collect();
    for row in &mut done.outcome.partitions {
        let Some(known) = rows.get(&(&*row.topic, row.partition)) else { continue };
        let source_end =
            known.last_mirrored_offset.zip(known.known_lag).map(|(end, lag)| end + lag);
        row.known_lag =
            source_end.zip(row.last_mirrored_offset).map(|(end, own)| (end - own).max(0));
        row.last_contact_age_ms = known.last_contact_age_ms;
    }
    done.outcome.notes.clone_from(&foreseen.outcome.notes);
}
