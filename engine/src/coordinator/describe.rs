//! Puts together what the state, the logs and the shards say about each partition.

use std::sync::Arc;
use std::time::Instant;

use super::Coordinator;
use super::source::Watched;
use crate::destination::Destination;
use crate::fetcher::Status;
use crate::id::TopicPartition;
use crate::log::{Log, LogError};
use crate::protocol::admin::{DescribeMirrors, Description, Refusal};
use crate::state::{PartitionRecord, PartitionState};

impl<D: Destination> Coordinator<D> {
    pub(super) async fn describe(
        &self,
        call: DescribeMirrors,
    ) -> Result<Vec<Description>, Refusal> {
        if let Some(name) =
            call.mirror.as_deref().filter(|name| !self.state.mirrors.contains_key(*name))
        {
            return Err(Refusal(format!("there is no mirror {name:?}")));
        }
        let mut statuses = self.placement.statuses().await;
        let (catalog, now) = (self.destination.catalog(), Instant::now());
        let mut rows = Vec::new();
        for mirror in self
            .state
            .mirrors
            .keys()
            .filter(|name| call.mirror.as_deref().is_none_or(|only| only == &***name))
        {
            let watched = self.sources.get(mirror);
            let source_error = watched
                .map_or(Some("the mirror's settings are invalid".into()), |watched| {
                    watched.error.clone()
                });
            let first = rows.len();
            for (name, topic) in self.state.topics_of(mirror) {
                for (key, record) in self.state.partitions_of(topic) {
                    let partition =
                        TopicPartition { topic: Arc::clone(name), partition: key.partition };
                    let (log, mut status) = (
                        catalog.partition(&partition),
                        statuses.remove(&partition).unwrap_or_default(),
                    );
                    if status.wants_view && source_error.is_some() {
                        status.error = source_error.clone();
                    }
                    let mut row = describe_partition(record, log, status, now);
                    if row.lag.is_none() && row.error_message.is_none() {
                        row.error_message = self
                            .unsettled
                            .clone()
                            .filter(|_| log.is_none())
                            .or_else(|| source_error.clone());
                    }
                    rows.push(Description {
                        topic: Some(name.to_string()),
                        partition: Some(key.partition),
                        ..row
                    });
                }
            }
            let shown =
                rows[first..].iter().any(|row| row.error_message.is_some() && row.lag.is_none());
            if rows.len() == first || (source_error.is_some() && !shown) {
                let waiting = if watched.is_some_and(Watched::has_view) {
                    "no topic of the source matches"
                } else {
                    "contacting the source"
                };
                let note = source_error.is_none().then(|| waiting.into());
                rows.push(Description {
                    error_message: source_error,
                    note,
                    ..Description::default()
                });
            }
            for (topic, reason) in watched.iter().flat_map(|watched| &watched.skipped) {
                let error_message = Some(format!("not mirrored: {reason}"));
                rows.push(Description {
                    topic: Some(topic.to_string()),
                    error_message,
                    ..Description::default()
                });
            }
            rows[first..].iter_mut().for_each(|row| row.mirror = mirror.to_string());
        }
        Ok(rows)
    }
}

fn describe_partition(
    record: &PartitionRecord,
    log: Option<&Result<Arc<Log>, LogError>>,
    status: Status,
    now: Instant,
) -> Description {
    let (end, log_error, damaged) = match log {
        Some(Ok(log)) => (Some(log.bounds().end), log.sync_error(), false),
        Some(Err(error)) => {
            (None, Some(error.to_string()), matches!(error, LogError::Damaged { .. }))
        }
        None => (None, None, false),
    };
    let source_offset = status.source_offset.filter(|_| status.current);
    let age =
        |at: Option<Instant>| at.map(|at| now.saturating_duration_since(at).as_millis() as u64);
    Description {
        source_offset,
        destination_offset: end,
        lag: source_offset.zip(end).map(|(source, end)| (source - end).max(0)),
        state: if damaged { PartitionState::Failed } else { record.state },
        error_message: record.error.clone().or(log_error).or(status.error),
        note: status.note,
        lost_ranges: record.lost.clone(),
        recovery_point_age_ms: age(status.complete_at),
        last_contact_age_ms: age(status.contact_at),
        ..Description::default()
    }
}
