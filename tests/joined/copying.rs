//! Mirroring into stock brokers, failing over, and what the cluster's other users see of it.

use std::time::{Duration, Instant};

use kmirror_harness::{
    OffsetSpec, Tool, assert_same_topic, kcat, kcat_consume, kcat_read, kcat_write, run,
};

use super::*;
use crate::fixtures::{
    attach, numbered, positions, source_with, write_codecs, write_compacted, write_transactions,
    write_trimmed, write_unfinished,
};

/// Every kind of batch, read and refused by both clients.
fn check_fidelity(kafka: &Cluster, prefix: &str) {
    let source = Cluster::shared(Release::LATEST);
    let (origin, copy) = (source.client(), kafka.client());
    let topics =
        ["codecs", "compacted", "trimmed", "transactions"].map(|name| format!("{prefix}-{name}"));
    [write_codecs, write_compacted, write_trimmed, write_transactions]
        .iter()
        .zip(&topics)
        .for_each(|(write, topic)| write(&origin, topic));
    let mut node = guest(kafka, NODE).start();
    attach(&node, "east", source.address(), &format!("{prefix}-.*"));
    for topic in &topics {
        assert_replicated(&source, kafka, &node, topic);
        for isolation in Isolation::BOTH {
            let [expected, found] = [source.address(), kafka.address()]
                .map(|address| kcat_read(address, topic, 0, isolation));
            assert_eq!(expected, found, "{topic}");
        }
    }

    let trimmed = &topics[2];
    let times = [OffsetSpec::Time(0), OffsetSpec::MaxTimestamp, OffsetSpec::Time(i64::MAX)];
    for spec in times {
        let [expected, found] = [&origin, &copy].map(|side| side.list_offset(trimmed, 0, spec));
        assert_eq!((expected.offset, expected.timestamp), (found.offset, found.timestamp));
    }
    let member = copy.join(&format!("{prefix}-java"), trimmed, &[]);
    assert_eq!(member.receive(17), positions([0], 13..30));
    assert_eq!(
        kcat_consume(kafka.address(), &format!("{prefix}-kcat"), trimmed, &[]),
        positions([0], 13..30)
    );
    origin.producer(&[]).send(trimmed, 0, numbered(3));
    assert_eq!(member.receive(20), positions([0], 13..33));

    let refusal = copy.producer(&[]).try_send(trimmed, 0, ["no"]).unwrap_err();
    assert!(
        refusal.contains("PolicyViolation") && refusal.contains("read-only mirror"),
        "{refusal}"
    );
    kcat_write(kafka.address(), trimmed, 0, &["no"], &[]).assert_failure(1, "Policy violation");

    origin.delete_records(trimmed, 0, 25);
    origin.grow_topic(trimmed, 3);
    origin.set_topic_config(trimmed, "retention.ms", "123456789");
    origin.producer(&[]).send(trimmed, 2, numbered(3));
    node.wait_for_offset(trimmed, 2, 3);
    assert_replicated(&source, kafka, &node, trimmed);
    copy.wait_for_topic_config(trimmed, "retention.ms", "123456789");

    node.change("promote --mirror east --all --quiet-period 100ms");
    node.stop();
    for topic in &topics {
        wait_for_placements(&copy, topic, is_stock_only);
        assert_same_topic(&origin, &copy, topic);
    }
    assert_eq!(copy.producer(&[]).send(trimmed, 0, ["yes"]), [33]);
}

