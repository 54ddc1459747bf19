//! The command line.

use std::env;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};

use crate::cases::Case;
use crate::peers::{Backend, PeerKind};
use crate::workload::Workload;

/// Measures kmirror beside its peers on this machine. Needs a JDK (25 or later) and Maven (3.10 or later).
#[derive(Parser)]
pub struct Options {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Subcommand)]
pub enum Command {
    /// Measure a workload of your choice, or kmirror alone on your own cluster
    Compare(Box<Comparison>),
    /// Run fixed cases, and print each result beside its target
    Case {
        #[arg(value_enum, required = true)]
        cases: Vec<Case>,
    },
    /// Load a source, print its address and keep it until Ctrl-C or end of input
    Hold(Workloads),
}

#[derive(Args)]
#[command(next_help_heading = "For every command")]
pub struct Common {
    /// Multiplies every size: records, idle partitions, and the length of timed runs
    #[arg(long, global = true, value_name = "F", default_value_t = 1.0, value_parser = positive)]
    pub scale: f64,
    /// Runs of each contender
    #[arg(long, global = true, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub runs: u32,
    /// Rounds before those, which warm up the brokers' JVMs and do not count
    #[arg(long, global = true, value_name = "N", default_value_t = 1)]
    pub warm_ups: u32,
    /// Who takes part, where a measurement has a place for them
    #[arg(long, global = true, value_enum, value_delimiter = ',')]
    #[arg(default_values = ["follower", "mm2", "kmirror", "joined"])]
    pub peers: Vec<PeerKind>,
    /// I/O back end of kmirror; may be repeated
    #[arg(long, global = true, value_enum, default_value = "io_uring")]
    pub backend: Vec<Backend>,
    /// A node setting for kmirror, such as mirror.shards=1; may be repeated
    #[arg(long, global = true, value_name = "KEY=VALUE", value_parser = setting)]
    pub set: Vec<(String, String)>,
    /// The binary to measure [default: build this workspace's]
    #[arg(long, global = true, value_name = "PATH")]
    pub kmirror: Option<PathBuf>,
    /// Where the source and the copies are kept
    #[arg(long, global = true, default_value_os_t = env::temp_dir())]
    pub dir: PathBuf,
    /// Takes the place of --dir in the case `tmpfs`
    #[arg(long, global = true, value_name = "DIR", default_value = "/dev/shm")]
    pub tmpfs: PathBuf,
    /// Also write the results, with every run, as JSON
    #[arg(long, global = true, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Also draw the results as a chart
    #[arg(long, global = true, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Measurement {
    /// Speed, CPU and heap while draining a backlog
    Copy,
    /// Time from send to consumer at a fixed rate
    Delay,
}

#[derive(Args)]
#[group(id = "shape")]
pub struct Workloads {
    /// Backlog to start from; may be repeated [default: all three, or `plain` if a flag changes it]
    #[arg(long, value_enum)]
    pub workload: Vec<Workload>,
    /// Partitions of the topic [default: 16]
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..=5_000))]
    pub partitions: Option<i32>,
    /// Records in the backlog
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub records: Option<u64>,
    /// Size of a record's value [default for the delay: 200]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(8..=1_000_000))]
    pub record_bytes: Option<u32>,
    /// The producer's batch.size for the backlog; 0 gives one record a batch
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=1_000_000))]
    pub batch_bytes: Option<u32>,
    /// The producer's compression
    #[arg(long, value_parser = ["none", "gzip", "snappy", "lz4", "zstd"])]
    pub codec: Option<String>,
}

#[derive(Args)]
pub struct Comparison {
    /// What to measure; may be repeated
    #[arg(long, value_enum, default_values = ["copy", "delay"])]
    pub measure: Vec<Measurement>,
    #[command(flatten)]
    pub workloads: Workloads,
    /// Records a second, for the delay
    #[arg(long, value_name = "N", default_value_t = 500)]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub rate: u32,
    /// Length of each delay run
    #[arg(long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = value_parser!(u32).range(1..=600))]
    pub seconds: u32,
    /// Put a link with this round-trip time between the source and the copiers
    #[arg(long, value_name = "MS", value_parser = value_parser!(u64).range(1..=2_000))]
    pub link_ms: Option<u64>,
    /// What each connection may have in flight on that link
    #[arg(long, value_name = "KIB", default_value_t = 4096, requires = "link_ms")]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub window_kib: u32,
    /// Fetch from the source over TLS
    #[arg(long)]
    pub tls: bool,
    /// Copy with kmirror alone, from a source that costs less CPU than a broker
    #[arg(long, conflicts_with_all = ["measure", "link_ms", "tls"])]
    pub replay: bool,
    #[command(flatten)]
    pub own: OwnCluster,
}

#[derive(Args)]
#[command(next_help_heading = "On your own cluster")]
pub struct OwnCluster {
    /// Measure kmirror alone against this cluster
    #[arg(long, value_name = "HOST:PORT", requires = "topics")]
    #[arg(conflicts_with_all = ["measure", "link_ms", "tls", "replay"])]
    #[arg(conflicts_with_all = ["workload", "partitions", "records", "batch_bytes"])]
    pub source: Option<String>,
    /// Time the copy of this topic, which is only read
    #[arg(long, value_name = "NAME", requires = "source", group = "topics")]
    pub topic: Option<String>,
    /// Measure the delay by WRITING to this topic, which must exist and have no other writer
    #[arg(long, value_name = "NAME", requires = "source", group = "topics")]
    pub write_to: Option<String>,
    /// A Java client's settings for the cluster, such as TLS and SASL
    #[arg(long, value_name = "FILE", requires = "source")]
    pub mirror_config: Option<PathBuf>,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number > 0.0)
        .ok_or("expected a number above 0")
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}
