//! Checks and binds the listeners, and deals their connections out to the shards.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kmirror_io::mailbox::Sender;
use kmirror_io::{Link, Pool};
use rustls::ServerConfig;
use tokio::task::JoinSet;

use super::budget::{Account, Budget, Door};
use crate::client::Credentials;
use crate::config::{Address, ListenerConfig, NodeConfig};
use crate::security::{Inputs, Reloading, SettingError};

/// After a failed accept, such as for lack of descriptors, the next waits this long.
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);
/// How often key and trust stores are looked at for a change.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// How often the log says that connections are turned away.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Why a node cannot listen.
#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("cannot listen on {address}: {cause}; choose another address")]
    Bind { address: Address, cause: io::Error },
    #[error(
        "{0} is not a loopback address, and its listener lets clients in without authentication; use SASL or \
         ssl.client.auth=required, or set mirror.network.trusted=true if all who can reach it are trusted"
    )]
    Exposed(Address),
    #[error(
        "metrics.listen: {0} is not a loopback address, and the names of topics, groups and users are shown there \
         without authentication; set mirror.network.trusted=true if all who can reach it are trusted"
    )]
    MetricsExposed(Address),
    #[error("clients cannot be sent to {0}; give the listener's host name in advertised.listeners")]
    Unreachable(Address),
    #[error("the listener {0}: {1}")]
    Tls(String, SettingError),
}

/// How the clients of one listener are met.
pub struct Listener {
    pub config: ListenerConfig,
    pub address: SocketAddr,
    pub(super) tls: Option<Reloading<ServerConfig>>,
    relay_credentials: OnceLock<Credentials>,
}

/// A connection on its way to a shard.
pub struct Accepted {
    pub(super) socket: Link,
    pub(super) peer: SocketAddr,
    pub(super) listener: Arc<Listener>,
    pub(super) account: Account,
}

#[cfg(test)]
impl Accepted {
    /// A connection from the listener's own host.
    pub fn local(socket: Link, listener: Arc<Listener>, budget: &Budget) -> Self {
        let peer = listener.address;
        Self { socket, peer, listener, account: budget.door.admit(peer.ip()).unwrap() }
    }
}

/// The node's listeners, if they are safe and usable. It binds nothing, and waits for the disk.
pub fn check(node: &NodeConfig) -> Result<Vec<Listener>, ListenError> {
    let check = |config: &ListenerConfig| {
        let address = resolve(&config.address)?;
        if !(address.ip().is_loopback() || config.authenticates() || node.trusts_network) {
            return Err(ListenError::Exposed(config.address.clone()));
        }
        let client_auth = config.client_auth;
        let tls = config.tls.clone().map(|settings| {
            Reloading::new(Inputs::default(), move |inputs| settings.server(inputs, client_auth))
        });
        let tls = tls.transpose().map_err(|error| ListenError::Tls(config.name.clone(), error))?;
        let listener =
            Listener { config: config.clone(), address, tls, relay_credentials: OnceLock::new() };
        let advertised = listener.advertised();
        match advertised.host.parse().is_ok_and(|host: std::net::IpAddr| host.is_unspecified()) {
            true => Err(ListenError::Unreachable(advertised)),
            false => Ok(listener),
        }
    };
    node.listeners.iter().map(check).collect()
}

/// Where a listener on `address` binds. It may wait for DNS.
pub fn resolve(address: &Address) -> Result<SocketAddr, ListenError> {
    let resolved = (address.host.as_str(), address.port).to_socket_addrs();
    let first = resolved.and_then(|mut all| all.next().ok_or(io::ErrorKind::NotFound.into()));
    first.map_err(|cause| ListenError::Bind { address: address.clone(), cause })
}

impl Listener {
    /// Takes its port.
    pub fn bind(mut self) -> Result<(Self, TcpListener), ListenError> {
        let failed = |cause| ListenError::Bind { address: self.config.address.clone(), cause };
        let socket = kmirror_io::listen(self.address).map_err(failed)?;
        self.address = socket.local_addr().map_err(failed)?;
        Ok((self, socket))
    }

    /// What its relayed connections share.
    pub(super) fn relay_credentials(&self, pool: &Pool) -> Credentials {
        let security = self.config.relay.as_ref().map(|relay| relay.security.clone());
        let new = || Credentials::new(&security.unwrap_or_default(), None, pool.clone());
        self.relay_credentials.get_or_init(new).clone()
    }