/// Topics of others end up on the stock brokers and take writes, and admin calls work through any broker.
fn check_bystanders(kafka: &Cluster, node: &Node, prefix: &str) {
    let (client, count) = (kafka.client(), kafka.brokers().len());
    wait_until("the node to be live", || client.live_brokers().contains(&NODE));
    let through_node = Client::connect(node.listener("PLAINTEXT"));
    for (client, factor) in [(&client, 1), (&through_node, count)] {
        let topic = format!("{prefix}-{factor}");
        client.try_create_topic(&topic, 12, factor as i16, &[]).unwrap();
        wait_until("the topic", || client.topics().contains(&topic));
        client.fill(&topic, 120, 10);
        wait_for_placements(client, &topic, |one| {
            is_stock_only(one) && one.replicas.len() == factor
        });
        assert_eq!(
            (0..12)
                .map(|partition| client.end_offset(&topic, partition, Isolation::Committed))
                .sum::<i64>(),
            120
        );
        client.set_topic_config(&topic, "retention.ms", "99999999");
        client.commit(prefix, &topic, 1);
    }
    let producer = through_node.transactional_producer(prefix);
    producer.send(&format!("{prefix}-1"), 0, ["in a transaction"]);
    producer.commit();
    let tool = |tool: Tool, line: &str| {
        run(tool
            .command()
            .args(["--bootstrap-server", node.listener("PLAINTEXT")])
            .args(line.split(' ')))
        .success()
    };
    assert!(tool(Tool::ConsumerGroups, "--list").contains(prefix));
    assert!(
        tool(Tool::Configs, "--describe --entity-type brokers --all")
            .contains(&format!("broker {NODE}"))
    );
    assert!(
        kcat(node.listener("PLAINTEXT"), &["-L"])
            .success()
            .contains(&format!("{} brokers", count + 1))
    );
}

#[test]
fn three_brokers_of_the_latest_release_get_exact_replicas() {
    check_fidelity(&Site::take(), "joined-new");
}

#[test]
fn kafka_3_9_gets_exact_replicas_and_its_topics_are_evicted_from_the_node() {
    let kafka = cluster(Release::V3_9, 2).start();
    check_fidelity(&kafka, "joined-old");
    check_bystanders(&kafka, &guest(&kafka, NODE).start(), "bystander");
}

#[test]
fn other_users_of_the_cluster_notice_nothing() {
    let kafka = Site::take();
    let mut node = guest(&kafka, NODE).start();
    check_bystanders(&kafka, &node, "bystander");
    node.stop();
}

#[test]
fn after_the_source_is_killed_stock_brokers_take_over_and_the_node_leaves() {
    let (kafka, mut source) = (Site::take(), Cluster::builder(Release::LATEST).start());
    let (origin, copy, topic) = (source.client(), kafka.client(), "orders");
    origin.create_topic(topic, 2, &[("max.message.bytes", "2000000")]);
    let _open = write_unfinished(&origin, topic);
    origin.commit("readers", topic, 2);
    let mut node = guest(&kafka, NODE)
        .set_mirror("isolation.level", "read_uncommitted")
        .mirror(source.address(), topic)
        .start();
    node.wait_for_offset(topic, 0, 9);
    assert_eq!(copy.wait_for_commit("readers", topic, 0, 2).leader_epoch, None);
    let (producer, transactional) = (copy.producer(&[]), copy.transactional_producer("after"));
    assert!(producer.try_send(topic, 1, ["early"]).is_err());
    source.broker_mut(1).kill();

    let started = Instant::now();
    let report = node.change("failover --mirror default --all");
    assert_eq!(producer.send(topic, 0, ["first"]), [11], "two markers come before it");
    eprintln!("from the command to the first acknowledged write: {:?}", started.elapsed());
    assert!(started.elapsed() < Duration::from_secs(20));
    assert_eq!(
        (report.of(topic, 0).last_mirrored_offset, report.of(topic, 0).aborted_transactions.len()),
        (Some(9), 2)
    );
    assert_eq!(copy.topic_config(topic, "max.message.bytes").unwrap(), "2000000");
    node.change("failover --mirror default --all");
    node.stop();
    wait_for(
        "the node to be unregistered",
        || registered_brokers(&kafka),
        |ids| !ids.contains(&NODE),
    );

    wait_for_placements(&copy, topic, |one| is_stock_only(one) && one.replicas.len() == 3);
    transactional.send(topic, 0, ["aborted"]);
    transactional.abort();
    transactional.send(topic, 0, ["second"]);
    transactional.commit();
    wait_for("the marker", || copy.end_offset(topic, 0, Isolation::Committed), |&end| end == 16);
    assert_eq!(
        copy.read(topic, 0, Isolation::Committed).values(),
        ["committed", "plain", "first", "second"]
    );
    let member = copy.join("readers", topic, &[("isolation.level", "read_committed")]);
    assert_eq!(member.receive(3), [(0, 4), (0, 11), (0, 14)]);
}

