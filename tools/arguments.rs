//! The command line, defined once.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use kmirror_engine::{Address, NodeConfig, Pattern};

/// Keeps an exact copy of Kafka topics, and serves it to Kafka's clients.
#[derive(Parser)]
#[command(name = "kmirror", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a node until SIGTERM or Ctrl-C
    Run(Run),
    /// Show how far each partition is, and what holds it up
    Describe(Describe),
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("mirror").args(["source", "mirror_config"]).multiple(true))]
pub struct Run {
    /// Mirror this Kafka cluster, as the mirror `default`
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    pub source: Vec<Address>,
    /// Only these topics: names or regular expressions, separated by commas [default: all]
    #[arg(long, visible_alias = "topics", value_name = "PATTERN", requires = "mirror")]
    pub topic: Option<Pattern>,
    /// Settings for the source; a Java client's file will do
    #[arg(long, value_name = "FILE")]
    pub mirror_config: Option<PathBuf>,
    /// The node's settings, as a .properties file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where the copy is kept [default: ./kmirror-data]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<String>,
    /// Where clients connect [default: 127.0.0.1:9192]
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Set one of the node's keys; may be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = key_value)]
    pub overrides: Vec<(String, String)>,
}

/// How to reach a node, and how to print its answer.
#[derive(Args)]
pub struct Target {
    /// The node's address
    #[arg(long, value_name = "HOST:PORT", default_value = NodeConfig::DEFAULT_LISTENER)]
    pub bootstrap_server: Address,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Describe {
    /// Only this mirror
    #[arg(long, value_name = "NAME")]
    pub mirror: Option<String>,
    /// Only partitions that are FAILED
    #[arg(long)]
    pub failed: bool,
    #[command(flatten)]
    pub target: Target,
}

fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}
