//! Group offsets follow the data, and never get in the way of consumers that have moved.

use kafka_protocol::messages::{DeleteGroupsRequest, GroupId};
use kmirror_harness::{
    Client, Cluster, Isolation, Node, Release, Wire, assert_mirrored, kcat_consume, read_batches,
    wait_for,
};

use crate::checks::{assert_unchanged_by, wait_for_acl_sync, wait_for_syncs};
use crate::fixtures::{
    self, attach, blank_node, node_with, numbered, positions, small_copy, source_with,
};
use crate::guarded::{acls_of, grant};

#[test]
fn java_and_librdkafka_groups_resume_where_they_were_when_the_source_is_killed() {
    let mut kafka = Cluster::builder(Release::LATEST).start();
    let source = kafka.client();
    source.create_topic("orders", 3, &[]);
    source.fill("orders", 300, 100);
    let node = blank_node().mirror(kafka.address(), "orders").start();
    let member = source.join("java", "orders", &[]);
    assert_eq!(member.receive(300), positions(0..3, 0..100));
    member.commit();
    assert_eq!(kcat_consume(kafka.address(), "kcat", "orders", &[]), positions(0..3, 0..100));
    source.fill("orders", 150, 100);

    // The Java member is still there, and has read more than it has committed.
    member.receive(450);
    let copy = node.client();
    for partition in 0..3 {
        node.wait_for_offset("orders", partition, 150);
        copy.wait_for_commit("java", "orders", partition, 100);
        copy.wait_for_commit("kcat", "orders", partition, 100);
    }
    drop(member);
    kafka.broker_mut(1).kill();
    node.change("failover --mirror default --all");
    copy.fill("orders", 30, 100);

    let rest = positions(0..3, 100..160);
    let member = copy.join("java", "orders", &[("auto.offset.reset", "none")]);
    assert_eq!(member.receive(180), rest);
    assert_eq!(kcat_consume(node.address(), "kcat", "orders", &[]), rest);
}

#[test]
fn offsets_and_their_metadata_come_from_older_releases_too() {
    for release in [Release::V2_8, Release::V3_9] {
        let kafka = Cluster::shared(release);
        let source = kafka.client();
        source.create_topic("bookmarked", 1, &[]);
        source.fill("bookmarked", 10, 10);
        let node = blank_node().mirror(kafka.address(), "bookmarked").start();
        let groups = ["bookmarked-1", "bookmarked-2", "bookmarked-3"];
        source.try_commit(&groups, "bookmarked", 4, "page 4").unwrap();
        let copy = node.client();
        for group in groups {
            assert_eq!(copy.wait_for_commit(group, "bookmarked", 0, 4).metadata, "page 4");
        }
    }
}

#[test]
fn consumers_resume_on_the_copy_of_a_source_with_a_high_leader_epoch() {
    let kafka = Cluster::shared_trio();
    let source = kafka.client();
    source.create_topic_on("aged", &[&[1, 2]], &[]);
    for leader in [2, 1, 2, 1] {
        source.move_leader("aged", 0, leader);
    }
    source.fill("aged", 10, 10);
    let mut node = blank_node().mirror(kafka.address(), "aged").start();
    let copy = node.client();
    let consume_from = |side: &Client, offset| {
        let member = side.join("aged", "aged", &[]);
        assert_eq!(member.receive(10), positions([0], offset..offset + 10));
        member.commit();
        member.close();
    };
    consume_from(&source, 0);
    assert!(source.last_commit("aged", "aged", 0).unwrap().leader_epoch >= Some(4));
    assert_eq!(copy.wait_for_commit("aged", "aged", 0, 10).leader_epoch, None);

    // From here on the commits are the consumer's own, with the epoch of the records.
    for offset in [10, 20] {
        source.fill("aged", 10, 10);
        consume_from(&copy, offset);
        node.kill_and_start();
    }
    node.change("failover --mirror default --all");
    copy.fill("aged", 10, 10);
    consume_from(&copy, 30);
}

