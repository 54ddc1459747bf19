//! The model of Kafka and one or two nodes. Whatever is done to the nodes, or seen of them, goes to the
//! checkers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Instant;

use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kmirror_io::memory;

use super::command::{Command, OF_KAFKA, OF_PEER};
use super::host::{self, Host};
use crate::destination::{Destination, Standalone};
use crate::id::TopicPartition;
use crate::log::Log;
use crate::protocol::admin::{CreateMirror, DescribeMirrors, Description};
use crate::protocol::string;
use crate::simulation::batches::{Batch, Kind, Record, Snapshot};
use crate::simulation::history::{chance, count, millis, note};
use crate::simulation::kafka::{self, GROUP, Kafka, Place, TOPICS};
use crate::simulation::promises::{Checkers, Event, Seen, Verdict};

/// The last version that names the topic.
const PRODUCE_VERSION: i16 = 12;
/// Where `saved` is while a file has its place.
pub const SET_ASIDE: &str = "set-aside";

/// A log at some revision, as it was read then.
type Reading = (Weak<Log>, u64, Rc<Snapshot>);

pub struct World {
    pub kafka: Rc<RefCell<Kafka>>,
    pub hosts: Vec<Rc<Host>>,
    /// The last that was seen of each node's partitions.
    pub seen: RefCell<BTreeMap<(usize, Place), Seen>>,
    readings: RefCell<BTreeMap<(usize, Place), Reading>>,
    checkers: RefCell<Checkers>,
}

impl World {
    /// The nodes have their mirrors, without topics.
    pub async fn start(kafka: Kafka, nodes: usize, root: &Path) -> Result<Self, String> {
        memory::start(|| if chance(97) { millis(1..=3) } else { millis(4..=40) });
        let world = Self {
            kafka: Rc::new(kafka.into()),
            hosts: (0..nodes).map(|index| Host::new(index, root)).collect(),
            seen: RefCell::default(),
            readings: RefCell::default(),
            checkers: RefCell::default(),
        };
        kafka::serve(&world.kafka);
        for host in &world.hosts {
            host.start().await?;
        }
        let peers = (0..2).filter(|_| nodes == 2).map(|at| (at, OF_PEER, host::address(1 - at)));
        for (node, mirror, source) in peers.chain([(0, OF_KAFKA, kafka::BOOTSTRAP.into())]) {
            let isolation = if chance(70) { "read_committed" } else { "read_uncommitted" };
            note!("node {node} gets the mirror {mirror}, {isolation}");
            let settings = [
                ("bootstrap.servers", &*source),
                ("isolation.level", isolation),
                ("request.timeout.ms", "2000"),
            ];
            let config = settings.into_iter().collect();
            let call = CreateMirror { mirror: mirror.into(), config, dry_run: false };
            let answer = world.hosts[node].call(async |link| link.call_admin(&call).await.ok());
            answer.await?.unwrap().unwrap();
        }
        Ok(world)
    }

    fn tell(&self, event: Event<'_>) -> Verdict {
        self.checkers.borrow_mut().check(event, &self.kafka.borrow())
    }

    pub async fn restart(&self, host: &Rc<Host>) -> Verdict {
        host.start().await?;
        if !host.is_up() {
            count("crashes in recovery");
        }
        self.tell(Event::Restarted(host.index))
    }

    pub async fn order(&self, command: Command) -> Verdict {
        note!("{command:?}");
        let (sent_at, host) = (Instant::now(), &self.hosts[command.node]);
        self.tell(Event::Ordered(command))?;
        let answer = host.call(async |connection| command.send(connection).await).await?;
        match &answer {
            Some(Ok(outcome)) => note!("done: {:?}", outcome.partitions),
            Some(Err(refusal)) => note!("refused: {refusal}"),
            None => {}
        }
        let can_save = self.can_save(command.node);
        self.tell(Event::Answered { command, sent_at, answer: answer.as_ref(), can_save })
    }

