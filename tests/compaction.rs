//! The log cleaner keeps what Kafka's keeps.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::Duration;

use kmirror_harness::Isolation::{Committed, Uncommitted};
use kmirror_harness::{
    Client, Cluster, Isolation, NewRecord, Node, NodeBuilder, Producer, RawBatch, Release,
    Settings, Wire, assert_mirrored, kcat_consume, kcat_read, now_ms, read_batches, wait_for,
};

use crate::checks::{assert_stock_accepts_files, sealed_segments};
use crate::fixtures::{self, CODECS, tidy_node};

const EAGER: Settings = &[("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0")];

/// The latest committed value of each key that has one.
type Table = BTreeMap<String, String>;

pub fn cleaning_node() -> NodeBuilder {
    tidy_node().set("log.cleaner.backoff.ms", "20").set("log.segment.bytes", "16384")
}

/// A node with the writable topic `table`, whose last segment is soon sealed too.
fn node_with_table(config: Settings) -> (Node, Client) {
    let node = cleaning_node().start();
    let client = node.client();
    client.create_topic("table", 1, &[EAGER, &[("segment.ms", "100")], config].concat());
    (node, client)
}

fn put(key: &str, value: &str) -> NewRecord {
    NewRecord::value(value).key(key)
}

fn apply(table: &mut Table, key: String, value: Option<String>) {
    match value {
        Some(value) => table.insert(key, value),
        None => table.remove(&key),
    };
}

fn read_table(side: &Client, topic: &str) -> Table {
    let mut table = Table::new();
    for record in side.read(topic, 0, Committed).records {
        apply(&mut table, record.key.unwrap(), record.value);
    }
    table
}

#[track_caller]
fn wait_for_offsets(side: &Client, topic: &str, expected: &[i64]) {
    wait_for("the cleaner", || side.read(topic, 0, Uncommitted).offsets(), |now| now == expected);
}

#[track_caller]
fn wait_for_unique_keys(side: &Client, topic: &str) {
    let repeats = || {
        let records = side.read(topic, 0, Uncommitted).records;
        records.len() - BTreeSet::from_iter(records.iter().map(|record| &record.key)).len()
    };
    wait_for("the cleaner to leave no repeated key", repeats, |&repeats| repeats == 0);
}

/// Overwrites and tombstones in every codec, plain and in transactions that commit or abort.
fn write_history(source: &Client, topic: &str) -> Table {
    let mut random = fastrand::Rng::with_seed(1);
    let mut table = Table::new();
    for codec in CODECS {
        let id = format!("{topic}-{codec}");
        let plain = source.producer(&[("compression.type", codec)]);
        let atomic = source.producer(&[("compression.type", codec), ("transactional.id", &id)]);
        for round in 0..9 {
            let (producer, commits) =
                [(&plain, true), (&atomic, true), (&atomic, false)][round % 3];
            let mut batch = Vec::new();
            for index in 0..40 {
                // Each batch has a key that no other overwrites, so every codec is written anew.
                let key = match index {
                    20 => format!("{codec}-{round}"),
                    _ => random.u32(..150).to_string(),
                };
                let letters: String = (0..120).map(|_| random.lowercase()).collect();
                let value = (random.u32(..8) > 0).then_some(letters);
                let record = value.as_ref().map_or_else(NewRecord::default, NewRecord::value);
                batch.push(record.key(&key).header("round", Some(&round.to_string())));
                if commits {
                    apply(&mut table, key, value);
                }
            }
            producer.send(topic, 0, batch);
            match round % 3 {
                1 => atomic.commit(),
                2 => atomic.abort(),
                _ => {}
            }
        }
    }
    table
}

#[test]
fn every_codec_and_transactions_are_cleaned_to_the_records_that_kafka_keeps() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    source.create_topic("ledger", 1, EAGER);
    let mut table = write_history(&source, "ledger");
    let ends = || Isolation::BOTH.map(|level| source.end_offset("ledger", 0, level));
    let [end, _] = wait_for("the markers", ends, |[stable, end]| stable == end);
    // The source has one segment and so cleans nothing yet: the node gets the whole history.
    let mut node = cleaning_node().mirror(kafka.address(), "ledger").start();
    node.wait_for_offset("ledger", 0, end);
    source.set_topic_config("ledger", "segment.ms", "100");
    source.producer(&[]).send("ledger", 0, [put("last", "last").at(now_ms() + 1000)]);
    table.insert("last".into(), "last".into());
    node.wait_for_offset("ledger", 0, end + 1);

    for side in [&source, &node.client()] {
        wait_for_unique_keys(side, "ledger");
        assert_eq!(read_table(side, "ledger"), table);
    }
    assert_mirrored(&source, &node, "ledger");
    for isolation in Isolation::BOTH {
        let [stock, ours] = [kafka.address(), node.address()]
            .map(|address| kcat_read(address, "ledger", 0, isolation));
        assert_eq!(stock, ours);
    }
    node.stop();
    let directory = node.partition_dir("ledger", 0);
    let thinned = read_batches(&directory).into_iter().filter(|batch| {
        (1..=batch.last_offset - batch.base_offset).contains(&batch.record_count.into())
    });
    assert_eq!(BTreeSet::from_iter(thinned.map(|batch| batch.codec())).len(), CODECS.len());
    assert_stock_accepts_files(&[directory]);
}

