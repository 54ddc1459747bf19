//! The backlogs that get copied.

use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Workload {
    /// 4 M records of 1,000 B in 16 KiB batches, uncompressed
    Plain,
    /// 16 M records of 200 B in 16 KiB batches, lz4
    Lz4,
    /// 4 M records of 1,000 B in 128 KiB batches, zstd
    Zstd,
}

/// What the producer is told to write.
pub struct Shape {
    /// Doubles as the topic's name.
    pub name: &'static str,
    pub records: u64,
    pub value_bytes: u32,
    pub codec: &'static str,
    pub batch_bytes: u32,
}

impl Workload {
    /// `scale` changes the number of records and nothing else.
    pub fn shape(self, scale: f64) -> Shape {
        let (name, records, value_bytes, codec, batch_kib) = match self {
            Self::Plain => ("plain", 4e6, 1000, "none", 16),
            Self::Lz4 => ("lz4", 16e6, 200, "lz4", 16),
            Self::Zstd => ("zstd", 4e6, 1000, "zstd", 128),
        };
        Shape {
            name,
            records: (records * scale).ceil() as u64,
            value_bytes,
            codec,
            batch_bytes: batch_kib * 1024,
        }
    }
}
