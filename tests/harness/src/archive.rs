//! The classes of the latest Kafka in the JVM's own format, which halves the time that a broker or a
//! tool takes to start. It is made once for each JDK, from what a broker is seen to load.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Once};

use crate::process::run;
use crate::release::{LIGHT_JVM, cache_dir};
use crate::{Cluster, Isolation, Release};

static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    let jdk = crc32c::crc32c(run(Command::new("java").arg("--version")).success().as_bytes());
    cache_dir().join(format!("kafka-{}-{jdk:08x}.jsa", Release::LATEST.version()))
});

/// Where it is, if it has been made.
pub(crate) fn find() -> Option<&'static Path> {
    PATH.exists().then_some(&PATH)
}

pub(crate) fn ensure() {
    static MADE: Once = Once::new();
    MADE.call_once_force(|_| find().map_or_else(make, drop));
}

fn make() {
    let mut dump = Release::LATEST.java(&LIGHT_JVM, "warn");
    // The rename keeps a part of it from being taken for the whole.
    let work = tempfile::tempdir_in(cache_dir()).expect("create a directory in the cache");
    let [list, made] = ["classes", "archive"].map(|name| work.path().join(name));
    let listing = format!("-XX:DumpLoadedClassList={}", list.display());
    let flags = [&LIGHT_JVM[..], &[&listing]].concat();
    let mut kafka = Cluster::builder(Release::LATEST).jvm_flags(&flags).launch();
    let client = kafka.client();
    client.create_topic("sample", 1, &[]);
    client.fill("sample", 10, 10);
    client.read("sample", 0, Isolation::Committed);
    client.commit("sample", "sample", 1);
    kafka.broker_mut(1).stop();
    dump.args(["-Xshare:dump", &format!("-XX:SharedClassListFile={}", list.display())]);
    run(dump.arg(format!("-XX:SharedArchiveFile={}", made.display()))).success();
    fs::rename(made, &*PATH).expect("move the class archive into the cache");
}
