//! A machine that runs a standalone node: the product's coordinator, fetcher and server, on a real
//! directory. It can crash between any two steps.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use kmirror_io::{Pool, mailbox, memory};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, LocalSet, spawn_local};

use crate::client::{ClientSettings, Connection, Credentials};
use crate::config::{ClientSecurity, NodeConfig};
use crate::coordinator::{self, Inputs, Surroundings};
use crate::destination::Standalone;
use crate::id::Id;
use crate::log::DataDirectory;
use crate::server::{self, Accepted, Budget, Groups, Offer, Service, Store, Users};
use crate::simulation::history::{chance, count, millis, note};
use crate::{crash, fetcher};

pub struct Host {
    pub index: usize,
    pub directory: PathBuf,
    config: NodeConfig,
    /// How many steps it takes before it crashes.
    pub steps_left: Cell<Option<u32>>,
    /// `None` while it runs.
    stopped_at: Cell<Option<SystemTime>>,
    /// There once it serves.
    pub store: RefCell<Option<Standalone>>,
    task: RefCell<Option<JoinHandle<()>>>,
    idle: RefCell<Vec<Connection>>,
}

pub fn address(index: usize) -> String {
    format!("127.0.0.1:{}", 9192 + index)
}

/// Each job of the coordinator's pool is a step, and other tasks go on while it waits for one.
fn after_job() -> Duration {
    crash::point();
    if chance(60) { Duration::ZERO } else { millis(1..=4) }
}

/// A shard's jobs hold a log's writer, for which no other job could wait on the one thread.
fn after_shard_job() -> Duration {
    crash::point();
    Duration::ZERO
}