#[test]
fn a_node_refuses_the_id_of_a_broker_and_a_topic_that_is_in_the_way() {
    let kafka = Site::take();
    for id in [2, 101] {
        let directory = kmirror_harness::Scratch::create();
        let mut command = std::process::Command::new(crate::fixtures::BINARY);
        command.args(["run", "--listen", "127.0.0.1:0", "--data-dir"]).arg(directory.path());
        let settings = [
            format!("node.id={id}"),
            format!("controller.quorum.bootstrap.servers={}", kafka.controller_addresses()),
            "listeners=PLAINTEXT://127.0.0.1:0".into(),
        ];
        settings.iter().for_each(|setting| _ = command.args(["--override", setting]));
        run(&mut command).assert_failure(1, "choose another");
    }
    let (topic, copy) = ("joined-in-the-way", kafka.client());
    let (source, _origin) = source_with(topic, 1);
    copy.create_topic(topic, 1, &[]);
    copy.fill(topic, 5, 10);
    let mut node = guest(&kafka, NODE).mirror(source.address(), topic).start();
    node.wait_for_row("the reason", |row| row.error_has("has a topic of that name"));
    node.ask(&format!("add --mirror default --topic {topic}"))
        .assert_failure(1, "would cut 5 records");
    assert_eq!(copy.producer(&[]).send(topic, 0, ["still its own"]), [5]);
    node.stop();
}

#[test]
fn commits_are_renewed_without_the_source_and_deleted_topics_are_forgotten() {
    let (kafka, topic) = (Site::take(), "joined-renewed");
    let (source, origin) = source_with(topic, 1);
    origin.fill(topic, 5, 10);
    origin.commit("renewed", topic, 3);
    let (copy, proxy) = (kafka.client(), Proxy::start(&source));
    let node = guest(&kafka, NODE).set("mirror.groups.retention.ms", "10000");
    let mut node = node.mirror(proxy.address(), topic).start();
    copy.wait_for_commit("renewed", topic, 0, 3);
    drop(proxy);
    // Kafka counts a commit's age from the time of its record.
    let commits = || {
        let partitions = 0..copy.placements("__consumer_offsets").len() as i32;
        partitions
            .map(|it| copy.end_offset("__consumer_offsets", it, Isolation::Uncommitted))
            .sum::<i64>()
    };
    let before = commits();
    wait_for("the commit to be made again", commits, |&count| count >= before + 2);
    assert_eq!(copy.committed("renewed", topic), Some(3));

    node.change("failover --mirror default --all");
    let has_mark = || {
        let records = copy.read("__mirror_state", 0, Isolation::Uncommitted).records;
        let is_mark = |key: &String| key.contains(r#""type":"mark""#);
        let last = records.iter().rfind(|it| it.key.as_ref().is_some_and(is_mark));
        last.unwrap().value.is_some()
    };
    assert!(has_mark());
    copy.delete_topic(topic);
    wait_until("the mark to go", || !has_mark());
    node.stop();
}

#[test]
fn a_gap_in_the_middle_of_an_answer_does_not_stall_the_copy() {
    let (kafka, source, topic) = (Site::take(), Cluster::shared(Release::LATEST), "joined-gap");
    write_compacted(&source.client(), topic);
    // A node that waited for bytes that the answer does not have would outlast the test.
    let node = guest(&kafka, NODE).set_mirror("request.timeout.ms", "600000");
    let mut node = node.mirror(source.address(), topic).start();
    assert_replicated(&source, &kafka, &node, topic);
    node.stop();
}
