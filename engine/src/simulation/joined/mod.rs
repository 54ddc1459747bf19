//! The workload of joined nodes: one partition, whose leaders and followers take their steps in any order
//! while brokers and nodes die, and an operator fails it over and back.

pub mod cluster;
mod node;

use std::collections::{BTreeMap, HashMap};

use cluster::{BROKERS, Cluster};
use node::Node;

use super::history::{chance, count, note, pause, pick};
use super::promises::{
    Verdict, failover, isolation, nothing_lost, read_only, same_records, status,
};
use crate::destination::kafka::Place;
use crate::destination::kafka::decisions::Mark;
use crate::destination::kafka::stock_log::StockLog;
use crate::state::{CutOrder, Event, PartitionRecord, PartitionState};

const NODES: [i32; 2] = [900, 901];
/// How many rounds without a fault anything may take.
const CALM_ROUNDS: usize = 80;

struct World {
    cluster: Cluster,
    min_isr: usize,
    /// Those that are up.
    nodes: BTreeMap<i32, Node>,
    /// The brokers that do not fetch.
    frozen: [bool; 3],
    /// Whether nodes can be wrong about what they learn. Then only the guard is checked.
    is_misled: bool,
    source: StockLog,
    written: usize,
    /// These three are in `__mirror_state`.
    record: PartitionRecord,
    mark: Mark,
    homes: HashMap<Place, Vec<i32>>,
    /// Whether a node has had the log since the last failover.
    holds_copy: bool,
}

pub async fn run() -> Verdict {
    count("seeds with joined nodes");
    let added = Event::Add { start: None, cut: None, failovers: 0 };
    let mut world = World {
        cluster: Cluster::new(),
        min_isr: pick(&[1, 2]),
        nodes: BTreeMap::new(),
        frozen: [false; 3],
        is_misled: chance(20),
        source: StockLog::default(),
        written: 0,
        record: PartitionRecord::default().after(added).unwrap(),
        mark: Mark::default(),
        homes: HashMap::new(),
        holds_copy: true,
    };
    world.start(NODES[0]);
    world.keep_in_line(NODES[0]);
    let (ids, faults) = (&NODES[..pick(&[1, 2])], pick(&[5, 15, 40]));
    for _ in 0..fastrand::usize(20..120) {
        count("steps");
        world.round(ids, faults).await?;
        world.take_traffic()?;
        if chance(12) {
            world.operate();
        }
    }
    if world.is_misled { Ok(()) } else { world.calm_down().await }
}

impl World {
    /// Everybody takes their steps, in any order. Before `faults` of a thousand, something goes wrong, and
    /// then some steps are left out as well.
    async fn round(&mut self, ids: &[i32], faults: u32) -> Verdict {
        let of_nodes = self.nodes.keys().flat_map(|&id| (0..6).map(move |step| (id, step)));
        let mut steps: Vec<_> = of_nodes.chain(BROKERS.map(|id| (id, 0)).repeat(2)).collect();
        fastrand::shuffle(&mut steps);
        for (id, step) in steps {
            if fastrand::u32(..1000) < faults {
                self.strike(ids);
            }
            match step {
                _ if !self.cluster.image.is_live(id) || (faults > 0 && chance(20)) => continue,
                0 if BROKERS.contains(&id) => self.fetch(id)?,
                0 => self.observe(id),
                1 => self.learn(id),
                2 => self.keep_isr(id),
                3 => self.keep_mark(id),
                4 => self.keep_in_line(id),
                _ => self.coordinate(id)?,
            }
            if !self.is_misled {
                self.check()?;
            }
        }
        pause(100..=900).await;
        Ok(())
    }

    fn check(&mut self) -> Verdict {
        self.cluster.note_committed();
        nothing_lost::on_replicas(&self.cluster)?;
        if self.record.state == PartitionState::Mirroring {
            same_records::on_replicas(&self.cluster, &self.source)?;
        }
        let seat =
            self.nodes.get(&self.cluster.partition().leader).and_then(|node| node.seat.as_ref());
        seat.map_or(Ok(()), |seat| status::of_seat(&self.cluster, seat))
    }

    fn fetch(&mut self, id: i32) -> Verdict {
        let count = pick(&[1, 3, 100]);
        match self.cluster.stock_leader() {
            _ if self.frozen[id as usize] || !self.cluster.partition().replicas.contains(&id) => {}
            Some(leader) => self.cluster.follow_stock(id as usize, leader, count),
            None => self.serve(id, count)?,
        }
        Ok(())
    }

    fn start(&mut self, id: i32) {
        note!("{id} starts");
        self.nodes.extend(NODES.contains(&id).then(|| (id, Node::default())));
        self.cluster.register(id);
    }

    fn kill(&mut self, id: i32) {
        note!("{id} dies");
        count(if self.nodes.remove(&id).is_some() { "crashes" } else { "joined: brokers killed" });
        self.cluster.fence(id);
    }

