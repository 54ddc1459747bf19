//! Runs the engine against a model of Kafka, with faults and crashes that a seed decides. See
//! `docs/testing.md`.

mod batches;
mod coverage;
mod history;
mod joined;
mod kafka;
mod promises;
mod standalone;

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, Once, mpsc};
use std::time::{Duration, Instant};

use history::{Counts, HISTORY, History, note};
use promises::Verdict;

/// What every test run tries, unless `KMIRROR_SEEDS` names one seed or a range such as `0..100000`.
const SEEDS: Range<u64> = 0..200;
/// A run ends once this many seeds have failed.
const FAILURES_MAX: usize = 20;
/// A simulation takes milliseconds, so one that takes this long spins.
const HANG: Duration = Duration::from_secs(60);
const THREAD_NAME: &str = "simulation";
const STACK_BYTES: usize = 8 << 20;

/// In memory, unless that has too little room for a node to count its disk as healthy.
fn scratch() -> tempfile::TempDir {
    let memory = Path::new("/dev/shm");
    let has_room = kmirror_io::disk::usage(memory).is_ok_and(|usage| usage.free > 256 << 20);
    if has_room { tempfile::tempdir_in(memory) } else { tempfile::tempdir() }.unwrap()
}

fn catch_panics() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().name() == Some(THREAD_NAME) {
            HISTORY.with_borrow_mut(|history| _ = history.panic.get_or_insert(panic.to_string()));
        }
        usual(panic);
    }));
}

/// Runs `workload` on a thread of its own, and gives it a new directory.
fn simulate(
    seed: u64,
    scratch: &Path,
    workload: impl AsyncFnOnce(u64, &Path) -> Verdict + Send + 'static,
) -> (Verdict, History) {
    static HOOK: Once = Once::new();
    HOOK.call_once(catch_panics);
    let (root, (sender, outcome)) = (scratch.join(seed.to_string()), mpsc::channel());
    let work = move || {
        let main = workload(seed, &root);
        let main = std::panic::AssertUnwindSafe(|| kmirror_determinism::simulate(seed, main));
        let (verdict, history) = (std::panic::catch_unwind(main), HISTORY.take());
        let _ = std::fs::remove_dir_all(&root);
        let verdict = history.panic.clone().map_or_else(|| verdict.unwrap(), Err);
        let _ = sender.send((verdict, history));
    };
    let thread = std::thread::Builder::new().name(THREAD_NAME.into()).stack_size(STACK_BYTES);
    thread.spawn(work).unwrap();
    outcome.recv_timeout(HANG).unwrap_or_else(|_| (Err("it hangs".into()), History::default()))
}

async fn at_random(seed: u64, root: &Path) -> Verdict {
    let verdict =
        if seed.is_multiple_of(2) { standalone::run(root).await } else { joined::run().await };
    note!("the next hash map would have 0 at {}", RandomState::new().hash_one(0));
    verdict
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("KMIRROR_SEEDS") else { return SEEDS };
    let number = |text: &str| text.parse().expect("KMIRROR_SEEDS is a seed, or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn every_promise_holds() {
    let (seeds, scratch, started) = (seeds(), scratch(), Instant::now());
    let (next, totals) = (AtomicU64::new(seeds.start), Mutex::new(Counts::new()));
    let failures = Mutex::new(Vec::new());
    let work = || {
        while failures.lock().unwrap().len() < FAILURES_MAX
            && let seed = next.fetch_add(1, Ordering::Relaxed)
            && seeds.contains(&seed)
        {
            let (verdict, history) = simulate(seed, scratch.path(), at_random);
            if seeds.end - seeds.start == 1 {
                println!("{}", history.lines.join("\n"));
            }
            if let Err(error) = verdict {
                println!("KMIRROR_SEEDS={seed} fails: {error}");
                failures.lock().unwrap().push(seed);
            }
            let mut totals = totals.lock().unwrap();
            for (name, count) in history.counts.into_iter().chain([("seeds", 1)]) {
                *totals.entry(name).or_default() += count;
            }
        }
    };
    let threads = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));

    let (totals, failures) = (totals.into_inner().unwrap(), failures.into_inner().unwrap());
    totals.iter().for_each(|(name, count)| println!("{count:>10} {name}"));
    println!("in {:.1?} on {threads} threads", started.elapsed());
    assert!(failures.is_empty(), "the seeds {failures:?} fail; run one alone to see its history");
    assert_eq!(coverage::missing(&totals, seeds.end - seeds.start), [""; 0], "never reached");
}

#[test]
fn a_seed_always_gives_the_same_history() {
    let scratch = scratch();
    for seed in seeds().take(12) {
        let [one, other] = [(); 2].map(|()| simulate(seed, scratch.path(), at_random).1);
        let difference = one.lines.iter().zip(&other.lines).find(|(one, other)| one != other);
        assert!(!one.lines.is_empty() && one == other, "seed {seed}: {difference:#?}");
    }
}
