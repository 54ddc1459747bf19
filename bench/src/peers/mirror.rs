//! The kmirror side: which binary runs, and how.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use kmirror_harness::{Node, NodeBuilder};
use serde_json::Value;

use super::{Copier, Peer, Traffic};
use crate::kafka::Source;
use crate::options::Common;
use crate::topic::Topic;

#[derive(Clone, Copy, ValueEnum)]
pub enum Backend {
    #[value(name = "io_uring")]
    IoUring,
    Epoll,
}

/// One way to run kmirror.
#[derive(Clone)]
pub struct Mirror {
    pub name: String,
    pub dir: PathBuf,
    binary: PathBuf,
    settings: Vec<(String, String)>,
}

impl Mirror {
    /// One for each back end that `options` names.
    pub fn all(options: &Common, dir: &Path) -> Result<Vec<Self>> {
        let binary = options.kmirror.clone().map_or_else(build, Ok)?;
        ensure!(binary.is_file(), "there is no kmirror binary at {}", binary.display());
        let (name, settings) = ("kmirror".to_owned(), options.set.clone());
        let base = Self { name, dir: dir.to_owned(), binary, settings };
        let on = |backend: &Backend| {
            let backend = backend.to_possible_value().expect("no backend is hidden");
            base.with(backend.get_name(), "mirror.io.backend", backend.get_name())
        };
        Ok(options.backend.iter().map(on).collect())
    }

    /// The same with one more node setting.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.settings.push((key.to_owned(), value.to_owned()));
        self
    }

    /// As [`Mirror::set`], with `label` after its name.
    pub fn with(&self, label: &str, key: &str, value: &str) -> Self {
        Self { name: format!("{}, {label}", self.name), ..self.clone() }.set(key, value)
    }

    /// The same with its files under `dir`.
    pub fn under(&self, dir: &Path) -> Self {
        Self { dir: dir.to_owned(), ..self.clone() }
    }

    /// A node with an empty directory and no source.
    pub fn node(&self) -> NodeBuilder {
        let node = Node::builder(&self.binary).base_dir(&self.dir);
        self.settings.iter().fold(node, |node, (key, value)| node.set(key, value))
    }

    /// A node that begins to copy as soon as it starts.
    pub fn node_for(&self, source: &Source, pattern: &str) -> NodeBuilder {
        let node = self.node().mirror(&source.address, pattern);
        match &source.settings {
            None => node,
            // The file is passed on untouched, since it may hold escapes and secrets.
            Some(file) => {
                let script = r#"exec "$@" --mirror-config "$0""#;
                node.launcher(&["sh", "-c", script, &file.display().to_string()])
            }
        }
    }
}

impl Peer for Mirror {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn start(&self, source: &Source, topic: &Topic, _: Traffic) -> Result<Box<dyn Copier + '_>> {
        Ok(Box::new(self.node_for(source, &topic.name).start()))
    }
}

impl Copier for Node {
    fn address(&self) -> &str {
        self.address()
    }

    fn pid(&self) -> u32 {
        self.pid()
    }

    fn data_dir(&self) -> PathBuf {
        self.data_dir()
    }

    fn log(&self) -> String {
        self.log()
    }

    fn add(&mut self, topic: &Topic) -> Result<()> {
        self.change(&format!("add --mirror default --topic {}", topic.name));
        Ok(())
    }

    fn stop(&mut self) {
        self.stop();
    }
}

/// Brings this workspace's release binary up to date and returns its path.
fn build() -> Result<PathBuf> {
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
