//! A model of the Kafka cluster that nodes join: a controller, and three stock brokers with a replica of
//! one partition each.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::{EpochEndOffset, PartitionData};
use uuid::Uuid;

use crate::destination::kafka::decisions::{MIN_ISR, Plan, directory_of};
use crate::destination::kafka::stock_log::{Record, StockLog};
use crate::destination::kafka::{Image, Place, TopicImage};
use crate::id::Id;
use crate::protocol::RESOURCE_TOPIC;
use crate::protocol::metadata_log::{
    BrokerRegistrationChange, Config, Partition, RegisterBroker, Topic,
};
use crate::simulation::history::{chance, count, note};
use crate::simulation::kafka::{ORDERS, end_of_epoch};

pub const PLACE: Place = (Id(Uuid::from_u128(1)), 0);
pub const BROKERS: [i32; 3] = [0, 1, 2];

pub struct Cluster {
    /// What the controller has written to its log.
    pub image: Image,
    pub logs: [StockLog; 3],
    /// Whether a reassignment that does not shrink waits only for the new replicas, as from Kafka 4.3.
    is_lenient: bool,
    /// The broker epochs that have been handed out.
    registrations: i64,
    /// What consumers may have read, by offset.
    pub committed: BTreeMap<usize, Record>,
    /// The source has deleted what lies below.
    pub deleted_until: usize,
    /// The cuts that an operator has allowed: the offset, and the first epoch that is not void there.
    pub cuts: Vec<(usize, i32)>,
}

/// Without a `target`, it is called off. Kafka replaces no list of an earlier one by an empty list.
fn reassign(partition: &mut Partition, target: Vec<i32>) {
    let outside = |all: &[i32], of: &[i32]| -> Vec<_> {
        all.iter().copied().filter(|id| !of.contains(id)).collect()
    };
    let Partition { replicas, isr, adding_replicas, removing_replicas, .. } = partition;
    if target.is_empty() {
        count("joined: reassignments called off");
        (*replicas, *isr) = (outside(replicas, adding_replicas), outside(isr, adding_replicas));
        (*adding_replicas, *removing_replicas) = Default::default();
        return;
    }
    let (added, removed) = (outside(&target, replicas), outside(replicas, &target));
    *replicas = [&target[..], &removed].concat();
    for (list, new) in [(adding_replicas, added), (removing_replicas, removed)] {
        if !new.is_empty() {
            *list = new;
        }
    }
}

impl Cluster {
    pub fn new() -> Self {
        let mut cluster = Self {
            image: Image::new("kafka".into()),
            logs: Default::default(),
            is_lenient: chance(50),
            registrations: 0,
            committed: BTreeMap::new(),
            deleted_until: 0,
            cuts: Vec::new(),
        };
        BROKERS.into_iter().for_each(|id| cluster.register(id));
        cluster
    }

    pub fn topic(&self) -> &TopicImage {
        self.image.topic_by_id(PLACE.0).unwrap()
    }

    pub fn partition(&self) -> &Partition {
        &self.topic().partitions[0]
    }

    /// The stock members of the ISR, with their logs.
    pub fn in_sync(&self) -> impl Iterator<Item = (i32, &StockLog)> {
        self.image.stock(&self.partition().isr).into_iter().map(|id| (id, &self.logs[id as usize]))
    }

    pub fn stock_leader(&self) -> Option<usize> {
        Some(self.partition().leader).filter(|&id| self.image.is_stock(id)).map(|id| id as usize)
    }

    pub fn is_void(&self, offset: usize, (epoch, _): Record) -> bool {
        self.cuts.iter().any(|&(end, first_epoch)| offset >= end && epoch < first_epoch)
    }

    /// A broker or a node starts.
    pub fn register(&mut self, id: i32) {
        self.registrations += 1;
        let record = RegisterBroker {
            broker_id: id,
            is_migrating_zk_broker: false,
            incarnation_id: PLACE.0,
            broker_epoch: self.registrations,
            endpoints: Vec::new(),
            features: Vec::new(),
            rack: None,
            fenced: false,
            in_controlled_shutdown: false,
            log_dirs: Vec::from_iter((!BROKERS.contains(&id)).then(|| directory_of(id))),
            cordoned_log_dirs: None,
        };
        self.image.apply(record.into());
        if self.image.at(PLACE).is_some() {
            self.change(|_| ());
        }
    }

    /// A broker or a node dies. The last member of an ISR stays in it.
    pub fn fence(&mut self, id: i32) {
        let change = BrokerRegistrationChange {
            broker_id: id,
            broker_epoch: self.image.brokers[&id].epoch,
            fenced: Some(true),
            in_controlled_shutdown: false,
            log_dirs: None,
            cordoned_log_dirs: None,
        };
        self.image.apply(change.into());
        self.shrink(id);
    }

    pub fn shrink(&mut self, id: i32) {
        self.change(|partition| {
            if partition.isr != [id] {
                partition.isr.retain(|&member| member != id);
            }
        });
    }

    pub fn expand(&mut self, id: i32) {
        if !self.partition().isr.contains(&id) {
            self.change(|partition| partition.isr.push(id));
        }
    }

