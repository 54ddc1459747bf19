//! `kmirror verify` on copies that are right, and on one that is not. `damage` has the damaged ones.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use kmirror_harness::{
    Cluster, Isolation, NewRecord, Node, Release, assert_mirrored, assert_same_records,
    change_batch, now_ms, wait_for_copy, wait_until,
};

use crate::compaction::cleaning_node;
use crate::fixtures::{self, BINARY, attach, blank_node, node_with, numbered, source_with};

/// Changes the last letter of a batch's last value, and makes its CRC right again.
fn forge(batch: &mut [u8]) {
    batch[batch.len() - 2] ^= 1;
    let crc = crc32c::crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
}

#[test]
fn every_kind_of_batch_is_the_same_and_what_is_not_compared_is_named() {
    let (kafka, source) = source_with("proved-late", 1);
    fixtures::write_codecs(&source, "proved-codecs");
    fixtures::write_trimmed(&source, "proved-trimmed");
    fixtures::write_transactions(&source, "proved-transactions");
    source.fill("proved-late", 10, 10);
    let node = blank_node().set("log.segment.bytes", "16384").start();
    attach(&node, "east", kafka.address(), "proved-(codecs|tr.*)");
    node.change("add --mirror east --topic proved-late --from latest");
    let topics = ["proved-codecs", "proved-transactions", "proved-trimmed"];
    topics.iter().for_each(|topic| wait_for_copy(&source, &node, topic));

    let (late, rows): (Vec<_>, Vec<_>) =
        node.verify("--mirror east").into_iter().partition(|row| row.topic == "proved-late");
    assert_eq!(rows.len(), 5);
    for row in rows {
        let (topic, partition) = (&row.topic, row.partition.unwrap());
        let end = source.end_offset(topic, partition, Isolation::Uncommitted);
        row.assert_same(source.start_offset(topic, partition)..end);
    }
    late[0].assert_is("EMPTY", None, "");
    source.fill("proved-late", 5, 10);
    node.wait_for_offset("proved-late", 0, 15);
    let report = node.ask("verify --mirror east --topic proved-late").success();
    assert!(
        report.contains("1 SAME") && report.contains("0 to 9 are only on the source"),
        "{report}"
    );
    node.ask("verify --mirror east --topic absent").assert_failure(1, "matches no topic");
    node.ask("verify --mirror east --throttle 0").assert_failure(2, "--throttle");
}

#[test]
fn a_paused_or_stopped_copy_is_compared_as_far_as_both_sides_have_it() {
    let (kafka, source) = source_with("held-copy", 1);
    let write = || source.producer(&[]).send("held-copy", 0, numbered(10));
    let node = blank_node().mirror(kafka.address(), "held-copy").start();
    let verdict = || node.verify("--mirror default").remove(0);
    node.wait_for_state("held-copy", 0, "MIRRORING");
    node.change("pause --mirror default");
    write();
    verdict().assert_is("UNVERIFIED", None, "none of the source's records yet");

    node.change("resume --mirror default");
    node.wait_for_offset("held-copy", 0, 10);
    node.change("pause --mirror default");
    write();
    source.delete_records("held-copy", 0, 3);
    let row = verdict();
    row.assert_same(3..10);
    assert!(row.notes[0].contains("0 to 2 were not compared"), "{row:#?}");

    node.change("failover --mirror default --all");
    node.client().producer(&[]).send("held-copy", 0, ["written here"]);
    verdict().assert_same(3..10);
    source.delete_records("held-copy", 0, 12);
    verdict().assert_is("UNVERIFIED", None, "none of the copy's offsets");
}

#[test]
fn a_failback_is_the_same_with_both_mappings_and_a_dead_source_proves_nothing() {
    let (east, east_client) = node_with("orders", 8);
    east_client.producer(&[]).send("orders", 0, numbered(10));
    let mut west = blank_node().mirror(east.address(), "orders").start();
    wait_for_copy(&east_client, &west, "orders");
    west.change("failover --mirror default --all");
    let west_client = west.client();
    west_client.producer(&[]).send("orders", 0, numbered(5));
    attach(&east, "back", west.address(), "orders");
    wait_for_copy(&west_client, &east, "orders");
    east.verify("--mirror back")[0].assert_same(0..15);

    west.kill();
    let rows = east.verify("--mirror back");
    assert_eq!(rows.len(), 8);
    rows.iter().for_each(|row| row.assert_is("UNVERIFIED", None, "cannot reach the source"));
}

