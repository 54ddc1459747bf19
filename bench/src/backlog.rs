//! Loads the source, then times each copier as it drains the backlog.

use std::fs::File;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kmirror_harness::{PATIENCE, Wire};

use crate::contents::Contents;
use crate::kafka::Kafka;
use crate::mirror::Mirror;
use crate::topic::Topic;
use crate::usage::{heap_bytes, machine_cpu, process_cpu};
use crate::window::{Figures, Sample};
use crate::workload::Shape;

/// Every copier answers the same ListOffsets request this often, and pays for it.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(25);

/// A program that can copy a topic.
#[derive(Clone, Copy)]
pub enum Copier<'a> {
    Follower,
    Mirror(&'a Mirror),
}

impl Copier<'_> {
    pub fn name(self) -> String {
        match self {
            Self::Follower => "stock follower".to_owned(),
            Self::Mirror(mirror) => mirror.name(),
        }
    }
}

/// A loaded topic that nobody writes to any more.
pub struct Backlog<'a> {
    kafka: &'a Kafka,
    pub topic: Topic,
    pub contents: Contents,
}

impl<'a> Backlog<'a> {
    pub fn load(kafka: &'a Kafka, shape: &Shape) -> Result<Self> {
        let Shape { name, records, value_bytes, codec, batch_bytes } = shape;
        eprintln!("loading {records} records into {name}");
        let source = kafka.source();
        let topic = Topic::create(source, name);
        kafka.run_client(
            "Load",
            &[&source.address(), name, records, value_bytes, codec, batch_bytes],
        );
        let contents = Contents::read(|partition| source.partition_dir(name, partition));
        ensure!(
            contents.records == *records,
            "the source holds {} of {records} records",
            contents.records
        );
        Ok(Self { kafka, topic, contents })
    }

    /// Makes one copy from nothing, checks it and removes it.
    pub fn measure(&self, copier: Copier) -> Result<Figures> {
        self.level_the_field()?;
        let samples = match copier {
            Copier::Follower => self.copy_to_follower(),
            Copier::Mirror(mirror) => self.copy_to_node(mirror),
        };
        (samples.and_then(|samples| Figures::of(&samples, self.contents.bytes)))
            .with_context(|| format!("copying {} with {}", self.topic.name, copier.name()))
    }

    /// Leaves no earlier write for this copy to wait behind, and the whole source log in memory.
    fn level_the_field(&self) -> Result<()> {
        let source = self.kafka.source();
        nix::unistd::syncfs(File::open(source.data_dir())?).context("flushing earlier writes")?;
        self.check(|partition| source.partition_dir(&self.topic.name, partition))
            .context("rereading the source")
    }

    fn copy_to_follower(&self) -> Result<Vec<Sample>> {
        let (source, follower) = (self.kafka.source(), self.kafka.follower());
        self.topic.reassign(&[source, follower])?;
        let samples = self.watch(follower.address(), follower.pid())?;
        self.check(|partition| follower.partition_dir(&self.topic.name, partition))?;
        self.kafka.withdraw_follower(&self.topic)?;
        Ok(samples)
    }

    fn copy_to_node(&self, mirror: &Mirror) -> Result<Vec<Sample>> {
        let mut node = mirror.start(self.kafka, &self.topic);
        let samples = self
            .watch(node.address(), node.pid())
            .with_context(|| format!("it logged:\n{}", node.log()))?;
        node.stop();
        self.check(|partition| node.partition_dir(&self.topic.name, partition))?;
        Ok(samples)
    }

    /// Samples the copier until it has every record.
    fn watch(&self, address: &str, pid: u32) -> Result<Vec<Sample>> {
        let mut copier = Wire::connect(address);
        let mut samples = Vec::new();
        let (mut copied_before, mut progress_at) = (0, Instant::now());
        loop {
            let copied: u64 = self.topic.end_offsets(&mut copier).iter().sum();
            samples.push(Sample {
                at: Instant::now(),
                done: copied as f64 / self.contents.records as f64,
                copier_cpu: process_cpu(pid)?,
                source_cpu: process_cpu(self.kafka.source().pid())?,
                machine_cpu: machine_cpu()?,
                heap_bytes: heap_bytes(pid)?,
            });
            if copied >= self.contents.records {
                return Ok(samples);
            }
            if copied > copied_before {
                (copied_before, progress_at) = (copied, Instant::now());
            }
            ensure!(
                progress_at.elapsed() < PATIENCE,
                "stuck at {copied} of {} records",
                self.contents.records
            );
            thread::sleep(SAMPLE_INTERVAL);
        }
    }

    fn check(&self, partition_dir: impl Fn(i32) -> PathBuf) -> Result<()> {
        let found = Contents::read(partition_dir);
        ensure!(found == self.contents, "the files hold {found:?} instead of {:?}", self.contents);
        Ok(())
    }
}
