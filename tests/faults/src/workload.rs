//! The stock clients, each on a thread. They only note what they do and see, and judge nothing.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use kmirror_harness::{Advance, Client, Isolation, NewRecord, OffsetSpec, Producer, Settings};

use crate::history::{History, Offsets, Outcome, Reading, Sighting, Write};
use crate::{Counts, PARTITIONS, TOPIC};

/// Every value is full of it, so a link can find the inside of an uncompressed batch.
pub const FILLER: &str = "under the checksum ";
pub const WRITERS: usize = 3;
const GROUP: &str = "auditors";

const PRODUCER: Settings = &[
    ("linger.ms", "100"),
    ("max.block.ms", "5000"),
    ("request.timeout.ms", "3000"),
    ("delivery.timeout.ms", "6000"),
    ("buffer.memory", "4194304"),
];

/// What the clients share with the run.
#[derive(Default)]
pub struct Notes {
    pub history: History,
    pub counts: Counts,
    next_value: u64,
    /// For each log, the offsets that follow its last acknowledged writes.
    acknowledged: HashMap<usize, Offsets>,
    /// For each writer of the newest log, its last value that was acknowledged.
    latest: HashMap<(usize, usize), u64>,
    /// Whether the copy's partitions are past their first copy and not paused, so that offsets wait for them.
    pub protects_outputs: bool,
    /// Whether a server of the copy has been frozen, and may give the end of a log that it no longer leads.
    pub may_be_stale: bool,
}

impl Notes {
    pub fn acknowledged(&self, log: usize) -> Offsets {
        self.acknowledged.get(&log).copied().unwrap_or_default()
    }

    /// The writers of `log` that have had nothing acknowledged from the value `since` on.
    pub fn idle_writers(&self, log: usize, since: u64) -> Vec<usize> {
        (0..WRITERS).filter(|&writer| self.latest.get(&(log, writer)) < Some(&since)).collect()
    }

    pub fn next_value(&self) -> u64 {
        self.next_value
    }

    /// Gives out `count` new values, whose outcome is unknown for now.
    fn begin(&mut self, write: Write, count: u64) -> Range<u64> {
        let values = self.next_value..self.next_value + count;
        self.next_value = values.end;
        self.history.writes.extend(values.clone().map(|value| (value, write)));
        values
    }

    fn write(&mut self, value: u64) -> &mut Write {
        self.history
            .writes
            .get_mut(&value)
            .expect("a log is forgotten after its writers have ended")
    }

    fn conclude(&mut self, values: impl IntoIterator<Item = u64>, outcome: Outcome) {
        for value in values {
            self.write(value).outcome = outcome;
            if let Write {
                log,
                writer: Some(writer),
                partition,
                offset: Some(offset),
                outcome: Outcome::Acknowledged,
                ..
            } = *self.write(value)
            {
                let end = &mut self.acknowledged.entry(log).or_default()[partition];
                *end = (offset + 1).max(*end);
                self.latest.insert((log, writer), value);
                self.counts.acknowledged += 1;
            }
        }
    }

    fn advance(&mut self, log: usize, advance: Advance) -> Result<(), String> {
        let reading = self.history.readings.entry((log, advance.partition as usize)).or_default();
        for record in advance.records {
            let value = record.key.as_ref().and_then(|key| key.parse().ok());
            let value = value
                .filter(|&value| crc32c::crc32c(text_of(value).as_bytes()) == record.checksum)
                .ok_or_else(|| format!("nobody has written {record:?}"))?;
            reading.records.push((record.offset, value));
            self.counts.read += 1;
        }
        reading.span.end = advance.position;
        Ok(())
    }
}

/// The value as it is sent. A few take more than one read of a socket.
fn text_of(value: u64) -> String {
    format!("{value} {}", FILLER.repeat(if value.is_multiple_of(997) { 5000 } else { 4 }))
}

/// A client's thread. Dropping it tells the client to end, and does not wait.
pub struct Worker {
    stop: Stop,
    thread: Option<JoinHandle<()>>,
}

#[derive(Clone, Default)]
struct Stop(Arc<AtomicBool>);

impl Stop {
    /// Pauses, and says whether to go on.
    fn rest(&self, ms: u64) -> bool {
        thread::park_timeout(Duration::from_millis(ms));
        !self.0.load(Ordering::Relaxed)
    }
}

impl Worker {
    fn start(work: impl FnOnce(&Stop) + Send + 'static) -> Self {
        let stop = Stop::default();
        Self { stop: stop.clone(), thread: Some(thread::spawn(move || work(&stop))) }
    }

