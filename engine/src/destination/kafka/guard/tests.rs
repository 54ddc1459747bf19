//! The guard against a model of Kafka's replicas, over random histories.

use proptest::prelude::*;

use super::*;
use crate::destination::kafka::stock_log::{Record, StockLog};

const REPLICAS: usize = 3;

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
    replicas: [StockLog; REPLICAS],
    out_of_sync: [bool; REPLICAS],
    epoch: i32,
    written: usize,
    /// The node's log while it leads, and how far each follower is known to have it.
    node: Option<(StockLog, [usize; REPLICAS])>,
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
        let surveys: Vec<_> = (0..).zip(self.replicas.iter().map(StockLog::replica)).collect();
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
                self.replicas[id].follow(&leader, count);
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
                    self.replicas[id] = StockLog::default();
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
        let position = follower.position();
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
                let start = log_start(ours.start, log.high_watermark as i64, offset as i64);
                let records = &log.records[offset..log.records.len().min(offset + count)];
                follower.take(records, log.high_watermark, start as usize);
            }
            Verdict::Restart => {
                let start = restart_range(&ours, Some(position.offset)).unwrap().0 as usize;
                *follower = StockLog::starting_at(start);
            }
            Verdict::Cut { end, .. } => follower.cut(end as usize),
            Verdict::Hold { .. } => self.holds += 1,
            Verdict::Relearn => {
                self.epoch += 1;
                return self.learn();
            }
            Verdict::Survey => panic!("it has been surveyed"),
        }
        for (offset, record) in follower.losses(&before, log.start) {
            assert!(self.void.contains(&record), "{verdict:?} cuts the committed offset {offset}");
        }
    }
}

#[test]
fn an_empty_log_that_starts_above_an_ordered_cut_is_cut_too() {
    let ours = StockLog { records: vec![(5, 0); 10], ..StockLog::default() }.outline();
    let (theirs, orders) = (StockLog::starting_at(7), [Order { end: 0, epoch: 5 }]);
    let verdict = judge(&ours, &orders, theirs.position(), Some(&theirs.replica()));
    assert_eq!(verdict, Verdict::Cut { epoch: 0, end: 0 });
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
