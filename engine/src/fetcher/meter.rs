//! What all shards together have fetched for one mirror, and for how long they were held back.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::progress::Limiter;
use crate::protocol::admin::Traffic;

#[derive(Default)]
pub struct Meter {
    bytes: AtomicU64,
    /// By [`Limiter`].
    waits: Mutex<[Waits; 2]>,
}

/// Waits that overlap count once, so the total grows no faster than the clock.
#[derive(Default)]
struct Waits {
    /// With what is still to come.
    total: Duration,
    until: Option<Instant>,
}

impl Waits {
    fn pending(&self, now: Instant) -> Duration {
        self.until.unwrap_or(now).saturating_duration_since(now)
    }
}

impl Meter {
    pub(super) fn add_bytes(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub(super) fn add_wait(&self, by: Limiter, wait: Duration, now: Instant) {
        let waits = &mut self.waits.lock().unwrap_or_else(PoisonError::into_inner)[by as usize];
        waits.total += wait.saturating_sub(waits.pending(now));
        waits.until = waits.until.max(Some(now + wait));
    }

    pub fn read(&self, mirror: &str, now: Instant) -> Traffic {
        let waits = self.waits.lock().unwrap_or_else(PoisonError::into_inner);
        let [source_throttled_ms, destination_throttled_ms] = [Limiter::Source, Limiter::Node]
            .map(|by| &waits[by as usize])
            .map(|waits| waits.total.saturating_sub(waits.pending(now)).as_millis() as u64);
        let bytes = self.bytes.load(Ordering::Relaxed);
        Traffic { mirror: mirror.into(), bytes, source_throttled_ms, destination_throttled_ms }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_count_as_they_pass_and_once_where_they_overlap() {
        let (meter, start, ms) = (Meter::default(), Instant::now(), Duration::from_millis);
        let throttled = |at| {
            let traffic = meter.read("east", start + ms(at));
            (traffic.source_throttled_ms, traffic.destination_throttled_ms)
        };
        meter.add_wait(Limiter::Source, ms(100), start);
        meter.add_wait(Limiter::Source, ms(10), start + ms(20));
        assert_eq!(throttled(40), (40, 0));
        meter.add_wait(Limiter::Source, ms(100), start + ms(50));
        meter.add_wait(Limiter::Node, ms(7), start + ms(50));
        meter.add_wait(Limiter::Source, ms(10), start + ms(500));
        assert_eq!(throttled(1000), (160, 7));
    }
}