#[test]
fn a_changed_value_is_named_and_shown_until_it_is_copied_again() {
    let (kafka, source) = source_with("forged", 1);
    let producer = source.producer(&[]);
    (0..3).for_each(|_| _ = producer.send("forged", 0, numbered(10)));
    let mut node = blank_node().mirror(kafka.address(), "forged").start();
    node.wait_for_offset("forged", 0, 30);
    change_batch(&node.partition_dir("forged", 0), 10, forge);

    let outcome = node.ask("verify --mirror default");
    outcome.assert_failure(1, "1 of 1 partition not found to be the same");
    let finding =
        "forged-0 at offset 19: the records have different values; if the source is right";
    assert!(outcome.stdout.contains(finding), "{outcome:#?}");
    node.kill_and_start();
    node.wait_for_status("forged", 0, |row| row.damaged && row.error_has("at offset 19"));
    node.ask("recover --mirror default").assert_failure(1, "1 of 1 partition not done");

    let report = node.change("recover --mirror default --truncate");
    assert_eq!(report.of("forged", 0).cut.as_ref().unwrap().offset, 10);
    assert_same_records(&source, &node, "forged");
    node.verify("--mirror default")[0].assert_same(0..30);
    assert!(!node.describe()[0].damaged);
}

fn is_verifying(node: &Node) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", node.pid())).unwrap();
    let name = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("comm")).ok();
    threads.filter_map(|thread| name(thread.ok()?)).any(|name| name.trim() == "kmirror-verify")
}

#[test]
fn it_keeps_to_its_throttle_shows_progress_and_ends_with_its_caller() {
    let (source, client) = node_with("slow", 2);
    client.fill("slow", 1000, 1000);
    let node = blank_node().mirror(source.address(), "slow").start();
    wait_for_copy(&client, &node, "slow");

    let started = Instant::now();
    let outcome = node.ask("verify --mirror default --throttle 800000");
    assert!(started.elapsed() > Duration::from_millis(1250));
    assert!(outcome.stderr.contains("%: 0 of 2 partitions done"), "{outcome:#?}");
    outcome.success();

    wait_until("the threads to end", || !is_verifying(&node));
    let mut caller = Command::new(BINARY)
        .args(["verify", "--mirror=default", "--throttle=1", "--bootstrap-server", node.address()])
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_until("the verification to start", || is_verifying(&node));
    client.fill("slow", 10, 10);
    assert_mirrored(&client, &node, "slow");
    caller.kill().and_then(|()| caller.wait()).unwrap();
    wait_until("the verification to end", || !is_verifying(&node));
}

#[test]
fn a_busy_compacted_topic_with_both_cleaners_at_work_raises_no_false_alarm() {
    const TOPIC: &str = "ever-cleaned";
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    let eager = [("min.cleanable.dirty.ratio", "0"), ("segment.ms", "100")];
    source.create_topic(TOPIC, 1, &[&eager[..], &[("cleanup.policy", "compact")]].concat());
    // Room for fewer keys than there are, so that a comparison takes several rounds.
    let node = cleaning_node()
        .set("log.cleaner.dedupe.buffer.size", "16384")
        .mirror(kafka.address(), TOPIC)
        .start();
    let plain = source.producer(&[("compression.type", "lz4")]);
    let (atomic, mut random) = (source.transactional_producer(TOPIC), fastrand::Rng::with_seed(4));
    let mut write = |round: usize| {
        let change = |index| {
            let record = if index % 8 == 0 { NewRecord::default() } else { NewRecord::value("v") };
            record.key(random.u32(..300).to_string()).at(now_ms())
        };
        let records: Vec<_> = (0..40).map(change).collect();
        [&plain, &atomic][round % 2].send(TOPIC, 0, records);
        match round % 8 {
            3 => atomic.commit(),
            7 => atomic.abort(),
            _ => {}
        }
    };
    write(0);
    node.wait_for_offset(TOPIC, 0, 40);
    let is_cleaned = |side: &kmirror_harness::Client| {
        let view = side.read(TOPIC, 0, Isolation::Uncommitted);
        2 * (view.records.len() as i64) < view.end
    };
    thread::scope(|scope| {
        let checker = scope.spawn(|| {
            let mut fallbacks = 0;
            wait_until("both cleaners, and 20 comparisons of different logs", || {
                let row = node.verify("--mirror default").remove(0);
                row.assert_is("SAME", None, "");
                fallbacks += usize::from(row.compacted_differently);
                fallbacks >= 20 && is_cleaned(&kafka.client()) && is_cleaned(&node.client())
            });
        });
        for round in (1..).take_while(|_| !checker.is_finished()) {
            write(round);
            thread::sleep(Duration::from_millis(10));
        }
    });
}
