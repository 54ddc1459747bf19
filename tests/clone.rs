//! `kmirror clone`: drills, undeleting, and what a clone may share with its node.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use kmirror_harness::{
    Client, Isolation, NewRecord, Node, NodeBuilder, Outcome, Port, Scratch, Wire, assert_mirrored,
    assert_same_records, files_with_extension, run_briefly, wait_for_copy, wait_until,
};
use serde_json::{Value, json};

use crate::checks::{
    assert_read_only, committed_values, is_on_disk, stored_state, tree, write_once,
};
use crate::fixtures::{
    BINARY, attach, blank_node, numbered, positions, runbook, source_with, tidy_node,
    write_transactions, write_unfinished,
};
use crate::guarded::{acls_of, add_user, grant, guarded_node, jaas, log_in, password};

fn clone_to(node: &Node, directory: &Path, options: &str) -> Outcome {
    node.ask(&format!("clone --to {} {options}", directory.display()))
}

/// A clone of `node` that has not been started, and the report on it.
fn clone_of(node: &Node, settings: NodeBuilder, options: &str) -> (Node, Value) {
    let clone = settings.prepare();
    let report = clone_to(node, &clone.data_dir(), &format!("{options} --json")).success();
    (clone, serde_json::from_str(&report).unwrap())
}

/// Types a runbook's commands up to the start of the clone in `name`. Returns that, and the commands left.
fn follow(heading: &str, name: &str, node: &Node) -> (Node, Vec<&'static str>) {
    let (mut clone, mut lines) = (tidy_node().prepare(), runbook(heading).into_iter());
    let start = format!("run --data-dir {name} --listen 127.0.0.1:9292");
    for line in lines.by_ref().take_while(|&line| line != start) {
        assert!(!clone.data_dir().exists());
        node.ask(&line.replace(name, clone.data_dir().to_str().unwrap())).success();
    }
    clone.start();
    (clone, lines.collect())
}

/// How many names each segment of partition 0 has.
fn links(data_dir: &Path, topic: &str) -> Vec<u64> {
    let segments = files_with_extension(&data_dir.join(format!("{topic}-0")), "log");
    segments.iter().map(|path| path.metadata().unwrap().nlink()).collect()
}

/// Another node as a source, and a node that has copied its `orders` in three segments.
fn pair(settings: NodeBuilder) -> (Node, Client, Node) {
    let (source, node) = (blank_node().start(), settings.start());
    let client = source.client();
    client.create_topic("orders", 1, &[("segment.bytes", "20000")]);
    let producer = client.producer(&[]);
    (0..9).for_each(|_| _ = producer.send("orders", 0, [NewRecord::value("").padded(6000)]));
    attach(&node, "east", source.address(), "orders");
    wait_for_copy(&client, &node, "orders");
    (source, client, node)
}

#[test]
fn a_drill_under_load_never_pauses_the_mirror() {
    let (kafka, source) = source_with("drilled", 2);
    source.fill("drilled", 400, 1000);
    let load = source.start_load("drilled", 1000, 200);
    let node = blank_node().set("log.segment.bytes", "50000").start();
    attach(&node, "east", kafka.address(), "drilled");
    source.commit("drilling", "drilled", 7);
    node.client().wait_for_commit("drilling", "drilled", 0, 7);
    let history = stored_state(&node);

    let (clone, rest) = follow("Rehearse a failover", "drill", &node);
    let client = clone.client();
    assert_eq!(client.cluster_id(), node.client().cluster_id());
    assert!(clone.describe().iter().all(|row| row.is("STOPPED")));
    let ends = [0, 1].map(|partition| {
        let copied = client.read("drilled", partition, Isolation::Committed).records;
        assert!(
            source.read("drilled", partition, Isolation::Committed).records.starts_with(&copied)
        );
        let end = copied.len() as i64;
        assert_eq!(client.producer(&[]).send("drilled", partition, ["rehearsed"]), [end]);
        end + 1
    });
    let expected = [positions([0], 7..ends[0]), positions([1], 0..ends[1])].concat();
    let member = client.join("drilling", "drilled", &[]);
    assert_eq!(member.receive(expected.len()), expected);
    member.commit();
    member.close();
    node.wait_for_status("drilled", 0, |row| row.destination_offset > Some(ends[0]));
    assert_eq!(client.end_offset("drilled", 0, Isolation::Committed), ends[0]);
    assert!(!clone.log().contains("source"), "{}", clone.log());
    client.delete_topic("drilled");
    drop(clone);

    load.stop();
    assert_mirrored(&source, &node, "drilled");
    rest.iter().for_each(|line| _ = node.ask(line).success());
    assert_read_only(&node, "drilled");
    assert_eq!(node.client().committed("drilling", "drilled"), Some(7));
    assert_eq!(stored_state(&node), history, "a partition has changed its state");
    assert!(links(&node.data_dir(), "drilled").iter().all(|&count| count == 1));
}

