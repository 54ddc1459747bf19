//! The `kmirror` binary: a running node, and the commands that talk to it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde::Deserialize;

use crate::process::{Process, run_briefly, write_properties};
use crate::wait::wait_for;
use crate::{Client, Outcome, Port, Scratch};

/// One row of `kmirror describe --json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// The mirror's name.
    pub mirror: String,
    /// `None` in the single row of a mirror that has no partitions yet.
    pub topic: Option<String>,
    /// `None` likewise.
    pub partition: Option<i32>,
    /// The source's high watermark.
    pub source_offset: Option<i64>,
    /// The end of the copy.
    pub destination_offset: Option<i64>,
    /// The difference between the two.
    pub lag: Option<i64>,
    /// `MIRRORING`, `FAILED` and so on.
    pub state: Option<String>,
    /// What is wrong.
    pub error_message: Option<String>,
    /// What holds the copy back without being wrong.
    pub note: Option<String>,
    /// What the source deleted before it was copied.
    #[serde(default)]
    pub lost_ranges: Vec<LostRange>,
    /// How old the copy may be.
    pub recovery_point_age_ms: Option<u64>,
    /// How long ago the source last answered.
    pub last_contact_age_ms: Option<u64>,
}

/// Offsets that were never copied.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct LostRange {
    /// The first one lost.
    pub from: i64,
    /// Where the copy goes on.
    pub to: i64,
}

impl Status {
    /// Whether the state is `state`.
    pub fn is(&self, state: &str) -> bool {
        self.state.as_deref() == Some(state)
    }

    /// Whether there is an error and it holds `text`.
    pub fn error_has(&self, text: &str) -> bool {
        self.error_message.as_ref().is_some_and(|error| error.contains(text))
    }

    /// Whether there is a note and it holds `text`.
    pub fn note_has(&self, text: &str) -> bool {
        self.note.as_ref().is_some_and(|note| note.contains(text))
    }
}

/// The settings of a [`Node`].
pub struct NodeBuilder {
    binary: PathBuf,
    base_dir: PathBuf,
    listen: Option<String>,
    launcher: Vec<String>,
    arguments: Vec<String>,
    source_arguments: Vec<String>,
    mirror_config: Vec<(String, String)>,
}

impl NodeBuilder {
    /// Mirrors the topics that match `pattern` from the cluster at `address`.
    pub fn mirror(self, address: &str, pattern: &str) -> Self {
        let mut builder = self.mirror_all(address);
        builder.source_arguments.extend(["--topic", pattern].map(str::to_owned));
        builder
    }

    /// Mirrors every topic of the cluster at `address`.
    pub fn mirror_all(mut self, address: &str) -> Self {
        self.source_arguments = ["--source", address].map(str::to_owned).into();
        self
    }

    /// Passes `address` to `--listen` in place of a reserved port.
    pub fn listen(mut self, address: &str) -> Self {
        self.listen = Some(address.to_owned());
        self
    }

    /// Sets a node key.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.arguments.extend(["--override".to_owned(), format!("{key}={value}")]);
        self
    }

    /// Sets a mirror key.
    pub fn set_mirror(mut self, key: &str, value: &str) -> Self {
        self.mirror_config.push((key.to_owned(), value.to_owned()));
        self
    }

    /// Keeps the node's files under `directory` instead of the system's temporary directory.
    pub fn base_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.base_dir = directory.into();
        self
    }

    /// Starts the node through a program such as `taskset`, which must `exec` it.
    pub fn launcher(mut self, words: &[&str]) -> Self {
        self.launcher = words.iter().map(ToString::to_string).collect();
        self
    }

    /// Gives the node a file system of `mebibytes` to itself, which lasts until it stops.
    pub fn small_disk(self, mebibytes: u64) -> Self {
        let script = format!(r#"mount -t tmpfs -o size={mebibytes}m tmpfs {DISK} && exec "$@""#);
        self.launcher(&["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"])
    }

    /// Starts the node and waits until it listens.
    pub fn start(self) -> Node {
        let scratch = Scratch::create_in(&self.base_dir);
        std::fs::create_dir(scratch.path().join(DISK)).expect("create the node's directory");
        let port = Port::reserve();
        let address = self.listen.clone().unwrap_or_else(|| port.address().to_owned());
        let mut node = Node { process: None, address, _port: port, settings: self, scratch };
        node.start();
        node
    }
}

/// The parent of the data directory, relative to the node's working directory.
const DISK: &str = "disk";

/// A `kmirror run` process. It keeps its address and data across restarts.
pub struct Node {
    process: Option<Process>,
    address: String,
    _port: Port,
    settings: NodeBuilder,
    // Last, so that the log is still there when the process is dropped.
    scratch: Scratch,
}

impl Node {
    /// Describes a node that runs `binary`.
    pub fn builder(binary: impl AsRef<Path>) -> NodeBuilder {
        NodeBuilder {
            binary: std::path::absolute(binary).expect("a path to the binary"),
            base_dir: env::temp_dir(),
            listen: None,
            launcher: Vec::new(),
            arguments: Vec::new(),
            source_arguments: Vec::new(),
            mirror_config: Vec::new(),
        }
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// A new stock client of this node.
    pub fn client(&self) -> Client {
        Client::connect(self.address())
    }

    /// The ID of its process.
    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the node is running").pid()
    }

