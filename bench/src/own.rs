//! kmirror alone, against a cluster that the user names.

use std::collections::BTreeMap;
use std::iter::once;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kmirror_harness::{Node, Wire, read_batches};

use crate::bench::{Bench, contender};
use crate::delay::{Delay, SOURCE_ITSELF};
use crate::figure::{P50, P99, Reading};
use crate::kafka::Source;
use crate::options::OwnCluster;
use crate::peers::Mirror;
use crate::topic::{EARLIEST, LATEST, Topic};
use crate::window::{Recording, follow};

const CONTACT_TIMEOUT: Duration = Duration::from_secs(20);

pub fn run(bench: &Bench, address: &str, options: &OwnCluster, delay: &Delay) -> Result<()> {
    let settings = options
        .mirror_config
        .as_deref()
        .map(|file| file.canonicalize().with_context(|| format!("looking for {}", file.display())));
    let source = &Source { settings: settings.transpose()?, ..Source::plain(address) };
    let mirrors = bench.mirrors.iter();
    if let Some(name) = &options.topic {
        let contenders: Vec<_> =
            mirrors.map(|it| contender(&it.name, move || copy(it, source, name))).collect();
        bench.publish(bench.rounds(format!("Copying {name} from {address}"), &contenders)?)
    } else {
        let name = options.write_to.as_ref().expect("--source requires one of the two");
        let through = |mirror| {
            let started = start(mirror, source, name)?;
            let mut done = started.progress();
            follow(1.0, || Ok(done()))?;
            delay.time(name, source, &Source::plain(started.node.address()), None)
        };
        // The node goes first. It reports a missing topic, which a producer might create.
        let direct = contender(SOURCE_ITSELF, || delay.time(name, source, source, None));
        let copied = mirrors.map(|mirror| contender(&mirror.name, move || through(mirror)));
        let contenders: Vec<_> = copied.chain(once(direct)).collect();
        let table = bench.rounds(format!("{} on {address}", delay.title()), &contenders)?;
        bench.publish(table.times(P50, SOURCE_ITSELF, None).times(P99, SOURCE_ITSELF, None))
    }
}

/// A copy of a topic that may start anywhere, and may still be growing.
struct Started {
    node: Node,
    topic: Topic,
    /// Where each partition of the source ended when the node first heard of it.
    ends: Vec<u64>,
}

fn start(mirror: &Mirror, source: &Source, name: &str) -> Result<Started> {
    let (node, started_at) = (mirror.node_for(source, name).start(), Instant::now());
    loop {
        let mut rows = node.describe();
        rows.sort_by_key(|row| row.partition);
        let ends = rows.iter().map(|row| row.source_offset?.try_into().ok());
        if let Some(ends) = ends.collect::<Option<Vec<u64>>>().filter(|ends| !ends.is_empty()) {
            let is_one = rows.iter().all(|row| row.topic.as_deref() == Some(name));
            ensure!(is_one, "{name} must be the name of one topic");
            return Ok(Started { node, topic: Topic::named(name, ends.len() as i32), ends });
        }
        if started_at.elapsed() > CONTACT_TIMEOUT {
            let error = rows.into_iter().find_map(|row| row.error_message);
            bail!(
                "cannot copy {name}: {}",
                error.as_deref().unwrap_or("the source does not list it")
            );
        }
        thread::sleep(Duration::from_millis(10));
    }
}

impl Started {
    /// Asks the node for the share of the offsets that it has, at each call.
    fn progress(&self) -> impl FnMut() -> f64 {
        let mut server = Wire::connect(self.node.address());
        move || {
            let [firsts, lasts] = [EARLIEST, LATEST].map(|it| self.topic.offsets(&mut server, it));
            let left = |offsets: &BTreeMap<i32, u64>| -> u64 {
                let ends = self.ends.iter().zip(0..);
                ends.map(|(end, index)| end.saturating_sub(*offsets.get(&index).unwrap_or(&0)))
                    .sum()
            };
            1.0 - left(&lasts) as f64 / left(&firsts).max(1) as f64
        }
    }
}

fn copy(mirror: &Mirror, source: &Source, name: &str) -> Result<Reading> {
    let mut started = start(mirror, source, name)?;
    let recording = Recording::take(&started.node, None, started.progress())?;
    started.node.stop();
    let dirs = started.topic.dirs(&started.node.data_dir());
    let batches = dirs.iter().zip(&started.ends).flat_map(|(dir, &end)| {
        read_batches(dir).into_iter().filter(move |batch| batch.base_offset < end.cast_signed())
    });
    recording.reading(batches.map(|batch| batch.bytes as u64).sum())
}
