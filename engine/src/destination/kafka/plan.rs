//! What has to be done next to bring the cluster in line with the wishes. There is no I/O.
//!
//! Each step shows in the metadata, and the next is planned from there. So any node can go on where
//! another has stopped.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::image::{Image, Place, TopicImage};
use super::placer::{Placer, chief, owner};
use crate::config::{Copied, FENCE, TOPIC_KEYS, TopicConfig};
use crate::destination::Wish;
use crate::id::TopicPartition;
use crate::protocol::metadata_log::Partition;

/// Kafka 4.1 refuses a smaller `segment.bytes`, and a follower takes no answer that is larger than one.
const SEGMENT_BYTES_MIN: u64 = 1 << 20;

pub type Wishes = BTreeMap<Arc<str>, Wish>;
/// Keys with their new values. `None` removes one.
pub type Edits = Vec<(&'static str, Option<String>)>;

/// A name, the replicas of each partition, and the settings.
pub type NewTopic = (Arc<str>, Vec<Vec<i32>>, Edits);

pub struct Situation<'a> {
    pub image: &'a Image,
    pub node: i32,
    /// Whether the image has this incarnation of the node, and it can lead.
    pub is_live: bool,
    pub wishes: &'a Wishes,
    pub homes: &'a HashMap<Place, Vec<i32>>,
    pub replication_factor: usize,
    /// Whether a topic has the ACL that denies writes.
    pub is_denied: &'a dyn Fn(&str) -> bool,
    /// Whether ACLs decide on a topic already. The first ACL on one can lock everybody out.
    pub is_restricted: &'a dyn Fn(&str) -> bool,
    /// Whether the node wants a partition that it leads in a new leader epoch.
    pub is_yielding: &'a dyn Fn(&Partition) -> bool,
    /// Whether every replica that could be elected has all of a partition that the node leads.
    pub is_drained: &'a dyn Fn(Place) -> bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub create: Vec<NewTopic>,
    /// Each topic with the replicas of its new partitions.
    pub grow: Vec<(Arc<str>, Vec<Vec<i32>>)>,
    pub configure: Vec<(Arc<str>, Edits)>,
    pub deny: Vec<(Arc<str>, bool)>,
    pub homes: Vec<(Place, Option<Vec<i32>>)>,
    /// An empty list of replicas calls a reassignment off.
    pub assign: Vec<(TopicPartition, Vec<i32>)>,
    /// As `assign`, for partitions of other topics.
    pub evict: Vec<(TopicPartition, Vec<i32>)>,
    /// The node fetches these at their ends, to enter their ISRs.
    pub join: Vec<Place>,
    pub elect: Vec<TopicPartition>,
    pub troubles: Vec<(Arc<str>, String)>,
}

impl Wish {
    /// Whether `topic` is the one that is meant. Kafka chooses the ID of a new topic, so until that is on
    /// record, only the fence tells that it is ours.
    pub(super) fn is_for(&self, topic: &TopicImage) -> bool {
        topic.id == self.spec.id || (topic.is_fenced() && !self.failed_over)
    }

    /// The settings that follow the source. Brokers' defaults differ, so some are always written out.
    fn settings(&self, fenced: bool) -> Edits {
        let copied =
            TOPIC_KEYS.iter().filter(|key| key.copied != Copied::Never).filter_map(|key| {
                let is_excluded =
                    self.excluded.as_ref().is_some_and(|excluded| excluded.matches(key.name));
                let is_set =
                    key.copied == Copied::Always || self.spec.config.raw(key.name).is_some();
                let value =
                    (is_set && !is_excluded).then(|| TopicConfig::value(&self.spec.config, key));
                let value = match (key.name, value) {
                    (name, _) if name == FENCE.0 && fenced => Some(FENCE.1.into()),
                    (name, value) if name == FENCE.0 => {
                        value.filter(|&value| value != FENCE.1).map(Into::into)
                    }
                    _ if is_excluded => return None,
                    ("segment.bytes", Some(size)) => {
                        Some(size.parse().unwrap_or(0).max(SEGMENT_BYTES_MIN).to_string())
                    }
                    (_, value) => value.map(Into::into),
                };
                Some((key.name, value))
            });
        copied.collect()
    }
}

struct Planner<'a, F> {
    at: &'a Situation<'a>,
    is_chief: bool,
    placer: LazyCell<Placer<'a>, F>,
    plan: Plan,
}

