//! `promote`: a failover that waits until nothing can be lost, or changes nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Coordinator, Shared, source};
use crate::destination::Destination;
use crate::fetcher::Status;
use crate::id::TopicPartition;
use crate::protocol::admin::{Outcome, Promotion, Refusal, RemoveTopicsFromMirror};
use crate::state::PartitionState;
use crate::state::commands::{refuse, some_of};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const TIMEOUT_MAX: Duration = Duration::from_secs(24 * 3600);

/// Watches the source's partitions for a quiet period. There is no I/O.
struct Quiet {
    period: Duration,
    /// Each partition's high watermark, and since when it has been seen.
    marks: HashMap<TopicPartition, (i64, Instant)>,
}

impl Quiet {
    /// When the last partition's quiet period ends.
    fn over_at(&self) -> Option<Instant> {
        self.marks.values().map(|&(_, since)| since + self.period).max()
    }

    /// Why `partition` is not ready, if it is not.
    fn check(
        &mut self,
        partition: &TopicPartition,
        status: &Status,
        copy_end: i64,
        now: Instant,
    ) -> Result<(), String> {
        let Some(source_end) = status.source_offset.filter(|_| status.current) else {
            return Err(status
                .error
                .clone()
                .or(status.note.clone())
                .unwrap_or_else(|| "the source has not answered".into()));
        };
        let mark = self.marks.entry(partition.clone()).or_insert((source_end, now));
        if mark.0 != source_end {
            *mark = (source_end, now);
        }
        // Only an answer to a request from after the quiet period shows that it was quiet.
        match status
            .complete_at
            .filter(|&at| at.saturating_duration_since(mark.1) >= self.period && at >= mark.1)
        {
            Some(_) if copy_end >= source_end => Ok(()),
            _ if now < mark.1 + self.period
                || (copy_end >= source_end && status.note.is_none()) =>
            {
                Err(format!(
                    "the source is still being written to, or has not been quiet for {:.1?}",
                    self.period
                ))
            }
            _ => Err(status.note.clone().unwrap_or_else(|| {
                format!("the copy lags by {} offsets", (source_end - copy_end).max(0))
            })),
        }
    }
}

pub(super) async fn promote<D: Destination>(
    shared: &Shared<D>,
    call: &RemoveTopicsFromMirror,
    terms: Promotion,
    abandoned: impl Future<Output = ()>,
) -> Result<Outcome, Refusal> {
    let timeout = Duration::from_millis(terms.timeout_ms).min(TIMEOUT_MAX);
    let give_up = async { _ = tokio::time::timeout(timeout, abandoned).await };
    let mut give_up = std::pin::pin!(give_up);
    let mut quiet = Quiet {
        period: Duration::from_millis(terms.quiet_period_ms).min(TIMEOUT_MAX),
        marks: HashMap::new(),
    };
    loop {
        let mut coordinator = shared.lock().await;
        let mut obstacle = coordinator.obstacle(call, &mut quiet).await?;
        if obstacle.is_none() && coordinator.sources.contains_key(call.mirror.as_str()) {
            // Everything is read once more: the source may have got a topic or a setting just now.
            let config = coordinator.config_of(&call.mirror)?;
            let (interest, mut surveyor) =
                (coordinator.interest(&call.mirror), coordinator.surveyor(&call.mirror, &config));
            drop(coordinator);
            let survey = tokio::select! {
                survey = interest.survey(&mut surveyor, true) => survey,
                () = &mut give_up => refuse!("the source's metadata could not be read within {timeout:.0?}; nothing has changed"),
            };
            coordinator = shared.lock().await;
            obstacle = match survey {
                Ok(_) if coordinator.config_of(&call.mirror)? != config => {
                    Some("the mirror was altered".into())
                }
                Ok(survey) => {
                    coordinator
                        .handle_survey(&Arc::from(call.mirror.as_str()), survey, true)
                        .await?;
                    let acls = coordinator
                        .sources
                        .get(call.mirror.as_str())
                        .and_then(|watched| watched.acls.obstacle());
                    coordinator.obstacle(call, &mut quiet).await?.or(acls)
                }
                Err(error) => Some(source::unreachable(error)),
            };
        }
        let Some(obstacle) = obstacle else { return coordinator.finish_promotion(call).await };
        drop(coordinator);
        if tokio::time::timeout(POLL_INTERVAL, &mut give_up).await.is_ok() {
            refuse!("timed out after {timeout:.0?}, and nothing has changed: {obstacle}");
        }
    }
}

