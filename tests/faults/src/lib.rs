//! The fault run, after Jepsen's Kafka workload. See docs/testing.md.
//!
//! Stock clients write unique values and read them on both sides, while links, nodes, brokers and disks
//! fail and the two sites swap roles again and again. What the clients saw goes into a history, which
//! pure functions check.

mod checks;
mod counts;
mod faults;
mod history;
mod run;
mod site;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

pub use counts::Counts;

const TOPIC: &str = "ledger";
const PARTITIONS: usize = 3;

/// What the second site is. The first is always stock Kafka, with joined nodes for the way home.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// A standalone node.
    Standalone,
    /// Another stock cluster, with a joined node.
    Joined,
}

/// One fault run.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The `kmirror` binary.
    pub binary: PathBuf,
    /// What the second site is.
    pub mode: Mode,
    /// It decides the faults, their order and their length.
    pub seed: u64,
    /// The run ends with the first failback after this long, but not before the second.
    pub duration: Duration,
    /// How many brokers the first site has. The second has two.
    pub brokers: usize,
}

impl Plan {
    /// Prints each step as it goes. If a check fails, it keeps the logs, says where, and panics.
    pub fn carry_out(&self) -> Counts {
        run::Run::start(self).carry_out()
    }
}
