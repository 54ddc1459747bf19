//! What a process, and the machine as a whole, has consumed so far.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::process::Process;
use procfs::{CurrentSI, KernelStats};

/// User and system time of every thread the process has or had, io_uring workers included.
///
/// The process clock counts nanoseconds; the 10 ms ticks of `/proc/PID/stat` are too coarse for a
/// copy that costs a few tenths of a second.
pub fn process_cpu(pid: u32) -> Result<Duration> {
    let time = ClockId::pid_cpu_clock_id(Pid::from_raw(pid.try_into()?)).and_then(ClockId::now);
    Ok(time.with_context(|| format!("reading the CPU time of process {pid}"))?.into())
}

/// Busy time of all cores. It shows work that no process is charged for, such as writeback.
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