pub fn plan(at: &Situation<'_>) -> Plan {
    let is_chief = chief(at.image).is_none_or(|chief| chief == at.node && at.is_live);
    let mut planner = Planner {
        at,
        is_chief,
        placer: LazyCell::new(|| Placer::new(at.image)),
        plan: Plan::default(),
    };
    for topic in at.image.topics() {
        match at.wishes.get(&topic.name).filter(|wish| wish.is_for(topic)) {
            wish if planner.unjam(topic, wish.is_some()) => {}
            Some(wish) if wish.failed_over => planner.hand_over(wish, topic),
            Some(wish) => planner.hold(wish, topic),
            // Another node may know of a mirror that this one has yet to read about.
            None if topic.is_fenced() => {}
            None => topic.partitions.iter().for_each(|partition| planner.evict(topic, partition)),
        }
    }
    let missing =
        at.wishes.iter().filter(|(name, wish)| !wish.failed_over && at.image.topic(name).is_none());
    for (name, wish) in missing.filter(|_| is_chief) {
        // Every node adds itself to its own partitions, which is the only way that a cordon allows.
        match (0..wish.spec.partitions)
            .map(|_| planner.placer.choose(at.replication_factor))
            .collect()
        {
            Ok(replicas) => {
                planner.plan.create.push((Arc::clone(name), replicas, wish.settings(true)))
            }
            Err(error) => planner.plan.troubles.push((Arc::clone(name), error)),
        }
    }
    planner.plan
}

