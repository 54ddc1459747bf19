//! Kafka releases: their jars, fetched once with Maven, and the programs in them.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::archive;
use crate::process::run;

/// Flags for a JVM that should start quickly and stay small, at the cost of peak speed.
pub(crate) const LIGHT_JVM: [&str; 4] =
    ["-Xmx1g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"];

/// The flags of `connect-mirror-maker.sh`.
const MIRROR_MAKER_JVM: [&str; 5] = [
    "-Xms256m",
    "-Xmx2g",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
];

const POM: &str = include_str!("../java/pom.xml");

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
    /// `connect-mirror-maker`, of [`Tool::MIRROR_MAKER_VERSION`].
    MirrorMaker,
    /// `kafka-topics`.
    Topics,
}

impl Tool {
    /// The release that [`Tool::MirrorMaker`] comes from. The others are of [`Release::LATEST`].
    pub const MIRROR_MAKER_VERSION: &str = "4.1.0";

    /// The tool, ready for its arguments and for [`run`].
    pub fn command(self) -> Command {
        let class = match self {
            Self::Acls => "AclCommand",
            Self::Configs => "ConfigCommand",
            Self::ConsoleConsumer => "consumer.ConsoleConsumer",
            Self::ConsumerGroups => "consumer.group.ConsumerGroupCommand",
            Self::DeleteRecords => "DeleteRecordsCommand",
            Self::DumpLog => "DumpLogSegments",
            Self::GetOffsets => "GetOffsetShell",
            Self::MirrorMaker => return mirror_maker(),
            Self::Topics => "TopicCommand",
        };
        let mut command = Release::LATEST.java(&LIGHT_JVM, "warn");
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
        classpath("kafka", self.version(), POM)
    }

    /// A JVM with this release on its class path, ready for a class name and arguments.
    pub fn java(self, flags: &[impl AsRef<str>], log_level: &str) -> Command {
        let mut command = java(&self.classpath(), flags, log_level);
        if let Some(path) = archive::find().filter(|_| self == Self::LATEST) {
            // A JVM that it does not suit goes on without it.
            command.arg(format!("-XX:SharedArchiveFile={}", path.display()));
            command.arg("-Xlog:cds*=off,aot*=off");
        }
        command
    }
}

fn mirror_maker() -> Command {
    // It needs the same jars as a broker, with Connect's in place of the broker's own.
    let pom = POM.replace("kafka_2.13", "connect-mirror");
    let classpath = classpath("mirror-maker", Tool::MIRROR_MAKER_VERSION, &pom);
    let mut command = java(&classpath, &MIRROR_MAKER_JVM, "warn");
    command.arg("org.apache.kafka.connect.mirror.MirrorMaker");
    command
}

fn java(classpath: &str, flags: &[impl AsRef<str>], log_level: &str) -> Command {
    let mut command = Command::new("java");
    command
        .env("CLASSPATH", classpath)
        .args(flags.iter().map(AsRef::as_ref))
        // Kafka's codecs need both, and a warning would be taken for a tool's complaint.
        .args(["--enable-native-access=ALL-UNNAMED", "--sun-misc-unsafe-memory-access=allow"])
        .arg(format!("-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}"))
        .arg("-Dorg.slf4j.simpleLogger.showDateTime=true");
    command
}

/// The jars that `pom` names, which are cached under `name` and `version`.
fn classpath(name: &str, version: &str, pom: &str) -> String {
    let home = cache_dir().join(format!("{name}-{version}"));
    let jars = home.join("jars");
    if !jars.exists() {
        fetch(version, pom, &home, &jars);
    }
    format!("{}/*", jars.display())
}

fn fetch(version: &str, pom: &str, home: &Path, jars: &Path) {
    fs::create_dir_all(home).expect("create the jar cache");
    // One lock for all releases: Maven's local repository is not safe for two writers.
    let lock = File::create(cache_dir().join("lock")).expect("create the jar cache's lock");
    lock.lock().expect("lock the jar cache");
    if jars.exists() {
        return;
    }
    let pom_path = home.join("pom.xml");
    fs::write(&pom_path, pom).expect("write pom.xml");
    // The rename keeps an interrupted download from looking complete.
    let download = tempfile::tempdir_in(home).expect("create a download directory");
    run(Command::new("mvn")
        .args(["--batch-mode", "--quiet", "dependency:copy-dependencies", "--file"])
        .arg(pom_path)
        .arg(format!("-Dkafka.version={version}"))
        .arg("-DincludeScope=runtime")
        .arg(format!("-DexcludeArtifactIds={OTHER_LOGGERS}"))
        .arg(format!("-DoutputDirectory={}", download.path().display())))
    .success();
    fs::rename(download.keep(), jars).expect("move the jars into the cache");
}

pub(crate) fn cache_dir() -> PathBuf {
    let configured = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
    let default = || env::home_dir().expect("a home directory").join(".cache");
    configured.map_or_else(default, PathBuf::from).join("kmirror-harness")
}
