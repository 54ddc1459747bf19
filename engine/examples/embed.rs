//! Mirrors topics into this process, reads their first records, and fails over.
//!
//! ```sh
//! cargo run -p kmirror-engine --example embed                          # a second node is the source
//! cargo run -p kmirror-engine --example embed -- localhost:9092 orders # a cluster, and a pattern
//! ```
//!
//! It changes nothing on a source, and its copy is in a temporary directory.

use std::error::Error;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use kmirror_engine::admin::{AddTopicsToMirror, CreateMirror, RemoveTopicsFromMirror};
use kmirror_engine::{KafkaClient, Node, NodeConfig, Properties, Reader, StateWatcher, Wait};
use tempfile::TempDir;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MIRROR: &str = "example";
const PARTITIONS_SHOWN: usize = 3;
const RECORDS_SHOWN: usize = 3;
/// How long to wait for records, in all.
const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    run(arguments.next(), arguments.next(), &mut io::stdout())
}

fn run(source: Option<String>, topics: Option<String>, out: &mut impl Write) -> Result<()> {
    let (source, _sample) = match source {
        Some(address) => (address, None),
        None => start_sample().map(|(address, node)| (address, Some(node)))?,
    };

    // A node that only this process can reach.
    let directory = TempDir::new()?;
    let node = Node::start(config(&directory)?.without_listeners(), None)?;
    let (admin, mut states) = (node.admin(), node.watch_states());

    // The calls that `kmirror create` and `kmirror add` make. Async code would `.await` them.
    let config = Properties::from_iter([("bootstrap.servers", source)]);
    admin.call(&CreateMirror { mirror: MIRROR.into(), config, dry_run: false }).wait()?;
    let add = AddTopicsToMirror::new(MIRROR, topics.as_deref().unwrap_or(".*").parse()?);
    let added = admin.call(&add).wait()?;
    show_changes(&mut states, out)?;

    let deadline = Instant::now() + PATIENCE;
    for row in added.partitions.iter().take(PARTITIONS_SHOWN) {
        writeln!(out, "{}-{} starts with:", row.topic, row.partition)?;
        show_records(node.reader(&row.topic, row.partition)?, deadline, out)?;
    }

    admin.call(&RemoveTopicsFromMirror { mirror: MIRROR.into(), ..Default::default() }).wait()?;
    show_changes(&mut states, out)?;
    Ok(node.stop()?)
}

fn config(directory: &TempDir) -> Result<NodeConfig> {
    let path = directory.path().to_str().ok_or("TMPDIR is not UTF-8")?;
    let settings = [("log.dirs", path), ("listeners", "127.0.0.1:0"), ("mirror.shards", "1")];
    Ok(NodeConfig::new(&Properties::from_iter(settings))?)
}

/// Prints the changes so far, without waiting for more.
fn show_changes(states: &mut StateWatcher, out: &mut impl Write) -> Result<()> {
    while let Some(change) = states.changed().wait_timeout(Duration::ZERO).flatten() {
        writeln!(out, "{}-{} is {}", change.topic, change.partition, change.state)?;
    }
    Ok(())
}

fn show_records(mut reader: Reader, deadline: Instant, out: &mut impl Write) -> Result<()> {
    let mut left = RECORDS_SHOWN;
    while left > 0 {
        let patience = deadline.saturating_duration_since(Instant::now());
        let Some(batches) = reader.read().wait_timeout(patience).transpose()? else { break };
        for batch in batches.iter() {
            for record in batch.records()?.iter().take(left) {
                // The key and the value are borrowed from the log's pages, unless they are compressed.
                let record = record?;
                let [key, value] =
                    [record.key, record.value].map(|it| it.unwrap_or_default().escape_ascii());
                writeln!(out, "  {}: {key} = {value}", record.offset)?;
                left -= 1;
            }
        }
    }
    Ok(())
}

/// A node with a few records, and its address.
fn start_sample() -> Result<(String, (Node, TempDir))> {
    let directory = TempDir::new()?;
    let node = Node::start(config(&directory)?, None)?;
    let address = node.address().ok_or("the node has no listener")?;
    let client = KafkaClient::connect(&address.into()).wait()?;
    client.create_topic("orders", 1).wait()?;
    client.produce("orders", 0, [("ada", "tea"), ("bo", "rice"), ("cy", "figs")]).wait()?;
    Ok((address.to_string(), (node, directory)))
}

#[test]
fn it_mirrors_its_own_source_or_one_that_it_is_given() -> Result<()> {
    let (address, _sample) = start_sample()?;
    for source in [None, Some(address)] {
        let mut out = Vec::new();
        run(source, None, &mut out)?;
        assert_eq!(
            String::from_utf8(out)?,
            "orders-0 is MIRRORING\norders-0 starts with:\n  0: ada = tea\n  1: bo = rice\n  \
             2: cy = figs\norders-0 is STOPPED\n"
        );
    }
    Ok(())
}
