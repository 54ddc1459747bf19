//! Background threads for work that waits or computes for long.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::{io, thread};

use rustix::thread::{sched_getaffinity, sched_setaffinity};
use tokio::runtime::Runtime;

/// Threads start on demand. Most of them wait for the disk, so there may be more than cores.
const THREADS_MAX: usize = 64;
/// How many items of one list wait for the disk at once.
const MAP_THREADS: usize = 16;
const SIDE_STACK_BYTES: usize = 256 << 10;

/// A handle to the background threads. They end with the last handle.
#[derive(Clone, Debug)]
pub struct Pool {
    threads: Arc<Threads>,
    #[cfg(feature = "simulation")]
    pause: Option<fn() -> std::time::Duration>,
}

#[derive(Debug)]
struct Threads(Option<Runtime>);

impl Pool {
    /// A pool whose threads may use the cores that the calling thread may use.
    pub fn new() -> io::Result<Self> {
        let cores = sched_getaffinity(None)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .thread_name("kmirror-pool")
            .max_blocking_threads(THREADS_MAX)
            // A thread that a shard starts would inherit the shard's one core.
            .on_thread_start(move || _ = sched_setaffinity(None, &cores))
            .build()?;
        Ok(Self {
            threads: Arc::new(Threads(Some(runtime))),
            #[cfg(feature = "simulation")]
            pause: None,
        })
    }

    /// A pool without threads. Each job runs where it is started, and `pause` then says how long its
    /// result takes to arrive.
    #[cfg(feature = "simulation")]
    pub fn inline(pause: fn() -> std::time::Duration) -> Self {
        Self { threads: Arc::new(Threads(None)), pause: Some(pause) }
    }

    /// Starts `work` at once. It runs to its end, whether or not the result is awaited.
    pub fn run<T, W>(&self, work: W) -> impl Future<Output = T> + Send + Sync + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce() -> T + Send + 'static,
    {
        #[cfg(feature = "simulation")]
        {
            let job = match self.pause {
                // The mutex makes the future `Sync`, and the box keeps it small.
                Some(pause) => Err((Box::new(std::sync::Mutex::new(work())), pause())),
                None => Ok(self.start(work)),
            };
            async move {
                let (result, pause) = match job {
                    Ok(started) => return started.await,
                    Err(done) => done,
                };
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
                result.into_inner().expect("it has never been locked")
            }
        }
        #[cfg(not(feature = "simulation"))]
        self.start(work)
    }

    fn start<T, W>(&self, work: W) -> impl Future<Output = T> + Send + Sync + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce() -> T + Send + 'static,
    {
        let job = self
            .threads
            .0
            .as_ref()
            .expect("the runtime lives as long as its handles")
            .spawn_blocking(work);
        let alive = self.clone();
        async move {
            let outcome = job.await;
            drop(alive);
            outcome.unwrap_or_else(|failure| resume_unwind(failure.into_panic()))
        }
    }

    /// Runs `work` for each of `items`, on several threads, and returns the results in order.
    pub async fn map<T, R>(
        &self,
        items: Vec<T>,
        work: impl Fn(T) -> R + Send + Sync + 'static,
    ) -> Vec<R>
    where
        T: Send + 'static,
        R: Send + 'static,
    {
        let (work, share) = (Arc::new(work), items.len().div_ceil(MAP_THREADS));
        let (mut items, mut jobs, mut results) = (items.into_iter(), Vec::new(), Vec::new());
        while items.len() > 0 {
            let (work, items): (_, Vec<_>) =
                (Arc::clone(&work), items.by_ref().take(share).collect());
            jobs.push(self.run(move || items.into_iter().map(&*work).collect::<Vec<_>>()));
        }
        for job in jobs {
            results.extend(job.await);
        }
        results
    }
}

/// As [`Pool::map`], for code that is in the pool already and has only borrowed its items.
pub fn side_by_side<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let run = |share: &[T]| share.iter().map(&work).collect::<Vec<_>>();
    #[cfg(feature = "simulation")]
    if crate::memory::is_started() {
        return run(items);
    }
    let mut shares = items.chunks(items.len().div_ceil(MAP_THREADS).max(1));
    let own = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let spawn = |share| {
            let builder = thread::Builder::new().stack_size(SIDE_STACK_BYTES);
            builder.spawn_scoped(scope, move || run(share)).map_err(|_| share)
        };
        let others: Vec<_> = shares.map(spawn).collect();
        let mut results = run(own);
        for other in others {
            results.extend(match other {
                Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
                Err(share) => run(share),
            });
        }
        results
    })
}

/// Waits for `work` on a new thread. Tokio forbids its blocking locks on a runtime's thread, which the
/// caller's may be.
pub fn off_runtime<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| resume_unwind(panic))
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A plain drop waits for the threads, which is not allowed in async code.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
