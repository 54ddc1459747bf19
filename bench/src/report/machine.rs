//! The hardware that a report's figures belong to.

use std::fmt::{self, Display};
use std::path::Path;
use std::thread;

use anyhow::Result;
use procfs::process::Process;
use procfs::{CpuInfo, Current, Meminfo};
use serde::Serialize;

use crate::figure::GIB;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    cores: usize,
    cpu: String,
    memory_bytes: u64,
    kernel: String,
    file_system: String,
}

impl Machine {
    /// `dir` is the canonical path of where the logs go.
    pub fn describe(dir: &Path) -> Result<Self> {
        let mounts = Process::myself()?.mountinfo()?.into_iter();
        let mount = (mounts.filter(|mount| dir.starts_with(&mount.mount_point)))
            .max_by_key(|mount| mount.mount_point.components().count());
        Ok(Self {
            cores: thread::available_parallelism()?.get(),
            cpu: CpuInfo::current()?.model_name(0).unwrap_or("an unnamed CPU").to_owned(),
            memory_bytes: Meminfo::current()?.mem_total,
            kernel: std::fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned(),
            file_system: mount
                .map_or_else(|| "an unknown file system".to_owned(), |mount| mount.fs_type),
        })
    }
}

impl Display for Machine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { cores, cpu, memory_bytes, kernel, file_system } = self;
        let gib = *memory_bytes as f64 / GIB;
        write!(out, "{cores} cores of {cpu}, {gib:.0} GiB, Linux {kernel}, {file_system}")
    }
}