#[test]
fn a_group_at_the_end_of_an_expired_topic_keeps_its_place() {
    let (kafka, source) = source_with("vanished", 1);
    source.fill("vanished", 100, 10);
    source.commit("vanished", "vanished", 100);
    source.delete_records("vanished", 0, 100);
    let node = blank_node().mirror(kafka.address(), "vanished").start();
    let copy = node.client();
    copy.wait_for_commit("vanished", "vanished", 0, 100);
    let view = copy.read("vanished", 0, Isolation::Committed);
    assert_eq!((view.start, view.end), (100, 100));

    node.change("failover --mirror default --all");
    copy.producer(&[]).send("vanished", 0, ["next"]);
    let member = copy.join("vanished", "vanished", &[("auto.offset.reset", "none")]);
    assert_eq!(member.receive(1), [(0, 100)]);
}

#[test]
fn offsets_are_clamped_to_the_copy_and_again_as_it_grows() {
    let (_kafka, source, node) = small_copy("clamped");
    source.delete_records("clamped", 0, 5);
    assert_mirrored(&source, &node, "clamped");
    source.commit("clamped-low", "clamped", 2);
    source.commit("clamped-high", "clamped", 25);
    let copy = node.client();
    copy.wait_for_commit("clamped-low", "clamped", 0, 5);
    for offset in [10, 20, 25] {
        copy.wait_for_commit("clamped-high", "clamped", 0, offset);
        source.fill("clamped", 10, 10);
    }
}

#[test]
fn a_rewind_on_the_source_is_followed_even_after_a_restart() {
    let (_kafka, source, mut node) = small_copy("rewound");
    let copy = node.client();
    for offset in [8, 5] {
        source.commit("rewound", "rewound", offset);
        copy.wait_for_commit("rewound", "rewound", 0, offset);
    }
    node.kill_and_start();
    source.commit("rewound", "rewound", 2);
    copy.wait_for_commit("rewound", "rewound", 0, 2);
}

#[test]
fn the_commits_of_consumers_that_moved_to_the_copy_are_not_rewound_by_a_restart() {
    let (_kafka, source, mut node) = small_copy("moved");
    let copy = node.client();
    source.commit("moved", "moved", 3);
    copy.wait_for_commit("moved", "moved", 0, 3);
    let member = copy.join("moved", "moved", &[]);
    assert_eq!(member.receive(7), positions([0], 3..10));
    member.commit();
    member.close();

    for offset in [3, 6, 1] {
        source.commit("moved", "moved", offset);
        wait_for_syncs(&node, "moved");
        assert_eq!(copy.committed("moved", "moved"), Some(10));
        node.kill_and_start();
    }
    wait_for_syncs(&node, "moved");
    node.change("failover --mirror default --all --offsets latest");
    assert_eq!(copy.committed("moved", "moved"), Some(10));
}

#[test]
fn a_group_is_left_alone_while_it_has_members_on_the_copy() {
    let (_kafka, source, node) = small_copy("attended");
    let copy = node.client();
    let member = copy.join("attended", "attended", &[]);
    member.receive(10);
    source.try_commit(&["attended", "attended-not"], "attended", 4, "").unwrap();
    copy.wait_for_commit("attended-not", "attended", 0, 4);
    wait_for_syncs(&node, "attended");
    assert_eq!(copy.committed("attended", "attended"), None);
    member.close();
    copy.wait_for_commit("attended", "attended", 0, 4);
}

#[test]
fn only_included_groups_and_mirrored_topics_are_synced() {
    let (kafka, source) = source_with("sifted", 1);
    source.create_topic("sifted-local", 1, &[]);
    source.fill("sifted", 10, 10);
    let node = blank_node()
        .mirror(kafka.address(), "sifted")
        .set_mirror("mirror.groups.include", "sifted-app-.*,sifted-named")
        .set_mirror("mirror.groups.exclude", ".*-test")
        .start();
    let copy = node.client();
    copy.create_topic("sifted-local", 1, &[]);
    let groups = ["sifted-app-1", "sifted-named", "sifted-app-test", "sifted-named-not"];
    source.commit(groups[0], "sifted-local", 0);
    source.try_commit(&groups, "sifted", 4, "").unwrap();
    copy.wait_for_commit(groups[0], "sifted", 0, 4);
    wait_for_syncs(&node, "sifted");
    assert_eq!(groups.map(|group| copy.committed(group, "sifted")), [Some(4), Some(4), None, None]);
    assert_eq!(copy.committed(groups[0], "sifted-local"), None);

    node.change("alter --mirror default --delete mirror.groups.exclude");
    copy.wait_for_commit("sifted-app-test", "sifted", 0, 4);
}

