//! Starts a node's threads, connects them, and stops them again.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;
use kmirror_io::mailbox::{self, Sender};
use kmirror_io::{Backend, Cores, Pool, spawn_shard};
use tokio::sync::{oneshot, watch};

use crate::acl::Acls;
use crate::api::{AdminClient, Lease, ReadError, Reader, StateWatcher};
use crate::config::{ConfigError, MirrorConfig, NodeConfig};
use crate::coordinator::{self, Inputs, States, Surroundings};
use crate::destination::kafka::{Applicant, Endpoint};
use crate::destination::{Catalog, Destination, Standalone};
use crate::fetcher::{self, Command, Report, Throttle};
use crate::id::TopicPartition;
use crate::log::{DataDirectory, DirectoryError, LogError};
use crate::monitor::{Line, Monitor};
use crate::protocol::admin::Refusal;
use crate::pulse::{Pulses, Stall};
use crate::server::{
    self, Accepted, Budget, Groups, ListenError, Listener, Offer, Request, Service, Store, Users,
};
use crate::state::{Seed, State};

const MAILBOX_CAPACITY: usize = 1024;
/// How long a stop waits for the pool's last jobs to let go of the directory.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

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
    #[error("cannot join the cluster: {0}")]
    Join(String),
    #[error("cannot start the node's threads: {0}")]
    Threads(io::Error),
    #[error("the coordinator's thread has panicked")]
    Panicked,
}

/// A running node. Dropping it stops it, as [`Node::stop`] does.
///
/// It has its own threads. What it hands out can be moved to any thread, and does not keep it running.
pub struct Node {
    address: Option<SocketAddr>,
    handles: Handles,
    pulses: Arc<Pulses>,
    running: Running,
    /// It comes last, so that it answers while the node stops.
    monitor: Option<Monitor>,
}

/// What a node that has started gives its host.
struct Handles {
    coordinator: Sender<Request>,
    states: watch::Receiver<Arc<States>>,
    /// A joined node's logs are not for readers.
    catalog: Option<watch::Receiver<Arc<Catalog>>>,
}

/// The coordinator's thread, which says when it ends how starting or stopping went.
struct Running {
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    outcome: Arc<Mutex<Option<Result<(), Failure>>>>,
    lease: Arc<Lease>,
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
        let shards = config.shards.unwrap_or(Cores::allowed().map_err(Failure::Threads)?.count());
        let backend = choose_backend(config.backend, shards)?;
        crate::limits::check_files(config.client_sockets_max(), shards);
        let checked = server::check(&config)?;
        let directory = DataDirectory::open(&config.directory, config.segment_bytes)?;
        directory.check_advertised(config.advertised())?;
        // A run without listeners says nothing about who may use the topics after an export.
        if !checked.is_empty() {
            directory.set_guarded(config.enforces_acls())?;
        }
        let listeners = checked.into_iter().map(Listener::bind).collect::<Result<Vec<_>, _>>()?;
        let own = listeners.iter().find(|(listener, _)| listener.config.relay.is_none());
        let address = own.map(|(listener, _)| listener.address);
        let pool = Pool::new().map_err(Failure::Threads)?;
        let lease = Arc::new(Lease { directory: directory.clone(), pool: pool.clone() });

