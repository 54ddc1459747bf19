//! One of the demo's nodes.

use anyhow::Context;
use kmirror_engine::{Address, KafkaClient, Node, NodeConfig, Properties};
use tempfile::TempDir;

pub const TOPIC: &str = "orders";

/// A record, as a consumer sees it.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub offset: i64,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

/// A node on a free loopback port. Dropping it leaves nothing behind.
pub struct Site {
    pub address: Address,
    pub client: KafkaClient,
    pub node: Node,
    // Last, so that the node has stopped when its files go.
    directory: TempDir,
}

impl Site {
    pub async fn start() -> anyhow::Result<Self> {
        let directory = TempDir::with_prefix("kmirror-demo-")
            .context("cannot make a temporary directory; set TMPDIR")?;
        let path = directory.path().to_str().context("TMPDIR is not UTF-8")?;
        let settings = [("log.dirs", path), ("listeners", "127.0.0.1:0"), ("mirror.shards", "1")];
        let node = Node::start(NodeConfig::new(&Properties::from_iter(settings))?, None)?;
        let address = node.address().context("the node has no listener")?.into();
        Ok(Self { client: KafkaClient::connect(&address).await?, address, node, directory })
    }

    /// Stops the node and removes its files.
    pub fn stop(self) -> anyhow::Result<()> {
        self.node.stop()?;
        Ok(self.directory.close()?)
    }

    /// Sends `entries` as one batch, and returns the offset that the first has got.
    pub async fn produce(&self, partition: i32, entries: &[Entry]) -> anyhow::Result<i64> {
        let records = entries.iter().map(|entry| (&*entry.key, &*entry.value));
        Ok(self.client.produce(TOPIC, partition, records).await?)
    }

    /// The records of a partition, from the offset `from` to its end.
    pub async fn read(&self, partition: i32, from: i64) -> anyhow::Result<Vec<Entry>> {
        let (mut reader, mut entries) = (self.node.reader(TOPIC, partition)?, Vec::new());
        reader.seek(from);
        while reader.position() < reader.offsets().map(|offsets| offsets.end) {
            for batch in reader.read().await?.iter() {
                for record in batch.records()?.iter() {
                    let record = record?;
                    let [key, value] =
                        [record.key, record.value].map(|it| it.unwrap_or_default().to_vec());
                    entries.push(Entry { offset: record.offset, key, value });
                }
            }
        }
        Ok(entries)
    }
}
