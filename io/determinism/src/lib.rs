//! Makes a thread's work depend on a seed alone, without a change to the code that does it.
//!
//! Only the engine's unit tests link this crate, and they know it by the name `tokio`. It is Tokio,
//! but for a `select!` that draws no lots and a mutex that needs no second thread.

#![allow(unsafe_code)]

mod system;

use std::time::Duration;

#[doc(hidden)]
pub use tokio::select as tokio_select;
pub use tokio::*;

/// Where the wall clock starts, in milliseconds since 1970.
pub const START_MS: i64 = 1_800_000_000_000;

/// Runs `main` on a clock that jumps to the next timer whenever every task waits. The standard
/// library's clocks, the order of its hash maps and `fastrand` follow `seed` for the rest of the
/// thread's life, so the thread must be a new one. Each hash map's order also depends on how many the
/// thread has made before, so `main` must not be the one to fill a cache that threads share.
pub fn simulate<T>(seed: u64, main: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    system::set_elapsed(Duration::ZERO);
    let start = time::Instant::now();
    let runtime = runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .on_thread_unpark(move || system::set_elapsed(start.elapsed()))
        .build();
    task::LocalSet::new().block_on(&runtime.expect("it needs no resources"), main)
}

/// Tokio's, with the branches tried in order. Its own generator cannot be seeded.
#[macro_export]
macro_rules! select {
    (biased; $($branches:tt)*) => { $crate::tokio_select! { biased; $($branches)* } };
    ($($branches:tt)*) => { $crate::tokio_select! { biased; $($branches)* } };
}

/// Tokio's, but for its mutex.
pub mod sync {
    use std::sync::Arc;

    pub use tokio::sync::*;

    /// Tokio's mutex, which a pool's job may also take on the thread of a runtime if it is free.
    #[derive(Debug, Default)]
    pub struct Mutex<T>(Arc<tokio::sync::Mutex<T>>);

    impl<T> Mutex<T> {
        /// An unlocked one.
        pub fn new(value: T) -> Self {
            Self(Arc::new(value.into()))
        }

        /// Waits for the lock.
        pub async fn lock_owned(self: Arc<Self>) -> OwnedMutexGuard<T> {
            Arc::clone(&self.0).lock_owned().await
        }

        /// Takes the lock if it is free.
        pub fn try_lock_owned(self: Arc<Self>) -> Result<OwnedMutexGuard<T>, TryLockError> {
            Arc::clone(&self.0).try_lock_owned()
        }

        /// Blocks the thread for the lock.
        pub fn blocking_lock_owned(self: Arc<Self>) -> OwnedMutexGuard<T> {
            let at_once = Arc::clone(&self).try_lock_owned();
            at_once.unwrap_or_else(|_| Arc::clone(&self.0).blocking_lock_owned())
        }
    }

    impl<T> std::ops::Deref for Mutex<T> {
        type Target = tokio::sync::Mutex<T>;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }
}
