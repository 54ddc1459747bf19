//! The command line itself: the demo, the wrapper, `dump-log` and wrong usage.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use kmirror_harness::{
    Cluster, Node, Outcome, Port, Release, Scratch, Tool, files_with_extension, read_batches, run,
    run_briefly, wait_for_copy,
};
use serde_json::{Value, json};

use crate::fixtures::{self, BINARY, mirror, numbered, source_with};

const WRAPPER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/kafka-mirrors.sh");
const EXTENSIONS: [&str; 4] = ["log", "index", "timeindex", "txnindex"];

fn dump_log(files: &[PathBuf], options: &[&str]) -> Outcome {
    run_briefly(Command::new(BINARY).args(["dump-log", "--files"]).args(files).args(options))
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn segment_files(directory: &Path) -> Vec<PathBuf> {
    EXTENSIONS.iter().flat_map(|extension| files_with_extension(directory, extension)).collect()
}

/// A node whose mirror `default` has a source that is down, and the port of that source.
fn node_without_source() -> (Node, Port) {
    let port = Port::reserve();
    (mirror(port.address(), ".*").start(), port)
}

#[test]
fn the_demo_needs_nothing_and_leaves_nothing() {
    let scratch = Scratch::create();
    let mut demo = Command::new(BINARY);
    demo.arg("demo").env_clear().env("TMPDIR", scratch.path()).current_dir(scratch.path());
    let story = run_briefly(&mut demo).success();
    for claim in ["Verified all 3000", "refused a write", "Failed over", "Read back"] {
        assert!(story.contains(claim), "{story}");
    }
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

#[test]
fn wrong_usage_exits_with_status_two_and_names_the_option() {
    let port = Port::reserve();
    for (words, cause) in [
        ("create --mirror dr", "--mirror-config"),
        ("alter --mirror dr", "--set"),
        ("alter --set fetch.max.bytes", "KEY=VALUE"),
        ("add --mirror dr", "--topic"),
        ("add --mirror dr --topic *", "regular expression"),
        ("add --mirror dr --topic t --from yesterday", "earliest, latest"),
        ("add --mirror dr --topic t --from 2026-01-31T08:00:00", "zone"),
        ("add --mirror dr --topic t --from 1969-01-01T00:00:00Z", "1970"),
        ("pause", "--mirror"),
        ("failover --mirror dr", "--all"),
        ("remove --mirror dr --all --topics t", "cannot be used with"),
        ("failover --mirror dr --all --offsets earliest", "latest"),
        ("promote --mirror dr --all --timeout 60", "unit"),
        ("promote --mirror dr --all --quiet-period=-5s", "unit"),
        ("list --dry-run", "--dry-run"),
    ] {
        let mut command = Command::new(BINARY);
        command.args(words.split(' ')).args(["--bootstrap-server", port.address()]);
        run_briefly(&mut command).assert_failure(2, cause);
    }
    dump_log(&[], &[]).assert_failure(2, "--files");
}

#[test]
fn a_command_config_is_read_and_checked() {
    let (node, _source) = node_without_source();
    let scratch = Scratch::create();
    let path = scratch.path().join("client.properties");
    let list = || node.command(&["list", "--command-config", path.to_str().unwrap()]);
    list().assert_failure(1, "cannot read");
    fs::write(&path, "security.protocol=TLS\n").unwrap();
    list().assert_failure(1, "\"TLS\" is not supported");
    fs::write(&path, "security.protocol=plaintext\nclient.id=me\n").unwrap();
    assert!(list().success().contains("default"));
}

#[test]
fn the_wrapper_takes_its_action_anywhere() {
    let (node, source) = node_without_source();
    let scratch = Scratch::create();
    let config = scratch.path().join("a name with spaces");
    fs::write(&config, format!("bootstrap.servers={}\n", source.address())).unwrap();
    let wrapper = |words: &[&str]| {
        let mut command = Command::new(WRAPPER);
        command.env("KMIRROR", BINARY).args(["--bootstrap-server", node.address()]);
        run_briefly(command.args(words))
    };
    wrapper(&["--mirror", "dr", "--create", "--mirror-config", config.to_str().unwrap()]).success();
    assert_eq!(
        wrapper(&["--json", "--list"]).success(),
        node.command(&["list", "--json"]).success()
    );
    assert!(wrapper(&["--describe", "--mirror", "dr"]).success().contains("Mirror dr"));
    wrapper(&["--add", "--mirror", "other", "--topic", "t"]).assert_failure(1, "other");
    wrapper(&["--mirror", "other", "--topic", "t", "--remove"]).assert_failure(1, "other");
    wrapper(&[]).assert_failure(2, "Usage");
    wrapper(&["--list", "--describe"]).assert_failure(2, "one action");
}

#[test]
fn the_wrapper_finds_kmirror_beside_itself_or_on_the_path() {
    let (home, elsewhere) = (Scratch::create(), Scratch::create());
    let script = home.path().join("kafka-mirrors.sh");
    fs::copy(WRAPPER, &script).unwrap();
    symlink(BINARY, elsewhere.path().join("kmirror")).unwrap();
    // No directory of the host is on the path, since kmirror may be installed there.
    let help = |path: &Path| {
        let mut command = Command::new("/bin/sh");
        run_briefly(command.env_clear().env("PATH", path).arg(&script).args(["--list", "--help"]))
    };
    help(home.path()).assert_failure(1, "cannot find kmirror");
    assert!(help(elsewhere.path()).success().contains("List the mirrors"));
    symlink(BINARY, home.path().join("kmirror")).unwrap();
    assert!(help(Path::new("/nonexistent")).success().contains("List the mirrors"));
}

/// Kafka's tool prints control characters as they are, and kmirror spells them out.
fn assert_dumps_as_stock(files: &[PathBuf], options: &[&str]) -> String {
    let list = files.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>().join(",");
    let mut stock = Tool::DumpLog.command();
    let stock = run(stock.env("LC_ALL", "C.UTF-8").args(["--files", &list]).args(options));
    let spell = |letter: char| match letter.is_control() && letter != '\n' {
        true => letter.escape_default().to_string(),
        false => letter.into(),
    };
    let expected: String = stock.success().chars().map(spell).collect();
    let ours = dump_log(&[list.into()], options).success().replace("\\n", "\n");
    ours.lines().zip(expected.lines()).for_each(|(ours, stock)| assert_eq!(ours, stock));
    assert_eq!(ours.len(), expected.len());
    ours
}

#[test]
fn dump_log_prints_what_the_stock_tool_does() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    let topics = ["shown-codecs", "shown-times", "shown-compacted", "shown-transactions"];
    let writers = [
        fixtures::write_codecs,
        fixtures::write_append_time,
        fixtures::write_compacted,
        fixtures::write_transactions,
    ];
    writers.iter().zip(topics).for_each(|(write, topic)| write(&source, topic));
    let mut node = mirror(kafka.address(), "shown-.*").set("log.segment.bytes", "16384").start();
    topics.iter().for_each(|topic| wait_for_copy(&source, &node, topic));
    node.stop();

    let partitions = topics.map(|topic| (topic, 0)).into_iter().chain([("shown-codecs", 1)]);
    let mut directories: Vec<_> =
        partitions.map(|(topic, n)| node.partition_dir(topic, n)).collect();
    // A broker's active segment has indexes that are padded with zeros.
    directories.extend([0, 1, 3].map(|n| kafka.broker(1).partition_dir(topics[n], 0)));
    let files: Vec<_> = directories.iter().flat_map(|path| segment_files(path)).collect();
    assert_dumps_as_stock(&files, &[]);
    let dump = assert_dumps_as_stock(&files, &["--print-data-log"]);
    for seen in ["zstd", "LogAppendTime", "OptionalLong[", "count: 0", "ABORT", "lastStableOffset"]
    {
        assert!(dump.contains(seen), "no {seen} was compared");
    }

    let first = files_with_extension(&directories[0], "log");
    let text = dump_log(&first, &["--print-data-log", "--json"]).success();
    assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'));
    let lines = json_lines(&text);
    assert!(lines.iter().any(|line| line["payload"]["base64"].is_string()));
    assert!(lines.iter().any(|line| line["headerKeys"] == json!(["a", "a", ""])));
}

#[test]
fn dump_log_decodes_the_state_of_a_running_node() {
    let (node, source) = node_without_source();
    node.command(&["delete", "--mirror", "default"]).success();
    let files = files_with_extension(&node.partition_dir("__mirror_state", 0), "log");
    let text = dump_log(&files, &["--mirror-state-decoder"]).success();
    let key = r#" key: {"type":"mirror","mirror":"default"} payload: "#;
    assert!(text.contains(&format!("{key}{{")) && text.contains(&format!("{key}null")), "{text}");
    let lines = json_lines(&dump_log(&files, &["--mirror-state-decoder", "--json"]).success());
    let has_source =
        |line: &Value| line["payload"]["config"]["bootstrap.servers"] == source.address();
    assert!(lines.iter().any(has_source), "{lines:#?}");
}

/// A stopped node, and its segment of three batches. Each has ten records, and is large enough to
/// be indexed.
fn three_batches(topic: &str) -> (Node, PathBuf) {
    let (kafka, source) = source_with(topic, 1);
    let producer = source.producer(&[]);
    (0..3).for_each(|_| _ = producer.send(topic, 0, numbered(10).map(|record| record.padded(500))));
    let mut node = mirror(kafka.address(), topic).start();
    wait_for_copy(&source, &node, topic);
    node.stop();
    let log = files_with_extension(&node.partition_dir(topic, 0), "log").remove(0);
    (node, log)
}

/// Dumps the file at `path` as `damage` has changed it, and then restores it.
fn dump_damaged(path: &Path, damage: impl FnOnce(&mut Vec<u8>)) -> Outcome {
    let intact = fs::read(path).unwrap();
    let mut bytes = intact.clone();
    damage(&mut bytes);
    fs::write(path, bytes).unwrap();
    let outcome = dump_log(&[path.into()], &["--print-data-log"]);
    fs::write(path, intact).unwrap();
    outcome
}

#[test]
fn dump_log_says_where_a_file_is_damaged() {
    let (_node, log) = three_batches("dented");
    let batches = read_batches(log.parent().unwrap());
    let (second, third) = (batches[0].bytes, batches[0].bytes + batches[1].bytes);

    let flipped = dump_damaged(&log, |bytes| bytes[second + 100] ^= 1);
    flipped.assert_failure(1, &format!("at byte {second}: the batch at offset 10: its CRC"));
    assert!(flipped.stdout.contains("isvalid: false") && flipped.stdout.contains("| offset: 29 "));
    let torn = dump_damaged(&log, |bytes| bytes.truncate(third + 70));
    torn.assert_failure(1, &format!("at byte {third}: the batch at offset 20 is cut off"));
    assert!(torn.stdout.contains("Found 70 invalid bytes at the end of"), "{torn:?}");
    dump_damaged(&log, |bytes| bytes.truncate(third + 5))
        .assert_failure(1, "inside a batch's header");
    dump_damaged(&log, |bytes| bytes[third..].fill(0)).assert_failure(1, "zeros");
    dump_damaged(&log, |bytes| bytes[third + 7] = 3).assert_failure(1, "already reaches offset 19");
    dump_damaged(&log, |bytes| *bytes = vec![b'x'; 99]).assert_failure(1, "at byte 0: no batch");

    let (index, times) = (log.with_extension("index"), log.with_extension("timeindex"));
    dump_damaged(&index, |bytes| bytes[15] ^= 1).assert_failure(1, "at byte 8: ");
    dump_damaged(&index, |bytes| bytes.truncate(11)).assert_failure(1, "at byte 8: the file ends");
    dump_damaged(&times, |bytes| bytes[7] ^= 1).assert_failure(1, "at byte 0: no batch at offset");

    let others = [log.with_file_name("missing.log"), log.with_file_name("partition.metadata"), log];
    let outcome = dump_log(&others, &["--mirror-state-decoder", "--json"]);
    for cause in ["missing.log: cannot read", "is not a .log", "not the JSON", "3 of 3 files"] {
        outcome.assert_failure(1, cause);
    }
    assert!(json_lines(&outcome.stdout).iter().any(|line| line["type"] == "damage"));
}

#[test]
fn dump_log_survives_random_damage() {
    let (_node, log) = three_batches("scrambled");
    let intact = fs::read(&log).unwrap();
    let (scratch, mut random) = (Scratch::create(), fastrand::Rng::with_seed(1279));
    let mut files = Vec::new();
    for number in 0..200 {
        let mut bytes = intact[..random.usize(1..=intact.len())].to_vec();
        // Headers are where damage does most.
        for _ in 0..3 {
            let at = random.usize(..bytes.len().min(80));
            bytes[at] = random.u8(..);
        }
        for extension in EXTENSIONS {
            files.push(scratch.path().join(format!("{number}.{extension}")));
            fs::write(files.last().unwrap(), &bytes).unwrap();
        }
    }
    dump_log(&files, &["--print-data-log"]).assert_failure(1, "of 800 files damaged");
}

#[test]
fn a_failover_lists_what_is_left_and_exits_with_status_one() {
    let (mut node, log) = three_batches("left-behind");
    for slot in [0, 1] {
        fs::write(log.with_file_name(format!("kmirror-checkpoint.{slot}")), "damaged").unwrap();
    }
    node.start();
    let outcome = node.command(&["failover", "--mirror", "default", "--all"]);
    outcome.assert_failure(1, "1 of 1 partition not done");
    for told in ["Known lag: unknown", "Left: 1 partition", "error (left-behind-0)"] {
        assert!(outcome.stdout.contains(told), "{outcome:#?}");
    }
}

#[test]
fn a_stopped_partition_does_not_count_towards_the_age_of_the_copy() {
    let (kafka, source) = source_with("aging-copied", 1);
    source.create_topic("aging-stopped", 1, &[]);
    let node = mirror(kafka.address(), "aging-.*").start();
    node.wait_for_status("aging-stopped", 0, |row| row.is("MIRRORING"));
    node.command(&["failover", "--mirror", "default", "--topic", "aging-stopped"]).success();
    node.wait_for_status("aging-copied", 0, |row| row.recovery_point_age_ms.is_some());
    let table = node.command(&["describe"]).success();
    assert!(table.contains("STOPPED") && table.contains("the copy is at most"), "{table}");
}
