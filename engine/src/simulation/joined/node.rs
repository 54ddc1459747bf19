//! A joined node, as single steps. Each takes the product's decision, and carries it out on the model
//! where the product would use the network.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::World;
use super::cluster::{Cluster, PLACE};
use crate::batch::{self, Header, fixtures};
use crate::destination::kafka::decisions::{
    CutStep, Legacy, Members, Situation, Walk, conclude, owner, plan,
};
use crate::destination::kafka::guard::{self, Replica, Verdict as Judgement};
use crate::destination::kafka::stock_log::{Record, StockLog};
use crate::destination::kafka::{Image, Seat};
use crate::destination::{TopicSpec, Wish};
use crate::log::{ReadRequest, Route, Tails};
use crate::simulation::history::{chance, count, count_if, note};
use crate::simulation::kafka::ORDERS;
use crate::simulation::promises::{Verdict, nothing_lost, same_records};
use crate::state::{CutOrder, Event, Handover, PartitionState};

pub const LAG_MAX: Duration = Duration::from_secs(5);

/// A request to change the ISR that is on its way.
struct Proposal {
    partition_epoch: i32,
    members: Vec<(i32, i64)>,
}

/// All of this is lost with the node.
#[derive(Default)]
pub struct Node {
    /// The metadata, as far as it has read it.
    image: Image,
    pub seat: Option<Seat>,
    legacy: Option<Legacy>,
    proposal: Option<Proposal>,
    /// The cut that it has ordered, with the leader epoch.
    stored: Option<(CutOrder, i32)>,
    yielding: Option<i32>,
}

fn members(image: &Image) -> Members {
    let (topic, partition) = image.at(PLACE).unwrap();
    Members::of(image, topic, partition, 1)
}

fn survey(cluster: &Cluster, id: i32) -> Result<Replica, String> {
    let outline = cluster.logs[id as usize].outline();
    let mut walk = Walk::new(outline.start, outline.end, cluster.partition().leader_epoch);
    while outline.end > 0 && walk.handle(&cluster.answer_about_epoch(id, walk.asking))? {}
    Ok(walk.finish())
}

impl World {
    fn node(&mut self, id: i32) -> &mut Node {
        self.nodes.get_mut(&id).unwrap()
    }

    /// Reads the metadata log to its end.
    pub(super) fn observe(&mut self, id: i32) {
        let (image, epoch) = (self.cluster.image.clone(), self.cluster.partition().leader_epoch);
        let node = self.node(id);
        let ended = node.seat.take_if(|seat| !seat.review(epoch, members(&image), Instant::now()));
        ended.inspect(|seat| node.legacy = seat.tenure().legacy());
        node.image = image;
    }

    pub(super) fn learn(&mut self, id: i32) {
        self.observe(id);
        let (cluster, node) = (&self.cluster, self.nodes.get_mut(&id).unwrap());
        let partition = cluster.partition();
        if partition.leader != id || node.seat.is_some() {
            return;
        }
        // A node that is wrong about every replica leaves it to the guard to keep them.
        let believed = (self.is_misled && chance(40)).then(|| fastrand::i32(0..4));
        let surveys = cluster.image.live_stock().map(|(id, _)| {
            let replica = match believed {
                Some(3) => Ok(Replica::default()),
                other => survey(cluster, other.unwrap_or(id)),
            };
            (id, HashMap::from([(PLACE, replica)]))
        });
        let lesson = conclude(&cluster.image, partition, self.mark.clone(), &surveys.collect());
        let Ok(mut lesson) = lesson else { return count("joined: waits for a replica") };
        if lesson.has_spent_orders && self.homes.is_empty() && believed.is_none() {
            self.mark.orders.clear();
            lesson.mark.orders.clear();
        }
        let (members, tails, now) = (members(&cluster.image), Tails::default(), Instant::now());
        let seat = lesson.into_seat(Vec::new(), members, &tails, LAG_MAX, Default::default(), now);
        note!("node {id} learns {:?}, provisional: {}", seat.log.outline(), seat.is_provisional);
        count("joined: logs learned");
        node.legacy.take().into_iter().for_each(|legacy| seat.tenure().inherit(legacy));
        node.seat = Some(seat);
    }

    /// Its last proposal reaches the controller, or it makes the next.
    pub(super) fn keep_isr(&mut self, id: i32) {
        let (cluster, node) = (&mut self.cluster, self.nodes.get_mut(&id).unwrap());
        let Some(Proposal { partition_epoch, members }) = node.proposal.take() else {
            node.proposal = node.seat.as_ref().and_then(|seat| {
                let mut tenure = seat.tenure();
                let members = tenure.propose(LAG_MAX, Instant::now())?;
                Some(Proposal { partition_epoch: tenure.partition_epoch(), members })
            });
            return;
        };
        let is_eligible = |&(id, epoch): &(i32, i64)| {
            cluster.image.is_live(id) && [-1, cluster.image.brokers[&id].epoch].contains(&epoch)
        };
        if partition_epoch != cluster.partition().partition_epoch {
        } else if members.iter().all(is_eligible) {
            let isr = members.iter().map(|&(id, _)| id).chain([id]);
            cluster.change(|partition| {
                // Kafka writes a record even if the ISR stays as it is.
                (partition.isr, partition.partition_epoch) = (isr.collect(), partition_epoch + 1);
            });
        } else if let Some(seat) = &node.seat {
            count("joined: ISRs refused");
            seat.tenure().handle_refusal();
        }
    }

