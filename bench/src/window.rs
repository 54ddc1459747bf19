//! Turns samples taken during a copy into rates, leaving out its start and its end.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;

pub const MIB: f64 = (1 << 20) as f64;
pub const GIB: f64 = (1 << 30) as f64;

/// Start-up lies before this share of the copy, and stragglers on a few partitions after it.
const MIDDLE: RangeInclusive<f64> = 0.1..=0.9;

/// Running totals at one moment of a copy.
#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Instant,
    /// The share of the records copied so far. Records are alike, so it is the share of bytes too.
    pub done: f64,
    pub copier_cpu: Duration,
    pub source_cpu: Duration,
    pub machine_cpu: Duration,
    pub heap_bytes: u64,
}

/// The outcome of one copy. MiB and GiB are of source log.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub mib_per_second: f64,
    pub cpu_seconds_per_gib: f64,
    pub source_cpu_seconds_per_gib: f64,
    /// Includes the copier, the source, kernel threads and anything else that is running.
    pub machine_cpu_seconds_per_gib: f64,
    /// Over the whole copy.
    pub peak_heap_mib: f64,
    /// The share of the log that the rates cover: 0.8 at best, less when samples are few.
    pub measured_share: f64,
}

impl Figures {
    /// Measures between the outermost samples inside the middle, so nothing is interpolated.
    pub fn of(samples: &[Sample], log_bytes: u64) -> Result<Self> {
        let mut middle = samples.iter().filter(|sample| MIDDLE.contains(&sample.done));
        let (first, last) = (middle.next().zip(middle.next_back()))
            .filter(|(first, last)| first.done < last.done)
            .context("the copy was over too soon to be measured; raise --scale")?;
        let measured_share = last.done - first.done;
        let bytes = measured_share * log_bytes as f64;
        let per_gib = |cpu: fn(&Sample) -> Duration| {
            cpu(last).saturating_sub(cpu(first)).as_secs_f64() * GIB / bytes
        };
        Ok(Self {
            mib_per_second: bytes / MIB / (last.at - first.at).as_secs_f64(),
            cpu_seconds_per_gib: per_gib(|sample| sample.copier_cpu),
            source_cpu_seconds_per_gib: per_gib(|sample| sample.source_cpu),
            machine_cpu_seconds_per_gib: per_gib(|sample| sample.machine_cpu),
            peak_heap_mib: samples.iter().map(|sample| sample.heap_bytes).max().unwrap_or(0) as f64
                / MIB,
            measured_share,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One sample a second from `(done, CPU seconds, heap MiB)`.
    fn samples(points: &[(f64, u64, u64)]) -> Vec<Sample> {
        let start = Instant::now();
        let sample = |(&(done, cpu, heap_mib), second)| Sample {
            at: start + Duration::from_secs(second),
            done,
            copier_cpu: Duration::from_secs(cpu),
            source_cpu: Duration::ZERO,
            machine_cpu: Duration::from_secs(2 * cpu),
            heap_bytes: heap_mib << 20,
        };
        points.iter().zip(0..).map(sample).collect()
    }

    #[test]
    fn the_ends_count_for_heap_only() {
        let samples =
            samples(&[(0.0, 0, 9), (0.25, 50, 1), (0.5, 51, 1), (0.75, 53, 1), (1.0, 99, 1)]);
        let figures = Figures::of(&samples, 4 << 30).unwrap();
        assert_eq!(figures.mib_per_second, 1024.0);
        assert_eq!(figures.cpu_seconds_per_gib, 1.5);
        assert_eq!(figures.machine_cpu_seconds_per_gib, 3.0);
        assert_eq!(figures.peak_heap_mib, 9.0);
    }

    #[test]
    fn a_middle_without_progress_is_an_error() {
        assert!(Figures::of(&samples(&[(0.0, 0, 1), (0.5, 1, 1), (1.0, 2, 1)]), 1).is_err());
        assert!(Figures::of(&samples(&[(0.5, 1, 1), (0.5, 2, 1)]), 1).is_err());
    }
}
