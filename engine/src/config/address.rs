//! A host and a port.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

/// A host name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// An IPv6 address has no brackets here.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = String;

    /// Reads `HOST:PORT`. Like Kafka's clients, it ignores a listener name in front: `NAME://`.
    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.split_once("://").map_or(text, |(_, rest)| rest).trim();
        let (host, port) = bare
            .rsplit_once(':')
            .ok_or_else(|| format!("{text:?} has no port; write HOST:PORT"))?;
        let port = port
            .parse()
            .map_err(|_| format!("the port of {text:?} is not a number up to 65535"))?;
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if host.is_empty()
            || !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:%".contains(&byte))
        {
            return Err(format!("{text:?} has no valid host; write HOST:PORT"));
        }
        Ok(Self { host: host.into(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A broker can advertise any text as its host.
        let host = self.host.escape_debug();
        if self.host.contains(':') {
            write!(f, "[{host}]:{}", self.port)
        } else {
            write!(f, "{host}:{}", self.port)
        }
    }
}
