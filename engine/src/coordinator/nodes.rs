//! Several nodes in one cluster. Each copies its own partitions. One of them, the chief, also takes the
//! commands and syncs the metadata, and for that keeps asking the others how far they are.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use super::{Coordinator, Shared};
use crate::destination::{Catalog, Destination};
use crate::fetcher::{Laggard, Status};
use crate::id::TopicPartition;
use crate::log::Bounds;
use crate::protocol::admin::{Description, Forward, Refusal, ReportShare, Share, to_json};
use crate::state::PartitionState;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// After this long without an answer, a node's partitions count as unknown.
const REPORT_LIFE: Duration = Duration::from_secs(3);
/// A chief that has died is replaced when its session ends.
const CHIEF_WAIT: Duration = Duration::from_secs(20);

/// A partition that another node copies.
struct Remote {
    share: Share,
    /// Its ages count from no earlier than this.
    asked_at: Instant,
}

impl Remote {
    fn time_of(&self, age_ms: Option<u64>) -> Option<Instant> {
        self.asked_at.checked_sub(Duration::from_millis(age_ms?))
    }
}

/// What the chief knows of the partitions that it does not copy itself.
#[derive(Default)]
pub(super) struct Others {
    remote: HashMap<TopicPartition, Remote>,
    /// Those of them that held group offsets back when that was last looked at.
    laggards: HashMap<TopicPartition, Laggard>,
}

impl Others {
    fn get(&self, partition: &TopicPartition) -> Option<&Remote> {
        self.remote.get(partition).filter(|remote| remote.asked_at.elapsed() < REPORT_LIFE)
    }

    pub(super) fn description(&self, partition: &TopicPartition) -> Option<Description> {
        let Remote { share, asked_at } = self.get(partition)?;
        let older = |age_ms: Option<u64>| Some(age_ms? + asked_at.elapsed().as_millis() as u64);
        Some(Description {
            recovery_point_age_ms: older(share.row.recovery_point_age_ms),
            last_contact_age_ms: older(share.row.last_contact_age_ms),
            ..share.row.clone()
        })
    }

    pub(super) fn status(&self, partition: &TopicPartition) -> Option<Status> {
        let remote @ Remote { share: Share { row, .. }, .. } = self.get(partition)?;
        Some(Status {
            source_offset: row.source_offset,
            current: row.source_offset.is_some(),
            contact_at: remote.time_of(row.last_contact_age_ms),
            complete_at: remote.time_of(row.recovery_point_age_ms),
            error: row.error_message.clone(),
            wants_view: false,
            note: row.note.clone(),
        })
    }

    /// The offsets that a copy safely has, on whichever node, once it has been started.
    pub(super) fn bounds(&self, catalog: &Catalog, partition: &TopicPartition) -> Option<Bounds> {
        if let Ok(log) = catalog.log(partition) {
            return log.position().map(|_| log.bounds().replicated());
        }
        let Share { start, row, .. } = &self.get(partition)?.share;
        // The two are read one after the other.
        Some(Bounds { start: (*start)?, end: row.destination_offset?, ..Bounds::default() })
            .filter(|bounds| bounds.start <= bounds.end)
    }
}

/// Never returns.
pub(super) async fn keep_asking<D: Destination>(shared: Shared<D>, destination: D) {
    loop {
        let asked_at = Instant::now();
        let nodes =
            if destination.chief().is_none() { destination.other_nodes() } else { Vec::new() };
        let ask =
            |id| tokio::time::timeout(REPORT_LIFE / 2, destination.ask_node(id, &ReportShare {}));
        let answers = join_all(nodes.into_iter().map(ask)).await;
        let shares = answers.into_iter().filter_map(|answer| answer.ok()?.ok()?.ok()).flatten();
        let remote = shares.filter_map(|share| {
            let partition = TopicPartition {
                topic: share.row.topic.as_deref()?.into(),
                partition: share.row.partition?,
            };
            Some((partition, Remote { share, asked_at }))
        });
        let remote = remote.collect();
        shared.lock().await.others.remote = remote;
        // Many partitions make for long answers, which must not take up the nodes.
        tokio::time::sleep((5 * asked_at.elapsed()).clamp(POLL_INTERVAL, REPORT_LIFE / 3)).await;
    }
}

/// The chief's answer to a call, unless this node is the chief.
pub(super) async fn forward<D: Destination>(
    destination: &D,
    key: i16,
    body: &[u8],
) -> Option<Bytes> {
    let (call, deadline) =
        (Forward { key, body: String::from_utf8_lossy(body).into() }, Instant::now() + CHIEF_WAIT);
    loop {
        // A command that has got through before its chief died is harmless to repeat, or is refused.
        let refusal = match destination.ask_node(destination.chief()?, &call).await {
            Ok(Ok(answer)) => return Some(answer.into()),
            Ok(Err(refusal)) => refusal,
            Err(error) if Instant::now() >= deadline => {
                Refusal(format!("cannot reach the node that takes the commands: {error}"))
            }
            Err(_) => {
                tokio::time::sleep(POLL_INTERVAL).await;
                continue;
            }
        };
        return Some(to_json(&Err::<(), _>(refusal)));
    }
}

impl<D: Destination> Coordinator<D> {
    /// The partitions that this node copies.
    pub(super) async fn share(&mut self) -> Vec<Share> {
        self.placement.refresh_statuses().await;
        let catalog = self.destination.catalog();
        let rows = self.state.mirrors.keys().flat_map(|mirror| self.describe_mirror(mirror));
        let shares = rows.filter_map(|row| {
            let partition =
                TopicPartition { topic: row.topic.as_deref()?.into(), partition: row.partition? };
            let log = catalog.log(&partition).ok()?;
            let start = log.position().map(|_| log.bounds().start);
            Some(Share { start, was_complete: log.was_complete(), row })
        });
        shares.collect()
    }

    /// The partitions that this node does not copy and that hold group offsets back. One that is between
    /// two nodes does, since nothing is known of it.
    pub(super) fn laggards_elsewhere(&mut self, now: Instant) -> Vec<Laggard> {
        let (catalog, mut before) =
            (self.destination.catalog(), std::mem::take(&mut self.others.laggards));
        for entry in self.state.entries_in(PartitionState::Mirroring) {
            let partition = entry.partition();
            let known = before.remove(&partition).and_then(|known| known.complete_at);
            let remote = self.others.get(&partition);
            if catalog.is_elsewhere(&partition)
                && remote.is_none_or(|remote| remote.share.was_complete)
            {
                let complete_at = known.max(
                    remote
                        .and_then(|remote| remote.time_of(remote.share.row.recovery_point_age_ms)),
                );
                let laggard = Laggard {
                    mirror: Arc::clone(&entry.key.mirror),
                    partition: partition.clone(),
                    complete_at,
                };
                self.others.laggards.insert(partition, laggard);
            }
        }
        self.placement
            .halted
            .extend(before.into_iter().map(|(partition, laggard)| (partition, (laggard, now))));
        self.others.laggards.values().cloned().collect()
    }
}
