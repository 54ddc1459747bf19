//! A synced copy, beside the most that the disk takes.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use kmirror_harness::Scratch;
use rustix::fs::{FallocateFlags, OFlags, fallocate};

use crate::backlog::Backlog;
use crate::bench::{Bench, contender};
use crate::contents::sync;
use crate::figure::{MIB, SPEED, SYNCED_SPEED};
use crate::kafka::Kafka;
use crate::report::Target::AtLeast;
use crate::workload::{Shape, plain};

const DISK: &str = "the disk";
const PIECE_BYTES: usize = 4 << 20;
const ALIGNMENT: usize = 4096;

pub fn run(bench: &Bench) -> Result<()> {
    let kafka = Kafka::plain(&bench.dir)?;
    let backlog = Backlog::replay(bench, &kafka, Shape { records: 8_000_000, ..plain() })?;
    // Some disks need several writes in flight, and some are slowed by that.
    let disk = || {
        let rate = |writers| write_rate(&bench.dir, backlog.contents.bytes, writers);
        let best = rate(1)?.max(rate(4)?);
        Ok(vec![(SPEED, best), (SYNCED_SPEED, best)])
    };
    let mut contenders = vec![contender(DISK, disk)];
    contenders.extend(bench.mirrors.iter().map(|mirror| backlog.contender(mirror)));
    let table = bench.warm_rounds(format!("Writing {}", backlog.describe()), &contenders)?;
    bench.publish(table.times(SYNCED_SPEED, DISK, Some(AtLeast(0.9))))
}

/// MiB a second of direct, sequential writes to a preallocated file for each writer, with the sync.
fn write_rate(dir: &Path, bytes: u64, writers: usize) -> Result<f64> {
    let scratch = Scratch::create_in(dir);
    // Not zeros, which a virtual disk might skip.
    let mut noise = vec![0; PIECE_BYTES + ALIGNMENT];
    fastrand::fill(&mut noise);
    let piece = &noise[noise.as_ptr().align_offset(ALIGNMENT)..][..PIECE_BYTES];
    let pieces = (bytes as usize).div_ceil(PIECE_BYTES * writers);
    let write = |index: usize| -> io::Result<()> {
        let mut file = (OpenOptions::new().write(true).create_new(true))
            .custom_flags(OFlags::DIRECT.bits().cast_signed())
            .open(scratch.path().join(index.to_string()))?;
        fallocate(&file, FallocateFlags::empty(), 0, (pieces * PIECE_BYTES) as u64)?;
        (0..pieces).try_for_each(|_| file.write_all(piece))?;
        file.sync_data()
    };
    sync(dir)?;
    let start = Instant::now();
    thread::scope(|scope| {
        let threads: Vec<_> = (0..writers).map(|index| scope.spawn(move || write(index))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a writer does not panic"))
    })
    .with_context(|| format!("writing to {} with O_DIRECT", dir.display()))?;
    Ok((pieces * PIECE_BYTES * writers) as f64 / MIB / start.elapsed().as_secs_f64())
}