#[test]
fn offsets_stop_following_a_topic_at_its_failover() {
    let (_kafka, source, node) = small_copy("parted");
    source.create_topic("parted-not", 1, &[]);
    source.fill("parted-not", 10, 10);
    node.change("add --mirror default --topic parted-not");
    let copy = node.client();
    source.commit("parted", "parted", 3);
    copy.wait_for_commit("parted", "parted", 0, 3);
    node.change("failover --mirror default --topic parted");

    for topic in ["parted", "parted-not"] {
        source.commit("parted", topic, 8);
    }
    copy.wait_for_commit("parted", "parted-not", 0, 8);
    assert_eq!(copy.committed("parted", "parted"), Some(3));
}

#[test]
fn promotion_brings_the_last_commit() {
    let (kafka, source) = source_with("handed-over", 1);
    source.fill("handed-over", 10, 10);
    let node = blank_node()
        .set("mirror.groups.sync.interval.ms", "3600000")
        .mirror(kafka.address(), "handed-over")
        .start();
    assert_mirrored(&source, &node, "handed-over");
    source.commit("handed-over", "handed-over", 7);
    node.change("promote --mirror default --all --quiet-period 200ms");
    assert_eq!(node.client().committed("handed-over", "handed-over"), Some(7));
}

#[test]
fn a_failover_lowers_commits_to_the_last_mirrored_offset() {
    let (kafka, source) = source_with("overshot", 1);
    let _open = fixtures::write_unfinished(&source, "overshot");
    source.commit("overshot", "overshot", 9);
    let node = blank_node().mirror(kafka.address(), "overshot").start();
    let copy = node.client();
    node.wait_for_offset("overshot", 0, 9);
    copy.commit("overshot-local", "overshot", 9);
    copy.wait_for_commit("overshot", "overshot", 0, 9);
    node.change("failover --mirror default --all");
    for group in ["overshot", "overshot-local"] {
        assert_eq!(copy.committed(group, "overshot"), Some(7), "{group}");
    }
}

#[test]
fn a_failback_lowers_the_commits_above_its_cut_and_takes_them_over() {
    let (mut home, at_home) = node_with("orders", 1);
    at_home.producer(&[]).send("orders", 0, numbered(5));
    let away = blank_node().start();
    attach(&away, "peer", home.address(), "orders");
    assert_mirrored(&at_home, &away, "orders");
    away.change("failover --mirror peer --all");
    at_home.producer(&[]).send("orders", 0, numbered(5));
    at_home.commit("above", "orders", 9);
    at_home.commit("below", "orders", 4);

    home.create_mirror("peer", away.address());
    home.change("add --mirror peer --topic orders --truncate");
    home.kill_and_start();
    let both = || ["above", "below"].map(|group| at_home.committed(group, "orders"));
    assert_eq!(both(), [Some(5), Some(4)]);
    away.client().try_commit(&["above", "below"], "orders", 2, "").unwrap();
    at_home.wait_for_commit("above", "orders", 0, 2);
    wait_for_syncs(&home, "orders");
    assert_eq!(both(), [Some(2), Some(4)]);
}

#[test]
fn the_sync_shows_its_age_while_the_coordinator_is_down_and_follows_it_when_it_moves() {
    let mut kafka = Cluster::builder(Release::LATEST).brokers(2).start();
    let source = kafka.client();
    source.create_topic_on("__consumer_offsets", &[&[2]], &[("cleanup.policy", "compact")]);
    source.create_topic("orders", 1, &[]);
    source.fill("orders", 10, 10);
    let node = blank_node().mirror(kafka.address(), "orders").start();
    let copy = node.client();
    let assert_synced = |offset| {
        source.commit("shop", "orders", offset);
        copy.wait_for_commit("shop", "orders", 0, offset);
        node.wait_for_status("orders", 0, |row| row.sync_error.is_none());
    };
    assert_synced(1);

    kafka.broker_mut(2).stop();
    node.wait_for_status("orders", 0, |row| {
        row.sync_error.is_some() && row.offset_sync_age_ms > Some(3000)
    });
    source.fill("orders", 10, 10);
    node.wait_for_offset("orders", 0, 20);
    kafka.broker_mut(2).start();
    assert_synced(2);

    source.reassign("__consumer_offsets", 0, &[1]);
    let replicas = || source.placements("__consumer_offsets").remove(0).replicas;
    wait_for("the coordinator to move", replicas, |replicas| replicas == &[1]);
    assert_synced(3);
}