    fn tell_to_end(&self) {
        self.stop.0.store(true, Ordering::Relaxed);
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// Lets each finish what it is doing, and waits for that.
    pub fn end_all(workers: Vec<Self>) {
        workers.iter().for_each(Self::tell_to_end);
        for thread in workers.into_iter().filter_map(|mut worker| worker.thread.take()) {
            thread.join().expect("a client's thread does not panic");
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.tell_to_end();
    }
}

/// Starts clients. Each has its own connections, and gives up on a call within seconds.
#[derive(Clone, Default)]
pub struct Workload(Arc<Mutex<Notes>>);

impl Workload {
    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The writers of `log`. The first is idempotent, and the others use transactions if they can.
    pub fn write(&self, client: &Arc<Client>, log: usize, can_transact: bool) -> Vec<Worker> {
        let start = |number: usize| {
            let (client, is_transactional) = (Arc::clone(client), can_transact && number > 0);
            let write = Write { log, writer: Some(number), ..Write::default() };
            let random = Rng::with_seed((log * WRITERS + number) as u64);
            let mut writer = Writer { workload: self.clone(), write, random };
            Worker::start(move |stop| writer.keep_writing(&client, is_transactional, stop))
        };
        (0..WRITERS).map(start).collect()
    }

    /// The reader of `log`, which starts on the copy and stays through the failover.
    pub fn read(&self, client: &Client, log: usize, starts: Offsets) -> Worker {
        let config = [("isolation.level", "read_committed"), ("request.timeout.ms", "5000")];
        let (workload, reader) = (self.clone(), client.follow(TOPIC, &starts, &config));
        let readings = starts.into_iter().enumerate().map(|(partition, start)| {
            ((log, partition), Reading { span: start..start, ..Reading::default() })
        });
        self.notes().history.readings.extend(readings);
        Worker::start(move |stop| {
            let mut pause_ms = 0;
            while stop.rest(pause_ms) {
                let polled = reader.poll();
                let notes = &mut *workload.notes();
                let noted = polled.and_then(|advances| {
                    let count: usize = advances.iter().map(|one| one.records.len()).sum();
                    pause_ms = if count < 100 { 100 } else { 0 };
                    advances.into_iter().try_for_each(|advance| notes.advance(log, advance))
                });
                if let Err(error) = noted {
                    let error = format!("the reader of log {log} has failed: {error}");
                    return notes.history.reader_errors.push(error);
                }
            }
        })
    }

    /// Keeps trying to write to the copy that is to become `log`.
    pub fn intrude(&self, client: &Client, log: usize) -> Worker {
        let hasty = [("enable.idempotence", "false"), ("retries", "0"), ("max.block.ms", "1000")];
        let producer = client.producer(&[PRODUCER, &hasty].concat());
        let write = Write { log, ..Write::default() };
        let mut writer =
            Writer { workload: self.clone(), write, random: Rng::with_seed(log as u64) };
        Worker::start(move |stop| {
            while stop.rest(500) {
                let is_taken = writer.send_plain(&producer, 1);
                writer.workload.notes().counts.refused += u64::from(!is_taken);
            }
        })
    }

    /// Commits for a group whose outputs are all that `log` has acknowledged so far. The commit's
    /// metadata names those.
    pub fn commit(&self, client: Client, log: usize) -> Worker {
        let workload = self.clone();
        Worker::start(move |stop| {
            while stop.rest(300) {
                let outputs = workload.notes().acknowledged(log);
                let metadata = format!("{log}:{}", outputs.map(|end| end.to_string()).join(","));
                // The next one makes up for one that fails.
                let _ = client.try_commit(&[GROUP], TOPIC, outputs[0], &metadata);
            }
        })
    }

    /// Keeps an eye on that group on the copy of `log`.
    pub fn watch(&self, client: Client, log: usize) -> Worker {
        let workload = self.clone();
        Worker::start(move |stop| {
            while stop.rest(400) {
                // A copy that does not answer shows nothing wrong.
                let _ = workload.look_at_group(&client, log);
            }
        })
    }

    pub fn look_at_group(&self, client: &Client, log: usize) -> Result<(), String> {
        let Some(commit) = client.try_last_commit(GROUP, TOPIC, 0)? else { return Ok(()) };
        let mut seen = Sighting { commit: commit.offset, ..Sighting::default() };
        let outputs = commit.metadata.strip_prefix(&format!("{log}:"));
        let outputs = outputs.filter(|_| self.notes().protects_outputs).unwrap_or_default();
        for (output, end) in seen.outputs.iter_mut().zip(outputs.split_terminator(',')) {
            *output = end.parse().expect("the metadata is as it was committed");
        }
        for (partition, end) in (0..).zip(&mut seen.ends) {
            let latest = OffsetSpec::Latest(Isolation::Uncommitted);
            *end = client.try_list_offset(TOPIC, partition, latest)?.offset;
        }
        let mut notes = self.notes();
        if !notes.may_be_stale {
            notes.history.sightings.push(seen);
            notes.counts.sightings += 1;
        }
        Ok(())
    }
}

struct Writer {
    workload: Workload,
    /// What all its writes have in common.
    write: Write,
    random: Rng,
}

impl Writer {
    /// After an error a producer is replaced, so that nothing of it can get into a later transaction.
    fn keep_writing(&mut self, client: &Client, is_transactional: bool, stop: &Stop) {
        let number = self.write.writer.unwrap_or_default();
        let id = format!("writer-{number}");
        let codec = [("compression.type", if number + 1 == WRITERS { "gzip" } else { "none" })];
        let transactional =
            [("transactional.id", id.as_str()), ("transaction.timeout.ms", "10000")];
        let config =
            [PRODUCER, &codec, if is_transactional { &transactional } else { &[] }].concat();
        let mut is_sound = true;
        while stop.rest(100) {
            let Ok(producer) = client.try_producer(&config) else { continue };
            is_sound = true;
            while is_sound && stop.rest(self.random.u64(50..250)) {
                is_sound = match is_transactional {
                    true => self.transact(&producer, stop),
                    false => self.send_plain(&producer, 10),
                };
            }
        }
        if !is_sound {
            // A successor aborts what is open, which would otherwise keep a promotion waiting.
            drop(client.try_producer(&config));
        }
    }

    /// Sends one batch to some partition. Returns its values, and whether it was acknowledged.
    fn send(&mut self, producer: &Producer, count_max: u64) -> (Range<u64>, bool) {
        let write = Write { partition: self.random.usize(..PARTITIONS), ..self.write };
        let values = self.workload.notes().begin(write, self.random.u64(1..=count_max));
        let record = |value: u64| NewRecord::value(text_of(value)).key(value.to_string());
        let sent = producer.try_send(TOPIC, write.partition as i32, values.clone().map(record));
        let mut notes = self.workload.notes();
        for (value, &offset) in values.clone().zip(sent.iter().flatten()) {
            notes.write(value).offset = Some(offset);
        }
        (values, sent.is_ok())
    }

    fn send_plain(&mut self, producer: &Producer, count_max: u64) -> bool {
        let (values, is_acknowledged) = self.send(producer, count_max);
        if is_acknowledged {
            self.workload.notes().conclude(values, Outcome::Acknowledged);
        }
        is_acknowledged
    }

    /// Returns whether the producer can go on.
    fn transact(&mut self, producer: &Producer, stop: &Stop) -> bool {
        let (mut values, mut starts, mut is_sound) = (Vec::new(), [None; PARTITIONS], true);
        for _ in 0..self.random.usize(1..=3) {
            let batch;
            (batch, is_sound) = self.send(producer, 10);
            for value in batch {
                let mut notes = self.workload.notes();
                let write = notes.write(value);
                starts[write.partition] = starts[write.partition].or(write.offset);
                write.transaction = starts[write.partition];
                values.push(value);
            }
            if !is_sound {
                break;
            }
            // Transactions overlap, and some hold the last stable offset for longer than a mirror waits.
            stop.rest(if self.random.u8(..40) == 0 { 2000 } else { self.random.u64(..100) });
        }
        // Now and then a producer dies, and its successor aborts for it.
        is_sound &= self.random.u8(..60) > 0;
        let commits = is_sound && self.random.u8(..4) > 0;
        is_sound = is_sound && producer.try_end(commits).is_ok();
        let notes = &mut *self.workload.notes();
        let (outcome, count) = match (commits, is_sound) {
            (true, true) => (Outcome::Acknowledged, &mut notes.counts.committed),
            (true, false) => (Outcome::Unknown, &mut notes.counts.undecided),
            (false, _) => (Outcome::Aborted, &mut notes.counts.aborted),
        };
        *count += 1;
        notes.conclude(values, outcome);
        is_sound
    }
}
