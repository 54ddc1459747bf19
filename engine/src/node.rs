//! Starts a node's threads, connects them, and stops them again.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use kmirror_io::mailbox::{self, Sender};
use kmirror_io::{Backend, Cores, Pool, spawn_shard};
use tokio::sync::oneshot;

use crate::config::{ConfigError, MirrorConfig, NodeConfig};
use crate::coordinator::{self, Inputs, Surroundings};
use crate::destination::{Destination, Standalone};
use crate::fetcher::{self, Command, Report, Throttle};
use crate::log::{DataDirectory, DirectoryError, LogError};
use crate::protocol::admin::Refusal;
use crate::server::{self, Accepted, Budget, Groups, ListenError, Listener, Service, Users};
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
    #[error(transparent)]
    Listen(#[from] ListenError),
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
        let checked = server::check(&config)?;
        let directory = DataDirectory::open(&config.directory, config.segment_bytes)?;
        directory.set_guarded(config.enforces_acls())?;
        let listeners = checked.into_iter().map(Listener::bind).collect::<Result<Vec<_>, _>>()?;
        let address = listeners[0].0.address;
        let pool = Pool::new().map_err(Failure::Threads)?;
        let (standalone, state) = Standalone::open(directory, pool.clone())?;

        let (stop, stopped) = oneshot::channel();
        let (outcome, outcomes) = mpsc::channel();
        let groups = Groups::new(standalone.offsets(), config.initial_rebalance_delay);
        let budget = Arc::new(Budget::new(config.client_limits));
        let parts =
            Parts { config, backend, budget, pool, standalone, groups, throttle: Arc::default() };
        let thread = spawn_shard("kmirror-coord".into(), None, Backend::Epoll, async move || {
            let ended =
                parts.run(listeners, state, seed, || _ = outcome.send(Ok(())), stopped).await;
            let _ = outcome.send(ended);
        });
        let node =
            Self { address, running: Some((stop, thread.map_err(Failure::Threads)?)), outcomes };
        node.outcomes.recv().unwrap_or(Err(Failure::Panicked)).map(|()| node)
    }

    /// The address of the node's first listener.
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

struct Parts {
    config: NodeConfig,
    backend: Backend,
    budget: Arc<Budget>,
    pool: Pool,
    standalone: Standalone,
    groups: Groups,
    throttle: Arc<Throttle>,
}

struct ShardHandle {
    commands: Sender<Command>,
    connections: Sender<Accepted>,
    thread: JoinHandle<()>,
}

impl Parts {
    /// The life of the coordinator's thread.
    async fn run(
        self,
        listeners: Vec<(Listener, TcpListener)>,
        state: State,
        seed: Option<Seed>,
        started: impl FnOnce(),
        stop: oneshot::Receiver<()>,
    ) -> Result<(), Failure> {
        let mut shards = Vec::new();
        let served = async {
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
            for (Listener { address, config, .. }, _) in &listeners {
                tracing::info!(
                    "listening on {address} ({}; {} shards on {})",
                    config.name,
                    shards.len(),
                    self.backend
                );
            }
            let inboxes: Vec<_> = shards.iter().map(|shard| shard.connections.clone()).collect();
            let accepting = server::accept(listeners, &self.budget, &self.pool, &inboxes)
                .map_err(Failure::Threads)?;
            started();
            tokio::select! {
                () = coordinator.run(inputs, async { _ = stop.await }) => {}
                _ = accepting.join_all() => {}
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
        let service = Service {
            node_id: self.config.node_id,
            acls: self.standalone.subscribe_acls(),
            super_users: self.config.enforces_acls().then(|| self.config.super_users.clone()),
            users: Users::of(&self.config),
            budget: Arc::clone(&self.budget),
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
            let service = service.clone();
            let thread = spawn_shard(
                format!("kmirror-{index}"),
                cores.for_shard(index),
                self.backend,
                async move || {
                    tokio::task::spawn_local(server::serve(service, connection_inbox));
                    fetcher::run(shard, command_inbox).await;
                },
            )?;
            shards.push(ShardHandle { commands, connections, thread });
        }
        Ok(Inputs { reports, requests })
    }
}
