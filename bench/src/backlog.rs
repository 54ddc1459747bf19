//! Loads the source, then times each peer as it drains the backlog.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use kmirror_harness::Wire;

use crate::bench::{Bench, Contender, contender};
use crate::contents::{Contents, level_the_field};
use crate::figure::{GIB, Reading};
use crate::kafka::{Kafka, Source};
use crate::peers::{Copier, Peer, Traffic};
use crate::replay::Replay;
use crate::report::Table;
use crate::topic::Topic;
use crate::window::Recording;
use crate::workload::Shape;

/// A loaded topic that nobody writes to any more.
pub struct Backlog {
    pub source: Source,
    pub topic: Topic,
    pub contents: Contents,
    pub dirs: Vec<PathBuf>,
    /// The end of its title.
    route: String,
    _replay: Option<Replay>,
}

impl Backlog {
    /// Fills a new topic with `shape` at the scale that was asked for.
    pub fn load(bench: &Bench, kafka: &Kafka, shape: Shape) -> Result<Self> {
        let shape = shape.scaled(bench.options.scale);
        eprintln!("loading {} records into {}", shape.records, shape.name);
        let topic = Topic::of(&shape);
        topic.create(&kafka.client(), &[]);
        bench.clients.load(kafka.broker().address(), &shape, "all");
        let dirs = topic.dirs(&kafka.broker().data_dir());
        let contents = Contents::read(&dirs);
        let (found, sent) = (contents.records, shape.records);
        ensure!(found == sent, "the source holds {found} of {sent} records");
        let route = kafka.route.describe();
        Ok(Self { source: kafka.source(), topic, contents, dirs, route, _replay: None })
    }

    /// Fills only one partition of `shape`, and has a [`Replay`] serve it as all of them.
    pub fn replay(bench: &Bench, kafka: &Kafka, shape: Shape) -> Result<Self> {
        let topic = Topic::of(&shape);
        let records = shape.records.div_ceil(shape.partitions as u64);
        let one = Self::load(bench, kafka, Shape { partitions: 1, records, ..shape })?;
        let replay = Replay::start(&one.dirs[0], &topic)?;
        let dirs = vec![one.dirs[0].clone(); topic.active as usize];
        let (source, contents, route) =
            (replay.source(), Contents::read(&dirs), ", replayed".into());
        Ok(Self { source, topic, contents, dirs, route, _replay: Some(replay) })
    }

    /// What it is, for a table's title.
    pub fn describe(&self) -> String {
        let Topic { name, partitions, .. } = &self.topic;
        let Contents { bytes, records, batches, .. } = self.contents;
        let (gib, a_batch) = (bytes as f64 / GIB, records / batches);
        let route = &self.route;
        format!(
            "{name}: {gib:.2} GiB in {partitions} partitions, {a_batch} record(s) a batch{route}"
        )
    }

    pub fn contender<'a>(&'a self, peer: &'a dyn Peer) -> Contender<'a> {
        contender(peer.name(), move || self.measure(peer))
    }

    /// Has `peers` copy it in turn.
    pub fn race(&self, bench: &Bench, peers: &[Box<dyn Peer + '_>]) -> Result<Table> {
        let contenders: Vec<_> = peers.iter().map(|peer| self.contender(&**peer)).collect();
        bench.warm_rounds(format!("Copying {}", self.describe()), &contenders)
    }

    /// Asks `copier` for the share that it has, at each call.
    pub fn progress<'a>(&'a self, copier: &dyn Copier) -> impl FnMut() -> f64 + use<'a> {
        let mut server = Wire::connect(copier.address());
        move || self.topic.records(&mut server) as f64 / self.contents.records as f64
    }

    /// Makes one copy from nothing, checks it and removes it.
    fn measure(&self, peer: &dyn Peer) -> Result<Reading> {
        level_the_field(&self.dirs)?;
        let mut copier = peer.start(&self.source, &self.topic, Traffic::Backlog)?;
        let recording = Recording::take(&*copier, self.source.pid, self.progress(&*copier))?;
        copier.stop();
        let (found, expected) =
            (Contents::read(&self.topic.dirs(&copier.data_dir())), &self.contents);
        let is_whole =
            if peer.is_exact() { found == *expected } else { found.records == expected.records };
        ensure!(is_whole, "the files hold {found:?} instead of {expected:?}");
        copier.remove()?;
        recording.reading(self.contents.bytes)
    }
}
