//! Files that are damaged at rest: who finds it, what is shown, and what `recover` makes of it.

use std::fs;
use std::path::PathBuf;

use kmirror_harness::{
    Client, Isolation, NewRecord, Node, assert_mirrored, assert_same_batches, change_batch,
    files_with_extension, read_batches, wait_for, wait_for_copy,
};

use crate::checks::write_once;
use crate::compaction::cleaning_node;
use crate::fixtures::{blank_node, node_with, numbered, source_with};

const MIRROR: &str = "--mirror default";

pub fn flip(batch: &mut [u8]) {
    batch[batch.len() - 2] ^= 1;
}

/// Writes ten batches of ten records to each partition, and has a node copy them into four segments each.
fn copy_of(source: &Client, topic: &str, partitions: i32) -> Node {
    let producer = source.producer(&[]);
    for partition in (0..partitions).flat_map(|partition| [partition; 10]) {
        producer.send(topic, partition, numbered(10).map(|record| record.padded(500)));
    }
    let node =
        blank_node().set("log.segment.bytes", "16384").mirror(source.address(), topic).start();
    wait_for_copy(source, &node, topic);
    node
}

fn segments(node: &Node, topic: &str, partition: i32) -> Vec<PathBuf> {
    files_with_extension(&node.partition_dir(topic, partition), "log")
}

#[test]
fn verify_finds_each_flipped_bit_and_recover_fetches_just_those_batches() {
    let (kafka, source) = source_with("rotten", 2);
    let mut node = copy_of(&source, "rotten", 2);
    let directory = node.partition_dir("rotten", 0);
    // In the active segment, and in a sealed one that a clone shares.
    change_batch(&directory, 95, |batch| batch[15] ^= 1);
    let (_, sealed) = change_batch(&directory, 45, flip);
    let shared = node.data_dir().with_file_name("shared.log");
    fs::hard_link(&sealed, &shared).unwrap();
    let damaged = fs::read(&shared).unwrap();

    let rows = node.verify(MIRROR);
    rows[0].assert_is("DAMAGED", Some(40), "30.log is damaged from offset 40");
    rows[1].assert_same(0..100);
    node.kill_and_start();
    let row = node.wait_for_status("rotten", 0, |row| row.damaged && row.is("MIRRORING"));
    assert!(row.error_has("2 files are damaged") && row.error_has("kmirror recover"), "{row:#?}");
    assert!(node.ask("describe --failed").success().contains("from offset 40"));
    node.ask("promote --mirror default --all --quiet-period 0s").assert_failure(1, "rotten-0");
    source.producer(&[]).send("rotten", 0, ["more"]);
    node.wait_for_offset("rotten", 0, 101);

    assert!(
        node.change("recover --mirror default --dry-run").notes[0].contains("rotten-0 would be")
    );
    let notes = node.change("recover --mirror default").notes;
    assert!(notes[0].contains("the offsets 40 to 49, 90 to 99 were fetched again"), "{notes:?}");
    assert!(fs::read(&shared).unwrap() == damaged);
    node.kill_and_start();
    assert!(node.describe().iter().all(|row| !row.damaged));
    node.verify(MIRROR)[0].assert_same(0..101);
    assert_mirrored(&source, &node, "rotten");
    assert_same_batches(&kafka.broker(1).partition_dir("rotten", 0), &directory, 0);
}

#[test]
fn a_mirror_of_the_node_gets_no_damaged_batch_and_goes_on_after_the_repair() {
    let (_first, source) = node_with("chained", 1);
    let second = copy_of(&source, "chained", 1);
    change_batch(&second.partition_dir("chained", 0), 45, flip);
    let third = blank_node().mirror(second.address(), "chained").start();
    second.wait_for_status("chained", 0, |row| row.error_has("damaged from offset 40"));
    let row = third.wait_for_status("chained", 0, |row| row.error_has("KAFKA_STORAGE_ERROR"));
    assert!(row.is("MIRRORING") && row.destination_offset == Some(40), "{row:#?}");

    second.change("recover --mirror default");
    assert_mirrored(&source, &third, "chained");
}

#[test]
fn what_the_source_no_longer_has_stays_as_it_is_and_stops_no_failover() {
    let (_origin, source) = node_with("unique", 1);
    let node = copy_of(&source, "unique", 1);
    node.change("pause --mirror default");
    source.delete_records("unique", 0, 50);
    let (_, path) = change_batch(&node.partition_dir("unique", 0), 15, flip);
    let before = fs::read(&path).unwrap();
    node.verify(MIRROR)[0].assert_is("DAMAGED", Some(10), "CRC");

    for line in ["recover --mirror default", "recover --mirror default --truncate"] {
        let outcome = node.ask(line);
        outcome.assert_failure(1, "not done");
        let reason = "10 to 19 cannot be fetched again: the source no longer has them";
        assert!(outcome.stdout.contains(reason), "{outcome:#?}");
    }
    let report = node.change("failover --mirror default --all");
    assert!(report.notes.iter().any(|note| note.contains("damaged from offset 10")), "{report:#?}");
    assert_eq!(write_once(&node, "unique", "new"), Ok(100));
    assert!(fs::read(&path).unwrap() == before && node.describe()[0].damaged);
}

