//! `kmirror ready`.

use std::fs;

use kmirror_harness::{Authority, Node, Port, Wire, now_ms, wait_for};
use serde_json::Value;

use crate::fixtures::{attach, blank_node, node_with, source_with, write_unfinished};
use crate::guarded::{add_user, grant, guarded_node};
use crate::secured_kafka::SECURED;

/// Each finding as `verdict subject: detail`. The exit status must agree with them.
#[track_caller]
fn findings(node: &Node) -> Vec<String> {
    let outcome = node.ask("ready --json");
    let answer: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let all = answer["findings"].as_array().unwrap();
    let is_ready = all.iter().all(|finding| finding["verdict"] != "failed");
    assert_eq!((outcome.code, &answer["ready"]), (Some((!is_ready).into()), &is_ready.into()));
    let line = |finding: &Value| {
        let text = |key: &str| finding[key].as_str().unwrap().to_owned();
        format!("{} {}: {}", text("verdict"), text("subject"), text("detail"))
    };
    all.iter().map(line).collect()
}

#[track_caller]
fn wait_for_findings(node: &Node, starts: &[&str]) {
    let has = |all: &Vec<String>, start| all.iter().any(|line| line.starts_with(start));
    wait_for(
        &format!("{starts:?}"),
        || findings(node),
        |all| starts.iter().all(|it| has(all, *it)),
    );
}

#[test]
fn transactions_and_users_without_credentials_warn_and_a_skipped_topic_fails() {
    let ((kafka, source), port) = (source_with("readied", 1), Port::reserve());
    source.create_topic("readied-plain", 1, &[]);
    write_unfinished(&source, "readied").iter().for_each(|producer| producer.abort());
    let node = guarded_node(&port).mirror(kafka.address(), "readied.*").start();
    for user in ["ann", "bob\u{1b}[2J"] {
        grant(&mut Wire::connect(node.address()), user, &["ALLOW READ TOPIC readied"]);
    }
    add_user(&node, "ann");
    let expected = [
        "ok recovery point",
        "ok group offsets",
        "ok topics: 2 mirrored",
        "warning transactions: in readied; ",
        "warning users: ACLs name bob",
    ];
    wait_for_findings(&node, &expected);
    let screen = node.ask("ready").success();
    assert!(screen.contains(r"bob\u{1b}[2J, who") && screen.lines().count() < 24, "{screen}");
    node.ask("ready --strict").assert_failure(1, "not ready");

    node.client().create_topic("readied-local", 1, &[]);
    source.create_topic("readied-local", 1, &[]);
    wait_for_findings(&node, &["failed topics: readied-local: not mirrored"]);
}

#[test]
fn a_full_disk_and_a_node_without_a_mirror_fail() {
    let (source, _client) = node_with("crowded", 1);
    let node = blank_node().small_disk(100).start();
    wait_for_findings(&node, &["failed mirrors: nothing is being copied", "ok disk"]);
    attach(&node, "east", source.address(), "crowded");
    wait_for("readiness", || node.ask("ready"), |outcome| outcome.code == Some(0));
    node.fill_disk();
    wait_for_findings(&node, &["failed disk: 0.0 MiB of 100.0 MiB free"]);
}

#[test]
fn certificates_of_listeners_clients_and_the_source_are_followed() {
    let (_source, ca, port) = (SECURED.source_with("dated"), Authority::create(), Port::reserve());
    let issue = |days| {
        ca.issue("next", "subjectAltName=IP:127.0.0.1", days);
        fs::rename(ca.path("next.pem"), ca.path("node.pem")).unwrap();
    };
    issue(5);
    // This broker's certificate lasts nine days, and the client's ninety.
    let config = (SECURED.config("MISNAMED").set("ssl.endpoint.identification.algorithm", ""))
        .file("ssl.keystore.location", "client.pem");
    let node = crate::secured_sources::mirror(&config, "dated")
        .monitored()
        .listener(&format!("SSL://{}", port.address()))
        .set("ssl.keystore.location", &ca.path("node.pem"))
        .start();
    let source = "warning certificates: that of the source of the mirror default at 127.0.0.1";
    wait_for_findings(&node, &["warning certificates: that of the listener SSL expires", source]);
    let days_left = |owner| {
        let series = format!(r#"kmirror_certificate_expiry_timestamp_seconds{{owner="{owner}"}}"#);
        ((node.metric(&series) - now_ms() as f64 / 1000.0) / 86_400.0).round()
    };
    assert_eq!(days_left("the client of the mirror default"), 90.0);

    issue(0);
    wait_for_findings(&node, &["failed certificates: that of the listener SSL has expired"]);
    issue(400);
    assert_eq!(days_left("the listener SSL"), 400.0);
}
