//! Measures kmirror beside stock Kafka, in one run on one machine.
//!
//! Results go to standard output and progress to standard error. The harness ends every process
//! and removes every directory, also after Ctrl-C.

mod backlog;
mod contents;
mod delay;
mod kafka;
mod machine;
mod mirror;
mod options;
mod report;
mod stats;
mod topic;
mod usage;
mod window;
mod workload;

use std::fs;
use std::io::{self, Write};
use std::iter::once;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use kmirror_harness::Release;

use crate::backlog::{Backlog, Copier};
use crate::delay::Pace;
use crate::kafka::Kafka;
use crate::machine::Machine;
use crate::mirror::Mirror;
use crate::options::{Measurement, Options};
use crate::report::{Comparison, CopyReport, DelayReport, Report, Run};
use crate::workload::Shape;

fn main() -> Result<()> {
    let options = Options::parse();
    let dir = (fs::create_dir_all(&options.dir).and_then(|()| options.dir.canonicalize()))
        .with_context(|| format!("using {} for --dir", options.dir.display()))?;
    let shapes: Vec<_> =
        options.workload.iter().map(|workload| workload.shape(options.scale)).collect();
    if options.hold {
        return hold(&Kafka::start(&dir, false)?, &shapes);
    }

    let mirrors = mirrors(&options, &dir)?;
    let (machine, runs) = (Machine::describe(&dir)?, options.runs);
    let mut report = Report {
        machine,
        kafka: Release::LATEST.version(),
        tls: options.tls,
        runs,
        copies: Vec::new(),
        delay: None,
    };
    let mut kafka = Kafka::start(&dir, options.tls)?;
    // Delays come first, while no idle follower is there to disturb them.
    if options.measure.contains(&Measurement::Delay) {
        let records = u64::from(options.rate) * u64::from(options.seconds);
        let pace = Pace { records_per_second: options.rate, records };
        report.delay = Some(compare_delays(&kafka, &mirrors, pace, runs)?);
    }
    if options.measure.contains(&Measurement::Copy) {
        kafka.add_follower();
        for shape in &shapes {
            report.copies.push(compare_copies(&kafka, &mirrors, shape, runs)?);
        }
    }
    let text = if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn mirrors(options: &Options, dir: &Path) -> Result<Vec<Mirror>> {
    if options.stock_only {
        return Ok(Vec::new());
    }
    let binary = options.kmirror.clone().map_or_else(mirror::build, Ok)?;
    ensure!(binary.is_file(), "there is no kmirror binary at {}", binary.display());
    let mirror = |&backend| Mirror { binary: binary.clone(), backend, dir: dir.to_owned() };
    Ok(options.backend.iter().map(mirror).collect())
}

fn hold(kafka: &Kafka, shapes: &[Shape]) -> Result<()> {
    for shape in shapes {
        Backlog::load(kafka, shape)?;
    }
    eprintln!("the source is loaded; Ctrl-C or end of input stops it");
    println!("{}", kafka.source().address());
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

fn compare_copies(
    kafka: &Kafka,
    mirrors: &[Mirror],
    shape: &Shape,
    runs: u32,
) -> Result<CopyReport> {
    let backlog = Backlog::load(kafka, shape)?;
    let copiers = once(Copier::Follower).chain(mirrors.iter().map(Copier::Mirror));
    let copiers: Vec<_> = copiers.map(|copier| (copier.name(), copier)).collect();
    // A broker in service compiled its fetch path long ago, so compiling is not counted against it.
    let warm_up =
        compare(&format!("{} warm-up", shape.name), &copiers, 1, |copier| backlog.measure(copier))?;
    let results = compare(shape.name, &copiers, runs, |copier| backlog.measure(copier))?;
    kafka.delete(&backlog.topic);
    Ok(CopyReport {
        workload: shape.name,
        records: shape.records,
        log_bytes: backlog.contents.bytes,
        warm_up,
        results,
    })
}

fn compare_delays(kafka: &Kafka, mirrors: &[Mirror], pace: Pace, runs: u32) -> Result<DelayReport> {
    let through_mirrors = mirrors.iter().map(|mirror| (mirror.name(), Some(mirror)));
    let routes: Vec<_> = once(("source itself".to_owned(), None)).chain(through_mirrors).collect();
    let results = compare("delay", &routes, runs, |mirror| delay::measure(kafka, mirror, pace))?;
    Ok(DelayReport { pace, results })
}

/// Lets the contenders take turns, so that a slow spell of the machine falls on all of them.
fn compare<C: Copy, T: Run>(
    title: &str,
    contenders: &[(String, C)],
    runs: u32,
    measure: impl Fn(C) -> Result<T>,
) -> Result<Comparison<T>> {
    let mut results: Vec<_> =
        contenders.iter().map(|(name, _)| (name.clone(), Vec::new())).collect();
    for round in 1..=runs {
        for ((name, contender), (_, outcomes)) in contenders.iter().zip(&mut results) {
            let outcome = measure(*contender)?;
            eprintln!("{title} {round}/{runs}, {name}: {}", report::describe(&outcome));
            outcomes.push(outcome);
        }
    }
    Ok(Comparison::new(results))
}