#[test]
fn records_that_the_source_has_deleted_come_back_without_the_aborted_ones() {
    let (kafka, source) = source_with("regretted-idle", 1);
    write_transactions(&source, "regretted");
    let node = tidy_node().set("log.segment.bytes", "10000").start();
    attach(&node, "east", kafka.address(), "regretted");
    let read =
        |client: &Client| [0, 1].map(|it| client.read("regretted", it, Isolation::Committed));
    wait_until("the last markers", || {
        [0, 1].map(|it| source.end_offset("regretted", it, Isolation::Committed)) == [51, 30]
    });
    assert_mirrored(&source, &node, "regretted");
    let before = read(&source);
    source.delete_records("regretted", 0, 51);
    source.delete_records("regretted", 1, 12);
    // It would have a clone delete them again at once.
    source.set_topic_config("regretted", "retention.bytes", "1");
    node.client().wait_for_topic_config("regretted", "retention.bytes", "1");
    let starts = |node: &Node| [0, 1].map(|it| node.client().start_offset("regretted", it));
    wait_until("the deletion", || starts(&node) == [51, 12]);

    let (rescue, _) = follow("Get deleted records back", "rescue", &node);
    assert_eq!(rescue.client().topic_config("regretted", "retention.bytes").unwrap(), "-1");
    assert_eq!(read(&rescue.client()).map(|it| it.records), before.map(|it| it.records));
    assert_eq!(starts(&node), [51, 12]);

    let (_, report) = clone_of(&node, blank_node(), "--undelete");
    let first = json!({"topic": "regretted", "partition": 0, "from": 0, "until": 51});
    assert_eq!(report["undeleted"][0], first);
    let (mut plain, report) = clone_of(&node, blank_node(), "");
    plain.start();
    assert_eq!((starts(&plain)[0], &report["undeleted"]), (51, &json!([])));
    assert!(!is_on_disk(&plain.partition_dir("regretted", 0), "committed"));
}

#[test]
fn a_clone_ends_unfinished_transactions_as_a_failover_would_and_leaves_the_nodes_open() {
    let (kafka, source) = source_with("half-done", 1);
    let [third, first] = write_unfinished(&source, "half-done");
    let node = (blank_node().mirror(kafka.address(), "half-done"))
        .set_mirror("isolation.level", "read_uncommitted")
        .start();
    node.wait_for_offset("half-done", 0, 9);
    let (mut clone, report) =
        clone_of(&node, blank_node().mirror(kafka.address(), "half-done"), "");
    let row = &report["mirrors"][0]["partitions"][0];
    assert_eq!([&row["lastMirroredOffset"], &row["knownLag"]], [7, 2], "{report:#}");
    assert_eq!(row["abortedTransactions"].as_array().unwrap().len(), 2);

    // Not even the node's own arguments attach it again.
    clone.start();
    third.commit();
    first.commit();
    node.wait_for_offset("half-done", 0, 11);
    assert_mirrored(&source, &node, "half-done");
    assert_eq!(committed_values(&clone, "half-done"), ["committed", "plain"]);
    assert!(write_once(&clone, "half-done", "new").is_ok());
}

