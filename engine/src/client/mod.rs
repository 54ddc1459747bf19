//! Connections to a Kafka cluster, or to another kmirror node.

mod admin;
mod cluster;
mod connection;
mod credentials;
mod error;
#[cfg(feature = "gssapi")]
mod kerberos;
mod links;
mod oauth;
mod offsets;
mod reading;
mod sasl;
mod tls;

pub use cluster::{Cluster, ClusterView, Leader, TopicView, explain};
pub use connection::{ClientSettings, Connection};
pub use credentials::Credentials;
pub use error::{Cause, ClientError};
pub use links::Links;
pub use offsets::{Answers, by_topic};

use std::time::Duration;

const BACKOFF_MIN: Duration = Duration::from_millis(50);
const BACKOFF_MAX: Duration = Duration::from_secs(3);

/// How long to wait after so many failures in a row.
pub fn backoff(failures: u32) -> Duration {
    BACKOFF_MIN.saturating_mul(2u32.saturating_pow(failures)).min(BACKOFF_MAX)
}
