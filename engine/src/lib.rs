//! The kmirror engine: keeps an exact copy of Kafka topics, and serves it to Kafka's clients.
//!
//! Start a [`Node`] from a [`NodeConfig`], and talk to it with an [`AdminClient`].

#![forbid(unsafe_code)]

// Imports point down this list, and never back.
pub mod check;
pub mod dump;
pub mod export;
mod node;

mod coordinator;

mod fetcher;
mod server;
mod sync;

mod destination;

mod client;
mod log;

mod acl;
mod batch;
mod clock;
mod config;
mod crash;
mod id;
mod protocol;
pub mod security;
mod state;

pub use client::{AdminClient, AdminError, Cause, ClientError};
pub use config::{Address, ClientSecurity, ConfigError, NodeConfig, Pattern, Properties};
pub use node::{Node, NodeError};
pub use protocol::admin;
pub use server::{UserError, Users};
pub use state::{AbortedTransaction, LostRange, PartitionState, Seed, StartFrom};

/// What the benchmarks measure. It is not a stable API.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::batch::{Header, ProducerIdMap, batches, build};
    pub use crate::protocol::encode_fetch_response;
    pub use crate::protocol::fetch_parser::{Event, FetchParser};
}

/// Property tests run the same `cases` every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1279), failure_persistence: None, ..Config::default() }
}
