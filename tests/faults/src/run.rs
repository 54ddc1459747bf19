//! The operator: mirrors, lets faults come and go, fails over, and mirrors the other way.

use std::mem::take;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use clap::ValueEnum;
use fastrand::Rng;
use kmirror_harness::{
    Client, Isolation, Relay, Report, Scratch, Signal, Status, clients_log, patience, run, wait_for,
};

use crate::faults::{Deck, Fault};
use crate::history::{Failover, Offsets};
use crate::site::{Layout, Server, Site};
use crate::workload::{Worker, Workload};
use crate::{Counts, Mode, PARTITIONS, Plan, TOPIC, checks};

/// Each `describe` is a process, so it is asked for sparingly.
const DESCRIBE_INTERVAL: Duration = Duration::from_millis(300);
/// The most steps that a failover or a failback gets through before its hindrance.
const STEPS_MAX: usize = 6;

/// What has become of the source when it is failed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    /// All its servers are killed under its writers.
    SourceKilled,
    /// Its links are silent, and its writers go on.
    SourceCutOff,
    /// Nothing has: it is written to and mirrored all along.
    SourceAlive,
    /// Its writers have stopped, and the command is `promote`.
    Promoted,
}

/// What happens to the copy's site in the middle of a failover or a failback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hindrance {
    None,
    KillNode,
    /// A standalone node has a full disk instead, on which a failover has to work.
    KillReplica,
}

pub struct Run<'a> {
    plan: &'a Plan,
    started: Instant,
    schedule: Vec<String>,
    random: Rng,
    faults: Deck<Fault>,
    endings: Deck<Ending>,
    hindrances: Deck<Hindrance>,
    /// The number of the log that is being written.
    log: usize,
    /// Records below have been deleted.
    floor: Offsets,
    /// The next floor, and the log that had got there on both sites.
    mark: Option<(usize, Offsets)>,
    workload: Workload,
    /// The source's writers and its group.
    writers: Vec<Worker>,
    /// The source's reader, and then the copy's.
    readers: Vec<Worker>,
    /// The clients that hold only while the copy is a mirror.
    probes: Vec<Worker>,
    source: Site,
    copy: Site,
    // Last, since the sites' files are in it.
    scratch: Scratch,
}

impl<'a> Run<'a> {
    pub fn start(plan: &'a Plan) -> Self {
        let scratch = Scratch::create();
        // One direction has TLS, under which any bit may flip.
        let layout = |name, brokers, nodes, parity| Layout {
            name,
            brokers,
            nodes,
            has_tls: plan.seed % 2 == parity,
            binary: &plan.binary,
            directory: scratch.path(),
        };
        let east = layout("east", plan.brokers, 2, 0);
        let west = layout("west", if plan.mode == Mode::Joined { 2 } else { 0 }, 1, 1);
        let (source, copy) = thread::scope(|scope| {
            let west = scope.spawn(|| west.start());
            (east.start(), west.join().expect("the second site starts"))
        });
        use {Ending::*, Hindrance::*};
        Self {
            plan,
            started: Instant::now(),
            schedule: Vec::new(),
            random: Rng::with_seed(plan.seed),
            faults: Deck::new(Fault::value_variants()),
            endings: Deck::new(&[SourceKilled, SourceCutOff, SourceAlive, Promoted]),
            hindrances: Deck::new(&[None, KillNode, KillNode, KillReplica]),
            log: 0,
            floor: Offsets::default(),
            mark: Option::None,
            workload: Workload::default(),
            writers: Vec::new(),
            readers: Vec::new(),
            probes: Vec::new(),
            source,
            copy,
            scratch,
        }
    }

    pub fn carry_out(mut self) -> Counts {
        self.say(format!("{:?} mode, seed {}", self.plan.mode, self.plan.seed));
        let brokers = self.source.broker_ids();
        let config = [("segment.bytes", "1048576")];
        Client::connect(self.source.client.address()).create_topic_on(
            TOPIC,
            &[&brokers[..]; PARTITIONS],
            &config,
        );
        self.copy.create_mirror(&self.source);
        self.source.create_mirror(&self.copy);
        self.readers.push(self.workload.read(&self.source.client, 0, self.floor));
        self.start_writers();
        self.mirror();
        while self.log < 2 || self.started.elapsed() < self.plan.duration {
            // The way there and back sees every kind of fault dealt.
            let is_opening = self.log < 2;
            if is_opening || self.random.bool() {
                self.settle();
            }
            for _ in 0..if is_opening { 2 } else { self.random.usize(..5) } {
                let (count, hold_ms) = match is_opening {
                    true => (Fault::value_variants().len().div_ceil(4), 1500),
                    false => (self.random.usize(1..=4), self.random.u64(300..7000)),
                };
                self.cause_faults(count, Duration::from_millis(hold_ms));
            }
            self.fail_over();
            self.mirror();
        }
        self.settle();
        for workers in [&mut self.writers, &mut self.probes, &mut self.readers] {
            Worker::end_all(take(workers));
        }
        self.check();
        self.say("every check has passed".into());
        self.workload.notes().counts.clone()
    }

