//! Fixed measurements, each with the target that kmirror is held to.

mod cleaner;
mod copying;
mod delay;
mod disk;
mod growth;
mod joined_growth;
mod quiet;
mod restart;
mod serving;
mod soak;
mod verify;

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use kmirror_harness::Node;

use crate::bench::Bench;

/// The row of a broker that is measured as a server.
const STOCK_BROKER: &str = "stock broker";

#[derive(Clone, Copy, ValueEnum)]
pub enum Case {
    /// CPU per GiB on the three workloads, beside a follower and MirrorMaker 2
    Backlog,
    /// A joined node and its broker, beside MirrorMaker 2 and a follower
    Joined,
    /// Synced throughput, beside the disk's sequential write rate
    Disk,
    /// Throughput in memory, beside a follower; two shards beside one
    Tmpfs,
    /// CPU with one record of 100 B a batch, beside a follower
    SmallBatches,
    /// 16 partitions over a 50 ms link with a 4 MiB window, beside a follower
    Link,
    /// One hot partition among 1,000 idle ones on that link, beside the window's limit
    HotPartition,
    /// Send to consumer at 500 and 50,000 records a second, beside the source and MirrorMaker 2
    Delay,
    /// The same while another topic catches up
    CatchUp,
    /// Memory, disk, CPU and the time of commands with 10,000 quiet partitions
    Quiet,
    /// Times and memory with ten times the partitions, groups, segments and aborted transactions
    Growth,
    /// The same for a joined node's partitions, and the cost of a record among them
    JoinedGrowth,
    /// Memory over time, while segments, transactions, commits and clients come and go
    Soak,
    /// Time to serve after SIGKILL with 20 GiB stored
    Restart,
    /// CPU to serve a consumer, beside a stock broker
    Consume,
    /// CPU to take Produce with acks=1 and with acks=all, beside a stock broker
    Produce,
    /// Rate of compaction, beside a stock broker
    Cleaner,
    /// Rate of `verify`, beside the mirror's; one flipped bit in 4 GiB
    Verify,
}

impl Case {
    pub fn run(self, bench: &Bench) -> Result<()> {
        match self {
            Self::Backlog => copying::backlog(bench),
            Self::Joined => copying::joined(bench),
            Self::Disk => disk::run(bench),
            Self::Tmpfs => copying::tmpfs(bench),
            Self::SmallBatches => copying::small_batches(bench),
            Self::Link => copying::link(bench),
            Self::HotPartition => copying::hot_partition(bench),
            Self::Delay => delay::run(bench, false),
            Self::CatchUp => delay::run(bench, true),
            Self::Quiet => quiet::run(bench),
            Self::Growth => growth::run(bench),
            Self::JoinedGrowth => joined_growth::run(bench),
            Self::Soak => soak::run(bench),
            Self::Restart => restart::run(bench),
            Self::Consume => serving::consume(bench),
            Self::Produce => serving::produce(bench),
            Self::Cleaner => cleaner::run(bench),
            Self::Verify => verify::run(bench),
        }
    }
}

fn time_command(node: &Node, line: &str) -> f64 {
    let start = Instant::now();
    node.ask(line).success();
    start.elapsed().as_secs_f64()
}