    /// The host stays as it was written, since a certificate is checked against it.
    pub fn advertised(&self) -> Address {
        let own = || Address { host: self.config.address.host.clone(), port: self.address.port() };
        self.config.advertised.clone().unwrap_or_else(own)
    }
}

/// Accepts connections and reloads certificates, until the tasks are dropped.
pub fn accept(
    listeners: Vec<(Listener, TcpListener)>,
    budget: &Budget,
    pool: &Pool,
    shards: &[Sender<Accepted>],
) -> io::Result<JoinSet<()>> {
    let mut tasks = JoinSet::new();
    for (listener, socket) in listeners {
        let (listener, socket) = (Arc::new(listener), tokio::net::TcpListener::from_std(socket)?);
        if listener.tls.is_some() {
            tasks.spawn_local(reload(Arc::clone(&listener), pool.clone()));
        }
        tasks.spawn_local(deal(listener, socket, Arc::clone(&budget.door), shards.to_vec()));
    }
    Ok(tasks)
}

async fn reload(listener: Arc<Listener>, pool: Pool) {
    loop {
        tokio::time::sleep(RELOAD_INTERVAL).await;
        let listener = Arc::clone(&listener);
        pool.run(move || listener.tls.as_ref().map(Reloading::refresh)).await;
    }
}

async fn deal(
    listener: Arc<Listener>,
    socket: tokio::net::TcpListener,
    door: Arc<Door>,
    shards: Vec<Sender<Accepted>>,
) {
    let mut next_warning = Instant::now();
    for shard in shards.iter().cycle() {
        let accepted =
            socket.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?.into(), peer)));
        match accepted.map(|(socket, peer)| (socket, peer, door.admit(peer.ip()))) {
            Ok((socket, peer, Ok(account))) => {
                _ = shard
                    .send(Accepted { socket, peer, listener: Arc::clone(&listener), account })
                    .await
            }
            Ok((_, peer, Err(key))) if Instant::now() >= next_warning => {
                tracing::warn!("turning {peer} and others away: {key} is reached");
                next_warning = Instant::now() + WARNING_INTERVAL;
            }
            Ok(_) => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(settings: &[(&str, &str)]) -> Result<bool, String> {
        let config = NodeConfig::new(&settings.iter().copied().collect());
        let config = config.map_err(|error| error.to_string())?;
        check(&config).map(|_| config.enforces_acls()).map_err(|error| error.to_string())
    }

    #[test]
    fn beyond_loopback_every_listener_authenticates_or_the_network_is_trusted() {
        let trusted = ("mirror.network.trusted", "true");
        assert_eq!(checked(&[]), Ok(false));
        assert_eq!(checked(&[("listeners", "192.0.2.1:9"), trusted]), Ok(false));
        assert_eq!(checked(&[("listeners", "sasl_plaintext://192.0.2.1:9,127.0.0.1:8")]), Ok(true));
        let sasl = ("listeners", "SASL_PLAINTEXT://:9");
        assert_eq!(checked(&[sasl, ("advertised.listeners", "SASL_PLAINTEXT://node:9")]), Ok(true));
        let disguise = ("listener.security.protocol.map", "SASL_PLAINTEXT:PLAINTEXT");
        let refusals: [(&[_], _); 9] = [
            (&[("listeners", "SASL_PLAINTEXT://127.0.0.1:8,192.0.2.1:9")], "not a loopback"),
            (
                &[("listeners", "SSL://192.0.2.1:9"), ("ssl.client.auth", "requested")],
                "not a loopback",
            ),
            (&[("listeners", "192.0.2.1:9"), ("ssl.client.auth", "required")], "not a loopback"),
            (&[sasl, disguise], "not a loopback"),
            (&[sasl], "advertised.listeners"),
            (&[sasl, ("sasl.enabled.mechanisms", ",")], "list SCRAM-SHA-256"),
            (&[("listeners", "OUTER://127.0.0.1:9")], "OUTER has no protocol"),
            (&[("listeners", "127.0.0.1:8,127.0.0.1:9")], "two listeners"),
            (&[("listeners", "SSL://127.0.0.1:9")], "ssl.keystore.location"),
        ];
        for (settings, reason) in refusals {
            let error = checked(settings).unwrap_err();
            assert!(error.contains(reason), "{settings:?}: {error}");
        }
    }
}