        let ((stop, stopped), (started, handles)) = (oneshot::channel(), mpsc::channel());
        let budget = Arc::new(Budget::new(config.client_limits));
        let pulses = Pulses::new(config.stall_timeout);
        let line = watch::Sender::new(None);
        let monitor = Monitor::start(&config, Arc::clone(&pulses), line.subscribe())?;
        let parts = Parts {
            config,
            backend,
            budget,
            pool,
            pulses: Arc::clone(&pulses),
            line,
            listeners,
            seed,
            started,
            stop: stopped,
        };
        let outcome = Arc::new(Mutex::new(None));
        let ended = Arc::clone(&outcome);
        let thread = spawn_shard("kmirror-coord".into(), None, Backend::Epoll, async move || {
            let pulse = parts.pulses.start();
            let outcome = parts.run(directory).await;
            pulse.end();
            *ended.lock().expect("no thread panics under this lock") = Some(outcome);
        });
        let thread = Some((stop, thread.map_err(Failure::Threads)?));
        let mut running = Running { thread, outcome, lease };
        match handles.recv() {
            Ok(handles) => Ok(Self { address, handles, pulses, running, monitor }),
            Err(_) => running.stop().and(Err(Failure::Panicked)),
        }
    }

    /// The address of the first of the node's own listeners, if it has one.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// The address of `metrics.listen`, if that is set.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.monitor.as_ref().map(|monitor| monitor.address)
    }

    /// A client for this node's admin calls. It needs no listener and no login.
    pub fn admin(&self) -> AdminClient {
        AdminClient::local(self.handles.coordinator.clone())
    }

    /// Follows the states of the mirrors' partitions.
    pub fn watch_states(&self) -> StateWatcher {
        StateWatcher::new(self.handles.states.clone())
    }

    /// A reader of one partition, which need not exist yet. It fails only on a joined node.
    pub fn reader(&self, topic: &str, partition: i32) -> Result<Reader, ReadError> {
        let catalog = self.handles.catalog.clone().ok_or(ReadError::Joined)?;
        let partition = TopicPartition { topic: topic.into(), partition };
        Ok(Reader::new(partition, catalog, Arc::downgrade(&self.running.lease)))
    }

    /// Fails if one of the node's threads is wedged or has died. It does not wait, and does not depend on
    /// a source.
    pub fn health(&self) -> Result<(), Stall> {
        self.pulses.check(Instant::now())
    }

    /// Stops fetching and serving, and syncs every log. It blocks until then.
    ///
    /// The directory is unlocked once no [`Batches`](crate::Batches) from it are left.
    pub fn stop(mut self) -> Result<(), NodeError> {
        Ok(self.running.stop()?)
    }
}

