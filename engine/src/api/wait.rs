//! The engine's futures, for code that is not async.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Blocks the thread for a future of this crate. Async code uses `.await` instead; this would hold up
/// its runtime's thread, though never for longer than the engine takes.
pub trait Wait: Future + Sized {
    /// Waits for the result.
    fn wait(self) -> Self::Output {
        self.wait_timeout(Duration::MAX).expect("that time never comes")
    }

    /// Gives up after `timeout`, and drops the future. With a timeout of zero, it tries once.
    fn wait_timeout(self, timeout: Duration) -> Option<Self::Output> {
        let deadline = Instant::now().checked_add(timeout);
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        // In a Tokio task that has used up its turn, a channel would wait for the task to yield.
        let mut future = pin!(tokio::task::coop::unconstrained(self));
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Some(output);
            }
            match deadline {
                Some(at) => thread::park_timeout(at.checked_duration_since(Instant::now())?),
                None => thread::park(),
            }
        }
    }
}

impl<F: Future> Wait for F {}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
