//! The quantities that get measured.

pub const MIB: f64 = (1 << 20) as f64;
pub const GIB: f64 = (1 << 30) as f64;

/// One column of a table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    /// Its name in JSON.
    pub key: &'static str,
    pub heading: &'static str,
    pub decimals: usize,
    /// Its heading in the chart, if it is drawn.
    pub caption: Option<&'static str>,
}

/// The outcome of one run.
pub type Reading = Vec<(Figure, f64)>;

impl Figure {
    pub const fn new(key: &'static str, heading: &'static str, decimals: usize) -> Self {
        Self { key, heading, decimals, caption: None }
    }

    pub const fn drawn(self, caption: &'static str) -> Self {
        Self { caption: Some(caption), ..self }
    }

    pub fn of(self, reading: &Reading) -> Option<f64> {
        reading.iter().find(|(figure, _)| *figure == self).map(|&(_, value)| value)
    }
}

pub const SPEED: Figure = Figure::new("mibPerSecond", "MiB/s", 0).drawn("MiB/s (more is better)");
/// Until the last byte is on the disk.
pub const SYNCED_SPEED: Figure = Figure::new("syncedMibPerSecond", "Synced MiB/s", 0);
/// The sum of the next three.
pub const CPU: Figure =
    Figure::new("cpuSecondsPerGib", "CPU s/GiB", 2).drawn("CPU seconds per GiB (less is better)");
pub const PROCESS_CPU: Figure = Figure::new("processCpuSecondsPerGib", "Process", 2);
pub const BROKER_CPU: Figure = Figure::new("brokerCpuSecondsPerGib", "Its broker", 2);
pub const KERNEL_CPU: Figure = Figure::new("kernelCpuSecondsPerGib", "Kernel threads", 2);
pub const SOURCE_CPU: Figure = Figure::new("sourceCpuSecondsPerGib", "Source s/GiB", 2);
/// Includes whatever else is running.
pub const MACHINE_CPU: Figure = Figure::new("machineCpuSecondsPerGib", "Machine s/GiB", 2);
pub const HEAP: Figure = Figure::new("heapMib", "Heap MiB", 0);
/// How much of a copy the rates cover: 80 at best. More means that its ends had to be included.
pub const COVERED: Figure = Figure::new("coveredPercent", "Covers %", 0);

pub const P50: Figure = Figure::new("p50Ms", "p50 ms", 2).drawn("Median, ms (less is better)");
pub const P99: Figure =
    Figure::new("p99Ms", "p99 ms", 2).drawn("99th percentile, ms (less is better)");
pub const LONGEST: Figure = Figure::new("maxMs", "max ms", 1);
pub const TIMED: Figure = Figure::new("records", "Records", 0);

pub const FIRST_COPY: Figure = Figure::new("firstCopySeconds", "First copy s", 2);
pub const DESCRIBE: Figure = Figure::new("describeSeconds", "describe s", 2);
pub const RESTART: Figure = Figure::new("restartSeconds", "Restart s", 2);
pub const FAILOVER: Figure = Figure::new("failoverSeconds", "failover s", 2);
pub const CORE_SHARE: Figure = Figure::new("corePercent", "% of a core", 1);
