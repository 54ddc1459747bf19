//! The guard against a model of Kafka's replicas, over random histories.

use proptest::prelude::*;

use super::*;

const REPLICAS: usize = 3;

/// A record's epoch, and a number that no other record has.
type Record = (i32, usize);

#[derive(Clone, Debug, Default)]
struct Model {
    records: Vec<Record>,
    start: usize,
    high_watermark: usize,
    /// The epoch in which it has led without writing.
    empty_epoch: Option<i32>,
}

impl Model {
    fn outline(&self) -> Outline {
        let mut outline = Outline {
            start: self.start as i64,
            end: self.records.len() as i64,
            ..Outline::default()
        };
        let visible = (0..).zip(&self.records).skip(self.start);
        visible.for_each(|(offset, &(epoch, _))| outline.epochs.assign(epoch, offset));
        self.empty_epoch.inspect(|&epoch| outline.epochs.assign(epoch, outline.end));
        outline
    }

    fn replica(&self) -> Replica {
        Replica { outline: self.outline(), high_watermark: self.high_watermark as i64 }
    }

    fn cut(&mut self, end: usize) {
        self.records.truncate(end);
        (self.start, self.empty_epoch) = (self.start.min(end), None);
        self.high_watermark = self.high_watermark.min(end);
    }

    fn common_end(&self, other: &Self) -> usize {
        let hidden = self.start.max(other.start).min(self.records.len()).min(other.records.len());
        let pairs = self.records.iter().zip(&other.records).skip(hidden);
        hidden + pairs.take_while(|(one, other)| one == other).count()
    }
}

#[derive(Clone, Debug)]
enum Event {
    /// A stock replica that is in sync leads, and writes this much.
    StockLeads(usize, usize),
    /// The node starts anew, and learns from every replica.
    NodeLearns,
    /// The node starts anew, and believes one replica, or that the log is empty.
    NodeErrs(Option<usize>),
    NodeWrites(usize),
    Fetch(usize, usize),
    LeaveIsr(usize),
    LoseDisk(usize),
    DeleteRecords(usize),
    OrderCut(usize),
}

fn event(errs: bool) -> impl Strategy<Value = Event> {
    let replica = || 0..REPLICAS;
    prop_oneof![
        2 => (replica(), 0..4usize).prop_map(|(id, count)| Event::StockLeads(id, count)),
        3 => Just(Event::NodeLearns),
        1 => proptest::option::of(replica()).prop_map(move |id| if errs { Event::NodeErrs(id) } else { Event::NodeLearns }),
        4 => (1..4usize).prop_map(Event::NodeWrites),
        14 => (replica(), 0..5usize).prop_map(|(id, count)| Event::Fetch(id, count)),
        2 => replica().prop_map(Event::LeaveIsr),
        1 => replica().prop_map(Event::LoseDisk),
        1 => (0..100usize).prop_map(Event::DeleteRecords),
        1 => (0..100usize).prop_map(Event::OrderCut),
    ]
}

#[derive(Default)]
struct World {
    replicas: [Model; REPLICAS],
    out_of_sync: [bool; REPLICAS],
    epoch: i32,
    written: usize,
    /// The node's log while it leads, and how far each follower is known to have it.
    node: Option<(Model, [usize; REPLICAS])>,
    stock_leader: usize,
    orders: Vec<Order>,
    /// The records that an order has given up.
    void: Vec<Record>,
    holds: usize,
}

impl World {
    fn in_sync(&self) -> Vec<usize> {
        (0..REPLICAS).filter(|&id| !self.out_of_sync[id]).collect()
    }

    fn fresh(&mut self, count: usize) -> Vec<Record> {
        self.written += count;
        (self.written - count..self.written).map(|number| (self.epoch, number)).collect()
    }

    fn lead_from(&mut self, id: Option<usize>) {
        let mut log = id.map(|id| self.replicas[id].clone()).unwrap_or_default();
        log.cut(valid_part(&log.outline(), &self.orders).end as usize);
        self.node = Some((log, [0; REPLICAS]));
    }

    fn learn(&mut self) {
        let surveys: Vec<_> = (0..).zip(self.replicas.iter().map(Model::replica)).collect();
        let isr: Vec<_> = self.in_sync().iter().map(|&id| id as i32).collect();
        self.lead_from(reference(&surveys, &isr, &self.orders).map(|(id, _)| id as usize));
    }

    /// Whether some replica that is in sync has yet to make an ordered cut.
    fn is_cutting(&self) -> bool {
        let has_void = |id: &usize| {
            let outline = self.replicas[*id].outline();
            valid_part(&outline, &self.orders) != outline
        };
        self.in_sync().iter().any(has_void)
    }

