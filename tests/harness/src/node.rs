//! The `kmirror` binary as a running node.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use rustix::process::Signal;

use crate::process::{Process, run_briefly, write_properties};
use crate::{Client, Cluster, Outcome, Port, Scratch, wait_until};

/// The settings of a [`Node`].
pub struct NodeBuilder {
    binary: PathBuf,
    base_dir: PathBuf,
    listen: Option<String>,
    /// Each has a comma before it.
    listeners: String,
    /// The address of the cluster that it joins, and its own port for each listener of that.
    joined: Option<(String, Vec<(String, Port)>)>,
    launcher: Vec<String>,
    disk_mebibytes: Option<u64>,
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

    /// Adds a listener, `NAME://HOST:PORT`, beside the plaintext one.
    pub fn listener(mut self, entry: &str) -> Self {
        self.listeners += &format!(",{entry}");
        self
    }

    /// Has it join `cluster` as the broker `id`, on all of that cluster's listeners.
    pub fn join(self, cluster: &Cluster, id: i32) -> Self {
        self.join_on(cluster, id, &cluster.listener_names().collect::<Vec<_>>())
    }

    /// Like [`Self::join`], on the listeners with these `names` only.
    pub fn join_on(mut self, cluster: &Cluster, id: i32, names: &[&str]) -> Self {
        let ports: Vec<_> = names.iter().map(|&name| (name.to_owned(), Port::reserve())).collect();
        let listeners: Vec<_> =
            ports.iter().map(|(name, port)| format!("{name}://{}", port.address())).collect();
        self.joined = Some((cluster.address().to_owned(), ports));
        self.set("node.id", &id.to_string())
            .set("controller.quorum.bootstrap.servers", &cluster.controller_addresses())
            .set("listeners", &listeners.join(","))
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

    /// Gives the node a file system of `mebibytes` to itself, which outlasts its restarts.
    pub fn small_disk(mut self, mebibytes: u64) -> Self {
        self.disk_mebibytes = Some(mebibytes);
        self
    }

    /// Starts the node and waits until it listens.
    pub fn start(self) -> Node {
        let mut node = self.prepare();
        node.start();
        node
    }

    /// A node that has not been started, and whose data directory does not exist yet.
    pub fn prepare(mut self) -> Node {
        let scratch = Scratch::create_in(&self.base_dir);
        fs::create_dir(scratch.path().join(DISK)).expect("create the node's directory");
        let mount = self.disk_mebibytes.map(|mebibytes| mount_disk(scratch.path(), mebibytes));
        if let Some(mount) = &mount {
            let enter =
                format!("nsenter -t {} --user --mount --wd --preserve-credentials", mount.pid());
            self.launcher.splice(..0, enter.split(' ').map(str::to_owned));
        }
        let port = Port::reserve();
        let address = self.listen.clone().unwrap_or_else(|| port.address().to_owned());
        Node { process: None, mount, address, _port: port, settings: self, scratch }
    }
}

/// The parent of the data directory, relative to the node's working directory.
const DISK: &str = "disk";

/// Starts a process that does nothing but keep a mount namespace with a tmpfs in existence.
fn mount_disk(directory: &Path, mebibytes: u64) -> Process {
    let script = format!(
        "mount -t tmpfs -o size={mebibytes}m tmpfs {DISK} && echo mounted && exec sleep inf"
    );
    let mut command = Command::new("unshare");
    command.current_dir(directory).args(["--map-root-user", "--mount", "sh", "-c", &script]);
    let mut process = Process::spawn(&mut command, directory.join("mount.log"));
    process.wait_for_line("mounted");
    process
}

/// While it exists, a debug build counts the steps of a command down in it and aborts at 0.
const CRASH_FILE: &str = "crash-countdown";

/// A `kmirror run` process. It keeps its address and data across restarts.
pub struct Node {
    process: Option<Process>,
    mount: Option<Process>,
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
            listeners: String::new(),
            joined: None,
            launcher: Vec::new(),
            disk_mebibytes: None,
            arguments: Vec::new(),
            source_arguments: Vec::new(),
            mirror_config: Vec::new(),
        }
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// A new stock client of this node, or of the cluster that it has joined.
    pub fn client(&self) -> Client {
        Client::connect(
            self.settings.joined.as_ref().map_or(self.address(), |(cluster, _)| cluster),
        )
    }

