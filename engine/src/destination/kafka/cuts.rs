//! Cuts the stock replicas of a partition: measures, saves what goes, and stores the order. The followers
//! then make the cut through their ordinary check for divergence.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use kmirror_io::disk;

use super::Joined;
use super::brokers::group;
use super::guard::Order;
use super::image::{Image, Place};
use super::seat::Seat;
use super::store::Mark;
use crate::batch::Batch;
use crate::config::TopicConfig;
use crate::crash;
use crate::id::TopicPartition;
use crate::log::{Loss, Origin, Outline, Saver, Tally, saved_directory};
use crate::protocol::metadata_log::Partition;
use crate::state::CutOrder;

#[derive(Default)]
pub struct Cuts {
    /// The orders that have been stored, each with its leader epoch.
    stored: RefCell<HashMap<Place, (CutOrder, i32)>>,
    errors: RefCell<HashMap<Place, String>>,
    /// The partitions that need a later leader epoch than this one.
    yielding: RefCell<HashMap<Place, i32>>,
}

/// What a cut needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CutStep {
    /// The node gives the partition up, and takes it again.
    Yield,
    /// What goes is saved, the order is stored, and the log is learned anew.
    Order,
    Done,
}

impl Seat {
    /// Fails, saying why, while the cut has to wait. The seat must not be provisional.
    pub fn next_cut_step(&self, order: CutOrder, is_stored: bool) -> Result<CutStep, String> {
        let Outline { end, epochs, .. } = self.log.outline();
        // What comes after the cut needs an epoch of its own, or a replica that is down now could not
        // tell it from what was there.
        if !is_stored && order.end.unwrap_or(0) < end && epochs.latest() == Some(self.leader_epoch)
        {
            return Ok(CutStep::Yield);
        }
        self.tenure().check_min_isr()?;
        if is_stored { Ok(CutStep::Done) } else { self.check_drained().map(|()| CutStep::Order) }
    }
}

impl Mark {
    /// Orders a cut of `log`, in the mark's leader epoch.
    pub fn order_cut(&mut self, log: &Outline, order: CutOrder) {
        let (end, mut epochs) = (order.end.unwrap_or(0), log.epochs.clone());
        // A replica that is down can have more than those that are in sync.
        self.orders.push(Order { end: end.min(log.end), epoch: self.leader_epoch });
        if order.end.is_none() || order.source_epoch.is_some() {
            self.origin = Origin::default();
        }
        epochs.forget_from(end);
        self.origin.last_epoch = epochs.latest();
    }
}

impl Joined {
    pub(super) fn is_yielding(&self, partition: &Partition) -> bool {
        self.cuts.yielding.borrow().get(&partition.place()) == Some(&partition.leader_epoch)
    }

