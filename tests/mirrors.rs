//! Creating, filling, pausing, changing and deleting mirrors.

use kmirror_harness::{
    Cluster, Isolation, Listing, NewRecord, Proxy, Release, assert_mirrored, wait_for,
};

use crate::checks::{
    assert_read_only, assert_refused, assert_unchanged_by, committed_values, mirrored_topics,
    stored_state, write_once,
};
use crate::fixtures::{self, attach, blank_node, mirror, small_copy, source_with};

#[test]
fn a_paused_topic_stands_still_and_stays_read_only_until_it_is_resumed() {
    let (kafka, source) = source_with("pause-held", 1);
    source.create_topic("pause-free", 1, &[]);
    source.fill("pause-held", 10, 10);
    let mut node = mirror(kafka.address(), "pause-.*").start();
    assert_mirrored(&source, &node, "pause-held");
    let report = node.change("pause --mirror default --topic pause-held");
    assert_eq!((report.partitions.len(), &*report.of("pause-held", 0).state), (1, "PAUSED"));

    for _ in 0..2 {
        source.fill("pause-held", 10, 10);
        source.fill("pause-free", 10, 10);
        assert_mirrored(&source, &node, "pause-free");
        let status = node.wait_for_state("pause-held", 0, "PAUSED");
        assert!(status.destination_offset == Some(10) && status.lag != Some(0), "{status:?}");
        assert_eq!(committed_values(&node, "pause-held").len(), 10);
        assert_read_only(&node, "pause-held");
        node.kill_and_start();
    }
    node.change("resume --mirror default --topic pause-held");
    assert_mirrored(&source, &node, "pause-held");
}

#[test]
fn a_paused_mirror_holds_the_topics_that_it_finds_later() {
    let (kafka, source) = source_with("asleep-1", 1);
    let node = blank_node().mirror(kafka.address(), "asleep-.*").start();
    assert_mirrored(&source, &node, "asleep-1");
    node.change("pause --mirror default");
    source.create_topic("asleep-2", 1, &[]);
    source.fill("asleep-2", 10, 10);
    assert!(node.wait_for_state("asleep-2", 0, "PAUSED").destination_offset <= Some(0));
    node.change("resume --mirror default");
    assert_mirrored(&source, &node, "asleep-2");
}

#[test]
fn alter_changes_a_running_mirror_and_is_remembered() {
    let (kafka, source) = source_with("altered", 1);
    let mut proxy = Proxy::start(&kafka);
    let mut node = blank_node().start();
    attach(&node, "main", proxy.address(), "altered");
    assert_mirrored(&source, &node, "altered");
    proxy.close();
    let open = source.transactional_producer("altered");
    open.send("altered", 0, ["open"]);

    let address = format!("bootstrap.servers={}", kafka.address());
    node.change(&format!(
        "alter --mirror main --set {address} --set isolation.level=read_uncommitted"
    ));
    node.wait_for_offset("altered", 0, 1);
    node.kill_and_start();
    assert_eq!(node.list()[0].source_bootstrap, kafka.address());
    open.send("altered", 0, ["open"]);
    node.wait_for_offset("altered", 0, 2);
    open.commit();
    assert_mirrored(&source, &node, "altered");

    node.change("alter --mirror main --delete isolation.level");
    open.send("altered", 0, ["held back"]);
    let status = node.wait_for_status("altered", 0, |status| status.source_offset == Some(4));
    assert_eq!(status.destination_offset, Some(3));
    open.abort();
}

#[test]
fn a_mirror_is_deleted_only_when_stopped_and_its_data_stays() {
    let (kafka, source, mut node) = small_copy("retired");
    assert_refused(&node, "delete --mirror default", &["retired"]);
    node.change("failover --mirror default --all");
    node.change("delete --mirror default");
    source.fill("retired", 10, 10);

    // The restart has `--source`, which must not bring the mirror back.
    for offset in [10, 11] {
        assert_eq!((node.list(), node.describe().len()), (vec![], 0));
        assert_eq!(write_once(&node, "retired", "local"), Ok(offset));
        node.kill_and_start();
    }
    assert_eq!(committed_values(&node, "retired").len(), 12);
    node.create_mirror("default", kafka.address());
    assert_eq!(node.list()[0].topics, 0);
}

#[test]
fn from_sets_the_start_of_existing_topics_only() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    let producer = source.producer(&[]);
    let write = |topic| {
        source.create_topic(topic, 1, &[]);
        for day in 0..3 {
            producer.send(topic, 0, [NewRecord::value("old").at(day * 86_400_000)]);
        }
    };
    ["from-earliest", "from-latest-1", "from-time"].into_iter().for_each(write);
    let mut node = blank_node().start();
    node.create_mirror("main", kafka.address());
    node.change("add --mirror main --topic from-earliest --from earliest");
    node.change("add --mirror main --topic from-latest-.* --from latest");
    node.change("add --mirror main --topic from-time --from 1970-01-01T12:00:00Z");
    node.stop();
    write("from-latest-2");

    let starts =
        [("from-earliest", 0), ("from-latest-1", 3), ("from-latest-2", 0), ("from-time", 1)];
    for (topic, _) in starts {
        producer.send(topic, 0, ["new"]);
    }
    node.start();
    for (topic, start) in starts {
        assert_eq!(node.wait_for_offset(topic, 0, 4).lost_ranges, []);
        let offsets = node.client().read(topic, 0, Isolation::Committed).offsets();
        assert_eq!(offsets, Vec::from_iter(start..4), "{topic}");
    }
}

