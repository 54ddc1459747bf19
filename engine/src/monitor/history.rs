//! The last hour of each mirror's lag and recovery point, for the status page. It is kept in memory.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::protocol::admin::MirrorSummary;

/// A point is taken this often while nobody asks.
pub(super) const INTERVAL: Duration = Duration::from_secs(10);
const SPACING_MIN: Duration = Duration::from_secs(4);
const LIFE: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub(super) struct Point {
    pub(super) at: Instant,
    pub(super) lag: Option<u64>,
    pub(super) rpo_ms: Option<u64>,
}

impl Point {
    pub(super) fn of(MirrorSummary { totals, .. }: &MirrorSummary, at: Instant) -> Self {
        Self { at, lag: totals.lag.map(i64::unsigned_abs), rpo_ms: totals.recovery_point_age_ms }
    }
}

#[derive(Default)]
pub(super) struct History(BTreeMap<String, VecDeque<Point>>);

impl History {
    pub(super) fn record(&mut self, mirrors: &[MirrorSummary], now: Instant) {
        let mut before = std::mem::take(&mut self.0);
        for summary in mirrors {
            let mut points = before.remove(&summary.mirror).unwrap_or_default();
            while points.pop_front_if(|point| now > point.at + LIFE).is_some() {}
            if points.back().is_none_or(|last| now >= last.at + SPACING_MIN) {
                points.push_back(Point::of(summary, now));
            }
            self.0.insert(summary.mirror.clone(), points);
        }
    }

    /// Oldest first.
    pub(super) fn of(&self, mirror: &str) -> impl Iterator<Item = Point> {
        self.0.get(mirror).into_iter().flatten().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_small_and_forgets_deleted_mirrors() {
        let (mut history, start) = (History::default(), Instant::now());
        let east = [MirrorSummary { mirror: "east".into(), ..MirrorSummary::default() }];
        (0..10_000).for_each(|second| history.record(&east, start + Duration::from_secs(second)));
        assert_eq!(history.of("east").count(), 900);
        history.record(&[], start + 3 * LIFE);
        assert_eq!(history.of("east").count(), 0);
    }
}
