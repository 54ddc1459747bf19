//! The threads of one verification or repair, with their throttle and their progress.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use kmirror_io::{Backend, spawn_shard};
use tokio::sync::Notify;

use super::ledger::BYTES_PER_KEY;
use super::pair::Rules;
use super::remote::{Origin, Original, Retried, Shunned};
use super::{Home, Plan, Target, Which};
use crate::destination::kafka::Brokers;

/// Each waits for the source and the disk in turn, so there may be more than cores.
const THREADS_MAX: usize = 4;
/// A run ends if nobody has asked about it for this long.
const LEASE: Duration = Duration::from_secs(5);
const LEASE_POLL: Duration = Duration::from_millis(100);
const STEP_BYTES_MIN: u64 = 16 << 10;
const STEP_BYTES_MAX: u64 = 4 << 20;
/// Under a throttle, one read asks for this share of a second's bytes.
const STEPS_PER_SECOND: u64 = 16;
/// A partition's progress counts up to this.
const WHOLE: u64 = 1 << 20;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics under this lock")
}

/// What the threads share.
struct Shared {
    plan: Plan,
    threads: usize,
    next_target: AtomicUsize,
    /// For each target: how much it counts, and how far it is.
    progress: Vec<(u64, AtomicU64)>,
    source_bytes: AtomicU64,
    /// For each side, when what has been read is paid for.
    paid_at: Mutex<[Instant; 2]>,
    asked_at: Mutex<Instant>,
    has_ended: AtomicBool,
    finished: Notify,
}

impl Shared {
    fn has_ended(&self) -> bool {
        self.has_ended.fetch_or(lock(&self.asked_at).elapsed() > LEASE, Ordering::Relaxed);
        self.has_ended.load(Ordering::Relaxed)
    }
}

/// Throttles and counts the reads of one side of one partition.
#[derive(Clone, Copy)]
pub(super) struct Meter<'a> {
    shared: &'a Shared,
    target: usize,
    side: Which,
    /// The offsets at which the partition's progress is nothing, and whole.
    scale: Option<(i64, i64)>,
}

impl Meter<'_> {
    /// The meter of the copy that is number `turn` of `turns`, and has `offsets`.
    pub(super) fn of_copy(self, offsets: &std::ops::Range<i64>, turn: usize, turns: usize) -> Self {
        let len = offsets.end - offsets.start;
        let from = offsets.start.saturating_sub(len.saturating_mul(turn as i64));
        let scale = (from, from.saturating_add(len.saturating_mul(turns as i64)));
        Self { side: Which::Copy, scale: Some(scale), ..self }
    }

    /// How much to read at once.
    pub(super) fn step(&self) -> usize {
        let share = self.shared.plan.rate.map_or(u64::MAX, |rate| rate / STEPS_PER_SECOND);
        share.clamp(STEP_BYTES_MIN, STEP_BYTES_MAX) as usize
    }

    /// Takes note of `len` bytes from `offset`, and waits until the throttle allows for them.
    pub(super) async fn count(&self, offset: i64, len: usize) {
        if let Some((from, to)) = self.scale {
            let share = ((offset as f64 - from as f64) / (to as f64 - from as f64)).min(1.0);
            let done = &self.shared.progress[self.target].1;
            done.fetch_max((share * WHOLE as f64) as u64, Ordering::Relaxed);
        }
        if self.side == Which::Source {
            self.shared.source_bytes.fetch_add(len as u64, Ordering::Relaxed);
        }
        let Some(rate) = self.shared.plan.rate else { return tokio::task::yield_now().await };
        let due = {
            let paid_at = &mut lock(&self.shared.paid_at)[self.side as usize];
            // The two sides are read in turn, and the wait for one must count for the other too.
            let now = Instant::now();
            *paid_at = now.checked_sub(Duration::from_secs(1)).unwrap_or(now).max(*paid_at)
                + Duration::from_secs_f64(len as f64 / rate as f64);
            *paid_at
        };
        tokio::time::sleep_until(due.into()).await;
    }
}

/// One thread's connections.
pub(super) struct Worker {
    origin: Origin,
    shunned: Shunned,
    brokers: Option<Brokers>,
    shunned_replicas: [Shunned; 2],
}

/// All that the work on one partition needs.
pub(super) struct Job<'a> {
    pub(super) plan: &'a Plan,
    pub(super) target: &'a Target,
    pub(super) rules: Rules,
    pub(super) source: Retried<'a, Original<'a>>,
    pub(super) brokers: Option<&'a Brokers>,
    /// For the two replicas that can be read at once.
    pub(super) shunned_replicas: &'a mut [Shunned; 2],
}

