//! `kmirror describe --watch`.

use std::process::Command;

use kmirror_harness::{Background, Node, Port, run_briefly, wait_for};
use serde_json::Value;

use crate::fixtures::{BINARY, blank_node, source_with};

fn watch(address: &str, more: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.args(["describe", "--watch", "--interval", "100ms", "--bootstrap-server", address]);
    command.args(more);
    command
}

/// Waits until the latest line satisfies `accept`.
#[track_caller]
fn wait_for_json(watch: &Background, what: &str, accept: impl Fn(&Value) -> bool) -> Value {
    let latest =
        || watch.lines().pop().map_or(Value::Null, |it| serde_json::from_str(&it).unwrap());
    wait_for(what, latest, accept)
}

#[track_caller]
fn wait_for_line(watch: &Background, words: &[&str]) {
    let fits = |line: &String| words.iter().all(|word| line.contains(word));
    wait_for(&format!("{words:?}"), || watch.lines(), |lines| lines.iter().any(fits));
}

fn throttled_seconds(node: &Node) -> f64 {
    node.metric(r#"kmirror_throttled_seconds_total{mirror="default",side="destination"}"#)
}

#[test]
fn a_watch_shows_the_pace_by_topic_and_outlives_a_restart() {
    let (kafka, source) = source_with("paced", 1);
    source.create_topic("paced-wide", 20, &[]);
    source.fill("paced", 6000, 5000);
    let node = blank_node().monitored().set("mirror.replication.throttled.rate", "300000");
    let mut node = node.mirror(kafka.address(), "paced.*").start();
    let [json, text] =
        [&["--json"][..], &[]].map(|it| Background::start(&mut watch(node.address(), it)));
    let is_gaining = |line: &Value| line["rows"][1]["secondsLeft"].as_f64() > Some(0.0);
    let line = wait_for_json(&json, "an estimate", is_gaining);
    let rows = line["rows"].as_array().unwrap();
    let topics: Vec<_> = rows.iter().map(|row| row["topic"].as_str()).collect();
    assert_eq!(topics, [None, Some("paced"), Some("paced-wide")]);
    let [lag, rate, left, share] = ["lag", "offsetsPerSecond", "secondsLeft", "shareDone"]
        .map(|key| rows[1][key].as_f64().unwrap());
    assert!((left * rate / lag - 1.0).abs() < 0.001 && 0.0 < share && share < 1.0, "{line}");
    wait_for_line(&text, &["paced-wide", "all 20", "100%", "caught up"]);
    wait_for("the throttle", || throttled_seconds(&node), |&seconds| seconds > 0.0);

    node.stop();
    let line = wait_for_json(&json, "the outage", |line| line["error"].is_string());
    assert!(line["rows"].is_null(), "{line}");
    wait_for_line(&text, &["Nothing is known", "retrying"]);
    node.start();
    wait_for_json(&json, "a new estimate", is_gaining);
    node.change("alter --set mirror.replication.throttled.rate=1000000000");
    wait_for_line(&text, &["(all)", "all 21", "100%", "caught up", "MIRRORING"]);
    assert!(!text.lines().concat().contains('\x1b'));
}

#[test]
fn a_watch_that_cannot_begin_says_why() {
    let (node, nobody) = (blank_node().start(), Port::reserve());
    run_briefly(&mut watch(nobody.address(), &[])).assert_failure(1, "cannot talk to");
    run_briefly(&mut watch(node.address(), &["--mirror", "unheard"])).assert_failure(1, "unheard");
    node.ask("describe --interval 1s").assert_failure(2, "--watch");
}
