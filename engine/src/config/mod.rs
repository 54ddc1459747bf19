//! Settings, read from Java `.properties` files with Kafka's own keys, and checked once.

mod address;
mod mirror;
mod node;
mod pattern;
mod properties;
mod topic;

pub use address::Address;
pub use mirror::MirrorConfig;
pub use node::NodeConfig;
pub use pattern::Pattern;
pub use properties::{ConfigError, Properties};
pub use topic::{Copied, Kind, TOPIC_KEYS, TopicConfig, TopicKey};

#[cfg(test)]
mod tests;
