//! The engine as a library. The fixtures are here, and the tests in the modules.

mod hosting;
mod reading;

use std::ops::Deref;

use kmirror_engine::admin::{AddTopicsToMirror, AdminCall, CreateMirror, RemoveTopicsFromMirror};
use kmirror_engine::{Address, KafkaClient, Node, NodeConfig, Properties, Reader, Wait};
use kmirror_harness::{PATIENCE, Scratch, Settings};

const MIRROR: &str = "embedded";

/// Waits for a future of the engine, but not for ever.
#[track_caller]
pub fn done<F: Future>(future: F) -> F::Output {
    future.wait_timeout(PATIENCE).expect("the engine answers in time")
}

pub fn config(home: &Scratch, settings: Settings) -> NodeConfig {
    let mut properties = Properties::from_iter([
        ("log.dirs", home.path().to_str().unwrap()),
        ("listeners", "127.0.0.1:0"),
        ("mirror.shards", "1"),
        ("mirror.metadata.refresh.interval.ms", "200"),
    ]);
    properties.extend(settings.iter().copied());
    NodeConfig::new(&properties).unwrap()
}

/// A node in this process.
struct Host {
    node: Node,
    home: Scratch,
}

impl Deref for Host {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Host {
    fn start(settings: Settings) -> Self {
        let home = Scratch::create();
        Self { node: Node::start(config(&home, settings), None).unwrap(), home }
    }

    /// With the topic `orders`, whose one partition has a batch for each of `values`.
    fn with_orders(values: &[&str]) -> Self {
        let host = Self::start(&[]);
        done(host.client().create_topic("orders", 1)).unwrap();
        host.write(values);
        host
    }

    fn listener(&self) -> Address {
        self.address().unwrap().into()
    }

    fn client(&self) -> KafkaClient {
        done(KafkaClient::connect(&self.listener())).unwrap()
    }

    fn write(&self, values: &[&str]) {
        let client = self.client();
        for &value in values {
            done(client.produce("orders", 0, [("key", value)])).unwrap();
        }
    }
}

#[track_caller]
pub fn call<C: AdminCall>(node: &Node, call: &C) -> C::Response {
    done(node.admin().call(call)).unwrap()
}

fn create(node: &Node, settings: Settings) {
    let config = settings.iter().copied().collect();
    call(node, &CreateMirror { mirror: MIRROR.into(), config, dry_run: false });
}

fn add(topics: &str) -> AddTopicsToMirror {
    AddTopicsToMirror::new(MIRROR, topics.parse().unwrap())
}

pub fn attach(node: &Node, source: impl ToString, topics: &str) {
    create(node, &[("bootstrap.servers", &source.to_string())]);
    call(node, &add(topics));
}

pub fn failover() -> RemoveTopicsFromMirror {
    RemoveTopicsFromMirror { mirror: MIRROR.into(), ..Default::default() }
}

/// Reads up to the offset `end`, and shows `visit` each record.
fn read_until(reader: &mut Reader, end: i64, mut visit: impl FnMut(kmirror_engine::Record<'_>)) {
    while reader.position() < Some(end) {
        for batch in done(reader.read()).unwrap().iter() {
            batch.records().unwrap().iter().for_each(|record| visit(record.unwrap()));
        }
    }
}

fn values_until(reader: &mut Reader, end: i64) -> Vec<String> {
    let mut values = Vec::new();
    read_until(reader, end, |it| values.push(String::from_utf8(it.value.unwrap().into()).unwrap()));
    values
}
