//! The kmirror side: which binary runs, and how.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use kmirror_harness::Node;
use serde_json::Value;

use crate::kafka::Kafka;
use crate::topic::Topic;

#[derive(Clone, Copy, ValueEnum)]
pub enum Backend {
    #[value(name = "io_uring")]
    IoUring,
    Epoll,
}

/// One way to run kmirror.
pub struct Mirror {
    pub binary: PathBuf,
    pub backend: Backend,
    pub dir: PathBuf,
}

impl Mirror {
    pub fn name(&self) -> String {
        format!("kmirror {}", self.backend_name())
    }

    /// Starts a node with an empty directory. It begins to copy at once.
    pub fn start(&self, kafka: &Kafka, topic: &Topic) -> Node {
        let node = Node::builder(&self.binary)
            .base_dir(&self.dir)
            .set("mirror.io.backend", &self.backend_name());
        kafka.connect(node, topic).start()
    }

    fn backend_name(&self) -> String {
        self.backend.to_possible_value().expect("no backend is hidden").get_name().to_owned()
    }
}

/// Brings this workspace's release binary up to date and returns its path.
pub fn build() -> Result<PathBuf> {
    let output = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
        .args(["build", "--release", "--bin=kmirror", "--message-format=json-render-diagnostics"])
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
        .stderr(Stdio::inherit())
        .output()
        .context("running cargo; name a finished binary with --kmirror")?;
    ensure!(output.status.success(), "kmirror did not build");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    (messages.map_while(Result::ok))
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo named no executable")
}
