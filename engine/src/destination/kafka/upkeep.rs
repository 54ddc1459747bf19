//! The chief's slow rounds, which need no source: commits are kept from expiring, and what is on record
//! about deleted topics is removed.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Joined;
use super::image::Place;
use super::store::{Key, MARKS_PER_WRITE};
use crate::id::TopicPartition;

/// Kafka lets the offsets of an empty group expire, after a week by default.
const ROUND_MAX: Duration = Duration::from_secs(3600);
/// Commands wait while a step is taken, so it is short, and followed by a pause of so many times its length.
const GROUPS_PER_STEP: usize = 200;
const PAUSE_FACTOR: u32 = 20;

#[derive(Default)]
pub(super) struct Upkeep {
    started_at: Cell<Option<Instant>>,
    paused_until: Cell<Option<Instant>>,
    unrenewed: RefCell<Vec<Arc<str>>>,
    /// The partitions that the last round has found on record, and not in the cluster.
    missing: RefCell<HashSet<Place>>,
}

impl Joined {
    pub(super) async fn keep_up(
        &self,
        period: Duration,
        is_copy: impl Fn(&TopicPartition) -> bool,
    ) {
        let now = Instant::now();
        if !self.is_chief() {
            return self.forget_written();
        } else if Some(now) < self.upkeep.paused_until.get() {
            return;
        }
        if let Err(error) = self.take_step(period, is_copy, now).await {
            tracing::debug!("a step of upkeep is left for the next round: {error}");
        }
        self.upkeep.paused_until.set(Some(now + PAUSE_FACTOR * now.elapsed()));
    }

    async fn take_step(
        &self,
        period: Duration,
        is_copy: impl Fn(&TopicPartition) -> bool,
        now: Instant,
    ) -> Result<(), String> {
        let Upkeep { started_at, unrenewed, .. } = &self.upkeep;
        self.check_stint(self.stint.get())?;
        if unrenewed.borrow().is_empty()
            && started_at.get().is_none_or(|at| now >= at + period.min(ROUND_MAX))
        {
            started_at.set(Some(now));
            unrenewed.replace(self.store.tables.borrow().groups.iter().cloned().collect());
            self.forget_deleted().await?;
        }
        let rest = unrenewed.borrow().len().saturating_sub(GROUPS_PER_STEP);
        let groups = unrenewed.borrow_mut().split_off(rest);
        if groups.is_empty() { Ok(()) } else { self.renew_commits(&groups, is_copy).await }
    }

    /// Another node can know of a new topic first, so one has to be missing in two rounds.
    async fn forget_deleted(&self) -> Result<(), String> {
        let (image, missing) = (self.image(), &self.upkeep.missing);
        let before = {
            let tables = self.store.tables.borrow();
            let places = tables.marks.keys().chain(tables.homes.keys()).copied();
            missing.replace(places.filter(|(id, _)| image.topic_by_id(*id).is_none()).collect())
        };
        let gone: Vec<_> = missing.borrow().intersection(&before).copied().collect();
        let removals = |&(topic_id, partition): &Place| {
            [Key::Mark { topic_id, partition }, Key::Home { topic_id, partition }]
                .map(|key| key.with(None::<&bool>))
        };
        for places in gone.chunks(MARKS_PER_WRITE / 2) {
            self.write(|_| Ok(places.iter().flat_map(removals).collect())).await?;
        }
        Ok(())
    }
}
