//! Kafka's own administration tools, aimed at a node.

use std::fs;

use kmirror_harness::{Isolation, NewRecord, Node, Outcome, Scratch, Tool, now_ms, run_briefly};

use crate::checks::assert_unchanged_by;
use crate::fixtures::{blank_node, node_with, numbered, small_copy};

fn ask(node: &Node, tool: Tool, line: &str) -> Outcome {
    let target = ["--bootstrap-server", node.address()];
    run_briefly(tool.command().args(target).args(line.split_whitespace()))
}

/// Asserts that the tool succeeds and prints each of `texts`, with any space between the words.
#[track_caller]
fn assert_prints(node: &Node, tool: Tool, line: &str, texts: &[&str]) {
    let output = ask(node, tool, line).success();
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    for text in texts {
        assert!(words.contains(text), "{text:?} is not in:\n{output}");
    }
}

/// The tools differ in their exit status and in where they print an error.
#[track_caller]
fn assert_complains(outcome: &Outcome, texts: &[&str]) {
    let output = format!("{}{}", outcome.stdout, outcome.stderr);
    assert!(texts.iter().all(|text| output.contains(text)), "{texts:?} are not all in:\n{output}");
}

fn delete_records(node: &Node, topic: &str, offset: i64) -> Outcome {
    let scratch = Scratch::create();
    let path = scratch.path().join("offsets.json");
    let partition = serde_json::json!({ "topic": topic, "partition": 0, "offset": offset });
    let request = serde_json::json!({ "version": 1, "partitions": [partition] });
    fs::write(&path, request.to_string()).unwrap();
    ask(node, Tool::DeleteRecords, &format!("--offset-json-file {}", path.display()))
}

#[test]
fn kafka_topics_creates_lists_grows_describes_and_deletes() {
    let mut node = blank_node().start();
    let create = "--create --topic orders --partitions 2 --config retention.ms=123456";
    assert_prints(&node, Tool::Topics, create, &["Created topic orders"]);
    assert_eq!(ask(&node, Tool::Topics, "--list --exclude-internal").success(), "orders\n");
    ask(&node, Tool::Topics, "--alter --topic orders --partitions 3").success();
    assert_eq!(node.client().producer(&[]).send("orders", 2, ["new"]), [0]);

    node.kill_and_start();
    let texts = ["PartitionCount: 3", "retention.ms=123456", "Partition: 2 Leader: 1"];
    assert_prints(&node, Tool::Topics, "--describe --topic orders", &texts);
    ask(&node, Tool::Topics, "--delete --topic orders").success();
    assert!(node.client().topics().is_empty());
}

#[test]
fn kafka_configs_sets_deletes_and_describes() {
    let (mut node, client) = node_with("orders", 1);
    client.set_topic_config("orders", "segment.ms", "7654321");
    let alter = "--topic orders --alter --delete-config segment.ms \
                 --add-config retention.ms=123456,cleanup.policy=[compact,delete]";
    ask(&node, Tool::Configs, alter).success();
    let outcome = ask(&node, Tool::Configs, "--topic orders --alter --add-config retention.ms=x");
    outcome.assert_failure(1, "retention.ms");

    node.kill_and_start();
    let overrides = ask(&node, Tool::Configs, "--topic orders --describe").success();
    let mut lines: Vec<_> = overrides.lines().skip(1).collect();
    lines.sort_unstable();
    let settings: Vec<_> = lines.iter().filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(settings, ["cleanup.policy=compact,delete", "retention.ms=123456"]);
    assert_prints(&node, Tool::Configs, "--broker 1 --describe --all", &["All configs for broker"]);
}

