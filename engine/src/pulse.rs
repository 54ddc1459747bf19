//! Whether a node's threads still get round to their tasks. It asks nothing of them or of a source.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

const BEAT_INTERVAL_MAX: Duration = Duration::from_secs(1);

/// A thread of the node has run none of its tasks for `mirror.stall.timeout.ms`, or has died.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the thread {thread} has not run its tasks for {} s", silence.as_secs())]
pub struct Stall {
    thread: String,
    silence: Duration,
}

/// When each thread was last seen to run.
pub struct Pulses {
    limit: Duration,
    beats: Mutex<BTreeMap<String, Instant>>,
}

/// One thread's. If it is dropped without [`Pulse::end`], as in a panic, the thread counts as stalled.
pub struct Pulse {
    pulses: Arc<Pulses>,
    thread: String,
    task: JoinHandle<()>,
}

impl Pulses {
    pub fn new(limit: Duration) -> Arc<Self> {
        Arc::new(Self { limit, beats: Mutex::default() })
    }

    fn beats(&self) -> MutexGuard<'_, BTreeMap<String, Instant>> {
        self.beats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Watches the calling thread, which must be a shard or the coordinator's.
    pub fn start(self: &Arc<Self>) -> Pulse {
        let thread = std::thread::current().name().unwrap_or_default().to_owned();
        self.beats().insert(thread.clone(), Instant::now());
        let (pulses, name) = (Arc::clone(self), thread.clone());
        let task = tokio::task::spawn_local(async move {
            loop {
                tokio::time::sleep(BEAT_INTERVAL_MAX.min(pulses.limit / 4)).await;
                pulses.beats().insert(name.clone(), Instant::now());
            }
        });
        Pulse { pulses: Arc::clone(self), thread, task }
    }

    pub fn check(&self, now: Instant) -> Result<(), Stall> {
        let beats = self.beats();
        let silences =
            beats.iter().map(|(thread, &at)| (now.saturating_duration_since(at), thread));
        match silences.max().filter(|&(silence, _)| silence > self.limit) {
            Some((silence, thread)) => Err(Stall { thread: thread.clone(), silence }),
            None => Ok(()),
        }
    }
}

impl Pulse {
    /// The thread has done its work.
    pub fn end(self) {
        self.task.abort();
        self.pulses.beats().remove(&self.thread);
    }
}

#[cfg(test)]
mod tests {
    use kmirror_io::{Backend, spawn_shard};

    use super::*;

    #[test]
    fn a_thread_that_has_died_is_stalled_and_one_that_has_ended_is_not() {
        let limit = Duration::from_secs(3600);
        let pulses = Pulses::new(limit);
        let run = |name: &str, finish: fn(Pulse)| {
            let pulses = Arc::clone(&pulses);
            let main = async move || finish(pulses.start());
            spawn_shard(name.into(), None, Backend::Epoll, main).unwrap().join().unwrap();
        };
        run("ended", Pulse::end);
        assert_eq!(pulses.check(Instant::now() + 2 * limit), Ok(()));
        run("died", drop);
        assert_eq!(pulses.check(Instant::now()), Ok(()));
        assert_eq!(pulses.check(Instant::now() + 2 * limit).unwrap_err().thread, "died");
    }
}
