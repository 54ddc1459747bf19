//! Runs stock Kafka, stock clients and kmirror for tests and benchmarks.
//!
//! ```no_run
//! use kmirror_harness::{Cluster, Node, Release, assert_mirrored};
//!
//! let kafka = Cluster::shared(Release::LATEST);
//! let source = kafka.client();
//! source.create_topic("orders", 3, &[]);
//! source.fill("orders", 1000, 100);
//!
//! let node = Node::builder("target/debug/kmirror").mirror(kafka.address(), "orders").start();
//! assert_mirrored(&source, &node, "orders");
//! ```
//!
//! Whatever goes wrong panics, and a panic prints the end of each server's log. No process or
//! directory outlives the program that made it, however that program ends.

mod archive;
mod authority;
mod client;
mod cluster;
mod compare;
mod driver;
mod exported;
mod group;
mod http;
mod kcat;
mod kdc;
mod node;
mod operator;
mod output;
mod port;
mod process;
mod producer;
mod proxy;
mod raw;
mod reader;
mod reaper;
mod relay;
mod release;
mod segment;
mod server;
mod wait;
mod wire;

pub use authority::Authority;
pub use client::{Client, Isolation, ListedOffset, OffsetSpec, Placement, Record, View};
pub use cluster::{Broker, Cluster, ClusterBuilder, SharedCluster};
pub use compare::{
    assert_mirrored, assert_same_batches, assert_same_logs, assert_same_records,
    assert_same_replica, assert_same_topic, assert_same_view, wait_for_copy,
};
pub use driver::clients_log;
pub use exported::ExportedKafka;
pub use group::{Commit, Member, MemberState};
pub use http::{HttpAnswer, http};
pub use kcat::{kcat, kcat_consume, kcat_read, kcat_write};
pub use kdc::Kdc;
pub use node::{Node, NodeBuilder};
pub use output::{
    AbortedTransaction, Cut, Listing, LostRange, PartitionReport, Report, Status, Verdict,
};
pub use port::Port;
pub use process::{Background, Outcome, run, run_briefly};
pub use producer::{Load, NewRecord, Producer};
pub use proxy::{Action, Proxy, Response};
pub use raw::{RawBatch, now_ms};
pub use reader::{Advance, Glimpse, Reader};
pub use reaper::Scratch;
pub use relay::{Damage, Relay, Spot};
pub use release::{Release, Tool};
pub use rustix::process::Signal;
pub use segment::{Batch, change_batch, files_with_extension, read_batches};
pub use server::FakePeer;
pub use wait::{PATIENCE, patience, set_patience, wait_for, wait_until};
pub use wire::Wire;

/// Kafka settings as pairs of key and value.
pub type Settings<'a> = &'a [(&'a str, &'a str)];