#[test]
fn a_copy_under_steady_overwrites_stays_bounded_on_disk() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    source.create_topic("churned", 1, &[("cleanup.policy", "compact")]);
    let node = cleaning_node().mirror(kafka.address(), "churned").start();
    let producer = source.producer(&[]);
    // Each round overwrites a table of 50 KB twenty times.
    for round in 1..=8 {
        for _ in 0..20 {
            let records = (0..50).map(|key| put(&key.to_string(), "").padded(1000));
            producer.send("churned", 0, records);
        }
        node.wait_for_offset("churned", 0, round * 1000);
        // The last segment takes what one fetch brings, and is never cleaned.
        let sealed = || sealed_segments(&node, "churned").iter().sum::<u64>();
        wait_for("the cleaner to keep up", sealed, |&bytes| bytes < 250_000);
    }
    assert_eq!(read_table(&node.client(), "churned"), read_table(&source, "churned"));
    let status = node.wait_for_state("churned", 0, "MIRRORING");
    assert_eq!(status.error_message, None);
    assert!(sealed_segments(&node, "churned").len() < 30);
}

#[test]
fn an_open_transaction_replaces_nothing_and_an_aborted_one_never_does() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    source.create_topic("wavering", 1, EAGER);
    let plain = source.producer(&[]);
    let large = |value: &str| put("filler", value).padded(20_000);
    plain.send("wavering", 0, [put("key", "older"), put("key", "committed"), large("")]);
    let node = cleaning_node()
        .mirror(kafka.address(), "wavering")
        .set_mirror("isolation.level", "read_uncommitted")
        .start();
    let mut end = 3;
    let mut follow = |producer: &Producer, record: NewRecord| {
        node.wait_for_offset("wavering", 0, end);
        end = producer.send("wavering", 0, [record])[0] + 1;
    };
    let open = source.transactional_producer("wavering");
    follow(&open, put("key", "undecided").padded(20_000));
    follow(&plain, large(""));
    follow(&plain, large(""));
    let copy = node.client();
    wait_for_offsets(&copy, "wavering", &[1, 2, 3, 4, 5]);
    assert_eq!(read_table(&copy, "wavering")["key"], "committed");

    open.abort();
    for (offset, key) in [(7, "after"), (8, "last")] {
        node.wait_for_offset("wavering", 0, offset);
        plain.send("wavering", 0, [put(key, "").padded(20_000)]);
    }
    wait_for_offsets(&copy, "wavering", &[1, 5, 7, 8]);
    assert_eq!(read_table(&copy, "wavering")["key"], "committed");
}

#[test]
fn a_tombstone_stays_for_its_retention_and_its_key_stays_deleted() {
    let (mut node, client) = node_with_table(&[]);
    client.create_topic("brief", 1, &[EAGER, &[("segment.ms", "100")]].concat());
    client.set_topic_config("brief", "delete.retention.ms", "200");
    // The retention counts from the cleaning, however old the tombstone is.
    let history = [put("gone", "value"), NewRecord::default().key("gone"), put("kept", "value")];
    for topic in ["table", "brief"] {
        client.producer(&[]).send(topic, 0, history.clone().map(|record| record.at(1000)));
    }
    wait_for_offsets(&client, "table", &[1, 2]);
    wait_for_offsets(&client, "brief", &[2]);

    node.kill_and_start();
    client.producer(&[]).send("table", 0, [put("kept", "newer")]);
    wait_for_offsets(&client, "table", &[1, 3]);
    wait_for_offsets(&client, "brief", &[2]);
}

#[test]
fn records_within_the_minimum_lag_are_not_cleaned() {
    let (_node, client) = node_with_table(&[("min.compaction.lag.ms", "3600000")]);
    let producer = client.producer(&[]);
    producer.send("table", 0, [put("key", "old").at(1000), put("key", "old").at(1000)]);
    wait_for_offsets(&client, "table", &[1]);
    producer.send("table", 0, [put("key", "young"), put("key", "young")]);

    client.create_topic("witness", 1, &[EAGER, &[("segment.ms", "100")]].concat());
    for last in [1, 3] {
        producer.send("witness", 0, [put("key", "young"), put("key", "young")]);
        wait_for_offsets(&client, "witness", &[last]);
    }
    assert_eq!(client.read("table", 0, Committed).offsets(), [1, 2, 3]);
}

