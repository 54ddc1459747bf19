//! Stock Kafka on what `kmirror export` has written.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Signal;

use crate::process::{Process, run};
use crate::release::LIGHT_JVM;
use crate::{Release, Scratch, Settings};

const STARTED: &str = "Kafka Server started";

/// A broker that runs on an exported `server.properties` as it is, and those that join it.
pub struct ExportedKafka {
    brokers: Vec<Process>,
    release: Release,
    properties: PathBuf,
    // Last, so that the logs are still there when the processes are dropped.
    scratch: Scratch,
}

impl ExportedKafka {
    /// Starts `release` on the data directory of a node, and waits until it serves.
    pub fn start(release: Release, data_dir: &Path) -> Self {
        let properties = data_dir.join("server.properties");
        let mut kafka =
            Self { brokers: Vec::new(), release, properties, scratch: Scratch::create() };
        kafka.spawn(kafka.properties.clone());
        kafka
    }

    /// Formats and starts broker 2, on a copy of the file in which `changes` are made.
    pub fn add_broker(&mut self, cluster_id: &str, changes: Settings) {
        let data_dir = self.scratch.path().join("second").display().to_string();
        let identity = [("node.id", "2"), ("process.roles", "broker"), ("log.dirs", &data_dir)];
        let mut text = fs::read_to_string(&self.properties).expect("read the exported settings");
        text.extend(identity.iter().chain(changes).map(|(key, value)| format!("{key}={value}\n")));
        let path = self.scratch.path().join("second.properties");
        fs::write(&path, text).expect("write a properties file");
        let format = ["kafka.tools.StorageTool", "format", "--cluster-id", cluster_id, "--config"];
        run(self.release.java(&LIGHT_JVM, "warn").args(format).arg(&path)).success();
        self.spawn(path);
    }

    /// Kills the first broker, which must be the only one, and starts it again.
    pub fn kill_and_start(&mut self) {
        self.brokers.pop().expect("there is a broker").stop(Signal::KILL);
        self.spawn(self.properties.clone());
    }

    fn spawn(&mut self, properties: PathBuf) {
        let mut command = self.release.java(&LIGHT_JVM, "info");
        let log = self.scratch.path().join(format!("broker-{}.log", self.brokers.len() + 1));
        let mut process = Process::spawn(command.arg("kafka.Kafka").arg(properties), log);
        process.wait_for_line(STARTED);
        self.brokers.push(process);
    }
}
