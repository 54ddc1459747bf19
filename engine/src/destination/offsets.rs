//! The offsets that groups have committed.

use std::sync::Arc;

use crate::id::TopicPartition;

/// A group's place in one partition.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OffsetKey {
    pub group: Arc<str>,
    pub partition: TopicPartition,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    /// Whether a mirror made it. Only then may a mirror move it back.
    pub mirrored: bool,
}

impl Commit {
    /// A commit of a mirror's. With the source's leader epoch, a Java consumer could wait for ever for
    /// the destination to reach it.
    pub fn mirrored(offset: i64, metadata: String) -> Self {
        Self { offset, leader_epoch: -1, metadata, mirrored: true }
    }
}

/// What the destination has for one key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub commit: Option<Commit>,
    /// Whether the group has members here.
    pub live: bool,
    /// Whether the destination may drop the commit in time, unless the mirror makes it too.
    pub expires: bool,
    /// Why the commit is unknown. The group then counts as live.
    pub error: Option<String>,
}
