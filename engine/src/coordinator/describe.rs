//! The calls that only report: what the state, the logs and the shards say.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Coordinator;
use super::recover::SET_ASIDE;
use super::source::Watched;
use super::verify::REPAIR;
use crate::clock;
use crate::destination::{Catalog, Destination};
use crate::fetcher::Status;
use crate::id::TopicPartition;
use crate::log::{LogError, TombstoneRisk};
use crate::protocol::admin::{
    DescribeMirrors, Description, LastMirroredOffsets, Listing, MirrorSummary, Refusal,
    TopicLineage,
};
use crate::state::commands::some_of;
use crate::state::{Entry, PartitionState};

/// A copy whose recovery point is younger than this is keeping up.
const KEEPING_UP: Duration = Duration::from_secs(2);

/// One that is failed over is not, and can have records that no source has.
pub(super) fn is_copy(entry: Entry<'_>) -> bool {
    !matches!(entry.record.state, PartitionState::Stopping | PartitionState::Stopped)
}

/// Whether a partition's files are so damaged that its log cannot be opened.
pub(super) fn is_unopened(catalog: &Catalog, partition: &TopicPartition) -> bool {
    matches!(catalog.partition(partition), Some(Err(LogError::Damaged { .. })))
}

/// What is known to be wrong with a copy that is served, and what to do.
pub(super) fn damage_of(entry: Entry<'_>, catalog: &Catalog) -> Option<String> {
    let files = catalog.log(&entry.partition()).map(|log| log.damage()).unwrap_or_default();
    let first = files.first().map(|first| match files.len() {
        1 => format!("{first}; {REPAIR}"),
        count => format!("{first}; {count} files are damaged in all; {REPAIR}"),
    });
    first.or(entry.record.difference.as_ref().map(|found| found.reason.clone()))
}

impl<D: Destination> Coordinator<D> {
    /// A line for each partition of `topics` whose copy is known to be wrong.
    pub(super) fn known_damage(&self, topics: &[Arc<str>]) -> Vec<String> {
        let catalog = self.destination.catalog();
        let entries = topics.iter().flat_map(|topic| self.state.entries_of(topic));
        entries
            .filter_map(|it| Some(format!("{}: {}", it.partition(), damage_of(it, &catalog)?)))
            .collect()
    }

    pub(super) fn list(&self) -> Vec<Listing> {
        let listings = self.state.mirrors.iter().map(|(name, mirror)| Listing {
            mirror: name.to_string(),
            topics: self.state.topics_of(name).count(),
            source_cluster_id: mirror.source_cluster_id.clone(),
            source_bootstrap: mirror.config.get("bootstrap.servers").unwrap_or_default().into(),
        });
        listings.collect()
    }

    pub(super) fn lineages(&self, call: LastMirroredOffsets) -> Vec<TopicLineage> {
        let catalog = self.destination.catalog();
        let names: std::collections::BTreeSet<_> = call.topics.into_iter().collect();
        let lineages = names.iter().filter_map(|name| catalog.topic(name)).map(|topic| {
            let epoch_at =
                |partition, offset| topic.partition(partition)?.as_ref().ok()?.epoch_at(offset);
            self.state.lineage((&topic.name, topic.id), &catalog.cluster_id, epoch_at)
        });
        lineages.collect()
    }

    pub(super) async fn describe(
        &mut self,
        call: DescribeMirrors,
    ) -> Result<Vec<Description>, Refusal> {
        call.mirror.as_deref().map(|name| self.state.mirror(name)).transpose()?;
        self.placement.refresh_statuses().await;
        let names = self
            .state
            .mirrors
            .keys()
            .filter(|name| call.mirror.as_deref().is_none_or(|only| only == &***name));
        Ok(names.flat_map(|name| self.describe_mirror(name)).collect())
    }

    pub(super) async fn summarize(&mut self) -> Vec<MirrorSummary> {
        self.placement.refresh_statuses().await;
        let catalog = self.destination.catalog();
        let summary = |mirror: &Arc<str>| {
            let topics = self.state.active_topics_of(mirror).filter(|_| !D::TAKES_TRANSACTIONS);
            let transactional: Vec<_> = (topics.filter_map(|(name, _)| catalog.topic(name)))
                .filter(|it| it.partitions.iter().flatten().any(|log| log.has_had_transactions()))
                .map(|topic| &topic.name)
                .collect();
            MirrorSummary {
                transactional_topics: (!transactional.is_empty()).then(|| some_of(transactional)),
                ..MirrorSummary::of(&self.describe_mirror(mirror))
            }
        };
        self.state.mirrors.keys().map(summary).collect()
    }