    fn say(&mut self, text: String) {
        let line = format!("{:7.1} s  {text}", self.started.elapsed().as_secs_f64());
        println!("{line}");
        self.schedule.push(line);
    }

    fn count_fault(&self, kind: String) {
        *self.workload.notes().counts.faults.entry(kind).or_default() += 1;
    }

    fn check(&self) {
        let history = self.workload.notes().history.clone();
        let violations = checks::violations(&history);
        assert!(violations.is_empty(), "the history fails: {violations:#?}");
    }

    fn start_writers(&mut self) {
        let (site, log) = (&self.source, self.log);
        self.writers = self.workload.write(&site.client, log, !site.is_standalone());
        self.writers.push(self.workload.commit(site.new_client(), log));
    }

    /// Has the copy's site follow the source. Except for the first time, that is a failback.
    fn mirror(&mut self) {
        self.workload.notes().protects_outputs = false;
        // A copy that goes past the last stable offset leaves a failover more to abort.
        let isolation = Isolation::BOTH[usize::from(self.random.bool())].name();
        let name = self.source.name;
        self.copy.insist(&format!("alter --mirror {name} --set isolation.level={isolation}"));
        let line = format!("add --mirror {name} --topic {TOPIC} --truncate");
        if self.log > 0 {
            self.hinder(&line, "failback");
            self.workload.notes().counts.failbacks += 1;
        }
        let notes = self.copy.insist(&line).notes;
        self.copy.heal();
        let afresh = notes.iter().find(|note| note.contains("afresh"));
        let afresh = afresh.map(|note| format!(": {note}")).unwrap_or_default();
        self.say(format!("{} mirrors {name}, {isolation}{afresh}", self.copy.name));
        let floor = self.floor;
        self.wait_for_rows("the copy to reach the log start", |partition, row| {
            row.destination_offset >= Some(floor[partition])
        });
        let (client, next) = (&self.copy.client, self.log + 1);
        self.readers.push(self.workload.read(client, next, floor));
        self.probes.push(self.workload.intrude(client, next));
        self.probes.push(self.workload.watch(self.copy.new_client(), self.log));
    }

    /// One round: some faults together, for a while.
    fn cause_faults(&mut self, count: usize, hold: Duration) {
        let mut faults: Vec<_> = (0..count).map(|_| self.faults.deal(&mut self.random)).collect();
        faults.sort_unstable();
        faults.dedup();
        let pauses = faults.contains(&Fault::Pause);
        self.workload.notes().protects_outputs &= !pauses;
        self.workload.notes().may_be_stale |=
            faults.contains(&Fault::FreezeNode) || faults.contains(&Fault::FreezeReplica);
        for &fault in &faults {
            let Some(how) = fault.cause(&mut self.source, &mut self.copy, self.random.fork())
            else {
                continue;
            };
            self.say(format!("{fault:?}: {how}"));
            if !fault.is_damage() {
                self.count_fault(format!("{fault:?}"));
            }
        }
        thread::sleep(hold);
        self.say("heal".into());
        self.source.heal();
        self.copy.heal();
        if pauses {
            self.copy.insist(&format!("resume --mirror {}", self.source.name));
        }
        // A batch that arrives corrupt three times in a row fails its partition, and rightly so.
        if self.random.bool() || faults.contains(&Fault::Flip) {
            self.settle();
        }
    }

