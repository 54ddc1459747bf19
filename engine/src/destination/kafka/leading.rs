//! Looks after the partitions that the node leads: their seats, their ISRs and their marks.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::alter_partition_request::{BrokerState, PartitionData, TopicData};
use kafka_protocol::messages::{AllocateProducerIdsRequest, AlterPartitionRequest};

use super::Joined;
use super::brokers::{check, group};
use super::image::{Image, Place};
use super::seat::{Seat, Seats};
use super::tenure::Members;
use crate::client::Connection;
use crate::config::TopicConfig;
use crate::id::Id;
use crate::protocol::metadata_log::Partition;

const TICK: Duration = Duration::from_secs(1);
/// The controller takes 10,000 records at a time.
pub(super) const PARTITIONS_PER_REQUEST: usize = 1000;
/// Kafka gives them out a thousand at a time. A cluster does not get further than this by itself.
const PRODUCER_IDS_SKIPPED_MAX: i64 = 100_000_000;
const ALTER_WITH_EPOCHS: i16 = 3;

/// An ISR to ask for.
struct Proposal {
    place: Place,
    seat: Arc<Seat>,
    partition_epoch: i32,
    members: Vec<(i32, i64)>,
}

impl Joined {
    pub(super) fn leads(&self, image: &Image, partition: &Partition) -> bool {
        partition.leader == self.id && self.registration(image).is_some()
    }

    pub(super) fn seat(&self, place: Place) -> Option<Arc<Seat>> {
        self.seats.borrow().get(&place).cloned()
    }

    pub(super) fn change_seats(&self, change: impl FnOnce(&mut Seats)) {
        let before = Arc::clone(&self.seats.borrow());
        let mut seats = Seats::clone(&before);
        change(&mut seats);
        let gone = before
            .iter()
            .filter(|(place, seat)| seats.get(place).is_none_or(|kept| !Arc::ptr_eq(kept, seat)));
        for (&place, seat) in gone {
            seat.has_ended.store(true, Ordering::Relaxed);
            self.legacies.borrow_mut().extend(seat.tenure().legacy().map(|left| (place, left)));
        }
        self.seats.send_replace(seats.into());
        self.note_change();
    }