impl Running {
    fn stop(&mut self) -> Result<(), Failure> {
        let Some((stop, thread)) = self.thread.take() else { return Ok(()) };
        drop(stop);
        // A panic shows as a missing outcome.
        let _ = thread.join();
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while self.lease.directory.is_shared() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        let outcome = self.outcome.lock().expect("no thread panics under this lock").take();
        outcome.unwrap_or(Err(Failure::Panicked))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

fn check_seed(seed: Seed) -> Result<Seed, ConfigError> {
    let config = MirrorConfig::new(&seed.config)?;
    config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(Seed { config: config.properties, ..seed })
}

fn choose_backend(wanted: Option<Backend>, shards: usize) -> Result<Backend, Failure> {
    if wanted == Some(Backend::Epoll) {
        return Ok(Backend::Epoll);
    }
    match Backend::probe_io_uring(shards) {
        Ok(()) => Ok(Backend::IoUring),
        Err(refusal) if wanted.is_some() => Err(Failure::Threads(refusal)),
        Err(refusal) => {
            tracing::warn!("{refusal}; running on epoll instead");
            Ok(Backend::Epoll)
        }
    }
}

/// What the coordinator's thread starts with.
struct Parts {
    config: NodeConfig,
    backend: Backend,
    budget: Arc<Budget>,
    pool: Pool,
    pulses: Arc<Pulses>,
    line: watch::Sender<Line>,
    listeners: Vec<(Listener, TcpListener)>,
    seed: Option<Seed>,
    started: mpsc::Sender<Handles>,
    stop: oneshot::Receiver<()>,
}

/// A destination that has been opened.
struct Opened<D> {
    destination: D,
    state: State,
    offer: Offer,
    acls: watch::Receiver<Arc<Acls>>,
}

struct ShardHandle {
    commands: Sender<Command>,
    connections: Sender<Accepted>,
    thread: JoinHandle<()>,
}

impl Parts {
    /// The life of the coordinator's thread.
    async fn run(self, directory: DataDirectory) -> Result<(), Failure> {
        let (pool, config) = (self.pool.clone(), self.config.clone());
        let Some(join) = config.join.clone() else {
            let lent = pool.clone();
            let (standalone, state) = pool.run(move || Standalone::open(directory, lent)).await?;
            let groups = Groups::new(standalone.offsets(), config.initial_rebalance_delay);
            let offer = Offer::Standalone(Store {
                catalog: standalone.subscribe(),
                groups: groups.clone(),
            });
            let opened = Opened {
                destination: standalone.clone(),
                state,
                offer,
                acls: standalone.subscribe_acls(),
            };
            let served = self.serve(opened, async |work| {
                tokio::select! {
                    () = work => {}
                    () = standalone.clone().keep_up(config) => {}
                    () = groups.keep_time() => {}
                }
            });
            return served
                .await
                .and(pool.run(move || standalone.close()).await.map_err(Failure::Log));
        };
        let relayed = self.listeners.iter().filter(|(listener, _)| listener.config.relay.is_some());
        let endpoints = relayed.map(|(listener, _)| Endpoint {
            name: listener.config.name.clone(),
            address: listener.advertised(),
            security_protocol: listener.config.protocol_id() as i16,
        });
        let applicant = Applicant {
            node_id: config.node_id,
            config: join,
            directory: directory.path().into(),
            endpoints: endpoints.collect(),
            pool: pool.clone(),
        };
        let (joined, state) = applicant.join().await.map_err(Failure::Join)?;
        let offer = Offer::Joined(joined.guest(config.super_users));
        let opened =
            Opened { destination: Rc::clone(&joined), state, offer, acls: joined.subscribe_acls() };
        self.serve(opened, async |work| joined.run(work).await).await
    }

    /// Runs the shards and the coordinator. `accompany` does the destination's own work around theirs.
    async fn serve<D: Destination>(
        self,
        opened: Opened<D>,
        accompany: impl AsyncFnOnce(LocalBoxFuture<'_, ()>),
    ) -> Result<(), Failure> {
        let (mut shards, throttle) = (Vec::new(), Arc::default());
        let inputs = self.start_shards(&opened, &throttle, &mut shards);
        let catalog = match opened.offer {
            Offer::Standalone(store) => Some(store.catalog),
            Offer::Joined(_) => None,
        };
        let Self { config, backend, budget, pool, line, listeners, seed, started, stop, .. } = self;
        let served = async {
            let (inputs, requests) = inputs.map_err(Failure::Threads)?;
            let commands = shards.iter().map(|shard| shard.commands.clone()).collect();
            let around = Surroundings { config, throttle, pool: pool.clone(), shards: commands };
            let coordinator =
                coordinator::start(around, opened.destination, opened.state, seed).await?;
            line.send_replace(Some(AdminClient::local(requests.clone())));
            for (Listener { address, config, .. }, _) in &listeners {
                tracing::info!(
                    "listening on {address} ({}; {} shards on {backend})",
                    config.name,
                    shards.len()
                );
            }
            let inboxes: Vec<_> = shards.iter().map(|shard| shard.connections.clone()).collect();
            let _accepting =
                server::accept(listeners, &budget, &pool, &inboxes).map_err(Failure::Threads)?;
            let states = coordinator.states.clone();
            let _ = started.send(Handles { coordinator: requests, states, catalog });
            let stop = async {
                let _ = stop.await;
                line.send_replace(None);
            };
            accompany(Box::pin(coordinator.run(inputs, stop))).await;
            Ok::<_, Failure>(())
        };
        let served = served.await;
        for shard in &shards {
            let _ = shard.commands.send(Command::Exit).await;
        }
        pool.run(move || shards.into_iter().for_each(|shard| _ = shard.thread.join())).await;
        served
    }

    fn start_shards<D: Destination>(
        &self,
        opened: &Opened<D>,
        throttle: &Arc<Throttle>,
        shards: &mut Vec<ShardHandle>,
    ) -> io::Result<(Inputs, Sender<Request>)> {
        let (report_sender, reports) = mailbox::bounded::<Report>(MAILBOX_CAPACITY);
        let (coordinator, requests) = mailbox::bounded(MAILBOX_CAPACITY);
        let service = Service {
            node_id: self.config.node_id,
            acls: opened.acls.clone(),
            super_users: self.config.enforces_acls().then(|| self.config.super_users.clone()),
            users: Users::of(&self.config),
            budget: Arc::clone(&self.budget),
            coordinator,
            pool: self.pool.clone(),
        };
        let cores = Cores::allowed()?;
        for index in 0..self.config.shards.unwrap_or(cores.count()) {
            let (commands, command_inbox) = mailbox::bounded(MAILBOX_CAPACITY);
            let (connections, connection_inbox) = mailbox::bounded(MAILBOX_CAPACITY);
            let shard = fetcher::Shard {
                node_id: self.config.node_id,
                cluster_id: opened.destination.catalog().cluster_id.clone(),
                index,
                throttle: Arc::clone(throttle),
                pool: self.pool.clone(),
                reports: report_sender.clone(),
                backlog_turn: Default::default(),
            };
            let (service, offer) = (service.clone(), opened.offer.clone());
            let pulses = Arc::clone(&self.pulses);
            let thread = spawn_shard(
                format!("kmirror-{index}"),
                cores.for_shard(index),
                self.backend,
                async move || {
                    tokio::task::spawn_local(server::serve(service, offer, connection_inbox));
                    let pulse = pulses.start();
                    fetcher::run(shard, command_inbox).await;
                    pulse.end();
                },
            )?;
            shards.push(ShardHandle { commands, connections, thread });
        }
        Ok((Inputs { reports, requests }, service.coordinator))
    }
}
