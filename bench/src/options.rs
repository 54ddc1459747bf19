//! The command line.

use std::env;
use std::path::PathBuf;

use clap::{Parser, ValueEnum, value_parser};

use crate::mirror::Backend;
use crate::workload::Workload;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Measurement {
    /// Speed, CPU and heap while draining a backlog, beside a stock follower
    Copy,
    /// Time from send to consumer at a fixed rate, beside reading the source itself
    Delay,
}

/// Measures kmirror beside stock Kafka on this machine. Needs a JDK (17 or later) and Maven.
///
/// Copies are measured over their middle 80%, per GiB of source log. CPU is that of the whole
/// process; "Machine" adds the source, kernel threads and whatever else is running.
#[derive(Parser)]
pub struct Options {
    /// What to measure; may be repeated
    #[arg(long, value_enum, default_values = ["copy", "delay"])]
    pub measure: Vec<Measurement>,
    /// Backlog to copy; may be repeated
    #[arg(long, value_enum, default_values = ["plain", "lz4", "zstd"])]
    pub workload: Vec<Workload>,
    /// Multiplies the number of records in each backlog
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = positive)]
    pub scale: f64,
    /// Runs of each contender. Copies get one more first, to warm up the brokers' JVMs
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub runs: u32,
    /// Where the source and the copies are kept; needs 8 GiB times the scale
    #[arg(long, default_value_os_t = env::temp_dir())]
    pub dir: PathBuf,
    /// I/O back end of kmirror; may be repeated
    #[arg(long, value_enum, default_value = "io_uring")]
    pub backend: Vec<Backend>,
    /// The binary to measure [default: build this workspace's]
    #[arg(long, value_name = "PATH")]
    pub kmirror: Option<PathBuf>,
    /// Measure stock Kafka alone
    #[arg(long, conflicts_with_all = ["backend", "kmirror"])]
    pub stock_only: bool,
    /// Records a second, for the delay
    #[arg(long, value_name = "N", default_value_t = 500)]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub rate: u32,
    /// Length of each delay run, after 10 seconds of warm-up
    #[arg(long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = value_parser!(u32).range(1..=600))]
    pub seconds: u32,
    /// Have kmirror and the follower fetch over TLS
    #[arg(long, conflicts_with = "hold")]
    pub tls: bool,
    /// Print JSON, with every run, instead of tables
    #[arg(long)]
    pub json: bool,
    /// Measure nothing: load the source, print its address and keep it until Ctrl-C or end of input
    #[arg(long, conflicts_with_all = ["measure", "json"])]
    pub hold: bool,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number > 0.0)
        .ok_or("expected a number above 0")
}
