//! Starts a node's threads, connects them, and stops them again.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use kmirror_io::mailbox::{self, Sender};
use kmirror_io::{Backend, Cores, Pool, spawn_shard};
use tokio::sync::oneshot;

use crate::config::{Address, ConfigError, MirrorConfig, NodeConfig};
use crate::coordinator::{self, Inputs, Surroundings};
use crate::destination::{Destination, Standalone};
use crate::fetcher::{self, Command, Report, Throttle};
use crate::log::{DataDirectory, DirectoryError, LogError};
use crate::protocol::admin::Refusal;
use crate::server::{self, Endpoint, Groups};
use crate::state::{Seed, State};

const MAILBOX_CAPACITY: usize = 1024;

/// Why a node cannot start, or could not stop cleanly.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct NodeError(#[from] Failure);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Directory(#[from] DirectoryError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Seed(#[from] Refusal),
    #[error("cannot listen on {address}: {cause}; choose another address")]
    Listen { address: Address, cause: io::Error },
    #[error(
        "{0} is not a loopback address, and anyone who reached it could read every topic; listen on 127.0.0.1"
    )]
    Exposed(Address),
    #[error("cannot start the node's threads: {0}")]
    Threads(io::Error),
    #[error("the coordinator's thread has panicked")]
    Panicked,
}

/// A running node. Dropping it stops it, as [`Node::stop`] does.
pub struct Node {
    address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    /// The coordinator's thread says here how starting went, and later how stopping did.
    outcomes: mpsc::Receiver<Result<(), Failure>>,
}

impl Node {
    /// Recovers the data directory, goes on with its mirrors and serves clients. With a `seed`, it
    /// also has the mirror `default`. It blocks until the node serves, which needs no source.
    pub fn start(config: NodeConfig, seed: Option<Seed>) -> Result<Self, NodeError> {
        Ok(Self::launch(config, seed)?)
    }

    fn launch(config: NodeConfig, seed: Option<Seed>) -> Result<Self, Failure> {
        let seed = seed.map(check_seed).transpose()?;
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let backend = choose_backend(config.backend)?;
        let address = resolve_listener(&config.listener)?;
        let directory = DataDirectory::open(&config.directory, config.segment_bytes)?;
        let listen_failed = |cause| Failure::Listen { address: config.listener.clone(), cause };
        let listener = kmirror_io::listen(address).map_err(listen_failed)?;
        let address = listener.local_addr().map_err(listen_failed)?;
        let pool = Pool::new().map_err(Failure::Threads)?;
        let (standalone, state) = Standalone::open(directory, pool.clone())?;

        let (stop, stopped) = oneshot::channel();
        let (outcome, outcomes) = mpsc::channel();
        let groups = Groups::new(standalone.offsets(), config.initial_rebalance_delay);
        let parts =
            Parts { config, backend, address, pool, standalone, groups, throttle: Arc::default() };
        let thread = spawn_shard("kmirror-coord".into(), None, Backend::Epoll, async move || {
            let ended =
                parts.run(listener, state, seed, || _ = outcome.send(Ok(())), stopped).await;
            let _ = outcome.send(ended);
        });
        let node =
            Self { address, running: Some((stop, thread.map_err(Failure::Threads)?)), outcomes };
        node.outcomes.recv().unwrap_or(Err(Failure::Panicked)).map(|()| node)
    }

    /// The address that the node listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Stops fetching and serving, syncs every log and unlocks the directory. It blocks until then.
    pub fn stop(mut self) -> Result<(), NodeError> {
        self.join();
        Ok(self.outcomes.recv().unwrap_or(Err(Failure::Panicked))?)
    }

    fn join(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // A panic shows as a missing outcome.
            let _ = thread.join();
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.join();
    }
}

fn check_seed(seed: Seed) -> Result<Seed, ConfigError> {
    let config = MirrorConfig::new(&seed.config)?;
    config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(Seed { config: config.properties, ..seed })
}

fn choose_backend(wanted: Option<Backend>) -> Result<Backend, Failure> {
    if wanted == Some(Backend::Epoll) {
        return Ok(Backend::Epoll);
    }
    match Backend::probe_io_uring() {
        Ok(()) => Ok(Backend::IoUring),
        Err(refusal) if wanted.is_some() => Err(Failure::Threads(refusal)),
        Err(refusal) => {
            tracing::warn!("{refusal}; running on epoll instead");
            Ok(Backend::Epoll)
        }
    }
}

