//! The kmirror engine: keeps an exact copy of Kafka topics inside your program.
//!
//! | To | Use |
//! |---|---|
//! | Start and stop a node | [`Node`], with a [`NodeConfig`] |
//! | Manage mirrors, in this process or over the network | [`AdminClient`], with the calls in [`admin`] |
//! | Follow the partitions' states | [`StateWatcher`] |
//! | Read committed batches without a copy | [`Reader`] |
//! | Give a node records, to test with it as a source | [`KafkaClient`] |
//! | Do what the other commands do | [`check`], [`clone`], [`dump`], [`export`], [`readiness`], [`Users`] |
//!
//! Every future here needs no runtime. Async code awaits it, and plain code calls [`Wait::wait`].
//!
//! ```no_run
//! use kmirror_engine::admin::{AddTopicsToMirror, CreateMirror};
//! use kmirror_engine::{Node, NodeConfig, Properties, Wait};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let settings = Properties::from_iter([("log.dirs", "/var/lib/app/mirror")]);
//! let node = Node::start(NodeConfig::new(&settings)?.without_listeners(), None)?;
//!
//! let config = Properties::from_iter([("bootstrap.servers", "kafka.example.com:9092")]);
//! node.admin().call(&CreateMirror { mirror: "dr".into(), config, dry_run: false }).wait()?;
//! node.admin().call(&AddTopicsToMirror::new("dr", "orders".parse()?)).wait()?;
//!
//! let batches = node.reader("orders", 0)?.read().wait()?;
//! for batch in batches.iter() {
//!     for record in batch.records()?.iter() {
//!         println!("{:?}", record?.value);
//!     }
//! }
//! node.stop()?;
//! # Ok(())
//! # }
//! ```
//!
//! The engine leaves the process to its host: it sets no signal handler, logger, panic hook, limit or
//! default TLS provider. It logs through [`tracing`]. [`explain_bus_errors`] is the one opt-in.

#![forbid(unsafe_code)]

// So that the simulation can run this code as it is.
#[cfg(test)]
extern crate kmirror_determinism as tokio;

// Imports point down this list, and never back.
#[cfg(test)]
mod simulation;

pub mod check;
pub mod clone;
pub mod dump;
pub mod export;
mod node;

mod monitor;
pub mod readiness;

mod api;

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
mod limits;
mod protocol;
mod pulse;
mod security;
mod state;

pub use api::{
    AdminClient, Batch, Batches, CallError, KafkaClient, ReadError, Reader, Records, StateChange,
    StateWatcher, Wait,
};
pub use batch::records::Record;
pub use config::{Address, ClientSecurity, ConfigError, NodeConfig, Pattern, Properties};
pub use kmirror_io::explain_bus_errors;
pub use node::{Node, NodeError};
pub use protocol::admin;
pub use pulse::Stall;
pub use security::Secret;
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