    /// Never returns.
    pub(super) async fn keep_seats(self: &Rc<Self>) {
        let (mut images, mut learners) =
            (self.observed.image.subscribe(), tokio::task::JoinSet::new());
        let mut known = Arc::default();
        loop {
            let image = Arc::clone(&images.borrow_and_update());
            if !Arc::ptr_eq(&std::mem::replace(&mut known, Arc::clone(&image)), &image) {
                self.note_change();
            }
            self.review_seats(&image, Instant::now());
            let unseated = self.find_unseated(&image);
            if !unseated.is_empty() {
                learners.spawn_local(Rc::clone(self).learn(unseated));
            }
            while learners.try_join_next().is_some() {}
            self.change_isrs().await;
            tokio::select! {
                _ = images.changed() => {}
                () = self.attention.notified() => {}
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    fn review_seats(&self, image: &Image, now: Instant) {
        let mut ended = HashSet::new();
        for (&place, seat) in self.seats.borrow().iter() {
            let goes_on = image.at(place).is_some_and(|(topic, partition)| {
                let members = Members::of(image, topic, partition, self.defaults.min_isr);
                self.leads(image, partition) && seat.review(partition.leader_epoch, members, now)
            });
            ended.extend((!goes_on).then_some(place));
        }
        if !ended.is_empty() {
            self.change_seats(|seats| seats.retain(|place, _| !ended.contains(place)));
        }
        let leads = |place| image.at(place).is_some_and(|(_, it)| self.leads(image, it));
        self.legacies.borrow_mut().retain(|&place, _| leads(place));
    }

    fn find_unseated(&self, image: &Image) -> Vec<Place> {
        let (seats, mut unseated) = (self.seats.borrow(), self.unseated.borrow_mut());
        let led = image
            .topics()
            .flat_map(|topic| &topic.partitions)
            .filter(|partition| self.leads(image, partition));
        let mut places: Vec<_> = led.map(Partition::place).collect();
        places.retain(|place| !seats.contains_key(place) && !unseated.contains_key(place));
        unseated.extend(
            places
                .iter()
                .map(|&place| (place, "its replicas are being asked what they hold".into())),
        );
        places
    }

    async fn change_isrs(&self) {
        let (now, seats) = (Instant::now(), Arc::clone(&self.seats.borrow()));
        let proposals = seats.iter().filter_map(|(&place, seat)| {
            let mut tenure = seat.tenure();
            let members = tenure.propose(seat.lag_max, now)?;
            Some(Proposal {
                place,
                seat: Arc::clone(seat),
                partition_epoch: tenure.partition_epoch(),
                members,
            })
        });
        for proposals in proposals.collect::<Vec<_>>().chunks(PARTITIONS_PER_REQUEST) {
            let Some(broker_epoch) = self.membership.broker_epoch.get() else { return };
            let alter = async |connection: &mut Connection| {
                let version = connection.version::<AlterPartitionRequest>()?;
                connection
                    .call_at(&alter_partition((self.id, broker_epoch), proposals, version), version)
                    .await
            };
            // Unless it is refused, a proposal stands until the metadata shows a change.
            let Ok(response) = self.with_controller(alter).await else { return };
            for topic in response.topics {
                let refused = topic.partitions.iter().filter(|answer| {
                    use ResponseError::{IneligibleReplica, InvalidRequest, OperationNotAttempted};
                    matches!(
                        answer.error_code.err(),
                        Some(IneligibleReplica | InvalidRequest | OperationNotAttempted)
                    )
                });
                refused
                    .filter_map(|answer| seats.get(&(Id(topic.topic_id), answer.partition_index)))
                    .for_each(|seat| seat.tenure().handle_refusal());
            }
        }
    }

    /// Stores the origins of the tails, which hold batches back until then. Never returns.
    pub(super) async fn keep_marks(&self) {
        loop {
            let (image, seats) = (self.image(), Arc::clone(&self.seats.borrow()));
            let mut stale = Vec::new();
            for topic in image.topics().filter(|topic| topic.is_fenced()) {
                // The age of a copy matters after a restart only where tombstones expire.
                let cleaning = TopicConfig::new(topic.config.clone()).cleaning;
                let step_ms = cleaning
                    .map_or(i64::MAX, |cleaning| (cleaning.delete_retention_ms / 4).max(1000));
                stale.extend(topic.partitions.iter().filter_map(|partition| {
                    let seat = seats.get(&partition.place())?;
                    Some((
                        partition.place(),
                        seat.leader_epoch,
                        (seat, seat.log.unrecorded_origin(step_ms)?),
                    ))
                }));
            }
            // The seat may have ended while this waited for its turn, and a cut may have replaced its origin.
            let written = self.write_marks(&stale, |mark, (seat, origin)| {
                if seat.is_valid() {
                    mark.origin = origin.clone();
                }
            });
            let limit = stale.iter().map(|(.., (_, origin))| origin.producer_id_limit).max();
            let error = async {
                self.reserve_producer_ids(limit.unwrap_or(0)).await.and(Ok(written))?.await
            }
            .await
            .err();
            for (place, _, (seat, origin)) in stale.into_iter().filter(|_| error.is_none()) {
                if self.mark(place).origin == origin {
                    seat.log.note_recorded(origin);
                }
            }
            self.mark_error.replace(error);
            drop(seats);
            let _ = tokio::time::timeout(TICK, self.tails.unrecorded()).await;
        }
    }

    /// Sees to it that the cluster never hands out a producer ID below `limit`. A failback brings back the
    /// cluster's own IDs, which it has forgotten if it was rebuilt under its old cluster ID.
    async fn reserve_producer_ids(&self, limit: i64) -> Result<(), String> {
        let mut next = self.image().next_producer_id;
        while next < limit && limit - next < PRODUCER_IDS_SKIPPED_MAX {
            let request = AllocateProducerIdsRequest::default()
                .with_broker_id(self.id.into())
                .with_broker_epoch(self.membership.broker_epoch.get().unwrap_or(-1));
            let block = self.control(&request).await?;
            check(block.error_code, None)?;
            next = block.producer_id_start.0 + i64::from(block.producer_id_len);
        }
        Ok(())
    }
}

fn alter_partition(own: (i32, i64), proposals: &[Proposal], version: i16) -> AlterPartitionRequest {
    let partitions = proposals.iter().map(|Proposal { place, seat, partition_epoch, members }| {
        let isr = std::iter::once(&own).chain(members);
        let partition = PartitionData::default()
            .with_partition_index(place.1)
            .with_leader_epoch(seat.leader_epoch)
            .with_partition_epoch(*partition_epoch);
        let state = |&(id, epoch): &(i32, i64)| {
            BrokerState::default().with_broker_id(id.into()).with_broker_epoch(epoch)
        };
        let partition = match version {
            ALTER_WITH_EPOCHS.. => partition.with_new_isr_with_epochs(isr.map(state).collect()),
            _ => partition.with_new_isr(isr.map(|&(id, _)| id.into()).collect()),
        };
        (place.0, partition)
    });
    let topics = group(partitions).into_iter().map(|(id, partitions)| {
        TopicData::default().with_topic_id(id.0).with_partitions(partitions)
    });
    AlterPartitionRequest::default()
        .with_broker_id(own.0.into())
        .with_broker_epoch(own.1)
        .with_topics(topics.collect())
}