    /// Waits until `accept` likes the row of each partition. No fault of this run may fail one.
    fn wait_for_rows(&mut self, what: &str, accept: impl Fn(usize, &Status) -> bool) {
        let mut pause = Duration::ZERO;
        let describe = || {
            thread::sleep(std::mem::replace(&mut pause, DESCRIBE_INTERVAL));
            self.copy.assert_nodes_run();
            let rows = self.copy.nodes[0].try_describe()?;
            let is_sound = |row: &Status| !row.is("FAILED") && row.lost_ranges.is_empty();
            assert!(rows.iter().all(is_sound), "the mirror has given up: {rows:#?}");
            Ok::<_, kmirror_harness::Outcome>(rows)
        };
        let is_accepted = |row: &&Status| {
            row.is("MIRRORING") && row.partition.is_some_and(|index| accept(index as usize, row))
        };
        let _ = wait_for(what, describe, |rows| {
            rows.iter().flatten().filter(is_accepted).count() == PARTITIONS
        });
    }

    /// With no fault left, every writer and both readers have to get on. Then the history is checked.
    fn settle(&mut self) {
        let (log, since) = (self.log, self.workload.notes().next_value());
        self.wait_for_rows("a recovery point", |_, row| row.recovery_point_age_ms.is_some());
        let idle = || {
            self.source.assert_nodes_run();
            self.workload.notes().idle_writers(log, since)
        };
        wait_for("these writers to get an acknowledgement", idle, Vec::is_empty);
        let acknowledged = || self.workload.notes().acknowledged(log);
        let targets =
            wait_for("a write to each partition", acknowledged, |ends| !ends.contains(&0));
        let deadline = Instant::now() + patience();
        let readings =
            || (0..PARTITIONS).flat_map(|partition| [(log, partition), (log + 1, partition)]);
        let is_over = || {
            let history = &self.workload.notes().history;
            let has_arrived =
                |key: (usize, usize)| history.readings[&key].span.end >= targets[key.1];
            readings().all(has_arrived) || !history.reader_errors.is_empty()
        };
        while !is_over() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(50));
        }
        let mut notes = self.workload.notes();
        for key in readings() {
            notes.history.readings.entry(key).and_modify(|reading| reading.owed = targets[key.1]);
        }
        (notes.protects_outputs, notes.may_be_stale) = (true, false);
        drop(notes);
        self.check();
        // Damage lies in wait until here, since other faults may have kept the links empty.
        let relays = [&self.source, &self.copy].into_iter().flat_map(Site::relays);
        for damage in relays.flat_map(Relay::disarm) {
            self.count_fault(format!("{:?}", Fault::of(damage)));
        }
        self.say(format!("both sites are read up to {targets:?}"));
        self.trim(targets);
    }

    /// Deletes what two sites have been through, so that neither the disks nor the history keep growing.
    fn trim(&mut self, reached: Offsets) {
        if let Some((log, floor)) = self.mark.take_if(|(log, _)| *log < self.log) {
            for (partition, offset) in (0..).zip(floor) {
                let delete = || self.source.client.try_delete_records(TOPIC, partition, offset);
                let _ = wait_for("records to be deleted", delete, Result::is_ok);
            }
            self.workload.notes().history.forget_before(log, floor);
            self.floor = floor;
        }
        self.mark.get_or_insert((self.log, reached));
    }

    /// Gives the copy's site a first try at a command, which may be spoiled.
    fn hinder(&mut self, line: &str, command: &str) {
        let (hindrance, step) =
            (self.hindrances.deal(&mut self.random), self.random.usize(..STEPS_MAX));
        let (mut random, site) = (self.random.fork(), &mut self.copy);
        let index = random.usize(..site.nodes.len());
        let victim = match hindrance {
            Hindrance::KillNode => Server::Node(index),
            // Without the controller, no command could end.
            Hindrance::KillReplica if !site.is_standalone() => {
                site.keepers()[random.usize(1..site.keepers().len())]
            }
            Hindrance::KillReplica if command == "failover" => {
                site.fill_disk(index);
                self.count_fault("FillDisk in a failover".into());
                return self.say("FillDisk during the failover".into());
            }
            Hindrance::KillReplica | Hindrance::None => return,
        };
        if site.nodes[index].hold_during(line, step, || site.signal(victim, Signal::KILL)) {
            site.note_death(victim);
            // A broker stays down, unless it was the last in sync.
            if hindrance == Hindrance::KillNode || site.nodes[index].try_change(line).is_err() {
                site.heal();
            }
            self.count_fault(format!("{hindrance:?} in a {command}"));
            self.say(format!("{hindrance:?}: {victim:?} at step {step} of the {command}"));
        }
    }

    /// Ends with the sites in each other's roles, and with no client left on the old source.
    fn fail_over(&mut self) {
        let ending = self.endings.deal(&mut self.random);
        let is_promotion = ending == Ending::Promoted;
        self.say(format!("failover to {}: {ending:?}", self.copy.name));
        // A copy that lags leaves more to abort and to cut.
        let ms_max = if is_promotion { 100 } else { 500 };
        let round_trip = Duration::from_millis(self.random.u64(..ms_max));
        self.source.relays().iter().for_each(|relay| relay.set_round_trip(round_trip));
        thread::sleep(2 * round_trip);
        Worker::end_all(take(&mut self.probes));
        let mut command = "failover";
        match ending {
            Ending::SourceKilled => {
                self.source.keepers().into_iter().for_each(|one| self.source.kill(one))
            }
            Ending::SourceCutOff => {
                self.source.relays().iter().for_each(|relay| relay.fall_silent())
            }
            Ending::SourceAlive => {}
            Ending::Promoted => {
                Worker::end_all(take(&mut self.writers));
                command = "promote --quiet-period 200ms --timeout 30s";
            }
        }
        let line = format!("{command} --mirror {} --all", self.source.name);
        self.hinder(&line, if is_promotion { "promotion" } else { "failover" });
        let failover = read_report(&self.copy.insist(&line), is_promotion);
        self.say(format!("{failover:?}"));
        self.copy.heal();
        let look = || self.workload.look_at_group(&self.copy.client, self.log);
        let _ = wait_for("the group's offsets", look, Result::is_ok);

        let old_writers = take(&mut self.writers);
        self.workload.notes().history.failovers.push(failover.clone());
        std::mem::swap(&mut self.source, &mut self.copy);
        self.log += 1;
        self.start_writers();
        self.copy.heal();
        Worker::end_all(old_writers.into_iter().chain([self.readers.remove(0)]).collect());
        let notes = &mut *self.workload.notes();
        *notes.counts.failovers.entry(format!("{ending:?}")).or_default() += 1;
        notes.counts.aborted_by_failover += failover.aborted.len() as u64;
        notes.counts.left_behind += notes.history.left_behind(self.log - 1).count() as u64;
    }

    /// Copies every server's logs and data, with the history and what `describe` says now.
    fn keep_evidence(&self, directory: &Path) -> std::io::Result<()> {
        // Files come and go meanwhile, so a copy can be partial.
        let copy = |from: &Path, to: &Path| run(Command::new("cp").arg("-a").args([from, to]));
        copy(self.scratch.path(), directory);
        fs::write(directory.join("schedule.txt"), self.schedule.join("\n"))?;
        fs::write(directory.join("clients.log"), clients_log())?;
        fs::write(directory.join("history.txt"), format!("{:#?}", self.workload.notes().history))?;
        for site in [&self.source, &self.copy] {
            for (index, node) in site.nodes.iter().enumerate() {
                let name = directory.join(site.name).join(format!("node-{index}"));
                copy(&node.disk().join("data"), &name);
                if site.is_up(Server::Node(index)) {
                    let described = node.ask("describe");
                    fs::write(name.with_extension("txt"), described.stdout + &described.stderr)?;
                }
            }
        }
        Ok(())
    }
}

fn read_report(report: &Report, is_promotion: bool) -> Failover {
    let mut failover = Failover { is_promotion, ..Failover::default() };
    for partition in 0..PARTITIONS {
        let entry = report.of(TOPIC, partition as i32);
        let end = entry.last_mirrored_offset.filter(|_| entry.state == "STOPPED");
        failover.last_mirrored[partition] = end.unwrap_or_else(|| panic!("no failover: {entry:?}"));
        let aborted = entry.aborted_transactions.iter();
        failover.aborted.extend(aborted.map(|transaction| (partition, transaction.first_offset)));
    }
    failover
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let Plan { mode, seed, brokers, .. } = self.plan;
            let directory =
                env::temp_dir().join(format!("kmirror-fault-run-{seed}-{}", process::id()));
            let kept = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                self.keep_evidence(&directory)
            }));
            let extent = if matches!(kept, Ok(Ok(()))) { "The" } else { "Some" };
            eprintln!("{}", self.schedule.join("\n"));
            eprintln!(
                "The run in {mode:?} mode with {brokers} brokers and seed {seed} has FAILED."
            );
            eprintln!("{extent} logs and data are kept in {}", directory.display());
        }
    }
}
