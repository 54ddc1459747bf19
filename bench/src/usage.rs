//! What a process, and the machine as a whole, has consumed so far.

use std::collections::HashMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::process::{Process, StatFlags};
use procfs::{CurrentSI, KernelStats};

use crate::figure::{CPU, GIB, KERNEL_CPU, MIB, PROCESS_CPU, Reading, SPEED};

/// The kernel threads that write back, keep journals, finish I/O and reclaim pages.
const WORKER_NAMES: [&str; 7] =
    ["kworker", "jbd2", "xfsaild", "btrfs", "ksoftirqd", "kswapd", "kcompactd"];

/// User and system time of every thread the process has or had, io_uring workers included.
///
/// The process clock counts nanoseconds; the 10 ms ticks of `/proc/PID/stat` are too coarse for a
/// copy that costs a few tenths of a second.
pub fn process_cpu(pid: u32) -> Result<Duration> {
    let time = ClockId::pid_cpu_clock_id(Pid::from_raw(pid.try_into()?)).and_then(ClockId::now);
    Ok(time.with_context(|| format!("reading the CPU time of process {pid}"))?.into())
}

/// The time of a source. If that is this program, the thread that is asking does not count.
pub fn source_cpu(pid: u32) -> Result<Duration> {
    if pid != std::process::id() {
        return process_cpu(pid);
    }
    let asking: Duration = ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into();
    Ok(process_cpu(pid)?.saturating_sub(asking))
}

/// Busy time of all cores. It also shows work that no thread is charged for.
pub fn machine_cpu() -> Result<Duration> {
    let cpu = KernelStats::current().context("reading /proc/stat")?.total;
    let interrupts_ms = cpu.irq_ms().unwrap_or(0) + cpu.softirq_ms().unwrap_or(0);
    Ok(Duration::from_millis(cpu.user_ms() + cpu.nice_ms() + cpu.system_ms() + interrupts_ms))
}

/// Resident anonymous memory. Mapped segments are left out: they are page cache.
pub fn heap_bytes(pid: u32) -> Result<u64> {
    let status = Process::new(pid.try_into()?).and_then(|process| process.status());
    let kib = status?.rssanon.with_context(|| format!("process {pid} has exited"))?;
    Ok(kib * 1024)
}

/// The kernel's worker threads. They do not say for whom they work, so whoever is being measured is
/// charged for all of it. A container sees none of them.
#[derive(Default)]
pub struct KernelWorkers {
    /// The latest time of each, also once it has ended. Other processes have `None`.
    times: HashMap<u32, Option<Duration>>,
}

impl KernelWorkers {
    /// Their time so far, if any can be seen.
    pub fn cpu(&mut self) -> Result<Option<Duration>> {
        let entries = fs::read_dir("/proc")?.flatten();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            let known =
                self.times.entry(pid).or_insert_with(|| is_worker(pid).then_some(Duration::ZERO));
            if let Some(time) = known {
                *time = process_cpu(pid).unwrap_or(*time);
            }
        }
        Ok(self.times.values().flatten().copied().reduce(|sum, time| sum + time))
    }
}

fn is_worker(pid: u32) -> bool {
    Process::new(pid.cast_signed()).and_then(|process| process.stat()).is_ok_and(|stat| {
        stat.flags & StatFlags::PF_KTHREAD.bits() != 0
            && WORKER_NAMES.iter().any(|name| stat.comm.starts_with(name))
    })
}

/// What a server has spent on a piece of work.
pub struct Cost {
    pub elapsed: Duration,
    pub process: Duration,
    kernel: Option<Duration>,
}

impl Cost {
    pub fn of(pid: u32, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let mut workers = KernelWorkers::default();
        let (kernel, process, start) = (workers.cpu()?, process_cpu(pid)?, Instant::now());
        work()?;
        Ok(Self {
            elapsed: start.elapsed(),
            process: process_cpu(pid)? - process,
            kernel: workers.cpu()?.zip(kernel).map(|(after, before)| after.saturating_sub(before)),
        })
    }

    /// The percentage of a core that a server takes while it is left alone for `time`.
    pub fn idle(pid: u32, time: Duration) -> Result<f64> {
        let cost = Self::of(pid, || {
            std::thread::sleep(time);
            Ok(())
        })?;
        Ok(100.0 * cost.cpu().div_duration_f64(cost.elapsed))
    }

    pub fn cpu(&self) -> Duration {
        self.process + self.kernel.unwrap_or_default()
    }

    /// The figures for work on this many bytes.
    pub fn reading(&self, bytes: u64) -> Reading {
        let parts =
            [(CPU, Some(self.cpu())), (PROCESS_CPU, Some(self.process)), (KERNEL_CPU, self.kernel)];
        (parts.into_iter())
            .filter_map(|(figure, time)| Some((figure, time?.as_secs_f64() * GIB / bytes as f64)))
            .chain([(SPEED, bytes as f64 / MIB / self.elapsed.as_secs_f64())])
            .collect()
    }
}
