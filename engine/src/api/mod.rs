//! What a host program holds of a node. Every future here is `Send`, and needs no runtime: the work
//! that needs one is done on the engine's own threads.

mod admin;
mod batches;
mod kafka;
mod reader;
mod remote;
mod states;
mod wait;

pub use admin::{AdminClient, CallError};
pub use batches::{Batch, Batches, Records};
pub use kafka::KafkaClient;
pub use reader::{Lease, ReadError, Reader};
pub use states::{StateChange, StateWatcher};
pub use wait::Wait;
