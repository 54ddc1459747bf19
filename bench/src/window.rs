//! Samples a copy, and turns the samples into rates that leave out its start and its end.

use std::ops::RangeInclusive;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kmirror_harness::PATIENCE;

use crate::contents::sync;
use crate::figure::{
    BROKER_CPU, COVERED, CPU, GIB, HEAP, KERNEL_CPU, MACHINE_CPU, MIB, PROCESS_CPU, Reading,
    SOURCE_CPU, SPEED, SYNCED_SPEED,
};
use crate::peers::Copier;
use crate::usage::{KernelWorkers, heap_bytes, machine_cpu, process_cpu, source_cpu};

/// Start-up lies before this share of the copy, and stragglers on a few partitions after it.
const MIDDLE: RangeInclusive<f64> = 0.1..=0.9;

/// Every copier answers the same ListOffsets request this often, and pays for it.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(25);

/// Running totals at one moment of a copy.
#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    /// The share of the records copied so far, which is taken for the share of bytes too.
    done: f64,
    process_cpu: Duration,
    broker_cpu: Option<Duration>,
    kernel_cpu: Option<Duration>,
    source_cpu: Option<Duration>,
    machine_cpu: Duration,
    heap_bytes: u64,
}

/// Calls `done` until it reaches `goal`, for as long as it keeps growing.
pub fn follow(goal: f64, mut done: impl FnMut() -> Result<f64>) -> Result<()> {
    let (mut before, mut progress_at) = (0.0, Instant::now());
    loop {
        let now = done()?;
        if now >= goal {
            return Ok(());
        }
        if now > before {
            (before, progress_at) = (now, Instant::now());
        }
        ensure!(progress_at.elapsed() < PATIENCE, "stuck at {:.1}%", 100.0 * now / goal);
        thread::sleep(SAMPLE_INTERVAL);
    }
}

/// How one copy went.
pub struct Recording {
    samples: Vec<Sample>,
    synced_at: Instant,
}

impl Recording {
    /// Samples `copier` until the share that is `done` reaches 1, then waits for the disk.
    pub fn take(
        copier: &dyn Copier,
        source_pid: Option<u32>,
        mut done: impl FnMut() -> f64,
    ) -> Result<Self> {
        let (mut samples, mut workers) = (Vec::new(), KernelWorkers::default());
        let (pid, broker_pid) = (copier.pid(), copier.broker_pid());
        let sample = || {
            let done = done();
            samples.push(Sample {
                at: Instant::now(),
                done,
                process_cpu: process_cpu(pid)?,
                broker_cpu: broker_pid.map(process_cpu).transpose()?,
                source_cpu: source_pid.map(source_cpu).transpose()?,
                kernel_cpu: workers.cpu()?,
                machine_cpu: machine_cpu()?,
                heap_bytes: heap_bytes(pid)? + broker_pid.map_or(Ok(0), heap_bytes)?,
            });
            Ok(done)
        };
        follow(1.0, sample).with_context(|| format!("it logged:\n{}", copier.log()))?;
        sync(&copier.data_dir())?;
        Ok(Self { samples, synced_at: Instant::now() })
    }

    /// MiB and GiB are of source log.
    pub fn reading(&self, log_bytes: u64) -> Result<Reading> {
        let (first, last) =
            self.window().context("the copy was over too soon to be measured; make it larger")?;
        let bytes = (last.done - first.done) * log_bytes as f64;
        let per_gib = |cpu: fn(&Sample) -> Option<Duration>| {
            Some(cpu(last)?.saturating_sub(cpu(first)?).as_secs_f64() * GIB / bytes)
        };
        let process = per_gib(|sample| Some(sample.process_cpu));
        let broker = per_gib(|sample| sample.broker_cpu);
        let kernel = per_gib(|sample| sample.kernel_cpu);
        let rest_mib = (1.0 - first.done) * log_bytes as f64 / MIB;
        let heap_bytes = self.samples.iter().map(|sample| sample.heap_bytes).max();
        let figures = [
            (CPU, Some([process, broker, kernel].into_iter().flatten().sum())),
            (PROCESS_CPU, process),
            (BROKER_CPU, broker),
            (KERNEL_CPU, kernel),
            (SPEED, Some(bytes / MIB / (last.at - first.at).as_secs_f64())),
            (SYNCED_SPEED, Some(rest_mib / (self.synced_at - first.at).as_secs_f64())),
            (HEAP, heap_bytes.map(|bytes| bytes as f64 / MIB)),
            (SOURCE_CPU, per_gib(|sample| sample.source_cpu)),
            (MACHINE_CPU, per_gib(|sample| Some(sample.machine_cpu))),
            (COVERED, Some(100.0 * (last.done - first.done))),
        ];
        Ok(figures.into_iter().filter_map(|(figure, value)| Some((figure, value?))).collect())
    }

    /// The outermost samples inside the middle, so that nothing is interpolated. A copy that is too
    /// short to have them is taken whole.
    fn window(&self) -> Option<(&Sample, &Sample)> {
        let mut middle = self.samples.iter().filter(|sample| MIDDLE.contains(&sample.done));
        let start = self.samples.iter().rfind(|sample| sample.done == self.samples[0].done);
        let candidates = [middle.next().zip(middle.next_back()), start.zip(self.samples.last())];
        candidates.into_iter().flatten().find(|(first, last)| first.done < last.done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One sample a second from `(done, CPU seconds, heap MiB)`, and a sync that ends 3 s after the last.
    fn recording(points: &[(f64, u64, u64)]) -> Recording {
        let start = Instant::now();
        let sample = |(&(done, cpu, heap_mib), second)| Sample {
            at: start + Duration::from_secs(second),
            done,
            process_cpu: Duration::from_secs(cpu),
            broker_cpu: Some(Duration::from_secs(2 * cpu)),
            kernel_cpu: Some(Duration::from_secs(cpu)),
            source_cpu: None,
            machine_cpu: Duration::ZERO,
            heap_bytes: heap_mib << 20,
        };
        let synced_at = start + Duration::from_secs(points.len() as u64 + 2);
        Recording { samples: points.iter().zip(0..).map(sample).collect(), synced_at }
    }

    #[test]
    fn the_ends_count_for_heap_only() {
        let points = [(0.0, 0, 9), (0.25, 50, 1), (0.5, 51, 1), (0.75, 53, 1), (1.0, 99, 1)];
        let reading = recording(&points).reading(4 << 30).unwrap();
        let found =
            [SPEED, SYNCED_SPEED, PROCESS_CPU, CPU, HEAP].map(|it| it.of(&reading).unwrap());
        assert_eq!(found, [1024.0, 512.0, 1.5, 6.0, 9.0]);
        assert_eq!(SOURCE_CPU.of(&reading), None);
    }

    #[test]
    fn a_short_copy_is_taken_whole() {
        let reading =
            recording(&[(0.0, 0, 1), (0.0, 7, 1), (0.5, 8, 1), (1.0, 9, 1)]).reading(1 << 30);
        assert_eq!(
            [COVERED, PROCESS_CPU].map(|it| it.of(reading.as_ref().unwrap())),
            [Some(100.0), Some(2.0)]
        );
        assert!(recording(&[(1.0, 1, 1)]).reading(1).is_err());
    }
}