    /// The address at which a joined node has one of its cluster's listeners.
    pub fn listener(&self, name: &str) -> &str {
        let mut ports = self.settings.joined.iter().flat_map(|(_, ports)| ports);
        ports.find(|(known, _)| known == name).expect("the cluster has that listener").1.address()
    }

    /// Sends a signal that it survives, such as SIGSTOP.
    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().expect("the node is running").signal(signal);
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
        let mount = self.mount.as_ref().expect("the node has a small disk");
        format!("/proc/{}/cwd/{DISK}", mount.pid()).into()
    }

    /// Takes all the space that is left on that disk, and returns the file that has it.
    pub fn fill_disk(&self) -> PathBuf {
        let ballast = self.disk().join("ballast");
        let mebibytes = self.settings.disk_mebibytes.expect("the node has a small disk");
        let error = fs::write(&ballast, vec![0; (mebibytes as usize) << 20]).err();
        assert_eq!(error.map(|error| error.kind()), Some(io::ErrorKind::StorageFull));
        ballast
    }

    /// Whether its process is there.
    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(Process::is_running)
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

    /// Starts it again, with `pattern` as its `--topic` from now on.
    pub fn start_with_pattern(&mut self, pattern: &str) {
        self.settings.source_arguments.truncate(2);
        self.settings.source_arguments.extend(["--topic", pattern].map(str::to_owned));
        self.start();
    }

    /// Kills it and starts it again.
    pub fn kill_and_start(&mut self) {
        self.kill();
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
        let listeners = format!("{}{}", self.address, self.settings.listeners);
        command.args(["run", "--listen", &listeners, "--data-dir"]).arg(self.data_dir());
        command.args(arguments).args(source_arguments);
        command.env("KMIRROR_CRASH_FILE", self.scratch.path().join(CRASH_FILE));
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

    /// Runs a command line, and has the node abort at that command's step number `step`.
    ///
    /// Returns whether it got that far. If so it is down, and otherwise the command has succeeded.
    #[track_caller]
    pub fn crash_during(&mut self, line: &str, step: usize) -> bool {
        self.crash_at(step);
        let outcome = self.ask(line);
        if fs::remove_file(self.scratch.path().join(CRASH_FILE)).is_ok() {
            outcome.success();
            return false;
        }
        self.wait_for_crash();
        true
    }

    /// Runs a command line, and does `act` while the node stands still at that command's step number
    /// `step`. Returns whether it got that far. The command may fail.
    pub fn hold_during(&self, line: &str, step: usize, act: impl FnOnce()) -> bool {
        let countdown = self.scratch.path().join(CRASH_FILE);
        fs::write(&countdown, format!("{step} hold")).expect("write the countdown");
        std::thread::scope(|scope| {
            let command = scope.spawn(|| self.ask(line));
            let is_held = || fs::read_to_string(&countdown).is_ok_and(|text| text == "held");
            wait_until("the step, or the command's end", || is_held() || command.is_finished());
            let was_held = is_held().then(act).is_some();
            fs::remove_file(&countdown).expect("end the countdown");
            was_held
        })
    }

    /// Has the node abort at step number `step` of whatever it does next.
    pub fn crash_at(&self, step: usize) {
        let countdown = self.scratch.path().join(CRASH_FILE);
        fs::write(countdown, step.to_string()).expect("write the countdown");
    }

    /// Waits for the abort that [`Self::crash_at`] has asked for.
    #[track_caller]
    pub fn wait_for_crash(&mut self) {
        let mut process = self.process.take().expect("the node was running");
        wait_until("the node to abort", || !process.is_running());
        assert!(!process.log().contains("panicked"), "the node panicked");
    }

    /// Runs `kmirror ARGUMENTS --bootstrap-server <this node>`.
    pub fn command(&self, arguments: &[&str]) -> Outcome {
        let mut command = Command::new(&self.settings.binary);
        run_briefly(command.args(arguments).args(["--bootstrap-server", self.address()]))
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