#[test]
fn a_producer_whose_records_are_all_cleaned_away_is_still_known() {
    let (mut node, client) = node_with_table(&[]);
    let mut wire = Wire::connect(node.address());
    let id = wire.new_producer_id();
    let last = RawBatch::of(&["first", "second"]).by(id, 0, 0).encode();
    assert_eq!(wire.produce("table", 0, &last).error_code, 0);
    client.producer(&[]).send("table", 0, [put("key", "third")]);
    wait_for_offsets(&client, "table", &[2]);

    node.stop();
    let batch = &read_batches(&node.partition_dir("table", 0))[0];
    assert_eq!((batch.producer_id, batch.last_offset, batch.record_count), (id, 1, 0));
    node.start();
    let mut wire = Wire::connect(node.address());
    let next = RawBatch::of(&["fourth"]).by(id, 0, 2).encode();
    let answers = [&last, &next].map(|batch| wire.produce("table", 0, batch));
    assert_eq!(answers.map(|answer| (answer.error_code, answer.base_offset)), [(0, 0), (0, 3)]);
}

#[test]
fn a_group_reads_to_the_end_of_shortened_and_emptied_batches() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    fixtures::write_compacted(&source, "holed");
    // Both commits name an offset that has no record.
    source.commit("holed-java", "holed", 2);
    source.commit("holed-kcat", "holed", 3);
    let node = cleaning_node().mirror(kafka.address(), "holed").start();
    assert_mirrored(&source, &node, "holed");
    let copy = node.client();
    copy.wait_for_commit("holed-java", "holed", 0, 2);
    copy.wait_for_commit("holed-kcat", "holed", 0, 3);

    let rest = fixtures::positions([0], 5..10);
    let member = copy.join("holed-java", "holed", &[("max.partition.fetch.bytes", "1")]);
    assert_eq!(member.receive(5), rest);
    assert_eq!(kcat_consume(node.address(), "holed-kcat", "holed", &[]), rest);
}

/// A reader that the cleaner overtakes can see a value and miss its tombstone, so it tries again.
#[track_caller]
fn wait_for_table(side: &Client, expected: &Table) {
    let first_difference = || {
        let found = read_table(side, "table");
        let mut keys = expected.keys().chain(found.keys());
        let key = keys.find(|&key| expected.get(key) != found.get(key))?;
        Some((key.clone(), expected.get(key), found.get(key).cloned()))
    };
    wait_for("the table that was written", first_difference, Option::is_none);
}

/// Random overwrites and tombstones among `keys` keys, which are applied to `table` too.
fn changes(random: &mut fastrand::Rng, keys: u32, table: &mut Table) -> Vec<NewRecord> {
    let change = |index| {
        let key = random.u32(..keys).to_string();
        let value = (index % 10 > 0).then(|| format!("{:050}", random.u64(..)));
        apply(table, key.clone(), value.clone());
        value.map_or_else(NewRecord::default, NewRecord::value).key(key)
    };
    (0..400).map(change).collect()
}

#[test]
fn a_crash_at_each_step_of_replacing_segments_leaves_the_same_table() {
    // Before and after the checkpoint, and after each of a segment's four files.
    const STEPS: usize = 6;
    let (mut node, client) = node_with_table(&[("segment.bytes", "1048576")]);
    let producer = client.producer(&[]);
    let mut random = fastrand::Rng::with_seed(3);
    let mut table = Table::new();
    for step in 0..STEPS {
        node.crash_at(step);
        let records = changes(&mut random, 500, &mut table);
        // The crash may come before the acknowledgement.
        thread::scope(|scope| {
            scope.spawn(|| producer.send("table", 0, records));
            node.wait_for_crash();
            node.start();
        });
        assert_eq!(read_table(&client, "table"), table, "after step {step}");
        wait_for_unique_keys(&client, "table");
    }
    node.stop();
    assert_stock_accepts_files(&[node.partition_dir("table", 0)]);
}

#[test]
fn sigkill_during_cleaning_loses_no_value_and_brings_no_key_back() {
    // Room for fewer keys than there are, so that a cleaning takes several passes.
    let mut node = cleaning_node().set("log.cleaner.dedupe.buffer.size", "32768").start();
    let client = node.client();
    let brief = [("segment.ms", "100"), ("delete.retention.ms", "0")];
    client.create_topic("table", 1, &[EAGER, &brief].concat());
    let mut random = fastrand::Rng::with_seed(2);
    let mut table = Table::new();
    for round in 0..12 {
        let producer = client.producer(&[("compression.type", CODECS[round % CODECS.len()])]);
        for _ in 0..6 {
            producer.send("table", 0, changes(&mut random, 3000, &mut table));
        }
        // The writes keep the cleaner busy, and this varies the step at which it is hit.
        thread::sleep(Duration::from_millis(random.u64(..60)));
        node.kill_and_start();
        wait_for_table(&client, &table);
    }
    wait_for_unique_keys(&client, "table");
    wait_for_table(&client, &table);
    node.stop();
    assert_stock_accepts_files(&[node.partition_dir("table", 0)]);
}