#[test]
fn a_clone_is_guarded_like_its_node_and_has_no_login_for_the_source() {
    let ports = [(); 3].map(|()| Port::reserve());
    let source = guarded_node(&ports[0]).start();
    add_user(&source, "mirror");
    let mut admin = Wire::connect(source.address());
    grant(&mut admin, "mirror", &["ALLOW ALL TOPIC *", "ALLOW DESCRIBE CLUSTER kafka-cluster"]);
    source.client().create_topic("orders", 1, &[]);
    source.client().producer(&[]).send("orders", 0, numbered(3));
    let node = (guarded_node(&ports[1]).mirror(ports[0].address(), "orders"))
        .set_mirror("security.protocol", "SASL_PLAINTEXT")
        .set_mirror("sasl.mechanism", "PLAIN")
        .set_mirror("sasl.jaas.config", &jaas("PLAIN", "mirror", &password("mirror")))
        .start();
    node.wait_for_offset("orders", 0, 3);
    add_user(&node, "alice");
    let rights = ["ALLOW DESCRIBE CLUSTER kafka-cluster", "ALLOW READ TOPIC orders"];
    grant(&mut Wire::connect(node.address()), "alice", &rights);
    let changed = [("", 0o710), ("orders-0", 0o750), ("orders-0/00000000000000000000.log", 0o640)];
    for (path, mode) in changed {
        fs::set_permissions(node.data_dir().join(path), Permissions::from_mode(mode)).unwrap();
    }

    let (mut clone, report) = clone_of(&node, guarded_node(&ports[2]), "");
    let has_secret = |node: &Node| {
        let mut files = tree(&node.data_dir()).into_values();
        files.any(|bytes| String::from_utf8_lossy(&bytes).contains(&password("mirror")))
    };
    assert_eq!([&node, &clone].map(has_secret), [true, false]);
    assert_eq!(clone.data_dir().metadata().unwrap().mode() & 0o7777, 0o700);
    assert_eq!(report["guarded"], true);
    let paths = changed.map(|(path, _)| path).into_iter().skip(1);
    for path in paths.chain(["users", "users/YWxpY2U", "kmirror.guarded"]) {
        let mode = |node: &Node| node.data_dir().join(path).metadata().unwrap().mode();
        assert_eq!(mode(&clone), mode(&node), "{path}");
    }
    clone.start();
    assert_eq!(acls_of(&mut log_in(ports[2].address(), "alice"), "alice"), rights);

    let scratch = Scratch::create();
    let login = jaas("PLAIN", "alice", &password("alice"));
    let login =
        format!("security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.jaas.config={login}");
    fs::write(scratch.path().join("alice"), login).unwrap();
    let mut as_alice = Command::new(BINARY);
    as_alice.current_dir(scratch.path()).args("clone --to new --command-config alice".split(' '));
    run_briefly(as_alice.args(["--bootstrap-server", ports[1].address()]))
        .assert_failure(1, "CLUSTER_AUTHORIZATION_FAILED");
}

#[test]
fn sealed_segments_are_shared_until_either_side_cuts_or_exports_them() {
    let (_source, client, node) = pair(blank_node());
    let (mut clone, report) = clone_of(&node, blank_node(), "");
    assert!(report["linkedBytes"].as_u64().unwrap() > 36_000, "{report:#}");
    assert_eq!(links(&clone.data_dir(), "orders"), [2, 2, 1]);

    node.change("pause --mirror east");
    let files = |node: &Node| files_with_extension(&node.partition_dir("orders", 0), "log");
    let read = |path| fs::read(path).unwrap();
    let before = Vec::from_iter(files(&node).into_iter().map(read));
    client.delete_topic("orders");
    client.create_topic("orders", 1, &[]);
    client.producer(&[]).send("orders", 0, numbered(2));
    let (exported, _) = clone_of(&node, blank_node(), "");
    run_briefly(Command::new(BINARY).args(["export", "--data-dir"]).arg(exported.data_dir()))
        .success();
    assert_eq!(links(&exported.data_dir().join("kafka"), "orders"), [1, 1, 1]);
    clone.start();
    clone.change("add --mirror east --topic orders --truncate");
    assert_same_records(&client, &clone, "orders");
    assert!(files(&node).into_iter().map(read).eq(before));
}