#[test]
fn kafka_consumer_groups_lists_and_describes_a_live_group_and_cannot_delete_it() {
    let (node, client) = node_with("orders", 1);
    client.commit("idle", "orders", 0);
    client.producer(&[]).send("orders", 0, numbered(4));
    let member = client.join("shop", "orders", &[("client.id", "till")]);
    member.receive(4);
    member.commit();
    client.producer(&[]).send("orders", 0, numbered(6));

    let assert_lists = |line, texts| assert_prints(&node, Tool::ConsumerGroups, line, texts);
    assert_lists("--list --state", &["shop Stable", "idle Empty"]);
    assert_lists("--describe --group shop", &["shop orders 0 4 10 6 till-", "127.0.0.1 till"]);
    assert_lists("--describe --group shop --state", &["range Stable 1"]);
    for line in ["--delete --group shop", "--delete-offsets --group shop --topic orders"] {
        assert_complains(&ask(&node, Tool::ConsumerGroups, line), &["GroupNotEmptyException"]);
    }
    assert_eq!(client.committed("shop", "orders"), Some(4));
}

#[test]
fn kafka_consumer_groups_resets_offsets_and_deletes_them_for_good() {
    let (mut node, client) = node_with("orders", 1);
    client.create_topic("returns", 1, &[]);
    client.producer(&[]).send("orders", 0, numbered(10));
    for topic in ["orders", "returns"] {
        client.try_commit(&["shop", "closed"], topic, 0, "").unwrap();
    }
    for line in [
        "--group shop --topic orders --reset-offsets --shift-by 7 --execute",
        "--group shop --topic returns --delete-offsets",
        "--group closed --delete",
    ] {
        ask(&node, Tool::ConsumerGroups, line).success();
    }
    node.kill_and_start();
    let offsets = ["orders", "returns"].map(|topic| client.committed("shop", topic));
    assert_eq!(offsets, [Some(7), None]);
    assert_eq!(ask(&node, Tool::ConsumerGroups, "--list").success(), "shop\n");
}

#[test]
fn kafka_delete_records_moves_the_start_that_kafka_get_offsets_shows() {
    let (mut node, client) = node_with("orders", 1);
    let now = now_ms();
    let records = (0..10).map(|number| NewRecord::value("value").at(now + number));
    client.producer(&[]).send("orders", 0, records);
    assert_complains(&delete_records(&node, "orders", 11), &["OffsetOutOfRangeException"]);
    assert!(delete_records(&node, "orders", 4).success().contains("low_watermark: 4"));

    node.kill_and_start();
    for (time, offset) in [("earliest".to_owned(), 4), ((now + 6).to_string(), 6)] {
        let output = ask(&node, Tool::GetOffsets, &format!("--topic orders --time {time}"));
        assert_eq!(output.success(), format!("orders:0:{offset}\n"));
    }
    assert_eq!(client.read("orders", 0, Isolation::Committed).offsets(), [4, 5, 6, 7, 8, 9]);
}

#[test]
fn a_mirror_topic_shows_its_mirror_and_refuses_every_change_with_a_reason() {
    let (_kafka, _source, node) = small_copy("frozen");
    assert_prints(&node, Tool::Configs, "--topic frozen --describe", &["mirror.name=default"]);
    let alter = |change| ask(&node, Tool::Configs, &format!("--topic frozen --alter {change}"));
    let outcomes = assert_unchanged_by(&node, || {
        [
            ask(&node, Tool::Topics, "--alter --topic frozen --partitions 2"),
            alter("--add-config retention.ms=1"),
            alter("--delete-config mirror.name"),
        ]
    });
    for outcome in &outcomes {
        assert_complains(outcome, &["PolicyViolationException", "mirror"]);
    }
    // The answer to DeleteRecords has no room for a reason.
    assert_complains(&delete_records(&node, "frozen", 5), &["PolicyViolationException"]);
    let copy = node.client();
    assert_eq!(copy.start_offset("frozen", 0), 0);

    node.change("failover --mirror default --all");
    copy.grow_topic("frozen", 2);
    copy.set_topic_config("frozen", "retention.ms", "123456789");
    copy.delete_records("frozen", 0, 5);
    assert_eq!(copy.start_offset("frozen", 0), 5);
}
