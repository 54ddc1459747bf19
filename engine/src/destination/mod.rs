//! Where the copy lives. The coordinator talks to a [`Destination`] and never asks which kind it is.

mod catalog;
mod standalone;

use std::sync::Arc;

pub use catalog::{Catalog, Topic};
pub use standalone::Standalone;

use crate::id::Id;
use crate::log::LogError;
use crate::state::Change;

/// A topic that should exist, with at least this many partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicSpec {
    pub name: Arc<str>,
    pub id: Id,
    pub partitions: i32,
}

/// What the coordinator needs from the cluster that holds the copy.
pub trait Destination {
    /// The topics as of now.
    fn catalog(&self) -> Arc<Catalog>;

    /// Stores `changes` in `__mirror_state`, durably and all or none.
    async fn store(&self, changes: &[Change]) -> Result<(), LogError>;

    /// Creates the topics and partitions that are missing. A partition that cannot be opened has its
    /// error in the catalog, and is tried again at the next call.
    async fn ensure_topics(&self, specs: Vec<TopicSpec>) -> Result<(), LogError>;
}
