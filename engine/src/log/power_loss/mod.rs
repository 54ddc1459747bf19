//! Does random things to a log, and loses the power before random syncs and after random steps.
//!
//! Each loss is recovered from and checked. Now and then the run itself goes on from one, or from a
//! kill, so that the next loss meets a log that is being recovered or just has been.

mod promise;

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fastrand::Rng;
use kmirror_io::power::{self, Disk, Snapshot};
use promise::{LOCAL, Promise};
use uuid::Uuid;

use super::tests::{producer_ids, receive};
use super::{DataDirectory, Log, Route, Thoroughness, files};
use crate::batch::fixtures::{Sample, concatenate, marker, plain, transactional};
use crate::batch::{Header, Outcome};
use crate::config::{Cleaning, Retention};
use crate::id::{Id, TopicPartition};

const STEPS: usize = 60;
/// The power is lost before one sync in so many.
const SAMPLING_PERIOD: u32 = 4;
/// Direct writes need the same alignment in memory as in the file.
const BLOCK_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug)]
enum Step {
    Mirror(Route),
    Write {
        acks_all: bool,
    },
    Sync(Thoroughness),
    /// The source's log start is past the copy's end.
    Overtake,
    Expire,
    Rest,
    Clean,
    Cut,
    EndMirroring,
    Abort,
    OpenForWrites,
    BeginMirroring,
}

/// A log that has been opened on a disk.
struct Life {
    log: Arc<Log>,
    directory: DataDirectory,
    disk: Disk,
}