    /// Each partition as one of its stock replicas has it.
    pub(super) async fn outline(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<HashMap<TopicPartition, Outline>, String> {
        let (image, mut asked, mut outlines) = (self.image(), Vec::new(), HashMap::new());
        for name in partitions {
            let (_, partition) =
                image.find(name).ok_or_else(|| format!("{name} does not exist"))?;
            asked.push((
                image
                    .informant(partition)
                    .ok_or_else(|| format!("{name} has no stock replica in sync"))?,
                (name, partition.place()),
            ));
        }
        for (id, asked) in group(asked) {
            let mut found = self
                .replicas(&image, id)
                .survey(&asked.iter().map(|&(_, place)| place).collect::<Vec<_>>())
                .await;
            for (name, place) in asked {
                let replica = found
                    .remove(&place)
                    .expect("each has an answer")
                    .map_err(|error| format!("{name}: {error}"))?;
                outlines.insert(name.clone(), replica.outline);
            }
        }
        Ok(outlines)
    }

    pub(super) async fn measure(
        &self,
        cuts: &[(TopicPartition, Option<i64>)],
        budget: usize,
    ) -> Result<Vec<Option<Loss>>, String> {
        let partitions: Vec<_> = cuts.iter().map(|(partition, _)| partition.clone()).collect();
        let (outlines, image, mut losses) =
            (self.outline(&partitions).await?, self.image(), Vec::new());
        for (partition, end) in cuts {
            let loss =
                self.measure_one(&image, partition, &outlines[partition], *end, budget).await;
            losses.push(loss.map_err(|error| format!("{partition}: {error}"))?);
        }
        let (needed, directory) =
            (losses.iter().flatten().map(|loss| loss.bytes).sum(), self.directory.clone());
        let free = self
            .pool
            .run(move || disk::usage(&directory))
            .await
            .map_or(u64::MAX, |usage| usage.free);
        if free < needed {
            return Err(format!(
                "what would be cut takes about {needed} bytes to save, and {} has {free} free",
                self.directory.display()
            ));
        }
        Ok(losses)
    }

    async fn measure_one(
        &self,
        image: &Image,
        name: &TopicPartition,
        log: &Outline,
        end: Option<i64>,
        budget: usize,
    ) -> Result<Option<Loss>, String> {
        if end.unwrap_or(0) >= log.end {
            return Ok(None);
        }
        let (topic, partition) = image.find(name).ok_or("it does not exist")?;
        let replicas = self
            .replicas(image, image.informant(partition).ok_or("it has no stock replica in sync")?);
        // Compaction may have removed older records in favour of those that would be cut.
        let is_compacted = TopicConfig::new(topic.config.clone()).cleaning.is_some();
        let mut end = end.filter(|&end| end > log.start && !is_compacted);
        if let Some(offset) = end {
            let first = async |batches: &[Batch<'_>]| {
                end =
                    Some(batches[0].header.base_offset.min(offset)).filter(|&end| end > log.start);
                Ok(ControlFlow::Break(()))
            };
            replicas.scan(partition.place(), offset..log.end, 1, first).await?;
        }
        let first_offset = end.unwrap_or(log.start);
        let mut tally = Tally::new(first_offset..log.end, budget);
        let count = async |batches: &[Batch<'_>]| {
            Ok(batches.iter().try_for_each(|batch| tally.add(&batch.header)))
        };
        replicas.scan(partition.place(), first_offset..log.end, budget, count).await?;
        let saved_in = self
            .saved_directory(name, partition)
            .parent()
            .expect("it is inside the data directory")
            .into();
        Ok(Some(tally.loss(end, tally.estimated_bytes(), saved_in)))
    }

    fn saved_directory(&self, name: &TopicPartition, partition: &Partition) -> PathBuf {
        saved_directory(
            &self.directory.join(name.to_string()),
            partition.topic_id,
            partition.leader_epoch,
        )
    }

    /// Starts the cuts that can start. One is done when it is asked for again and there is no error.
    pub(super) fn advance_cuts(
        self: &Rc<Self>,
        orders: &[(TopicPartition, CutOrder)],
    ) -> Vec<Result<(), String>> {
        let (image, before, mut due) = (self.image(), self.cuts.stored.take(), Vec::new());
        let outcomes = orders.iter().map(|(name, order)| {
            let (_, partition) = image.find(name).ok_or("it does not exist")?;
            let place = partition.place();
            let seat = self
                .seat(place)
                .filter(|seat| !seat.is_provisional)
                .ok_or("its replicas are being brought level")?;
            let stored = (*order, seat.leader_epoch);
            let is_stored = before.get(&place) == Some(&stored);
            self.cuts.stored.borrow_mut().extend(is_stored.then_some((place, stored)));
            match seat.next_cut_step(*order, is_stored)? {
                CutStep::Done => return Ok(()),
                CutStep::Yield => {
                    self.cuts.yielding.borrow_mut().insert(place, seat.leader_epoch);
                    self.note_change();
                    return Err("it is being taken again, in a new leader epoch".into());
                }
                CutStep::Order => {}
            }
            due.push((name.clone(), place, seat, *order));
            Err(self
                .cuts
                .errors
                .borrow_mut()
                .remove(&place)
                .unwrap_or_else(|| "what is cut is being saved".into()))
        });
        let outcomes = outcomes.collect();
        // A log that is being learned is not among `orders`, and its cut must not be forgotten meanwhile.
        let is_unseated =
            |(place, _): &(Place, _)| self.seat(*place).is_none_or(|seat| seat.is_provisional);
        self.cuts.stored.borrow_mut().extend(before.into_iter().filter(is_unseated));
        if !due.is_empty() {
            self.unseated.borrow_mut().extend(
                due.iter().map(|(_, place, ..)| (*place, "what is cut is being saved".into())),
            );
            self.change_seats(|seats| {
                due.iter().for_each(|(_, place, ..)| _ = seats.remove(place))
            });
            self.jobs.borrow_mut().spawn_local(Rc::clone(self).save_and_order(image, due));
        }
        outcomes
    }

    async fn save_and_order(
        self: Rc<Self>,
        image: Arc<Image>,
        due: Vec<(TopicPartition, Place, Arc<Seat>, CutOrder)>,
    ) {
        let mut saved = Vec::new();
        for (name, place, seat, order) in &due {
            match self.save(&image, name, seat, order.end).await {
                Ok(()) => saved.push((*place, seat.leader_epoch, (seat.log.outline(), *order))),
                Err(error) => {
                    _ = self
                        .cuts
                        .errors
                        .borrow_mut()
                        .insert(*place, format!("cannot save what is cut: {error}"))
                }
            }
        }
        crash::point();
        saved.retain(|(place, ..)| {
            image.at(*place).is_some_and(|(topic, _)| self.check_wanted(&topic.name).is_ok())
        });
        let stored =
            self.write_marks(&saved, |mark, (log, order)| mark.order_cut(log, *order)).await;
        crash::point();
        for (place, leader_epoch, (_, order)) in saved {
            match &stored {
                Ok(()) => _ = self.cuts.stored.borrow_mut().insert(place, (order, leader_epoch)),
                Err(error) => _ = self.cuts.errors.borrow_mut().insert(place, error.clone()),
            }
        }
        if due.iter().any(|(name, place, ..)| {
            self.cuts.errors.borrow().contains_key(place) && self.check_wanted(&name.topic).is_ok()
        }) {
            tokio::time::sleep(crate::client::backoff(u32::MAX)).await;
        }
        due.iter().for_each(|(_, place, ..)| _ = self.unseated.borrow_mut().remove(place));
        self.attention.notify_one();
    }

    /// A failover calls off a cut that has not been ordered yet.
    fn check_wanted(&self, topic: &str) -> Result<(), String> {
        self.wishes
            .borrow()
            .get(topic)
            .filter(|wish| !wish.is_ending)
            .map(drop)
            .ok_or("it is being failed over".into())
    }

    async fn save(
        &self,
        image: &Image,
        name: &TopicPartition,
        seat: &Seat,
        end: Option<i64>,
    ) -> Result<(), String> {
        let (bounds, (_, partition)) =
            (seat.log.bounds(), image.find(name).ok_or("it does not exist")?);
        let offsets = end.unwrap_or(0).max(bounds.start)..bounds.end;
        if offsets.is_empty() {
            return Ok(());
        }
        let supplier = seat.supplier(bounds.end - 1).ok_or("no replica has all of it")?;
        let mut saver = Some(Saver::new(self.saved_directory(name, partition)));
        let append = async |batches: &[Batch<'_>]| {
            let (base_offset, bytes) = (
                batches[0].header.base_offset,
                batches.iter().map(|batch| batch.bytes).collect::<Vec<_>>().concat(),
            );
            self.check_wanted(&name.topic)?;
            let lent = saver.take().expect("it comes back unless this ends");
            saver = Some(
                self.pool
                    .run(move || lent.append(base_offset, &bytes))
                    .await
                    .map_err(|error| error.to_string())?,
            );
            Ok(ControlFlow::Continue(()))
        };
        self.replicas(image, supplier).scan(partition.place(), offsets, usize::MAX, append).await?;
        self.pool
            .run(move || saver.map_or(Ok(()), Saver::finish))
            .await
            .map_err(|error| error.to_string())
    }
}
