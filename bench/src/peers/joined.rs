//! A node that has joined a cluster of one stock broker, which keeps the copy.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use kmirror_harness::{Node, Scratch};

use super::{Copier, Mirror, Peer, Traffic};
use crate::kafka::{Kafka, Source};
use crate::topic::Topic;

const NODE_ID: i32 = 900;

pub struct Joined {
    mirror: Mirror,
    destination: Kafka,
    launches: Cell<u32>,
}

impl Joined {
    pub fn new(mirror: Mirror) -> Result<Self> {
        Ok(Self { destination: Kafka::plain(&mirror.dir)?, mirror, launches: Cell::new(0) })
    }

    /// Starts a node, and has it copy `topic`.
    pub fn launch(&self, source: &Source, topic: &Topic) -> Result<Running<'_>> {
        // The cluster remembers its mirrors, so a copy from nothing needs a new name.
        let name = format!("run{}", self.launches.replace(self.launches.get() + 1));
        let node = self.mirror.node().join(&self.destination.cluster, NODE_ID).start();
        let scratch = Scratch::create_in(&self.mirror.dir);
        let path = scratch.path().join("mirror.properties");
        let settings = source.settings.as_ref().map(fs::read_to_string).transpose()?;
        let address = &source.address;
        fs::write(&path, format!("{}\nbootstrap.servers={address}", settings.unwrap_or_default()))?;
        node.command(&["create", "--mirror", &name, "--mirror-config", &path.to_string_lossy()])
            .success();
        let mut running = Running { destination: &self.destination, node, name, topics: vec![] };
        running.add(topic)?;
        Ok(running)
    }
}

impl Peer for Joined {
    fn name(&self) -> String {
        format!("{}, joined", self.mirror.name)
    }

    fn start(&self, source: &Source, topic: &Topic, _: Traffic) -> Result<Box<dyn Copier + '_>> {
        Ok(Box::new(self.launch(source, topic)?))
    }
}

pub struct Running<'a> {
    destination: &'a Kafka,
    pub node: Node,
    /// The mirror's.
    pub name: String,
    topics: Vec<String>,
}

impl Copier for Running<'_> {
    fn address(&self) -> &str {
        self.destination.broker().address()
    }

    fn pid(&self) -> u32 {
        self.node.pid()
    }

    fn broker_pid(&self) -> Option<u32> {
        Some(self.destination.broker().pid())
    }

    fn data_dir(&self) -> PathBuf {
        self.destination.broker().data_dir()
    }

    fn log(&self) -> String {
        self.node.log()
    }

    fn add(&mut self, topic: &Topic) -> Result<()> {
        self.topics.push(topic.name.clone());
        self.node.change(&format!("add --mirror {} --topic {}", self.name, topic.name));
        Ok(())
    }

    fn remove(mut self: Box<Self>) -> Result<()> {
        self.node.change(&format!("failover --mirror {} --all", self.name));
        self.node.ask(&format!("delete --mirror {}", self.name)).success();
        self.node.stop();
        self.topics.iter().for_each(|topic| self.destination.delete(topic));
        Ok(())
    }
}
