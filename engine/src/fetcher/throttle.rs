//! The node's limit on mirror traffic: one token bucket for all shards, which can go into debt.
//!
//! The size of an answer is known only afterwards. So a lane waits until the debt is paid, takes one
//! share in advance, and settles up when the answer is in. Lanes take turns by how much each of their
//! partitions has had (start-time fair queueing), which makes it fair between partitions.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// One fetch may ask for this much of a second's bytes, and at least for the size below.
const SHARES_PER_SECOND: u64 = 16;
const SHARE_BYTES_MIN: u64 = 128 << 10;
/// Unused allowance is kept for this long, which makes up for late timers and slow answers.
const BURST_SECONDS: f64 = 0.25;
const WAIT_MIN: Duration = Duration::from_millis(1);
/// A new rate takes effect within this.
const WAIT_MAX: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Throttle(Mutex<Bucket>);

#[derive(Default)]
struct Bucket {
    /// Bytes a second.
    rate: Option<u64>,
    balance: f64,
    filled_at: Option<Instant>,
    /// The tag of the lane that was last let through.
    clock: u64,
    /// Tags, each with a number of its own.
    waiting: BTreeSet<(u64, u64)>,
    numbers: u64,
}

/// One lane's standing.
#[derive(Default)]
pub(super) struct Account {
    /// The bytes that each of its partitions has had.
    tag: u64,
    place: Option<(u64, u64)>,
    advance: u64,
}

impl Throttle {
    fn bucket(&self) -> MutexGuard<'_, Bucket> {
        self.0.lock().expect("no thread panics under this lock")
    }

    /// A new rate starts without debt or savings.
    pub fn set_rate(&self, rate: Option<u64>) {
        let mut bucket = self.bucket();
        if bucket.rate != rate {
            (bucket.rate, bucket.balance, bucket.filled_at) = (rate, 0.0, None);
        }
    }

    /// How many bytes the lane may fetch now, or when to ask again. It must ask until it may, since
    /// others wait behind it. A lane that `has_backlog` will use all that it gets.
    pub(super) fn ask(
        &self,
        account: &mut Account,
        has_backlog: bool,
        now: Instant,
    ) -> Result<usize, Duration> {
        let bucket = &mut *self.bucket();
        let place = *account.place.get_or_insert_with(|| {
            bucket.numbers += 1;
            (account.tag.max(bucket.clock), bucket.numbers)
        });
        bucket.waiting.insert(place);
        if let Some(rate) = bucket.rate.map(|rate| rate as f64) {
            let before = bucket.filled_at.unwrap_or(now);
            bucket.filled_at = Some(before.max(now));
            bucket.balance = (bucket.balance
                + now.saturating_duration_since(before).as_secs_f64() * rate)
                .min(rate * BURST_SECONDS);
            if bucket.balance < 0.0 || bucket.waiting.first() != Some(&place) {
                return Err(Duration::from_secs_f64(
                    (-bucket.balance / rate).clamp(WAIT_MIN.as_secs_f64(), WAIT_MAX.as_secs_f64()),
                ));
            }
        }
        bucket.waiting.remove(&place);
        let share = bucket.rate.map_or(i32::MAX as u64, |rate| {
            (rate / SHARES_PER_SECOND).clamp(SHARE_BYTES_MIN, i32::MAX as u64)
        });
        *account =
            Account { tag: place.0, place: None, advance: if has_backlog { share } else { 0 } };
        bucket.clock = bucket.clock.max(place.0);
        bucket.balance -= account.advance as f64;
        Ok(share as usize)
    }

    /// Charges the lane for an answer of `bytes`, which its `partitions` share.
    pub(super) fn settle(&self, account: &mut Account, bytes: usize, partitions: usize) {
        self.bucket().balance -= bytes as f64 - std::mem::take(&mut account.advance) as f64;
        account.tag += (bytes / partitions.max(1)) as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What lanes with so many partitions get in a minute, if each answer takes 2 ms.
    fn simulate(rate: u64, partitions: [usize; 3]) -> [f64; 3] {
        let (throttle, start) = (Throttle::default(), Instant::now());
        throttle.set_rate(Some(rate));
        let mut lanes = partitions.map(|count| (start, Account::default(), count, 0.0));
        while let Some((at, account, count, total)) = lanes
            .iter_mut()
            .min_by_key(|lane| lane.0)
            .filter(|lane| lane.0 < start + Duration::from_secs(60))
        {
            *at += throttle.ask(account, true, *at).map_or_else(
                |wait| wait,
                |share| {
                    throttle.settle(account, share * 9 / 10, *count);
                    *total += (share * 9 / 10) as f64;
                    Duration::from_millis(2)
                },
            );
        }
        lanes.map(|lane| lane.3)
    }

    #[test]
    fn the_rate_holds_and_each_partition_gets_the_same() {
        for rate in [1_000_000, 30_000_000, 500_000_000, 5_000_000_000] {
            let totals = simulate(rate, [1, 2, 5]);
            for (total, count) in totals.into_iter().zip([1.0, 2.0, 5.0]) {
                let expected = rate as f64 * 60.0 * count / 8.0;
                assert!((total / expected - 1.0).abs() < 0.02, "{totals:?} at {rate}");
            }
        }
    }
}