impl Host {
    pub fn new(index: usize, root: &Path) -> Rc<Self> {
        let directory = root.join(index.to_string());
        // In the way of the reserve, since allocating that would take as long as the rest.
        fs::create_dir_all(directory.join("kmirror.reserve")).unwrap();
        let cluster_id = Id(uuid::Uuid::from_u128(fastrand::u128(1..)));
        let identity = format!(r#"{{"formatVersion":1,"clusterId":"{cluster_id}"}}"#);
        fs::write(directory.join("kmirror.json"), identity).unwrap();
        let settings = [
            ("log.dirs", directory.to_str().unwrap()),
            ("listeners", &address(index)),
            ("log.cleaner.backoff.ms", "3000"),
            ("log.cleaner.dedupe.buffer.size", "4096"),
            ("log.retention.check.interval.ms", "4000"),
        ];
        Rc::new(Self {
            index,
            config: NodeConfig::new(&settings.into_iter().collect()).unwrap(),
            directory,
            steps_left: Cell::new(None),
            stopped_at: Cell::new(Some(SystemTime::now())),
            store: RefCell::default(),
            task: RefCell::default(),
            idle: RefCell::default(),
        })
    }

    pub fn is_up(&self) -> bool {
        self.stopped_at.get().is_none()
    }

    /// Takes the directory away. The node keeps no file open, so whatever it still does leaves no trace.
    pub fn crash(&self) {
        note!("node {} crashes", self.index);
        count("crashes");
        self.stopped_at.set(Some(SystemTime::now()));
        fs::rename(&self.directory, self.directory.with_extension("crashed")).unwrap();
        self.store.take();
        self.task.borrow().iter().for_each(JoinHandle::abort);
    }

    fn take_step(&self) {
        let left = self.steps_left.get();
        self.steps_left.set(left.and_then(|left| left.checked_sub(1)));
        if left == Some(0) {
            memory::mute(true);
            self.crash();
        }
    }

    /// Returns once the node serves, or has crashed again.
    pub async fn start(self: &Rc<Self>) -> Result<(), String> {
        if let Some(task) = self.task.take() {
            let _ = task.await;
            self.restore_directory().unwrap();
        }
        note!("node {} starts", self.index);
        self.idle.take();
        self.stopped_at.set(None);
        let ((started, outcome), host) = (oneshot::channel(), Rc::clone(self));
        self.task.replace(Some(spawn_local(async move {
            let (tasks, stepping) = (LocalSet::new(), Rc::clone(&host));
            let step: Rc<dyn Fn()> = Rc::new(move || stepping.take_step());
            let mut life = Box::pin(tasks.run_until(async {
                let mut started = Some(started);
                let error = host.run(|| _ = started.take().unwrap().send(Ok(()))).await;
                started.map(|started| started.send(error));
            }));
            let live = std::future::poll_fn(|context| {
                crash::INTERCEPTOR.set(Some(Rc::clone(&step)));
                let polled = life.as_mut().poll(context);
                crash::INTERCEPTOR.set(None);
                memory::mute(false);
                if host.is_up() { polled } else { Poll::Ready(()) }
            });
            live.await;
            host.store.take();
        })));
        match outcome.await {
            Ok(Err(error)) if self.is_up() => Err(format!("a node cannot start: {error}")),
            _ => Ok(()),
        }
    }

    fn restore_directory(&self) -> std::io::Result<()> {
        let _ = fs::remove_dir_all(&self.directory);
        fs::rename(self.directory.with_extension("crashed"), &self.directory)?;
        // A process that another test is starting can hold the old lock for a moment.
        fs::remove_file(self.directory.join(".lock"))?;
        // Recovery dates unsynced batches by their file, which has the machine's time.
        for log in fs::read_dir(&self.directory)? {
            let files = fs::read_dir(log?.path()).into_iter().flatten().flatten();
            for path in files.map(|file| file.path()) {
                if path.extension().is_some_and(|extension| extension == "log") {
                    File::open(path)?.set_modified(self.stopped_at.get().unwrap())?;
                }
            }
        }
        Ok(())
    }

    /// What [`crate::Node`] does with threads, for one shard.
    async fn run(&self, started: impl FnOnce()) -> anyhow::Result<()> {
        let config = self.config.clone();
        let (pool, shard_pool) = (Pool::inline(after_job), Pool::inline(after_shard_job));
        let directory = DataDirectory::open(&config.directory, config.segment_bytes)?;
        let cluster_id = directory.cluster_id().to_string();
        let (standalone, state) = Standalone::open(directory, pool.clone())?;

        let ((reporter, reports), (asker, requests)) = (mailbox::bounded(4), mailbox::bounded(4));
        let ((shard, commands), (dealer, connections)) = (mailbox::bounded(4), mailbox::bounded(4));
        let (throttle, budget) = (Arc::default(), Arc::new(Budget::new(config.client_limits)));
        let fetching = fetcher::Shard {
            node_id: config.node_id,
            cluster_id,
            index: 0,
            pool: shard_pool.clone(),
            throttle: Arc::clone(&throttle),
            reports: reporter,
            backlog_turn: Default::default(),
        };
        spawn_local(fetcher::run(fetching, commands));
        let service = Service {
            node_id: config.node_id,
            acls: standalone.subscribe_acls(),
            super_users: None,
            users: Users::of(&config),
            budget: Arc::clone(&budget),
            coordinator: asker,
            pool: shard_pool,
        };
        let groups = Groups::new(standalone.offsets(), Duration::ZERO);
        let offer = Offer::Standalone(Store { catalog: standalone.subscribe(), groups });
        spawn_local(server::serve(service, offer, connections));

        let around = Surroundings { config: config.clone(), throttle, pool, shards: vec![shard] };
        let coordinator = coordinator::start(around, standalone.clone(), state, None).await?;
        let listener = Arc::new(server::check(&config)?.remove(0));
        let mut links = memory::listen(listener.address);
        spawn_local(async move {
            while let Some(link) = links.recv().await {
                let _ = dealer.send(Accepted::local(link, Arc::clone(&listener), &budget)).await;
            }
        });
        spawn_local(standalone.clone().keep_up(config));
        self.store.replace(Some(standalone));
        started();
        coordinator.run(Inputs { reports, requests }, std::future::pending()).await;
        Ok(())
    }

    pub async fn connect(&self) -> Option<Connection> {
        let pool = Pool::inline(Duration::default);
        let settings = ClientSettings {
            credentials: Credentials::new(&ClientSecurity::default(), None, pool),
            client_id: "simulation".into(),
            connect_timeout: Duration::from_secs(60),
            request_timeout: Duration::from_secs(60),
        };
        Connection::open(&address(self.index).parse().unwrap(), &settings).await.ok()
    }

    /// Runs `exchange` as a client. Only a crash may keep it from its answer.
    pub async fn call<T>(
        &self,
        exchange: impl AsyncFnOnce(&mut Connection) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let attempt = async {
            let idle = self.idle.borrow_mut().pop();
            let mut connection = if let Some(idle) = idle { idle } else { self.connect().await? };
            exchange(&mut connection).await.inspect(|_| self.idle.borrow_mut().push(connection))
        };
        match attempt.await {
            None if self.is_up() => Err(format!("node {} does not answer", self.index)),
            answer => Ok(answer),
        }
    }
}
