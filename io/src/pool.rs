//! Background threads for work that waits or computes for long.

use std::io;
use std::sync::Arc;

use rustix::thread::{sched_getaffinity, sched_setaffinity};
use tokio::runtime::Runtime;

/// Threads start on demand. Most of them wait for the disk, so there may be more than cores.
const THREADS_MAX: usize = 64;

/// A handle to the background threads. They end with the last handle.
#[derive(Clone, Debug)]
pub struct Pool(Arc<Threads>);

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
        Ok(Self(Arc::new(Threads(Some(runtime)))))
    }

    /// Starts `work` at once. It runs to its end, whether or not the result is awaited.
    pub fn run<T, W>(&self, work: W) -> impl Future<Output = T> + Send + Sync + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce() -> T + Send + 'static,
    {
        let job = self
            .0
            .0
            .as_ref()
            .expect("the runtime lives as long as its handles")
            .spawn_blocking(work);
        let alive = self.clone();
        async move {
            let outcome = job.await;
            drop(alive);
            outcome.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A plain drop waits for the threads, which is not allowed in async code.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