    pub(super) fn describe_mirror(&self, mirror: &Arc<str>) -> Vec<Description> {
        let (catalog, watched) = (self.destination.catalog(), self.sources.get(mirror));
        let source_error = self
            .config_of(mirror)
            .err()
            .map(|refusal| refusal.0)
            .or_else(|| watched?.error.clone());
        let mut rows = Vec::new();
        for (name, topic) in self.state.topics_of(mirror) {
            let life_ms = topic.tombstone_life_ms();
            rows.extend(self.state.entries_of(name).map(|entry| {
                self.describe_partition(entry, &catalog, life_ms, source_error.as_ref())
            }));
        }
        let shown = rows.iter().any(|row| row.error_message.is_some() && row.lag.is_none());
        if rows.is_empty() || (source_error.is_some() && !shown) {
            let waiting = match watched.map(|watched: &Watched| watched.seen.is_some()) {
                None => "the mirror has no topics; `add` some",
                Some(false) => "contacting the source",
                Some(true) => "no topic of the source matches",
            };
            let note = source_error.is_none().then(|| waiting.into());
            rows.push(Description { error_message: source_error, note, ..Description::default() });
        }
        for (topic, reason) in watched.iter().flat_map(|watched| &watched.skipped) {
            let error_message = Some(format!("not mirrored: {reason}"));
            rows.push(Description {
                topic: Some(topic.to_string()),
                error_message,
                ..Description::default()
            });
        }
        let sync = watched.map(Watched::sync_status).unwrap_or_default();
        for row in &mut rows {
            row.mirror = mirror.to_string();
            row.sync = if row.state == PartitionState::Stopped {
                Default::default()
            } else {
                sync.clone()
            };
        }
        rows
    }

    fn describe_partition(
        &self,
        entry: Entry<'_>,
        catalog: &Catalog,
        life_ms: Option<i64>,
        source_error: Option<&String>,
    ) -> Description {
        let (partition, record) = (entry.partition(), entry.record);
        let (log, delay) = (catalog.log(&partition), self.destination.delay(&partition));
        let remote = self
            .others
            .description(&partition)
            .filter(|row| log.is_err() && row.state == record.state);
        if let Some(row) = remote {
            return Description { error_message: row.error_message.clone().or(delay), ..row };
        }
        let is_unopened = is_unopened(catalog, &partition);
        let is_copy = is_copy(entry);
        let status =
            self.placement.last_status(&partition).filter(|_| is_copy).cloned().unwrap_or_default();
        let Status { source_offset, current, wants_view, error, note, .. } = status.clone();
        let running = record.state == PartitionState::Mirroring;
        let source_offset = source_offset.filter(|_| current && running);

        // While a partition waits for metadata, or has no error of its own, the source's explains it.
        let source_error = source_error
            .filter(|_| running && source_offset.is_none() && (wants_view || error.is_none()));
        let error_message = (record.failure.as_ref().map(ToString::to_string))
            .or_else(|| {
                delay.as_ref().map(|delay| self.stuck.get(&partition).unwrap_or(delay).clone())
            })
            .or_else(|| match &log {
                Ok(log) => log.sync_error(),
                Err(_) if !D::PATIENCE.is_zero() && record.state == PartitionState::Stopped => None,
                Err(_) if catalog.is_elsewhere(&partition) => {
                    Some("the node that leads it has not reported on it".into())
                }
                Err(error) => Some(self.unsettled.as_ref().unwrap_or(error).clone()),
            })
            .or_else(|| self.stuck.get(&partition).or(source_error).cloned())
            .or(error.filter(|_| running));
        let damage = damage_of(entry, catalog);
        let advice = (is_unopened && is_copy).then(|| SET_ASIDE.into());
        let errors: Vec<_> =
            [error_message, advice, damage.clone()].into_iter().flatten().collect();
        let end = log.as_ref().ok().map(|log| log.bounds().replicated().end);
        let age = |at: Option<Instant>| at.map(|at| at.elapsed().as_millis() as u64);
        Description {
            mirror: String::new(),
            sync: Default::default(),
            topic: Some(entry.name.to_string()),
            partition: Some(partition.partition),
            source_offset,
            destination_offset: end,
            lag: source_offset.zip(end).map(|(source, end)| (source - end).max(0)),
            state: self.shown_state(entry, catalog),
            error_message: (!errors.is_empty()).then(|| errors.join("; ")),
            damaged: is_unopened || damage.is_some() || log.is_ok_and(|log| log.has_lost_write()),
            note: self
                .warning(entry, &partition, catalog, life_ms)
                .filter(|_| is_copy)
                .or(note.filter(|_| running)),
            lost_ranges: record.lost.clone(),
            recovery_point_age_ms: age(status.complete_at),
            last_contact_age_ms: age(status.contact_at),
            last_mirrored_offset: record
                .handover
                .as_ref()
                .and_then(|handover| handover.last_mirrored_offset),
        }
    }

    /// What threatens a copy without being an error yet.
    fn warning(
        &self,
        entry: Entry<'_>,
        partition: &TopicPartition,
        catalog: &Catalog,
        life_ms: Option<i64>,
    ) -> Option<String> {
        // Even a copy that keeps up is a poll or two old.
        let life_ms = life_ms.filter(|_| {
            self.placement
                .last_status(partition)
                .is_none_or(|status| status.complete_at.is_none_or(|at| at.elapsed() > KEEPING_UP))
                || entry.record.state != PartitionState::Mirroring
        });
        let risk = life_ms
            .zip(catalog.log(partition).ok())
            .map(|(life_ms, log)| log.tombstone_risk(life_ms, clock::now_ms()));
        let share = match risk {
            Some(TombstoneRisk::Real) => "all",
            Some(TombstoneRisk::Near) => "half",
            _ => {
                let error = self.sources.get(&entry.key.mirror)?.config_errors.get(entry.name)?;
                return Some(format!("the topic's settings cannot be read: {error}"));
            }
        };
        Some(format!(
            "behind for more than {share} of the topic's delete.retention.ms; past that, a compaction gap fails the partition"
        ))
    }
}