struct Run {
    seed: u64,
    rng: Rng,
    segment_bytes: usize,
    compacts: bool,
    source_epoch: i32,
    /// Tells each batch from any other that has had its offsets.
    clock_ms: i64,
    history: Vec<String>,
    losses: usize,
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (seed, history) = (self.seed, self.history.join("\n"));
            eprintln!("{history}\nKMIRROR_POWER_SEEDS={seed}..{} runs this again", seed + 1);
        }
    }
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (segment_bytes, compacts) = (2048 << rng.u8(..6), rng.bool());
        let history = Vec::new();
        Self {
            seed,
            rng,
            segment_bytes,
            compacts,
            source_epoch: 0,
            clock_ms: 0,
            history,
            losses: 0,
        }
    }

    fn begin(&mut self) -> (Life, Promise) {
        let new = Disk::mount(&Snapshot::default());
        DataDirectory::open(new.path(), self.segment_bytes).unwrap().remove_reserve().unwrap();
        self.go_on_from(&new.snapshot(), vec![Promise::default()])
    }

    /// Returns how many losses of power it has checked.
    fn play(mut self) -> usize {
        let (mut life, mut promise) = self.begin();
        for _ in 0..STEPS {
            let (step, before) = (self.choose(&life.log), promise.clone());
            self.history.push(format!("{step:?} at {:?}", life.log.bounds()));
            let is_synced = self.take(step, &life, &mut promise);
            promise.follow(&life.log);
            // A step that is interrupted has happened or has not.
            let either = vec![before, promise.clone()];
            let mut moments: Vec<_> =
                life.disk.take_samples().into_iter().map(|at| (at, either.clone())).collect();
            if is_synced {
                promise.note_sync();
            } else if let Step::Write { acks_all: true } = step {
                promise.synced_end = promise.bounds.end;
            }
            moments.push((life.disk.snapshot(), vec![promise.clone()]));
            moments.iter().for_each(|(at, promises)| self.lose_power(at, promises));
            if self.rng.u8(..4) == 0 {
                let (at, promises) = moments.swap_remove(self.rng.usize(..moments.len()));
                (life, promise) = self.go_on_from(&at, promises);
            }
        }
        self.losses
    }

    /// Opens the log, and returns the one of `promises` that it has kept.
    fn recover(&self, disk: Disk, promises: &[Promise]) -> (Life, Promise) {
        // Unlike a node's start, this does not fill the reserve, which would take most of the time.
        let directory = DataDirectory::open_to_export(disk.path(), self.segment_bytes).unwrap();
        let partition = TopicPartition { topic: "orders".into(), partition: 0 };
        let log = directory.open_log(&partition, Id(Uuid::from_u128(7)));
        let log = log.unwrap_or_else(|error| panic!("the log does not open: {error}"));
        assert_eq!(super::tests::inspect(&log), [""; 0], "a power loss has left damage");
        let mut faults = Vec::new();
        let kept = promises.iter().rfind(|promise| {
            promise.check(&log).inspect_err(|fault| faults.push(format!("{fault:#}"))).is_ok()
        });
        let kept = kept.unwrap_or_else(|| panic!("the log has broken its promise: {faults:#?}"));
        (Life { log, directory, disk }, kept.clone())
    }

    fn lose_power(&mut self, at: &Snapshot, promises: &[Promise]) {
        self.losses += 1;
        let left = Disk::mount(&at.after_power_loss(&mut self.rng));
        self.recover(left, promises);
    }

    /// Restarts after a kill or a power loss, either of which can strike again during recovery.
    fn go_on_from(&mut self, at: &Snapshot, promises: Vec<Promise>) -> (Life, Promise) {
        let is_kill = self.rng.bool();
        self.history.push(if is_kill { "killed" } else { "out of power" }.into());
        let disk =
            Disk::mount(&if is_kill { at.clone() } else { at.after_power_loss(&mut self.rng) });
        disk.sample(1, self.rng.fork());
        let (life, mut promise) = self.recover(disk, &promises);
        life.disk.sample(SAMPLING_PERIOD, self.rng.fork());
        let moments = life.disk.take_samples();
        moments.iter().for_each(|at| self.lose_power(at, &promises));
        if let Some(at) = self.rng.choice(&moments).filter(|_| self.rng.u8(..4) == 0) {
            return self.go_on_from(at, promises);
        }
        // A node acts on what it has recovered, so that has to stay.
        promise.follow(&life.log);
        promise.note_sync();
        (life, promise)
    }

    /// The steps of a failover and of a failback come in the coordinator's order.
    fn choose(&mut self, log: &Log) -> Step {
        match (log.is_own(), log.position(), self.rng.u8(..24)) {
            (true, None, _) => Step::BeginMirroring,
            (false, None, _) => Step::Overtake,
            (true, ..) if !log.open_transactions().is_empty() => Step::Abort,
            (true, ..) if !log.is_writable() => Step::OpenForWrites,
            (.., 0) => Step::Sync(Thoroughness::Routine),
            (.., 1) => Step::Sync(Thoroughness::Complete),
            (.., 2 | 3) => Step::Expire,
            (.., 4 | 5) => Step::Cut,
            (.., 6..=8) if self.compacts => Step::Clean,
            (.., 23) => Step::Rest,
            (true, _, 9..=11) => Step::BeginMirroring,
            (true, ..) => Step::Write { acks_all: self.rng.bool() },
            (false, _, 9) => Step::Overtake,
            (false, _, 10 | 11) => Step::EndMirroring,
            (false, _, 12..=16) => Step::Mirror(Route::Direct),
            (false, ..) => Step::Mirror(Route::Cached),
        }
    }

    /// Returns whether the step has promised that all of the log is durable.
    fn take(&mut self, step: Step, life: &Life, promise: &mut Promise) -> bool {
        let log = &life.log;
        match step {
            Step::Mirror(route) => self.mirror(log, route, promise),
            Step::Write { acks_all } => {
                self.write(log, promise);
                if acks_all {
                    log.flush(log.revision()).unwrap();
                }
            }
            Step::Sync(thoroughness) => log.sync(thoroughness).unwrap(),
            Step::Overtake => {
                let offset = log.bounds().end + self.rng.i64(log.position().is_some().into()..3);
                log.blocking_writer().start_at(offset).unwrap();
                promise.batches.clear();
                (promise.synced_start, promise.synced_end) = (offset, offset);
            }
            Step::Expire => self.expire(log),
            Step::Rest => log.rest(i64::MAX),
            Step::Clean => {
                let policy = Cleaning {
                    delete_retention_ms: 1 << 40,
                    lag_ms_min: 0,
                    lag_ms_max: i64::MAX,
                    dirty_ratio: 0.0,
                };
                log.clean(policy, 1 << 16, self.clock_ms, &AtomicBool::new(false)).unwrap();
                promise.cleaned = true;
            }
            Step::Cut => self.cut(life, promise),
            Step::EndMirroring => log.blocking_writer().end_mirroring(),
            Step::Abort => {
                for (open, offset) in log.open_transactions().iter().zip(log.bounds().end..) {
                    let producer_id = producer_ids().map_transactional(open.producer_id);
                    let sample = marker(offset, producer_id, Outcome::Abort);
                    let timestamp = Some(self.clock_ms);
                    promise.batches.push(Sample { epoch: LOCAL, timestamp, ..sample });
                }
                log.blocking_writer().abort_transactions(self.clock_ms).unwrap();
            }
            Step::OpenForWrites => log.blocking_writer().open_for_writes().unwrap(),
            Step::BeginMirroring => log.blocking_writer().begin_mirroring(None, self.clock_ms),
        }
        use Step::{Abort, BeginMirroring, EndMirroring, OpenForWrites, Sync};
        let syncs = matches!(step, Sync(_) | EndMirroring | Abort | OpenForWrites | BeginMirroring);
        if syncs {
            log.sync(Thoroughness::Routine).unwrap();
        }
        syncs
    }

    /// Most batches have one size, so that what a loss has left behind lines up with later ones.
    fn stamp(&mut self, sample: Sample, epoch: i32) -> Sample {
        self.clock_ms += 1;
        let value_size = match self.rng.u8(..12) {
            _ if sample.outcome.is_some() => sample.value_size,
            0 => 5000,
            _ => 400,
        };
        Sample {
            value_size,
            epoch,
            timestamp: Some(self.clock_ms),
            key: self.rng.u8(..6),
            ..sample
        }
    }

    fn mirror(&mut self, log: &Arc<Log>, route: Route, promise: &mut Promise) {
        let (first, mut offset) = (promise.batches.len(), log.bounds().end);
        for _ in 0..self.rng.u8(1..7) {
            self.source_epoch += i32::from(self.rng.u8(..16) == 0);
            offset += i64::from(self.rng.u8(..16) == 0);
            let producer_id = self.rng.i64(0..2);
            let sample = match self.rng.u8(..10) {
                0 => marker(offset, producer_id, Outcome::Abort),
                1 => marker(offset, producer_id, Outcome::Commit),
                2 | 3 => transactional(offset, 2, producer_id),
                _ => plain(offset, 2),
            };
            offset += sample.count;
            promise.batches.push(self.stamp(sample, self.source_epoch));
        }
        let bytes = concatenate(&promise.batches[first..]);
        let mut buffer = vec![0; bytes.len() + BLOCK_BYTES];
        let file_end = log.contents().summary.active.size;
        let skipped = file_end.wrapping_sub(buffer.as_ptr().addr()) % BLOCK_BYTES;
        let aligned = &mut buffer[skipped..][..bytes.len()];
        aligned.copy_from_slice(&bytes);
        receive(log, aligned, route).unwrap();
    }

    fn write(&mut self, log: &Arc<Log>, promise: &mut Promise) {
        for _ in 0..self.rng.u8(1..5) {
            let sample = self.stamp(plain(log.bounds().end, 2), LOCAL);
            let (mut bytes, mut writer) = (sample.bytes(), log.blocking_writer());
            let mut header = Header::parse(&bytes).unwrap().unwrap();
            writer.admit(&mut header, &mut bytes).unwrap();
            if !writer.has_room(&header) {
                writer.make_room(&header).unwrap();
            }
            writer.append_admitted(header, &bytes, self.clock_ms).unwrap();
            promise.batches.push(sample);
        }
    }

    /// A copy follows its source's log start, and a log that takes writes has its own retention.
    fn expire(&mut self, log: &Arc<Log>) {
        let bounds = log.bounds();
        if !log.is_own() {
            log.advance_start(self.rng.i64(bounds.start..=bounds.end));
        }
        let segment_ms = if self.rng.bool() { -1 } else { i64::MAX };
        let retention = Retention { ms: None, bytes: Some(self.rng.u64(..20_000)), segment_ms };
        log.apply_retention(retention, self.rng.i64(0..2), self.clock_ms).unwrap();
    }

    fn cut(&mut self, life: &Life, promise: &mut Promise) {
        let (log, bounds) = (&life.log, life.log.bounds());
        let offset = match self.rng.u8(..6) {
            0 => None,
            // A compacted topic is copied afresh, unless the cut is a failover's.
            kind if kind == 1 || self.compacts => log.mirrored_end().map(|end| end.offset),
            2 => Some(self.rng.i64(bounds.start..=bounds.end)),
            // Near the end, the active segment is shortened in place.
            _ => Some(bounds.end - self.rng.i64(0..8)),
        };
        let Some(loss) = log.measure_cut(offset, usize::MAX).unwrap() else { return };
        log.blocking_writer().cut(offset).unwrap();
        promise.follow(log);
        promise.note_sync();
        let saved = fs::read_dir(&loss.saved_in).into_iter().flatten();
        // An interrupted cut at a lower offset can have left links to segments that are still in use.
        let first = files::segment_file(&loss.saved_in, loss.end.unwrap_or(0), files::LOG);
        for path in saved.map(|entry| entry.unwrap().path()).filter(|path| *path >= first) {
            let name = path.strip_prefix(life.directory.path()).unwrap().into();
            promise.saved.push((name, fs::read(&path).unwrap()));
        }
    }
}

#[test]
fn a_log_keeps_what_was_synced_and_invents_nothing_whenever_the_power_is_lost() {
    let losses: usize = power::seeds(12).map(|seed| Run::new(seed).play()).sum();
    println!("recovered from {losses} losses of power");
}

#[test]
fn zeros_that_were_synced_do_not_come_back_in_a_sealed_segment() {
    let mut run = Run::new(0);
    run.segment_bytes = 1 << 20;
    let (life, mut promise) = run.begin();
    run.take(Step::Overtake, &life, &mut promise);
    let path = life.log.blocking_writer().tip.file.path().to_owned();
    while path.metadata().unwrap().len() == life.log.extent(false).other_bytes {
        run.take(Step::Mirror(Route::Cached), &life, &mut promise);
    }
    life.log.sync(Thoroughness::Routine).unwrap();
    life.log.blocking_writer().roll_now().unwrap();
    promise.follow(&life.log);
    promise.note_sync();
    for _ in 0..20 {
        let left = Disk::mount(&life.disk.snapshot().after_power_loss(&mut run.rng));
        let (recovered, _) = run.recover(left, std::slice::from_ref(&promise));
        assert_eq!(recovered.log.extent(true).sealed_bytes, life.log.extent(true).sealed_bytes);
    }
}