    pub(super) fn keep_mark(&mut self, id: i32) {
        self.observe(id);
        let seat = self.nodes[&id].seat.as_ref().filter(|_| self.cluster.topic().is_fenced());
        if let Some((seat, origin)) =
            seat.and_then(|seat| Some((seat, seat.log.unrecorded_origin(i64::MAX)?)))
        {
            (self.mark.leader_epoch, self.mark.origin) = (seat.leader_epoch, origin.clone());
            seat.log.note_recorded(origin);
        }
    }

    pub(super) fn keep_in_line(&mut self, id: i32) {
        if self.cluster.image.at(PLACE).is_some() {
            self.observe(id);
        }
        let (node, state) = (&self.nodes[&id], self.record.state);
        let (name, config) = (ORDERS.into(), Default::default());
        let wish = Wish {
            spec: TopicSpec { name, id: PLACE.0, partitions: 1, config, mirror_name: None },
            is_ending: matches!(state, PartitionState::Stopping | PartitionState::Stopped),
            failed_over: state == PartitionState::Stopped,
            excluded: None,
        };
        let mut plan = plan(&Situation {
            image: &self.cluster.image,
            node: id,
            is_live: true,
            wishes: &[(ORDERS.into(), wish)].into(),
            homes: &self.homes,
            replication_factor: self.cluster.logs.len(),
            is_denied: &|_| false,
            is_restricted: &|_| false,
            is_yielding: &|partition| node.yielding == Some(partition.leader_epoch),
            is_drained: &|_| node.seat.as_ref().is_some_and(|seat| seat.check_drained().is_ok()),
        });
        for (place, home) in std::mem::take(&mut plan.homes) {
            count_if(home.is_some(), "joined: hand-overs without a replica");
            self.homes.remove(&place);
            self.homes.extend(home.map(|home| (place, home)));
        }
        self.cluster.carry_out(id, plan, self.min_isr);
    }

    fn advance(&mut self, event: Event) {
        self.record = self.record.after(event).unwrap();
        note!("the partition is {}", self.record.state);
    }

    /// What the coordinator and the fetcher do with the log, once the destination lets them have it.
    pub(super) fn coordinate(&mut self, id: i32) -> Verdict {
        if self.record.state != PartitionState::Mirroring {
            self.observe(id);
        }
        let node = &self.nodes[&id];
        let is_fenced = node.image.at(PLACE).is_some_and(|(topic, _)| topic.is_fenced());
        let seat = node.seat.as_ref().filter(|seat| {
            is_fenced
                && !seat.is_provisional
                && node.yielding != Some(seat.leader_epoch)
                && owner(&node.image, ORDERS, PLACE.1) == Some(id)
        });
        let is_safe = |seat: &Seat| {
            seat.log.unrecorded_origin(i64::MAX).is_none() && seat.check_drained().is_ok()
        };
        match (self.record.state, seat) {
            (PartitionState::Preparing, Some(seat)) => {
                self.holds_copy = true;
                let (order, epoch) = (self.record.cut, seat.leader_epoch);
                let step = order.map_or(Ok(CutStep::Done), |order| {
                    seat.next_cut_step(order, node.stored == Some((order, epoch)))
                });
                match step {
                    Ok(CutStep::Done) if is_safe(seat) => {
                        let source_epoch = order.and_then(|order| order.source_epoch);
                        seat.log.blocking_writer().begin_mirroring(source_epoch, 0);
                        count_if(order.is_some(), "joined: failbacks");
                        self.node(id).stored = None;
                        self.advance(Event::Prepared);
                    }
                    Ok(CutStep::Order) => self.order_cut(id, order.unwrap()),
                    Ok(CutStep::Yield) => {
                        count("joined: new epochs for a cut");
                        self.node(id).yielding = Some(epoch);
                    }
                    _ => {}
                }
            }
            (PartitionState::Mirroring, Some(_)) => return self.mirror(id),
            (PartitionState::Stopping, _)
                if seat.is_some_and(is_safe) || (!is_fenced && self.record.cut.is_some()) =>
            {
                self.advance(Event::Decided(Handover::default()));
                self.advance(Event::Stopped);
                self.holds_copy = false;
                count("joined: failovers");
            }
            _ => {}
        }
        Ok(())
    }

