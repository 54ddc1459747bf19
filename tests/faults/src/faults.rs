//! The faults, and the seeded order in which they come.

use std::time::Duration;

use fastrand::Rng;
use kmirror_harness::{Damage, Spot};

use crate::site::{Server, Site};
use crate::workload::FILLER;
use crate::{PARTITIONS, TOPIC};

/// In the order in which those of one round are caused. The first ones need servers that answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Fault {
    MoveLeaders,
    Pause,
    StopNode,
    Delay,
    Window,
    Cut,
    Stall,
    Flip,
    Silence,
    FillDisk,
    KillNode,
    WipeNode,
    FreezeNode,
    FillSourceDisk,
    KillSource,
    FreezeSource,
    KillReplica,
    FreezeReplica,
}

/// Deals cards in a random order, and none again before all have come.
pub struct Deck<T: 'static> {
    all: &'static [T],
    left: Vec<T>,
}

impl<T: Copy> Deck<T> {
    pub fn new(all: &'static [T]) -> Self {
        Self { all, left: Vec::new() }
    }

    pub fn deal(&mut self, random: &mut Rng) -> T {
        if self.left.is_empty() {
            self.left = self.all.into();
        }
        self.left.swap_remove(random.usize(..self.left.len()))
    }
}

impl Fault {
    /// Whether it only lies in wait for a byte to come, and so counts when it has hit one.
    pub fn is_damage(self) -> bool {
        matches!(self, Self::Cut | Self::Stall | Self::Flip)
    }

    pub fn of(damage: Damage) -> Self {
        match damage {
            Damage::Cut => Self::Cut,
            Damage::Stall => Self::Stall,
            Damage::Flip(_) => Self::Flip,
        }
    }

    /// Causes it and says how, unless it has no place in these sites as they are now.
    pub fn cause(self, source: &mut Site, copy: &mut Site, mut random: Rng) -> Option<String> {
        let index = random.usize(..copy.nodes.len());
        let node = Some(Server::Node(index)).filter(|&node| copy.is_up(node));
        match self {
            Self::MoveLeaders => move_leaders(source, &mut random),
            Self::Pause => {
                copy.insist(&format!("pause --mirror {}", source.name));
                Some(copy.name.into())
            }
            Self::Delay | Self::Window | Self::Silence | Self::Cut | Self::Stall | Self::Flip => {
                Some(format!("{} from {}", self.spoil_links(source, &mut random), source.name))
            }
            Self::StopNode => strike(copy, node, |site, _| site.stop_node(index)),
            Self::FillDisk => {
                strike(copy, Some(Server::Node(index)), |site, _| site.fill_disk(index))
            }
            Self::KillNode => strike(copy, node, Site::kill),
            Self::WipeNode if copy.is_standalone() => None,
            Self::WipeNode => strike(copy, node, |site, _| site.wipe_node(index)),
            Self::FreezeNode => strike(copy, node, Site::freeze),
            Self::FillSourceDisk if !source.is_standalone() => None,
            Self::FillSourceDisk => {
                strike(source, Some(Server::Node(0)), |site, _| site.fill_disk(0))
            }
            Self::KillSource => strike_keeper(source, &mut random, Site::kill),
            Self::FreezeSource => strike_keeper(source, &mut random, Site::freeze),
            Self::KillReplica | Self::FreezeReplica if copy.is_standalone() => None,
            Self::KillReplica => strike_keeper(copy, &mut random, Site::kill),
            Self::FreezeReplica => strike_keeper(copy, &mut random, Site::freeze),
        }
    }

    fn spoil_links(self, source: &Site, random: &mut Rng) -> String {
        let (relays, anywhere) = (source.relays(), Spot::After(random.usize(..4000)));
        let plan = |damage, spot| {
            relays.iter().for_each(|relay| relay.plan(damage, spot));
            format!("{spot:?}")
        };
        match self {
            Self::Delay => {
                let round_trip = Duration::from_millis(random.u64(20..800));
                relays.iter().for_each(|relay| relay.set_round_trip(round_trip));
                format!("{round_trip:?}")
            }
            Self::Window => {
                let bytes = random.usize(50..2000);
                for relay in &relays {
                    relay.set_round_trip(Duration::from_millis(50));
                    relay.set_window(bytes);
                }
                format!("{bytes} bytes in 50ms")
            }
            Self::Cut => plan(Damage::Cut, anywhere),
            Self::Stall => plan(Damage::Stall, anywhere),
            // Without TLS, nothing guards the bits outside a batch's CRC.
            Self::Flip if source.has_tls() => plan(Damage::Flip(random.u8(..8)), anywhere),
            Self::Flip => plan(Damage::Flip(random.u8(..8)), Spot::Text(FILLER)),
            _ => {
                let index = random.usize(..relays.len());
                relays[index].fall_silent();
                format!("link {index}")
            }
        }
    }
}

fn strike(
    site: &mut Site,
    server: Option<Server>,
    act: impl FnOnce(&mut Site, Server),
) -> Option<String> {
    act(site, server?);
    Some(format!("{:?} of {}", server?, site.name))
}

fn strike_keeper(site: &mut Site, random: &mut Rng, act: fn(&mut Site, Server)) -> Option<String> {
    let server = random.choice(site.keepers()).filter(|&server| site.is_up(server));
    strike(site, server, act)
}

/// Kafka refuses to elect a replica that has not caught up since an earlier fault.
fn move_leaders(source: &Site, random: &mut Rng) -> Option<String> {
    let mut replicas = Some(source.broker_ids()).filter(|ids| !ids.is_empty())?;
    let moves = (0..PARTITIONS as i32).filter_map(|partition| {
        random.shuffle(&mut replicas);
        let elect = |replicas: &[i32]| {
            source.client.try_reassign(TOPIC, partition, replicas).ok()?;
            source.client.try_elect(TOPIC, partition).ok()?;
            Some(format!("partition {partition} to {}", replicas[0]))
        };
        // The first may lead already.
        elect(&replicas).or_else(|| {
            replicas.rotate_left(1);
            elect(&replicas)
        })
    });
    let moves: Vec<_> = moves.collect();
    (!moves.is_empty()).then(|| format!("{} of {}", moves.join(", "), source.name))
}
