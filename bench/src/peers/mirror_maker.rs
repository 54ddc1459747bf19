//! MirrorMaker 2 in its dedicated mode, tuned for speed, with a stock broker to write to.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kmirror_harness::{Scratch, Tool};

use super::{Copier, MIRROR_MAKER, Peer, Traffic};
use crate::java::Jvm;
use crate::kafka::{Kafka, Source};
use crate::topic::Topic;

/// `SOURCE` stands for the source's alias.
const SETTINGS: &str = "
clusters=SOURCE,copy
SOURCE->copy.enabled=true
replication.policy.class=org.apache.kafka.connect.mirror.IdentityReplicationPolicy

# Speed.
tasks.max=2
offset.lag.max=10000
SOURCE.consumer.max.poll.records=5000
SOURCE.consumer.receive.buffer.bytes=-1
copy.producer.batch.size=524288
copy.producer.send.buffer.bytes=-1

# It copies records and nothing else, and leaves the source as it is.
emit.heartbeats.enabled=false
emit.checkpoints.enabled=false
sync.topic.acls.enabled=false
offset-syncs.topic.location=target

# There is one broker.
replication.factor=1
checkpoints.topic.replication.factor=1
heartbeats.topic.replication.factor=1
offset-syncs.topic.replication.factor=1
config.storage.replication.factor=1
offset.storage.replication.factor=1
status.storage.replication.factor=1
offset.storage.partitions=1
status.storage.partitions=1
";

pub struct MirrorMaker {
    destination: Kafka,
    dir: PathBuf,
    launches: Cell<u32>,
}

impl MirrorMaker {
    pub fn new(dir: &Path) -> Result<Self> {
        Ok(Self { destination: Kafka::plain(dir)?, dir: dir.to_owned(), launches: Cell::new(0) })
    }

    fn launch(&self, source: &Source, topic: &Topic, traffic: Traffic) -> Result<Jvm> {
        topic.create(&self.destination.client(), &[]);
        // Its position is stored under the alias, so a new one starts from nothing.
        let alias = format!("source{}", self.launches.replace(self.launches.get() + 1));
        let linger_ms = if traffic == Traffic::Live { 0 } else { 50 };
        let mut lines = vec![
            SETTINGS.replace("SOURCE", &alias),
            format!("{alias}.bootstrap.servers={}", source.address),
            format!("{alias}->copy.topics={}", topic.name),
            format!("copy.bootstrap.servers={}", self.destination.broker().address()),
            format!("copy.producer.linger.ms={linger_ms}"),
            format!("copy.producer.compression.type={}", topic.codec),
        ];
        if let Some(file) = &source.settings {
            lines.extend(fs::read_to_string(file)?.lines().map(|line| format!("{alias}.{line}")));
        }
        let home = Scratch::create_in(&self.dir);
        let path = home.path().join("mm2.properties");
        fs::write(&path, lines.join("\n"))?;
        Jvm::spawn(Tool::MirrorMaker.command().arg(path), home)
    }
}

impl Peer for MirrorMaker {
    fn name(&self) -> String {
        MIRROR_MAKER.to_owned()
    }

    fn start(
        &self,
        source: &Source,
        topic: &Topic,
        traffic: Traffic,
    ) -> Result<Box<dyn Copier + '_>> {
        let workers = vec![(topic.name.clone(), self.launch(source, topic, traffic)?)];
        Ok(Box::new(Running { peer: self, source: source.clone(), workers }))
    }

    fn is_exact(&self) -> bool {
        false
    }
}

struct Running<'a> {
    peer: &'a MirrorMaker,
    source: Source,
    /// A process for each topic.
    workers: Vec<(String, Jvm)>,
}

impl Copier for Running<'_> {
    fn address(&self) -> &str {
        self.peer.destination.broker().address()
    }

    fn pid(&self) -> u32 {
        self.workers[0].1.pid()
    }

    fn broker_pid(&self) -> Option<u32> {
        Some(self.peer.destination.broker().pid())
    }

    fn data_dir(&self) -> PathBuf {
        self.peer.destination.broker().data_dir()
    }

    fn log(&self) -> String {
        self.workers.iter().map(|(_, worker)| worker.log()).collect()
    }

    /// One process would restart its tasks for the new topic, and queue live records behind the
    /// backlog. A second is the best that an operator can do for it.
    fn add(&mut self, topic: &Topic) -> Result<()> {
        let worker = self.peer.launch(&self.source, topic, Traffic::Backlog)?;
        self.workers.push((topic.name.clone(), worker));
        Ok(())
    }

    fn stop(&mut self) {
        self.workers.iter_mut().for_each(|(_, worker)| worker.kill());
    }

    fn remove(mut self: Box<Self>) -> Result<()> {
        self.stop();
        self.workers.iter().for_each(|(topic, _)| self.peer.destination.delete(topic));
        Ok(())
    }
}
