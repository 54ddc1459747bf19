//! Chooses stock brokers for new replicas, and nodes for partitions. There is no I/O.

use std::collections::HashMap;

use super::image::Image;

/// The live node that should lead a partition. Each pair has a weight of its own, and the greatest wins,
/// so a node that comes or goes moves only its own share.
pub fn owner(image: &Image, topic: &str, partition: i32) -> Option<i32> {
    let key = u64::from(crc32c::crc32c(topic.as_bytes())) << 32 | u64::from(partition as u32);
    image.live_nodes().max_by_key(|&node| mix(mix(key) ^ node as u64))
}

/// The node that does what is not about one partition. With none live, each does.
pub fn chief(image: &Image) -> Option<i32> {
    owner(image, "", 0)
}

/// SplitMix64's last step. All nodes must agree on it, whatever their versions.
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// Spreads replicas over the racks first, and then evenly.
pub struct Placer<'a> {
    image: &'a Image,
    /// How many replicas each stock broker has, and of how many partitions it is the first.
    loads: HashMap<i32, (usize, usize)>,
}

impl<'a> Placer<'a> {
    pub fn new(image: &'a Image) -> Self {
        let usable =
            image.brokers.iter().filter(|(_, broker)| !broker.is_node && !broker.is_cordoned);
        let mut loads: HashMap<_, _> = usable.map(|(&id, _)| (id, (0, 0))).collect();
        for partition in image.topics().flat_map(|topic| &topic.partitions) {
            for (rank, id) in image.stock(&partition.replicas).into_iter().enumerate() {
                loads
                    .entry(id)
                    .and_modify(|load| *load = (load.0 + 1, load.1 + usize::from(rank == 0)));
            }
        }
        Self { image, loads }
    }

    /// One more broker for a partition that has `replicas`. One that is down comes last.
    pub fn another(&mut self, replicas: &[i32]) -> Option<i32> {
        let rack = |id: &i32| self.image.brokers.get(id).map(|broker| &broker.rack);
        let sharing = |id: &i32| replicas.iter().filter(|other| rack(other) == rack(id)).count();
        let free = self.loads.iter().filter(|(id, _)| !replicas.contains(id));
        let (&id, _) =
            free.min_by_key(|&(id, load)| (!self.image.is_live(*id), sharing(id), load.0, *id))?;
        self.loads.entry(id).and_modify(|load| load.0 += 1);
        Some(id)
    }

    /// The stock replicas of a new partition, with its leader after a failover first.
    pub fn choose(&mut self, count: usize) -> Result<Vec<i32>, String> {
        let mut replicas = Vec::new();
        while replicas.len() < count {
            let short = format!(
                "{count} stock replicas are needed, and the destination has {} brokers for them",
                replicas.len()
            );
            replicas.push(self.another(&replicas).ok_or(short)?);
        }
        replicas.sort_by_key(|id| (!self.image.is_live(*id), self.loads[id].1));
        self.loads.entry(replicas[0]).and_modify(|load| load.1 += 1);
        Ok(replicas)
    }
}