    fn order_cut(&mut self, id: i32, order: CutOrder) {
        let seat = self.node(id).seat.take().unwrap();
        self.node(id).legacy = seat.tenure().legacy();
        self.node(id).stored = Some((order, seat.leader_epoch));
        self.mark.leader_epoch = seat.leader_epoch;
        self.mark.order_cut(&seat.log.outline(), order);
        let end = order.end.unwrap_or(0).min(seat.log.bounds().end) as usize;
        note!("node {id} orders a cut at {end}");
        self.cluster.cuts.push((end, seat.leader_epoch));
        self.cluster.deleted_until = self.cluster.deleted_until.min(end);
    }

    fn mirror(&mut self, id: i32) -> Verdict {
        let (log, source) = (&self.nodes[&id].seat.as_ref().unwrap().log, &self.source);
        if log.foreign_from().is_some() {
            return if self.is_misled { Ok(()) } else { same_records::has_no_foreign_records(log) };
        }
        let mut writer = log.blocking_writer();
        writer.start_at(source.start as i64).unwrap();
        let records = (0..).zip(&source.records).skip(log.bounds().end as usize);
        for (offset, &(epoch, number)) in records.take(fastrand::usize(1..4)) {
            let timestamp = Some(number as i64);
            let mut bytes =
                fixtures::Sample { epoch, timestamp, value_size: 0, ..fixtures::plain(offset, 1) }
                    .bytes();
            let first = Header::parse(&bytes).unwrap().unwrap();
            let prepared = writer.prepare(&first, &mut bytes, false, 0, |_, _| Ok(()));
            writer.append(prepared, &bytes, Route::Cached).unwrap();
        }
        log.advance_start(source.start as i64);
        self.cluster.deleted_until = self.cluster.deleted_until.max(source.start);
        Ok(())
    }

    /// The broker `id` fetches up to `count` records from the node that leads.
    pub(super) fn serve(&mut self, id: i32, count_max: usize) -> Verdict {
        let (cluster, now) = (&self.cluster, Instant::now());
        let seat = self.nodes.get(&cluster.partition().leader).and_then(|node| node.seat.as_ref());
        let seat = seat.filter(|seat| seat.is_valid());
        let Some(seat) = seat.filter(|seat| seat.leader_epoch == cluster.partition().leader_epoch)
        else {
            return Ok(());
        };
        let (before, follower) =
            (&cluster.logs[id as usize], (id, cluster.image.brokers[&id].epoch));
        let (position, mut after) = (before.position(), before.clone());
        let judgement = match seat.judge(follower, position, None, now) {
            Some(Judgement::Survey) => {
                seat.judge(follower, position, Some(&survey(cluster, id)?), now)
            }
            other => other,
        };
        match judgement {
            Some(Judgement::Serve) => {
                seat.note_start(id, position.start);
                let bounds = seat.log.bounds().replicated();
                let start = guard::log_start(bounds.start, bounds.end, position.offset);
                let records = read(seat, cluster, position.offset);
                after.take(
                    &records[..count_max.min(records.len())],
                    bounds.end as usize,
                    start as usize,
                );
            }
            Some(Judgement::Restart) => {
                count("joined: followers restarted");
                after = StockLog::starting_at(seat.restart_range(id).unwrap().0 as usize);
            }
            Some(Judgement::Cut { end, .. }) => {
                count_if(end < before.high_watermark as i64, "joined: cuts of committed records");
                count_if(end < position.offset, "joined: followers cut");
                after.cut(end as usize);
            }
            Some(Judgement::Relearn) => count("joined: logs learned again"),
            Some(Judgement::Hold { .. }) => count("joined: followers held"),
            Some(Judgement::Survey) | None => {}
        }
        if judgement != Some(Judgement::Serve) || after.records != before.records {
            let (outline, committed) = (after.outline(), after.high_watermark);
            note!("broker {id} at {position:?}: {judgement:?}, {outline:?}, committed {committed}");
        }
        nothing_lost::after_answer(cluster, before, &after, seat.log.bounds().start as usize)?;
        self.cluster.logs[id as usize] = after;
        Ok(())
    }
}

/// The records from `offset` on, from the tail or by way of another replica.
fn read(seat: &Seat, cluster: &Cluster, offset: i64) -> Vec<Record> {
    if offset < seat.log.held_from() {
        let supplier = seat.supplier(offset).filter(|&id| cluster.image.is_live(id));
        let log = supplier.map(|id| &cluster.logs[id as usize]);
        let records = log
            .filter(|log| log.start <= offset as usize)
            .and_then(|log| log.records.get(offset as usize..));
        count_if(records.is_some(), "joined: records relayed");
        return records.unwrap_or_default().to_vec();
    }
    let request = ReadRequest { offset, max_bytes: 1 << 20, at_least_one: true, committed: false };
    let bytes = seat.log.read_tail(request).unwrap_or_default();
    let headers = batch::batches(&bytes).map(|batch| batch.unwrap().header);
    headers.map(|header| (header.leader_epoch, header.max_timestamp as usize)).collect()
}