impl Worker {
    fn job<'a>(&'a mut self, shared: &'a Shared, index: usize) -> Job<'a> {
        let (plan, target) = (&shared.plan, &shared.plan.targets[index]);
        Job {
            plan,
            target,
            rules: Rules {
                producer_ids: Some(plan.producer_ids),
                has_failed_back: target.has_failed_back,
                is_compacted: target.is_compacted,
                has_parted: target.last_mirrored_offset.is_some(),
                keys_max: plan.memory / shared.threads / BYTES_PER_KEY,
            },
            source: Retried {
                remote: Original { origin: &mut self.origin, target, referral: None },
                shunned: &mut self.shunned,
                meter: Meter { shared, target: index, side: Which::Source, scale: None },
            },
            brokers: self.brokers.as_ref(),
            shunned_replicas: &mut self.shunned_replicas,
        }
    }
}

/// How far a run is.
pub struct Progress {
    pub partitions_done: usize,
    /// From 0 to 1. It is an estimate.
    pub share_done: f64,
    pub source_bytes: u64,
}

/// Work that gives a `T` for each target. It ends when this is dropped, or no longer waited for.
pub struct Run<T> {
    shared: Arc<Shared>,
    results: Arc<Mutex<Vec<Option<T>>>>,
}

impl<T: Send + 'static> Run<T> {
    pub(super) fn start(
        plan: Plan,
        work: impl AsyncFn(Job<'_>) -> T + Copy + Send + 'static,
    ) -> std::io::Result<Self> {
        let weight = |target: &Target| match &target.home {
            Home::Local(log) => Some(log.bounds()).map_or(0, |it| it.end - it.start) as u64 + 1,
            _ => 1,
        };
        let results = Mutex::new(plan.targets.iter().map(|_| None).collect());
        let shared = Shared {
            threads: plan.targets.len().min(THREADS_MAX),
            next_target: AtomicUsize::new(0),
            progress: plan.targets.iter().map(|it| (weight(it), AtomicU64::new(0))).collect(),
            source_bytes: AtomicU64::new(0),
            paid_at: Mutex::new([Instant::now(); 2]),
            asked_at: Mutex::new(Instant::now()),
            has_ended: AtomicBool::new(false),
            finished: Notify::new(),
            plan,
        };
        let run = Self { shared: Arc::new(shared), results: Arc::new(results) };
        for _ in 0..run.shared.threads {
            let (shared, results) = (Arc::clone(&run.shared), Arc::clone(&run.results));
            spawn_shard("kmirror-verify".into(), None, Backend::Epoll, async move || {
                let ended = async {
                    while !shared.has_ended() {
                        tokio::time::sleep(LEASE_POLL).await;
                    }
                };
                tokio::select! {
                    () = ended => {}
                    () = take_targets(&shared, &results, work) => {}
                }
            })?;
        }
        Ok(run)
    }

    pub fn targets(&self) -> &[Target] {
        &self.shared.plan.targets
    }

    /// Whether it has ended for want of anybody who waits for it.
    pub fn is_abandoned(&self) -> bool {
        self.shared.has_ended()
    }

    /// The results in the order of the targets, if they are there within `patience`. They are given once.
    pub async fn wait(&self, patience: Duration) -> Option<Vec<T>> {
        *lock(&self.shared.asked_at) = Instant::now();
        let is_done = || lock(&self.results).iter().all(Option::is_some);
        if !is_done() {
            let _ = tokio::time::timeout(patience, self.shared.finished.notified()).await;
        }
        is_done().then(|| lock(&self.results).iter_mut().filter_map(Option::take).collect())
    }

    pub fn progress(&self) -> Progress {
        let (done, all) = self.shared.progress.iter().fold((0.0, 0.0), |sums, (weight, share)| {
            let share = share.load(Ordering::Relaxed) as f64 / WHOLE as f64;
            (sums.0 + *weight as f64 * share, sums.1 + *weight as f64)
        });
        Progress {
            partitions_done: lock(&self.results).iter().flatten().count(),
            share_done: done / f64::max(all, 1.0),
            source_bytes: self.shared.source_bytes.load(Ordering::Relaxed),
        }
    }
}

async fn take_targets<T>(
    shared: &Shared,
    results: &Mutex<Vec<Option<T>>>,
    work: impl AsyncFn(Job<'_>) -> T,
) {
    let mut worker = Worker {
        origin: Origin::new(&shared.plan),
        shunned: Shunned::new(),
        brokers: shared.plan.cluster.as_ref().map(|cluster| cluster.brokers()),
        shunned_replicas: Default::default(),
    };
    loop {
        let index = shared.next_target.fetch_add(1, Ordering::Relaxed);
        let Some((_, done)) = shared.progress.get(index) else { break };
        let result = work(worker.job(shared, index)).await;
        done.store(WHOLE, Ordering::Relaxed);
        lock(results)[index] = Some(result);
    }
    if lock(results).iter().all(Option::is_some) {
        shared.finished.notify_one();
    }
}

impl<T> Drop for Run<T> {
    fn drop(&mut self) {
        self.shared.has_ended.store(true, Ordering::Relaxed);
    }
}