    /// A producer tries to write one record.
    pub async fn produce(&self, node: usize, place: Place) -> Verdict {
        let record = self.kafka.borrow_mut().fresh(place, 0);
        let partition = PartitionProduceData::default()
            .with_index(place.1 as i32)
            .with_records(Some(Batch::of(vec![record], -1, Kind::Plain).encode().into()));
        let topic = TopicProduceData::default().with_name(string(place.0));
        let topics = vec![topic.with_partition_data(vec![partition])];
        let request = ProduceRequest::default().with_acks(-1).with_topic_data(topics);
        let call =
            self.hosts[node].call(async |link| link.call_at(&request, PRODUCE_VERSION).await.ok());
        let Some(response) = call.await? else { return Ok(()) };
        let answer = &response.responses[0].partition_responses[0];
        let record =
            (answer.error_code == 0).then_some(Record { offset: answer.base_offset, ..record });
        note!("node {node} {place:?}: a write comes to {record:?}");
        self.tell(Event::Produced { node, place, record })
    }

    pub fn can_save(&self, node: usize) -> bool {
        !self.hosts[node].directory.join("saved").is_file()
    }

    /// Puts a file in the place of `saved` or takes it away again. Meanwhile no cut gets through.
    pub fn toggle_saving(&self, node: usize) {
        let [saved, aside] = ["saved", SET_ASIDE].map(|name| self.hosts[node].directory.join(name));
        if self.can_save(node) {
            let _ = fs::rename(&saved, aside);
            fs::write(saved, "").unwrap();
        } else {
            fs::remove_file(&saved).unwrap();
            let _ = fs::rename(aside, saved);
        }
        note!("node {node} can save: {}", self.can_save(node));
    }

    /// Shows the checkers every partition of the nodes that are up.
    pub async fn look(&self) -> Verdict {
        for host in self.hosts.iter().filter(|host| host.is_up()) {
            let (asked_at, call) = (Instant::now(), DescribeMirrors::default());
            let rows = host.call(async |link| link.call_admin(&call).await.ok()?.ok()).await?;
            let Some((rows, store)) = rows.zip(host.store.borrow().clone()) else { continue };
            for row in rows {
                if let Some(seen) = self.see(host, &store, row, asked_at)? {
                    self.tell(Event::Seen(&seen))?;
                    self.seen.borrow_mut().insert((seen.node, seen.place), seen);
                }
            }
        }
        Ok(())
    }

    fn see(
        &self,
        host: &Host,
        store: &Standalone,
        row: Description,
        asked_at: Instant,
    ) -> Result<Option<Seen>, String> {
        let topic = TOPICS.into_iter().find(|&name| row.topic.as_deref() == Some(name));
        let Some((topic, index)) = topic.zip(row.partition) else { return Ok(None) };
        let (node, place) = (host.index, (topic, index as usize));
        let partition = TopicPartition { topic: topic.into(), partition: index };
        let catalog = store.catalog();
        let log = catalog.log(&partition).map_err(|error| format!("{partition}: {error}"))?;
        let mut readings = self.readings.borrow_mut();
        let reading = readings.entry((node, place)).or_default();
        if reading.0.as_ptr() != Arc::as_ptr(log) || reading.1 != log.revision() {
            *reading = (Arc::downgrade(log), log.revision(), Snapshot::of(log)?.into());
        }
        let Snapshot { start, stable, end, .. } = *reading.2;
        let Description { state, mirror, lag, recovery_point_age_ms: age, error_message, .. } =
            &row;
        note!(
            "node {node} {place:?}: {state} ({mirror}) {start}/{stable}/{end}, lag {lag:?}, age {age:?} {}",
            error_message.as_deref().unwrap_or_default()
        );
        let offsets = store.offsets();
        let commit = offsets.lock().of(GROUP).and_then(|all| all.get(&partition).cloned());
        Ok(Some(Seen {
            node,
            place,
            asked_at,
            row,
            log: Rc::clone(&reading.2),
            is_writable: log.is_writable(),
            was_complete: log.was_complete(),
            commit,
            directory: host.directory.clone(),
        }))
    }
}