impl<D: Destination> Coordinator<D> {
    async fn finish_promotion(
        &mut self,
        call: &RemoveTopicsFromMirror,
    ) -> Result<Outcome, Refusal> {
        let mut earlier = self.state.select(&call.mirror, call.topics.as_ref())?;
        earlier.retain(|topic| self.state.topics[topic].mirror.removed);
        let mut outcome = self.fail_over(call).await?;
        outcome.notes.extend((!earlier.is_empty()).then(|| {
            format!(
                "the failover of {} had begun before; unless that was by `promote`, the source may \
                 have had more",
                some_of(earlier.iter())
            )
        }));
        Ok(outcome)
    }

    /// Why the commits that the source had at `time` are not all here, if they are not. They are asked for.
    fn offsets_obstacle(&self, mirror: &str, time: Instant) -> Option<String> {
        let groups = &self.sources.get(mirror)?.groups;
        if groups.synced_as_of() >= Some(time) {
            return None;
        }
        groups.hurry();
        let waiting =
            groups.held_back_by.as_ref().map(|partition| format!("they wait for {partition}"));
        let reason = groups
            .error()
            .or(waiting)
            .unwrap_or_else(|| "they have not been read again yet".into());
        Some(format!("the group offsets are not synced: {reason}"))
    }

    /// What a promotion still has to wait for. It fails if waiting is of no use.
    async fn obstacle(
        &mut self,
        call: &RemoveTopicsFromMirror,
        quiet: &mut Quiet,
    ) -> Result<Option<String>, Refusal> {
        let topics = self.state.select(&call.mirror, call.topics.as_ref())?;
        self.placement.refresh_statuses().await;
        let (catalog, now, mut obstacle) = (self.destination.catalog(), Instant::now(), None);
        for entry in topics.iter().flat_map(|topic| self.state.entries_of(topic)) {
            let partition = entry.partition();
            let ready = match entry.record.state {
                PartitionState::Stopping | PartitionState::Stopped => Ok(()),
                PartitionState::Paused => refuse!("{partition} is PAUSED; `resume` it first"),
                PartitionState::Failed => {
                    refuse!("{partition} has FAILED; `recover` it first, or use `failover`")
                }
                _ => {
                    let status = self
                        .placement
                        .last_status(&partition)
                        .cloned()
                        .or_else(|| self.others.status(&partition));
                    let end =
                        self.others.bounds(&catalog, &partition).map_or(0, |bounds| bounds.end);
                    let unready = || {
                        self.obstacle_of(&partition)
                            .unwrap_or_else(|| "it is being prepared".into())
                    };
                    status
                        .ok_or_else(unready)
                        .and_then(|status| quiet.check(&partition, &status, end, now))
                }
            };
            // The partition that was written to last is the one that the others wait for.
            let since = quiet.marks.get(&partition).map_or(now, |&(_, since)| since);
            obstacle =
                obstacle.max(ready.err().map(|reason| (since, format!("{partition}: {reason}"))));
        }
        Ok(obstacle
            .map(|(_, reason)| reason)
            .or_else(|| self.offsets_obstacle(&call.mirror, quiet.over_at()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_ready_once_a_request_after_the_quiet_period_finds_nothing_new() {
        let (start, partition) =
            (Instant::now(), TopicPartition { topic: "orders".into(), partition: 0 });
        let mut quiet = Quiet { period: Duration::from_secs(5), marks: HashMap::new() };
        let mut ready = |now, source_end, complete_at| {
            let at = |seconds| start + Duration::from_secs(seconds);
            let status = Status {
                source_offset: Some(source_end),
                current: true,
                complete_at: Some(at(complete_at)),
                ..Status::default()
            };
            quiet.check(&partition, &status, source_end, at(now)).is_ok()
        };
        assert_eq!(
            [ready(0, 10, 0), ready(4, 11, 4), ready(9, 11, 8), ready(10, 11, 9)],
            [false, false, false, true]
        );
    }
}