    fn apply(&mut self, event: Event) {
        let in_sync = self.in_sync();
        match event {
            Event::StockLeads(id, count) if in_sync.contains(&id) && !self.is_cutting() => {
                (self.epoch, self.node, self.stock_leader) = (self.epoch + 1, None, id);
                let records = self.fresh(count);
                self.replicas[id].records.extend(records);
                self.replicas[id].empty_epoch = (count == 0).then_some(self.epoch);
            }
            Event::NodeLearns => {
                self.epoch += 1;
                self.learn();
            }
            Event::NodeErrs(id) => {
                self.epoch += 1;
                self.lead_from(id);
            }
            Event::NodeWrites(count) if !self.is_cutting() => {
                let records = self.fresh(count);
                self.node.iter_mut().for_each(|(log, _)| log.records.extend(&records));
            }
            Event::Fetch(id, count) if self.node.is_some() => self.fetch_from_node(id, count),
            Event::Fetch(id, count) if id != self.stock_leader => {
                let leader = self.replicas[self.stock_leader].clone();
                let follower = &mut self.replicas[id];
                follower.cut(follower.common_end(&leader));
                follower.records = leader.records[..(follower.records.len() + count)
                    .max(leader.start)
                    .min(leader.records.len())]
                    .to_vec();
                follower.start = follower.start.max(leader.start);
                let committed =
                    in_sync.iter().map(|&id| self.replicas[id].common_end(&leader)).min().unwrap();
                for id in [id, self.stock_leader] {
                    let replica = &mut self.replicas[id];
                    replica.high_watermark =
                        committed.max(replica.start).min(replica.records.len());
                }
            }
            Event::LeaveIsr(id) | Event::LoseDisk(id)
                if in_sync != [id] && (self.node.is_some() || id != self.stock_leader) =>
            {
                self.out_of_sync[id] = true;
                if matches!(event, Event::LoseDisk(_)) {
                    self.replicas[id] = Model::default();
                }
            }
            Event::DeleteRecords(percent) => self
                .node
                .iter_mut()
                .for_each(|(log, _)| log.start = log.start.max(log.high_watermark * percent / 100)),
            Event::OrderCut(percent) => {
                self.epoch += 1;
                self.learn();
                let log = &self.node.as_ref().unwrap().0;
                let end = Some(log.records.len() * percent / 100)
                    .filter(|&end| end > log.start)
                    .unwrap_or(0);
                self.void.extend(
                    self.replicas.iter().flat_map(|replica| replica.records.iter().skip(end)),
                );
                self.orders.push(Order { end: end as i64, epoch: self.epoch });
                self.learn();
            }
            _ => {}
        }
    }

    fn fetch_from_node(&mut self, id: usize, count: usize) {
        let in_sync = self.in_sync();
        let ((log, ends), follower) = (self.node.as_mut().unwrap(), &mut self.replicas[id]);
        let (before, theirs, ours) = (follower.clone(), follower.replica(), log.outline());
        let position = Position {
            start: theirs.outline.start,
            offset: theirs.outline.end,
            last_epoch: theirs.outline.epochs.latest(),
        };
        let verdict = match judge(&ours, &self.orders, position, None) {
            Verdict::Survey => judge(&ours, &self.orders, position, Some(&theirs)),
            verdict => verdict,
        };
        match verdict {
            Verdict::Serve => {
                let offset = follower.records.len();
                assert_eq!(follower.common_end(log), offset, "a follower that differs is served");
                ends[id] = offset;
                let committed = in_sync.iter().map(|&id| ends[id]).min().unwrap();
                log.high_watermark = log.high_watermark.max(committed).max(log.start);
                self.out_of_sync[id] &= offset < log.records.len();
                follower.records.extend(log.records.iter().skip(offset).take(count));
                follower.empty_epoch =
                    follower.empty_epoch.filter(|_| follower.records.len() == offset);
                follower.high_watermark = log.high_watermark.min(follower.records.len());
                let start =
                    log_start(ours.start, log.high_watermark as i64, offset as i64) as usize;
                assert!(start <= follower.high_watermark);
                follower.start = follower.start.max(start);
            }
            Verdict::Restart => {
                let start = restart_range(&ours, Some(position.offset)).unwrap().0 as usize;
                *follower = Model {
                    records: log.records[..start].to_vec(),
                    start,
                    high_watermark: start,
                    empty_epoch: None,
                };
            }
            Verdict::Cut { end, .. } => follower.cut(end as usize),
            Verdict::Hold { .. } => self.holds += 1,
            Verdict::Relearn => {
                self.epoch += 1;
                return self.learn();
            }
            Verdict::Survey => panic!("it has been surveyed"),
        }
        for offset in before.start.max(log.start)..before.high_watermark {
            let record = &before.records[offset];
            let is_kept = offset >= follower.start && follower.records.get(offset) == Some(record);
            assert!(
                is_kept || self.void.contains(record),
                "{verdict:?} cuts the committed offset {offset}"
            );
        }
    }
}

fn history(errs: bool) -> impl Strategy<Value = Vec<Event>> {
    proptest::collection::vec(event(errs), 1..150)
}

proptest! {
    #![proptest_config(crate::seeded(1500))]

    #[test]
    fn no_answer_cuts_what_is_committed_without_an_order_whatever_the_node_believes(events in history(true)) {
        let mut world = World::default();
        events.into_iter().for_each(|event| world.apply(event));
    }

    #[test]
    fn a_node_that_learns_from_the_replicas_makes_them_equal_and_void_records_stay_gone(events in history(false)) {
        let mut world = World::default();
        events.into_iter().chain([Event::NodeLearns]).for_each(|event| world.apply(event));
        (0..5 * REPLICAS).for_each(|turn| world.apply(Event::Fetch(turn % REPLICAS, 1000)));
        let log = &world.node.as_ref().unwrap().0;
        prop_assert_eq!(world.holds, 0);
        for replica in &world.replicas {
            let start = log.start.max(replica.start);
            prop_assert_eq!(&replica.records[start..], &log.records[start..]);
        }
        prop_assert!(!log.records[log.start..].iter().any(|record| world.void.contains(record)));
    }
}
