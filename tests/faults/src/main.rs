//! The long fault run. `tests/fault-run` builds and starts it.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use kmirror_faults::{Mode, Plan};
use kmirror_harness::{Scratch, set_patience};

/// Mirrors, fails over and fails back under random faults, and checks what stock clients see
#[derive(Parser)]
struct Options {
    mode: Mode,
    /// It ends with the first failback after this many minutes
    minutes: u32,
    /// Decides the faults and their order
    seed: u64,
    /// The kmirror binary. Only one with crash points is killed between the steps of a command
    #[arg(long)]
    binary: PathBuf,
    /// How many brokers the first cluster has
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(2..))]
    brokers: u8,
    /// After how many seconds without faults a client, a command or a server counts as hung
    #[arg(long, default_value_t = 240)]
    patience: u64,
}

fn main() -> Result<(), String> {
    let options = Options::parse();
    set_patience(Duration::from_secs(options.patience));
    // A build must not swap the binary under a run.
    let scratch = Scratch::create();
    let binary = scratch.path().join("kmirror");
    fs::copy(&options.binary, &binary)
        .map_err(|error| format!("cannot copy {}: {error}", options.binary.display()))?;
    let plan = Plan {
        binary,
        mode: options.mode,
        seed: options.seed,
        duration: Duration::from_mins(options.minutes.into()),
        brokers: options.brokers.into(),
    };
    println!("{}", plan.carry_out());
    Ok(())
}