#[test]
fn exclude_leaves_out_present_and_future_topics() {
    let (kafka, source) = source_with("sieve-1", 1);
    source.create_topic("sieve-1-tmp", 1, &[]);
    let node = blank_node().start();
    node.create_mirror("main", kafka.address());
    let report = node.change("add --mirror main --topic sieve-.* --exclude .*-tmp");
    assert_eq!(report.partitions.len(), 1);
    for topic in ["sieve-2-tmp", "sieve-2"] {
        source.create_topic(topic, 1, &[]);
    }
    assert_mirrored(&source, &node, "sieve-2");
    assert_eq!(mirrored_topics(&node), ["sieve-1", "sieve-2"]);
    assert_eq!(node.client().topics(), ["sieve-1", "sieve-2"]);
}

#[test]
fn a_changed_filter_makes_no_topic_writable() {
    let (_kafka, source, mut node) = small_copy("filter-old");
    source.create_topic("filter-new", 1, &[]);
    node.stop();
    node.start_with_pattern("filter-new");
    assert_mirrored(&source, &node, "filter-new");
    assert_read_only(&node, "filter-old");

    source.create_topic("filter-newer", 1, &[]);
    node.change("add --mirror default --topic filter-.* --exclude filter-old");
    assert_mirrored(&source, &node, "filter-newer");
    assert_read_only(&node, "filter-old");
}

#[test]
fn a_dry_run_of_any_command_tells_what_would_happen_and_changes_nothing() {
    let (kafka, source, node) = small_copy("rehearsed");
    source.create_topic("rehearsed-more", 2, &[]);
    node.create_mirror("empty", kafka.address());
    let known = |rows: &Vec<Listing>| rows.iter().all(|row| row.source_cluster_id.is_some());
    wait_for("first contact", || node.list(), known);
    let rehearse = |line: &str| {
        let report = assert_unchanged_by(&node, || node.change(&format!("{line} --dry-run")));
        assert!(report.dry_run, "{line}");
        report
    };

    let config = [("bootstrap.servers", kafka.address())];
    assert_unchanged_by(&node, || {
        node.create(&["--mirror", "new", "--dry-run"], &config).success()
    });
    rehearse("alter --mirror default --set fetch.max.bytes=1000");
    rehearse("delete --mirror empty");
    rehearse("recover --mirror default");
    assert_eq!(rehearse("add --mirror default --topic rehearsed-more").partitions.len(), 2);
    assert_eq!(rehearse("pause --mirror default").of("rehearsed", 0).state, "PAUSED");
    for line in
        ["failover --mirror default --all", "promote --mirror default --all --quiet-period 50ms"]
    {
        assert_eq!(rehearse(line).of("rehearsed", 0).last_mirrored_offset, Some(10));
    }
    assert_read_only(&node, "rehearsed");
    source.fill("rehearsed", 10, 10);
    assert_mirrored(&source, &node, "rehearsed");

    node.change("pause --mirror default");
    rehearse("resume --mirror default");
}

#[test]
fn the_state_topic_tells_the_whole_history_of_a_mirror() {
    let (kafka, source) = source_with("chronicled", 1);
    source.fill("chronicled", 10, 10);
    let mut node = blank_node().start();
    attach(&node, "diary", kafka.address(), "chronicled");
    assert_mirrored(&source, &node, "chronicled");
    node.change("pause --mirror diary");
    node.change("resume --mirror diary");
    fixtures::fail_by_recreating(&source, &mut node, "chronicled");
    node.change("failover --mirror diary --all");

    let history = stored_state(&node);
    let mut rest = &*history;
    let states = ["PREPARING", "MIRRORING", "PAUSED", "MIRRORING", "FAILED", "STOPPING", "STOPPED"];
    for event in [kafka.address()].into_iter().chain(states) {
        rest = rest.split_once(event).unwrap_or_else(|| panic!("no {event} in turn: {history}")).1;
    }
    for text in ["chronicled", "mirror.name", "diary.removed"] {
        assert!(history.contains(text), "no {text} in {history}");
    }
}

#[test]
fn add_warns_that_a_topic_with_transactions_will_take_none_after_failover() {
    let (kafka, source) = source_with("forewarned", 1);
    let producer = source.transactional_producer("forewarned");
    producer.send("forewarned", 0, ["committed"]);
    producer.commit();
    let node = blank_node().start();
    node.create_mirror("main", kafka.address());
    let notes = node.change("add --mirror main --topic forewarned").notes;
    assert!(notes.iter().any(|note| note.contains("kmirror export")), "{notes:?}");
}