#[test]
fn nothing_is_written_while_many_acls_configs_and_groups_stay_the_same() {
    // On a shared broker, other tests change the ACLs.
    let kafka = Cluster::builder(Release::LATEST)
        .property(
            "authorizer.class.name",
            "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        )
        .property("super.users", "User:ANONYMOUS")
        .start();
    let source = kafka.client();
    for number in 0..10 {
        let config = [("retention.ms", "123456789"), ("min.cleanable.dirty.ratio", "0.25")];
        source.create_topic(&format!("idle-{number}"), 1, &config);
    }
    source.fill("idle-0", 10, 10);
    let groups: Vec<_> = (0..100).map(|number| format!("idle-{number}")).collect();
    source.try_commit(&groups, "idle-0", 5, "bookmark").unwrap();
    // A clamped offset differs from the source's for good.
    source.commit("idle-ahead", "idle-0", 1000);
    // A grant on a prefix is narrowed to each mirrored topic, and so differs for good too.
    let mut rights: Vec<_> =
        groups.iter().map(|group| format!("ALLOW READ GROUP {group}")).collect();
    rights.extend(["ALLOW READ TOPIC idle-+".into(), "DENY WRITE TOPIC idle-0".into()]);
    let rights: Vec<_> = rights.iter().map(String::as_str).collect();
    grant(&mut Wire::connect(kafka.address()), "idler", &rights);
    let mut node = blank_node().mirror(kafka.address(), r"idle-\d").start();
    node.client().wait_for_commit("idle-ahead", "idle-0", 0, 10);
    let wait_for_rounds = |node: &Node| {
        wait_for_syncs(node, "idle-0");
        (0..2).for_each(|_| wait_for_acl_sync(node));
    };
    wait_for_rounds(&node);
    assert_eq!(node.client().committed("idle-99", "idle-0"), Some(5));
    assert_eq!(node.client().topic_config("idle-9", "retention.ms").unwrap(), "123456789");
    assert_eq!(acls_of(&mut Wire::connect(node.address()), "idler").len(), 111);

    let stores = ["__consumer_offsets", "__kmirror_acls", "__kmirror_registry", "__mirror_state"];
    let directories = stores.map(|store| node.partition_dir(store, 0));
    let read_stores = || directories.each_ref().map(|directory| read_batches(directory));
    let stored = read_stores();
    assert_unchanged_by(&node, || (0..2).for_each(|_| wait_for_rounds(&node)));
    node.kill_and_start();
    wait_for_rounds(&node);
    assert_eq!(read_stores(), stored);
}

#[test]
fn a_group_that_the_source_has_deleted_goes_in_time_but_not_from_a_topic_that_is_failed_over() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    let groups = ["fading", "filtered", "lasting", "moved"];
    for topic in ["fading-a", "fading-b"] {
        source.create_topic(topic, 1, &[]);
        source.fill(topic, 10, 10);
        source.try_commit(&groups, topic, 4, "").unwrap();
    }
    let builder = blank_node().set("mirror.groups.retention.ms", "2000");
    let node = builder.mirror(kafka.address(), "fading-.*").start();
    let copy = node.client();
    for group in groups {
        ["fading-a", "fading-b"].iter().for_each(|it| _ = copy.wait_for_commit(group, it, 0, 4));
    }
    node.change("failover --mirror default --topic fading-b");
    copy.commit("moved", "fading-b", 6);
    node.change("alter --mirror default --set mirror.groups.exclude=filtered");

    let names = ["moved", "fading"].map(|name| GroupId(name.into()));
    let mut broker = Wire::connect(kafka.address());
    for name in names {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![name]);
        assert_eq!(broker.call(2, &request).results[0].error_code, 0);
    }
    wait_for("the group to go", || copy.committed("fading", "fading-a"), Option::is_none);
    assert_eq!(copy.committed("fading", "fading-b"), Some(4));
    assert_eq!(groups.map(|it| copy.committed(it, "fading-a")), [None, Some(4), Some(4), Some(4)]);
}
