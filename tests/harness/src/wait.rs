//! Waiting on a condition rather than on the clock.

use std::fmt::Debug;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

/// How long any one wait may take. It is generous because only a failing test uses it up.
pub const PATIENCE: Duration = Duration::from_secs(60);

const PAUSE_MIN: Duration = Duration::from_millis(2);
const PAUSE_MAX: Duration = Duration::from_millis(100);

static CHOSEN_PATIENCE: OnceLock<Duration> = OnceLock::new();

/// Has every wait of this process take up to `patience`, for a program that shares its machine.
pub fn set_patience(patience: Duration) {
    CHOSEN_PATIENCE.set(patience).expect("the patience is set once");
}

/// How long a wait may take: [`PATIENCE`], or what [`set_patience`] was given.
pub fn patience() -> Duration {
    CHOSEN_PATIENCE.get().copied().unwrap_or(PATIENCE)
}

/// Calls `probe` until `accept` likes its result, and returns that result.
///
/// Panics with the last result after [`patience`].
#[track_caller]
pub fn wait_for<T: Debug>(
    what: &str,
    mut probe: impl FnMut() -> T,
    mut accept: impl FnMut(&T) -> bool,
) -> T {
    let start = Instant::now();
    loop {
        let seen = probe();
        if accept(&seen) {
            return seen;
        }
        assert!(start.elapsed() < patience(), "gave up waiting for {what}; last saw {seen:#?}");
        thread::sleep((start.elapsed() / 8).clamp(PAUSE_MIN, PAUSE_MAX));
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_for(what, condition, |holds| *holds);
}
