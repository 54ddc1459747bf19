//! The kmirror engine: keeps an exact copy of Kafka topics, and serves it to Kafka's clients.
//!
//! Start a [`Node`] from a [`NodeConfig`], and talk to it with an [`AdminClient`].

#![forbid(unsafe_code)]

// So that the simulation can run this code as it is.
#[cfg(test)]
extern crate kmirror_determinism as tokio;

// Imports point down this list, and never back.
#[cfg(test)]
mod simulation;

pub mod check;
pub mod dump;
pub mod export;
mod node;

mod coordinator;

mod fetcher;
mod server;
mod sync;
mod verify;

mod destination;

mod client;
mod log;

mod acl;
mod batch;
mod clock;
mod config;
mod crash;
#[cfg(any(test, feature = "internals"))]
mod fuzz;
mod id;
mod protocol;
mod pulse;
pub mod security;
mod state;

pub use client::{AdminClient, AdminError, Cause, ClientError};
pub use config::{Address, ClientSecurity, ConfigError, NodeConfig, Pattern, Properties};
pub use node::{Node, NodeError};
pub use protocol::admin;
pub use pulse::Stall;
pub use server::{UserError, Users};
pub use state::{AbortedTransaction, LostRange, PartitionState, Seed, StartFrom};

/// What the benchmarks measure, and what is fuzzed. It is not a stable API.
#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod internals {
    pub use crate::batch::{Header, ProducerIdMap, batches, build};
    pub use crate::protocol::encode_fetch_response;
    pub use crate::protocol::fetch_parser::{Event, FetchParser};

    pub use crate::fuzz::Target;

    pub const FUZZ_TARGETS: [Target; 8] = [
        crate::server::fuzz::REQUESTS,
        crate::protocol::fuzz::FETCH_RESPONSES,
        crate::protocol::fuzz::METADATA_RECORDS,
        crate::batch::fuzz::BATCHES,
        crate::dump::fuzz::LOG_FILES,
        crate::destination::fuzz::STORED_RECORDS,
        crate::config::fuzz::SETTINGS,
        crate::security::fuzz::CREDENTIALS,
    ];

    #[test]
    fn every_fuzz_target_has_its_program_and_takes_its_seeds_whole_and_damaged() {
        for target in FUZZ_TARGETS {
            let program =
                format!("{}/../fuzz/targets/{}.rs", env!("CARGO_MANIFEST_DIR"), target.name);
            assert!(std::path::Path::new(&program).exists(), "{program} is missing");
            target.run_on_seeds();
        }
    }
}

/// Property tests run the same `cases` every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1279), failure_persistence: None, ..Config::default() }
}
