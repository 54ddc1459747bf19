//! The cluster as the coordinator sees it: which logs it may use, and what the others wait for.

use std::sync::Arc;

use super::Joined;
use super::acls::write_denial;
use super::image::{Image, TopicImage};
use super::placer::owner;
use crate::config::TopicConfig;
use crate::destination::{Catalog, Topic};
use crate::id::TopicPartition;
use crate::log::LogError;
use crate::protocol::metadata_log::Partition;

impl Joined {
    /// Whether the node is to go on leading a partition that it leads.
    pub(super) fn keeps(&self, image: &Image, topic: &TopicImage, partition: &Partition) -> bool {
        self.wishes
            .borrow()
            .get(&topic.name)
            .is_some_and(|wish| wish.is_for(topic) && !wish.failed_over)
            && owner(image, &topic.name, partition.partition_id) == Some(self.id)
            && !self.is_yielding(partition)
    }

    /// A log is there only while nobody else could write to it, even if the node died.
    pub(super) fn build_catalog(&self) -> Catalog {
        let (image, wishes) = (self.image(), self.wishes.borrow());
        let mut catalog = Catalog::new(image.cluster_id.clone(), Default::default());
        for topic in image.topics() {
            let wish = wishes.get(&topic.name).filter(|wish| wish.is_for(topic));
            let is_held = topic.is_fenced() && wish.is_some_and(|wish| wish.spec.id == topic.id);
            let log = |partition: &Partition| {
                let seat = is_held.then(|| self.seat(partition.place())).flatten();
                let seat = seat
                    .filter(|seat| !seat.is_provisional && self.keeps(&image, topic, partition));
                seat.map(|seat| Arc::clone(&seat.log)).ok_or(LogError::Elsewhere)
            };
            catalog.insert(Topic {
                name: Arc::clone(&topic.name),
                id: topic.id,
                config: TopicConfig::new(topic.config.clone()),
                mirror_name: wish.and_then(|wish| wish.spec.mirror_name.clone()),
                partitions: topic.partitions.iter().map(log).collect(),
            });
        }
        catalog
    }

    /// See [`Destination::delay`](crate::destination::Destination::delay).
    pub(super) fn explain(&self, name: &TopicPartition) -> Option<String> {
        let (image, wishes) = (self.image(), self.wishes.borrow());
        let wish = wishes.get(&name.topic)?;
        let waiting = match image.find(name) {
            Some((topic, partition)) if wish.is_for(topic) && wish.failed_over => self.explain_hand_over(&image, topic, partition)?,
            _ if wish.failed_over => return None,
            Some((topic, partition)) if wish.is_for(topic) => {
                let error = self.troubles.borrow().by_topic.get(&name.topic).cloned();
                let ending = wish.is_ending.then(|| "its topic is being failed over".into());
                return error.or_else(|| self.explain_holding(&image, topic, partition)).or(ending);
            }
            Some(_) => "the destination has another topic of this name; delete it there, and the mirror makes its own".into(),
            None => "it is being created on the destination".into(),
        };
        let stale = (!self.observed.is_fresh()).then(|| self.observed.trouble());
        stale
            .or_else(|| self.troubles.borrow().by_topic.get(&name.topic).cloned())
            .or(Some(waiting))
    }

    fn explain_holding(
        &self,
        image: &Image,
        topic: &TopicImage,
        partition: &Partition,
    ) -> Option<String> {
        let (place, leader) = (partition.place(), partition.leader);
        match self.seat(place) {
            _ if !self.observed.is_fresh() => Some(self.observed.trouble()),
            _ if leader < 0 => Some(leaderless(image, partition)),
            _ if image.is_stock(leader) => {
                Some(format!("broker {leader} leads it, read-only, until a node has taken it"))
            }
            _ if !topic.is_fenced() => {
                Some("it waits until a node leads every partition of its topic".into())
            }
            _ if leader != self.id => None,
            None => Some(
                self.unseated
                    .borrow()
                    .get(&place)
                    .map_or("the node is not registered yet", String::as_str)
                    .into(),
            ),
            Some(seat) => {
                let trouble = seat.tenure().trouble().or_else(|| self.mark_error.borrow().clone());
                let is_leaving = seat.is_provisional || !self.keeps(image, topic, partition);
                trouble.or_else(|| {
                    is_leaving.then(|| {
                        seat.check_drained().err().unwrap_or_else(|| "its leader changes".into())
                    })
                })
            }
        }
    }

    fn explain_hand_over(
        &self,
        image: &Image,
        topic: &TopicImage,
        partition: &Partition,
    ) -> Option<String> {
        let place = partition.place();
        if partition.leader < 0 {
            return Some(leaderless(image, partition));
        }
        let is_over = !topic.is_fenced()
            && !self.store.tables.borrow().is_claimed(&write_denial(&topic.name))
            && image.is_stock(partition.leader)
            && !partition.isr.iter().any(|&id| image.is_live_node(id));
        let reason = self
            .seat(place)
            .and_then(|seat| seat.check_drained().err())
            .or_else(|| self.unseated.borrow().get(&place).cloned());
        (!is_over).then(|| {
            reason.unwrap_or_else(|| "it is being handed over to the stock brokers".into())
        })
    }
}

fn leaderless(image: &Image, partition: &Partition) -> String {
    let last = [&partition.isr, &partition.eligible_leader_replicas, &partition.last_known_elr];
    match last.into_iter().flatten().find(|&&id| !image.is_stock(id)) {
        Some(node) => format!(
            "it has no leader, and the node {node} was its last; start a node with that node.id"
        ),
        None => "it has no leader on the destination".into(),
    }
}
