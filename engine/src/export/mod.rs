//! Turns a stopped standalone node into a one-broker Kafka cluster.
//!
//! Kafka gets a directory of its own inside the node's, since it refuses to start beside anything
//! that is not a partition. That is built from hard links while the node's files stay as they are. One
//! write to `kmirror.json` then decides: before it a node still starts, and after it only
//! steps that can be repeated are left.

mod bootstrap;
mod error;
mod groups;
mod listeners;
mod partition;
mod plan;
mod settings;
mod topic_config;

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub use error::ExportError;
use error::{Failure, at};
use kmirror_io::{Pool, disk, off_runtime};
use plan::Plan;

use crate::config::{Address, NodeConfig, Properties};
use crate::crash;
use crate::destination::Standalone;
use crate::log::DataDirectory;

/// Kafka's `log.dirs`, inside the node's directory.
const KAFKA_DIRECTORY: &str = "kafka";
const PROPERTIES_FILE: &str = "server.properties";

/// What to export, and how Kafka is to be reached.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The node's settings. They name the directory, and Kafka takes over their listeners.
    pub node: Properties,
    /// Where the controller listens, if not on loopback at the port after the first listener's.
    pub controller_listen: Option<Address>,
    /// Likewise for other brokers, which have a listener of their own if clients need a login or TLS.
    pub replication_listen: Option<Address>,
    /// Checks everything and exports nothing.
    pub dry_run: bool,
}

/// What has come of an export.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The file to start Kafka with.
    pub properties: PathBuf,
    /// `None` if the directory had been exported before, with the options of that time.
    pub summary: Option<Summary>,
}

/// What Kafka gets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The cluster's ID, which is the node's.
    pub cluster_id: String,
    /// How many topics, without the internal ones.
    pub topics: usize,
    /// How many partitions they have.
    pub partitions: usize,
    /// The size of their segments.
    pub bytes: u64,
    /// How many groups have offsets.
    pub groups: usize,
    /// How many ACLs.
    pub acls: usize,
    /// How many SCRAM users.
    pub users: usize,
    /// Each as `NAME://HOST:PORT`.
    pub listeners: Vec<String>,
    /// What will differ from the node.
    pub notes: Vec<String>,
}

/// Exports the directory of a stopped node, or finishes an export that was interrupted. It reads
/// every segment, and blocks until it is done. Do not call it from async code.
pub fn export(options: &Options) -> Result<Outcome, ExportError> {
    Ok(off_runtime(|| run(options))?)
}

fn run(options: &Options) -> Result<Outcome, Failure> {
    let config = NodeConfig::new(&options.node)?;
    let mut directory = DataDirectory::open_to_export(&config.directory, config.segment_bytes)?;
    let mut summary = None;
    if !directory.is_exported() {
        if config.join.is_some() || !Standalone::has_run_in(&directory) {
            return Err(Failure::Joined(directory.path().into()));
        }
        let taken = [KAFKA_DIRECTORY, PROPERTIES_FILE].map(|name| directory.path().join(name));
        if let Some(path) = taken.into_iter().find(|path| path.symlink_metadata().is_ok()) {
            return Err(Failure::InTheWay(path));
        }
        let pool = Pool::new().map_err(at("start threads for", directory.path()))?;
        let (node, state) = Standalone::open(directory.clone(), pool)?;
        let plan = Plan::new(options, &config, &directory, &node, &state)?;
        check_space(&plan, &directory)?;
        if !options.dry_run {
            directory.release_reserve();
            node.close()?;
            stage(&plan, &directory).inspect_err(|_| _ = directory.clear_staging())?;
            crash::point();
            directory.mark_exported()?;
        }
        summary = Some(plan.summary);
    }
    if !options.dry_run {
        finish(&directory)?;
    }
    Ok(Outcome { properties: directory.path().join(PROPERTIES_FILE), summary })
}

/// Segments that a clone shares have to be copied, on a disk that its node or the clone needs too.
fn check_space(plan: &Plan, directory: &DataDirectory) -> Result<(), Failure> {
    let needed: u64 = plan.partitions.iter().map(|partition| partition.shared_bytes).sum();
    let usage = disk::usage(directory.path()).map_err(at("measure", directory.path()))?;
    let spare = usage.free - DataDirectory::short_below(&usage).min(usage.free / 2);
    if needed <= spare { Ok(()) } else { Err(Failure::Shared { needed, spare }) }
}

/// Builds Kafka's directory under another name, durably.
fn stage(plan: &Plan, directory: &DataDirectory) -> Result<(), Failure> {
    let staging = directory.staging();
    directory.clear_staging()?;
    // Kafka's metadata holds the users' keys.
    DirBuilder::new().mode(0o700).create(&staging).map_err(at("create", &staging))?;
    for partition in &plan.partitions {
        crash::point();
        partition.stage(&staging)?;
    }
    for (name, contents) in &plan.files {
        crash::point();
        let path = staging.join(name);
        disk::replace_private(&path, contents).map_err(at("write", &path))?;
    }
    disk::sync_file_system(&staging).map_err(at("sync", &staging))
}

/// `server.properties` appears last, so Kafka cannot be started too early.
fn finish(directory: &DataDirectory) -> Result<(), Failure> {
    let (staging, kafka) = (directory.staging(), directory.path().join(KAFKA_DIRECTORY));
    if staging.exists() {
        for entry in fs::read_dir(&staging).map_err(at("list", &staging))? {
            let path = entry.map_err(at("list", &staging))?.path();
            if path.is_dir() {
                crash::point();
                directory.release_segments(&path)?;
            }
        }
        directory.remove_reserve()?;
        disk::sync_file_system(&staging).map_err(at("sync", &staging))?;
        rename(&staging, &kafka, directory)?;
    }
    let (staged, properties) =
        (kafka.join(PROPERTIES_FILE), directory.path().join(PROPERTIES_FILE));
    match (properties.exists(), staged.exists()) {
        (true, _) => Ok(()),
        (false, true) => rename(&staged, &properties, directory),
        (false, false) => Err(Failure::Gone(properties)),
    }
}

fn rename(from: &Path, to: &Path, directory: &DataDirectory) -> Result<(), Failure> {
    crash::point();
    fs::rename(from, to).and_then(|()| disk::sync(directory.path())).map_err(at("create", to))
}
