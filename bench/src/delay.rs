//! Times records from a stock producer on the source to a stock consumer.

use std::iter::once;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kmirror_harness::{Scratch, Wire, wait_until};

use crate::backlog::Backlog;
use crate::bench::{Bench, contender};
use crate::contents::level_the_field;
use crate::figure::{CORE_SHARE, Figure, GIB, LONGEST, MIB, P50, P99, Reading, TIMED};
use crate::java::Jvm;
use crate::kafka::{Kafka, Source};
use crate::peers::{Copier, Peer, Traffic};
use crate::report::Table;
use crate::topic::Topic;
use crate::usage::process_cpu;
use crate::window::follow;
use crate::workload::Shape;

/// The row whose consumer reads without any copier.
pub const SOURCE_ITSELF: &str = "source itself";

/// The same while kmirror catches up, which keeps the source and the machine busy.
pub const SOURCE_MEANWHILE: &str = "source, during kmirror's catch-up";

const CATCH_UP: Figure = Figure::new("catchUpMibPerSecond", "Catch-up MiB/s", 0);

/// Enough calls for the optimising compiler.
const WARM_UP_RECORDS_MIN: u32 = 30_000;
const WARM_UP_SECONDS_MIN: u32 = 5;
/// For the change from the warm-up's rate to pass.
const SETTLING: Duration = Duration::from_secs(1);

/// Live traffic, and when it is timed.
pub struct Delay<'a> {
    pub bench: &'a Bench,
    pub shape: Shape,
    pub records_per_second: u32,
    /// At full size.
    pub length: Duration,
    /// If there is one, a copier is timed for as long as it takes to catch up with it.
    pub backlog: Option<&'a Backlog>,
}

impl Delay<'_> {
    pub fn title(&self) -> String {
        let (rate, bytes) = (self.records_per_second, self.shape.value_bytes);
        let gib = self.backlog.map(|backlog| backlog.contents.bytes as f64 / GIB);
        let beside =
            gib.map(|gib| format!(", beside a catch-up of {gib:.2} GiB")).unwrap_or_default();
        format!("Delay from send to consumer: {rate} records of {bytes} B a second{beside}")
    }

    /// Times the source itself and `peers` in turn.
    pub fn race(&self, kafka: &Kafka, peers: &[Box<dyn Peer + '_>]) -> Result<Table> {
        let mut contenders = vec![contender(SOURCE_ITSELF, || self.through(kafka, None, false))];
        for peer in peers {
            contenders.push(contender(peer.name(), || self.through(kafka, Some(&**peer), true)));
        }
        if let Some(mirror) = self.bench.mirrors.first().filter(|_| self.backlog.is_some()) {
            contenders
                .push(contender(SOURCE_MEANWHILE, || self.through(kafka, Some(mirror), false)));
        }
        self.bench.rounds(self.title() + &kafka.route.describe(), &contenders)
    }

    fn through(&self, kafka: &Kafka, peer: Option<&dyn Peer>, reads_copy: bool) -> Result<Reading> {
        let (topic, source) = (Topic::of(&self.shape), kafka.source());
        topic.create(&kafka.client(), &[]);
        let writer = Source::plain(kafka.broker().address());
        let reading = match peer {
            None => self.time(&topic.name, &writer, &source, None)?,
            Some(peer) => {
                let mut copier = peer.start(&source, &topic, Traffic::Live)?;
                let mut server = Wire::connect(copier.address());
                wait_until("every partition to be served", || topic.is_served(&mut server));
                let reader = if reads_copy { Source::plain(copier.address()) } else { source };
                let reading = self.time(&topic.name, &writer, &reader, Some(&mut *copier));
                let reading = reading.with_context(|| format!("it logged:\n{}", copier.log()))?;
                copier.remove()?;
                reading
            }
        };
        kafka.delete(&topic.name);
        Ok(reading)
    }

    /// Makes one run that writes to `writer` and reads from `reader`.
    pub fn time(
        &self,
        topic: &str,
        writer: &Source,
        reader: &Source,
        copier: Option<&mut (dyn Copier + '_)>,
    ) -> Result<Reading> {
        let mut reading = Reading::new();
        self.backlog.map_or(Ok(()), |backlog| level_the_field(&backlog.dirs))?;
        let mut clients = self.start_clients(topic, writer, reader)?;
        clients.read_line()?;
        thread::sleep(self.bench.scaled(SETTLING));
        let pids: Vec<_> =
            copier.iter().flat_map(|it| once(it.pid()).chain(it.broker_pid())).collect();
        if let Some((backlog, copier)) = self.backlog.zip(copier) {
            copier.add(&backlog.topic)?;
            let mut done = backlog.progress(copier);
            follow(f64::MIN_POSITIVE, || Ok(done()))?;
            clients.tell("begin")?;
            let (start, rest) = (Instant::now(), 1.0 - done());
            follow(1.0, || Ok(done()))?;
            let rest_mib = rest * backlog.contents.bytes as f64 / MIB;
            reading.push((CATCH_UP, rest_mib / start.elapsed().as_secs_f64()));
        } else {
            clients.tell("begin")?;
            let cpu = || pids.iter().map(|&pid| process_cpu(pid)).sum::<Result<Duration>>();
            let (before, length) = (cpu()?, self.bench.scaled(self.length));
            thread::sleep(length);
            let share = (cpu()? - before).div_duration_f64(length);
            reading.extend((!pids.is_empty()).then_some((CORE_SHARE, 100.0 * share)));
        }
        clients.tell("end")?;

        let line = clients.read_line()?;
        let numbers: Result<Vec<f64>, _> = line.split_whitespace().map(str::parse).collect();
        let Ok(&[records, p50_us, p99_us, max_us]) = numbers.as_deref() else {
            bail!("{line:?} is not a summary of delays");
        };
        ensure!(records > 0.0, "the run was over before a record was due; make it larger");
        let delays = [(P50, p50_us / 1e3), (P99, p99_us / 1e3), (LONGEST, max_us / 1e3)];
        Ok([&delays[..], &[(TIMED, records)], &reading].concat())
    }

    fn start_clients(&self, topic: &str, writer: &Source, reader: &Source) -> Result<Jvm> {
        let [write_settings, read_settings] = [writer, reader]
            .map(|side| side.settings.as_deref().unwrap_or(Path::new("/dev/null")).display());
        let rate = self.records_per_second;
        let warm_up = f64::from(WARM_UP_RECORDS_MIN.max(rate * WARM_UP_SECONDS_MIN));
        let warm_up = (warm_up * self.bench.options.scale.min(1.0)) as u64;
        let java = self.bench.clients.command(
            "Delay",
            &[
                &writer.address,
                &write_settings,
                &reader.address,
                &read_settings,
                &topic,
                &self.shape.value_bytes,
                &self.shape.codec,
                &rate,
                &warm_up,
            ],
        );
        Jvm::spawn(&java, Scratch::create_in(&self.bench.dir))
    }
}
