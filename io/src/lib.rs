//! Threads, sockets and files for kmirror. This crate knows nothing of Kafka.
//!
//! It is the only one with `unsafe` code and the only user of tokio-uring. Everything that it
//! offers behaves the same on io_uring and on epoll.

#![allow(unsafe_code)]

mod bus_error;
pub mod disk;
mod huge;
#[cfg(feature = "gssapi")]
pub mod kerberos;
pub mod limits;
pub mod mailbox;
mod mapped;
#[cfg(feature = "simulation")]
pub mod memory;
mod pool;
#[cfg(feature = "power-loss")]
pub mod power;
mod ring;
mod shard;
mod socket;
mod spare;
mod stream;
mod tls;
mod uncached;

pub use bus_error::explain_bus_errors;
pub use huge::DIRECT_PIECE_SIZE;
pub use mapped::{Appender, Frozen};
pub use pool::{Pool, off_runtime, side_by_side};
pub use shard::{Backend, Cores, run_apart, spawn_shard};
pub use socket::{Closer, Link};
pub use stream::{Lent, Stream, listen};
pub use uncached::Uncached;
