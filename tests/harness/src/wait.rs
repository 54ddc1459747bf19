//! Waiting on a condition rather than on the clock.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// How long any one wait may take. It is generous because only a failing test uses it up.
pub const PATIENCE: Duration = Duration::from_secs(60);

const PAUSE_MIN: Duration = Duration::from_millis(2);
const PAUSE_MAX: Duration = Duration::from_millis(100);

/// Calls `probe` until `accept` likes its result, and returns that result.
///
/// Panics with the last result after [`PATIENCE`].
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
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}; last saw {seen:#?}");
        thread::sleep((start.elapsed() / 8).clamp(PAUSE_MIN, PAUSE_MAX));
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_for(what, condition, |holds| *holds);
}