    /// Its `--data-dir`.
    pub fn data_dir(&self) -> PathBuf {
        self.scratch.path().join(DISK).join("data")
    }

    /// The directory of one of its partitions.
    pub fn partition_dir(&self, topic: &str, partition: i32) -> PathBuf {
        self.data_dir().join(format!("{topic}-{partition}"))
    }

    /// The root of its [`NodeBuilder::small_disk`], as seen from outside its mount namespace.
    pub fn disk(&self) -> PathBuf {
        format!("/proc/{}/cwd/{DISK}", self.pid()).into()
    }

    /// What it has logged since its last start.
    pub fn log(&self) -> String {
        self.process.as_ref().expect("the node is running").log()
    }

    /// Waits for a log line that holds `text`, and returns what follows `text` on it.
    pub fn wait_for_log(&mut self, text: &str) -> String {
        self.process.as_mut().expect("the node is running").wait_for_line(text)
    }

    /// Starts it again, with the same arguments.
    pub fn start(&mut self) {
        self.spawn();
        let rest = self.wait_for_log("listening on ");
        let is_address = |letter: &char| matches!(letter, '0'..='9' | '.' | ':');
        self.address = rest.chars().take_while(is_address).collect();
    }

    /// Starts it again, without `--source` from now on.
    pub fn start_without_source(&mut self) {
        self.settings.source_arguments.clear();
        self.settings.mirror_config.clear();
        self.start();
    }

    /// Starts it again without waiting for it to listen.
    pub fn spawn(&mut self) {
        assert!(self.process.is_none(), "the node is already running");
        let NodeBuilder { binary, launcher, arguments, source_arguments, mirror_config, .. } =
            &self.settings;
        let mut words = launcher.iter().map(Path::new).chain([binary.as_path()]);
        let mut command = Command::new(words.next().expect("there is at least the binary"));
        command.current_dir(self.scratch.path()).args(words);
        command.args(["run", "--listen", self.address(), "--data-dir"]).arg(self.data_dir());
        command.args(arguments).args(source_arguments);
        if !mirror_config.is_empty() {
            let path = self.scratch.path().join("mirror.properties");
            write_properties(&path, mirror_config);
            command.arg("--mirror-config").arg(path);
        }
        self.process = Some(Process::spawn(&mut command, self.scratch.path().join("node.log")));
    }

    /// Sends SIGTERM and asserts a clean exit.
    pub fn stop(&mut self) {
        self.stop_with(Signal::TERM);
    }

    /// Ends it with SIGKILL.
    pub fn kill(&mut self) {
        self.stop_with(Signal::KILL);
    }

    /// Sends `signal`. Asserts that nothing panicked and, unless it is SIGKILL, a clean exit.
    pub fn stop_with(&mut self, signal: Signal) {
        let mut process = self.process.take().expect("the node is running");
        let status = process.stop(signal);
        assert!(signal == Signal::KILL || status.success(), "the node ended with {status}");
        assert!(!process.log().contains("panicked"), "the node panicked");
    }

    /// Runs `kmirror ARGUMENTS --bootstrap-server <this node>`.
    pub fn command(&self, arguments: &[&str]) -> Outcome {
        let mut command = Command::new(&self.settings.binary);
        run_briefly(command.args(arguments).args(["--bootstrap-server", self.address()]))
    }

    /// The rows of `kmirror describe --json`.
    pub fn describe(&self) -> Vec<Status> {
        let json = self.command(&["describe", "--json"]).success();
        serde_json::from_str(&json).unwrap_or_else(|error| panic!("{error} in {json}"))
    }

    /// Waits until some row satisfies `accept`, and returns that row.
    #[track_caller]
    pub fn wait_for_row(&self, what: &str, accept: impl Fn(&Status) -> bool) -> Status {
        let rows = wait_for(what, || self.describe(), |rows| rows.iter().any(&accept));
        rows.into_iter().find(accept).expect("a row was accepted")
    }

    /// Waits until a partition's row satisfies `accept`, and returns that row.
    #[track_caller]
    pub fn wait_for_status(
        &self,
        topic: &str,
        partition: i32,
        accept: impl Fn(&Status) -> bool,
    ) -> Status {
        self.wait_for_row(&format!("the expected status of {topic}-{partition}"), |row| {
            row.topic.as_deref() == Some(topic) && row.partition == Some(partition) && accept(row)
        })
    }

    /// Waits until the copy of a partition ends exactly at `offset`.
    #[track_caller]
    pub fn wait_for_offset(&self, topic: &str, partition: i32, offset: i64) -> Status {
        self.wait_for_status(topic, partition, |row| row.destination_offset == Some(offset))
    }
}

impl Drop for Node {
    /// A panic in one of the node's tasks fails the test, even if the test saw no effect of it.
    fn drop(&mut self) {
        if self.process.is_some() && !std::thread::panicking() {
            self.kill();
        }
    }
}
