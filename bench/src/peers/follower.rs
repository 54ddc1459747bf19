//! A stock follower: the source's second broker, which is given a replica of every partition.

use std::path::PathBuf;

use anyhow::Result;
use kmirror_harness::{Broker, wait_until};

use super::{Copier, FOLLOWER, Peer, Traffic};
use crate::kafka::{Kafka, Source, wait_for_deletion};
use crate::topic::Topic;

pub struct Follower<'a> {
    pub kafka: &'a Kafka,
}

impl Peer for Follower<'_> {
    fn name(&self) -> String {
        FOLLOWER.to_owned()
    }

    fn start(&self, _: &Source, topic: &Topic, _: Traffic) -> Result<Box<dyn Copier + '_>> {
        let broker = self.kafka.cluster.broker(2);
        let mut following = Following { kafka: self.kafka, broker, topics: Vec::new() };
        following.add(topic)?;
        Ok(Box::new(following))
    }
}

struct Following<'a> {
    kafka: &'a Kafka,
    broker: &'a Broker,
    topics: Vec<Topic>,
}

impl Copier for Following<'_> {
    fn address(&self) -> &str {
        self.broker.address()
    }

    fn pid(&self) -> u32 {
        self.broker.pid()
    }

    fn data_dir(&self) -> PathBuf {
        self.broker.data_dir()
    }

    fn add(&mut self, topic: &Topic) -> Result<()> {
        self.topics.push(topic.clone());
        topic.reassign(&[self.kafka.broker(), self.broker])
    }

    fn remove(self: Box<Self>) -> Result<()> {
        let admin = self.kafka.client();
        for topic in &self.topics {
            // Until it is in sync it is still being added, and the controller would then keep it.
            wait_until("the follower to be in sync", || {
                admin.placements(&topic.name).iter().all(|placement| placement.isr.len() == 2)
            });
            topic.reassign(&[self.kafka.broker()])?;
            wait_for_deletion(self.broker, &topic.name);
        }
        Ok(())
    }
}
