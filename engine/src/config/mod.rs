//! Settings, read from Java `.properties` files with Kafka's own keys, and checked once.

mod address;
mod client;
mod join;
mod listeners;
mod mirror;
mod node;
mod pattern;
mod properties;
mod syntax;
mod throttle;
mod topic;

pub use address::Address;
pub use client::{ClientSecurity, Mechanism, admit, sasl_keys, token_file};
pub use join::JoinConfig;
pub use listeners::{ClientLimits, ListenerConfig, LoginMechanism};
pub use mirror::MirrorConfig;
pub use node::NodeConfig;
pub use pattern::Pattern;
pub use properties::{ConfigError, Properties};
pub use throttle::{THROTTLED_RATE, THROTTLED_REPLICAS, ThrottledReplicas, parse_rate};
pub use topic::{
    Cleaning, Copied, Edit, FENCE, Kind, Retention, TOPIC_KEYS, TopicConfig, TopicKey,
};

#[cfg(any(test, feature = "internals"))]
pub(crate) mod fuzz;
#[cfg(test)]
mod tests;
