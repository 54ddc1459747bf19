//! What can go wrong with a peer, in words that name the cause.

use std::io;
use std::time::Duration;

use kafka_protocol::ResponseError;

use crate::config::Address;
use crate::protocol::error_name;
use crate::protocol::frame::Malformed;
use crate::security::SettingError;

/// A request has failed, and its connection is of no further use.
#[derive(Debug, thiserror::Error)]
#[error("{address}: {cause}")]
pub struct ClientError {
    /// The peer.
    pub address: Address,
    /// What happened.
    pub cause: Cause,
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The host's name is unknown.
    #[error("cannot resolve the host name ({0}); check its spelling and DNS")]
    Resolve(io::Error),
    /// Nothing listens on the port.
    #[error("the connection was refused; check the address and that the server is running")]
    Refused,
    /// A timeout has passed.
    #[error("no answer within {0:.1?}; check the server and the network")]
    Silent(Duration),
    /// The peer hung up in the middle of the conversation.
    #[error("the server closed the connection")]
    Closed,
    /// The peer hung up on one of the first requests.
    #[error(
        "the server closed the connection at once; the port may need TLS or SASL (see security.protocol), or may not be Kafka's"
    )]
    Rejected,
    /// The network failed in some other way.
    #[error("{0}")]
    Network(io::Error),
    /// A store, a secret or a login cannot be read.
    #[error(transparent)]
    Setting(#[from] SettingError),
    /// TLS has failed.
    #[error("TLS: {0}")]
    Tls(String),
    /// Authentication has failed.
    #[error("SASL {mechanism}: {problem}")]
    Sasl {
        /// The mechanism.
        mechanism: &'static str,
        /// What went wrong, and what to check.
        problem: String,
    },
    /// The peer speaks TLS, and we do not.
    #[error("the port speaks TLS; set security.protocol to SSL or SASL_SSL")]
    WantsTls,
    /// The peer speaks a protocol that we can name.
    #[error("the port speaks {0}, not Kafka; give the address of a Kafka listener")]
    Foreign(&'static str),
    /// The peer's answer does not start like a response to our request.
    #[error("the answer is not Kafka's protocol (it starts with \"{}\"); check the address", .0.escape_ascii())]
    NotKafka(Vec<u8>),
    /// The response starts well and then makes no sense.
    #[error("the answer is not Kafka's protocol: {0}")]
    Malformed(#[from] Malformed),
    /// The peer has no version of an API that we have.
    #[error("the server does not support {0}")]
    Unsupported(String),
    /// The peer refused the whole request.
    #[error("the server answered {}", error_name(*.0))]
    Code(ResponseError),
    /// A kmirror node has refused an admin call.
    #[error("the node refused: {}", .0.escape_debug())]
    Declined(String),
    /// The address leads somewhere else than before.
    #[error("the broker belongs to cluster {found:?}, not to {expected:?}; check the address")]
    OtherCluster {
        /// The cluster that is mirrored.
        expected: String,
        /// The cluster that answered.
        found: String,
    },
}

impl Cause {
    pub(super) fn from_io(error: io::Error, timeout: Duration) -> Self {
        use io::ErrorKind::{
            BrokenPipe, ConnectionRefused, ConnectionReset, TimedOut, UnexpectedEof,
        };
        if let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
            return Self::Tls(super::tls::explain(error));
        }
        match error.kind() {
            ConnectionRefused => Self::Refused,
            TimedOut => Self::Silent(timeout),
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::Closed,
            _ => Self::Network(error),
        }
    }
}