    fn strike(&mut self, nodes: &[i32]) {
        let (node, broker) = (pick(nodes), pick(&BROKERS));
        let mut dead = nodes.iter().chain(&BROKERS).filter(|&&id| !self.cluster.image.is_live(id));
        let dead = dead.nth(fastrand::usize(..2)).copied();
        let is_spare = self.cluster.in_sync().any(|(id, _)| id != broker);
        match (fastrand::u32(..100), dead) {
            (..80, Some(id)) => self.start(id),
            (..25, _) if self.cluster.image.is_live(node) => self.kill(node),
            (25..50, _) if self.cluster.image.is_live(broker) => self.kill(broker),
            (50..65, _) => self.frozen = BROKERS.map(|id| id == broker && chance(60)),
            (65..80, _) if self.cluster.stock_leader().is_some() => {
                let laggard = pick(&[node, broker]);
                if laggard != self.cluster.partition().leader {
                    self.cluster.shrink(laggard);
                }
            }
            (80..88, _) if is_spare => {
                note!("broker {broker} gets a new disk");
                self.cluster.fence(broker);
                self.cluster.logs[broker as usize] = StockLog::default();
            }
            (88.., _) if self.record.state == PartitionState::Mirroring => {
                let end = self.source.records.len();
                self.source.start = pick(&[end, fastrand::usize(self.source.start..=end)]);
            }
            _ => {}
        }
    }

    fn number(&mut self) -> usize {
        self.written += 1;
        self.written
    }

    fn write_to_source(&mut self) {
        let epoch = self.source.records.last().map_or(0, |&(epoch, _)| epoch.max(0));
        let record = (epoch + i32::from(chance(15)), self.number());
        self.source.append(&[record]);
    }

    /// Producers write to the source, and try to write to the cluster.
    fn take_traffic(&mut self) -> Verdict {
        if self.record.state == PartitionState::Mirroring && chance(50) {
            self.write_to_source();
        }
        let is_open = !self.cluster.topic().is_fenced();
        if let Some(leader) = self.cluster.stock_leader().filter(|_| is_open && chance(50)) {
            read_only::on_stock_write(self.holds_copy)?;
            let record = (self.cluster.partition().leader_epoch, self.number());
            self.cluster.logs[leader].append(&[record]);
        }
        Ok(())
    }

    /// A failover, or a failback from a cluster that has copied some of what is committed here.
    fn operate(&mut self) {
        let informant = self.cluster.image.informant(self.cluster.partition());
        let event = match informant.map(|id| &self.cluster.logs[id as usize]) {
            Some(log) if self.record.state == PartitionState::Stopped => {
                let copied = log.high_watermark.saturating_sub(fastrand::usize(..6));
                let end = Some(copied).filter(|&end| end > log.start && chance(85));
                self.source = log.clone();
                self.source.start = log.start.max(self.cluster.deleted_until);
                self.source.cut(end.unwrap_or(0));
                (0..fastrand::u32(..12)).for_each(|_| self.write_to_source());
                let order = CutOrder::at(end.map(|end| end as i64));
                let order = CutOrder { source_epoch: end.map(|_| -1), ..order };
                Event::Add { start: None, cut: Some(order), failovers: 0 }
            }
            _ if chance(50) => return,
            _ => Event::Stop,
        };
        note!("{event:?}");
        self.record = self.record.after(event).unwrap_or(self.record.clone());
    }

    async fn wait_until(&mut self, goal: impl Fn(&Self) -> Verdict) -> Verdict {
        for _ in 0..CALM_ROUNDS {
            if goal(self).is_ok() {
                break;
            }
            self.round(&[], 0).await?;
        }
        goal(self)
    }

    fn start_all(&mut self, ids: &[i32]) {
        let dead = ids.iter().filter(|&&id| !self.cluster.image.is_live(id));
        dead.copied().collect::<Vec<_>>().into_iter().for_each(|id| self.start(id));
    }

    /// Everybody comes back. Then a broker is lost, and the mirror has to go on and fail over without it.
    async fn calm_down(&mut self) -> Verdict {
        note!("the calm begins");
        self.frozen = [false; 3];
        self.start_all(&self.cluster.image.brokers.keys().copied().collect::<Vec<_>>());
        let is_copied = |world: &Self| {
            isolation::on_replicas(&world.cluster, &world.source, world.record.state)
        };
        if matches!(self.record.state, PartitionState::Preparing | PartitionState::Mirroring) {
            self.wait_until(is_copied).await?;
            self.kill(pick(&BROKERS));
            (0..4).try_for_each(|_| self.take_traffic())?;
            self.wait_until(is_copied).await?;
            self.record = self.record.after(Event::Stop).unwrap();
        }
        self.wait_until(|world| failover::is_handed_over(&world.cluster, world.record.state))
            .await?;
        self.start_all(&BROKERS);
        self.wait_until(|world| failover::has_all_replicas(&world.cluster)).await
    }
}