#[test]
fn a_clone_does_not_send_its_clients_to_its_node() {
    let port = Port::reserve();
    let listeners = format!("PLAINTEXT://{}", port.address());
    let node = blank_node().set("advertised.listeners", &listeners).start();
    let (mut clone, _) = clone_of(&node, blank_node(), "");
    let mut start = Command::new(BINARY);
    start.args(["run", "--listen", "127.0.0.1:0", "--data-dir"]).arg(clone.data_dir());
    start.args(["--override", &format!("advertised.listeners={listeners}")]);
    run_briefly(&mut start).assert_failure(1, "would send its clients to its node");
    clone.start();
}

#[test]
fn another_file_system_gets_copies_if_it_has_the_room() {
    let (_source, client, node) = pair(blank_node());
    let (mut clone, report) = clone_of(&node, blank_node().base_dir("/dev/shm"), "");
    assert_eq!(report["linkedBytes"], 0);
    assert_eq!(links(&node.data_dir(), "orders"), [1, 1, 1]);
    clone.start();
    assert_same_records(&client, &clone, "orders");

    let scratch = Scratch::create();
    for option in ["--dry-run", ""] {
        let clone =
            format!("'{BINARY}' clone --to new {option} --bootstrap-server {}", node.address());
        let script = format!("mount -t tmpfs -o size=1m tmpfs . && cd \"$PWD\" && {clone} || ls");
        let mut command = Command::new("unshare");
        command.current_dir(scratch.path()).args(["--map-root-user", "--mount", "sh", "-c"]);
        let outcome = run_briefly(command.arg(script));
        assert!(
            outcome.stderr.contains("needs 65 MiB") && outcome.stdout.is_empty(),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_directory_that_holds_anything_is_refused_and_left_alone() {
    let node = blank_node().start();
    let (scratch, (done, _)) = (Scratch::create(), clone_of(&node, blank_node(), ""));
    fs::write(scratch.path().join("mine"), "precious").unwrap();
    let before = [scratch.path(), &done.data_dir()].map(tree);
    for (directory, cause) in [
        (scratch.path().into(), "is not empty (it holds \"mine\")"),
        (scratch.path().join("mine"), "not a directory"),
        (scratch.path().join("no/parent"), "No such file"),
        (done.data_dir(), "is not empty"),
        (node.data_dir(), "is not empty"),
        (node.data_dir().join("inside"), "inside the node's own directory"),
    ] {
        for option in ["--dry-run", ""] {
            clone_to(&node, &directory, option).assert_failure(1, cause);
        }
    }
    assert!([scratch.path(), &done.data_dir()].map(tree) == before);
    assert!(tree(&node.data_dir().join("kmirror.snapshots")).is_empty());
}

#[test]
fn an_interrupted_clone_never_runs_and_can_be_made_again() {
    let (_source, client, node) = pair(tidy_node());
    let (scratch, mut clone) = (Scratch::create(), blank_node().prepare());
    let countdown = scratch.path().join("countdown");
    let kmirror = |line: &str| {
        let mut command = Command::new(BINARY);
        command.current_dir(scratch.path()).env("KMIRROR_CRASH_FILE", &countdown);
        run_briefly(command.args(line.split(' ')).arg(clone.data_dir()))
    };
    let interrupted = (0..).take_while(|step: &usize| {
        fs::write(&countdown, step.to_string()).unwrap();
        let outcome = kmirror(&format!("clone --bootstrap-server {} --to", node.address()));
        if countdown.exists() {
            outcome.success();
            return false;
        }
        for line in ["run --listen 127.0.0.1:0 --data-dir", "export --data-dir"] {
            kmirror(line).assert_failure(1, "a clone that was interrupted");
        }
        true
    });
    assert!(interrupted.count() > 5);
    clone.start();
    assert_same_records(&client, &clone, "orders");
    wait_until("the links to go", || links(&node.data_dir(), "orders") == [2, 2, 1]);
    assert_mirrored(&client, &node, "orders");
}
