//! Measures kmirror beside stock Kafka and MirrorMaker 2, in one run on one machine.
//!
//! Results go to standard output and progress to standard error. The harness ends every process
//! and removes every directory, also after Ctrl-C.

mod backlog;
mod bench;
mod cases;
mod compare;
mod contents;
mod delay;
mod figure;
mod java;
mod kafka;
mod link;
mod loopback;
mod options;
mod own;
mod peers;
mod replay;
mod report;
mod topic;
mod usage;
mod window;
mod workload;

use anyhow::Result;
use clap::Parser;

use crate::bench::Bench;
use crate::options::{Command, Options};

fn main() -> Result<()> {
    let Options { command, common } = Options::parse();
    let bench = Bench::new(common)?;
    match command {
        Command::Compare(comparison) => compare::run(&bench, &comparison),
        Command::Case { cases } => cases.iter().try_for_each(|case| case.run(&bench)),
        Command::Hold(workloads) => compare::hold(&bench, &workloads),
    }
}
