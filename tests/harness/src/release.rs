//! Kafka releases: their jars, fetched once with Maven, and the programs in them.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::run;

/// Flags for a JVM that should start quickly and stay small, at the cost of peak speed.
pub(crate) const LIGHT_JVM: [&str; 4] =
    ["-Xmx1g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"];

/// Other SLF4J bindings would compete with slf4j-simple, which needs no configuration file.
const OTHER_LOGGERS: &str = "slf4j-reload4j,slf4j-log4j12,log4j-slf4j-impl,log4j-slf4j2-impl";

/// A release of Apache Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// 2.8.2, on ZooKeeper.
    V2_8,
    /// 3.9.1, on KRaft.
    V3_9,
    /// 4.4.0.
    V4_4,
}

/// A stock command-line tool.
#[derive(Clone, Copy, Debug)]
pub enum Tool {
    /// `kafka-acls`.
    Acls,
    /// `kafka-configs`.
    Configs,
    /// `kafka-console-consumer`.
    ConsoleConsumer,
    /// `kafka-consumer-groups`.
    ConsumerGroups,
    /// `kafka-delete-records`.
    DeleteRecords,
    /// `kafka-dump-log`.
    DumpLog,
    /// `kafka-get-offsets`.
    GetOffsets,
    /// `kafka-producer-perf-test`.
    ProducerPerformance,
    /// `kafka-topics`.
    Topics,
}

impl Tool {
    /// The tool of [`Release::LATEST`], ready for its arguments and for [`run`].
    pub fn command(self) -> Command {
        let (class, flags): (_, &[_]) = match self {
            Self::Acls => ("AclCommand", &LIGHT_JVM),
            Self::Configs => ("ConfigCommand", &LIGHT_JVM),
            Self::ConsoleConsumer => ("consumer.ConsoleConsumer", &LIGHT_JVM),
            Self::ConsumerGroups => ("consumer.group.ConsumerGroupCommand", &LIGHT_JVM),
            Self::DeleteRecords => ("DeleteRecordsCommand", &LIGHT_JVM),
            Self::DumpLog => ("DumpLogSegments", &LIGHT_JVM),
            Self::GetOffsets => ("GetOffsetShell", &LIGHT_JVM),
            Self::ProducerPerformance => ("ProducerPerformance", &[]),
            Self::Topics => ("TopicCommand", &LIGHT_JVM),
        };
        let mut command = Release::LATEST.java(flags, "warn");
        command.arg(format!("org.apache.kafka.tools.{class}"));
        command
    }
}

impl Release {
    /// The release whose clients and tools the harness uses.
    pub const LATEST: Self = Self::V4_4;

    /// The full version number.
    pub fn version(self) -> &'static str {
        match self {
            Self::V2_8 => "2.8.2",
            Self::V3_9 => "3.9.1",
            Self::V4_4 => "4.4.0",
        }
    }

    /// The class path of the broker, clients and tools. The first use downloads them.
    pub fn classpath(self) -> String {
        let home = cache_dir().join(format!("kafka-{}", self.version()));
        let jars = home.join("jars");
        if !jars.exists() {
            self.fetch(&home, &jars);
        }
        format!("{}/*", jars.display())
    }

    /// A JVM with this release on its class path, ready for a class name and arguments.
    pub fn java(self, flags: &[impl AsRef<str>], log_level: &str) -> Command {
        let mut command = Command::new("java");
        command
            .env("CLASSPATH", self.classpath())
            .args(flags.iter().map(AsRef::as_ref))
            .arg(format!("-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}"))
            .arg("-Dorg.slf4j.simpleLogger.showDateTime=true");
        command
    }

    fn fetch(self, home: &Path, jars: &Path) {
        fs::create_dir_all(home).expect("create the jar cache");
        // One lock for all releases: Maven's local repository is not safe for two writers.
        let lock = File::create(cache_dir().join("lock")).expect("create the jar cache's lock");
        lock.lock().expect("lock the jar cache");
        if jars.exists() {
            return;
        }
        let pom = home.join("pom.xml");
        fs::write(&pom, include_str!("../java/pom.xml")).expect("write pom.xml");
        // The rename keeps an interrupted download from looking complete.
        let download = tempfile::tempdir_in(home).expect("create a download directory");
        run(Command::new("mvn")
            .args(["--batch-mode", "--quiet", "dependency:copy-dependencies", "--file"])
            .arg(pom)
            .arg(format!("-Dkafka.version={}", self.version()))
            .arg("-DincludeScope=runtime")
            .arg(format!("-DexcludeArtifactIds={OTHER_LOGGERS}"))
            .arg(format!("-DoutputDirectory={}", download.path().display())))
        .success();
        fs::rename(download.keep(), jars).expect("move the jars into the cache");
    }
}

fn cache_dir() -> PathBuf {
    let configured = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
    let default = || env::home_dir().expect("a home directory").join(".cache");
    configured.map_or_else(default, PathBuf::from).join("kmirror-harness")
}