    /// Makes `edit`, and then what Kafka's `PartitionChangeBuilder` makes of it.
    pub fn change(&mut self, edit: impl FnOnce(&mut Partition)) {
        let before = self.partition().clone();
        let mut next = before.clone();
        edit(&mut next);
        let target = next.target();
        let is_lenient =
            self.is_lenient && next.adding_replicas.len() >= next.removing_replicas.len();
        let stays = |id: &i32| next.isr.contains(id) && target.contains(id);
        if next.adding_replicas.iter().all(stays)
            && if is_lenient { target.iter().any(stays) } else { target.iter().all(stays) }
        {
            next.isr.retain(|id| target.contains(id));
            (next.replicas, next.adding_replicas, next.removing_replicas) =
                (target, vec![], vec![]);
        }
        let can_lead = |id: &i32| next.isr.contains(id) && self.image.is_live(*id);
        next.leader = std::iter::once(&next.leader)
            .chain(&next.replicas)
            .copied()
            .find(can_lead)
            .unwrap_or(-1);
        let is_new_epoch =
            next.leader != before.leader || next.replicas.len() < before.replicas.len();
        for id in BROKERS.into_iter().filter(|id| !next.replicas.contains(id)) {
            if self.image.is_live(id) {
                self.logs[id as usize] = StockLog::default();
            }
        }
        if next == before {
            return;
        }
        next.leader_epoch += i32::from(is_new_epoch);
        next.partition_epoch += 1;
        let Partition { leader, leader_epoch, ref replicas, ref isr, .. } = next;
        note!("broker {leader} leads in epoch {leader_epoch}; replicas {replicas:?}, ISR {isr:?}");
        if is_new_epoch && self.image.is_stock(leader) {
            self.logs[leader as usize].empty_epoch = Some(leader_epoch);
        }
        self.image.apply(next.into());
    }

    fn configure(&mut self, edits: Vec<(&str, Option<String>)>) {
        for (key, value) in edits {
            let (resource_name, name) = (ORDERS.into(), key.into());
            self.image
                .apply(Config { resource_type: RESOURCE_TOPIC, resource_name, name, value }.into());
        }
    }

    /// Does what the node `id` asks for.
    pub fn carry_out(&mut self, id: i32, plan: Plan, min_isr: usize) {
        for (name, replicas, settings) in plan.create {
            self.image.apply(Topic { name: name.to_string(), topic_id: PLACE.0 }.into());
            self.configure([settings, vec![(MIN_ISR, Some(min_isr.to_string()))]].concat());
            let partition = Partition {
                partition_id: PLACE.1,
                topic_id: PLACE.0,
                replicas: replicas[0].clone(),
                isr: replicas[0].clone(),
                removing_replicas: Vec::new(),
                adding_replicas: Vec::new(),
                leader: replicas[0][0],
                leader_epoch: 0,
                partition_epoch: 0,
                directories: Vec::new(),
                leader_recovery_state: 0,
                eligible_leader_replicas: Vec::new(),
                last_known_elr: Vec::new(),
            };
            self.image.apply(partition.into());
        }
        for (_, edits) in plan.configure {
            self.configure(edits);
            note!("the fence is up: {}", self.topic().is_fenced());
        }
        for (_, target) in plan.assign.into_iter().chain(plan.evict) {
            self.change(|partition| reassign(partition, target));
        }
        if !plan.elect.is_empty() && self.partition().isr.contains(&self.partition().replicas[0]) {
            self.change(|partition| partition.leader = partition.replicas[0]);
        }
        if !plan.join.is_empty() && self.stock_leader().is_some() {
            self.expand(id);
        }
    }

    /// The broker `id` fetches from a stock leader or, if it is that, looks at its followers.
    pub fn follow_stock(&mut self, id: usize, leader: usize, count: usize) {
        let ours = self.logs[leader].clone();
        if id != leader {
            self.logs[id].follow(&ours, count);
        }
        let committed = self.in_sync().map(|(_, log)| log.common_end(&ours)).min().unwrap();
        for log in [id, leader] {
            let log = &mut self.logs[log];
            log.high_watermark = committed.max(log.start).min(log.records.len());
        }
        if self.logs[id].records.len() == ours.records.len() {
            self.expand(id as i32);
        }
    }

    /// What a broker answers to a fetch from beyond its end.
    pub fn answer_about_epoch(&self, id: i32, asked: i32) -> PartitionData {
        let log = &self.logs[id as usize];
        let outline = log.outline();
        let epochs = outline.epochs.ranges(outline.end).map(|(epoch, range)| (epoch, range.start));
        let answer = PartitionData::default().with_high_watermark(log.high_watermark as i64);
        match end_of_epoch(&epochs.collect::<Vec<_>>(), asked, outline.end) {
            Some((epoch, end)) => answer.with_diverging_epoch(
                EpochEndOffset::default().with_epoch(epoch).with_end_offset(end),
            ),
            None => answer.with_error_code(ResponseError::OffsetOutOfRange.code()),
        }
    }

    /// Notes what consumers can read from the replicas now.
    pub fn note_committed(&mut self) {
        let all = self.in_sync().flat_map(|(_, log)| {
            (log.start..log.high_watermark).map(|offset| (offset, log.records[offset]))
        });
        let news: Vec<_> = all.filter(|(offset, _)| !self.committed.contains_key(offset)).collect();
        let mut committed = std::mem::take(&mut self.committed);
        committed.extend(news);
        committed.retain(|&at, &mut record| at >= self.deleted_until && !self.is_void(at, record));
        self.committed = committed;
    }
}
