//! Shard threads: one single-threaded runtime each, pinned to a core.

use std::cell::Cell;
use std::thread::JoinHandle;
use std::{fmt, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{limits, ring, socket};

/// As a main thread's. A build without optimization copies large futures on the stack.
const STACK_BYTES: usize = 8 << 20;

/// How a shard waits for its sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// One ring for each shard.
    IoUring,
    /// Plain Tokio, for hosts that refuse io_uring.
    Epoll,
}

thread_local! {
    static BACKEND: Cell<Backend> = const { Cell::new(Backend::Epoll) };
}

impl Backend {
    /// Tries to set up a ring for each shard. The error says why the host refuses, and what would allow it.
    pub fn probe_io_uring(shards: usize) -> io::Result<()> {
        ring::probe(shards).map_err(|error| {
            let advice = match (error.raw_os_error(), limits::locked_bytes_max()) {
                (Some(libc::EPERM | libc::EACCES), _) => {
                    "a seccomp profile or kernel.io_uring_disabled forbids it".into()
                }
                (Some(libc::ENOMEM), Some(limit)) => format!(
                    "{shards} shards lock {} KiB, and all of this user's processes may lock {} KiB; \
                     raise that (ulimit -l, or LimitMEMLOCK in a systemd unit)",
                    shards * ring::LOCKED_KIB,
                    limit >> 10
                ),
                (Some(libc::ENOMEM), None) => "the machine is short of memory".into(),
                (Some(libc::EMFILE), _) => "raise the limit on open files (ulimit -n)".into(),
                _ => "it needs Linux 5.19 or later, and no seccomp profile that hides it".into(),
            };
            io::Error::new(error.kind(), format!("io_uring is refused ({error}): {advice}"))
        })
    }

    /// The back end of this thread. Any thread that is not a shard uses plain Tokio.
    pub(crate) fn current() -> Self {
        BACKEND.get()
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::IoUring => "io_uring",
            Self::Epoll => "epoll",
        })
    }
}

/// The cores that this process may use.
#[derive(Debug)]
pub struct Cores {
    allowed: Vec<usize>,
    usable: usize,
}

impl Cores {
    /// Reads the affinity mask and the CPU quota.
    pub fn allowed() -> io::Result<Self> {
        let mask = sched_getaffinity(None)?;
        let allowed = (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect();
        Ok(Self { allowed, usable: std::thread::available_parallelism()?.get() })
    }

    /// How many cores can be kept busy.
    pub fn count(&self) -> usize {
        self.usable
    }

    /// The core for shard `index`. There is none under a CPU quota: every container on the host
    /// would choose the same few cores.
    pub fn for_shard(&self, index: usize) -> Option<usize> {
        (self.usable >= self.allowed.len()).then(|| self.allowed[index % self.allowed.len()])
    }
}

/// Starts a thread that runs `main` to its end, and returns once its runtime is up.
///
/// `main` may start tasks with [`tokio::task::spawn_local`]. When it returns, every socket of the
/// thread is shut down and the tasks that remain are dropped.
pub fn spawn_shard<F: Future<Output = ()>>(
    name: String,
    core: Option<usize>,
    backend: Backend,
    main: impl FnOnce() -> F + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (report, started) = crossbeam::channel::bounded(1);
    let thread =
        std::thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(move || {
            let outcome = run(core, backend, async {
                let _ = report.send(Ok(()));
                main().await;
                socket::close_all();
            });
            if outcome.is_err() {
                let _ = report.send(outcome);
            }
        })?;
    started.recv().map_err(io::Error::other)??;
    Ok(thread)
}

/// Runs `main` on a thread and a runtime of its own, so that the caller needs none. Dropping the future
/// ends it.
pub async fn run_apart<T: Send + 'static>(
    name: &str,
    main: impl AsyncFnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (mut reply, answer) = tokio::sync::oneshot::channel();
    spawn_shard(name.into(), None, Backend::Epoll, async move || {
        tokio::select! {
            result = main() => drop(reply.send(result)),
            () = reply.closed() => {}
        }
    })?;
    answer.await.map_err(|_| io::Error::other(format!("the thread {name} has panicked")))
}

fn run(core: Option<usize>, backend: Backend, main: impl Future<Output = ()>) -> io::Result<()> {
    if let Some(core) = core {
        let mut mask = CpuSet::new();
        mask.set(core);
        sched_setaffinity(None, &mask)?;
    }
    BACKEND.set(backend);
    match backend {
        Backend::IoUring => ring::block_on(main),
        Backend::Epoll => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            tokio::task::LocalSet::new().block_on(&runtime, main);
            Ok(())
        }
    }
}
