//! The IDs of topics and clusters, and the names of partitions.

use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Kafka's limit on a topic's name.
const NAME_LEN_MAX: usize = 249;

/// A UUID, written as Kafka writes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id(pub Uuid);

impl Id {
    pub fn random() -> Self {
        // One that starts with a dash would read as a flag on a command line.
        let mut candidates = std::iter::repeat_with(|| Self(Uuid::new_v4()));
        candidates.find(|id| !id.to_string().starts_with('-')).expect("the candidates never end")
    }

    /// On the wire, all zeroes means that there is no ID.
    pub fn from_wire(uuid: Uuid) -> Option<Self> {
        (!uuid.is_nil()).then_some(Self(uuid))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&URL_SAFE_NO_PAD.encode(self.0))
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for Id {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let uuid =
            URL_SAFE_NO_PAD.decode(&text).ok().and_then(|bytes| Uuid::from_slice(&bytes).ok());
        uuid.map(Self).ok_or_else(|| format!("{text:?} is not a Kafka UUID"))
    }
}

/// A partition of a topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPartition {
    pub topic: Arc<str>,
    pub partition: i32,
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

/// Whether Kafka allows `name` for a topic. Such a name is also safe in a path and on a terminal.
pub fn is_legal_name(name: &str) -> bool {
    (1..=NAME_LEN_MAX).contains(&name.len())
        && !matches!(name, "." | "..")
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Internal topics belong to their cluster, and are never mirrored.
pub fn is_internal(topic: &str) -> bool {
    topic.starts_with("__")
}