impl<'a, F: FnOnce() -> Placer<'a>> Planner<'a, F> {
    /// The live node that leads a partition, or is to stay among its replicas.
    fn holder(&self, partition: &Partition) -> Option<i32> {
        std::iter::once(partition.leader)
            .chain(partition.target())
            .find(|&id| self.at.image.is_live_node(id))
    }

    /// Whether it is this node that has to take a partition off the nodes.
    fn is_responsible(&self, partition: &Partition) -> bool {
        self.holder(partition)
            .map_or(self.is_chief, |holder| holder == self.at.node && self.at.is_live)
    }

    /// The stock brokers that should have a partition.
    fn stock(&self, partition: &Partition) -> Vec<i32> {
        self.at.image.stock(self.at.homes.get(&partition.place()).unwrap_or(&partition.target()))
    }

    fn configure(&mut self, wish: &Wish, topic: &TopicImage, fenced: bool) {
        let mut edits = wish.settings(fenced);
        edits.retain(|(key, value)| topic.config.raw(key) != value.as_deref());
        self.plan.configure.extend((!edits.is_empty()).then(|| (Arc::clone(&topic.name), edits)));
    }

    fn assign(&mut self, topic: &TopicImage, partition: &Partition, replicas: Vec<i32>) {
        if partition.target() != replicas {
            self.plan.assign.push((topic.name_of(partition), replicas));
        } else if self
            .at
            .homes
            .get(&partition.place())
            .is_some_and(|home| self.at.image.stock(home) == self.at.image.stock(&replicas))
        {
            self.plan.homes.push((partition.place(), None));
        }
    }

    /// Kafka keeps a reassignment's list of new replicas when another replaces it and adds none. It then
    /// waits for ever for a replica that it is also to remove. Returns whether one is being called off.
    fn unjam(&mut self, topic: &TopicImage, is_mirrored: bool) -> bool {
        let (image, mut is_busy) = (self.at.image, false);
        for partition in &topic.partitions {
            let is_new = |id: &i32| partition.adding_replicas.contains(id);
            let mut jammed = partition.removing_replicas.iter().filter(|id| is_new(id));
            // The new replicas lose their logs, so an old one has to be in sync.
            if !jammed.any(|&id| is_mirrored || !image.is_stock(id))
                || image.stock(&partition.isr).iter().all(is_new)
                || !self.is_responsible(partition)
            {
                continue;
            }
            let (place, stock) = (partition.place(), self.stock(partition));
            if is_mirrored && stock.iter().any(is_new) && !self.at.homes.contains_key(&place) {
                self.plan.homes.push((place, Some(stock)));
            } else {
                self.plan.assign.push((topic.name_of(partition), Vec::new()));
            }
            is_busy = true;
        }
        is_busy
    }

    fn hold(&mut self, wish: &Wish, topic: &TopicImage) {
        let Situation { image, node, is_live, .. } = *self.at;
        for partition in &topic.partitions {
            let is_owner = owner(image, &topic.name, partition.partition_id) == Some(node);
            match self.holder(partition) {
                _ if !is_live => {}
                Some(holder) if holder != node => {}
                Some(_) if !is_owner || (self.at.is_yielding)(partition) => {
                    self.release(topic, partition)
                }
                _ if is_owner => self.take(topic, partition),
                _ => {}
            }
        }
        if !self.is_chief {
            return;
        }
        // The fence also refuses transaction markers, which wedges the coordinator that sends them. So a
        // topic that took writes gets it only once no stock broker leads.
        if topic.is_fenced()
            || topic.partitions.iter().all(|partition| image.is_live_node(partition.leader))
        {
            self.configure(wish, topic, true);
            if !(self.at.is_denied)(&topic.name) && (self.at.is_restricted)(&topic.name) {
                self.plan.deny.push((Arc::clone(&topic.name), true));
            }
        }
        self.grow(wish, topic);
    }

    /// Kafka wants as many replicas for a new partition as the first one has.
    fn grow(&mut self, wish: &Wish, topic: &TopicImage) {
        let (Some(first), true) = (topic.partition(0), self.at.is_live && topic.is_fenced()) else {
            return;
        };
        let has_node = first.replicas.iter().any(|&id| !self.at.image.is_stock(id));
        let added = (topic.partitions.len() as i32..wish.spec.partitions).map(|_| {
            let stock =
                self.placer.choose(first.replicas.len().saturating_sub(has_node.into()).max(1))?;
            Ok(has_node.then_some(self.at.node).into_iter().chain(stock).collect())
        });
        match added.collect::<Result<Vec<_>, _>>() {
            Ok(added) if added.is_empty() => {}
            Ok(added) => self.plan.grow.push((Arc::clone(&topic.name), added)),
            Err(error) => self.plan.troubles.push((Arc::clone(&topic.name), error)),
        }
    }

    /// Kafka refuses every list of replicas that has a cordoned broker, so that needs an heir first.
    /// Returns whether there is one to put on record.
    fn replace_cordoned(&mut self, partition: &Partition) -> bool {
        let (mut stock, image) = (self.stock(partition), self.at.image);
        let is_cordoned = |id: &i32| image.brokers[id].is_cordoned;
        let count = stock.iter().filter(|id| is_cordoned(id)).count();
        (0..count).for_each(|_| stock.extend(self.placer.another(&stock)));
        stock.retain(|id| !is_cordoned(id));
        let is_due = count > 0 && stock.iter().any(|id| partition.isr.contains(id));
        self.plan.homes.extend(is_due.then(|| (partition.place(), Some(stock))));
        is_due
    }

    /// No stock replica is dropped, since it would delete its log.
    fn take(&mut self, topic: &TopicImage, partition: &Partition) {
        let node = self.at.node;
        if partition.replicas.first() != Some(&node) && self.replace_cordoned(partition) {
            return;
        }
        self.assign(topic, partition, [vec![node], self.stock(partition)].concat());
        if partition.leader == node || partition.replicas.first() != Some(&node) {
        } else if partition.isr.contains(&node) {
            self.plan.elect.push(topic.name_of(partition));
        } else if self.at.image.is_stock(partition.leader) {
            self.plan.join.push(partition.place());
        }
    }

    /// Whether a node would be left in the ISR, since a reassignment waits for every replica.
    fn is_degraded(&self, partition: &Partition) -> bool {
        partition.isr.iter().any(|&id| self.at.image.is_live_node(id))
            && self.stock(partition).iter().any(|id| !partition.isr.contains(id))
    }

    /// Takes a partition off the nodes. Replicas that are out of sync leave it for a moment, and their
    /// places are on record meanwhile.
    fn release(&mut self, topic: &TopicImage, partition: &Partition) {
        let (place, mut stock) = (partition.place(), self.stock(partition));
        if (partition.leader == self.at.node && !(self.at.is_drained)(place))
            || self.replace_cordoned(partition)
        {
            return;
        } else if self.is_degraded(partition) {
            if !self.at.homes.contains_key(&place) {
                return self.plan.homes.push((place, Some(stock)));
            }
            stock.retain(|id| partition.isr.contains(id));
        }
        if !stock.is_empty() {
            self.assign(topic, partition, stock);
        }
    }

    /// The fence goes first, or the first write to the new leader would fail. But it stays while a
    /// partition is short of replicas, since that lowers its min ISR.
    fn hand_over(&mut self, wish: &Wish, topic: &TopicImage) {
        let is_denied = (self.at.is_denied)(&topic.name);
        let mut is_ready = true;
        for partition in &topic.partitions {
            let is_short =
                self.is_degraded(partition) || self.at.homes.contains_key(&partition.place());
            is_ready &= !is_short;
            let has_node = || partition.target().iter().any(|&id| !self.at.image.is_stock(id));
            if !self.is_responsible(partition) {
            } else if is_short {
                self.release(topic, partition);
            } else if !topic.is_fenced() && !is_denied && has_node() {
                // On a failed-over topic, only a partition that was added later can be without stock replicas.
                if self.stock(partition).is_empty() {
                    self.evict(topic, partition)
                } else {
                    self.release(topic, partition)
                }
            }
        }
        if self.is_chief && is_ready {
            self.plan.deny.extend(is_denied.then(|| (Arc::clone(&topic.name), false)));
            if topic.is_fenced() {
                self.configure(wish, topic, false);
            }
        }
    }

    /// Puts a stock broker in the place of each node. A node that leads serves an empty log until then.
    fn evict(&mut self, topic: &TopicImage, partition: &Partition) {
        let is_node = |id: &i32| self.at.image.brokers.get(id).is_some_and(|broker| broker.is_node);
        if !partition.replicas.iter().any(is_node) || !self.is_responsible(partition) {
            return;
        }
        let target = partition.target();
        let mut replicas = self.at.image.stock(&target);
        for (at, _) in target.iter().enumerate().filter(|(_, id)| is_node(id)) {
            let heir = self.placer.another(&replicas).filter(|&id| self.at.image.is_live(id));
            heir.into_iter().for_each(|id| replicas.insert(at.min(replicas.len()), id));
        }
        if target.iter().any(is_node) && !replicas.is_empty() {
            self.plan.evict.push((topic.name_of(partition), replicas));
        }
    }
}