fn resolve_listener(listener: &Address) -> Result<SocketAddr, Failure> {
    let resolved = (listener.host.as_str(), listener.port).to_socket_addrs();
    let first =
        resolved.and_then(|mut addresses| addresses.next().ok_or(io::ErrorKind::NotFound.into()));
    let address = first.map_err(|cause| Failure::Listen { address: listener.clone(), cause })?;
    if address.ip().is_loopback() { Ok(address) } else { Err(Failure::Exposed(listener.clone())) }
}

struct Parts {
    config: NodeConfig,
    backend: Backend,
    address: SocketAddr,
    pool: Pool,
    standalone: Standalone,
    groups: Groups,
    throttle: Arc<Throttle>,
}

struct ShardHandle {
    commands: Sender<Command>,
    connections: Sender<TcpStream>,
    thread: JoinHandle<()>,
}

impl Parts {
    /// The life of the coordinator's thread.
    async fn run(
        self,
        listener: TcpListener,
        state: State,
        seed: Option<Seed>,
        started: impl FnOnce(),
        stop: oneshot::Receiver<()>,
    ) -> Result<(), Failure> {
        let mut shards = Vec::new();
        let served = async {
            let listener = tokio::net::TcpListener::from_std(listener).map_err(Failure::Threads)?;
            let inputs = self.start_shards(&mut shards).map_err(Failure::Threads)?;
            let commands = shards.iter().map(|shard| shard.commands.clone()).collect();
            let around = Surroundings {
                config: self.config.clone(),
                throttle: Arc::clone(&self.throttle),
                pool: self.pool.clone(),
                shards: commands,
            };
            let coordinator =
                coordinator::start(around, self.standalone.clone(), state, seed).await?;
            tracing::info!(
                "listening on {} ({} shards on {})",
                self.address,
                shards.len(),
                self.backend
            );
            started();
            tokio::select! {
                () = coordinator.run(inputs, async { _ = stop.await }) => {}
                () = server::accept(listener, shards.iter().map(|shard| shard.connections.clone()).collect()) => {}
                () = self.standalone.clone().keep_up(self.config.clone()) => {}
                () = self.groups.clone().keep_time() => {}
            }
            Ok::<_, Failure>(())
        };
        let served = served.await;
        for shard in &shards {
            let _ = shard.commands.send(Command::Exit).await;
        }
        let standalone = self.standalone;
        let closed = self.pool.run(move || {
            shards.into_iter().for_each(|shard| _ = shard.thread.join());
            standalone.close()
        });
        served.and(closed.await.map_err(Failure::Log))
    }

    fn start_shards(&self, shards: &mut Vec<ShardHandle>) -> io::Result<Inputs> {
        let (report_sender, reports) = mailbox::bounded::<Report>(MAILBOX_CAPACITY);
        let (coordinator, requests) = mailbox::bounded(MAILBOX_CAPACITY);
        let own_address =
            || Address { host: self.address.ip().to_string(), port: self.address.port() };
        let endpoint = Endpoint {
            node_id: self.config.node_id,
            advertised: self.config.advertised.clone().unwrap_or_else(own_address),
            catalog: self.standalone.subscribe(),
            coordinator,
            groups: self.groups.clone(),
            pool: self.pool.clone(),
        };
        let cores = Cores::allowed()?;
        for index in 0..self.config.shards.unwrap_or(cores.count()) {
            let (commands, command_inbox) = mailbox::bounded(MAILBOX_CAPACITY);
            let (connections, connection_inbox) = mailbox::bounded(MAILBOX_CAPACITY);
            let shard = fetcher::Shard {
                node_id: self.config.node_id,
                cluster_id: self.standalone.catalog().cluster_id.clone(),
                index,
                throttle: Arc::clone(&self.throttle),
                pool: self.pool.clone(),
                reports: report_sender.clone(),
            };
            let endpoint = endpoint.clone();
            let thread = spawn_shard(
                format!("kmirror-{index}"),
                cores.for_shard(index),
                self.backend,
                async move || {
                    tokio::task::spawn_local(server::serve(endpoint, connection_inbox));
                    fetcher::run(shard, command_inbox).await;
                },
            )?;
            shards.push(ShardHandle { commands, connections, thread });
        }
        Ok(Inputs { reports, requests })
    }
}