#[test]
fn lost_segments_indexes_and_checkpoints_stop_no_other_partition() {
    let (_origin, source) = node_with("wrecked", 5);
    let mut node = copy_of(&source, "wrecked", 5);
    node.stop();
    let file = |partition, name: &str| node.partition_dir("wrecked", partition).join(name);
    fs::remove_file(&segments(&node, "wrecked", 1)[1]).unwrap();
    fs::write(&segments(&node, "wrecked", 2)[3], "").unwrap();
    fs::write(segments(&node, "wrecked", 3)[3].with_extension("timeindex"), "").unwrap();
    for name in ["kmirror-checkpoint.0", "kmirror-checkpoint.1"] {
        fs::write(file(4, name), "rubbish").unwrap();
    }
    let batches = read_batches(&node.partition_dir("wrecked", 4));
    source.fill("wrecked", 5, 10);

    node.start();
    (0..4).for_each(|partition| _ = node.wait_for_offset("wrecked", partition, 101));
    let rows = node.describe();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| row.damaged)),
        [false, true, true, false, true]
    );
    assert!(rows[1].error_has("from offset 30: the file has been lost"), "{rows:#?}");
    assert!(rows[4].is("FAILED") && rows[4].error_has("recover --truncate"), "{rows:#?}");

    node.ask("recover --mirror default").assert_failure(1, "1 of 3 partitions not done");
    let notes = node.change("recover --mirror default --truncate").notes;
    let saved = notes[0].strip_prefix("wrecked-4: its files are in ").unwrap();
    assert_eq!(read_batches(saved.as_ref()), batches);
    assert_mirrored(&source, &node, "wrecked");
    node.verify(MIRROR).iter().for_each(|row| row.assert_same(0..101));
}

#[test]
fn a_crash_at_any_step_of_a_repair_loses_nothing_and_hides_nothing() {
    let (_origin, source) = node_with("fragile", 1);
    let mut node = copy_of(&source, "fragile", 1);
    let (directory, mut step) = (node.partition_dir("fragile", 0), 0);
    let batches = read_batches(&directory);
    loop {
        change_batch(&directory, 45, flip);
        node.verify(MIRROR)[0].assert_is("DAMAGED", Some(40), "CRC");
        if !node.crash_during("recover --mirror default", step) {
            break;
        }
        node.start();
        assert!(node.describe()[0].damaged, "after step {step}");
        node.change("recover --mirror default");
        assert_eq!(read_batches(&directory), batches, "after step {step}");
        step += 1;
    }
    assert!(step >= 6);
}

#[test]
fn the_cleaner_finds_damage_and_a_repair_from_a_log_that_is_compacted_otherwise_is_proved() {
    let origin = blank_node().start();
    let source = origin.client();
    // The source's one segment is never cleaned.
    source.create_topic(
        "table",
        1,
        &[("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0")],
    );
    let mut node = cleaning_node().mirror(origin.address(), "table").start();
    let producer = source.producer(&[]);
    let write = |round: i64| {
        let put = |key: String| NewRecord::value("").key(key).padded(10_000);
        producer.send("table", 0, [put("shared".into()), put(round.to_string())]);
    };
    let copy = node.client();
    let offsets = || copy.read("table", 0, Isolation::Committed).offsets();
    (0..3).for_each(write);
    wait_for("the cleaner", offsets, |offsets| offsets == &[1, 2, 3, 4, 5]);

    node.stop();
    change_batch(&node.partition_dir("table", 0), 1, flip);
    node.start();
    write(3);
    node.wait_for_status("table", 0, |row| row.error_has("damaged from offset 0"));
    assert!(node.change("recover --mirror default").notes[0].contains("0 to 1 were fetched again"));
    assert!(!node.describe()[0].damaged);
    wait_for("the cleaner to go on", offsets, |offsets| offsets[..2] == [1, 3]);
    node.verify(MIRROR)[0].assert_same(0..8);
}

#[test]
fn a_compacted_copy_with_transactions_that_no_batch_fits_into_is_copied_afresh() {
    let (kafka, source) = source_with("misfit", 1);
    let producer = source.transactional_producer("misfit");
    let put = |key: &str| NewRecord::value("").key(key).padded(10_000);
    for key in ["a", "b", "c"] {
        producer.send("misfit", 0, [put("shared"), put(key)]);
        producer.commit();
    }
    source.set_topic_config("misfit", "cleanup.policy", "compact");
    let mut node = cleaning_node().mirror(kafka.address(), "misfit").start();
    wait_for_copy(&source, &node, "misfit");
    let first = || node.client().read("misfit", 0, Isolation::Committed).offsets()[0];
    wait_for("the cleaner", first, |&first| first == 1);
    node.stop();
    change_batch(&node.partition_dir("misfit", 0), 1, flip);
    node.start();
    node.verify(MIRROR)[0].assert_is("DAMAGED", Some(0), "CRC");

    let outcome = node.ask("recover --mirror default");
    assert!(outcome.code == Some(1) && outcome.stdout.contains("--truncate"), "{outcome:#?}");
    assert!(node.change("recover --mirror default --truncate").of("misfit", 0).cut.is_some());
    wait_for_copy(&source, &node, "misfit");
    node.verify(MIRROR)[0].assert_same(0..9);
}
