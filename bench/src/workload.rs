//! What gets written to the source.

use clap::ValueEnum;

use crate::options::Workloads;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Workload {
    /// 4 M records of 1,000 B in 16 KiB batches, uncompressed
    Plain,
    /// 16 M records of 200 B in 16 KiB batches, lz4
    Lz4,
    /// 4 M records of 1,000 B in 128 KiB batches, zstd
    Zstd,
}

/// A topic, and what the producer is told to write to it.
#[derive(Clone)]
pub struct Shape {
    /// Doubles as the topic's name.
    pub name: &'static str,
    pub partitions: i32,
    /// Further partitions, which stay empty.
    pub idle_partitions: i32,
    pub records: u64,
    pub value_bytes: u32,
    pub codec: String,
    pub batch_bytes: u32,
    /// How many keys the records draw theirs from. With 0 they have none.
    pub keys: u64,
}

impl Workload {
    pub fn shape(self) -> Shape {
        let (name, records, value_bytes, codec, batch_kib) = match self {
            Self::Plain => ("plain", 4_000_000, 1000, "none", 16),
            Self::Lz4 => ("lz4", 16_000_000, 200, "lz4", 16),
            Self::Zstd => ("zstd", 4_000_000, 1000, "zstd", 128),
        };
        Shape {
            name,
            partitions: 16,
            idle_partitions: 0,
            records,
            value_bytes,
            codec: codec.to_owned(),
            batch_bytes: batch_kib * 1024,
            keys: 0,
        }
    }
}

impl Shape {
    /// The topic in which delays are measured.
    pub fn live() -> Self {
        Self { name: "live", records: 0, value_bytes: 200, ..Workload::Plain.shape() }
    }

    /// Changes how much there is, and not what it is like.
    pub fn scaled(self, scale: f64) -> Self {
        let times = |count: f64| (count * scale).ceil();
        Self {
            records: times(self.records as f64) as u64,
            keys: times(self.keys as f64) as u64,
            idle_partitions: times(self.idle_partitions.into()) as i32,
            ..self
        }
    }
}

impl Workloads {
    /// The backlogs that the flags describe.
    pub fn shapes(&self) -> Vec<Shape> {
        let is_changed = self.partitions.is_some()
            || self.records.is_some()
            || self.record_bytes.or(self.batch_bytes).is_some()
            || self.codec.is_some();
        let workloads = match &self.workload[..] {
            [] if is_changed => return vec![self.apply(Shape { name: "custom", ..plain() })],
            [] => Workload::value_variants(),
            named => named,
        };
        workloads.iter().map(|workload| self.apply(workload.shape())).collect()
    }

    /// `base` with what the flags change.
    pub fn apply(&self, base: Shape) -> Shape {
        Shape {
            partitions: self.partitions.unwrap_or(base.partitions),
            records: self.records.unwrap_or(base.records),
            value_bytes: self.record_bytes.unwrap_or(base.value_bytes),
            batch_bytes: self.batch_bytes.unwrap_or(base.batch_bytes),
            codec: self.codec.clone().unwrap_or(base.codec),
            ..base
        }
    }
}

/// The workload that most cases start from.
pub fn plain() -> Shape {
    Workload::Plain.shape()
}
