//! The programs that can copy a topic. A new one is a [`Peer`], a [`PeerKind`] and an arm of
//! [`line_up`]; backlogs and delays then include it.

mod follower;
mod joined;
mod mirror;
mod mirror_maker;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;

use self::follower::Follower;
pub use self::joined::Joined;
pub use self::mirror::{Backend, Mirror};
use self::mirror_maker::MirrorMaker;
use crate::bench::Bench;
use crate::kafka::{Kafka, Source};
use crate::topic::Topic;

pub const FOLLOWER: &str = "stock follower";
pub const MIRROR_MAKER: &str = "MirrorMaker 2";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum PeerKind {
    /// A second broker of the source's cluster, with 2 fetchers
    Follower,
    /// MirrorMaker 2, tuned, and the broker that it writes to
    Mm2,
    /// A standalone node
    Kmirror,
    /// A joined node, and the stock broker that follows it
    Joined,
}

/// What a peer should be tuned for.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    Backlog,
    Live,
}

pub trait Peer {
    fn name(&self) -> String;

    /// Begins a copy from nothing.
    fn start(
        &self,
        source: &Source,
        topic: &Topic,
        traffic: Traffic,
    ) -> Result<Box<dyn Copier + '_>>;

    /// Whether its copy has the source's batches, and not only its records.
    fn is_exact(&self) -> bool {
        true
    }
}

/// A peer at work.
pub trait Copier {
    /// Who has the copy.
    fn address(&self) -> &str;

    fn pid(&self) -> u32;

    /// The broker that it writes to, if that is another process. Its CPU and heap count too.
    fn broker_pid(&self) -> Option<u32> {
        None
    }

    /// Where the copy's partitions are.
    fn data_dir(&self) -> PathBuf;

    /// What it has logged, to explain a failure.
    fn log(&self) -> String {
        String::new()
    }

    /// Begins to copy a backlog as well.
    fn add(&mut self, topic: &Topic) -> Result<()>;

    /// Leaves the files complete and unchanging.
    fn stop(&mut self) {}

    /// Deletes the copy.
    fn remove(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Readies the peers that both `--peers` and `places` name, with their files under `dir`.
///
/// A follower becomes part of `kafka`, which is therefore handed back.
pub fn line_up<'a>(
    bench: &Bench,
    kafka: &'a mut Kafka,
    dir: &Path,
    places: &[PeerKind],
) -> Result<(&'a Kafka, Vec<Box<dyn Peer + 'a>>)> {
    let takes_part = |kind: &PeerKind| bench.options.peers.contains(kind) && places.contains(kind);
    if takes_part(&PeerKind::Follower) {
        kafka.cluster.add_broker();
    }
    let (kafka, mut peers) = (&*kafka, Vec::<Box<dyn Peer>>::new());
    let mirrors = || bench.mirrors.iter().map(|mirror| mirror.under(dir));
    for kind in PeerKind::value_variants().iter().filter(|kind| takes_part(kind)) {
        match kind {
            PeerKind::Follower => peers.push(Box::new(Follower { kafka })),
            PeerKind::Mm2 => peers.push(Box::new(MirrorMaker::new(dir)?)),
            PeerKind::Kmirror => mirrors().for_each(|mirror| peers.push(Box::new(mirror))),
            PeerKind::Joined => {
                for mirror in mirrors() {
                    peers.push(Box::new(Joined::new(mirror)?));
                }
            }
        }
    }
    Ok((kafka, peers))
}
